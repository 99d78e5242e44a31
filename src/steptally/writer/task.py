"""The writer task of one run: on each tick it cuts batches, has them encoded, and hands them on.

Several batches are encoded at once, and they reach the outputs in the order they were cut. Queue
space is released once every output has written it.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from steptally.core import protocol
from steptally.core.consumer import Batch, Consumer
from steptally.core.memory import SharedMemory
from steptally.core.protocol import RunOptions
from steptally.rundir.run import Extents, RunDirectory
from steptally.writer.decoding import RowsDigest
from steptally.writer.encoding import Chunk, Encoded, encode
from steptally.writer.media import KeyWarnings
from steptally.writer.output import Allowance, Output
from steptally.writer.pool import Dispatcher
from steptally.writer.streams import Streams
from steptally.writer.threads import SharedTrips, Waker

_PATIENCE_S = 10.0
_BATCH_BYTES, _MOST_BATCH_BYTES = 512 << 10, 3 << 20
_BATCH_ROWS = 32
_BEHIND_BYTES = 2 << 20

Notify = Callable[[str, Any], None]  # Sends the caller a kind of message, with its content.


class PendingMark(NamedTuple):
    extents: Extents  # Each output fills in its file as it gets there.
    highest_steps: dict[str, int | None]


@dataclass
class _InFlight:
    batch: Batch
    encoded: Encoded | None = None


def _next_batch_bytes(last: Batch) -> int:
    """Long plain rows, such as chats, cost so little that a few would not pay for a batch."""
    wanted = _BATCH_ROWS * (last.size - last.unusual_bytes) // max(last.rows, 1)
    return min(max(wanted, _BATCH_BYTES), _MOST_BATCH_BYTES)


class RunTask:
    """Takes one run's rows from the queue to its outputs.

    Rows before `delivered` have reached the outputs, and those before `written` every file.
    `on_progress` is called when `written` or `failure` has changed.
    """

    def __init__(
        self,
        memory: SharedMemory,
        options: RunOptions,
        run_directory: RunDirectory,
        tasks: TaskGroup,
        dispatcher: Dispatcher,
        allowance: Allowance,
        notify: Notify,
        on_progress: Callable[[], None],
        on_rows: Callable[[str, RowsDigest], None],
    ) -> None:
        self.memory = memory
        self.run_directory = run_directory
        self.tasks = tasks
        self.allowance = allowance
        self.appends = SharedTrips()
        self.queue = Consumer(memory)
        self.streams = Streams(self)
        self.marks: dict[int, PendingMark] = {}  # By position.
        self.delivered = self.written = self.queue.position
        self.failure: str | None = None
        self._options = options
        self._dispatcher = dispatcher
        self._notify = notify
        self._on_progress = on_progress
        self._on_rows = on_rows
        self._key_warnings = KeyWarnings()
        self._is_behind = False
        self._batch_bytes = _BATCH_BYTES
        self._is_due = True
        self._waker = Waker()
        self._changed = asyncio.Event()
        self._stops: list[int] = []
        self._in_flight: deque[_InFlight] = deque()
        self._unreleased: deque[Batch] = deque()

    async def run(self) -> None:
        # Batches must end where a dead writer's did, so that each output skips whole ones.
        self._stops = sorted({output.position for output in self.streams.all_outputs})
        self.tasks.start_soon(self._tick)
        while True:
            while self._is_due:
                self._is_due = False
                await self._cut_batches()
            await self._waker.wait()

    def wake(self) -> None:
        self._is_due = True
        self._waker.wake()

    def wake_now(self) -> None:
        """Like `wake`, but an idle task's next batch is cut here, with no wait for the loop.

        That may encode it, and an error from that must end the writer, as it would in the task.
        """
        accepted = self.queue.accepted()  # First: a stream is declared before its rows.
        is_idle = self._waker.is_awaited and not (self._in_flight or self._unreleased)
        if is_idle and not self.streams.has_new_declarations():
            self._cut(accepted)
        if self.queue.position < accepted:
            self.wake()

    async def next_change(self) -> None:
        """Wait until a batch is delivered or written, or a file's health changes."""
        self._changed.clear()
        await self._changed.wait()

    def close(self) -> None:
        """Free the last batch and the keys now. The rest is in cycles, and awaits a collection."""
        self.queue.close()
        del self.queue, self._key_warnings

    # For the outputs.

    async def encode_again(self, batch: Batch, output: Output) -> Chunk:
        return (await self._encode(batch, [output])).chunks.get(output.key) or Chunk(b"")

    def batch_written(self, batch: Batch) -> None:
        batch.outputs_waiting -= 1
        while self._unreleased and not self._unreleased[0].outputs_waiting:
            self.written = self._unreleased[0].end
            self.queue.release(self._unreleased.popleft())
            self._on_progress()
        self._changed.set()

    def health_changed(self) -> None:
        failures = (output.failure for output in self.streams.all_outputs)
        if (failure := next(filter(None, failures), None)) != self.failure:
            self.failure = failure
            self._notify(protocol.FAILING, failure)
            self._on_progress()
            self._changed.set()

    def warn(self, text: str) -> None:
        self._notify(protocol.WARNING, text)

    # Batching.

    async def _tick(self) -> None:
        while True:
            await anyio.sleep(self._options.flush_period_s)
            self.wake()

    async def _cut_batches(self) -> None:
        while True:
            while len(self._in_flight) > self._options.workers:
                await self.next_change()
            await self._let_files_keep_up()
            accepted = self.queue.accepted()  # First: a stream is declared before its rows.
            if self.streams.has_new_declarations():
                await self.streams.refresh()
            if not self._cut(accepted) or self.queue.position == accepted:
                return  # What came since waits for the next tick, and makes a bigger batch.
            await anyio.lowlevel.checkpoint()

    def _cut(self, accepted: int) -> bool:
        """Cut the next batch before `accepted` and start to encode it. Say if there was one."""
        if (batch := self.queue.cut(accepted, self._batch_bytes, self._stops)) is None:
            return False
        self._batch_bytes = _next_batch_bytes(batch)
        is_catching_up = self._is_behind and bool(self._in_flight)
        self._is_behind = is_catching_up or accepted - batch.end > _BEHIND_BYTES
        flight = _InFlight(batch)
        self._in_flight.append(flight)
        outputs = [output for output in self.streams.all_outputs if output.has_room]
        if self._dispatcher.is_quick(batch, self.streams.all_outputs):
            job = self.streams.job(batch.rows, outputs, self._options.want_latest)
            self._deliver_in_order(flight, encode(job, self.queue.read(batch)))
        else:
            self.tasks.start_soon(self._encode_in_flight, flight, outputs)
        return True

    async def _let_files_keep_up(self) -> None:
        """Wait briefly for full outputs, or encoded bytes would pile up."""
        while True:
            outputs = self.streams.all_outputs
            deadline = max((output.awaited_until for output in outputs), default=-math.inf)
            if deadline <= anyio.current_time():
                return
            with anyio.CancelScope(deadline=deadline) as waiting:
                await self.next_change()
            if waiting.cancelled_caught:
                return

    async def _encode_in_flight(self, flight: _InFlight, outputs: list[Output]) -> None:
        want_latest = self._options.want_latest
        if custom := [output for output in outputs if output.is_custom]:
            with anyio.move_on_after(min(_PATIENCE_S, self._options.stall_timeout_s / 4)):
                encoded = await self._encode(flight.batch, outputs, want_latest)
                return self._deliver_in_order(flight, encoded)
            for output in custom:  # One may hang. They encode alone until they have caught up.
                output.is_slow_to_encode = True
        built_in = [output for output in outputs if not output.is_custom]
        encoded = await self._encode(flight.batch, built_in, want_latest)
        return self._deliver_in_order(flight, encoded)

    async def _encode(
        self, batch: Batch, outputs: list[Output], want_latest: bool = False
    ) -> Encoded:
        job, pieces = self.streams.job(batch.rows, outputs, want_latest), self.queue.read(batch)
        if self._dispatcher.is_quick(batch, outputs):
            return encode(job, pieces)
        return await self._dispatcher.encode(job, pieces, batch, outputs, is_behind=self._is_behind)

    # Ordering.

    def _deliver_in_order(self, flight: _InFlight, encoded: Encoded) -> None:
        flight.encoded = encoded
        while self._in_flight and (done := self._in_flight[0].encoded):
            self._deliver(self._in_flight.popleft().batch, done)

    def _deliver(self, batch: Batch, encoded: Encoded) -> None:
        present, names, outputs = encoded.digests, self.streams.directory_names, []
        for stream, digest in present.items():
            self.run_directory.directory(names[stream]).note_step(digest.highest_step)
            self._on_rows(names[stream], digest)
            for warning in self._key_warnings.review(names[stream], encoded.usages[stream]):
                self.warn(warning)
            outputs += self.streams.outputs[stream]
        for stream, values in encoded.latest.items():
            self._notify(protocol.LATEST, (names[stream], values))

        extents = None
        if batch.ends_at_mark and batch.end > max(self._stops, default=0):
            extents = dict(self.run_directory.extents_at_open)
            self.marks[batch.end] = PendingMark(extents, self.run_directory.highest_steps())
            outputs = [o for o in self.streams.all_outputs if o.key[0] in present or o.is_started]

        batch.outputs_waiting = 1  # Ours, until every output has been offered it.
        self._unreleased.append(batch)
        for output in outputs:
            if output.position < batch.end:
                chunk = encoded.chunks.get(output.key) if output.key[0] in present else Chunk(b"")
                output.add(batch, chunk, extents)
        self.appends.send_soon()  # It then runs right after the outputs that were just woken.
        self.delivered = batch.end
        self.batch_written(batch)
