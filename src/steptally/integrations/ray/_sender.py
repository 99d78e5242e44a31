"""One process's rows on their way to a collector. Each is kept until the collector answers.

A thread does the sending, so ticks go on beside a busy event loop. One batch is under way at most.
"""

import threading
import time
import uuid
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from steptally.background import in_background
from steptally.errors import QueueFullError, StorageBusyError, StorageClosedError, WriteError
from steptally.integrations.ray._actor import Batch
from steptally.storage.intake import OnFull
from steptally.storage.notices import warn
from steptally.storage.session import QueueStuckError, Stats

_BATCH_BYTES = 1 << 20  # Bounds what a collector holds of each sender.
_ROW_OVERHEAD_BYTES = 48  # A bytes object, and its place in the queue.


@dataclass(frozen=True)
class Route:
    """Where rows go, and how they wait."""

    collector: str
    directory: str
    stream: str | None
    flush_period_s: float
    stall_timeout_s: float
    max_pending_bytes: int
    max_row_bytes: int
    on_full: OnFull


def error_of(
    answer: Future[Exception | None], directory: str, timeout_s: float | None = None
) -> Exception | None:
    """Wait for an answer of the collector's actor, and return its error, or Ray's."""
    from ray.exceptions import ActorDiedError, RayError

    try:
        return answer.result(timeout_s)
    except ActorDiedError:
        return StorageClosedError(f"The collector of {directory} has been closed, or has died.")
    except RayError as unreachable:
        return WriteError(f"The collector of {directory} cannot be reached: {unreachable}")


class Sender:
    def __init__(self, actor: Any, route: Route) -> None:
        self._actor = actor
        self._route = route
        self._identity = uuid.uuid4().hex
        self._changed = threading.Condition()
        self._rows: deque[bytes] = deque()
        self._accepted = self._written = self._dropped = self._pending_bytes = 0
        self._flushes: deque[tuple[int, Future[None]]] = deque()
        self._failure: Exception | None = None
        self._is_sending = self._is_hurried = self._has_warned_of_full = False

    @property
    def is_ended(self) -> bool:
        # A restarted collector can find its directory still busy with the dead one's writer.
        return not isinstance(self._failure, WriteError | StorageBusyError | None)

    def stats(self) -> Stats:
        with self._changed:
            return Stats(self._accepted, self._written, self._dropped, self._pending_bytes)

    def add(self, row: bytes) -> None:
        size = len(row) + _ROW_OVERHEAD_BYTES
        with self._changed:
            while True:
                if self.is_ended:
                    raise StorageClosedError(f"{self._failure} This row was not logged.")
                if not self._rows or self._pending_bytes + size <= self._route.max_pending_bytes:
                    break
                if not self._wait_for_room():
                    return
            self._rows.append(row)
            self._accepted += 1
            self._pending_bytes += size
            if not self._is_sending:
                in_background(self._send_until_idle)
                self._is_sending = True
            elif not self._is_hurried and self._pending_bytes >= _BATCH_BYTES:
                self._hurry()

    def flush(self) -> Future[None]:
        flushed: Future[None] = Future()
        with self._changed:
            if not self._rows:
                flushed.set_result(None)
            elif self.is_ended:
                flushed.set_exception(self._describe_failure())
            else:
                self._flushes.append((self._accepted, flushed))
                self._hurry()
        return flushed

    def end(self, reason: Exception) -> None:
        with self._changed:
            self._failure = reason
            self._hurry()

    def _hurry(self) -> None:
        self._is_hurried = True
        self._changed.notify_all()

    def _wait_for_room(self) -> bool:
        """Return True to try again, or False to drop the row."""
        route = self._route
        full = (
            f"{route.directory}: the handle's queue is full, at "
            f"max_pending_bytes={route.max_pending_bytes:,}"
        )
        remedy = "To avoid this, `await drain()` in the loop that logs, or raise the cap."
        self._hurry()
        if route.on_full == "raise":
            raise QueueFullError(f"{full}. This row was not logged. {remedy}")
        if route.on_full == "wait" and self._failure:
            raise QueueStuckError(f"{full}, and this row was not logged. {self._failure}")
        if not self._has_warned_of_full:
            self._has_warned_of_full = True
            fate = "logging waits" if route.on_full == "wait" else "rows are dropped, and counted"
            in_background(lambda: warn(f"{full}, so {fate}. {remedy}"))
        if route.on_full == "drop":
            self._dropped += 1
            return False
        self._changed.wait()
        return True

    def _send_until_idle(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_hurried, self._route.flush_period_s)
                self._is_hurried = False
                if not self._rows or self.is_ended:
                    self._is_sending = False
                    return
                batch = Batch(self._identity, self._route.stream, self._written, self._next_rows())
            if error := self._send(batch):
                self._fail(error)
                time.sleep(min(self._route.flush_period_s, 0.1))  # Even if hurried.
            else:
                self._release(len(batch.rows))

    def _next_rows(self) -> list[bytes]:
        rows: list[bytes] = []
        size = 0
        for row in self._rows:
            if size >= _BATCH_BYTES:
                break
            rows.append(row)
            size += len(row)
        return rows

    def _send(self, batch: Batch) -> Exception | None:
        import ray

        directory, timeout_s = self._route.directory, self._route.stall_timeout_s
        try:
            if not ray.is_initialized():  # A call would start a new cluster.
                raise RuntimeError("Ray has been shut down in this process")
            answer = self._actor.receive.remote(batch).future()
            while True:
                with suppress(TimeoutError):
                    return error_of(answer, directory, min(timeout_s, threading.TIMEOUT_MAX))
                silence = f"The collector of {directory} has been silent for {timeout_s:g} s."
                self._fail(WriteError(silence))
        except Exception as error:
            return StorageClosedError(f"The collector of {directory} is gone: {error}.")

    def _release(self, count: int) -> None:
        with self._changed:
            self._failure = None
            self._written += count
            for _ in range(count):
                self._pending_bytes -= len(self._rows.popleft()) + _ROW_OVERHEAD_BYTES
            while self._flushes and self._flushes[0][0] <= self._written:
                self._flushes.popleft()[1].set_result(None)
            self._is_hurried = bool(self._flushes) or self._pending_bytes >= _BATCH_BYTES
            self._changed.notify_all()

    def _fail(self, error: Exception) -> None:
        with self._changed:
            is_news = self._failure is None and not self._flushes
            self._failure = self._failure if self.is_ended else error
            described = self._describe_failure()
            while self._flushes:
                self._flushes.popleft()[1].set_exception(self._describe_failure())
            self._changed.notify_all()
        if is_news:
            warn(str(described))

    def _describe_failure(self) -> WriteError:
        fate = "cannot be sent any more" if self.is_ended else "stay queued, and are sent again"
        return WriteError(f"{self._failure} {len(self._rows):,} unconfirmed rows here {fate}.")
