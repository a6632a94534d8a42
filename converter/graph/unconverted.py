"""Embed a few points with a model that has not been converted, as cross-validation does.

scikit-learn finds the neighbors. One small graph projects them for every model, since it takes the
geodesic matrix as an input.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from converter.graph.evaluation import compile_graph
from converter.graph.projection import MAX_DISTANCE, project_in_float64
from converter.graph.tiling import Tiling
from converter.graph.tracing import F64, INT, Tensor, op
from converter.model.arrays import Floats
from converter.model.fitted import FittedIsomap
from converter.neighbors.sklearn_search import SklearnSearch, get_search_arguments

_MAX_PATHS = 50_000_000  # They take about half as long as the smallest conversion.
_MAX_TRAINING_VALUES = 4_000_000  # The search over them is built again for each call.


def embed_unconverted(model: FittedIsomap, points: Any) -> Floats | None:
    """Return the embedding, or None if a conversion is faster or must report an invalid row."""
    table, k = model.geodesics, model.neighbourhood.k or model.n_samples // 8
    if (
        points.shape[0] * k * table.shape[1] > _MAX_PATHS
        or model.n_samples * model.inputs.width > _MAX_TRAINING_VALUES
        or table.dtype != np.float64
        or model.local_scale is not None
        or not isinstance(points, np.ndarray)
    ):
        return None
    indices, distances, counts = SklearnSearch(*get_search_arguments(model))(points)
    max_distance = MAX_DISTANCE * table[0].max()
    if not (counts.all() and 0 <= distances.min() <= distances.max() < max_distance):
        return None
    return _compile_projection()(indices, distances, table, model.weights.T.copy()) + model.bias


@cache
def _compile_projection() -> Callable[..., Floats]:
    def project_rows(indices: Tensor, distances: Tensor, table: Tensor, weights: Tensor) -> Tensor:
        def project_tile(indices: Tensor, distances: Tensor) -> list[Tensor]:
            return [project_in_float64(op.Gather(table, indices), distances, weights)]

        tiling = Tiling(indices.get_length(1) * table.get_length(1) * 8, min_rows=2)
        return tiling.map(project_tile, indices, distances)[0]

    return compile_graph(project_rows, INT, F64, F64, F64)
