"""Dependencies and response types that several routers share."""

import json
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Header, Path
from fastapi.responses import FileResponse
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from app.container import Service
from app.errors import InvalidRequestError, NotFoundError
from app.web.validation import collect_unique_fields, parse_query, reject_unknown_fields


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_get_service)]
VersionQuery = Annotated[int | None, Query(ge=1, description="By default the active one.")]


class VersionFileResponse(FileResponse):
    """A file of a version, which another worker may delete before it is opened."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except RuntimeError as error:
            if not isinstance(error.__context__, FileNotFoundError):
                raise
            raise NotFoundError("the version has been deleted; GET /models lists others") from None


async def reject_undeclared_fields(request: Request) -> None:
    """A dependency of every route, because FastAPI ignores fields that a route does not declare.

    Raises
    ------
    InvalidRequestError
        If the query or the JSON body has an unknown or repeated field.
    """
    route: APIRoute = request.scope["route"]
    if not route.include_in_schema:  # The explorer's page reads its own query.
        return
    if query_string := request.scope["query_string"]:
        declared = get_flat_params(route.dependant)
        names = [
            field.alias for field in declared if not isinstance(field.field_info, Header | Path)
        ]
        reject_unknown_fields(parse_query(query_string), names)
    reads_own_body = "requestBody" in (route.openapi_extra or {})
    if not reads_own_body and (body := await request.body()):
        schema = route.body_field and route.body_field.field_info.annotation
        try:
            fields = json.loads(body, object_pairs_hook=collect_unique_fields)
        except (ValueError, RecursionError):
            fields = None
        if not schema and fields != {}:
            raise InvalidRequestError("this request takes no body; put its options in the query")
        if isinstance(fields, dict):
            reject_unknown_fields(fields, getattr(schema, "model_fields", ()))
