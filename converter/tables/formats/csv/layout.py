"""Detection of a CSV file's layout: its separator, its header and its first data row.

A line above the table is skipped only if it cannot be a point. Any other line is read as data, so
it becomes either a point or an error that names it.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile

from converter.errors import PointsError
from converter.tables.formats.csv.header import CsvRow, find_header
from converter.tables.formats.sources import BLOCK_BYTES, Source, create_derived_source, open_source
from converter.tables.limits import MAX_LINE_BYTES, Limits, make_line_length_error
from converter.tables.messages import format_count
from converter.tables.schema.columns import Shape

_SAMPLE_LINE_COUNT = 64
_LONG_LINE_LENGTH, _MAX_LONG_SAMPLE_LINES = 2**11, 4  # A wide table's sample is short, for speed.
_SCORED_CELL_COUNT = 2**12  # Per row. Enough to compare separators, and fast on any line.
# Per line. Far above the column limit, as text and decimal commas contain separators too.
_MAX_SEPARATOR_COUNT = 4 * Limits.columns
_SEPARATORS = "\t;,|"
_SPACE_RUNS = "  "  # The separator of a file whose columns are aligned with spaces.
_SPACE_BETWEEN_VALUES = re.compile(r'[\d"] +[-+.\d"]')
_SPACE_SEPARATED_CELL = re.compile(r'(?:"[^"]*")+|\S+')
_TITLE_TEXT = re.compile(r"[^\W\d_]{2}|^\W*$")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class CsvLayout:
    """The position and form of the table in a CSV file.

    Parameters
    ----------
    source : bytes or Path
        The file, rewritten if necessary to have one separator between cells.
    separator : str
    header : list of str or None
    column_count : int
    sample : list of CsvRow
        The first data rows.
    skipped_lines, skipped_bytes : int
        The size of everything above the first data row.
    """

    source: Source
    separator: str
    header: list[str] | None
    column_count: int
    sample: list[CsvRow]
    skipped_lines: int
    skipped_bytes: int

    @property
    def estimated_row_bytes(self) -> int:
        """The mean length of the sample's rows."""
        character_count = sum(sum(map(len, row.raw_cells)) for row in self.sample)
        return character_count // max(len(self.sample), 1) + self.column_count


def detect_layout(source: Source, shape: Shape, limits: Limits, separator: str | None) -> CsvLayout:
    """Find the table from a sample of the first lines.

    Parameters
    ----------
    source : bytes or Path
    shape : Shape
    limits : Limits
    separator : str or None
        None detects it.

    Returns
    -------
    CsvLayout

    Raises
    ------
    PointsError
        If the sample has no table, has an ambiguous header, or exceeds `limits`.
    """
    with _open_lines(source, "utf-8") as all_lines:
        raw_lines = _take_sample(all_lines)
    lines = [raw_lines[0].removeprefix("\ufeff"), *raw_lines[1:]] if raw_lines else []
    for line in lines:
        _check_separator_count(line, limits)
    separator = separator or _detect_separator(lines)
    if separator == _SPACE_RUNS:
        blocks = limits.check_text_blocks(_read_with_single_spaces(source))
        return detect_layout(create_derived_source(source, blocks), shape, limits, " ")
    rows = list(_parse_rows(lines, separator))
    if not rows:
        raise PointsError("the table has no rows near its start; put it at the top")
    limits.check_size(columns=max(row.width for row in rows))
    if header := find_header(rows, shape):
        sample, skipped_lines = rows[rows.index(header) + 1 :], header.last_line
        names = [header.cells[0].removeprefix("# "), *header.cells[1:]]
        is_quoted = lines[header.first_line - 1].startswith('"')
        if (is_quoted or separator.isspace()) and _has_row_names(sample, len(names)):
            names.insert(0, "")
    else:
        # A word and empty cells may be a point, if the model takes missing values or text.
        takes_words = shape.allows_missing or shape.text_features or shape.allows_only_text
        point_width = rows[-1].width if takes_words else 0
        titles = list(takewhile(lambda row: _is_title(row, point_width), rows))
        sample = rows[len(titles) :]
        if not sample:
            excerpt = separator.join(rows[0].raw_cells)[:40]
            raise PointsError(
                f"the table has no numbers: line {rows[0].first_line} is {excerpt!r}; "
                "separate them with commas or tabs"
            )
        names, skipped_lines = None, titles[-1].last_line if titles else 0
    column_count = len(names or sample[0].raw_cells)
    skipped_bytes = len("".join(raw_lines[:skipped_lines]).encode())
    return CsvLayout(source, separator, names, column_count, sample, skipped_lines, skipped_bytes)


