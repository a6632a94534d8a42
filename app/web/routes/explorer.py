"""The explorer page's files. All that it shows comes from the public API."""

from pathlib import Path

from fastapi import Request, Response
from fastapi.staticfiles import StaticFiles

from app.web.routes.router import Router

router = Router(include_in_schema=False)

_STATIC_FILES = StaticFiles(directory=Path(__file__).parents[2] / "static")
_HEADERS = {
    "cache-control": "no-cache",  # Revalidate, so that an upgrade never mixes old and new files.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
}


@router.api_route("/", methods=["GET", "HEAD"])
async def get_page(request: Request) -> Response:
    """The explorer page."""
    return await get_static_file("index.html", request)


@router.api_route("/static/{path:path}", methods=["GET", "HEAD"])
async def get_static_file(path: str, request: Request) -> Response:
    """One of the page's scripts, stylesheets or images."""
    response = await _STATIC_FILES.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response
