"""One sink of one stream. It keeps its own pace, so a failing file holds up no other.

After each append it notes, in the shared ledger, the queue position and the file size that go
together. A restarted writer goes on from there, so no row is lost or written twice.
"""

import asyncio
import time
from collections import deque
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Protocol

import anyio
from aiofiles.threadpool.binary import AsyncFileIO
from anyio.abc import TaskGroup

from steptally.core.consumer import Batch
from steptally.core.memory import SharedMemory
from steptally.layout import MAX_SINKS
from steptally.sinks import Sink
from steptally.sinks.base import is_custom
from steptally.sinks.csv import Table
from steptally.sinks.events import EventSink
from steptally.writer.encoding import Chunk, OutputKey, is_native
from steptally.writer.logfile import LogFile, fits
from steptally.writer.rundir import Reach, RunDirectory
from steptally.writer.threads import in_thread

_MAX_HELD_BYTES = 8 << 20
_MAX_HELD_BY_ALL_BYTES = 48 << 20
_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 1.0
_COMPLAINT_INTERVAL_S = 60.0
_FIRST_SLOT = 2


class Host(Protocol):
    """What an output needs from its run."""

    memory: SharedMemory
    tasks: TaskGroup
    appends: Executor
    run_directory: RunDirectory
    is_recovering: bool

    async def encode_again(self, batch: Batch, output: "Output") -> list[Chunk]: ...
    def batch_written(self, batch: Batch) -> None: ...
    def health_changed(self) -> None: ...
    def warn(self, text: str) -> None: ...


@dataclass(slots=True)
class _Entry:
    batch: Batch
    chunks: list[Chunk] | None  # None: encode them when their turn comes.
    mark: Reach | None
    size: int = 0


