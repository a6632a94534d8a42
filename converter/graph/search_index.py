"""Build the constant inputs of `FindNeighbors`: the training points and the kernel's filter.

The filter holds the points in float32, in leaves of a k-d order. The kernel either scores all
leaves, or only those whose bounding boxes are near. For Euclidean distance, the filter may keep
just the leading principal components. These choices affect speed only, and are made from counts on
a sample, so the same model always gives the same graph.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from sklearn.utils.extmath import randomized_svd

from converter.kernels.signatures import (
    LEAF_SIZE,
    ROUNDING_TOLERANCE,
    SearchParameters,
    count_blocks,
)
from converter.kernels.terms import Term
from converter.model.arrays import Floats, Indices
from converter.system.cores import limit_to_one_thread

_EPSILON = float(np.finfo(np.float32).eps)
_SCIPY_METRICS = {
    Term.SQUARED: "euclidean",
    Term.ABSOLUTE: "cityblock",
    Term.MAXIMUM: "chebyshev",
    Term.CANBERRA: "canberra",
    Term.UNEQUAL: "hamming",
}
_COMPONENT_COUNTS = 7, 15, 31, 63, 95, 127, 191, 255  # One more coordinate holds the remainder.
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_TERMS = 32, 50_000_000
_MIN_ROUNDED_FEATURES = 96  # From here on, reading float64 rows dominates the exact distances.
# Measured times, in units of one multiply-add of the filter's matrix product.
_SCORE_COST, _TERM_COST, _LEAF_COST, _LEAF_TERM_COST = 6, 3, 2000, 4
_CANDIDATE_COST, _CANDIDATE_FEATURE_COST = 1000, 12


class _Filter(NamedTuple):
    coordinates: Floats  # (M, r)
    basis: Floats  # (F, r - 1), or (F, 0) if the coordinates are the features
    order: Indices | None = None  # Set if the kernel prunes by bounding boxes.


def build_search_index(
    parameters: SearchParameters, points: Floats, allows_rounding: bool
) -> tuple[SearchParameters, dict[str, NDArray[Any]]]:
    """Choose a filter for `points`, and build the arrays of `FindNeighbors`.

    Parameters
    ----------
    parameters
        The metric and the neighborhood.
    points
        The training points (M, F), in the metric's coordinates.
    allows_rounding
        Whether distances may be computed from a float32 copy of `points`.

    Returns
    -------
    tuple
        `parameters` with the filter's fields set, and the arrays by input name.
    """
    is_norm = parameters.filter_term not in (Term.CANBERRA, Term.UNEQUAL)
    center = np.median(points[:: -(-len(points) // 1000)], axis=0) * is_norm
    centered = points - center
    squared_norms = np.einsum("ij,ij->i", centered, centered)
    unit = 2.0 ** np.ceil(np.log2(max(centered.max(), -centered.min()) or 1))
    centered /= unit
    parameters = parameters._replace(
        filter_unit=unit, filter_scale=parameters.filter_scale / (unit if is_norm else 1)
    )
    with limit_to_one_thread():  # On a busy machine, BLAS threads mostly wait for each other.
        coordinates, basis, order = _choose_filter(parameters, centered)

    feature_count, component_count = basis.shape
    error = (coordinates.shape[1] + 8) * _EPSILON
    if component_count:  # The error of the projection, which also enters the remainder's length.
        error += 1.1 * (feature_count + 8) * (component_count**0.5 + 2) * _EPSILON
    parameters = parameters._replace(filter_error=error)
    if order is None and parameters.filter_term == Term.SQUARED:
        parameters = parameters._replace(filter_term=Term.PRODUCT)
        factors = np.column_stack([-2 * coordinates, np.square(coordinates).sum(axis=1)])
    else:
        factors = coordinates
    members = _compute_kd_order(coordinates) if order is None else order
    leaves = _group_rows(factors.astype(np.float32)[members])
    leaf_boxes = _group_boxes(leaves, leaves)[: 0 if order is None else None]
    padded_basis = np.pad(basis.T, ((0, -component_count % LEAF_SIZE), (0, 0)))

    rounded = np.empty((0, feature_count), np.float32)
    extent = float(np.sqrt(squared_norms.max()))
    is_near_origin = np.linalg.norm(center) <= 4 * extent and 1e-10 < extent < 1e10
    is_wide = parameters.term == Term.SQUARED and feature_count >= _MIN_ROUNDED_FEATURES
    if allows_rounding and is_wide and is_near_origin:
        rounded = points.astype(np.float32)
        # Rounding moves a squared distance d**2 by up to 2 d e, which this margin covers twice.
        squared_error = np.square(points - rounded).sum(axis=1).max()
        noise = 5 * squared_error / ROUNDING_TOLERANCE
        parameters = parameters._replace(rounding_noise=noise, max_rounded_reduced=4 * extent**2)
    return parameters, {
        "points": points,
        "rounded_points": rounded,
        "center": center,
        "basis": _group_rows(padded_basis.astype(np.float32)),
        "leaves": leaves,
        "members": np.pad(members, (0, -len(members) % LEAF_SIZE), constant_values=-1).reshape(
            -1, LEAF_SIZE
        ),
        "leaf_boxes": leaf_boxes,
        "group_boxes": _group_boxes(leaf_boxes[:, 0], leaf_boxes[:, 1]),
        "squared_norms": squared_norms,
    }


def _compute_kd_order(coordinates: Floats) -> Indices:
    """Order the rows so that every leaf, and every group of leaves, is a cell of a k-d tree."""
    order = np.arange(len(coordinates), dtype=np.int32)
    cells = [order]
    while cells:
        if len(cell := cells.pop()) > LEAF_SIZE:
            widest = np.ptp(coordinates[cell[:: -(-len(cell) // 256)]], axis=0).argmax()
            multiple = LEAF_SIZE if len(cell) <= LEAF_SIZE**2 else LEAF_SIZE**2
            split = -(-len(cell) // (2 * multiple)) * multiple
            cell[:] = cell[coordinates[cell, widest].argpartition(split)]
            cells += [cell[:split], cell[split:]]
    return order


def _group_rows(rows: NDArray[Any]) -> NDArray[Any]:
    """Reshape (m, r) to blocks (m / LEAF_SIZE, r, LEAF_SIZE). The last row repeats as padding."""
    padded = np.concatenate([rows, np.repeat(rows[-1:], -len(rows) % LEAF_SIZE, axis=0)])
    blocks = padded.reshape(count_blocks(len(rows)), LEAF_SIZE, rows.shape[1])
    return np.ascontiguousarray(blocks.swapaxes(1, 2))


def _group_boxes(lows: Floats, highs: Floats) -> Floats:
    """Return the bounding box of each block of `lows` and `highs`, again in blocks."""
    return np.stack([_group_rows(lows.min(axis=2)), _group_rows(highs.max(axis=2))], axis=1)


def _choose_filter(parameters: SearchParameters, centered: Floats) -> _Filter:
    """Return the filter with the least work on a sample of training points."""
    sample_count, feature_count = centered.shape
    row_count = int(np.clip(_MAX_SAMPLE_TERMS // centered.size, 4, _MAX_SAMPLE_ROWS))
    sample = np.random.default_rng(0).integers(sample_count, size=row_count)
    term = Term(parameters.filter_term)

    def compute_distances(queries: Floats, others: Floats) -> Floats:
        distances = cdist(queries, others, _SCIPY_METRICS[term])  # type: ignore[call-overload]
        return np.asarray(distances * (feature_count if term == Term.UNEQUAL else 1))

    k = min(parameters.n_neighbors, sample_count - 1)
    distances = compute_distances(centered[sample], centered)
    radius = parameters.filter_scale * parameters.reduced_radius**parameters.filter_exponent
    limits = np.minimum(np.partition(distances, k, axis=1)[:, k : k + 1], radius)

    options: list[tuple[float, _Filter]] = []
    for coordinates, basis in _list_projections(centered, term):
        queries, width = coordinates[sample], coordinates.shape[1]
        bounds = compute_distances(queries, coordinates) if basis.size else distances
        candidate_count = np.count_nonzero(bounds <= limits) / row_count
        cost = candidate_count * (_CANDIDATE_COST + _CANDIDATE_FEATURE_COST * feature_count)
        cost += basis.size
        scan_cost = sample_count * (
            _SCORE_COST + width * (1 if term == Term.SQUARED else _TERM_COST)
        )
        options.append((cost + scan_cost, _Filter(coordinates, basis)))
        if cost < min(option[0] for option in options):
            order = _compute_kd_order(coordinates)
            leaves = _group_rows(coordinates[order])
            lows, highs = leaves.min(axis=2), leaves.max(axis=2)
            boxes = np.vstack([compute_distances(z[None], z.clip(lows, highs)) for z in queries])
            # Each query also scores two or more blocks of boxes.
            leaf_count = np.count_nonzero(boxes <= limits) / row_count + 2
            tree_cost = leaf_count * (_LEAF_COST + _LEAF_TERM_COST * LEAF_SIZE * width)
            options.append((cost + tree_cost, _Filter(coordinates, basis, order)))
    return min(options, key=lambda option: option[0])[1]


def _list_projections(centered: Floats, term: Term) -> Iterator[tuple[Floats, Floats]]:
    """Yield coordinates and their basis: all features, then ever more principal components."""
    sample_count, feature_count = centered.shape
    yield centered, np.empty((feature_count, 0))
    counts = [
        r for r in _COMPONENT_COUNTS if 2 * r * (sample_count + feature_count) < centered.size
    ]
    if term != Term.SQUARED or not counts or centered.size < 50_000:
        return
    subset = centered[:: -(-sample_count // 2000)]
    directions = randomized_svd(subset, counts[-1], n_iter=2, random_state=0)[2]
    basis = np.linalg.qr(directions.T)[0]
    projected, squared_norms = centered @ basis, np.einsum("ij,ij->i", centered, centered)
    for count in counts:
        remainder = squared_norms - np.square(projected[:, :count]).sum(axis=1)
        yield np.column_stack([projected[:, :count], np.sqrt(remainder.clip(0))]), basis[:, :count]
