"""`ObjectStub`: one inert representation of live, pickled and skops-serialized objects.

Arrays also remain stubs until an attribute is accessed. They are then created from their bytes by
`numpy.frombuffer`, so the content of a file never reaches a `__setstate__` method.
"""

import re
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from converter.errors import ModelError
from converter.model.arrays import Floats, require_array, require_indices
from converter.model.steps.columns import MAX_FEATURES
from converter.system.containers import detach_array, make_corruption_error, view_as_array

# Their `__dict__` lacks their data, or holds only a pointer to it.
_NATIVE_CLASSES = ("lightgbm.basic.Booster", "sklearn.tree._tree.Tree", "xgboost.core.Booster")


@dataclass(eq=False, repr=False, slots=True)
class ObjectStub:
    """A reference to a class or function, which is never imported or called.

    `stub[name]` returns a resolved attribute, and raises `ModelError` if it is absent.

    Parameters
    ----------
    name
        The module and the name of the class or function, joined by a dot.
    args
        The arguments that a pickle would have passed to it.
    state
        The state that would have been restored: for an estimator, its `__dict__`.
    """

    name: str
    args: Any = ()
    state: Any = None

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]

    @property
    def class_name(self) -> str:
        """The name without the module, which varies between releases."""
        return self.name.rpartition(".")[2]

    @property
    def release(self) -> tuple[int, ...]:
        """The scikit-learn version that saved the estimator; for a live one, the installed one."""
        if (version := self.get("_sklearn_version")) is None:
            import sklearn

            version = sklearn.__version__
        return tuple(map(int, re.findall(r"(?:^|\.)(\d{1,4})", version[:20])))

    def __contains__(self, attribute: str) -> bool:
        return isinstance(self.state, dict) and attribute in self.state

    def __getitem__(self, attribute: str) -> Any:
        return resolve_value(self.get_unresolved(attribute))

    def get(self, attribute: str, default: Any = None) -> Any:
        """Return `attribute` as `resolve_value` gives it, or `default` if it is absent."""
        return self[attribute] if attribute in self else default

    def get_unresolved(self, attribute: str) -> Any:
        """Return `attribute` as it is stored. Raise `ModelError` if it is absent."""
        if attribute in self:
            return self.state[attribute]
        if attribute.endswith("_") or attribute.startswith("_fit"):
            raise ModelError(
                f"the {self.class_name} is not fitted (it has no {attribute}); "
                "call fit, then save it"
            )
        raise make_corruption_error(f"the {self.class_name} has no {attribute}")

    def get_floats(self, attribute: str) -> Floats:
        """Return `attribute` as a float32 array if it is one, otherwise as float64."""
        return to_floats(self[attribute])

    def get_float64(self, attribute: str) -> NDArray[np.float64]:
        """Return a float64 copy of `attribute`."""
        return self.get_floats(attribute).astype(np.float64)


def make_stub(module: str, member: str, state: Any = None) -> ObjectStub:
    """Create a stub for `module.member`, truncated because error messages quote the name.

    Raises
    ------
    ModelError
        If the name is not printable.
    """
    name = f"{module:.200s}.{member:.200s}"
    if not name.isprintable():
        raise make_corruption_error("a class has no valid name")
    return ObjectStub(name, state=state)


