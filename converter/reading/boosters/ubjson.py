"""Parse the subset of Universal Binary JSON that XGBoost writes. Typed arrays become NumPy's."""

from typing import Any

import numpy as np

from converter.system.containers import make_corruption_error

_NUMBER_TYPES = {
    marker.encode(): np.dtype(code)
    for marker, code in zip("iUIlLdD", ["i1", "u1", ">i2", ">i4", ">i8", ">f4", ">f8"], strict=True)
}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def parse_ubjson(content: bytes) -> Any:
    """Return the value at the start of `content`.

    Raises
    ------
    ModelError
        If it is truncated or malformed.
    """
    return _Parser(content).parse_value()


class _Parser:
    def __init__(self, content: bytes) -> None:
        self._content, self._offset = content, 0

    def parse_value(self) -> Any:
        match marker := self._read_bytes(1):
            case b"S":
                return self._parse_string()
            case b"{":
                members = {}
                while not self._skip_marker(b"}"):
                    key = self._parse_string()
                    members[key] = self.parse_value()
                return members
            case b"[":
                return self._parse_array()
            case _ if marker in _CONSTANTS:
                return _CONSTANTS[marker]
        return self._read_numbers(marker, 1).item()

    def _parse_array(self) -> Any:
        element_marker = self._read_bytes(1) if self._skip_marker(b"$") else None
        if self._skip_marker(b"#"):
            count = self._parse_length()
            if element_marker:
                return self._read_numbers(element_marker, count)
            return [self.parse_value() for _ in range(count)]
        items = []
        while not self._skip_marker(b"]"):
            items.append(self.parse_value())
        return items

    def _parse_string(self) -> str:
        return self._read_bytes(self._parse_length()).decode()

    def _parse_length(self) -> int:
        return int(self._read_numbers(self._read_bytes(1), 1).item())

    def _read_numbers(self, marker: bytes, count: int) -> np.typing.NDArray[Any]:
        if (dtype := _NUMBER_TYPES.get(marker)) is None:
            raise make_corruption_error(f"the booster has the unknown UBJSON marker {marker!r}")
        return np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype)

    def _skip_marker(self, marker: bytes) -> bool:
        is_next = self._content.startswith(marker, self._offset)
        self._offset += is_next
        return is_next

    def _read_bytes(self, size: int) -> bytes:
        start, self._offset = self._offset, self._offset + size
        if not start <= self._offset <= len(self._content):
            raise make_corruption_error(f"the booster has no {size:,} bytes at offset {start:,}")
        return self._content[start : self._offset]
