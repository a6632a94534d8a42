"""POST /embed in each table format, compared with an in-process `Isomap.transform`.

python -m benchmarks.formats [BATCH_SIZE...]
"""

import io
import sys
import tempfile
from functools import partial

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa

from benchmarks.common import (
    NPY_MEDIA_TYPE,
    BenchmarkCase,
    compute_relative_error,
    print_table,
    time_calls,
)
from benchmarks.servers import run_isomap_server

CASES = [BenchmarkCase("swiss", 2_000), BenchmarkCase((64, 3), 2_000)]
BATCH_SIZES = (64, 4_096, 40_960)


def write_arrow(frame, file):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write(table)


def write_json(frame, file):
    body = {"points": np.ascontiguousarray(frame)}
    file.write(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY))


# By name: the media type, the writer of a request's DataFrame, and the reader of a response.
FORMATS = {
    "JSON": ("application/json", write_json, lambda file: orjson.loads(file.read())["embeddings"]),
    "CSV": ("text/csv", partial(pd.DataFrame.to_csv, index=False), pd.read_csv),
    ".npy": (NPY_MEDIA_TYPE, lambda frame, file: np.save(file, frame), np.load),
    "Arrow": (
        "application/vnd.apache.arrow.stream",
        write_arrow,
        lambda file: pa.ipc.open_stream(file).read_pandas(),
    ),
    "Parquet": ("application/vnd.apache.parquet", pd.DataFrame.to_parquet, pd.read_parquet),
}


def measure_formats(client, case, batch_size):
    isomap, points = case.load_estimator(), case.make_queries(batch_size)
    frame, expected = pd.DataFrame(points).add_prefix("x"), isomap.transform(points)
    calls = []
    for media_type, write_frame, read_response in FORMATS.values():
        write_frame(frame, body := io.BytesIO())
        headers = {"Content-Type": media_type, "Accept": media_type}
        path = f"/embed?model={case.name}"
        post_points = partial(client.post, path, content=body.getvalue(), headers=headers)
        actual = np.asarray(read_response(io.BytesIO(post_points().raise_for_status().content)))
        assert compute_relative_error(actual, expected, isomap.embedding_) <= 1e-4
        calls.append(post_points)
    sklearn_seconds, *durations = time_calls(lambda: isomap.transform(points), *calls, budget=0.3)
    cells = [f"{seconds * 1e3:.3g} ({sklearn_seconds / seconds:.1f}x)" for seconds in durations]
    return [case.name, batch_size, sklearn_seconds * 1e3, *cells]


def main(*batch_sizes):
    with (
        tempfile.TemporaryDirectory() as directory,
        run_isomap_server(directory) as server,
        server.create_client() as client,
    ):
        for case in CASES:
            files = {"file": (case.model_path.name, case.model_path.read_bytes())}
            client.post("/models", files=files).raise_for_status()
        print_table(
            "Milliseconds a request, and the speed-up over scikit-learn",
            ["Model", "Points", "scikit-learn", *FORMATS],
            (measure_formats(client, case, size) for case in CASES for size in batch_sizes),
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:] or BATCH_SIZES))
