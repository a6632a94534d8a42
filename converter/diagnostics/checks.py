"""Run all diagnostic checks on a fitted model."""

from collections.abc import Iterator

import numpy as np

from converter.diagnostics.connectivity import GraphReport, check_graph
from converter.diagnostics.dominance import check_dominant_feature
from converter.diagnostics.holes import compute_empty_midpoint_fraction
from converter.diagnostics.outliers import find_outliers, make_outlier_warning
from converter.diagnostics.remedies import Remedy, find_straightening_remedy
from converter.diagnostics.schema import Diagnostics, Problem
from converter.errors import ModelError
from converter.fitting.mds import project_geodesics
from converter.fitting.spectrum import MAX_DIMENSION, Spectrum, sample_indices
from converter.model.arrays import Floats
from converter.model.fitted import FittedIsomap
from converter.reading import read_model
from converter.system.execution import ExecutionContext

_MIN_POINTS_PER_ORTHANT = 30  # With fewer, most points of a manifold lie on its boundary.
# Graph paths only approximate geodesics. That alone gives a negative eigenvalue ratio of up to a
# base value, plus an increment for each of the first few dimensions.
_BASE_NEGATIVE_RATIO, _NEGATIVE_RATIO_PER_DIMENSION, _MAX_INCREMENTS = 0.08, 0.01, 8
_HOLE_SAMPLE_SIZE = 4_000  # Enough to detect a hole of a few percent of a surface.
_MAX_EMPTY_MIDPOINT_FRACTION = 0.015  # Random gaps in a convex shape stay below this.
# Clustered data, such as digits, gains a little from every further dimension and has no true one.
# A true dimension's eigenvalue is at least this multiple of the next.
_MIN_EIGENGAP_RATIO = 2.25
_MIN_RESIDUAL_GAIN = 0.05  # A smaller decrease in residual variance is hard to see in a plot.


def diagnose(source: object) -> Diagnostics:
    """Estimate a model's intrinsic dimension, and check Isomap's assumptions on its training data.

    Parameters
    ----------
    source : path-like or estimator
        A model file, or a fitted `Isomap`, `FastIsomap` or `Pipeline`.

    Returns
    -------
    Diagnostics
        The spectrum's statistics, and a warning for each violated assumption.

    Raises
    ------
    ModelError
        If `source` cannot be read, or is an `mlp` model.
    """
    model = read_model(source)
    if not isinstance(model, FittedIsomap):
        raise ModelError("an mlp model holds no geodesics; diagnose the exact model")
    n_components = len(model.bias)
    max_dimension = max(MAX_DIMENSION, n_components)
    spectrum = Spectrum.from_geodesics(model.geodesics, model.landmarks, max_dimension)
    graph_report = check_graph(model, ExecutionContext())
    problems, is_distorted = list(graph_report.problems), True
    if graph_report.has_valid_geodesics:
        if len(outlier_rows := find_outliers(model, spectrum.columns)):
            problems.append(make_outlier_warning(model, outlier_rows))
        is_distorted = bool(problems)
        problems += check_dominant_feature(model, outlier_rows)
        problems += _check_sample_size(model, spectrum)
        problems += _check_flatness(model, spectrum, is_distorted)
        if not is_distorted:  # Bridges, short circuits and outliers add false holes and dimensions.
            problems += _check_holes(model, spectrum)
            problems += _check_n_components(n_components, spectrum)
    is_inflated = is_distorted and spectrum.intrinsic_dimension > 1
    component_sizes = graph_report.component_sizes
    return Diagnostics(
        explained_variance_ratio=spectrum.explained_variance_ratio.tolist(),
        residual_variance=spectrum.residual_variance.tolist(),
        intrinsic_dimension=spectrum.intrinsic_dimension,
        n_components=n_components,
        dimension_inflated=is_inflated,
        dimension_note=_format_dimension_note(spectrum, n_components, graph_report, is_inflated),
        negative_eigenvalue_ratio=spectrum.negative_eigenvalue_ratio,
        sampled_points=len(spectrum.columns),
        part_sizes=None if component_sizes is None else list(component_sizes),
        short_circuits=graph_report.short_circuit_count,
        warnings=problems,
    )


