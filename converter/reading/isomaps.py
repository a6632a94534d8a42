"""Convert an Isomap or a FastIsomap, and a neighbors transformer before it, to the fitted type."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np
from scipy.sparse import csr_array

from converter import archive
from converter.errors import ModelError
from converter.model.arrays import Floats, Indices, is_permutation, require_array
from converter.model.fitted import FittedIsomap, Inputs, Neighborhood, fold_projection
from converter.model.metric import Metric
from converter.model.search import MetricAlias, SearchSettings
from converter.reading.registry import EstimatorReader, ReaderTable
from converter.reading.stubs import ObjectStub, resolve_value, to_floats
from converter.system.containers import make_corruption_error

# The parameters that every neighbors estimator saves, and that `read_search` covers.
SEARCH_PARAMETERS = "algorithm leaf_size metric metric_params n_neighbors p radius"
_MAX_METRIC_PARAMETERS = 8
_MAX_ARRAYS = 1000


def read_search(search: ObjectStub) -> tuple[Metric, Floats | csr_array | None, SearchSettings]:
    """Read a fitted neighbors estimator.

    Returns
    -------
    metric : Metric
    points : ndarray, csr_array or None
        The training points; None if the metric is precomputed.
    settings : SearchSettings
        The search that the saving release runs for float64 queries.
    """
    name, saved_params = search["effective_metric_"], search["effective_metric_params_"]
    params = {}
    if isinstance(name, str):
        if len(saved_params) > _MAX_METRIC_PARAMETERS:
            raise make_corruption_error(f"the metric has {len(saved_params)} parameters")
        name = name[:40]
        params = {
            key[:40]: to_floats(resolve_value(value))
            for key, value in saved_params.items()
            if value is not None
        }
    algorithm = search["_fit_method"]
    metric = Metric.from_sklearn(name, params, tree=algorithm != "brute")
    if metric.traits.precomputed:
        return metric, None, SearchSettings("brute")
    points = search["_fit_X"]
    is_sparse = isinstance(points, csr_array)
    # From 1.2 to 1.4.0, sparse Euclidean search uses a heap. Later, it does only under this alias.
    if is_sparse and name == "euclidean" and (1, 2) <= search.release < (1, 4, 1):
        name = "l2"
    is_float64 = getattr(points, "dtype", None) in ("<f8", ">f8")
    settings = SearchSettings(
        algorithm,
        int(search["leaf_size"]),
        is_float64 and search.release >= ((1, 2) if is_sparse else (1, 1)),
        name if name in get_args(MetricAlias) else None,
        _read_tree_order(search, points),
    )
    if is_sparse:
        return metric, points if points.dtype.kind == "f" else points.astype(np.float64), settings
    points = to_floats(points)
    require_array("the training data", points, None, None, missing=True)
    points = np.require(points, requirements=["C", "ALIGNED"])
    return settings.resolve_metric(metric), points, settings


def use_float32_search(model: FittedIsomap, release: tuple[int, ...]) -> FittedIsomap:
    """Return `model` with the search that scikit-learn `release` runs for float32 queries.

    A tree, and brute force over points of another dtype, convert the queries to float64.
    """
    settings, points = model.search, model.points
    if not settings or settings.algorithm != "brute" or points is None or points.dtype != "float32":
        return model
    settings = replace(settings, dtype="float32", uses_heap=release >= (1, 2))
    is_sparse = isinstance(points, csr_array)
    metric = model.metric if is_sparse else settings.resolve_metric(model.metric)
    return replace(model, search=settings, metric=metric)


def merge_graph_transformer(transformer: ObjectStub, model: FittedIsomap) -> FittedIsomap:
    """Combine a neighbors transformer and the precomputed Isomap after it into one search.

    Raises
    ------
    ModelError
        Unless the transformer has mode="distance" and `model` has metric="precomputed".
    """
    if not model.metric.traits.precomputed or transformer["mode"] != "distance":
        raise ModelError(
            f"a {transformer.class_name} requires mode='distance' and an Isomap with "
            "metric='precomputed' after it; set both, or drop the step, and fit again"
        )
    k, radius = model.neighbourhood.k, model.neighbourhood.radius
    metric, points, settings = GRAPH_TRANSFORMERS.read_estimator(transformer)
    if transformer.class_name == "KNeighborsTransformer":
        # It returns one extra neighbor, because a training point is its own nearest neighbor.
        graph_k = int(transformer["n_neighbors"]) + 1
        k = graph_k if k is None else min(k, graph_k)
        settings = replace(settings, n_neighbors=graph_k)
    else:
        graph_radius = float(transformer["radius"])
        radius = graph_radius if radius is None else min(radius, graph_radius)
        settings = replace(settings, radius=graph_radius)
    return replace(
        model,
        inputs=Inputs(model.n_samples if points is None else points.shape[1]),
        points=points,
        metric=metric,
        neighbourhood=Neighborhood(k, radius),
        search=settings,
    )


def _read_isomap(isomap: ObjectStub) -> FittedIsomap:
    search, kernel_pca = isomap["nbrs_"], isomap["kernel_pca_"]
    has_old_names = "lambdas_" in kernel_pca  # before scikit-learn 1.0
    eigenvalues = kernel_pca.get_floats("lambdas_" if has_old_names else "eigenvalues_")
    eigenvectors = kernel_pca.get_floats("alphas_" if has_old_names else "eigenvectors_")
    kernel_means = kernel_pca["_centerer"].get_float64("K_fit_rows_")
    require_array("the list of eigenvalues", eigenvalues, None)
    require_array("the matrix of eigenvectors", eigenvectors, None, len(eigenvalues))
    require_array("the kernel's means", kernel_means, len(eigenvectors))
    # A float32 model rounds its axes and its overall kernel mean to float32. That error is
    # significant in components with small eigenvalues, so it is reproduced.
    axes = np.where(eigenvalues != 0, eigenvectors / np.sqrt(eigenvalues), 0).astype(np.float64)
    weights, bias = fold_projection(axes, kernel_means)
    mean_error = kernel_pca["_centerer"].get_float64("K_fit_all_").item() - kernel_means.mean()
    if isomap["n_neighbors"] is None:
        neighborhood = Neighborhood(radius=float(search["radius"]))
    else:
        neighborhood = Neighborhood(k=int(search["n_neighbors"]))
    metric, points, settings = read_search(search)
    return FittedIsomap(
        inputs=Inputs(len(eigenvectors) if points is None else points.shape[1]),
        points=points,
        metric=metric,
        neighbourhood=neighborhood,
        geodesics=isomap.get_floats("dist_matrix_"),
        weights=weights,
        bias=bias + mean_error * axes.sum(axis=0),
        embedding=isomap.get_float64("embedding_"),
        eigenvalues=eigenvalues.astype(np.float64),
        search=settings,
    )


def _read_fast_isomap(isomap: ObjectStub) -> FittedIsomap:
    """`model_` is the fitted type in a live estimator, and its flattened archive in a file."""
    model: Any = isomap.get_unresolved("model_")
    if not isinstance(model, FittedIsomap):
        manifest, arrays = model
        # A small pickle can reference one large array any number of times.
        if len({id(array) for array in arrays}) != len(arrays) or len(arrays) > _MAX_ARRAYS:
            raise make_corruption_error("an array is used twice")
        model = archive.deserialize_value(manifest, [resolve_value(array) for array in arrays])
    if not isinstance(model, FittedIsomap):
        raise make_corruption_error("the FastIsomap holds no Isomap")
    return model


def _read_tree_order(search: ObjectStub, points: Any) -> Indices | None:
    """Return the index array of the saved tree, if it is a permutation. Nothing else is read."""
    match search.state.get("_tree"):
        case ObjectStub(state=[_, saved_order, *_]):
            order = resolve_value(saved_order)
        case live_tree if hasattr(live_tree, "get_arrays"):
            order = live_tree.get_arrays()[1]
        case _:
            return None
    return order if is_permutation(order, len(points)) else None


ISOMAPS = ReaderTable[FittedIsomap](
    EstimatorReader(
        "Isomap",
        _read_isomap,
        handled="metric metric_params n_neighbors neighbors_algorithm p radius",
        ignored="eigen_solver max_iter n_components n_jobs path_method tol",
    ),
    EstimatorReader(
        "FastIsomap",
        _read_fast_isomap,
        handled="conformal metric metric_params n_neighbors neighbors_algorithm p radius",
        ignored="""eigen_solver max_iter max_memory n_components n_jobs n_landmarks path_method
            random_state tol""",
        package="converter",
    ),
)

GRAPH_TRANSFORMERS = ReaderTable(
    EstimatorReader(
        "KNeighborsTransformer RadiusNeighborsTransformer",
        read_search,
        handled=f"mode {SEARCH_PARAMETERS}",
        ignored="n_jobs",
    )
)
