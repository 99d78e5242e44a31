"""One sink of one stream. It keeps its own pace, so a failing file holds up no other.

After each append it notes, in the shared ledger, the queue position and the file's end that go
together. A restarted writer goes on from there, so no row is lost or written twice.
"""

import asyncio
import math
import posixpath
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import anyio
from aiofiles.threadpool.binary import AsyncFileIO
from anyio.abc import TaskGroup

from steptally.core.consumer import Batch
from steptally.core.memory import SharedMemory
from steptally.formats.file import FileChangedError
from steptally.formats.sink import Encoder, FileState, is_custom
from steptally.rundir.live import FileEnd, LiveFile
from steptally.rundir.run import Extents, RunDirectory
from steptally.schema.layout import MAX_SINKS
from steptally.writer.encoding import Chunk, OutputKey
from steptally.writer.threads import SharedTrips, Waker, in_thread

_MAX_HELD_BYTES = 8 << 20  # Of encoded rows, in one output.
_MAX_HELD_BYTES_IN_ALL = 48 << 20
_USUAL_FILE_LIMIT = 1024
_PATIENCE_S = 0.25
_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 1.0
_COMPLAINT_INTERVAL_S = 60.0
_FIRST_SLOT = 2
_TRIES = 5  # A program that changes many files may be caught at it more than once.


