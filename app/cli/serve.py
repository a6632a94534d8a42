"""`isomap serve`."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from converter.system.devices import DEVICES

if TYPE_CHECKING:
    from app.settings import Settings

_COUNT = click.IntRange(min=1)
_SECONDS = click.FloatRange(min=0, min_open=True)
_PORT = click.IntRange(0, 65535)
_DIRECTORY = click.Path(file_okay=False, resolve_path=True, path_type=Path)


def parse_size(text: str) -> int:
    """Return the bytes that `text` denotes, such as "64MiB", or raise `click.BadParameter`."""
    from pydantic import ByteSize, TypeAdapter

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a size; write it like 64MiB or 2GB") from None


def parse_origin(text: str) -> str:
    """Normalize `text` as browsers serialize an origin: lower case, no path, no default port.

    Raises
    ------
    click.BadParameter
        If `text` is not of the form scheme://host[:port].
    """
    match = re.fullmatch(r"([a-z][a-z+.-]*)://([a-z\d._-]+|\[[\da-f:]+\])(:\d+)?/?", text.lower())
    if not match:
        raise click.BadParameter(
            f"{text!r} is not an origin; write it like https://app.example.com"
        )
    scheme, host, port = match.groups("")
    is_default = (scheme, port) in (("http", ":80"), ("https", ":443"))
    return f"{scheme}://{host}{'' if is_default else port}"


def parse_location(text: str) -> Path | str:
    """Return `text` if it is the URI of a bucket, and otherwise the absolute path that it denotes.

    Raises
    ------
    click.BadParameter
        If `text` is a file, or a URI with another scheme, no bucket or credentials.
    """
    if not (match := re.fullmatch(r"(?s)([A-Za-z][A-Za-z\d+.-]*)://(.*)", str(text))):
        return _parse_directory(text)
    uri = f"{match[1].lower()}://{match[2]}"
    if re.match(r"[^/]*(:.*)?@", match[2]) and not uri.startswith("gs://anonymous@"):
        # The URI appears in logs and replies, so this message does not repeat it.
        raise click.BadParameter("the URI contains credentials; set them in the environment")
    if not re.match(r"(s3|gs)://\w", uri):
        raise click.BadParameter(
            f"{text!r} is not supported; give a directory, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX"
        )
    return uri


def _parse_directory(text: str) -> Path:
    if "://" in str(text):
        raise click.BadParameter("it must be a local directory; got a URI")
    return Path(str(_DIRECTORY.convert(text, None, None)))


def _make_option(name: str, default: object, help: str, **attributes: Any) -> Callable[[Any], Any]:
    """Return a click option that also reads the environment variable `ISOMAP_<NAME>`."""
    variable = "ISOMAP_" + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    attributes.setdefault("show_default", True)
    return click.option(
        name, default=default, help=help, envvar=variable, show_envvar=True, **attributes
    )


@click.command()
@_make_option("--host", "127.0.0.1", "The address to listen on. Any but loopback requires a key.")
@_make_option("--port", 8000, "0 selects a free port.", type=_PORT)
@_make_option("--grpc-port", None, "Also serve the Open Inference Protocol over gRPC.", type=_PORT)
@_make_option(
    "--models",
    "models",
    "Model files to serve: a directory, or an s3:// or gs:// URI. They are only read.",
    type=parse_location,
    metavar="LOCATION",
)
@_make_option("--poll-interval", None, "Seconds between scans of --models.", type=_SECONDS)
@_make_option(
    "--store",
    None,
    "The service's data directory.",
    type=_parse_directory,
    metavar="DIRECTORY",
    show_default="MODELS/.store, or ./.store for a bucket",
)
@_make_option("--import-only", False, "Convert --models into the store, and exit.", is_flag=True)
@_make_option("--workers", 1, "Processes that answer requests.", type=_COUNT)
@_make_option("--device", "auto", "Where models run.", type=click.Choice(DEVICES))
@_make_option("--demo", False, "Add a swiss roll and the digits to the store.", is_flag=True)
@_make_option("--open", False, "Require no key, on any address.", is_flag=True)
@_make_option(
    "--allow-origin",
    (),
    "An origin to allow for CORS; repeatable.",
    type=parse_origin,
    multiple=True,
)
@_make_option("--access-log/--no-access-log", True, "Log each request.")
@_make_option("--max-body", "64MiB", "Size of a request body, except uploads.", type=parse_size)
@_make_option("--max-rows", 1_000_000, "Points in one request.", type=_COUNT)
@_make_option("--max-queue", 1024, "Small requests that may wait.", type=_COUNT)
@_make_option("--max-upload", "16GiB", "Size of an uploaded file.", type=parse_size)
@_make_option("--max-unpacked", "32GiB", "Decompressed size of an uploaded file.", type=parse_size)
@_make_option("--max-loaded", 64, "Model versions in memory.", type=_COUNT)
@_make_option(
    "--max-loaded-memory",
    None,
    "Memory for loaded versions.",
    type=parse_size,
    show_default="half the memory",
)
@_make_option(
    "--max-child-memory",
    None,
    "Memory for a conversion or job.",
    type=parse_size,
    show_default="3/4 of memory",
)
@_make_option("--client-timeout", 20.0, "Seconds that a client may stall.", type=_SECONDS)
@_make_option("--convert-timeout", 900.0, "Seconds for a conversion.", type=_SECONDS)
@_make_option("--job-timeout", 21600.0, "Seconds for a job.", type=_SECONDS)
def serve(**options: Any) -> None:
    """Serve models over HTTP.

    Keys come from the environment: ISOMAP_API_KEY grants full access, ISOMAP_EMBED_KEY only
    embedding and prediction, and ISOMAP_METRICS_KEY only /metrics.
    """
    from app.settings import Settings
    from app.web import server

    # Removed from the environment, so that the processes that read uploads do not inherit them.
    keys = {
        name: os.environ.pop(f"ISOMAP_{name.upper()}", "").strip() or None
        for name in ("api_key", "embed_key", "metrics_key")
    }
    settings = Settings.from_options(**options, **keys)
    if settings.import_only:
        _import_models(settings)
    else:
        server.run_server(settings)


def _import_models(settings: "Settings") -> None:
    """Fill the store without opening a port or a GPU, and without generating a key."""
    import asyncio
    from dataclasses import replace

    from app import logs
    from app.container import Service

    logs.configure_logging()
    # Otherwise multiprocessing would import an `app` from the working directory.
    os.environ["PYTHONSAFEPATH"] = "1"
    service = Service(replace(settings, device="cpu"))
    service.store.initialize_layout()
    asyncio.run(service.import_models())
    if failures := service.models.failed_files:
        raise click.ClickException("\n".join(f"{item.file}: {item.error}" for item in failures))