def _format_dimension_note(
    spectrum: Spectrum, n_components: int, graph_report: GraphReport, is_inflated: bool
) -> str:
    dimension = spectrum.intrinsic_dimension
    note = f"The model keeps {n_components} {'component' if n_components == 1 else 'components'}"
    note += f", with a residual variance of {spectrum.get_residual_variance(n_components):.1%}"
    if dimension != n_components:
        note += f"; with {dimension} it would be {spectrum.get_residual_variance(dimension):.1%}"
    if is_inflated:
        cause = "The defects of the neighborhood graph" if graph_report.problems else "The outliers"
        note += f". {cause} may inflate the intrinsic dimension, so correct them first"
    return f"{note}."


def _check_sample_size(model: FittedIsomap, spectrum: Spectrum) -> Iterator[Problem]:
    dimension = spectrum.intrinsic_dimension
    if model.n_samples < (min_samples := _MIN_POINTS_PER_ORTHANT * 2**dimension):
        yield Problem(
            code="too_few_points",
            message=f"{model.n_samples:,} points are too few to sample a manifold of dimension "
            f"{dimension}, so graph paths approximate its geodesics poorly.",
            remedy=f"Fit on {min_samples:,} points or more, or compare the result with PCA.",
            needs_more_rows=True,
        )


def _check_flatness(
    model: FittedIsomap, spectrum: Spectrum, is_distorted: bool
) -> Iterator[Problem]:
    increment_count = min(spectrum.intrinsic_dimension, _MAX_INCREMENTS)
    threshold = _BASE_NEGATIVE_RATIO + _NEGATIVE_RATIO_PER_DIMENSION * increment_count
    if (ratio := spectrum.negative_eigenvalue_ratio) > threshold:
        if is_distorted:
            remedy = Remedy("Correct the problems above first, as they have the same effect.", {})
        else:
            remedy = find_straightening_remedy(
                model,
                lambda _, trial: trial.negative_eigenvalue_ratio,
                threshold,
                ExecutionContext(),
            ) or Remedy(
                "No neighborhood was found that makes it flat. Fit smaller patches of the data, "
                "or treat embedded distances as approximate.",
                {},
            )
        yield Problem(
            code="not_flat",
            message=f"The geodesics fit no flat space: a negative eigenvalue is {ratio:.0%} of the "
            "largest. The manifold is curved or closed, like a sphere or a ring.",
            remedy=remedy.text,
            options=remedy.options,
        )


def _measure_holes(geodesics: Floats, spectrum: Spectrum) -> float:
    rows = sample_indices(len(geodesics), _HOLE_SAMPLE_SIZE)
    sample = geodesics[np.ix_(rows, spectrum.columns)]
    coordinates = project_geodesics(sample, spectrum.weights, spectrum.bias)
    return compute_empty_midpoint_fraction(coordinates[:, : max(spectrum.intrinsic_dimension, 2)])


def _check_holes(model: FittedIsomap, spectrum: Spectrum) -> Iterator[Problem]:
    if (fraction := _measure_holes(model.geodesics, spectrum)) > _MAX_EMPTY_MIDPOINT_FRACTION:
        remedy = find_straightening_remedy(
            model, _measure_holes, _MAX_EMPTY_MIDPOINT_FRACTION, ExecutionContext()
        ) or Remedy(
            "Add points where they are missing, fit convex patches of the data, or use a local "
            "method such as LTSA.",
            {},
        )
        yield Problem(
            code="holes",
            message=f"The manifold has holes or is not convex: {fraction:.0%} of the pairs of "
            "points have an empty region at their midpoint. Geodesics go around such a region, "
            "which enlarges it in the embedding.",
            remedy=remedy.text,
            options=remedy.options,
            needs_more_rows=not remedy.options,
        )


def _check_n_components(n_components: int, spectrum: Spectrum) -> Iterator[Problem]:
    dimension = spectrum.intrinsic_dimension
    current_residual = spectrum.get_residual_variance(n_components)
    achievable_residual = spectrum.get_residual_variance(dimension)
    if dimension > n_components and current_residual - achievable_residual > _MIN_RESIDUAL_GAIN:
        last_eigenvalue, next_eigenvalue = spectrum.eigenvalues[dimension - 1 : dimension + 1]
        if last_eigenvalue > _MIN_EIGENGAP_RATIO * next_eigenvalue:
            yield Problem(
                code="more_components",
                message=f"The data has {dimension} dimensions and the model keeps {n_components}, "
                "so distant points overlap in the embedding. The residual variance is "
                f"{current_residual:.0%}, and would fall to {achievable_residual:.0%}.",
                remedy=f"Fit with n_components={dimension}.",
                options={"n_components": dimension},
            )
