"""CSV replies, in which no text can run as a spreadsheet formula."""

from contextlib import AbstractContextManager
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from converter.tables.formats.arrow_writing import convert_to_record_batch, open_arrow_writer
from converter.tables.reply import Reply, ReplyWriter
from converter.tables.schema.arrow_types import cast_to_text

_FORMULA_PATTERN = r"^(\s*[-=+@＝＋－＠]|[\t\r\n])"  # noqa: RUF001
_SIGNED_NUMBER_PATTERN = r"^[-+][\d.,]+([eE][-+]?\d+)?$"


def open_writer(file: BinaryIO, separator: str = ",") -> AbstractContextManager[ReplyWriter]:
    """Return a context that writes replies to `file`, with `separator` between the cells."""
    options = csv.WriteOptions(delimiter=separator)
    return open_arrow_writer(
        lambda schema: csv.CSVWriter(file, schema, write_options=options), _build_escaped_batch
    )


def open_tsv_writer(file: BinaryIO) -> AbstractContextManager[ReplyWriter]:
    """Return a context that writes replies to `file`, with tabs between the cells."""
    return open_writer(file, "\t")


def _build_escaped_batch(reply: Reply) -> pa.RecordBatch:
    batch = convert_to_record_batch(reply)
    columns = [
        column
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
        else _escape_formulas(cast_to_text(column))
        for column in batch.columns
    ]
    names = _escape_formulas(cast_to_text(batch.schema.names)).to_pylist()
    return pa.record_batch(columns, names=names)


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate."""
    is_formula = pc.match_substring_regex(texts, _FORMULA_PATTERN)
    if not is_formula.true_count:
        return texts
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, _SIGNED_NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)
