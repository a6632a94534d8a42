"""Limits on the size of a table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from converter.errors import PointsError

# Of a line of text, a cell or a JSON value. As Python objects it takes up to 25 times as much.
MAX_LINE_BYTES = 2**23
_LINES_PER_ROW = 2  # Allows for titles and blank lines, which take time to read too.


class LimitError(PointsError):
    """The table exceeds a size limit."""


def make_line_length_error(line_number: int) -> LimitError:
    """Return the error for a line of more than `MAX_LINE_BYTES`."""
    return LimitError(
        f"line {line_number} is longer than the limit of {MAX_LINE_BYTES:,} bytes; "
        "put one point on each line"
    )


@dataclass(frozen=True)
class Limits:
    """The largest table that a reader accepts.

    Parameters
    ----------
    rows : int or None
        None is no limit.
    columns : int
    unpacked_bytes : int or None
        The uncompressed size, in which a cell counts as at least 8 bytes. None is no limit.
    """

    rows: int | None = None
    columns: int = 100_000
    unpacked_bytes: int | None = None

    def check_size(self, rows: int = 0, columns: int = 0, unpacked_bytes: int = 0) -> None:
        """Compare what is known of a table's size with the limits.

        Parameters
        ----------
        rows, columns, unpacked_bytes : int
            Lower bounds on the table's size.

        Raises
        ------
        LimitError
            If a limit is exceeded.
        """
        if self.rows is not None and rows > self.rows:
            raise LimitError(
                f"the data has at least {rows:,} rows, and the limit is {self.rows:,}; "
                "split it into parts"
            )
        if columns > self.columns:
            raise LimitError(
                f"the data has at least {columns:,} columns, and the limit is {self.columns:,}; "
                "put one point in each row"
            )
        size = max(unpacked_bytes, 8 * rows * columns)
        if self.unpacked_bytes is not None and size > self.unpacked_bytes:
            raise LimitError(
                f"the data unpacks to at least {size:,} bytes, and the limit is "
                f"{self.unpacked_bytes:,}; split it into parts"
            )

    def check_text_blocks(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Check a stream of text while it is being decompressed or converted.

        Parameters
        ----------
        blocks : iterable of bytes

        Yields
        ------
        bytes
            Each block, unchanged.

        Raises
        ------
        LimitError
            As soon as the size, the line count or the length of a line exceeds its limit.
        """
        size = line_count = line_offset = 0
        for block in blocks:
            if (last_break := max(block.rfind(b"\n"), block.rfind(b"\r"))) >= 0:
                line_offset = size + last_break + 1
                line_count += max(block.count(b"\n"), b"\r" in block and block.count(b"\r"))
            size += len(block)
            if size - line_offset > MAX_LINE_BYTES:
                raise make_line_length_error(line_count + 1)
            self.check_size(line_count // _LINES_PER_ROW, unpacked_bytes=size)
            yield block


DEFAULT_LIMITS = Limits()
