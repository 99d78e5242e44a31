"""The writer task of one run: on each tick it cuts batches, has them encoded, and hands them on.

Several batches are encoded at once, and they reach the outputs in the order they were cut.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from steptally.core.consumer import Batch, Consumer
from steptally.core.memory import ACTIVITY, SharedMemory
from steptally.errors import WriteError
from steptally.link import protocol
from steptally.link.protocol import RunOptions
from steptally.writer.directory import Context
from steptally.writer.encoding import Chunk, Encoded, encode, extend_import_path, load_sink
from steptally.writer.output import Output, describe
from steptally.writer.pool import Pool
from steptally.writer.rundir import Reach, RunDirectory
from steptally.writer.streams import Streams
from steptally.writer.threads import SharedTrips, in_thread

_PATIENCE_S = 10.0
_KEEP_UP_S = 0.02
_BATCH_BYTES = 512 << 10
_QUICK_BYTES = 128 << 10  # Of records that Python must encode.
# While the writer keeps up alone, workers would only take cores and memory from the training.
_BEHIND_BYTES = 1 << 20
_HUGE_BATCH_BYTES = 8 << 20  # Worth waiting for a worker: the writer would keep the memory.


@dataclass
class _InFlight:
    batch: Batch
    results: list[Encoded] | None = None


class _Signal:
    """Wakes every task that waits, each time it is sent. It is lighter than anyio's events."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()


