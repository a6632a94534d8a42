"""Conversion of replies to Arrow record batches, for the formats that pyarrow writes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pyarrow as pa

from converter.errors import PointsError
from converter.tables.batch import Column
from converter.tables.formats.pandas_index import build_pandas_metadata
from converter.tables.messages import format_names
from converter.tables.reply import Reply, ReplyWriter
from converter.tables.schema.arrow_types import cast_to_text, convert_to_arrow, is_numeric_type


def convert_to_json_values(column: Column) -> list[Any]:
    """Return the cells of `column` as numbers and booleans where JSON has them, else as strings."""
    column = convert_to_arrow(column)
    is_native = is_numeric_type(column.type) and not pa.types.is_decimal(column.type)
    with _convert_write_errors():
        return list((column if is_native else cast_to_text(column)).to_pylist())


def convert_to_record_batch(reply: Reply) -> pa.RecordBatch:
    """Return the columns of `reply`, with the pandas index of its source in the metadata."""
    columns = {name: convert_to_arrow(column) for name, column in reply.build_columns().items()}
    metadata = None
    if reply.source:
        output_names = dict(zip(reply.source.passthrough, columns, strict=False))
        metadata = build_pandas_metadata(reply.source.pandas_index, output_names)
    return pa.record_batch(columns, metadata=metadata)


@contextmanager
def open_arrow_writer(
    create_writer: Callable[[pa.Schema], Any],
    convert_reply: Callable[[Reply], pa.RecordBatch] = convert_to_record_batch,
) -> Iterator[ReplyWriter]:
    """Write replies with one of pyarrow's writers.

    Parameters
    ----------
    create_writer : callable
        Called with the schema of the first reply.
    convert_reply : callable

    Yields
    ------
    callable
        Writes a `Reply`.

    Raises
    ------
    PointsError
        If the format cannot hold a column, or the columns change between replies.
    """
    writer = schema = None
    with ExitStack() as stack:

        def write_reply(reply: Reply) -> None:
            nonlocal writer, schema
            with _convert_write_errors():
                batch = convert_reply(reply)
                if writer is None:
                    writer, schema = stack.enter_context(create_writer(batch.schema)), batch.schema
                writer.write_batch(batch if batch.schema == schema else _cast_batch(batch, schema))

        yield write_reply


@contextmanager
def _convert_write_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError) as error:
        raise PointsError(
            f"an unused column cannot be written in this format ({str(error)[:200]!r}); "
            "leave it out"
        ) from None


def _cast_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Cast to `schema`, as the files of a data set may differ in column order and exact types."""
    if sorted(batch.schema.names) == sorted(schema.names):
        with suppress(pa.ArrowException):
            return batch.select(schema.names).cast(schema)
    expected, actual = (
        format_names([f"{field.name}: {field.type}" for field in fields])
        for fields in (schema, batch.schema)
    )
    raise PointsError(f"the columns change from {expected} to {actual}; make all files alike")
