import json

import numpy as np

from app.web.responses import encode_json


def test_encode_json_matches_stdlib_for_large_arrays():
    matrix = np.random.default_rng(0).random((40_001, 3))
    document = {
        "a": '"',
        "rows": matrix,
        "outputs": [{}, {"data": matrix[:, 1]}],
        "few": matrix[:2],
    }
    assert json.loads(encode_json(document)) == json.loads(
        json.dumps(document, default=np.ndarray.tolist)
    )