class RunTask:
    def __init__(
        self,
        memory: SharedMemory,
        options: RunOptions,
        tasks: TaskGroup,
        pool: Pool,
        notify: Callable[[str, Any], None],
    ) -> None:
        self.memory = memory
        self.tasks = tasks
        self.appends: Executor = SharedTrips()
        self.options = options
        extend_import_path([os.fsdecode(entry) for entry in options.import_path])
        load_sink.cache_clear()  # A notebook may have redefined a class under the same name.
        context = Context(self.warn, self._show_progress, frozenset(options.sink_classes))
        self.run_directory = RunDirectory(options, context)
        self.distrusts_sinks = self.is_recovering = self._is_behind = False
        self.on_progress: Callable[[], None] = lambda: None  # `written` or `failure` has changed.
        self._pool = pool
        self._notify = notify
        self._queue = Consumer(memory)
        self._streams = Streams(self)
        self._big_batch_turn = anyio.Lock(fast_acquire=True)
        self._woken = asyncio.Event()
        self._progress = _Signal()  # A batch was delivered or written, or a file's health changed.
        self._delivered = self.written = self._queue.position
        self._stops: list[int] = []
        self._in_flight: deque[_InFlight] = deque()
        self._unreleased: deque[Batch] = deque()
        self._marks: dict[int, Reach] = {}
        self.failure: str | None = None

    async def open(self) -> dict[str, Any]:
        await self._streams.refresh()
        found = await in_thread(self.run_directory.open, self._streams.root_sinks)
        for output in self._streams.outputs[0]:
            await output.open()
        return found

    async def reopen(self) -> None:
        self.is_recovering = True
        await in_thread(self.run_directory.reopen)
        await self._streams.refresh()
        # Batches must end where the dead writer's did, so that each output skips whole ones.
        self._stops = sorted({output.position for output in self._streams.all_outputs})

    async def run(self) -> None:
        self.tasks.start_soon(self._tick)
        while True:
            self._woken.clear()
            await self._cut_batches()
            await self._woken.wait()

    def wake(self) -> None:
        self._woken.set()

    def accepted(self) -> int:
        return self._queue.accepted()

    def leave_queue(self) -> None:
        self._queue.close()

    async def flush(self, position: int, durable: bool, artifacts: list[Path]) -> None:
        """Return once everything before `position` is in every file, or raise WriteError."""
        self.wake()
        while (self._delivered if self.failure or durable else self.written) < position:
            await self._progress.wait()
        if self.written >= position and not durable:
            return
        failures: list[str | None] = []

        async def catch_up(output: Output) -> None:
            failures.append(await output.catch_up(position, durable=durable))

        async with anyio.create_task_group() as waiting:
            for output in self._streams.all_outputs:
                if output.is_behind(position, durable=durable):
                    waiting.start_soon(catch_up, output)
        for path in artifacts:
            self.run_directory.root.remember(path)
        for directory in list(self.run_directory.directories.values()) if durable else ():
            try:
                if not directory.is_synced:
                    await in_thread(directory.sync)
            except OSError as error:
                failures.append(describe(error, directory.path))
        if failure := next(filter(None, failures), None):
            raise WriteError(failure)

    async def checkpoint(self, position: int, artifacts: list[Path]) -> dict[str, Any] | None:
        """Flush, and return how far each file reached at `position`, unless a restart lost it."""
        try:
            await self.flush(position, True, artifacts)
        finally:
            mark = self._marks.pop(position, None)
        if mark is None:
            return None
        return {
            Path(directory, name).as_posix(): list(extent)
            for (directory, _), (name, extent) in mark.items()
        }

    def close(self, totals: dict[str, dict[str, float]] | None) -> None:
        """Let go of the files and locks. It blocks."""
        for output in self._streams.all_outputs:
            output.close()
        self.run_directory.close(totals)

    async def encode_again(self, batch: Batch, output: Output) -> list[Chunk]:
        results = await self._encode(batch, [output])
        return [done.chunks[output.key] for done in results if output.key in done.chunks]

    def batch_written(self, batch: Batch) -> None:
        batch.outputs_waiting -= 1
        while self._unreleased and not self._unreleased[0].outputs_waiting:
            self.written = self._unreleased[0].end
            self._queue.release(self._unreleased.popleft())
            self.on_progress()
        self._progress.send()

    def health_changed(self) -> None:
        failures = (output.failure for output in self._streams.all_outputs)
        if (failure := next(filter(None, failures), None)) != self.failure:
            self.failure = failure
            self._progress.send()
            self._notify(protocol.FAILING, failure)
            self.on_progress()

    def warn(self, text: str) -> None:
        self._notify(protocol.WARNING, text)

    def _show_progress(self) -> None:
        self.memory.words[ACTIVITY] += 1

    async def _tick(self) -> None:
        while True:
            await anyio.sleep(self.options.flush_period_s)
            self.wake()

    async def _cut_batches(self) -> None:
        while True:
            while len(self._in_flight) > self.options.workers:
                await self._progress.wait()
            if (batch := self._queue.cut(_BATCH_BYTES, self._stops)) is None:
                return
            if self._streams.has_news():
                await self._streams.refresh()
            is_catching_up = self._is_behind and bool(self._in_flight)
            self._is_behind = is_catching_up or self._queue.accepted() - batch.end > _BEHIND_BYTES
            flight = _InFlight(batch)
            self._in_flight.append(flight)
            if self._is_quick(batch, self._streams.all_outputs):
                await self._encode_and_deliver(flight)
            else:
                self.tasks.start_soon(self._encode_and_deliver, flight)
            if batch.is_last:
                return  # What came since waits for the next tick, and makes a bigger batch.
            await self._let_files_keep_up()

    async def _let_files_keep_up(self) -> None:
        """Encoding holds the GIL, so bytes would pile up. A slow file is not awaited."""
        await anyio.lowlevel.checkpoint()
        with anyio.move_on_after(_KEEP_UP_S):
            while any(output.is_one_behind for output in self._streams.all_outputs):
                await self._progress.wait()

    def _is_quick(self, batch: Batch, outputs: list[Output]) -> bool:
        """Say whether to encode it on the loop: handing it over would cost about as much."""
        if self.distrusts_sinks or any(output.is_custom for output in outputs):
            return False
        is_native = all(output.is_native for output in outputs)
        return (batch.unusual_bytes if is_native else batch.size) < _QUICK_BYTES

    async def _encode_and_deliver(self, flight: _InFlight) -> None:
        outputs = [output for output in self._streams.all_outputs if output.has_room]
        want_latest = self.options.want_latest
        if custom := [output for output in outputs if output.is_custom]:
            with anyio.move_on_after(min(_PATIENCE_S, self.options.stall_timeout_s / 4)):
                flight.results = await self._encode(flight.batch, outputs, want_latest)
        if flight.results is None:
            for output in custom:  # One may hang. They encode alone until they have caught up.
                output.is_slow_to_encode = True
            built_in = [output for output in outputs if not output.is_custom]
            flight.results = await self._encode(flight.batch, built_in, want_latest)
        while self._in_flight and (results := self._in_flight[0].results) is not None:
            self._deliver(self._in_flight.popleft().batch, results)

    async def _encode(
        self, batch: Batch, outputs: list[Output], want_latest: bool = False
    ) -> list[Encoded]:
        job = self._streams.job(batch.rows, outputs, want_latest=want_latest)
        pieces = self._queue.read(batch)
        if self._is_quick(batch, outputs):
            return [encode(job, pieces)]
        workers, is_big = self.options.workers, batch.size >= _QUICK_BYTES
        if self.distrusts_sinks and batch.rows:
            return await self._pool.encode(job, pieces, max(workers, 1))
        if workers and is_big and (self._is_behind or batch.size >= _HUGE_BATCH_BYTES):
            self._pool.grow_to(workers)
            if self._pool.is_ready or batch.size >= _HUGE_BATCH_BYTES:
                return await self._pool.encode(job, pieces, workers)
        # On a thread, long or unknown work leaves the other runs their turns.
        if any(output.is_custom for output in outputs):
            return [await in_thread(encode, job, pieces)]
        async with self._big_batch_turn:
            return [await in_thread(encode, job, pieces)]

    def _deliver(self, batch: Batch, results: list[Encoded]) -> None:
        present = set()
        for done in results:
            for stream, step in done.highest_steps.items():
                present.add(stream)
                self.run_directory.directory(self._streams.directory_names[stream]).note_step(step)
            for stream, values in done.latest.items():
                self._notify(protocol.LATEST, (self._streams.directory_names[stream], values))

        outputs = [output for stream in present for output in self._streams.outputs[stream]]
        mark = None
        if batch.ends_at_mark and batch.end > max(self._stops, default=0):
            mark = self._marks[batch.end] = dict(self.run_directory.reach_at_open)
            outputs = [o for o in self._streams.all_outputs if o.key[0] in present or o.is_started]

        batch.outputs_waiting = 1  # Ours, until every output has been offered it.
        self._unreleased.append(batch)
        for output in outputs:
            if output.position < batch.end:
                chunks = [done.chunks[output.key] for done in results if output.key in done.chunks]
                was_left_out = output.key[0] in present and not chunks
                output.add(batch, None if was_left_out else chunks, mark)
        self._delivered = batch.end
        self.batch_written(batch)