class Output:
    _held_by_all = 0

    def __init__(self, host: Host, key: OutputKey, directory_name: str, sink: Sink) -> None:
        self.key = key
        self.directory_name = directory_name
        self.failure: str | None = None
        self.is_custom = is_custom(sink)
        self.is_native = is_native(sink, None)
        self.is_slow_to_encode = False
        self._host = host
        self._sink = sink
        self._directory = host.run_directory.directory(directory_name)
        self._slot = _FIRST_SLOT + key[0] * MAX_SINKS + key[1]
        self._backlog: deque[_Entry] = deque()
        self._held = 0
        self._turn = asyncio.Lock()
        self._has_work: asyncio.Event | None = None  # Made with its task, at the first batch.
        self._next_complaint = 0.0
        self._log: LogFile | None = None
        self.position = 0
        if host.is_recovering and (stored := host.memory.read_slot(self._slot)):
            self.position, file_name, body_bytes, columns = stored
            self._use_file(file_name or sink.name, (body_bytes, columns))

    @property
    def is_started(self) -> bool:
        return self._log is not None or bool(self._backlog)

    @property
    def table(self) -> Table | None:
        return self._log.table if self._log else None

    @property
    def is_one_behind(self) -> bool:
        return len(self._backlog) == 1

    @property
    def has_room(self) -> bool:
        """Say whether to keep encoded bytes for it. If not, its rows wait in the queue."""
        return not self._backlog or (
            self.failure is None
            and not self.is_slow_to_encode
            and self._held < _MAX_HELD_BYTES
            and Output._held_by_all < _MAX_HELD_BY_ALL_BYTES
        )

    def is_behind(self, position: int, *, durable: bool) -> bool:
        if self._backlog and self._backlog[0].batch.start < position:
            return True
        return durable and self._log is not None and not (self._log.file and self._log.is_synced)

    def add(self, batch: Batch, chunks: list[Chunk] | None, mark: Reach | None) -> None:
        entry = _Entry(batch, None, mark)
        if chunks is not None and (self.has_room or not chunks):
            self._hold(entry, chunks)
        self._backlog.append(entry)
        batch.outputs_waiting += 1
        if self._has_work is None:
            self._has_work = asyncio.Event()
            self._host.tasks.start_soon(self._pump, self._has_work)
        self._has_work.set()

    async def open(self) -> None:
        if self._log is None:
            choose = self._host.run_directory.choose_file
            self._use_file(*await in_thread(choose, self.directory_name, self._sink))
            self._write_ledger()  # First: a restart must find this file, not choose another.
        assert self._log
        if self._log.file is None:
            preamble = self._host.run_directory.preamble(self.directory_name, self._sink)
            await in_thread(self._log.open, preamble)
            self._directory.remember(self._log.path)
            self._log.confirm()
            self._write_ledger()

    async def catch_up(self, position: int, *, durable: bool) -> str | None:
        """Try once to write everything before `position`. Return why that failed, if it did."""
        while self.is_behind(position, durable=False):
            if failure := await self._attempt(durable=False):
                return failure
        return (
            await self._attempt(durable=True) if self.is_behind(position, durable=durable) else None
        )

    def close(self) -> None:
        self._count_held(-self._held)
        if self._log:
            self._log.close()

    async def _pump(self, has_work: asyncio.Event) -> None:
        while await has_work.wait():
            delay_s = _FIRST_RETRY_S
            while self._backlog:
                if await self._attempt(durable=False):
                    await anyio.sleep(delay_s)
                    delay_s = min(2 * delay_s, _LAST_RETRY_S)
            self.is_slow_to_encode = False
            has_work.clear()

    async def _attempt(self, *, durable: bool) -> str | None:
        async with self._turn:
            if not (durable or self._backlog):
                return None
            failure = None
            try:
                if not (self._log and self._log.file):
                    await self.open()
                assert self._log
                await (in_thread(self._log.sync) if durable else self._append_next(self._log))
            except Exception as error:
                failure = describe(error, self._directory.path / self._sink.name)
                if self._log:
                    await in_thread(self._log.abandon)
            if failure != self.failure:
                self.failure = failure
                self._host.health_changed()
            return failure

    async def _append_next(self, log: LogFile) -> None:
        if not (entries := self._ready_entries(log.table)):
            first = self._backlog[0]
            self._hold(first, await self._host.encode_again(first.batch, self))
            entries = self._ready_entries(log.table)
        table = log.table
        parts: list[bytes | bytearray] = []
        for entry in entries:
            for chunk in entry.chunks or ():
                if chunk.files:
                    await in_thread(self._directory.store, chunk.files)
                if chunk.complaint:
                    self._complain(chunk.complaint)
                if chunk.data:
                    if parts and chunk.table != table:
                        await self._write(log, table, parts)
                        parts = []
                    table = chunk.table
                    parts.append(chunk.data)
        if parts:
            await self._write(log, table, parts)
        if (mark := entries[-1].mark) is not None:
            family = self._sink.name if isinstance(self._sink, EventSink) else log.path.name
            mark[self.directory_name, family] = log.path.name, await in_thread(log.measure)

        log.confirm()
        self.is_native = is_native(self._sink, log.table)
        self.position = entries[-1].batch.end
        self._write_ledger()
        for entry in entries:
            self._count_held(-self._backlog.popleft().size)
            self._host.batch_written(entry.batch)

    def _ready_entries(self, table: Table | None) -> list[_Entry]:
        """Return as much of the backlog as can go out together."""
        entries: list[_Entry] = []
        for entry in self._backlog:
            if entry.chunks is None:
                break
            before = table
            for chunk in entry.chunks:
                if chunk.data and not fits(before, chunk.table):
                    return entries
                table = chunk.table if chunk.data else table
            entries.append(entry)
            if entry.mark is not None:
                break
        return entries

    async def _write(
        self, log: LogFile, table: Table | None, parts: list[bytes | bytearray]
    ) -> None:
        if table is not None and log.table is None:
            parts = [log.header_for(table), *parts]
        elif table is not None and table != log.table:
            await in_thread(log.widen, table)
        assert log.file
        file = AsyncFileIO(log.file, asyncio.get_running_loop(), self._host.appends)
        log.size += await file.write(parts[0] if len(parts) == 1 else b"".join(parts))

    def _hold(self, entry: _Entry, chunks: list[Chunk]) -> None:
        size = sum(map(Chunk.size, chunks))
        self._count_held(size - entry.size)
        entry.chunks, entry.size = chunks, size

    def _count_held(self, more_bytes: int) -> None:
        self._held += more_bytes
        Output._held_by_all += more_bytes

    def _use_file(self, name: str, confirmed: tuple[int, int]) -> None:
        context = self._host.run_directory.context
        self._log = LogFile(self._directory.path / name, self._sink, confirmed, context)

    def _write_ledger(self) -> None:
        assert self._log
        name = None if self._log.path.name == self._sink.name else self._log.path.name
        self._host.memory.write_slot(self._slot, (self.position, name, *self._log.confirmed))

    def _complain(self, complaint: str) -> None:
        if time.monotonic() >= self._next_complaint:
            self._next_complaint = time.monotonic() + _COMPLAINT_INTERVAL_S
            self._host.warn(f"{self._directory.path}: {complaint}.")


def describe(error: Exception, path: object) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or path}: {error.strerror}"
    return f"{path}: {error}".rstrip(".")
