"""Every graph keeps to the operators and types that onnxruntime has CUDA kernels for.

An operator without one would run on the CPU in silence, with a copy each way. The table follows
the CUDA section of onnxruntime's docs/OperatorKernels.md at opset 17.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from scipy.sparse import csr_array

from converter.graph import build_graph
from converter.graph import isomap as isomap_graph
from converter.graph.metrics import METRIC_FORMS
from converter.graph.tracing import BOOL, F32, F64, INT, op, trace_graph, trace_if
from converter.kernels.signatures import DOMAIN
from converter.model import steps
from converter.model.fitted import FittedIsomap, Inputs, LearnedMap, Neighborhood
from converter.model.info import Approximation
from converter.model.metric import METRICS, Metric
from converter.model.steps.nonlinear import FUNCTIONS
from converter.reading.joins import IsomapPlaceholder
from tests.manifolds import make_curved_surface

FLOATS = {F32, F64}
NUMBERS = {*FLOATS, INT, ir.DataType.INT32}
# The types that an operator's data may have.
KERNELS = {
    name: types
    for names, types in [
        ("ArgMax ArgMin Ceil Cos Einsum Exp Floor Gemm IsInf IsNaN Log MatMul Tanh", FLOATS),
        ("Reciprocal ReduceL1 ReduceL2 ReduceMean ReduceSumSquare Relu Round Sin Sqrt", FLOATS),
        ("Abs Add CumSum Div Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul", NUMBERS),
        ("Neg Pow Range ReduceMax ReduceMin ReduceSum Sign Sub Tile TopK Where", NUMBERS),
        ("Cast Gather", {*NUMBERS, BOOL, ir.DataType.INT8}),
        ("Compress Concat ConstantOfShape Equal Expand Flatten", {*NUMBERS, BOOL}),
        ("GatherElements Identity If Loop Reshape Scan ScatterElements", {*NUMBERS, BOOL}),
        ("ScatterND Shape Size Slice Split Squeeze Transpose Unsqueeze", {*NUMBERS, BOOL}),
        ("And Not Or Xor", {BOOL}),
        ("Clip", {*FLOATS, INT}),
        ("GatherND", {*FLOATS, INT, BOOL}),
        ("NonZero", {*NUMBERS, BOOL} - {F64}),
        ("Pad", {*FLOATS, BOOL}),
    ]
    for name in names.split()
}


def list_cpu_only_operators(graph):
    """The operators and types, in the graph and all its subgraphs, that would leave the GPU."""
    actual = set()
    for node in graph.all_nodes():
        if node.domain == DOMAIN or node.op_type == "Constant":  # Inlining removes both.
            continue
        data = node.outputs[0] if node.op_type in ("If", "Loop", "Where") else node.inputs[0]
        if node.domain or data.dtype not in KERNELS.get(node.op_type, ()):
            actual.add(f"{node.op_type}<{data.dtype}>")
    return actual


def assert_runs_on_cuda(model):
    for dtype in np.float32, np.float64:
        built = build_graph(model, np.dtype(dtype))
        assert built.opset_imports == {"": 17, **({DOMAIN: 1} if built.functions else {})}
        for graph in built.graph, *built.functions.values():
            assert not list_cpu_only_operators(graph)


def make_model(points, metric="euclidean", columns=8, **params):
    """The kind of graph depends on the points and the settings; the tables may hold anything."""
    samples, features = points.shape
    return FittedIsomap(
        inputs=Inputs(features),
        points=None if metric == "precomputed" else points,
        metric=Metric.from_sklearn(metric, params),
        neighbourhood=Neighborhood(k=5),
        landmarks=None if columns == samples else np.arange(columns),
        geodesics=np.random.default_rng(0).random((samples, columns)),
        weights=np.zeros((columns, 2)),
        bias=np.zeros(2),
        embedding=np.zeros((samples, 2)),
        eigenvalues=np.ones(2),
    )


@pytest.fixture(params=[(5, None), (None, 0.5), (5, 0.5)], ids=["k", "radius", "both"])
def neighborhood(request):
    return Neighborhood(*request.param)


def test_operator_check_includes_subgraphs():
    def body(x):
        return trace_if(x > 0, lambda: [op.Asin(x)], lambda: [op.NonZero(x).astype(F64)])

    assert list_cpu_only_operators(trace_graph(body, F64)) == {"Asin<DOUBLE>", "NonZero<DOUBLE>"}


BOOLEAN = [name for name, traits in METRICS.items() if traits.boolean]
W = np.array([1.0, 2.0])
PARAMETERS = {
    "mahalanobis": [{"VI": np.eye(2)}],
    "minkowski": [{"p": p, **w} for p in (0.5, 1, 2, 2.5, 3, np.inf) for w in ({}, {"w": W})],
    "seuclidean": [{"V": W}],
    **{name: [{}, {"w": W}] for name in ("braycurtis", "canberra", "hamming", "sqeuclidean")},
}


@pytest.mark.parametrize("metric", [*METRIC_FORMS, *BOOLEAN, "nan_euclidean"])
def test_metric_stays_on_cuda(metric):
    points = (
        make_curved_surface(60, 2).clip(0) if metric in BOOLEAN else make_curved_surface(60, 2)
    )  # with rows of zeros
    for params in PARAMETERS.get(metric, [{}]):
        assert_runs_on_cuda(make_model(points, metric, **params))


@pytest.mark.parametrize("metric", ["euclidean", "haversine", "canberra", "precomputed"])
def test_neighborhood_stays_on_cuda(metric, neighborhood):
    model = make_model(
        make_curved_surface(60, 60 if metric == "precomputed" else 2), metric, columns=60
    )
    assert_runs_on_cuda(replace(model, neighbourhood=neighborhood))


def test_conformal_model_stays_on_cuda(neighborhood):
    model = make_model(make_curved_surface(60, 3))
    assert_runs_on_cuda(replace(model, neighbourhood=neighborhood, local_scale=np.ones(60)))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_sparse_model_stays_on_cuda(metric, monkeypatch):
    monkeypatch.setattr(isomap_graph, "MAX_DENSE_VALUES", 0)
    model = make_model(csr_array((make_curved_surface(60, 400) - 0.99).clip(0)), metric)
    assert isomap_graph.is_stored_sparse(model.points)
    assert_runs_on_cuda(model)


@pytest.fixture(scope="module")
def every_step():
    ones = np.ones(4)
    all_steps = (
        steps.Impute(np.nan, ones[:3], np.array([1])),
        steps.Impute(-1.0, ones, np.array([], int)),
        steps.Standardize(ones, 2 * ones),
        steps.Rescale(ones, ones),
        steps.Rescale(ones, ones, (0.0, 1.0)),
        *map(steps.Normalize, ("l1", "l2", "max")),
        steps.Project(np.eye(4), ones),
        *map(steps.Function, FUNCTIONS),
        *(steps.Power(ones, box_cox) for box_cox in (False, True)),
        steps.Quantile(np.outer([0.0, 1], ones), np.array([0.0, 1]), normal=True),
        steps.Lookup(ones.astype(int), ones, ones, ones, ones, ones > 0),
        steps.OneHot(ones.astype(int)),
        steps.Sparse(),
        steps.Products(4, np.array([[0, 1, 2, 3], [4, 4, 0, 1]])),
        steps.RoundToFloat32(),
        steps.Columns(4, (steps.Branch(np.arange(4), ()),)),
        steps.Select(np.arange(4) > 0),
    )
    assert set(map(type, all_steps)) == set(steps.Step.__subclasses__()) - {IsomapPlaceholder}
    return Inputs(3, steps=all_steps)


def test_steps_stay_on_cuda(every_step):
    assert_runs_on_cuda(replace(make_model(make_curved_surface(60, 3)), inputs=every_step))


def test_learned_map_stays_on_cuda(every_step):
    errors = dict.fromkeys(["tolerance", "median_error", "p99_error", "max_error"], 0.1)
    assert_runs_on_cuda(
        LearnedMap(
            inputs=every_step,
            layers=((np.ones((3, 4)), np.ones(4)), (np.ones((4, 2)), np.ones(2))),
            spread=np.ones(2),
            n_samples=60,
            metric="euclidean",
            approximation=Approximation(method="mlp", **errors),
        )
    )


def test_wide_model_stays_on_cuda():
    assert_runs_on_cuda(make_model(make_curved_surface(300, 400)))
