"""The metrics that are a sum of per-feature terms, after a change of coordinates.

Neighbors are ranked by *reduced distance*: that sum, before its last monotone step such as the
square root. Weights, whitening and normalization are part of the change of coordinates, so most
metrics reduce to the Euclidean one.
"""

from collections.abc import Callable
from math import pi, sin
from typing import NamedTuple

import numpy as np

from converter.graph.tracing import F64, Tensor, op
from converter.kernels.signatures import NO_DENOMINATOR, SearchParameters
from converter.kernels.terms import TERM_FUNCTIONS, Term
from converter.model.arrays import Floats
from converter.model.metric import Metric
from converter.model.steps import Normalize

TensorMap = Callable[[Tensor], Tensor]
EUCLIDEAN = SearchParameters(distance_exponent=0.5, filter_exponent=0.5)
_EPSILON = float(np.finfo(np.float64).eps)


class MetricForm(NamedTuple):
    """A metric as search parameters, and the maps to the coordinates in which those apply."""

    parameters: SearchParameters
    map_queries: TensorMap | None = None
    map_points: TensorMap | None = None  # If it differs from `map_queries`.


def sum_terms(
    parameters: SearchParameters, points: Tensor, queries: Tensor, weights: Floats | None = None
) -> Tensor:
    """Trace the reduced distances between `points` and `queries`, which broadcast to (n, m, F)."""

    def reduce_term(term: int) -> Tensor:
        terms: Tensor = TERM_FUNCTIONS[Term(term)](points, queries, parameters.term_parameter)
        terms = terms if weights is None else terms * weights
        return terms.max(2) if term == Term.MAXIMUM else terms.sum(2)

    reduced = reduce_term(parameters.term)
    if parameters.denominator_term == NO_DENOMINATOR:
        return reduced
    return reduced / reduce_term(parameters.denominator_term).maximum(parameters.term_parameter)


def convert_to_distance(parameters: SearchParameters, reduced: Tensor) -> Tensor:
    """Trace the distances that correspond to `reduced`."""
    exponent = parameters.distance_exponent
    root = reduced if exponent == 1 else op.Sqrt(reduced) if exponent == 0.5 else reduced**exponent
    distance = root if parameters.distance_scale == 1 else root * parameters.distance_scale
    return _compute_arc(distance) if parameters.is_arc else distance


def convert_to_reduced(parameters: SearchParameters, distance: float) -> float:
    """Return the reduced distance that corresponds to `distance`."""
    if parameters.is_arc:
        distance = 2 * sin(distance / 2) if distance < pi else 3
    with np.errstate(over="ignore"):
        base = np.float64(distance) / parameters.distance_scale
        return float(base ** (1 / parameters.distance_exponent))


def normalize_rows(x: Tensor) -> Tensor:
    """Trace scikit-learn's `normalize`, which leaves rows of zeros unchanged."""
    return Normalize("l2").trace_transform(op, x)  # type: ignore[no-any-return]


def _compute_arc(chord: Tensor) -> Tensor:
    """`2 * asin(chord / 2)`, as a series for a repeatedly halved angle. Asin lacks float64."""
    sine = op.Min(chord, 2) * 0.5
    tangent = sine / (1 + op.Sqrt(op.Abs(1 - sine * sine)))
    for _ in range(5):
        tangent = tangent / (1 + op.Sqrt(1 + tangent * tangent))
    square = tangent * tangent
    return 128 * tangent * (1 - square * (1 / 3 - square * (1 / 5 - square / 7)))


def _scale_features(scales: Floats | None, points: Floats) -> TensorMap | None:
    """Centering comes first, so that data far from the origin keeps its precision."""
    return None if scales is None else lambda x: (x - points[:1]) * scales


def _describe_minkowski(power: float, weights: Floats | None, points: Floats) -> MetricForm:
    if power == np.inf:
        chebyshev = SearchParameters(Term.MAXIMUM, filter_term=Term.MAXIMUM)
        return MetricForm(
            chebyshev, _scale_features(weights if weights is None else np.sign(weights), points)
        )
    if power in (1, 2):
        parameters = (
            EUCLIDEAN if power == 2 else SearchParameters(Term.ABSOLUTE, filter_term=Term.ABSOLUTE)
        )
    else:
        # The filter measures a cheaper norm, which is at most a known multiple of this one.
        filter_term, filter_power = (Term.ABSOLUTE, 1) if power < 1.5 else (Term.SQUARED, 2)
        parameters = SearchParameters(
            Term.POWER,
            power,
            distance_exponent=1 / power,
            filter_term=filter_term,
            filter_scale=points.shape[1] ** max(0, 1 / filter_power - 1 / power),
            filter_exponent=1 / power,
        )
    return MetricForm(
        parameters, _scale_features(weights if weights is None else weights ** (1 / power), points)
    )


