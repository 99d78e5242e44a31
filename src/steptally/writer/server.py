"""The writer's end of the control socket, in a process of its own or on a thread of the caller's.

When the caller is gone, it drains every run and ends.
While a run is open it holds the caller's stderr, to say there that the caller was killed.
"""

import asyncio
import gc
import math
import os
import signal
import socket
import sys
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from steptally.alerts import delivery
from steptally.alerts.stderr import CallersStderr
from steptally.core import protocol
from steptally.core.memory import SharedMemory
from steptally.core.protocol import NO_SIGPIPE, RunOptions
from steptally.util.disk import Anchor
from steptally.writer.hosting import HostedRun, Request
from steptally.writer.output import Allowance
from steptally.writer.pool import Dispatcher, Pool
from steptally.writer.threads import wait_until_idle
from steptally.writer.worker import collect_garbage_rarely

_PARENT_CHECK_S = 0.5
_LAST_WRITES_S = 5.0
_LAST_WORDS_S = 3.0
_LAST_MESSAGES_S = 60.0
_CLOSES_PER_COLLECTION = 16

# For each run of a caller in the same process: its memory, and a descriptor of its directory.
Handed = dict[int, tuple[SharedMemory, int | None]]


class Server:
    """Takes the caller's requests, hands each to its run, and sends the answers back.

    `handed` is given when the writer is a thread of the caller's own process.
    """

    def __init__(
        self,
        connection: socket.socket,
        express: socket.socket,
        handed: Handed | None = None,
    ) -> None:
        self._connection = connection
        self._express = express
        self._handed = handed
        self._descriptors: deque[int] = deque()
        self._runs: dict[int, HostedRun] = {}
        self._unsent = bytearray()
        self._fault: Exception | None = None
        self._uncollected_runs = 0
        self._callers_stderr = CallersStderr()

    async def serve(self, parent: int | None = None) -> None:
        for line in (self._connection, self._express):
            line.setblocking(False)
        self._allowance = Allowance()
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._ending = anyio.Event()
        async with anyio.create_task_group() as tasks:
            self.pool = Pool(tasks)
            try:
                self.send(0, protocol.STARTED, 0, None)
                async with anyio.create_task_group() as runs:
                    await self._listen(runs, parent)
                    self._ending.set()
                    self._loop.call_later(_LAST_WORDS_S, self._callers_stderr.hold, None)
                    for run in list(self._runs.values()):
                        run.orphaned.set()
            finally:
                self.pool.end()
            tasks.cancel_scope.cancel()

    def release_after_crash(self) -> None:
        """Free a crashed thread's runs for its successor, unless a write is still under way."""
        if self._runs and wait_until_idle(_LAST_WRITES_S):
            for run in self._runs.values():
                run.release_after_crash()

    def send(self, run: int, kind: str, request: int, content: Any) -> None:
        """Send a message, from any of the writer's threads, and never wait for the caller."""
        if kind == protocol.FLUSHED:
            with suppress(OSError):
                self._express.send(protocol.FLUSHED_REQUEST.pack(request), NO_SIGPIPE)
                return
            kind = protocol.REPLY
        if kind == protocol.ALERT and self._ending.is_set():
            self._callers_stderr.write(content)
        message = protocol.pack_message(kind, run, request, content)
        if threading.get_ident() == self._loop_thread:
            self._send_more(message)
        else:
            with suppress(RuntimeError):  # A notification's retries may outlast the loop.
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
        if self._handed is not None or line is self._express:
            return line.recv(1 << 16)
        data, descriptors, _, _ = socket.recv_fds(line, 1 << 16, 64)
        self._descriptors += descriptors
        return data

    def _dispatch(self, runs: TaskGroup, verb: str, run: int, request: int, arguments: Any) -> None:
        if verb != protocol.OPEN:
            if run in self._runs:
                self._runs[run].submit(Request(verb, request, arguments))
            return
        if self._handed is None:
            memory = SharedMemory.attach(self._descriptors.popleft())
            directory: int | None = self._descriptors.popleft()
            self._callers_stderr.hold(self._descriptors.popleft())
        else:
            memory, directory = self._handed.pop(run)
        options = RunOptions(**arguments["options"])
        anchor = Anchor(Path(os.fsdecode(options.path)), directory)
        hosted = self._runs[run] = HostedRun(memory, anchor, options, partial(self.send, run))
        dispatcher = Dispatcher(
            self.pool, options.workers, distrusts_sinks=arguments["distrust_sinks"]
        )

        async def host() -> None:
            await hosted.live(request, arguments["earlier_id"], dispatcher, self._allowance)
            del self._runs[run]
            if not self._runs:
                self._callers_stderr.hold(None)
            if self._handed is None:
                memory.close()
                self._loop.call_soon(self._collect_closed_runs)
            self.send(run, protocol.FINISHED, 0, hosted.alerts.has_work_left)

        runs.start_soon(host)

    def _collect_closed_runs(self) -> None:
        """A closed run leaves cycles, and this process hardly ever collects by itself.

        A collection walks the open runs too, so it waits until as many have closed.
        """
        self._uncollected_runs += 1
        if self._uncollected_runs >= max(_CLOSES_PER_COLLECTION, len(self._runs)):
            self._uncollected_runs = 0
            gc.collect()


def run_process() -> None:
    import resource

    # A scheduler may signal every process of a job. This one ends when its caller has, and the
    # workers inherit that.
    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(name, signal.SIG_IGN)
    with suppress(OSError, ValueError):  # Hundreds of runs need more than the usual 1,024 files.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(0.001)  # A big batch on a thread must not keep a flush waiting.
    collect_garbage_rarely()
    connection, express = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:])
    anyio.run(Server(connection, express).serve, os.getppid())
    for line in (connection, express):
        line.close()
    delivery.finish(_LAST_MESSAGES_S)
    os._exit(0)  # A thread may be stuck on a dead disk.


def run_thread(connection: socket.socket, express: socket.socket, handed: Handed) -> None:
    server = Server(connection, express, handed)
    with connection, express:
        try:
            anyio.run(server.serve)
        finally:
            server.release_after_crash()
