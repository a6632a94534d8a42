"""Missing values and categories under /v2 give the same embedding as scikit-learn."""

import json

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support import assert_within_bound

LARGE_ID = 2**53 + 1  # Not a float64.
COLUMNS = {
    "size": ("FP64", [0.5, np.nan, 0.25]),
    "rooms": ("BYTES", ["1", "2", "1"]),
    "is_new": ("BYTES", ["True", "False", "True"]),
    "garage": ("BYTES", ["None", "NaN", 'a "NaN']),
    "agent": ("BYTES", [str(LARGE_ID), "other", str(LARGE_ID - 1)]),
}


@pytest.fixture(scope="module")
def assert_matches_sklearn(server):
    """Serves "houses", and checks a flat embedding of `COLUMNS` against its `transform`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: values for name, (_, values) in COLUMNS.items()})
    training = pd.DataFrame({name: rng.choice(frame[name].tolist(), 150) for name in frame})
    training["size"] = rng.uniform(0, 8, 150)
    training.loc[::3, "rooms"] = "3+"
    columns = make_column_transformer((SimpleImputer(), ["size"]), (OneHotEncoder(), [*frame][1:]))
    pipeline = make_pipeline(columns.set_params(sparse_threshold=0), Isomap(n_neighbors=12))
    server.upload_model(pipeline.fit(training), "houses").raise_for_status()
    expected, spread = pipeline.transform(frame), pipeline[-1].embedding_
    return lambda actual: assert_within_bound(np.reshape(actual, (3, 2)), expected, spread)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"size": ("FP64", [0.5, None, 0.25])},
        {"rooms": ("INT64", [1, 2, 1])},
        {"rooms": ("FP32", [1.0, 2.0, 1.0])},
        {"rooms": ("BYTES", [" 1", "2.0", "1 "])},
        {"is_new": ("BOOL", [True, False, True])},
    ],
    ids=["bare NaN", "null", "integers", "floats", "padded text", "booleans"],
)
def test_infer_reads_json_cells(server, assert_matches_sklearn, changes):
    inputs = [
        {"name": name, "datatype": datatype, "shape": [3], "data": values}
        for name, (datatype, values) in (COLUMNS | changes).items()
    ]
    response = server.http.post("/v2/models/houses/infer", content=json.dumps({"inputs": inputs}))
    assert_matches_sklearn(response.raise_for_status().json()["outputs"][0]["data"])


@pytest.mark.parametrize("is_binary", [True, False])
def test_infer_keeps_large_integer_categories_distinct(server, assert_matches_sklearn, is_binary):
    def embed_agents(datatype, agents):
        columns = COLUMNS | {"size": ("FP64", [1.0] * 3), "agent": (datatype, agents)}
        inputs = [
            triton.InferInput(name, [3], kind).set_data_from_numpy(
                np.array(values, object if kind == "BYTES" else None), is_binary
            )
            for name, (kind, values) in columns.items()
        ]
        with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            return client.infer("houses", inputs).as_numpy("embedding")

    agents = [LARGE_ID, LARGE_ID - 1, LARGE_ID]
    assert np.array_equal(embed_agents("INT64", agents), embed_agents("BYTES", [*map(str, agents)]))


@pytest.mark.parametrize(
    ("data", "status", "cause"),
    [
        ("[1, 2, NaN]", 422, "row 0 has a missing value"),
        ("[1, 2, Infinity]", 400, "finite numbers"),
        ('[NaN, "' + '\\"' * 200_000, 400, "not valid JSON"),
    ],
    ids=["NaN without an imputer", "infinity", "unterminated string"],
)
def test_infer_rejects_unusable_numbers(server, data, status, cause):
    body = f'{{"inputs": [{{"name": "x", "datatype": "FP64", "shape": [1, 3], "data": {data}}}]}}'
    response = server.http.post("/v2/models/roll/infer", content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]