def resolve_value(value: Any) -> Any:
    """Normalize one live or deserialized value.

    Returns
    -------
    object
        None, a number, a string, a dtype, an array, a `csr_array`, a built-in container whose
        items are still unresolved, or an `ObjectStub`. An array of objects becomes a list.
    """
    match value:
        case partial(func=function) if function is call_deferred:
            return value()
        case np.generic():
            return value.item()
        case np.ndarray():
            return value.tolist() if value.dtype.hasobject else np.asarray(value)
        case None | int() | float() | str() | list() | tuple() | dict() | np.dtype():
            return value
        case ObjectStub(package="numpy"):
            return _decode_numpy_value(value)
        case ObjectStub(package="scipy", class_name="csr_matrix" | "csr_array"):
            return build_csr(value["data"], value["indices"], value["indptr"], value["_shape"])
        case ObjectStub(package="pandas", class_name="Series" | "DataFrame"):
            return _decode_pandas_values(value)
        case ObjectStub():
            return value
        case sparse.csr_matrix() | sparse.csr_array():
            return build_csr(value.data, value.indices, value.indptr, value.shape)
        case np.ufunc(__name__=function_name) if getattr(np, function_name, None) is value:
            return ObjectStub(f"numpy.{function_name}")
        case FunctionType() | type():
            return make_stub(value.__module__, value.__qualname__)
    name = f"{type(value).__module__}.{type(value).__qualname__}"
    if name.startswith("pandas.") and hasattr(value, "to_numpy"):
        return resolve_value(value.to_numpy())
    if name in _NATIVE_CLASSES:
        return ObjectStub(name, state=value.__getstate__())
    return ObjectStub(name, state=getattr(value, "__dict__", None))


def resolve_items(values: Any) -> list[Any]:
    """Return the resolved items of an array, a list or a tuple.

    Raises
    ------
    ModelError
        If `values` has another type.
    """
    if isinstance(values, np.ndarray):
        return list(values.tolist())
    if not isinstance(values, list | tuple):
        raise make_corruption_error(f"expected a list, got a {get_type_name(values)}")
    return [resolve_value(value) for value in values]


def resolve_bytes(value: Any) -> bytes:
    """Return the content of a live or deserialized `bytes` or `bytearray`.

    Raises
    ------
    ModelError
        If `value` has another type.
    """
    match value:
        case bytes() | bytearray() | memoryview():
            return bytes(value)
        case partial(func=function) if function is call_deferred:
            return resolve_bytes(value())
        case ObjectStub(class_name="bytearray" | "encode", args=[str() as text, _]):
            return text.encode("latin-1")  # before protocol 3
        case ObjectStub(class_name="bytearray", args=[content]):  # before protocol 5
            return resolve_bytes(content)
    raise make_corruption_error(f"expected bytes, got a {get_type_name(value)}")


def call_deferred(read: Any, *args: Any) -> Any:
    """Call `read(*args)`. `resolve_value` evaluates a `partial` of this function on access."""
    return read(*args)


def to_floats(value: Any) -> Floats:
    """Convert an array, a number, or lists nested up to two levels to a float array.

    Returns
    -------
    ndarray
        float32 if `value` is float32, otherwise float64.

    Raises
    ------
    ModelError
        If `value` holds anything but real numbers.
    """
    if isinstance(value, list | tuple):
        value = _convert_lists(value)
    if not isinstance(value, np.ndarray | int | float):
        raise make_corruption_error(f"expected numbers, got a {get_type_name(value)}")
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ModelError(f"the model holds an array of {array.dtype.name}; fit it on real numbers")
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


def get_type_name(value: object) -> str:
    """Return the class name of `value`, or of the object that it represents if it is a stub."""
    return value.class_name if isinstance(value, ObjectStub) else type(value).__name__


def get_qualified_name(value: object) -> str:
    """Return "package.ClassName" for a stub, and "" for any other value."""
    return f"{value.package}.{value.class_name}" if isinstance(value, ObjectStub) else ""


def format_value(value: object) -> str:
    """Return a short representation of a resolved value, for an error message."""
    if isinstance(value, str | int | float | None):
        return f"{value!r:.60}"
    return f"<{get_type_name(value):.60}>"


