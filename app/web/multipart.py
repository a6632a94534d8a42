"""A streaming parser of multipart forms. Starlette's would spool files to the temp directory."""

import asyncio
import io
import re
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from python_multipart.decoders import Base64Decoder, QuotedPrintableDecoder
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from app.errors import (
    InvalidRequestError,
    MalformedRequestError,
    TooLargeError,
    UnsupportedFormatError,
)

_MAX_FIELD_BYTES = 2**20  # For everything but the files' contents.
_BLOCK_BYTES = 2**22  # Parsed in one call, to amortize the handoff to a thread.
_MAX_FILENAME_LENGTH = 60  # File systems allow 255 bytes, and a character takes up to 4.
_UNSAFE_FILENAME_CHARACTER = re.compile(r"[^\w .,()+=@-]|\A\.")
_TRANSFER_DECODERS: dict[bytes, Callable[[Any], Any]] = {
    b"base64": Base64Decoder,
    b"quoted-printable": QuotedPrintableDecoder,
}


class FormFile(NamedTuple):
    """A file of a form: its name as sent, its content on disk or in memory, and its field."""

    filename: str
    content: Path | io.BytesIO
    field: str


async def parse_form(
    body: AsyncIterator[bytes],
    content_type: bytes,
    output_directory: Path | None = None,
    max_files: int = 1,
    *,
    requires_file: bool = True,
    other_file_fields: Collection[str] = (),
) -> tuple[list[tuple[str, str]], list[FormFile]]:
    """Parse a multipart form that has one or more parts named "file".

    Parameters
    ----------
    body
        The chunks of the request body.
    content_type
        The request's Content-Type header.
    output_directory
        Where files are written, each in its own subdirectory under a sanitized name.
        If None, they stay in memory.
    max_files
        The number of parts named "file" to accept.
    requires_file
        If false, the form may have no file, and may then be URL-encoded or empty.
    other_file_fields
        The other fields that may each hold one file.

    Returns
    -------
    fields, files
        The (name, value) pairs of the text fields, and the files, both in the order sent.

    Raises
    ------
    ServiceError
        If the body is not a complete form, has no file, or exceeds a limit.
    """
    media_type, parameters = parse_options_header(content_type)
    if not requires_file and media_type in (b"", b"application/x-www-form-urlencoded"):
        return await _parse_urlencoded_form(body), []
    if media_type != b"multipart/form-data" or b"boundary" not in parameters:
        raise UnsupportedFormatError(
            f"Content-Type is {media_type.decode('latin-1')!r:.60}, not a multipart form; "
            "send the file as `curl -F file=@PATH` does"
        )
    with ExitStack() as open_files:
        form = _FormBuilder(output_directory, max_files, other_file_fields, open_files)
        try:
            parser = form.create_parser(parameters[b"boundary"])
            async for block in _group_chunks(body):
                await asyncio.to_thread(list, map(parser.write, block))
        except FormParserError as error:
            raise _make_syntax_error(str(error)) from error
    if not form.is_complete:
        raise MalformedRequestError(
            "the multipart form ends before its last boundary; send it again"
        )
    if not requires_file:  # A browser sends a file input that was left empty, with no file name.
        return form.fields, [file for file in form.files if file.filename]
    if not any(file.field == "file" for file in form.files):
        raise InvalidRequestError("the form has no field 'file'; send `-F file=@PATH`")
    return form.fields, form.files


async def _parse_urlencoded_form(body: AsyncIterator[bytes]) -> list[tuple[str, str]]:
    content = bytearray()
    async for chunk in body:
        content += chunk
        if len(content) > _MAX_FIELD_BYTES:
            raise TooLargeError(f"the form is over the limit of {_MAX_FIELD_BYTES:,} bytes")
    fields = parse_qsl(content.decode(errors="replace"), keep_blank_values=True)
    if any(name == "file" for name, _ in fields):
        raise InvalidRequestError("'file' holds text, not a file; send `-F file=@PATH`")
    return fields


