"""`alog`: rows whose values a device is still computing.

The call reserves the row's place in the queue. A thread waits for the device, and fills the place.
"""

import _thread
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from queue import SimpleQueue
from typing import Any

import ormsgpack

from steptally.errors import StorageClosedError, WriteError
from steptally.schema.layout import Row
from steptally.storage.stream import Reservation, Stream
from steptally.storage.values import Snapshot, check_key, check_step, element_count, items_now, rows
from steptally.util.background import Promise, done, in_background, start_thread, wait
from steptally.util.notices import warn

_REFERENCE_BYTES = 64  # Room for a number, or for an array's dtype and offset.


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
        # Without `blocking`, the thread that waits for an event would spin a core.
        self._copied = [
            stream.record_event(sys.modules["torch"].cuda.Event(blocking=True))
            for stream in self._cuda_streams
        ]

    def take(self, value: Any, key: str, depth: int = 0) -> Any:
        if getattr(value, "is_cuda", None) is True:
            # On the caller's stream: after the work so far, and before any later change in place.
            self._cuda_streams.add(sys.modules["torch"].cuda.current_stream(value.device))
            value = value.detach().to("cpu", non_blocking=True)
        elif getattr(value, "is_cpu", None) is False and hasattr(value, "clone"):
            value = value.detach().clone()  # It is on one of torch's other devices.
        elif not hasattr(value, "block_until_ready"):  # JAX's arrays never change.
            return super().take(value, key, depth)
        self.must_wait = True
        return value

    def most_bytes(self, joining: Row) -> int:
        """Return the room that the row can need, with these pending values in it."""
        sizes: list[int] = []
        packed = ormsgpack.packb(
            joining | self._row,
            default=lambda array: sizes.append(_most_bytes(array)),
            option=ormsgpack.OPT_PASSTHROUGH_DATACLASS,
        )
        return len(packed) + sum(sizes)

    def wait(self) -> Row:
        """Wait for the copies from CUDA, and return the row. Reading its values may block too."""
        for event in self._copied:
            event.synchronize()
        return self._row


def _most_bytes(array: Any) -> int:
    """Return the room for an array, at 4 bytes an element or more: bfloat16 becomes float32."""
    item_bytes = max(getattr(getattr(array, "dtype", None), "itemsize", 8), 4)
    return (
        _REFERENCE_BYTES + 9 * len(getattr(array, "shape", ())) + element_count(array) * item_bytes
    )


class Arrivals:
    """A run's rows that have their places in the queue, and are waiting for a device."""

    def __init__(self, timeout_s: float) -> None:
        self.waiting: set[Promise[None]] = set()
        self.failures = 0  # Places that got no row.
        self._timeout_s = timeout_s
        self._reserving = threading.RLock()
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._has_thread = _thread.allocate_lock()
        self._is_ended = False

    def start(self, stream: Stream, values: Any, step: Any, root_step: Any) -> Promise[None]:
        """Take the row's step and pending values now, and promise that it is in the queue."""
        stream.check_open()
        row = DeviceRow(values, stream.prefix(), stream.max_row_bytes)
        if not row.must_wait:
            stream.appender.log(values, step, root_step=root_step)
            return done(None)
        place = Reservation(row.most_bytes, None if step is None else check_step(step))
        arrival: Promise[None] = Promise()
        arrival.then(lambda: self.waiting.discard(arrival))
        if not self._has_thread.locked():
            start_thread(self._work)
        with self._reserving:
            try:
                self.waiting.add(arrival)  # First: a close or a mark must not overtake the place.
                stream.reserve(place, root_step)
            finally:  # The writer would wait for a place that an interrupt had left empty.
                if place.end is None:
                    arrival.settle()
                else:
                    self._jobs.put(
                        partial(arrival.fulfil, partial(self._fill_place, stream, row, place))
                    )
        return arrival

    def wait(self) -> Promise[None] | None:
        """Promise that the rows so far are in the queue. Return None if they are already."""
        return in_background(partial(self._wait_for, [*self.waiting])) if self.waiting else None

    def end(self, then: Callable[[], object]) -> None:
        """Let the rows so far arrive, without blocking, and take no later one."""
        waiting = self.wait() or done(None)

        def finish() -> None:
            if waiting.error:
                warn(str(waiting.error))
            self._is_ended = True
            self._jobs.put(None)
            then()

        waiting.then(finish)

    def _wait_for(self, arrivals: list[Promise[None]]) -> None:
        for arrival in arrivals:
            if not arrival.wait(self._timeout_s):
                raise WriteError(
                    f"alog() has waited {self._timeout_s:g} s for a device, so "
                    f"{len(self.waiting):,} row(s) are unwritten; check it, or raise "
                    "stall_timeout."
                )

    def _work(self) -> None:
        if self._has_thread.acquire(False):
            for job in iter(self._jobs.get, None):
                job()
                del job  # It holds the device's memory.

    def _fill_place(self, stream: Stream, row: DeviceRow, place: Reservation) -> None:
        def fill(values: Row) -> None:
            if self._is_ended:
                raise StorageClosedError("The storage was closed, so this row was not logged.")
            stream.fill(place, values)
            self.failures += not values

        try:
            fill(place.joining | rows.freeze_row(row.wait(), "", stream.max_row_bytes))
        except Exception:
            fill(place.joining)  # These were accepted before, and must not go down with the row.
            raise


async def wait_for_arrival(arrival: Promise[None]) -> None:
    try:
        await wait(arrival)
    except BaseException as error:
        if error is not arrival.error:  # Cancelled, so nobody is left to hear of a failure.
            arrival.then(lambda: warn(f"alog(): {arrival.error}") if arrival.error else None)
        raise
