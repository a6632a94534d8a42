"""Diagnostics of a fitted Isomap, and sweeps over `n_neighbors` or `radius`.

The functions are imported on first use, so that the server can import `schema` without
scikit-learn.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from converter.diagnostics.checks import diagnose
    from converter.diagnostics.parameter_sweep import sweep, sweep_model

__all__ = ["diagnose", "sweep", "sweep_model"]

_MODULE_BY_NAME = {
    "diagnose": "checks",
    "sweep": "parameter_sweep",
    "sweep_model": "parameter_sweep",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
