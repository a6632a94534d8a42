"""Arrow IPC, as a stream or as a file (Feather 2). The content decides which is read."""

import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import BinaryIO

import pyarrow as pa
from flatbuffers.table import Table

from converter.tables.batch import CellBatch
from converter.tables.formats.arrow_reading import (
    convert_read_errors,
    convert_to_cells,
    open_native_file,
)
from converter.tables.formats.arrow_writing import open_arrow_writer
from converter.tables.formats.sources import Source
from converter.tables.limits import Limits
from converter.tables.reply import ReplyWriter
from converter.tables.schema.columns import Shape

_FILE_MAGIC = b"ARROW1"
# Field indices in the format's File.fbs and Message.fbs.
_FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES = 2, 3
_MESSAGE_HEADER = 2
_DICTIONARY_DATA = 1
_BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 3


def read_cells(source: Source, shape: Shape, limits: Limits) -> Iterator[CellBatch]:
    """Yield the cells of `source`, whose uncompressed size is first checked against `limits`."""

    def count_rows() -> int:
        with open_native_file(source) as second_file:
            return sum(map(len, _open_reader(second_file, is_file_format)[1]))

    with open_native_file(source) as file, convert_read_errors("Arrow IPC"):
        is_file_format = file.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        if limits.unpacked_bytes is not None:
            _check_uncompressed_size(file, is_file_format, limits)
        file.seek(0)
        yield from convert_to_cells(*_open_reader(file, is_file_format), count_rows, limits)


def open_writer(file: BinaryIO) -> AbstractContextManager[ReplyWriter]:
    """Return a context that writes replies to `file` in the streaming format."""
    return open_arrow_writer(partial(pa.ipc.new_stream, file))


def open_file_writer(file: BinaryIO) -> AbstractContextManager[ReplyWriter]:
    """Return a context that writes replies to `file` in the random-access file format."""
    return open_arrow_writer(partial(pa.ipc.new_file, file))


def _open_reader(
    file: pa.NativeFile, is_file_format: bool
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if is_file_format:
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(file)
    return reader.schema, reader


def _check_uncompressed_size(file: pa.NativeFile, is_file_format: bool, limits: Limits) -> None:
    """Sum the sizes in the message headers, as pyarrow reports them only after decompression."""
    file.seek(0)
    read_messages = _read_file_messages if is_file_format else pa.MessageReader.open_stream
    size = 0
    try:
        for message in read_messages(file):
            size += _compute_uncompressed_size(message)
            limits.check_size(unpacked_bytes=size)
    except (struct.error, TypeError, EOFError, OverflowError) as error:
        raise ValueError("its metadata is corrupt") from error


def _read_file_messages(file: pa.NativeFile) -> Iterator[pa.Message]:
    """Yield the messages that the footer lists."""
    footer_end = file.size() - len(_FILE_MAGIC) - 4
    (length,) = struct.unpack("<i", file.read_at(4, footer_end))
    footer = _read_root_table(file.read_at(min(length, footer_end), footer_end - length))
    for field_index in _FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES:
        for offset, _, _ in _read_structs(footer, field_index, "<qi4xq"):
            file.seek(offset)
            yield pa.ipc.read_message(file)


def _compute_uncompressed_size(message: pa.Message) -> int:
    batch = _read_child_table(_read_root_table(message.metadata.to_pybytes()), _MESSAGE_HEADER)
    if message.type == "dictionary":
        batch = _read_child_table(batch, _DICTIONARY_DATA)
    elif message.type != "record batch":
        return 0
    buffers = list(_read_structs(batch, _BATCH_BUFFERS, "<qq"))
    if not _find_field_offset(batch, _BATCH_COMPRESSION):
        return sum(max(length, 0) for _, length in buffers)
    # A compressed buffer starts with its uncompressed length, or -1.
    return sum(
        max(length, *struct.unpack_from("<q", message.body, offset))
        for offset, length in buffers
        if length
    )


def _read_root_table(data: bytes) -> Table:
    return Table(data, struct.unpack_from("<I", data)[0])


def _find_field_offset(table: Table, field_index: int) -> int:
    """Return the field's offset in `table`, or 0 if it is absent."""
    return int(table.Offset(4 + 2 * field_index))


def _read_child_table(table: Table, field_index: int) -> Table:
    return Table(table.Bytes, table.Indirect(table.Pos + _find_field_offset(table, field_index)))


def _read_structs(table: Table, field_index: int, layout: str) -> Iterator[tuple[int, ...]]:
    if offset := _find_field_offset(table, field_index):
        start, size = table.Vector(offset), table.VectorLen(offset) * struct.calcsize(layout)
        yield from struct.iter_unpack(layout, table.Bytes[start : start + size])