def _describe_sqeuclidean(metric: Metric, points: Floats) -> MetricForm:
    form = _describe_minkowski(2, metric.params.get("w"), points)
    return form._replace(parameters=EUCLIDEAN._replace(distance_exponent=1))


def _describe_mahalanobis(metric: Metric, points: Floats) -> MetricForm:
    inverse = (metric.params["VI"] + metric.params["VI"].T) / 2
    # With a unit diagonal, the eigenvalues stay accurate for features of very different scales.
    scales = np.sqrt(np.where(inverse.diagonal() > 0, inverse.diagonal(), 1))
    values, vectors = np.linalg.eigh(inverse / np.outer(scales, scales))
    whitening = scales[:, None] * vectors * np.sqrt(values.clip(0))
    significant = values[values > len(values) * _EPSILON * values.max()]
    condition = significant.max(initial=1) / significant.min(initial=1)
    parameters = EUCLIDEAN._replace(tie_tolerance=min(len(values) * _EPSILON * condition, 1e-3))
    return MetricForm(parameters, lambda x: (x - points[:1]) @ whitening)


def _describe_cosine(metric: Metric, points: Floats) -> MetricForm:
    """The cosine distance is half the squared distance of unit rows.

    A row of zeros is at distance 1 from every row, so it maps to a unit vector on an extra axis.
    Queries and training points use different extra axes.
    """

    def map_to_sphere(x: Tensor, extra_axis: Floats) -> Tensor:
        unit = normalize_rows(x)
        is_zero = op.ReduceSumSquare(unit, axes=[1]) < 0.5
        return op.Concat(unit, is_zero.astype(F64) * extra_axis, axis=1)

    query_axis, point_axis = np.eye(2)
    return MetricForm(
        EUCLIDEAN._replace(distance_scale=0.5, distance_exponent=1),
        lambda x: map_to_sphere(x, query_axis),
        lambda x: map_to_sphere(x, point_axis),
    )


def _describe_correlation(metric: Metric, points: Floats) -> MetricForm:
    def standardize_rows(x: Tensor) -> Tensor:
        centered = x - x.sum(1, keepdims=True) / points.shape[1]
        return op.Div(centered, op.ReduceL2(centered, axes=[1]))

    return MetricForm(EUCLIDEAN._replace(distance_scale=0.5, distance_exponent=1), standardize_rows)


def _describe_haversine(metric: Metric, points: Floats) -> MetricForm:
    def map_to_sphere(x: Tensor) -> Tensor:
        sines, cosines = op.Sin(x), op.Sin(x + pi / 2)  # Cos lacks float64 on the CPU.
        equatorial = op.Concat(
            cosines.get_column(1), sines.get_column(1), axis=1
        ) * cosines.get_column(0)
        return op.Concat(equatorial, sines.get_column(0), axis=1)

    return MetricForm(EUCLIDEAN._replace(is_arc=True), map_to_sphere)


def _describe_braycurtis(metric: Metric, points: Floats) -> MetricForm:
    denominator = Term.SUM_OF_MAGNITUDES if metric.tree else Term.MAGNITUDE_OF_SUM
    parameters = SearchParameters(
        Term.ABSOLUTE, denominator_term=denominator, filter_term=Term.ABSOLUTE
    )
    weights = metric.params.get("w")
    return MetricForm(parameters, None if weights is None else lambda x: x * weights)


def _describe_hamming(metric: Metric, points: Floats) -> MetricForm:
    total_weight = float(metric.params["w"].sum()) if metric.params else points.shape[1]
    return MetricForm(
        SearchParameters(Term.UNEQUAL, distance_scale=1 / total_weight, filter_term=Term.UNEQUAL)
    )


def _with_power(power: float) -> Callable[[Metric, Floats], MetricForm]:
    return lambda metric, points: _describe_minkowski(
        float(metric.params.get("p", power)), metric.params.get("w"), points
    )


METRIC_FORMS: dict[str, Callable[[Metric, Floats], MetricForm]] = {
    "braycurtis": _describe_braycurtis,
    "canberra": lambda *_: MetricForm(SearchParameters(Term.CANBERRA, filter_term=Term.CANBERRA)),
    "chebyshev": _with_power(np.inf),
    "correlation": _describe_correlation,
    "cosine": _describe_cosine,
    "euclidean": _with_power(2),
    "hamming": _describe_hamming,
    "haversine": _describe_haversine,
    "mahalanobis": _describe_mahalanobis,
    "manhattan": _with_power(1),
    "minkowski": _with_power(2),
    "seuclidean": lambda metric, points: _describe_minkowski(2, 1 / metric.params["V"], points),
    "sqeuclidean": _describe_sqeuclidean,
}