def read_line_numbers(layout: CsvLayout, row_count: int) -> Iterator[int]:
    """Yield the 1-based line number of each of the first `row_count` data rows."""
    with open_source(layout.source) as file:
        blocks = iter(partial(file.read, BLOCK_BYTES), b"")
        line_count = sum(block.count(b"\n") for block in blocks)
        file.seek(-1, io.SEEK_END)
        line_count += file.read() != b"\n"
    if line_count == layout.skipped_lines + row_count:  # No row is blank, or spans lines.
        yield from range(layout.skipped_lines + 1, line_count + 1)
        return
    with _open_data_rows(layout) as rows:
        yield from (row.first_line for row in islice(rows, row_count))


def find_empty_row_line(layout: CsvLayout) -> int:
    """Return the number of the first data line that has every cell, all of them empty."""
    with _open_lines(layout.source) as lines:
        rows = (line.replace('"', "").split(layout.separator) for line in lines)
        return next(
            number
            for number, cells in islice(enumerate(rows, 1), layout.skipped_lines, None)
            if len(cells) == layout.column_count and not any(map(str.strip, cells))
        )


def check_syntax(layout: CsvLayout) -> None:
    """Raise a `PointsError` for the first line with a stray quote, bad UTF-8 or another width."""
    with _open_data_rows(layout, strict=True) as rows:
        for row in rows:
            if row.width != layout.column_count:
                reference = "the header" if layout.header else f"line {layout.sample[0].first_line}"
                raise PointsError(
                    f"line {row.first_line} has {format_count(row.width, 'value')}, and "
                    f"{reference} has {layout.column_count}; "
                    f"look for a stray or missing {layout.separator!r}"
                )


@contextmanager
def _open_data_rows(layout: CsvLayout, strict: bool = False) -> Iterator[Iterator[CsvRow]]:
    with _open_lines(layout.source) as lines:
        data_lines = islice(lines, layout.skipped_lines, None)
        yield _parse_rows(data_lines, layout.separator, layout.skipped_lines, strict)


@contextmanager
def _open_lines(source: Source, encoding: str = "utf-8-sig") -> Iterator[Iterator[str]]:
    def validate_line(number: int, line: str) -> str:
        if not line.isascii() and _UNDECODED_BYTE.search(line):
            raise PointsError(f"line {number} is not UTF-8 text; save the file as CSV UTF-8")
        if len(line) == MAX_LINE_BYTES:
            raise make_line_length_error(number)
        return line

    with io.TextIOWrapper(open_source(source), encoding, "surrogateescape", newline="") as file:
        lines = iter(partial(file.readline, MAX_LINE_BYTES), "")
        yield (validate_line(number, line) for number, line in enumerate(lines, 1))


def _check_separator_count(line: str, limits: Limits) -> None:
    """Refuse a line of too many cells before it is split, once for each candidate separator."""
    if len(line) > _MAX_SEPARATOR_COUNT:
        count = max(len(line.split(None, _MAX_SEPARATOR_COUNT)), *map(line.count, _SEPARATORS))
        if count > _MAX_SEPARATOR_COUNT:
            limits.check_size(columns=count)


