"""Concurrency limits that the requests of one worker share."""

from asyncio import Semaphore
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from app.errors import make_overloaded_error


@dataclass(slots=True)
class ConcurrencyLimiter:
    """A counter that rejects work beyond its limit instead of queueing it.

    As a context manager, it holds one unit.

    Parameters
    ----------
    limit
        The maximum number of units in use.
    unit
        What is counted, for the error message, such as "unfinished jobs".
    """

    limit: int
    unit: str
    used: int = 0

    def check_capacity(self, amount: int = 1) -> None:
        """Raise `OverloadedError` if `amount` more units would exceed the limit."""
        if self.used + amount > self.limit:
            raise make_overloaded_error(self.limit, self.unit)

    def acquire(self, amount: int = 1) -> None:
        """Reserve `amount` units, or raise `OverloadedError`."""
        self.check_capacity(amount)
        self.used += amount

    def release(self, amount: int = 1) -> None:
        """Return `amount` units that `acquire` reserved."""
        self.used -= amount

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


class KeyedSemaphores:
    """One semaphore per key, which exists only while a request holds it or waits for it."""

    def __init__(self) -> None:
        self._by_key = WeakValueDictionary[Hashable, Semaphore]()

    def get_semaphore(self, key: Hashable, slot_count: int) -> Semaphore:
        """Return the semaphore for `key`, created with `slot_count` slots if there is none."""
        return self._by_key.setdefault(key, Semaphore(slot_count))
