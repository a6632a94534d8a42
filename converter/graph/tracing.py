"""Write an ONNX graph as Python expressions.

Inside `trace_graph`, `op.Gather(table, indices)` and `a + b` each add one node. A Python number
takes the type of the tensor beside it, a list is an int64 vector, and an array becomes one
initializer however often it is used. A subgraph is a plain function.

onnxruntime drops an addition of a constant that is 0 in float32, and a factor that is 1 in float32,
even from float64 arithmetic. So write `x - x * tiny`, and not `x * (1 - tiny)`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context, ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from converter.kernels.signatures import DOMAIN, Signature
from converter.runtime.protocol import DEFAULT_TILE_BYTES, TILE_BYTES

OPSET = 17  # The newest with documented CUDA kernels for all operators that are used here.
IR_VERSION = 8
F32, F64, INT, BOOL = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64, ir.DataType.BOOL

_MAX_LOCAL_BYTES = 256  # Smaller constants are stored in the subgraph that uses them.
_RESULT_TYPES = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual"], BOOL),
    **dict.fromkeys(["ArgMin", "NonZero", "Shape", "Size"], INT),
}

Operand = Any  # a Tensor, an array, an onnx_ir tensor, a list of ints or a number


def _define_operator(name: str, is_reflected: bool = False) -> Callable[..., "Tensor"]:
    def apply_operator(*operands: Operand) -> "Tensor":
        return _add_operator(name, *(reversed(operands) if is_reflected else operands))

    return apply_operator


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that will exist when the graph runs. Its methods follow NumPy's conventions."""

    value: ir.Value
    dtype: ir.DataType

    __array_ufunc__ = None  # `array * tensor` then calls `__rmul__`.
    __add__, __radd__ = _define_operator("Add"), _define_operator("Add", True)
    __sub__, __rsub__ = _define_operator("Sub"), _define_operator("Sub", True)
    __mul__, __rmul__ = _define_operator("Mul"), _define_operator("Mul", True)
    __truediv__, __rtruediv__ = _define_operator("Div"), _define_operator("Div", True)
    __matmul__, __pow__ = _define_operator("MatMul"), _define_operator("Pow")
    __lt__, __le__ = _define_operator("Less"), _define_operator("LessOrEqual")
    __gt__, __ge__ = _define_operator("Greater"), _define_operator("GreaterOrEqual")
    __and__, __or__ = _define_operator("And"), _define_operator("Or")
    __invert__, __abs__ = _define_operator("Not"), _define_operator("Abs")
    maximum = _define_operator("Max")

    def astype(self, dtype: ir.DataType) -> "Tensor":
        return self if dtype == self.dtype else add_node("Cast", [self], [dtype], to=dtype)[0]

    def reshape(self, *shape: "Count") -> "Tensor":
        """A length of 0 is kept, and a length of -1 is inferred."""
        return _add_operator("Reshape", self, _join_counts(*shape))

    def expand_dims(self, *axes: int) -> "Tensor":
        return _add_operator("Unsqueeze", self, list(axes))

    def get_length(self, axis: int = 0) -> "Tensor":
        """Return the length of `axis` as an int64 tensor of shape (1,)."""
        return _add_operator("Shape", self, start=axis, end=axis + 1)

    def slice_axis(self, start: "Count", stop: "Count", axis: int = 0) -> "Tensor":
        return _add_operator("Slice", self, _join_counts(start), _join_counts(stop), [axis])

    def get_column(self, index: int) -> "Tensor":
        """Return one column as a matrix (n, 1)."""
        return _add_operator("Gather", self, [index], axis=1)

    def sum(self, axis: int, keepdims: bool = False) -> "Tensor":
        return _add_operator("ReduceSum", self, [axis], keepdims=int(keepdims))

    def min(self, axis: int, keepdims: bool = False) -> "Tensor":
        return _add_operator("ReduceMin", self, axes=[axis], keepdims=int(keepdims))

    def max(self, axis: int, keepdims: bool = False) -> "Tensor":
        return _add_operator("ReduceMax", self, axes=[axis], keepdims=int(keepdims))

    def find_smallest(self, count: "Count") -> tuple["Tensor", "Tensor"]:
        """Return the `count` smallest values along the last axis, sorted, and their indices."""
        inputs = [self, _join_counts(count)]
        values, indices = add_node("TopK", inputs, [self.dtype, INT], largest=0)
        return values, indices

    def find_true_rows(self) -> "Tensor":
        """Return the indices of the true rows of a boolean column (n, 1)."""
        return _add_operator("Gather", _add_operator("NonZero", self), np.array(0))


