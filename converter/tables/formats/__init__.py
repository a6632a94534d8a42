"""The registry of table formats. Each has one module in this package, imported on first use.

A format's module defines:

- `read_cells(source, shape, limits)`, which yields at least one `CellBatch`, if only an empty one;
- optionally `read_batches(source, shape, limits)`, a direct path from the file to a model's points;
- `open_writer(file)`, a context manager that yields a `ReplyWriter`, if it can be written.
"""

import gzip
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, Self

from converter.errors import PointsError
from converter.tables.formats.sources import Source, decompress_gzip
from converter.tables.limits import Limits
from converter.tables.reply import Reply, ReplyWriter

_GZIP_LEVEL = 1  # Higher levels take several times as long, and save little on digits.
_import_cached = cache(import_module)


@dataclass(frozen=True)
class Format:
    """A table format.

    Parameters
    ----------
    name : str
    media_types : tuple of str
        A reply uses the first.
    suffixes : tuple of str
    module_name : str
        The module in this package that implements it.
    writer_name : str or None
        The module's function that opens a writer. None if the format is read-only.
    is_compressed : bool
        Whether a small file can expand to a large table.
    needs_pyarrow : bool
        pyarrow's set-up is too slow to run on an event loop.
    is_gzipped : bool
    """

    name: str
    media_types: tuple[str, ...]
    suffixes: tuple[str, ...]
    module_name: str
    writer_name: str | None = "open_writer"
    is_compressed: bool = False
    needs_pyarrow: bool = True
    is_gzipped: bool = False

    def require_writable(self) -> str:
        """Return `writer_name`, or raise a `PointsError` if the format is read-only."""
        if self.writer_name is None:
            raise PointsError(f"{self.name} can be read but not written; ask for CSV")
        return self.writer_name

    def import_module(self) -> ModuleType:
        """Return the module that implements the format."""
        return _import_cached(f"{__name__}.{self.module_name}")

    def decompress_source(self, source: Source, limits: Limits) -> Source:
        """Return `source` without its gzip layer, if the format has one, within `limits`."""
        return decompress_gzip(source, limits) if self.is_gzipped else source

    def wrap_in_gzip(self, *media_types: str) -> Self:
        """Return the gzipped variant of the format, which has the given `media_types`."""
        return replace(
            self,
            name=f"{self.name}.gz",
            media_types=media_types,
            suffixes=tuple(f"{suffix}.gz" for suffix in self.suffixes),
            is_compressed=True,
            is_gzipped=True,
        )


JSON = Format("json", ("application/json",), (".json",), "json", needs_pyarrow=False)
PARQUET = Format(
    "parquet",
    ("application/vnd.apache.parquet", "application/x-parquet", "application/parquet"),
    (".parquet", ".pq"),
    "parquet",
    is_compressed=True,
)
_CSV = Format("csv", ("text/csv",), (".csv", ".txt", ".dat", ".data"), "csv")
_TSV = Format("tsv", ("text/tab-separated-values",), (".tsv",), "csv", "open_tsv_writer")
_JSONL = Format(
    "jsonl", ("application/jsonl", "application/x-ndjson"), (".jsonl", ".ndjson"), "jsonl"
)
FORMATS = (
    JSON,
    _CSV,
    _TSV,
    Format("npy", ("application/x-npy",), (".npy",), "npy", needs_pyarrow=False),
    Format(
        "npz",
        ("application/x-npz",),
        (".npz",),
        "npz",
        writer_name=None,
        is_compressed=True,
        needs_pyarrow=False,
    ),
    Format(
        "arrow", ("application/vnd.apache.arrow.stream",), (".arrows",), "ipc", is_compressed=True
    ),
    Format(
        "arrow-file",
        ("application/vnd.apache.arrow.file",),
        (".arrow", ".feather"),
        "ipc",
        "open_file_writer",
        is_compressed=True,
    ),
    PARQUET,
    _JSONL,
    Format(
        "xlsx",
        ("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",),
        (".xlsx",),
        "xlsx",
        writer_name=None,
        is_compressed=True,
    ),
    _CSV.wrap_in_gzip("application/gzip", "application/x-gzip"),
    _TSV.wrap_in_gzip("text/tab-separated-values+gzip"),
    _JSONL.wrap_in_gzip("application/jsonl+gzip"),
)
_BY_MEDIA_TYPE = {media_type: format for format in FORMATS for media_type in format.media_types}
_BY_SUFFIX = {suffix: format for format in FORMATS for suffix in format.suffixes}


def find_format_by_media_type(media_type: str) -> Format | None:
    """Return the format of `media_type`, ignoring its case and parameters, or None."""
    return _BY_MEDIA_TYPE.get(media_type.partition(";")[0].strip().lower())


def format_of_path(path: str | os.PathLike[str]) -> Format:
    """Find a file's format from its suffix.

    Parameters
    ----------
    path : str or path-like
        The file need not exist.

    Returns
    -------
    Format

    Raises
    ------
    PointsError
        If no format has the suffix.
    """
    path = Path(path)
    double_suffix = "".join(path.suffixes[-2:]).lower()
    if format := _BY_SUFFIX.get(double_suffix) or _BY_SUFFIX.get(path.suffix.lower()):
        return format
    suffixes = ", ".join(format.suffixes[0] for format in FORMATS)
    raise PointsError(f"{path.name!r:.80} is not named as a table; use one of {suffixes}")


@contextmanager
def open_writer(file: BinaryIO, format: Format) -> Iterator[ReplyWriter]:
    """Write replies to a file as one table, which is complete when the context exits.

    Parameters
    ----------
    file : binary file
        Must be seekable.
    format : Format

    Yields
    ------
    callable
        Call it with each `Reply` in order, and at least once.

    Raises
    ------
    PointsError
        If `format` is read-only, or cannot hold a passthrough column.
    """
    open_format_writer = getattr(format.import_module(), format.require_writable())
    with (
        gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)
        if format.is_gzipped
        else nullcontext(file) as output,
        open_format_writer(output) as write_reply,
    ):
        yield write_reply


def encode_reply(format: Format, reply: Reply) -> bytes:
    """Serialize one reply.

    Parameters
    ----------
    format : Format
    reply : Reply

    Returns
    -------
    bytes

    Raises
    ------
    PointsError
        If `format` is read-only, or cannot hold a passthrough column.
    """
    file = io.BytesIO()
    with open_writer(file, format) as write_reply:
        write_reply(reply)
    return file.getvalue()
