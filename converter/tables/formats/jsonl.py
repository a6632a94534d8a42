"""JSON Lines: a record or a list on each line, parsed a block of lines at a time."""

import io
import json
import pickle
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import orjson

from converter.errors import PointsError
from converter.tables.batch import Batch, CellBatch, locate_row_errors, make_line_finder
from converter.tables.formats.json import JsonBody
from converter.tables.formats.sources import BLOCK_BYTES, Source, open_source
from converter.tables.limits import MAX_LINE_BYTES, Limits, make_line_length_error
from converter.tables.reply import Reply, ReplyWriter
from converter.tables.schema.columns import Shape


def read_batches(source: Source, shape: Shape, limits: Limits) -> Iterator[Batch]:
    """Yield the points of `source`. Every batch has the passthrough columns of the whole file.

    A key may first appear on the last line, and a writer needs every column in its first batch.
    The batches are therefore spooled until the whole file is parsed.
    """
    line_finder = make_line_finder(partial(_read_line_numbers, source))
    feature_count, row_count, batch_count = shape.n_features or 0, 0, 0
    passthrough_names: dict[str, None] = {}
    with tempfile.TemporaryFile() if isinstance(source, Path) else io.BytesIO() as spool:
        for rows in _read_row_blocks(source):
            limits.check_size(row_count + len(rows), feature_count)
            with locate_row_errors(row_count, line_finder):
                batch = _parse_rows(rows).read_points(shape, limits)
            pickle.dump(replace(batch, start_row=row_count), spool, pickle.HIGHEST_PROTOCOL)
            row_count, batch_count = row_count + len(rows), batch_count + 1
            passthrough_names |= dict.fromkeys(batch.passthrough)
            limits.check_size(row_count, feature_count + len(passthrough_names))
        spool.seek(0)
        for _ in range(batch_count):
            batch = pickle.load(spool)
            nulls = [None] * len(batch.points)
            passthrough = {name: batch.passthrough.get(name, nulls) for name in passthrough_names}
            yield replace(
                batch,
                passthrough=passthrough,
                line_finder=line_finder,
                estimated_row_count=row_count,
            )
    if not row_count:
        yield _parse_rows([]).read_points(shape)


def read_cells(source: Source, shape: Shape, limits: Limits) -> Iterator[CellBatch]:
    """Yield all cells of `source` as one batch."""
    read_line_numbers = partial(_read_line_numbers, source)
    with locate_row_errors(0, make_line_finder(read_line_numbers)):
        cells = _parse_rows(list(chain.from_iterable(_read_row_blocks(source)))).read_cells(limits)
    yield replace(cells, read_line_numbers=read_line_numbers)


def _read_row_blocks(source: Source) -> Iterator[list[bytes]]:
    """Yield the non-blank lines, a few megabytes at a time."""
    line_count = 0
    with open_source(source) as file:
        while block := file.read(4 * BLOCK_BYTES):
            lines = (block + file.readline(MAX_LINE_BYTES)).removesuffix(b"\n").split(b"\n")
            line_count += len(lines)
            if len(lines[-1]) >= MAX_LINE_BYTES:  # The others are shorter than the block.
                raise make_line_length_error(line_count)
            if rows := _drop_blank_lines(lines):
                yield rows


def _drop_blank_lines(lines: list[bytes]) -> list[bytes]:
    return [row for line in lines if (row := line.removeprefix(BOM_UTF8).strip())]


def _read_line_numbers(source: Source, _row_count: int) -> Iterator[int]:
    with open_source(source) as file:
        yield from (number for number, line in enumerate(file, 1) if _drop_blank_lines([line]))


def _parse_rows(rows: list[bytes]) -> JsonBody:
    """Parse `rows` as one document, which is much faster than parsing each."""
    try:
        body = JsonBody(b"[%b]" % b",".join(rows))
        if body.row_count == len(rows) and all(row[:1] in b"[{" for row in rows):
            return body
        raise PointsError("a line holds several rows; put each on its own")
    except PointsError:
        for row, line in enumerate(rows):
            if not _is_record_or_list(line):
                excerpt = line[:40].decode(errors="replace")
                raise PointsError(f"is not one JSON record or list: {excerpt!r}", row) from None
        raise


def _is_record_or_list(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line, object_pairs_hook=lambda _: []), list)
    except (ValueError, RecursionError):
        return False


@contextmanager
def open_writer(file: BinaryIO) -> Iterator[ReplyWriter]:
    """Yield a function that writes each row of a reply to `file` as a record."""
    from converter.tables.formats.arrow_writing import convert_to_json_values

    def write_reply(reply: Reply) -> None:
        columns = reply.build_columns()
        rows = zip(*map(convert_to_json_values, columns.values()), strict=True)
        records = (dict(zip(columns, row, strict=True)) for row in rows)
        file.writelines(
            orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records
        )

    yield write_reply