Count = int | Tensor  # known now, or at run time as an int64 tensor of shape (1,)
Body = Callable[..., Sequence[Tensor]]


class _Operators:
    """`op.Name(*inputs, **attributes)` adds a standard operator with one output."""

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        return lambda *inputs, **attributes: _add_operator(name, *inputs, **attributes)


op = _Operators()


@dataclass
class _Scope:
    """The graph that is being traced. All other fields but the last are shared with its parent."""

    graph: ir.Graph
    root: ir.Graph
    counter: Iterator[int] = field(default_factory=itertools.count)
    functions: dict[str, ir.Function] = field(default_factory=dict)
    function_inputs: dict[str, Tensor] | None = None  # Set inside the body of a function.
    root_constants: dict[int, tuple[object, Tensor]] = field(default_factory=dict)
    local_constants: dict[object, Tensor] = field(default_factory=dict)

    def create_tensor(self, prefix: str, dtype: ir.DataType) -> Tensor:
        name = f"{prefix.lower()}_{next(self.counter)}"
        return Tensor(ir.Value(name=name, type=ir.TensorType(dtype)), dtype)

    def store_constant(self, data: ir.TensorProtocol, graph: ir.Graph) -> Tensor:
        if self.function_inputs is not None:  # A function has no initializers.
            return add_node("Constant", [], [data.dtype], value=data)[0]
        tensor = self.create_tensor("constant", data.dtype)
        tensor.value.const_value, tensor.value.shape = data, ir.Shape(data.shape.numpy())
        graph.register_initializer(tensor.value)
        return tensor


_scope: ContextVar[_Scope] = ContextVar("scope")


def add_constant(data: Operand, scalar_type: ir.DataType = F64) -> Tensor:
    """Return the tensor that holds `data`. A Python number gets the type `scalar_type`."""
    scope = _scope.get()
    if isinstance(data, Tensor):
        return data
    if isinstance(data, int | float | list):
        data = np.array(data, np.int64 if isinstance(data, list) else scalar_type.numpy())
    if isinstance(data, np.ndarray) and data.nbytes <= _MAX_LOCAL_BYTES:
        key = data.dtype, data.shape, data.tobytes()
        if key not in scope.local_constants:
            scope.local_constants[key] = scope.store_constant(ir.Tensor(data.copy()), scope.graph)
        return scope.local_constants[key]
    if id(data) not in scope.root_constants:
        stored = ir.Tensor(np.ascontiguousarray(data)) if isinstance(data, np.ndarray) else data
        scope.root_constants[id(data)] = data, scope.store_constant(stored, scope.root)
    return scope.root_constants[id(data)][1]


def add_setting(name: str, default: np.typing.NDArray[Any]) -> Tensor:
    """Return an initializer with a fixed `name`, whose `default` a session may override."""
    scope = _scope.get()
    if name not in scope.root.initializers:
        scope.store_constant(ir.Tensor(default), scope.root).value.name = name
    return Tensor(scope.root.initializers[name], ir.DataType.from_numpy(default.dtype))


def get_tile_bytes() -> Tensor:
    """Return the size of a tile, which a session may set for its device."""
    if (inputs := _scope.get().function_inputs) is not None:
        return inputs[TILE_BYTES]
    return add_setting(TILE_BYTES, np.array([DEFAULT_TILE_BYTES]))


def add_node(
    name: str,
    inputs: Sequence[Operand],
    output_types: Sequence[ir.DataType],
    domain: str = "",
    **attributes: Any,
) -> list[Tensor]:
    """Add the operator `name` to the current graph, and return its outputs."""
    scope = _scope.get()
    results = [scope.create_tensor(name, dtype) for dtype in output_types]
    values = [None if operand is None else add_constant(operand).value for operand in inputs]
    outputs = [result.value for result in results]
    node = ir.node(name, values, attributes, domain=domain, outputs=outputs, name=outputs[0].name)
    scope.graph.append(node)
    return results


