"""Validation of request fields. Unknown, repeated and conflicting fields are errors."""

import re
import reprlib
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations
from typing import Any
from urllib.parse import parse_qsl

from pydantic import BaseModel, ValidationError

from app.errors import InvalidRequestError

# In an error's location, pydantic includes the union member that it tried: `int`, `literal['a']`.
_UNION_MEMBER = re.compile(r"(constrained-)?(bool|int|float|str)|[a-z-]+\[.*")
_PYDANTIC_JARGON = re.compile(r"Value error, |, unable to .*| after validation| or instance of .*")


def collect_unique_fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from (name, value) pairs.

    Raises
    ------
    InvalidRequestError
        If a name occurs twice.
    """
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise InvalidRequestError(f"{name!r:.80} is given twice; keep one")
        fields[name] = value
    return fields


def parse_query(query_string: bytes) -> dict[str, str]:
    """Return the parameters of `query_string`, empty ones included. Names must be unique."""
    if not query_string:
        return {}
    pairs = parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True)
    return collect_unique_fields(pairs)


def validate_fields[Schema: BaseModel](schema: type[Schema], values: object) -> Schema:
    """Validate `values` as an instance of `schema`.

    Raises
    ------
    InvalidRequestError
        Naming the first invalid field, its value and the rule.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise make_validation_error(error.errors()) from None


def merge_options[Schema: BaseModel](
    schema: type[Schema], fields_by_source: dict[str, dict[str, Any]]
) -> Schema:
    """Validate options that may be given in several parts of a request.

    Parameters
    ----------
    schema
        The model that defines the options.
    fields_by_source
        The fields of each part, under the name that messages use for it, such as "query".

    Raises
    ------
    InvalidRequestError
        If an option is invalid, or has different values in two parts.
    """
    merged: dict[str, Any] = {}
    for fields in fields_by_source.values():
        merged |= fields
    options = validate_fields(schema, merged)
    if len(merged) == sum(map(len, fields_by_source.values())):
        return options
    for (source, fields), (other_source, other_fields) in combinations(fields_by_source.items(), 2):
        for name in fields.keys() & other_fields.keys():
            value = getattr(validate_fields(schema, {name: fields[name]}), name)
            other_value = getattr(validate_fields(schema, {name: other_fields[name]}), name)
            if value != other_value:
                raise InvalidRequestError(
                    f"{name!r} is {value!r:.80} in the {source} and {other_value!r:.80} in the "
                    f"{other_source}; keep one"
                )
    return options


def reject_unknown_fields(names: Iterable[str], known_names: Collection[str] = ()) -> None:
    """Raise `InvalidRequestError` for the first of `names` that is not in `known_names`."""
    for name in names:
        if name not in known_names:
            raise _make_unknown_field_error(name)


def make_validation_error(problems: Sequence[Any]) -> InvalidRequestError:
    """Describe one invalid field in a sentence, given pydantic's `ValidationError.errors()`."""
    # A misspelled name also leaves a field missing; the unknown name is the more useful report.
    problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    field = _get_field_path(problem)
    subject = f"{field!r:.80}" if field else "the body"
    match problem["type"]:
        case "missing":
            return InvalidRequestError(f"{subject} is missing; /docs describes the request")
        case "extra_forbidden":
            return _make_unknown_field_error(".".join(map(str, problem["loc"])))
        case "json_invalid":
            return InvalidRequestError(f"the body is not valid JSON ({problem['ctx']['error']})")
        case "value_error" if not field:
            return InvalidRequestError(str(problem["ctx"]["error"]))
    rules = (_PYDANTIC_JARGON.sub("", p["msg"]) for p in problems if _get_field_path(p) == field)
    rule = re.sub(r"^\w+ should", "it should", " or ".join(rules))
    rule = rule.replace(" or Input should be", " or").replace("valid dictionary", "JSON object")
    return InvalidRequestError(f"{subject} is {reprlib.repr(problem['input'])}; {rule}")


def _make_unknown_field_error(name: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name!r:.80} is not a field of this request; /docs lists them")


def _get_field_path(problem: Any) -> str:
    return ".".join(part for part in map(str, problem["loc"]) if not _UNION_MEMBER.fullmatch(part))
