"""A FastAPI router that also declares the routes which receive large bodies."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel
from starlette.routing import compile_path

from app.web.handlers.base import BufferedRequest, RequestHandler
from app.web.openapi import describe_form, describe_parameters
from app.web.responses import EncodedResponse

type HandlerFactory = Callable[[BufferedRequest], Awaitable[RequestHandler[Any, EncodedResponse]]]


class DataRoute(NamedTuple):
    """A POST route that the `Dispatcher` must recognize. An upload has no `create_handler`."""

    path: str
    create_handler: HandlerFactory | None


class Router(APIRouter):
    """Records its inference and upload routes in `data_routes`, for the `Dispatcher`."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.data_routes: list[DataRoute] = []

    def post_inference(
        self,
        path: str,
        content: dict[str, Any],
        query_schema: type[BaseModel] | None = None,
        body_description: str = "",
        **route_arguments: Any,
    ) -> Callable[[HandlerFactory], HandlerFactory]:
        """Decorate the function that creates the `RequestHandler` for a POST to `path`.

        The `Dispatcher` calls that function. FastAPI only describes the route.

        Parameters
        ----------
        content
            The OpenAPI description of the body, by media type.
        query_schema
            The model that defines the query parameters, if there are any.
        body_description
            Text about the body, such as the media types that `content` omits.
        **route_arguments
            Passed to `add_api_route`.
        """
        parameters = describe_parameters(list(compile_path(path)[2]), query_schema)

        def register_route(create_handler: HandlerFactory) -> HandlerFactory:
            self.data_routes.append(DataRoute(self.prefix + path, create_handler))
            self.add_api_route(
                path,
                _raise_not_found,
                methods=["POST"],
                name=create_handler.__name__,
                description=create_handler.__doc__,
                openapi_extra=_describe_body(content, body_description)
                | {"parameters": parameters},
                **route_arguments,
            )
            return create_handler

        return register_route

    def post_upload[Endpoint: Callable[..., Any]](
        self,
        path: str,
        form_schema: type[BaseModel],
        *,
        multiple_files: bool = False,
        requires_file: bool = True,
        **route_arguments: Any,
    ) -> Callable[[Endpoint], Endpoint]:
        """Like `post`, for an endpoint that streams its own body with `receive_upload`.

        Parameters
        ----------
        form_schema, multiple_files, requires_file
            As the endpoint passes them to `receive_upload`.
        **route_arguments
            Passed to `post`.
        """
        self.data_routes.append(DataRoute(self.prefix + path, None))
        content = describe_form(
            form_schema, multiple_files=multiple_files, requires_file=requires_file
        )
        return self.post(path, openapi_extra=_describe_body(content), **route_arguments)


def _describe_body(content: dict[str, Any], description: str = "") -> dict[str, Any]:
    return {"requestBody": {"required": True, "description": description, "content": content}}


async def _raise_not_found() -> None:
    """FastAPI's endpoint for an inference route. It gets only paths that `Dispatcher` rejects."""
    raise HTTPException(404)
