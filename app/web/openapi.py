"""The parts of the OpenAPI description that FastAPI cannot derive from a route's signature."""

import json
import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from fastapi.routing import APIRoute
from pydantic import BaseModel, Field

from app.web.auth import Role, get_required_role

BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
_STATUS_DESCRIPTIONS = {
    400: "The body is malformed.",
    401: "The key is missing or wrong.",
    403: "The key does not permit this, or the request comes from another site's page.",
    404: "There is no such model, version or job.",
    409: "The request conflicts with the model's current versions.",
    413: "The request is over a size limit.",
    415: "The body's media type is not supported.",
    422: "A file, point or option is invalid.",
    429: "The service is overloaded. Try again after `Retry-After` seconds.",
    503: "The service is starting, the model cannot be loaded, or the store is unusable.",
    507: "The store's disk is full.",
}


class Error(BaseModel):
    detail: str = Field(description="The cause, the value received and the remedy.")
    row: int | None = Field(default=None, description="The zero-based index of the invalid row.")


def describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the entries of a route's `responses` for these error `statuses`."""
    return {s: {"model": Error, "description": _STATUS_DESCRIPTIONS[s]} for s in statuses}


def describe_json(schema: type[BaseModel]) -> dict[str, Any]:
    """Return the `content` of a request body that is JSON in the form of `schema`."""
    # Without an example, Swagger UI fills each optional field with "string" or 0, and sends that.
    example = {name: f.examples[0] for name, f in schema.model_fields.items() if f.examples}
    json_schema = schema.model_json_schema(ref_template=_REFERENCE_TEMPLATE)
    return {"application/json": {"schema": json_schema, "example": example}}


def describe_form(
    schema: type[BaseModel], *, multiple_files: bool = False, requires_file: bool = True
) -> dict[str, Any]:
    """Return the `content` of a request body that is a form with `file` and `schema`'s fields."""
    json_schema = schema.model_json_schema(ref_template=_REFERENCE_TEMPLATE)
    json_schema["title"] = re.sub("(Options|Form)$", "", schema.__name__) + "Form"
    for field in json_schema["properties"].values():
        # Without an example, Swagger UI fills in "string" or 0, and sends that.
        field["example"] = [] if field.get("type") == "array" else ""
    one_file = BINARY_CONTENT["schema"]
    file = {"type": "array", "items": one_file} if multiple_files else one_file
    json_schema["properties"] = {"file": file, **json_schema["properties"]}
    if requires_file:
        json_schema["required"] = ["file", *json_schema.get("required", [])]
    return {"multipart/form-data": {"schema": json_schema}}


def describe_parameters(
    path_names: list[str], query_schema: type[BaseModel] | None
) -> list[dict[str, Any]]:
    """Return an operation's `parameters`: its `path_names`, and the fields of `query_schema`."""
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in path_names
    ]
    fields = query_schema.model_json_schema()["properties"] if query_schema else {}
    for name, field in fields.items():
        _move_default_to_description(field)
        description = field.get("description", "")
        parameters.append(
            {"name": name, "in": "query", "description": description, "schema": field}
        )
    return parameters


def get_operation_id(route: APIRoute) -> str:
    """Return the name of `route` in generated clients: that of its endpoint function."""
    return f"{route.name}_by_version" if "{version}" in route.path else route.name


def build_description(describe_api: Callable[[], dict[str, Any]], is_demo: bool) -> dict[str, Any]:
    """Add each route's key requirement to FastAPI's description, and name its request schemas.

    Parameters
    ----------
    describe_api
        FastAPI's own `openapi` method.
    is_demo
        Whether to give the demo's "swiss-roll" as the example of a model name.
    """
    description = deepcopy(describe_api())  # FastAPI caches it.
    description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            if get_required_role(method.upper(), path) is Role.PUBLIC:
                for status in ("401", "403"):
                    operation["responses"].pop(status, None)
            else:
                operation["security"] = [{"key": []}]
            for media_type in operation.get("requestBody", {}).get("content", {}).values():
                _register_request_schema(media_type, description["components"]["schemas"])
            for parameter in operation.get("parameters", ()):
                if is_demo and method != "delete" and parameter["name"] in ("model", "name"):
                    parameter["example"] = "swiss-roll"
    return description


def _register_request_schema(media_type: dict[str, Any], components: dict[str, Any]) -> None:
    """Move an inline schema to `components`, whose keys generators use as class names."""
    schema = media_type["schema"]
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    else:
        for name, definition in schema.pop("$defs", {}).items():
            components.setdefault(name, definition)
        components[schema["title"]] = schema
        media_type["schema"] = {"$ref": _REFERENCE_TEMPLATE.format(model=schema["title"])}
    for field in schema["properties"].values():
        _move_default_to_description(field)


def _move_default_to_description(field: dict[str, Any]) -> None:
    """A generated client sends every default, as if its caller had chosen it.

    In the query, that would conflict with the body's value. In a refit, it would override the
    option that the model was fitted with.
    """
    if (default := field.pop("default", None)) not in (None, []):
        text = f"{field.get('description', '')} Default: `{json.dumps(default)}`."
        field["description"] = text.lstrip()
