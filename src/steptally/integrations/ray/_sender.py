"""One process's rows on their way to a collector. Each is kept until the collector answers.

A thread does the sending, so ticks go on beside a busy event loop. It sends one delivery at a time.
"""

import queue
import threading
import time
import uuid
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from steptally.errors import StorageBusyError, StorageClosedError, WriteError
from steptally.integrations.ray._actor import Announcement, Delivery
from steptally.storage.hosted import OnFull, Overload, Stats
from steptally.util.background import Promise, start_thread
from steptally.util.notices import warn

_DELIVERY_BYTES = 1 << 20  # Bounds what a collector holds of each sender.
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
    """The queue of one route in this process, and the thread that sends it to the actor."""

    def __init__(self, actor: Any, route: Route) -> None:
        self._actor = actor
        self._route = route
        self._identity = uuid.uuid4().hex
        # A `Condition` would do, but for a Ctrl-C, which can leave its lock held.
        self._lock = threading.RLock()
        self._hurried: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._overload = Overload(
            f"{route.directory}: the handle's queue", route.max_pending_bytes, route.on_full
        )
        self._rows: deque[bytes] = deque()
        self._accepted = self._written = self._pending_bytes = 0
        self._flushes: list[tuple[int, Promise[None]]] = []
        self._failure: Exception | None = None
        self._is_sending = False
        self._is_announced = False  # Whether the collector expects the next delivery.

    @property
    def is_ended(self) -> bool:
        # A restarted collector can find its directory still busy with the dead one's writer.
        return not isinstance(self._failure, WriteError | StorageBusyError | None)

    def stats(self) -> Stats:
        with self._lock:
            return Stats(self._accepted, self._written, self._overload.dropped, self._pending_bytes)

    def add(self, row: bytes) -> None:
        while not self._try_to_add(row):
            if not self._overload.should_wait(self._failure):
                self._overload.dropped += 1
                return
            self._flush(self._written + 1).wait()

    def flush(self) -> Promise[None]:
        return self._flush(self._accepted)

    def end(self, reason: Exception) -> None:
        with self._lock:
            self._failure = reason
            self._fail_flushes()
            self.hurry()

    def _try_to_add(self, row: bytes) -> bool:
        size = len(row) + _ROW_OVERHEAD_BYTES
        with self._lock:
            if self.is_ended:
                raise StorageClosedError(f"{self._failure} This row was not logged.")
            fits = not self._rows or self._pending_bytes + size <= self._route.max_pending_bytes
            if fits:
                self._accepted += 1
                self._pending_bytes += size
                self._rows.append(row)
                if not self._is_announced:
                    self._announce(since=time.time())
            self._keep_sending(is_urgent=not fits or self._pending_bytes >= _DELIVERY_BYTES)
        return fits

    def _announce(self, since: float) -> None:
        """Keep this process and the collector from ending before the queued rows are sent."""
        self._is_announced = True
        stream, tick_s = self._route.stream, self._route.flush_period_s
        with suppress(Exception):  # Sending the rows fails in the same way, and reports it.
            self._call(
                "expect", Announcement(self._identity, stream, self._accepted, since, tick_s)
            )

    def _call(self, method: str, *arguments: object) -> Any:
        import ray

        if not ray.is_initialized():  # A call would start a new cluster.
            raise RuntimeError("Ray has been shut down in this process")
        return getattr(self._actor, method).remote(*arguments)

    def _flush(self, rows: int) -> Promise[None]:
        """Promise that the first `rows` rows are written."""
        flushed: Promise[None] = Promise()
        with self._lock:
            if min(rows, self._accepted) <= self._written:
                flushed.settle()
            elif self.is_ended:
                flushed.settle(error=self._describe_failure())
            else:
                self._flushes.append((rows, flushed))
                self._keep_sending(is_urgent=True)
        return flushed

    def _keep_sending(self, *, is_urgent: bool) -> None:
        if not self._is_sending:
            self._is_sending = True
            try:
                start_thread(self._send_until_idle)
            except RuntimeError:
                self._is_sending = False
                raise
        if is_urgent:
            self.hurry()

    def hurry(self) -> None:
        """Send the next delivery without waiting for the tick."""
        if self._hurried.empty():
            self._hurried.put(None)

    def _send_until_idle(self) -> None:
        while True:
            with suppress(queue.Empty):
                self._hurried.get(timeout=self._route.flush_period_s)
            with self._lock:
                if not self._rows or self.is_ended:
                    self._is_sending = False
                    return
                delivery = Delivery(
                    self._identity, self._route.stream, self._written, self._next_rows()
                )
                self._is_announced = False
                if len(delivery.rows) < len(self._rows) and not self._failure:
                    self._announce(since=0.0)
            if error := self._send(delivery):
                self._fail(error)
                time.sleep(min(self._route.flush_period_s, 0.1))  # Even if hurried.
            else:
                self._release(len(delivery.rows))

    def _next_rows(self) -> list[bytes]:
        rows: list[bytes] = []
        size = 0
        for row in self._rows:
            if size >= _DELIVERY_BYTES:
                break
            rows.append(row)
            size += len(row)
        return rows

    def _send(self, delivery: Delivery) -> Exception | None:
        directory, timeout_s = self._route.directory, self._route.stall_timeout_s
        try:
            answer = self._call("receive", delivery).future()
            while True:
                with suppress(TimeoutError):
                    return error_of(answer, directory, min(timeout_s, threading.TIMEOUT_MAX))
                silence = f"The collector of {directory} has been silent for {timeout_s:g} s."
                self._fail(WriteError(silence))
        except Exception as error:
            return StorageClosedError(f"The collector of {directory} is gone: {error}.")

    def _release(self, count: int) -> None:
        with self._lock:
            self._failure = None
            self._written += count
            for _ in range(count):
                self._pending_bytes -= len(self._rows.popleft()) + _ROW_OVERHEAD_BYTES
            flushes, self._flushes = self._flushes, []
            for rows, flushed in flushes:
                if rows <= self._written:
                    flushed.settle()
                else:
                    self._flushes.append((rows, flushed))
            if self._flushes or self._pending_bytes >= _DELIVERY_BYTES:
                self.hurry()

    def _fail(self, error: Exception) -> None:
        with self._lock:
            is_news = self._failure is None and not self._flushes
            self._failure = self._failure if self.is_ended else error
            described = self._describe_failure()
            self._fail_flushes()
        if is_news:
            warn(str(described))

    def _fail_flushes(self) -> None:
        while self._flushes:
            self._flushes.pop()[1].settle(error=self._describe_failure())

    def _describe_failure(self) -> WriteError:
        fate = "cannot be sent any more" if self.is_ended else "stay queued, and are sent again"
        return WriteError(f"{self._failure} {len(self._rows):,} unconfirmed rows here {fate}.")
