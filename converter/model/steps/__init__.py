"""The transformations of a pipeline before and after the Isomap.

Each supported scikit-learn transformer reduces to a sequence of these steps. A subclass of `Step`
validates its arrays, rebuilds its transformer, traces its ONNX nodes and inverts itself.
"""

from converter.model.steps.base import Step, Steps
from converter.model.steps.columns import (
    Branch,
    Columns,
    Impute,
    Lookup,
    OneHot,
    RoundToFloat32,
    Select,
    Sparse,
)
from converter.model.steps.linear import Normalize, Project, Rescale, Standardize
from converter.model.steps.nonlinear import Function, Power, Products, Quantile

__all__ = [
    "Branch",
    "Columns",
    "Function",
    "Impute",
    "Lookup",
    "Normalize",
    "OneHot",
    "Power",
    "Products",
    "Project",
    "Quantile",
    "Rescale",
    "RoundToFloat32",
    "Select",
    "Sparse",
    "Standardize",
    "Step",
    "Steps",
]