def _take_sample(lines: Iterable[str]) -> list[str]:
    """Return the next `_SAMPLE_LINE_COUNT` lines, or fewer if they are long."""
    sample, long_line_count = [], 0
    for line in islice(lines, _SAMPLE_LINE_COUNT):
        sample.append(line)
        long_line_count += len(line) > _LONG_LINE_LENGTH
        if long_line_count == _MAX_LONG_SAMPLE_LINES:
            break
    return sample


def _parse_rows(
    lines: Iterable[str], separator: str, skipped_lines: int = 0, strict: bool = False
) -> Iterator[CsvRow]:
    reader = csv.reader(lines, delimiter=separator, strict=strict)
    line_number = skipped_lines + 1
    try:
        for cells in reader:
            if separator == " " and cells[:1] == ["#"]:  # A comment marker is not a cell.
                cells[:2] = [" ".join(cells[:2])]
            if any(map(str.strip, cells)):
                yield CsvRow(line_number, skipped_lines + reader.line_num, cells)
            line_number = skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise PointsError(
            f"line {line_number} cannot be read as CSV ({error}); "
            "look for a quote that is not closed"
        ) from None


def _detect_separator(lines: list[str]) -> str:
    """Return the separator with the highest `_score_separator`."""
    score = partial(_score_separator, lines)
    text = "".join(line for line in lines if not line.startswith("# "))
    candidates = [separator for separator in _SEPARATORS if separator in text] or [","]
    best = max(candidates, key=score) if len(candidates) > 1 else candidates[0]
    if " " not in text or not _SPACE_BETWEEN_VALUES.search(text):
        return best
    is_aligned = any(_collapse_spaces(line) != line.rstrip("\r\n") + "\n" for line in lines)
    spaces = max(_SPACE_RUNS, " ", key=score) if is_aligned else " "
    # Text is full of spaces, so they are the separator only if that gives more numbers.
    (row_count, number_count), (best_row_count, best_number_count) = score(spaces), score(best)
    return spaces if row_count >= best_row_count and number_count > best_number_count else best


def _score_separator(lines: list[str], separator: str) -> tuple[int, int]:
    """Return the largest count of rows with one width, and the count of numeric cells."""
    normalized = map(_collapse_spaces, lines) if separator == _SPACE_RUNS else lines
    rows = list(_parse_rows(normalized, separator[0]))
    if separator.startswith(" ") and rows[-1].width == 1:  # Only a title has spaces.
        return 0, 0
    row_count_by_width, number_count = Counter[int](), 0
    for row in rows:
        prefix = replace(row, raw_cells=row.raw_cells[:_SCORED_CELL_COUNT])
        if row.width > 1 and (prefix.numeric_cells or prefix.filled_count > 1):
            row_count_by_width[row.width] += 1
            number_count += len(prefix.numeric_cells)
    return max(row_count_by_width.values(), default=0), number_count


def _read_with_single_spaces(source: Source) -> Iterator[bytes]:
    with _open_lines(source) as lines:
        while block := "".join(map(_collapse_spaces, _take_sample(lines))):
            yield block.encode()


def _collapse_spaces(line: str) -> str:
    return " ".join(_SPACE_SEPARATED_CELL.findall(line) if '"' in line else line.split()) + "\n"


def _has_row_names(rows: list[CsvRow], header_width: int) -> bool:
    """Return whether each row starts with a unique name that the header omits, as R writes it."""
    return (
        {row.width for row in rows} == {header_width + 1}
        and len({row.cells[0] for row in rows}) == len(rows)
        and any(row.cells[-1] for row in rows)
        and not all(re.fullmatch(r"-?\d*[.,]\d+", row.cells[0]) for row in rows)
    )


def _is_title(row: CsvRow, point_width: int) -> bool:
    """Return whether `row` is a comment, or one cell of text in a row that cannot be a point."""
    if row.numeric_cells:
        return False
    return row.cells[0].startswith("# ") or (
        row.filled_count == 1
        and row.width != point_width
        and bool(_TITLE_TEXT.search("".join(row.cells)))
    )
