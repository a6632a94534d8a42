"""What the layers learn about the current request, for the access log and for tracing."""

from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter


@dataclass(slots=True)
class RequestRecord:
    """One request. A field stays None if the request ends before its value is known.

    Attributes
    ----------
    method, path
        The HTTP method or "gRPC", and the path without its query string.
    headers
        The request's headers or metadata, with lower-case names.
    start_time
        In seconds of `perf_counter`, as are all times here.
    stages
        The name, start and end of each stage that becomes a span; None unless tracing is on.
    key_kind
        Which key the caller presented: "api", "embed" or "metrics".
    """

    request_id: str
    method: str
    path: str
    headers: dict[bytes, bytes]
    start_time: float
    stages: list[tuple[str, float, float]] | None = None
    key_kind: str | None = None
    model: str | None = None
    version: int | None = None
    row_count: int | None = None

    def add_wait(self, start_time: float) -> None:
        """If tracing is on, record a wait that ends now."""
        if self.stages is not None:
            self.stages.append(("wait", start_time, perf_counter()))

    def add_run(self, queued_time: float, start_time: float, end_time: float) -> None:
        """If tracing is on, record a run of the model, and the wait in a queue before it."""
        if self.stages is not None:
            self.stages += ("wait", queued_time, start_time), ("run", start_time, end_time)


# Outside a request, such as in a test of one layer, values go to a record that nothing reads.
current_request = ContextVar("current_request", default=RequestRecord("", "", "", {}, 0.0))  # noqa: B039
