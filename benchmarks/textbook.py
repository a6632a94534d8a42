"""The baseline: Isomap.transform translated literally, in float32, the whole batch in one run."""

import tempfile

import joblib
import numpy as np
import onnx_ir as ir
import onnxruntime

_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
textbook (float[N, F] x) => (float[N, C] y)
<int64[1] last = {2}, float minus_half = {-0.5}, float zero = {0}, int64 k = {0},
 float points = {0}, float norms = {0}, float table = {0}, float offset = {0}, float axes = {0}>
{
    query_norms = ReduceSumSquare<axes = [1]>(x)
    products = Gemm<alpha = -2.0, transB = 1>(x, points, norms)
    squares = Add(products, query_norms)
    nearest, index = TopK<largest = 0>(squares, k)
    clipped = Max(nearest, zero)
    distance = Sqrt(clipped)
    rows = Gather(table, index)
    column = Unsqueeze(distance, last)
    paths = Add(rows, column)
    geodesics = ReduceMin<axes = [1], keepdims = 0>(paths)
    squared = Mul(geodesics, geodesics)
    kernel = Mul(squared, minus_half)
    mean = ReduceMean<axes = [1]>(kernel)
    shifted = Sub(kernel, offset)
    centred = Sub(shifted, mean)
    y = MatMul(centred, axes)
}
"""


def build_textbook_model(isomap):
    """Return the graph of a fitted Euclidean k-neighbour Isomap."""
    pca, points = isomap.kernel_pca_, isomap.nbrs_._fit_X
    arrays = {
        "points": points,
        "norms": (points**2).sum(axis=1),
        "table": isomap.dist_matrix_,
        "offset": pca._centerer.K_fit_rows_ - pca._centerer.K_fit_all_,
        "axes": pca.eigenvectors_ / np.sqrt(pca.eigenvalues_),
    }
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    arrays["k"] = np.array([isomap.n_neighbors])
    model = ir.from_onnx_text(_GRAPH)
    for name, array in arrays.items():
        value = model.graph.initializers[name]
        value.const_value, value.shape = ir.tensor(array, name=name), ir.Shape(array.shape)
    return model


def create_textbook_function(isomap, thread_count=None):
    """Return a function from points to embeddings, which by default uses every core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or joblib.cpu_count()
    with tempfile.TemporaryDirectory() as directory:
        exceeds_protobuf_limit = isomap.dist_matrix_.size * 4 > 2e9
        path = f"{directory}/textbook.onnx"
        ir.save(
            build_textbook_model(isomap),
            path,
            external_data="data" if exceeds_protobuf_limit else None,
        )
        session = onnxruntime.InferenceSession(path, options)
    return lambda points: session.run(None, {"x": np.asarray(points, np.float32)})[0]