def trace_graph(body: Body, *input_types: ir.DataType) -> ir.Graph:
    """Return the graph of `body`, called on tensors of `input_types`. It may be a subgraph."""
    graph = ir.Graph([], [], nodes=[], name="isomap", opset_imports={"": OPSET})
    scope = replace(_scope.get(_Scope(graph, graph)), graph=graph, local_constants={})
    inputs = [scope.create_tensor("input", dtype) for dtype in input_types]
    graph.inputs.extend(tensor.value for tensor in inputs)
    token = _scope.set(scope)
    try:
        for result in body(*inputs):
            producer = result.value.producer()
            is_fresh = producer and producer.graph is graph and result.value not in graph.outputs
            graph.outputs.append((result if is_fresh else op.Identity(result)).value)
    finally:
        _scope.reset(token)
    return graph


def trace_model(body: Body, *input_types: ir.DataType) -> ir.Model:
    """Return the ONNX model of `body`, with the functions that it calls."""
    functions: list[ir.Function] = []

    def trace_root(*inputs: Tensor) -> Sequence[Tensor]:
        results = body(*inputs)
        functions.extend(_scope.get().functions.values())
        return results

    # An empty context, as this may be called while another model is being traced.
    graph = Context().run(trace_graph, trace_root, *input_types)
    graph.opset_imports.update({function.domain: 1 for function in functions})
    return ir.Model(
        graph, ir_version=IR_VERSION, producer_name="isomap-service", functions=functions
    )


def trace_if(condition: Tensor, then_body: Body, else_body: Body) -> list[Tensor]:
    """Trace `then_body() if condition else else_body()`."""
    branches = {"then_branch": trace_graph(then_body), "else_branch": trace_graph(else_body)}
    return add_node("If", [condition], _list_output_types(branches["then_branch"]), "", **branches)


def trace_scan(body: Body, *stacks: Tensor, rank: int = 2) -> list[Tensor]:
    """Trace `body` on each slice of `stacks`, and stack its results, which have `rank` axes."""
    graph = trace_graph(body, *(stack.dtype for stack in stacks))
    for value in graph.outputs:
        value.shape = ir.Shape([None] * rank)
    return add_node(
        "Scan", stacks, _list_output_types(graph), body=graph, num_scan_inputs=len(stacks)
    )


def call_function(
    signature: Signature,
    body: Callable[[dict[str, Tensor]], Sequence[Tensor]],
    arguments: dict[str, Operand],
    parameters: Sequence[float],
) -> list[Tensor]:
    """Trace a call of a model-local function, and on the first call its definition.

    Parameters
    ----------
    signature
        The function's name and the order of its inputs.
    body
        Traces the function from its inputs by name. Large constants must be inputs.
    arguments, parameters
        The inputs of this call by name, and the vector of its scalars.
    """
    functions, names = _scope.get().functions, signature.input_names
    arguments = {
        **arguments,
        "parameters": np.array(parameters, float),
        TILE_BYTES: get_tile_bytes(),
    }
    inputs = [add_constant(arguments[name]) for name in names]

    def trace_body(*values: Tensor) -> Sequence[Tensor]:
        _scope.get().function_inputs = named_inputs = dict(zip(names, values, strict=True))
        return body(named_inputs)

    if signature.name not in functions:
        graph = trace_graph(trace_body, *(tensor.dtype for tensor in inputs))
        values = [*graph.inputs, *graph.outputs]
        for value, name in zip(values, [*names, *signature.outputs], strict=True):
            value.name = name
        functions[signature.name] = ir.Function(DOMAIN, signature.name, graph=graph, attributes=[])
    output_types = [ir.DataType.from_numpy(np.dtype(dtype)) for dtype in signature.outputs.values()]
    return add_node(signature.name, inputs, output_types, DOMAIN)


def _add_operator(name: str, *inputs: Operand, **attributes: Any) -> Tensor:
    data_inputs = inputs[1:] if name == "Where" else inputs
    dtypes = (add_constant(x).dtype for x in data_inputs if not isinstance(x, int | float))
    dtype = next(dtypes, F64)
    tensors = [add_constant(x, dtype) for x in inputs]
    return add_node(name, tensors, [_RESULT_TYPES.get(name, dtype)], **attributes)[0]


def _join_counts(*counts: Count) -> Operand:
    """Return `counts` as one int64 vector, such as a shape."""
    if all(isinstance(count, int) for count in counts):
        return list(counts)
    parts = [[count] if isinstance(count, int) else count for count in counts]
    return parts[0] if len(parts) == 1 else _add_operator("Concat", *parts, axis=0)


def _list_output_types(graph: ir.Graph) -> list[ir.DataType]:
    return [value.dtype for value in graph.outputs if value.dtype is not None]
