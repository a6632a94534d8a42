"""Parsing the JSON of an Open Inference Protocol request, leaving the tensor data in simdjson."""

import io
import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

from simdjson import Array, Object, Parser

from app.errors import InvalidRequestError, MalformedRequestError, TooLargeError
from app.web.validation import collect_unique_fields
from converter.tables import DEFAULT_LIMITS

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
# Python objects take up to 25 times the memory of their JSON, so only this much is converted.
_MAX_METADATA_BYTES = 2**23
_MAX_KEYS = 8  # More than any object in the protocol has, so an unknown key is reported by name.
# The closing quote is optional, so that an unterminated string is scanned only once.
_STRING_OR_NAN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN)')
_DECODER = json.JSONDecoder(object_pairs_hook=collect_unique_fields)


def parse_json(text: bytes) -> Any:
    """Return simdjson's lazy view of `text`. A bare NaN, as MLServer's client writes, is null.

    Raises
    ------
    MalformedRequestError
        If `text` is not valid JSON.
    """
    with suppress(ValueError, RuntimeError):
        return Parser().parse(text)
    if b"NaN" in text:
        with suppress(ValueError, RuntimeError):
            return Parser().parse(_replace_nan_with_null(text))
    raise MalformedRequestError(
        f"the body is not valid JSON; send only finite numbers, and check {JSON_LENGTH_HEADER}"
    )


def extract_metadata(document: Any) -> Any:
    """Convert the result of `parse_json` to Python objects, with None for each input's `data`.

    Raises
    ------
    ServiceError, LimitError
        If a key is repeated, or the metadata is too large or too deeply nested.
    """
    if not isinstance(document, Object) or not isinstance(inputs := document.get("inputs"), Array):
        return _convert_value(document, _MAX_METADATA_BYTES)
    DEFAULT_LIMITS.check_size(columns=len(inputs))
    tensors = [_convert_object(item, "data", _MAX_METADATA_BYTES // len(inputs)) for item in inputs]
    return _convert_object(document, "inputs", _MAX_METADATA_BYTES) | {"inputs": tensors}


def _replace_nan_with_null(text: bytes) -> bytes:
    # `re.sub` would hold the GIL throughout, and keep an object in memory for each match.
    output, start = io.BytesIO(), 0
    for match in _STRING_OR_NAN.finditer(text):
        if match.lastindex:
            output.write(text[start : match.start()] + b"null")
            start = match.end()
    output.write(text[start:])
    return output.getvalue()


def _convert_object(value: Any, skipped_key: str, max_bytes: int) -> Any:
    if not isinstance(value, Object):
        return _convert_value(value, max_bytes)
    return collect_unique_fields(
        (key, None if key == skipped_key else _convert_value(value[key], max_bytes))
        for key in islice(value, _MAX_KEYS)
    )


def _convert_value(value: Any, max_bytes: int) -> Any:
    if not isinstance(value, Object | Array):
        return value
    if len(text := value.mini) > max_bytes:
        raise TooLargeError(
            f"a field of {len(text):,} bytes is over the limit of {max_bytes:,} bytes; "
            "put points in an input's 'data'"
        )
    try:
        return _DECODER.decode(text.decode())
    except RecursionError:
        raise InvalidRequestError(
            "the JSON is nested too deeply; /docs describes the request"
        ) from None