class Allowance:
    """What all the outputs of one writer share: memory for encoded rows, and file descriptors.

    The first files stay open, up to a quarter of the process's limit. Other files are reopened for
    each write, so that limit does not bound the number of streams.
    """

    def __init__(self, file_limit: int | None = None) -> None:
        file_limit = file_limit or _file_limit()
        self.held_bytes = 0
        self.files_to_keep = file_limit // 4
        self.reopen_slots = asyncio.Semaphore(min(max(file_limit // 32, 1), 64))

    @property
    def has_memory(self) -> bool:
        return self.held_bytes < _MAX_HELD_BYTES_IN_ALL


def _file_limit() -> int:
    if sys.platform == "win32":
        return _USUAL_FILE_LIMIT
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit if limit > 0 else _USUAL_FILE_LIMIT


class Host(Protocol):
    """What an output needs from its run."""

    memory: SharedMemory
    tasks: TaskGroup
    appends: SharedTrips
    allowance: Allowance
    run_directory: RunDirectory

    async def encode_again(self, batch: Batch, output: "Output") -> Chunk: ...
    def batch_written(self, batch: Batch) -> None: ...
    def health_changed(self) -> None: ...
    def warn(self, text: str) -> None: ...


@dataclass(slots=True)
class _QueuedBatch:
    batch: Batch
    mark: Extents | None
    since: float
    chunk: Chunk | None = None  # None: it is encoded when it is next to be written.
    size: int = 0


class _Wait(NamedTuple):
    position: int
    durable: bool
    failure: asyncio.Future[str | None]


class Output:
    """Appends batches to one file, in order, in a task of its own, and retries after a failure.

    `position` is where its written rows end in the queue. `state` is the file's, for the encoders.
    """

    def __init__(
        self, host: Host, key: OutputKey, directory_name: str, encoder: Encoder[Any]
    ) -> None:
        sink = encoder.sink
        self.key = key
        self.failure: str | None = None
        self.is_custom = is_custom(sink)
        self.is_native = encoder.is_native(None)
        self.compresses = encoder.compresses
        self.is_slow_to_encode = False
        self.state: FileState = None
        self._host = host
        self._encoder = encoder
        self._directory_name = directory_name
        self._slot = _FIRST_SLOT + key[0] * MAX_SINKS + key[1]
        self._backlog: deque[_QueuedBatch] = deque()
        self._waits: list[_Wait] = []
        self._held = 0
        self._waker: Waker | None = None  # Made with its task, when first needed.
        self._stays_open = False
        self._next_complaint = 0.0
        self.position, *end = host.memory.read_slot(self._slot) or [0]
        earlier = FileEnd(*end) if end else None
        self._file = LiveFile(host.run_directory, directory_name, sink, earlier, self._write_ledger)
        self._loop = asyncio.get_running_loop()
        self._async_file = AsyncFileIO(cast(Any, self._file), self._loop, host.appends)

    @property
    def is_started(self) -> bool:
        return self._file.end is not None or bool(self._backlog)

    @property
    def awaited_until(self) -> float:
        """Return the time until which the next batch should wait, to avoid a second encoding."""
        return self._backlog[0].since + _PATIENCE_S if self._held >= _MAX_HELD_BYTES else -math.inf

    @property
    def has_room(self) -> bool:
        """Say whether to keep encoded bytes for it. If not, its rows wait in the queue."""
        return not self._backlog or (
            self.failure is None
            and not self.is_slow_to_encode
            and self._held < _MAX_HELD_BYTES
            and self._host.allowance.has_memory
        )

    def confirmed_end(self) -> tuple[str, FileEnd] | None:
        """Return the file's path in the run and its end, once it has one. Any thread may ask."""
        if (end := self._file.end) is None:
            return None
        return posixpath.join(self._directory_name, end.name or self._encoder.sink.name), end

    def is_behind(self, position: int, *, durable: bool) -> bool:
        if self._backlog and self._backlog[0].batch.start < position:
            return True
        return durable and not self._file.is_synced

    def add(self, batch: Batch, chunk: Chunk | None, mark: Extents | None) -> None:
        entry = _QueuedBatch(batch, mark, self._loop.time())
        if chunk:
            self._hold(entry, chunk)
        self._backlog.append(entry)
        batch.outputs_waiting += 1
        self._wake()

    def catch_up(self, position: int, *, durable: bool) -> asyncio.Future[str | None]:
        """Try at once to write everything before `position`. The future gives any failure."""
        self._waits.append(_Wait(position, durable, self._loop.create_future()))
        self._wake()
        return self._waits[-1].failure

    def open(self) -> None:
        """Make the file now, with the run, and not at its first row. Blocks."""
        self._file.open()
        self._note_state()
        if not self._stays_open:
            self._file.close()

    def may_stay_open(self) -> bool:
        """Take a share of the allowance, if one is left."""
        if not self._stays_open and self._host.allowance.files_to_keep:
            self._host.allowance.files_to_keep -= 1
            self._stays_open = True
        return self._stays_open

    def release_allowance(self) -> None:
        """Give back its share of the allowance, once its task has ended."""
        self._host.allowance.held_bytes -= self._held
        self._host.allowance.files_to_keep += self._stays_open

    def close(self, *, is_complete: bool) -> None:
        """Close the file, after its postponed changes if it is complete. Blocks."""
        if is_complete:
            self._file.finish()
        self._file.close()

    def _wake(self) -> None:
        if self._waker is None:
            self._waker = Waker()
            self._host.tasks.start_soon(self._run, self._waker)
        self._waker.wake()

    async def _run(self, waker: Waker) -> None:
        """Write while there is a backlog. After a failure, wait ever longer to try again."""
        delay_s = _FIRST_RETRY_S
        while True:
            while not (self._backlog or self._waits):
                self.is_slow_to_encode = False
                await waker.wait()
            asked = len(self._waits)
            if self._stays_open or self.may_stay_open():
                failure = await self._try_once()
            else:
                async with self._host.allowance.reopen_slots:
                    failure = await self._try_once()
                    await in_thread(self._file.close)
            if failure != self.failure:
                self.failure = failure
                self._host.health_changed()
            if self._waits:
                self._end_waits(asked if failure else 0)
            if failure is None:
                delay_s = _FIRST_RETRY_S
                continue
            with anyio.move_on_after(delay_s):
                while not self._waits:
                    await waker.wait()
            delay_s = min(2 * delay_s, _LAST_RETRY_S)

    def _end_waits(self, failed: int) -> None:
        """Answer the waits that are over. The first `failed` of them came before a failure."""
        waits, self._waits = self._waits, []
        for index, wait in enumerate(waits):
            is_behind = self.is_behind(wait.position, durable=wait.durable)
            if is_behind and index >= failed:
                self._waits.append(wait)
            elif not wait.failure.cancelled():
                wait.failure.set_result(self.failure if is_behind else None)

    async def _try_once(self) -> str | None:
        """Append or sync once, opening the file if need be. Return why that failed, if it did."""
        try:
            for tries_left in reversed(range(_TRIES)):
                try:
                    if not self._file.is_open:
                        await in_thread(self._file.open)
                        self._note_state()
                    await (
                        in_thread(self._file.sync)
                        if self._waits and self._is_due_to_sync()
                        else self._append()
                    )
                    break
                except FileChangedError:
                    if not tries_left:
                        raise
                    await in_thread(self._file.close)
        except Exception as error:
            await in_thread(self._file.abandon)
            top = self._host.run_directory.root.path.anchor.path
            return describe(error, top, top / self._directory_name / self._file.name)
        return None

    def _is_due_to_sync(self) -> bool:
        written = [w for w in self._waits if not self.is_behind(w.position, durable=False)]
        return not self._file.is_synced and any(wait.durable for wait in written)

    def _note_state(self) -> None:
        self.state = self._file.state
        self.is_native = self._encoder.is_native(self.state)

    async def _append(self) -> None:
        """Write as much of the backlog as can go out together, or else prepare for that."""
        if not self._backlog:
            return
        first, file = self._backlog[0], self._file
        if (chunk := first.chunk) is None or not (self._fits(chunk) or file.can_reach(chunk.state)):
            chunk = await self._host.encode_again(first.batch, self)
            self._hold(first, chunk)
        if file.is_due_to_rewrite or not self._fits(chunk):
            later = (entry.chunk.state for entry in self._backlog if entry.chunk)
            await in_thread(file.approach, self._encoder.foresee(chunk.state, later))
            self._note_state()
            return

        parts, last = [], first
        for entry in tuple(self._backlog):
            if (chunk := entry.chunk) is None or not self._fits(chunk):
                break
            if chunk.files:
                await in_thread(self._host.run_directory.store, self._directory_name, chunk.files)
            if chunk.data:
                parts.append(chunk.data)
            last = entry
            if last.mark is not None:
                break
        if parts:
            await self._async_file.writelines(parts)
        if last.mark is not None:
            await in_thread(file.measure, last.mark)

        self.position = last.batch.end
        file.confirm()
        while self._backlog and self._backlog[0].batch.end <= self.position:
            self._forget(self._backlog.popleft())

    def _fits(self, chunk: Chunk) -> bool:
        return chunk.state is None or chunk.state == self.state or not chunk.data

    def _hold(self, entry: _QueuedBatch, chunk: Chunk) -> None:
        more = chunk.size - entry.size
        self._held += more
        self._host.allowance.held_bytes += more
        entry.chunk, entry.size = chunk, entry.size + more

    def _forget(self, entry: _QueuedBatch) -> None:
        self._held -= entry.size
        self._host.allowance.held_bytes -= entry.size
        complaint = entry.chunk and entry.chunk.complaint
        if complaint and time.monotonic() >= self._next_complaint:
            self._next_complaint = time.monotonic() + _COMPLAINT_INTERVAL_S
            self._host.warn(
                f"{self._host.run_directory.root.path / self._directory_name}: {complaint}."
            )
        self._host.batch_written(entry.batch)

    def _write_ledger(self) -> None:
        assert self._file.end
        self._host.memory.write_slot(self._slot, (self.position, *self._file.end))


def describe(error: Exception, top: Path, subject: Path) -> str:
    """Word an error for the user. The system names its file relative to the run's `top`."""
    if isinstance(error, OSError) and error.strerror:
        name = error.filename2 or error.filename
        return f"{top / name if isinstance(name, str) else subject}: {error.strerror}"
    return f"{subject}: {str(error) or type(error).__name__}".rstrip(".")
