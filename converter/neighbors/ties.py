"""How close two reduced distances must be for scikit-learn's rounding to decide their order."""

import numpy as np
from scipy.sparse import csr_array

from converter.model.fitted import FittedIsomap
from converter.model.search import SearchSettings

TIE_TOLERANCE = 1e-10  # Relative. It is well above the rounding error of the input steps.
_FLOAT32_TIE_TOLERANCE = 2e-6


def get_tie_tolerance(settings: SearchSettings) -> float:
    """Return the relative difference within which reduced distances count as tied."""
    return TIE_TOLERANCE if settings.dtype == "float64" else _FLOAT32_TIE_TOLERANCE


def estimate_tie_noise(model: FittedIsomap, settings: SearchSettings) -> float:
    """Return the absolute error that cancellation can add in scikit-learn's reduced distances."""
    traits, points, feature_count = model.metric.traits, model.points, model.inputs.width
    relative_error = 4 * (feature_count + 8) * float(np.finfo(settings.dtype).eps)
    if points is None or settings.algorithm != "brute" or not traits.by_products:
        return relative_error * traits.angular
    if isinstance(points, csr_array):
        return relative_error * float(points.astype(np.float64).power(2).sum(axis=1).max())
    if settings.origin is not None:
        points = points - settings.origin
    if traits.allows_missing:  # A distance is scaled up from as little as one feature.
        points, relative_error = np.nan_to_num(points), relative_error * feature_count
    return relative_error * float(np.einsum("ij,ij->i", points, points, dtype=np.float64).max())
