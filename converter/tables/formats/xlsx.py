"""Excel workbooks. The first sheet with a table is converted to TSV, and read as CSV is.

calamine allocates the whole rectangle between a sheet's furthest cells, and copies a shared string
for each use, so a tiny file can exhaust the memory. It runs in a subprocess with resource limits.
"""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from converter.errors import PointsError
from converter.tables.batch import CellBatch
from converter.tables.formats import csv
from converter.tables.formats.sources import BLOCK_BYTES, Source, create_derived_source
from converter.tables.limits import LimitError, Limits
from converter.tables.schema.columns import Shape

_SCRIPT_PATH = Path(__file__).with_name("xlsx_script.py")


def read_cells(source: Source, shape: Shape, limits: Limits) -> Iterator[CellBatch]:
    """Yield the cells of the workbook `source` as strings. Line numbers are the sheet's rows."""
    tsv = create_derived_source(source, limits.check_text_blocks(_convert_to_tsv(source, limits)))
    for batch in csv.read_cells(tsv, shape, limits, separator="\t"):
        names = batch.column_names and _restore_line_breaks(pa.array(batch.column_names)).tolist()
        columns = list(map(_restore_line_breaks, batch.columns))
        yield replace(batch, columns=columns, column_names=names)


def _restore_line_breaks(column: pa.Array) -> pa.Array:
    """Undo the escapes of xlsx_script.py."""
    content = bytes(column.buffers()[2] or b"")
    for escape, line_break in (b"\v", b"\n"), (b"\f", b"\r"):
        if escape in content:
            column = pc.replace_substring(column, escape, line_break)
    return column


def _convert_to_tsv(source: Source, limits: Limits) -> Iterator[bytes]:
    # -P keeps this directory's csv and json from shadowing the standard library's.
    command = [sys.executable, "-P", str(_SCRIPT_PATH), str(limits.unpacked_bytes or 0)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        assert child.stdin
        assert child.stdout
        assert child.stderr
        with child.stdin:
            child.stdin.write(source.read_bytes() if isinstance(source, Path) else source)
        yield from iter(partial(child.stdout.read, BLOCK_BYTES), b"")
        cause = child.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
    if limits.unpacked_bytes and (child.returncode < 0 or cause == "MemoryError"):
        raise LimitError(
            f"the sheet unpacks to more than the limit of {limits.unpacked_bytes:,} bytes; "
            "delete stray cells far from the table, or save it as CSV"
        )
    if child.returncode:
        raise PointsError(
            f"the data cannot be read as an Excel workbook ({cause[:200]!r}); save it as CSV"
        )
