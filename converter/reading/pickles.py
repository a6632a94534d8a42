"""Read a pickle, or joblib's variant of it, as data.

No unpickler is involved. `pickletools` parses each instruction, and this module keeps the stack.
For an import or a call, an `ObjectStub` records the name and arguments.
"""

import mmap
import pickletools
from collections.abc import Iterator
from typing import Any

from converter.errors import ModelError
from converter.reading.stubs import ObjectStub, decode_dtype, make_stub
from converter.system.containers import compute_array_bytes, make_corruption_error

MAX_INSTRUCTIONS = 2**21
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# The opcodes that carry an array's bytes, with the size of their length prefix.
_LENGTH_PREFIX_BYTES = {"BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
_INTEGER_OPCODES = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4"}
_LITERAL_OPCODES = {
    *("FLOAT", "BINFLOAT", "SHORT_BINBYTES", "STRING", "BINSTRING", "SHORT_BINSTRING"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", *_LENGTH_PREFIX_BYTES),
}
_MAX_INTEGER_BITS = 256  # a random generator's state has 128


def read_pickle(content: mmap.mmap) -> object:
    """Parse the pickle that starts at the current position of `content`.

    Returns
    -------
    object
        Built-in values and stubs. Byte strings are views of `content`.

    Raises
    ------
    ModelError
        If the pickle is malformed, or has over `MAX_INSTRUCTIONS` instructions.
    """
    return _PickleParser(content, iter(range(MAX_INSTRUCTIONS))).parse_pickle()


def _make_call_stub(callee: ObjectStub, args: Any) -> ObjectStub:
    """Represent the result of a call. dill and cloudpickle save user code by value."""
    match callee.package, callee.class_name:
        case "copyreg" | "copy_reg", "_reconstructor":
            return ObjectStub(args[0].name)
        case "dill", "_create_array":
            return ObjectStub(args[0].name, state=args[2])
        case "dill" | "cloudpickle", "_create_type" | "_make_skeleton_class":
            return make_stub("__main__", args[1])
        case "dill" | "cloudpickle", "_create_function" | "_make_function":
            return make_stub("__main__", "function")
    return ObjectStub(callee.name, args)


class _PickleParser:
    """The stack and memo of one pickle. An embedded pickle shares the instruction `budget`."""

    def __init__(self, content: mmap.mmap, budget: Iterator[int], is_nested: bool = False) -> None:
        self.content = content
        self.budget = budget
        self.is_nested = is_nested
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def parse_pickle(self) -> Any:
        for _ in self.budget:
            opcode = _OPCODES.get(self.content.read(1))
            if opcode is None:
                raise make_corruption_error(
                    f"the pickle has no valid opcode at byte {self.content.tell():,}"
                )
            if opcode.name == "STOP":
                return self.stack.pop()
            argument: Any = None
            if opcode.name in _LENGTH_PREFIX_BYTES:
                argument = self._read_bytes(
                    int.from_bytes(self._read_bytes(_LENGTH_PREFIX_BYTES[opcode.name]), "little")
                )
            elif opcode.arg:
                argument = opcode.arg.reader(self.content)  # type: ignore[arg-type]
            self._apply_opcode(opcode.name, argument)
        raise ModelError(
            f"the pickle has over {MAX_INSTRUCTIONS:,} instructions; save the Isomap alone"
        )

    def _apply_opcode(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case _ if name in _LITERAL_OPCODES:
                stack.append(argument)
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "PUT" | "BINPUT" | "LONG_BINPUT" if 0 <= argument < MAX_INSTRUCTIONS:
                self.memo[argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case _ if name in _INTEGER_OPCODES and argument.bit_length() <= _MAX_INTEGER_BITS:
                stack.append(argument)
            case _ if name in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[name])
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case "MARK":
                self.outer_stacks.append(stack)
                self.stack = []
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "DUP":
                stack.append(stack[-1])
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop_items(int(name[-1]))))
            case "TUPLE" | "LIST" | "FROZENSET":
                items = self._pop_to_mark()
                self.stack.append(tuple(items) if name == "TUPLE" else items)
            case "DICT":
                items = self._pop_to_mark()
                self.stack.append({})
                self._set_items(items)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop_items(1) if name == "APPEND" else self._pop_to_mark()
                if isinstance(self.stack[-1], list):
                    self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                self._set_items(self._pop_items(2) if name == "SETITEM" else self._pop_to_mark())
            case "GLOBAL" | "STACK_GLOBAL":
                module, member = argument.split(" ", 1) if argument else self._pop_items(2)
                stack.append(make_stub(module, member))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, args, *_ = self._pop_items(3 if name == "NEWOBJ_EX" else 2)
                stack.append(_make_call_stub(callee, args))
            case "BUILD":
                stack[-2].state = stack[-1]
                stack.pop()
                if stack[-1].name.endswith(".NumpyArrayWrapper"):
                    stack[-1] = self._read_joblib_array(stack[-1].state)
            case _:
                raise make_corruption_error(f"the pickle has the unsupported opcode {name}")

    def _pop_items(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items

    def _set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, ObjectStub):  # such as an OrderedDict
            target.state = target.state or {}
            target = target.state
        # Only string keys are needed, and hashing a tuple can hang or overflow the stack.
        if isinstance(target, dict):
            pairs = zip(items[::2], items[1::2], strict=True)
            target.update((key, value) for key, value in pairs if isinstance(key, str))

    def _read_bytes(self, size: int) -> memoryview:
        start = self.content.tell()
        if size > len(self.content) - start:
            raise make_corruption_error(
                f"the file ends {start + size - len(self.content):,} bytes too soon"
            )
        self.content.seek(start + size)
        return memoryview(self.content)[start : start + size]

    def _read_joblib_array(self, wrapper: dict[str, Any]) -> Any:
        """Read the raw bytes, or the pickle of objects, that joblib writes after `wrapper`."""
        dtype = decode_dtype(wrapper["dtype"])
        if dtype.hasobject:
            if self.is_nested:
                raise make_corruption_error("an array of objects holds another pickle")
            return _PickleParser(self.content, self.budget, is_nested=True).parse_pickle()
        if wrapper.get("numpy_array_alignment_bytes") is not None:
            self._read_bytes(self._read_bytes(1)[0])
        data = self._read_bytes(compute_array_bytes(dtype, wrapper["shape"]))
        state = 1, wrapper["shape"], wrapper["dtype"], wrapper["order"] == "F", data
        return ObjectStub("numpy._reconstruct", state=state)
