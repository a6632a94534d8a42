"""Turn an Isomap into ONNX, run it, or fit one.

    model file --read--+
                       +--> FittedIsomap --build--> ONNX graph --run--> Embedder
    data -------fit----+

The public names are imported lazily, so a process that only embeds never imports scikit-learn or
the graph builder.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# onnxruntime reads this once, when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from converter.approximation import compact
    from converter.embedder import Embedder
    from converter.errors import IsomapError, ModelError, PointsError
    from converter.export.conversion import convert, to_onnx
    from converter.fitting import FastIsomap
    from converter.fitting.from_table import fit_table

__all__ = [
    "Embedder",
    "FastIsomap",
    "IsomapError",
    "ModelError",
    "PointsError",
    "compact",
    "convert",
    "fit_table",
    "register_skl2onnx",
    "to_onnx",
]

_MODULE_BY_NAME = {
    "Embedder": "embedder",
    "FastIsomap": "fitting",
    "IsomapError": "errors",
    "ModelError": "errors",
    "PointsError": "errors",
    "compact": "approximation",
    "convert": "export.conversion",
    "fit_table": "fitting.from_table",
    "to_onnx": "export.conversion",
}


def register_skl2onnx() -> None:
    """Let `skl2onnx.to_onnx` convert pipelines that hold an `Isomap` or a `FastIsomap`."""
    from sklearn.manifold import Isomap

    from converter.export.skl2onnx_plugin import register_estimators
    from converter.fitting import FastIsomap

    register_estimators(Isomap, FastIsomap)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'converter' has no attribute {name!r}")
    return getattr(import_module(f"converter.{_MODULE_BY_NAME[name]}"), name)