class _FormBuilder:
    """Collects fields and files from the callbacks of a `MultipartParser`."""

    def __init__(
        self,
        directory: Path | None,
        max_files: int,
        other_file_fields: Collection[str],
        open_files: ExitStack,
    ) -> None:
        self.fields: list[tuple[str, str]] = []
        self.files: list[FormFile] = []
        self.is_complete = False
        self._directory, self._open_files = directory, open_files
        self._max_files = {"file": max_files} | dict.fromkeys(other_file_fields, 1)
        self._field_bytes = 0
        self._headers: dict[bytes, bytes] = {}
        self._header_name = self._header_value = b""

    def create_parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_part_begin": self._headers.clear,
                "on_header_field": self._append_header_name,
                "on_header_value": self._append_header_value,
                "on_header_end": self._finish_header,
                "on_headers_finished": self._start_part,
                "on_part_data": self._write_part,
                "on_part_end": self._finish_part,
                "on_end": self._finish_form,
            },
        )

    def _append_header_name(self, data: bytes, start: int, end: int) -> None:
        self._count_field_bytes(end - start)
        self._header_name += data[start:end]

    def _append_header_value(self, data: bytes, start: int, end: int) -> None:
        self._count_field_bytes(end - start)
        self._header_value += data[start:end]

    def _finish_header(self) -> None:
        self._headers[self._header_name.lower()] = self._header_value.strip()
        self._header_name = self._header_value = b""

    def _start_part(self) -> None:
        _, disposition = parse_options_header(self._headers.get(b"content-disposition"))
        if b"name" not in disposition:
            raise _make_syntax_error("a part has no name in its Content-Disposition")
        self._name = disposition[b"name"].decode(errors="replace")
        self._is_file = b"filename" in disposition
        self._text = io.BytesIO()
        output = self._open_file(disposition[b"filename"]) if self._is_file else self._text
        decoder = _TRANSFER_DECODERS.get(
            self._headers.get(b"content-transfer-encoding", b"").lower()
        )
        self._decoder = decoder and decoder(output)
        self._write = (self._decoder or output).write

    def _open_file(self, raw_filename: bytes) -> io.BufferedIOBase:
        if self._name not in self._max_files:
            raise InvalidRequestError(
                f"{self._name!r:.80} holds a file; send it as `-F file=@PATH`"
            )
        limit = self._max_files[self._name]
        if sum(file.field == self._name for file in self.files) == limit:
            raise InvalidRequestError(
                f"the form has more than {limit} {self._name!r}; send at most {limit}"
            )
        filename = raw_filename.decode(errors="replace")
        if self._directory is None:
            self.files.append(FormFile(filename, buffer := io.BytesIO(), self._name))
            return buffer
        path = self._directory / str(len(self.files)) / _sanitize_filename(filename)
        path.parent.mkdir()
        self.files.append(FormFile(filename, path, self._name))
        return self._open_files.enter_context(path.open("wb"))

    def _write_part(self, data: bytes, start: int, end: int) -> None:
        if not self._is_file:
            self._count_field_bytes(end - start)
        self._write(data[start:end])

    def _finish_part(self) -> None:
        if self._decoder:
            self._decoder.finalize()
        value = self._text.getvalue().decode(errors="replace")
        if self._name not in self._max_files:
            self.fields.append((self._name, value))
        elif value:
            raise InvalidRequestError(
                f"{self._name!r} holds text, not a file; send `-F {self._name}=@PATH`"
            )

    def _finish_form(self) -> None:
        self.is_complete = True

    def _count_field_bytes(self, size: int) -> None:
        self._field_bytes += size
        if self._field_bytes > _MAX_FIELD_BYTES:
            raise TooLargeError(
                f"the fields other than 'file' are over the limit of {_MAX_FIELD_BYTES:,} bytes"
            )


async def _group_chunks(body: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    block, size = [], 0
    async for chunk in body:
        block.append(chunk)
        if (size := size + len(chunk)) >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    yield block


def _sanitize_filename(filename: str) -> str:
    """Keep the user's base name as far as is safe, since error messages show it."""
    name = PureWindowsPath(filename).name[-_MAX_FILENAME_LENGTH:]
    return _UNSAFE_FILENAME_CHARACTER.sub("_", name) or "upload"


def _make_syntax_error(cause: str) -> MalformedRequestError:
    return MalformedRequestError(f"the multipart form is malformed ({cause:.100})")
