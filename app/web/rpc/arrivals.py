"""Grouping of concurrent gRPC calls, so that they reach a model's queue together.

grpcio accepts one call at a time, over several iterations of the event loop. Each call would find
the model idle and run alone, however many more were waiting in grpcio's backlog.
"""

import asyncio
from collections.abc import Awaitable, Callable

from app.limits import ConcurrencyLimiter

# The iterations of the event loop between grpcio's accepting a call and starting its handler.
_HANDLER_START_ITERATIONS = 3
_MAX_GROUP_SIZE = 32  # Larger groups barely reduce the time per call, and add latency.
_MAX_DELAY_SECONDS = 0.005  # The most that a slow sender can delay the other calls.


class ArrivalGroup:
    """Holds the calls whose messages have arrived for as long as others are still arriving.

    A lone call waits for no timer.

    Parameters
    ----------
    max_arriving
        The limit on the number of calls whose message is incomplete.
    """

    def __init__(self, max_arriving: int) -> None:
        self._arriving = ConcurrencyLimiter(max_arriving, "incomplete gRPC calls")
        self._waiters: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def receive_message[T](self, read_message: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `read_message()`, once this call's group is released.

        Raises
        ------
        OverloadedError
            If `max_arriving` messages are incomplete.
        """
        with self._arriving:
            message = await read_message()
        for _ in range(_HANDLER_START_ITERATIONS):
            if self._arriving.used:
                break
            await asyncio.sleep(0)
        if not self._arriving.used and not self._waiters:
            return message
        loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        if not self._arriving.used or len(self._waiters) >= _MAX_GROUP_SIZE:
            self._release_waiters()
        elif not self._timer:
            self._timer = loop.call_later(_MAX_DELAY_SECONDS, self._release_waiters)
        await waiter
        return message

    def _release_waiters(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiters, self._waiters, self._timer = self._waiters, [], None
        for waiter in waiters:
            if not waiter.cancelled():
                waiter.set_result(None)
