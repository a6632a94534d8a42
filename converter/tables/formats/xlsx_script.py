"""Run by xlsx.py: convert the first table of the workbook on stdin to TSV on stdout."""

import csv
import io
import sys
from typing import Any

from python_calamine import CellError, SheetTypeEnum, SheetVisibleEnum, load_workbook

_INTERPRETER_BYTES = 2**28
_MIN_BYTES_PER_SECOND = 2**23  # The slowest rate at which XML is parsed.
# Keeps each row on one line, so that errors name the sheet's row. XML allows neither escape.
_LINE_BREAK_ESCAPES = str.maketrans("\n\r", "\v\f")


def _set_resource_limits(unpacked_bytes: int) -> None:
    import resource

    # calamine holds a sheet twice over, in cells of about the size of their XML.
    limits = {
        resource.RLIMIT_AS: _INTERPRETER_BYTES + 2 * unpacked_bytes,
        resource.RLIMIT_CPU: 2 + unpacked_bytes // _MIN_BYTES_PER_SECOND,
        resource.RLIMIT_CORE: 0,
    }
    for resource_id, limit in limits.items():
        hard_limit = resource.getrlimit(resource_id)[1]
        limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
        resource.setrlimit(resource_id, (limit, limit))


def _format_cell(cell: Any) -> str:
    if type(cell) is float:
        return repr(cell).removesuffix(".0")
    return cell.value if type(cell) is CellError else str(cell).translate(_LINE_BREAK_ESCAPES)


if __name__ == "__main__":
    content = io.BytesIO(sys.stdin.buffer.read())
    if max_bytes := int(sys.argv[1]):
        _set_resource_limits(max_bytes)
    workbook = load_workbook(content)
    sheets = (
        workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
        for sheet in workbook.sheets_metadata
        if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    )
    sheet = next((sheet for sheet in sheets if sheet.width > 1), None)  # Notes take one column.
    if sheet is None:
        sys.exit("no sheet has two columns")
    with io.TextIOWrapper(sys.stdout.buffer, "utf-8", newline="") as output:
        rows = sheet.iter_rows(preserve_errors=True)
        csv.writer(output, "excel-tab").writerows(map(_format_cell, row) for row in rows)
