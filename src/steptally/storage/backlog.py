"""The rows that wait for the writer: their counts, and what a full queue does to the next one."""

from collections.abc import Callable
from dataclasses import dataclass

from steptally.errors import QueueFullError, WriteError
from steptally.storage.settings import OnFull
from steptally.util.background import in_background
from steptally.util.notices import warn

_REMEDY = "To avoid this, `await drain()` in the loop that logs, or raise the cap."


@dataclass(frozen=True)
class Stats:
    """Counts of the rows of a run and all its streams since it was opened."""

    accepted: int
    written: int
    dropped: int
    pending_bytes: int


class QueueStuckError(QueueFullError, WriteError):
    """The queue is full because the files cannot be written."""


class Overload:
    """Applies `on_full` to a row that finds its queue full, and counts the dropped rows."""

    def __init__(self, queue_name: str, max_bytes: int, on_full: OnFull) -> None:
        self.dropped = 0
        self.on_drop: Callable[[int], None] = lambda count: None  # With the least count so far.
        self._full = f"{queue_name} is full, at max_pending_bytes={max_bytes:,}"
        self._on_full = on_full
        self._has_warned = False

    def should_wait(self, failure: BaseException | None) -> bool:
        """Return True to wait or False to drop, or raise. `failure` is why a wait has ended."""
        if self._on_full == "raise":
            raise QueueFullError(f"{self._full}. This row was not logged. {_REMEDY}")
        waits = self._on_full == "wait"
        if waits and failure is not None:
            raise QueueStuckError(f"{self._full}, and this row was not logged. {failure}")
        if not self._has_warned:
            self._has_warned = True
            fate = "logging waits for the disk" if waits else "rows are dropped, and counted"
            # From another thread: stderr may be a file on the very disk that is slow.
            in_background(lambda: warn(f"{self._full}, so {fate}. {_REMEDY}"))
        if not waits:
            self.on_drop(self.dropped + 1)
        return waits
