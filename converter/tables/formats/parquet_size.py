"""The uncompressed size of a Parquet file, computed without decompressing it.

The sizes in the footer may be false. pyarrow uses each page's own header and has no call that
exposes one, so they are parsed here. A header is a struct in Thrift's compact protocol.
"""

import pyarrow as pa
import pyarrow.parquet as pq

from converter.tables.limits import Limits

_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12  # Thrift's type ids.
_UNCOMPRESSED_SIZE, _COMPRESSED_SIZE = 2, 3  # Field ids in PageHeader.
_DATA_PAGE_HEADERS = 5, 8  # Version 1 and 2. Each is a struct that begins with the value count.


def check_page_sizes(
    file: pa.NativeFile, metadata: pq.FileMetaData, limits: Limits, reads_lists: bool
) -> int:
    """Check the total uncompressed size of all pages.

    Parameters
    ----------
    file : pyarrow.NativeFile
    metadata : pyarrow.parquet.FileMetaData
    limits : Limits
    reads_lists : bool
        Whether list values count too. A few bytes can encode very many of them.

    Returns
    -------
    int
        An upper bound on the bytes of one row. Every row may repeat one long dictionary value.

    Raises
    ------
    LimitError
        If the file exceeds `limits`.
    ValueError
        If the file is corrupt.
    """
    schema = metadata.schema
    fixed_row_bytes = sum(max(schema.column(i).length, 0) for i in range(metadata.num_columns))
    limits.check_size(unpacked_bytes=fixed_row_bytes * metadata.num_rows)
    compressed_bytes = uncompressed_bytes = max_text_bytes = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        text_bytes = 0
        for index, chunk in enumerate(map(group.column, range(group.num_columns))):
            compressed_bytes += chunk.total_compressed_size
            if chunk.total_compressed_size < 0 or compressed_bytes > file.size():
                raise ValueError("its columns overlap")
            offset = min(chunk.data_page_offset, chunk.dictionary_page_offset or file.size())
            pages = file.read_at(chunk.total_compressed_size, offset) if chunk.num_values else b""
            size, value_count = _measure_pages(pages)
            if reads_lists and schema.column(index).max_repetition_level:
                limits.check_size(columns=value_count // max(group.num_rows, 1))
                size = max(size, 8 * value_count)
            uncompressed_bytes += size
            limits.check_size(unpacked_bytes=uncompressed_bytes)
            text_bytes += size if chunk.physical_type == "BYTE_ARRAY" else 0
        max_text_bytes = max(max_text_bytes, text_bytes)
    return max_text_bytes + fixed_row_bytes


def _measure_pages(pages: bytes) -> tuple[int, int]:
    """Return the uncompressed size and the value count of `pages`."""
    offset = size = value_count = 0
    try:
        while offset < len(pages):
            header, offset = _parse_struct(pages, offset)
            offset += header[_COMPRESSED_SIZE]
            size += max(header[_UNCOMPRESSED_SIZE], header[_COMPRESSED_SIZE])
            value_count += sum(header.get(field_id, 0) for field_id in _DATA_PAGE_HEADERS)
    except (LookupError, RecursionError) as error:
        raise ValueError("a page header is corrupt") from error
    return size, value_count


def _parse_struct(data: bytes, offset: int) -> tuple[dict[int, int], int]:
    """Return the magnitude of each integer field by id, and the struct's end offset.

    A nested struct is represented by its first field.
    """
    fields, field_id = {}, 0
    while tag := data[offset]:
        id_delta, type_id, offset = tag >> 4, tag & 15, offset + 1
        field_id += id_delta
        if not id_delta or type_id not in (_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT):
            raise LookupError(tag)
        if type_id == _STRUCT:
            nested_fields, offset = _parse_struct(data, offset)
            fields[field_id] = nested_fields.get(1, 0)
        elif type_id not in (_TRUE, _FALSE):
            number, offset = _parse_varint(data, offset)
            fields[field_id] = number >> 1  # The lowest bit is the sign.
            offset += number if type_id == _BINARY else 0
    return fields, offset + 1


def _parse_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the number at `offset`, and its end offset."""
    number = 0
    for index in range(10):
        number |= (data[offset + index] & 127) << 7 * index
        if data[offset + index] < 128:
            return number, offset + index + 1
    raise LookupError(offset)
