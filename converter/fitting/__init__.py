"""Fit an Isomap from data.

    neighbors --> bridges --> (conformal) --> shortest_paths --> mds --> FittedIsomap

`isomap.fit_isomap` runs these stages, and `FastIsomap` is its scikit-learn estimator. In shapes,
M is the number of training points, L of landmarks, F of features and C of components.
"""

from converter.fitting.estimator import FastIsomap
from converter.fitting.refitting import refit_model

__all__ = ["FastIsomap", "refit_model"]
