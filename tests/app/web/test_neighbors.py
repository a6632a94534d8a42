"""POST /neighbors, a training row's neighbors, and the ids and labels of an upload."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from tests.app.servers import EMBED_KEY, dump_model, make_auth_header
from tests.neighbors import assert_neighbors_match_sklearn
from tests.support import assert_within_bound

NAME = "annotated roll"
TABLE = pd.DataFrame({"id": [f"{row:04}" for row in range(400)], "label": ["=A1", "é"] * 200})


def upload_with_labels(server, model_file, table, filename="rows.csv", **fields):
    files = [("labels", (filename, table)), ("file", ("roll.joblib", model_file))]
    return server.http.post("/models", files=files, data={"name": NAME} | fields)


def post_neighbors(server, points, headers=None, **options):
    body = {"model": NAME, "points": points.tolist(), **options}
    return server.http.post("/neighbors", json=body, headers=headers)


@pytest.fixture(scope="module")
def annotated_server(server, roll_file):
    response = upload_with_labels(server, roll_file, TABLE.to_csv(index=False))
    assert response.status_code == 201, response.text
    yield server
    server.http.delete(f"/models/{NAME}")


def test_neighbors_match_sklearn(annotated_server, roll, roll_points):
    reply = post_neighbors(annotated_server, roll_points).json()
    assert list(reply) == ["model", "version", "indices", "distances", "ids", "labels"]
    assert_neighbors_match_sklearn(roll, roll_points, reply["distances"], reply["indices"], 10)
    assert reply["ids"] == TABLE["id"].to_numpy()[reply["indices"]].tolist()
    assert reply["labels"] == TABLE["label"].to_numpy()[reply["indices"]].tolist()


def test_concurrent_requests_keep_their_neighbor_counts(server, roll, roll_points):
    counts = [1, 3, 3, 400, 3, 1]
    bodies = [
        {"model": "roll", "points": roll_points[[row]].tolist(), "n_neighbors": count}
        for row, count in enumerate(counts)
    ]
    for row, (status, reply) in enumerate(server.post_concurrently(bodies, "/neighbors")):
        assert (status, list(reply)) == (200, ["model", "version", "indices", "distances"])
        assert_neighbors_match_sklearn(
            roll, roll_points[[row]], reply["distances"], reply["indices"], counts[row]
        )


def test_table_reply_has_columns_for_each_neighbor(annotated_server, roll_points):
    expected = post_neighbors(annotated_server, roll_points, n_neighbors=2).json()
    queries = pd.DataFrame(roll_points, columns=[*"xyz"]).assign(id=range(50))
    response = annotated_server.http.post(
        "/neighbors",
        files={"file": ("in.csv", queries.to_csv(index=False))},
        data={"model": NAME, "n_neighbors": 2, "novel": True},
        headers={"Accept": "text/csv"},
    )
    table = pd.read_csv(io.BytesIO(response.content))
    fields = "index", "distance", "id", "label"
    assert list(table) == ["id", *(f"neighbor{i}_{f}" for i in (0, 1) for f in fields), "novel"]
    assert table[["neighbor0_index", "neighbor1_index"]].to_numpy().tolist() == expected["indices"]
    assert set(table["neighbor0_label"]) == {"'=A1", "é"}


def test_npy_reply_has_the_fields_of_json(annotated_server, roll_points):
    expected = post_neighbors(annotated_server, roll_points).json()
    response = post_neighbors(annotated_server, roll_points, {"Accept": "application/x-npy"})
    records = np.load(io.BytesIO(response.content))
    assert records.dtype.names == ("indices", "distances", "ids", "labels")
    assert all(records[name].tolist() == expected[name] for name in records.dtype.names)


def test_sparse_rows_give_the_dense_result(server, roll, roll_points):
    points = np.tile(roll_points, (170, 1))  # Several slices.

    def post_sparse(path, rows):
        sparse.save_npz(file := io.BytesIO(), sparse.csr_array(rows))
        headers = {"Content-Type": "application/x-npz"}
        return server.http.post(f"{path}?model=roll", content=file.getvalue(), headers=headers)

    embeddings = post_sparse("/embed", points).json()["embeddings"]
    assert_within_bound(embeddings[-50:], roll.transform(roll_points), roll.embedding_)
    reply = post_sparse("/neighbors", roll_points).json()
    assert_neighbors_match_sklearn(roll, roll_points, reply["distances"], reply["indices"], 10)
    assert post_sparse("/embed", points[:0]).json()["embeddings"] == []
    points[8400, 1] = np.inf
    response = post_sparse("/embed", points)
    assert (response.status_code, response.json()["row"]) == (422, 8400)


def test_training_row_is_not_its_own_neighbor(annotated_server, roll):
    path = f"/models/{NAME}/neighbors"
    reply = annotated_server.http.get(path, params={"row": 17, "n_neighbors": 30}).json()
    expected = roll.dist_matrix_[17].argsort()[1:31]
    assert (reply["indices"], reply["ids"]) == ([expected.tolist()], [[*TABLE["id"][expected]]])
    np.testing.assert_allclose(reply["distances"], [roll.dist_matrix_[17, expected]], 1e-5)
    for query in {"row": 400}, {"row": 10**30}, {"row": 0, "n_neighbors": 400}:
        response = annotated_server.http.get(path, params=query)
        assert response.status_code == 422
        assert "to 399" in response.json()["detail"]


@pytest.mark.parametrize("n_neighbors", [0, 401, 1001, 2.5])
def test_invalid_neighbor_count_is_rejected(annotated_server, roll_points, n_neighbors):
    response = post_neighbors(annotated_server, roll_points, n_neighbors=n_neighbors)
    assert response.status_code == 422
    assert "n_neighbors" in response.json()["detail"]


def test_ids_count_toward_the_reply_limit(annotated_server, settings):
    points = np.zeros((settings.max_body // (400 * 32), 3))
    response = post_neighbors(annotated_server, points, n_neighbors=400)
    assert response.status_code == 413
    assert "split it into parts" in response.json()["detail"]


def test_neighbors_need_the_api_key(keyed_server, roll_points):
    http, headers = keyed_server.http, make_auth_header(EMBED_KEY)
    assert post_neighbors(keyed_server, roll_points, headers, model="roll").status_code == 403
    assert http.get("/models/roll/neighbors?row=0", headers=headers).status_code == 403
    assert post_neighbors(keyed_server, roll_points, model="roll").status_code == 200


def test_labels_are_part_of_the_stored_source(annotated_server, roll_file):
    server = annotated_server
    assert server.http.get(f"/models/{NAME}/training").json()["ids"] == [*TABLE["id"]]
    same_table = upload_with_labels(server, roll_file, TABLE.to_parquet(), "rows.parquet")
    source = server.upload_model(server.http.get(f"/models/{NAME}/source").content, NAME)
    assert (same_table.status_code, source.status_code) == (200, 200)


@pytest.mark.parametrize(
    ("table", "fields", "message"),
    [
        (TABLE[:399].to_csv(index=False), {}, "has 399 rows, and the Isomap was fitted on 400"),
        (TABLE.to_csv(index=False), {"label": "species"}, "'species'"),
        ("depth,width\n1.5,1\n2.5,3\n", {}, "name them with id and label"),
    ],
    ids=["row count", "unknown column", "no column"],
)
def test_invalid_labels_are_rejected(server, roll, table, fields, message):
    response = upload_with_labels(server, dump_model(roll), table, name="rejected", **fields)
    assert response.status_code == 422
    assert message in response.json()["detail"]


def test_labels_field_must_be_a_file(server, roll_file):
    for fields in {"labels": "rows.csv"}, {"id": "name"}:
        response = server.upload_model(roll_file, "rejected", **fields)
        assert response.status_code == 422
        assert "-F labels=@PATH" in response.json()["detail"]


@pytest.mark.parametrize("path", ["/embed", "/neighbors"])
def test_partial_gives_null_for_a_point_without_embedding(annotated_server, roll_points, path):
    def post_points(points, **options):
        body = {"model": NAME, "points": points, "novel": True, **options}
        return annotated_server.http.post(path, json=body)

    first, last = roll_points[:2].tolist()
    expected = post_points([first, last]).json()
    assert post_points([first, [1e200] * 3, last]).status_code == 422
    reply = post_points([first, [1e200] * 3, last], partial=True).json()
    for name in expected.keys() - {"model", "version"}:
        assert reply[name] == [expected[name][0], None, expected[name][1]]
    assert post_points([first, [None] * 3], partial=True).json()["row"] == 1
