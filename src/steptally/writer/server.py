"""The writer's end of the control socket. When the caller is gone it drains every run, and ends."""

import asyncio
import math
import os
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from steptally.core.memory import ACTIVITY, WRITTEN_ROWS, SharedMemory
from steptally.errors import SteptallyError, WriteError
from steptally.link import protocol
from steptally.link.protocol import NO_SIGPIPE, RunOptions
from steptally.writer.output import describe
from steptally.writer.pool import Pool
from steptally.writer.task import RunTask
from steptally.writer.threads import in_thread

_RETRY_S = 0.25
_PARENT_CHECK_S = 0.5
_LONGEST_ORPHAN_STALL_S = 3600.0

_Request = tuple[str, int, Any]


class Server:
    """`local_memories` is given when the writer is a thread of the caller's own process."""

    def __init__(
        self,
        connection: socket.socket,
        express: socket.socket,
        local_memories: dict[int, SharedMemory] | None = None,
    ) -> None:
        self._connection = connection
        self._express = express
        self._local_memories = local_memories
        self._descriptors: deque[int] = deque()
        self._runs: dict[int, _HostedRun] = {}
        self._unsent = bytearray()
        self._fault: Exception | None = None

    async def serve(self, parent: int | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._ending = anyio.Event()
        async with anyio.create_task_group() as tasks:
            self.pool = Pool(tasks)
            try:
                self.send(protocol.STARTED, 0, 0, None)
                async with anyio.create_task_group() as runs:
                    await self._listen(runs, parent)
                    for run in list(self._runs.values()):
                        run.orphaned.set()
            finally:
                self.pool.end()
            tasks.cancel_scope.cancel()

    def send(self, kind: str, run: int, request: int, content: Any) -> None:
        """Send a message, from any of the writer's threads, and never wait for the caller."""
        message = protocol.pack_message(kind, run, request, content)
        if asyncio._get_running_loop() is self._loop:
            self._send_more(message)
        else:
            self._loop.call_soon_threadsafe(self._send_more, message)

    def _send_more(self, message: bytes = b"") -> None:
        self._unsent += message
        try:
            del self._unsent[: self._connection.send(self._unsent, NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._connection, self._send_more)
        elif not message:
            self._loop.remove_writer(self._connection)

    async def _listen(self, runs: TaskGroup, parent: int | None) -> None:
        for line in (self._connection, self._express):
            line.setblocking(False)
            self._loop.add_reader(line, self._receive, line, bytearray(), runs)
        # A child forked outside Python keeps the caller's end open, so watch the parent too.
        while not self._ending.is_set() and (parent is None or os.getppid() == parent):
            with anyio.move_on_after(math.inf if parent is None else _PARENT_CHECK_S):
                await self._ending.wait()
        for line in (self._connection, self._express):
            self._loop.remove_reader(line)
        if self._fault:
            raise self._fault

    def _receive(self, line: socket.socket, received: bytearray, runs: TaskGroup) -> None:
        try:
            data = self._read(line)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        received += data
        try:
            for verb, run, request, arguments in protocol.take_messages(received):
                self._dispatch(runs, verb, run, request, arguments)
        except Exception as error:  # The loop would only log it, and the caller would wait on.
            self._fault = error
        if not data:
            self._loop.remove_reader(line)
        if self._fault or (not data and line is self._connection):
            self._ending.set()

    def _read(self, line: socket.socket) -> bytes:
        if self._local_memories is not None or line is self._express:
            return line.recv(1 << 16)
        data, descriptors, _, _ = socket.recv_fds(line, 1 << 16, 64)
        self._descriptors += descriptors
        return data

    def _dispatch(self, runs: TaskGroup, verb: str, run: int, request: int, arguments: Any) -> None:
        if verb == protocol.OPEN:
            if self._local_memories is None:
                memory = SharedMemory.attach(self._descriptors.popleft())
            else:
                memory = self._local_memories.pop(run)
            self._runs[run] = _HostedRun(self, run, memory, RunOptions(**arguments["options"]))
            runs.start_soon(self._host, run, request, arguments)
        elif run in self._runs:
            self._runs[run].submit((verb, request, arguments))

    async def _host(self, run: int, request: int, arguments: Any) -> None:
        hosted = self._runs[run]
        await hosted.live(request, arguments["recover"], arguments["distrust_sinks"])
        del self._runs[run]
        if self._local_memories is None:
            hosted.memory.close()
        self.send(protocol.FINISHED, run, 0, None)


class _HostedRun:
    """Answers one run's requests, from its open to its close."""

    def __init__(self, server: Server, run: int, memory: SharedMemory, options: RunOptions) -> None:
        self.memory = memory
        self.orphaned = anyio.Event()
        self._server = server
        self._run = run
        self._options = options
        self._early: list[_Request] | None = []
        self._quick_flushes: deque[_Request] = deque()
        self._totals: dict[str, dict[str, float]] | None = None
        self._problem: str | None = None

    async def live(self, request: int, recover: bool, distrust_sinks: bool) -> None:
        refusal = None
        async with anyio.create_task_group() as self._tasks:
            self._task = RunTask(
                self.memory, self._options, self._tasks, self._server.pool, self._notify
            )
            self._task.on_progress = self._answer_quick_flushes
            self._task.distrusts_sinks = distrust_sinks
            self._tasks.start_soon(self._drain_when_orphaned)
            if recover:
                await self._reopen()
            else:
                try:
                    self._answer(request, await self._task.open())
                except Exception as error:
                    refusal = error
                    self._tasks.cancel_scope.cancel()
            if refusal is None:
                self._tasks.start_soon(self._task.run)
                early, self._early = self._early or [], None
                for waiting in early:
                    self.submit(waiting)
        with anyio.move_on_after(min(self._options.stall_timeout_s, _LONGEST_ORPHAN_STALL_S)):
            await in_thread(self._task.close, self._totals)
        self._task.leave_queue()
        if refusal is not None:
            self._refuse(request, refusal)

    def submit(self, request: _Request) -> None:
        verb, number, arguments = request
        if self._early is not None:
            self._early.append(request)
        elif self._tasks.cancel_scope.cancel_called:
            return
        elif verb == protocol.WAKE:
            self._task.wake()
        elif verb == protocol.FLUSH and not arguments["durable"]:
            self._task.wake()
            self._quick_flushes.append(request)
            self._answer_quick_flushes()
        else:
            self._tasks.start_soon(self._handle, verb, number, arguments)

    async def _reopen(self) -> None:
        while True:
            try:
                await self._task.reopen()
            except Exception as error:
                problem = describe(error, self._task.run_directory.root.path)
                if problem != self._problem:
                    self._problem = problem
                    self._notify(protocol.FAILING, problem)
                for _, number, _ in self._early or ():
                    self._refuse(number, WriteError(problem))
                self._early = [early for early in self._early or () if early[0] == protocol.CLOSE]
                await anyio.sleep(_RETRY_S)
            else:
                if self._problem:
                    self._notify(protocol.FAILING, None)
                return

    def _answer_quick_flushes(self) -> None:
        """While all is well they get no task, which would cost as much as their writes."""
        while self._quick_flushes:
            _, request, arguments = self._quick_flushes[0]
            if self._task.written >= arguments["position"]:
                self._answer(request, None)
            elif self._task.failure:
                self._tasks.start_soon(self._handle, *self._quick_flushes[0])
            else:
                return
            self._quick_flushes.popleft()

    async def _handle(self, verb: str, request: int, arguments: Any) -> None:
        position = arguments["position"]
        artifacts = [Path(os.fsdecode(path)) for path in arguments["artifacts"]]
        try:
            if verb == protocol.CHECKPOINT:
                self._answer(request, await self._task.checkpoint(position, artifacts))
                return
            await self._task.flush(position, arguments["durable"], artifacts)
        except WriteError as error:
            self._refuse(request, error)
            if verb != protocol.CLOSE:
                return
            await self._keep_trying(partial(self._task.flush, position, True, []))
        if verb == protocol.CLOSE:
            self._totals = arguments["totals"]
            self._tasks.cancel_scope.cancel()  # FINISHED is the answer, once the locks are free.
        else:
            self._answer(request, None)

    async def _keep_trying(self, attempt: Callable[[], Awaitable[None]]) -> None:
        while True:
            with suppress(WriteError):
                return await attempt()
            await anyio.sleep(_RETRY_S)

    async def _drain_when_orphaned(self) -> None:
        await self.orphaned.wait()
        self._tasks.start_soon(self._give_up_when_stalled)
        while self._early is not None:
            await anyio.sleep(0.01)
        await self._keep_trying(partial(self._task.flush, self._task.accepted(), True, []))
        self._tasks.cancel_scope.cancel()

    async def _give_up_when_stalled(self) -> None:
        """Nobody is left to hear of a dead disk, and a process must not stay behind for ever."""
        timeout_s = min(self._options.stall_timeout_s, _LONGEST_ORPHAN_STALL_S)
        words, progress, since = self.memory.words, (-1, -1), time.monotonic()
        while time.monotonic() - since < timeout_s:
            if progress != (progress := (words[WRITTEN_ROWS], words[ACTIVITY])):
                since = time.monotonic()
            await anyio.sleep(_RETRY_S)
        self._tasks.cancel_scope.cancel()

    def _notify(self, kind: str, content: Any) -> None:
        self._server.send(kind, self._run, 0, content)

    def _answer(self, request: int, content: Any) -> None:
        self._server.send(protocol.REPLY, self._run, request, content)

    def _refuse(self, request: int, error: Exception) -> None:
        if not isinstance(error, SteptallyError | ValueError):
            error = WriteError(describe(error, self._task.run_directory.root.path))
        self._server.send(protocol.ERROR, self._run, request, (type(error).__name__, str(error)))
