"""`alog`: rows whose values a device is still computing. A thread waits, and then writes them."""

import _thread
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from steptally.background import Promise, done, in_background, start_thread, wait
from steptally.core import records
from steptally.core.records import Row
from steptally.errors import StorageClosedError, WriteError
from steptally.notices import warn
from steptally.storage import rows
from steptally.storage.marks import OwedRow
from steptally.storage.stream import Stream, Urgency
from steptally.storage.values import Snapshot, check_key, check_step, items_now


class DeviceRow(Snapshot):
    """Copies a row at once, but for the values whose reading would wait for their device."""

    def __init__(self, values: Mapping[str, Any], prefix: str, max_bytes: int) -> None:
        super().__init__(max_bytes, copy_arrays=True)
        self.must_wait = False
        self._cuda_streams: set[Any] = set()
        if not isinstance(values, Mapping):
            raise TypeError(
                f"alog() takes a mapping of keys to values, not {type(values).__name__}"
            )
        keyed = {check_key(key, prefix): value for key, value in items_now(values)}
        self._row = {key: self.take(value, key) for key, value in keyed.items()}
        self._copied = [stream.record_event() for stream in self._cuda_streams]

    def take(self, value: Any, key: str, depth: int = 0) -> Any:
        if getattr(value, "is_cuda", None) is True:
            # On the caller's stream: after the work so far, and before any later change in place.
            self._cuda_streams.add(sys.modules["torch"].cuda.current_stream(value.device))
            value = value.detach().to("cpu", non_blocking=True)
        elif getattr(value, "is_cpu", None) is False and hasattr(
            value, "clone"
        ):  # torch's other devices.
            value = value.detach().clone()
        elif not hasattr(value, "block_until_ready"):  # JAX's arrays never change.
            return super().take(value, key, depth)
        self.must_wait = True
        return value

    def wait(self) -> Row:
        """Return a row that `freeze_row` can read. That too may block."""
        for event in self._copied:
            event.synchronize()
        return self._row


class Arrived(NamedTuple):
    """A row that entered the queue somewhere between two positions."""

    earliest: int
    latest: int
    row: OwedRow


class Arrivals:
    """A run's rows that have their steps, and are not in the queue yet. They enter it in order."""

    def __init__(self, timeout_s: float) -> None:
        self.waiting: dict[Promise[None], list[Arrived]] = {}
        self._timeout_s = timeout_s
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._has_thread = _thread.allocate_lock()
        self._is_ended = False

    def add(self, write: Callable[[], None], arrived: list[Arrived]) -> Promise[None]:
        """`write` notes in `arrived` what it has put into the queue."""
        self.check_not_ended()
        if not self._has_thread.locked():
            start_thread(self._work)
        arrival: Promise[None] = Promise()
        self._jobs.put(partial(arrival.fulfil, write))
        self.waiting[arrival] = arrived
        arrival.then(lambda: self.waiting.pop(arrival, None))
        return arrival

    def owed_at(self, position: int) -> Callable[[], list[OwedRow] | None]:
        """Return a blocking way to get the rows that are waiting now, and come after `position`.

        It gives None if one came at about that instant, on an unknown side of it.
        """
        waiting = self.waiting.copy()

        def find() -> list[OwedRow] | None:
            self.wait(waiting)
            arrived = [each for its_rows in waiting.values() for each in its_rows]
            if any(each.earliest <= position < each.latest for each in arrived):
                return None
            return [each.row for each in arrived if each.earliest > position]

        return find

    def wait(self, these: Iterable[Promise[None]] | None = None) -> None:
        """Block until the rows, by default all so far, are in the queue."""
        for arrival in list(self.waiting if these is None else these):
            if not arrival.wait(self._timeout_s):
                raise WriteError(
                    f"alog() has waited {self._timeout_s:g} s for a device, so "
                    f"{len(self.waiting):,} row(s) are unwritten; check it, or raise "
                    "stall_timeout."
                )

    def end(self, then: Callable[[], object]) -> None:
        """Let the rows so far arrive, without blocking, and take no later one."""

        def finish() -> None:
            try:
                self.wait()
            except WriteError as error:
                warn(str(error))
            self._is_ended = True
            self._jobs.put(None)
            then()

        if self.waiting:
            in_background(finish)
        else:
            finish()

    def _work(self) -> None:
        if self._has_thread.acquire(False):
            for job in iter(self._jobs.get, None):
                job()
                del job  # It holds the device's memory.

    def check_not_ended(self) -> None:
        if self._is_ended:
            raise StorageClosedError("The storage was closed, so this row was not logged.")


def start_logging(
    stream: Stream, arrivals: Arrivals, root: Stream, values: Any, step: Any
) -> Promise[None]:
    """Take the row's step and pending values now, and promise that it is in the queue."""
    stream.check_open()
    step, limit = None if step is None else check_step(step), stream.max_row_bytes
    row = DeviceRow(values, stream.prefix(), limit)
    if not (row.must_wait or arrivals.waiting):
        stream.appender.log(values, step)
        return done(None)
    at_time, root_step, arrived = time.time(), root.appender.iter, []
    step, joining = stream.reserve(step)

    def write(values: Row, urgency: Urgency) -> None:
        fits = records.pack(records.ROW, values, None, None).size <= limit
        for part in [values] if fits else [{key: value} for key, value in values.items()]:
            owed, earliest = OwedRow(stream.name, step, at_time, root_step, part), stream.position
            try:
                write_owed(stream, owed, urgency)
            except StorageClosedError:  # The close is waiting for this very row.
                write_owed(stream, owed, "closing")
            arrived.append(Arrived(earliest, stream.position, owed))

    def arrive() -> None:
        try:
            computed = rows.freeze_row(row.wait(), "", limit)
            arrivals.check_not_ended()
            write(joining | computed, "usual")
        except Exception:
            if joining:  # These were accepted before, and must not go down with the row.
                write(joining, "closing")
            raise

    return arrivals.add(arrive, arrived)


def write_owed(stream: Stream, row: OwedRow, urgency: Urgency = "usual") -> None:
    advance = 0 if row.step <= stream.appender.iter else None  # It must not move the counter.
    record = rows.pack(row.values, row.step, advance, stream.max_row_bytes)
    stream.write([record], at_time=row.time, root_step=row.root_step, urgency=urgency)


async def wait_for_arrival(arrival: Promise[None]) -> None:
    try:
        await wait(arrival)
    except BaseException as error:
        if error is not arrival.error:  # Cancelled, so nobody is left to hear of a failure.
            arrival.then(lambda: warn(f"alog(): {arrival.error}") if arrival.error else None)
        raise
