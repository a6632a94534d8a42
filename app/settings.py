"""The configuration of the server."""

from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Self

from converter.system.cores import count_usable_cores
from converter.system.devices import Device
from converter.system.memory import get_total_memory


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `isomap serve`. Sizes are in bytes, timeouts in seconds, limits per worker."""

    host: str
    port: int
    grpc_port: int | None = None
    models: Path | str  # A directory, or the URI of a bucket.
    poll_interval: float | None = None
    store: Path
    workers: int
    threads: int
    device: Device
    demo: bool
    import_only: bool = False
    open: bool
    allow_origin: tuple[str, ...]
    access_log: bool
    api_key: str | None = field(default=None, repr=False)
    embed_key: str | None = field(default=None, repr=False)
    metrics_key: str | None = field(default=None, repr=False)
    max_body: int
    max_rows: int
    max_queue: int
    max_upload: int
    max_unpacked: int
    max_loaded: int
    max_loaded_memory: int
    max_child_memory: int
    client_timeout: float
    convert_timeout: float
    job_timeout: float

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Build the settings from the command's options.

        Parameters
        ----------
        **options
            Values by field name. None selects the default, which may depend on the cores and
            memory available to the process.
        """
        models = options["models"]
        defaults = {
            "store": (models if isinstance(models, Path) else Path.cwd()) / ".store",
            "threads": max(1, count_usable_cores() // options["workers"]),
            "max_loaded_memory": get_total_memory() // 2,
            "max_child_memory": get_total_memory() * 3 // 4,
        }
        return cls(
            **defaults | {name: value for name, value in options.items() if value is not None}
        )


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