def build_csr(data: Any, indices: Any, indptr: Any, shape: Any) -> sparse.csr_array:
    """Copy the parts of a CSR matrix into a `csr_array` in canonical form.

    Raises
    ------
    ModelError
        If `indices` or `indptr` is invalid. They are checked before SciPy's compiled code runs.
    """
    row_count, column_count = (int(resolve_value(length)) for length in shape)
    require_array("a sparse matrix", data, None, kinds="biuf", missing=True)
    require_array("a sparse matrix's indptr", indptr, row_count + 1, kinds="iu")
    require_indices("a sparse matrix's indptr", indptr, len(data) + 1)
    require_indices("a sparse matrix's indices", indices, column_count)
    if (indptr[1:] < indptr[:-1]).any():
        raise make_corruption_error("a sparse matrix's indptr is not sorted")
    matrix = sparse.csr_array((data, indices, indptr), shape=(row_count, column_count), copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def decode_dtype(pickled: ObjectStub) -> np.dtype[Any]:
    """Build a dtype from the type code and item size of a pickled one.

    Returns
    -------
    dtype
        Dates and byte strings become void. A structured dtype keeps only its numeric fields.

    Raises
    ------
    ModelError
        If the type code is unknown.
    """
    if pickled.name != "numpy.dtype" or pickled.state[7] & 1:  # NPY_ITEM_REFCOUNT
        return np.dtype(object)
    type_code, byte_order = pickled.args[0], pickled.state[1]
    if not re.fullmatch(r"[<>|=][biufcmMSUV]\d{1,9}", byte_order + type_code):
        raise make_corruption_error("an array has an unknown dtype")
    dtype = np.dtype(f"{byte_order}{re.sub('[mMS]', 'V', type_code)}")
    if type_code[0] != "V" or not (fields := pickled.state[4]):
        return dtype
    # This skips fields such as the category bitsets in a tree's nodes.
    formats = {name: decode_dtype(field[0]) for name, field in fields.items()}
    if not (names := [name for name, field_dtype in formats.items() if field_dtype.kind in "biuf"]):
        return dtype
    offsets = [fields[name][1] for name in names]
    layout = {"names": names, "formats": [formats[name] for name in names], "offsets": offsets}
    return np.dtype(layout | {"itemsize": dtype.itemsize})  # type: ignore[call-overload, no-any-return]


def _convert_lists(values: Any) -> NDArray[np.float64]:
    rows = values if values and isinstance(values[0], list | tuple) else [values]
    # The rows of a small pickle can all reference one long list.
    if sum(len(row) for row in rows) > MAX_FEATURES:
        raise ModelError(
            f"the model holds a list of over {MAX_FEATURES:,} numbers; give it an array instead"
        )
    numbers = [[_require_number(resolve_value(item)) for item in row] for row in rows]
    return np.array(numbers if rows is values else numbers[0], np.float64)


def _require_number(value: object) -> float:
    if not isinstance(value, int | float):
        raise ModelError(
            f"the model holds {format_value(value)} in an array of numbers; fit it on numbers"
        )
    return value


def _decode_numpy_value(pickled: ObjectStub) -> Any:
    match pickled.class_name:
        case "dtype":
            return decode_dtype(pickled)
        case "scalar":
            dtype, data = pickled.args
            return _decode_array(data, dtype, (), False).item()
        case "_reconstruct":
            _, shape, dtype, is_fortran, data = pickled.state
            return data if isinstance(data, list) else _decode_array(data, dtype, shape, is_fortran)
        case "_frombuffer":
            data, dtype, shape, order, *axes = pickled.args
            if order == "K":  # contiguous under a permutation of its axes
                return _decode_array(data, dtype, shape, False).transpose(*axes)
            return _decode_array(data, dtype, shape, order == "F")
    return pickled


def _decode_array(data: Any, dtype: ObjectStub, shape: Any, is_fortran: bool) -> NDArray[Any]:
    if isinstance(data, ObjectStub):  # Before protocol 3, bytes are a call to `_codecs.encode`.
        data = data.args[0].encode("latin-1") if data.args else b""
    return detach_array(view_as_array(data, decode_dtype(dtype), shape, is_fortran))


def _decode_pandas_values(pickled: ObjectStub) -> Any:
    """Decode a Series or a DataFrame of one dtype, as in `metric_params={"V": X.var()}`."""
    manager = pickled["_mgr"]
    if pickled.class_name == "Series":
        blocks = manager.state[1]
    else:
        blocks = [block.args[0] for block in manager.args[0]]
    if len(blocks) != 1:
        raise ModelError("the model holds a DataFrame of mixed dtypes; give it an array instead")
    return to_floats(resolve_value(blocks[0])).T
