"""The caller's connection to its writer, which all its storages share.

Two threads do the talking, so a request never blocks its caller, even in a signal handler. One
sends, and starts or restarts the writer. The other listens, and times out stalled requests.
"""

import itertools
import os
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from steptally import errors
from steptally.core import protocol
from steptally.core.memory import SharedMemory
from steptally.core.protocol import RunOptions
from steptally.storage.client.claim import Claim
from steptally.storage.client.launch import ProcessWriter, ThreadWriter, send
from steptally.util.background import Promise
from steptally.util.descriptors import no_fork, reserve_stdio
from steptally.util.notices import warn

_MAX_FRUITLESS_RESTARTS = 8
_DISTRUST_AFTER_RESTARTS = 3
_MAX_FAILED_STARTS = 3
_START_TIMEOUT_S = 60.0
_STEADY_S = 30.0
_WATCH_S = 0.25
_STALL_WARNING_S = 10.0

Writer = ProcessWriter | ThreadWriter


class Client(Protocol):
    """What the link needs from an open run."""

    options: RunOptions
    memory: SharedMemory
    claim: Claim

    def progress(self) -> tuple[int, int]: ...
    def backlog_bytes(self) -> int: ...
    def notice(self, kind: str, content: Any) -> None: ...
    def write_error(self, cause: str) -> errors.WriteError: ...
    def leave_to_parent(self) -> None: ...


@dataclass
class _Request:
    run: int
    verb: str
    arguments: dict[str, Any]
    answer: Promise[Any]
    sent_to: Writer | None = None
    progress: object = None
    progress_at: float = field(default_factory=time.monotonic)
    has_warned: bool = False


@dataclass
class _Run:
    client: Client
    is_open: bool = False
    closing: Any = None  # The arguments of its CLOSE, once that has been sent.
    known_to: Writer | None = None
    answered_by: Writer | None = None
    written_at_start: int = 0  # Its position when the present writer was told of it.
    fruitless_restarts: int = 0


class Link:
    """Sends the requests of every open run to one writer, and settles them with its answers.

    If the writer dies, the link starts another, tells it of each open run, and repeats the
    requests that have no answer yet. A run that makes no progress over many restarts is given up.
    """

    def __init__(self, *, on_thread: bool) -> None:
        self._on_thread = on_thread
        self._writer: Writer | None = None
        self._runs: dict[int, _Run] = {}
        self._requests: dict[int, _Request] = {}
        self._numbers = itertools.count(1)
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._new_writers: queue.SimpleQueue[Writer] = queue.SimpleQueue()
        self._wakes_due: set[int] = set()
        self._failed_starts = 0
        self._started_at = 0.0
        self._is_ending = self._has_started = self._has_messages_left = False
        # Both start now: at exit, when a dead writer may need restarting, no thread can.
        for name, target in (("send", self._do_chores), ("listen", self._listen)):
            threading.Thread(target=target, name=f"steptally-{name}", daemon=True).start()

    def warm_up(self) -> None:
        """Start the writer now, so that it loads while the caller prepares its open."""
        self._chores.put(lambda: None if self._writer else self._start_writer())

    def add(self, client: Client) -> int:
        run = next(self._numbers)
        self._runs[run] = _Run(client)
        return run

    def request(
        self, run: int, verb: str, arguments: dict[str, Any], answer: Promise[Any], loop: Any = None
    ) -> Promise[Any]:
        """Send a request without blocking. `loop` is the asyncio loop that awaits it, if any."""
        number = next(self._numbers)
        try:
            request = self._requests[number] = _Request(run, verb, arguments, answer)
            if not (verb == protocol.FLUSH and self._send_at_once(number, request, loop)):
                self._chores.put(partial(self._send_request, number))
        except BaseException:  # Interrupted. If it was never sent, it must not pass for a stall.
            self._chores.put(partial(self._send_request, number))
            raise
        return answer

    def _send_at_once(self, number: int, request: _Request, loop: Any) -> bool:
        """Try the express socket. If the sending thread sends it too, no harm is done."""
        run = self._runs.get(request.run)
        writer = run.answered_by if run else None
        if writer is None or writer is not self._writer:  # It could overtake the run's OPEN.
            return False
        if loop:
            writer.express.listen_in(loop, self._settle)
        arguments = request.arguments | {"is_awaited": bool(loop)}
        return writer.express.try_send(
            protocol.pack_message(request.verb, request.run, number, arguments)
        )

    def wake(self, run: int) -> None:
        """Wake the writer, from this thread if possible: another would wait for the GIL."""
        writer = self._writer
        if writer and writer.express.try_send(protocol.pack_wake(run)):
            return
        self._wakes_due.add(run)
        if self._chores.empty():  # Every chore is followed by the wakes that are due.
            self._chores.put(self._send_wakes)

    def end(self) -> None:
        """Tell the writer that nothing more will come, and wait for it unless it has work left."""
        self._is_ending = True
        if writer := self._writer:
            with suppress(OSError):
                writer.connection.shutdown(socket.SHUT_WR)
            if not (self._runs or self._has_messages_left):
                writer.end()

    def leave_to_parent(self) -> None:
        """In a forked child, close the sockets, or they would hide the parent's death."""
        for run in self._runs.values():
            run.client.leave_to_parent()
        if self._writer:
            self._writer.forget()

    # The sending thread.

    def _do_chores(self) -> None:
        while True:
            chore = self._chores.get()
            try:
                reserve_stdio()  # A chore may start a writer, long after the open.
                chore()
                self._send_wakes()
            except ConnectionError:
                pass  # The listener sees the writer's death too, and asks for a restart.
            except Exception as error:
                for run in list(self._runs):
                    self._give_up(run, f"the writer could not be reached ({error!r})")

    def _send_request(self, number: int) -> None:
        if (request := self._requests.get(number)) is None:
            return
        if (run := self._runs.get(request.run)) is None:
            return self._settle(number)  # The run has finished, with everything written.
        if request.verb == protocol.CLOSE:
            run.closing = request.arguments
        if (writer := self._writer) is None:
            return self._start_writer()
        if request.sent_to is not writer:
            request.sent_to = writer
            if request.verb == protocol.OPEN:
                return self._introduce(writer, request.run, run, number)
            if run.is_open and run.known_to is not writer:
                self._introduce(writer, request.run, run, 0)
            message = protocol.pack_message(request.verb, request.run, number, request.arguments)
            send(writer.connection, message)
        return None

    def _send_wakes(self) -> None:
        while self._wakes_due:
            message = protocol.pack_wake(self._wakes_due.pop())
            if self._writer:
                send(self._writer.connection, message)

    def _introduce(self, writer: Writer, number: int, run: _Run, request: int) -> None:
        options = run.client.options
        run.known_to, run.written_at_start = writer, run.client.progress()[0]
        if self._on_thread:
            options = replace(options, workers=0, mirror_environment=None)
        arguments = {
            "options": asdict(options),
            "earlier_id": run.client.claim.run_id if run.is_open else None,
            "distrust_sinks": (
                run.fruitless_restarts >= _DISTRUST_AFTER_RESTARTS and not self._on_thread
            ),
        }
        message = protocol.pack_message(protocol.OPEN, number, request, arguments)
        writer.send_open(message, number, run.client.memory, run.client.claim.anchor.fd)

    def _start_writer(self) -> None:
        try:
            writer = self._launch()
        except OSError as error:
            if self._on_thread:
                raise
            self._fall_back(str(error))
            writer = self._launch()
        self._started_at = time.monotonic()
        self._new_writers.put(writer)
        for number, run in list(self._runs.items()):
            if run.is_open and run.fruitless_restarts <= _MAX_FRUITLESS_RESTARTS:
                self._introduce(writer, number, run, 0)
                if run.closing is not None:  # Its request may have been answered with an error.
                    self.request(number, protocol.CLOSE, run.closing, Promise())
        for number in list(self._requests):
            self._send_request(number)

    def _launch(self) -> Writer:
        # A child would keep `Popen` waiting on its pipe, and hide a death by holding a socket.
        with no_fork():
            writer = self._writer = ThreadWriter() if self._on_thread else ProcessWriter()
        return writer

    def _replace_writer(self, had_started: bool) -> None:
        writer, self._writer = self._writer, None
        cause_of_death = writer.end() if writer else ""
        if not self._runs:
            return
        self._failed_starts = 0 if had_started else self._failed_starts + 1
        if self._failed_starts >= _MAX_FAILED_STARTS and not self._on_thread:
            self._fall_back(cause_of_death)
        runs = dict(self._runs)
        self._count_restart(runs)
        for number, run in runs.items():
            if run.fruitless_restarts > _MAX_FRUITLESS_RESTARTS:
                self._give_up(number, f"the writer keeps dying ({cause_of_death})")
        if any(run.fruitless_restarts <= _MAX_FRUITLESS_RESTARTS for run in runs.values()):
            self._start_writer()

    def _count_restart(self, runs: dict[int, _Run]) -> None:
        """Count a death against each run that had work and got nowhere, or else against all."""
        was_steady = time.monotonic() - self._started_at > _STEADY_S
        asking = {request.run for request in list(self._requests.values())}
        busy = [run for n, run in runs.items() if n in asking or run.client.backlog_bytes()]
        for run in runs.values():
            if was_steady or run.client.progress()[0] != run.written_at_start:
                run.fruitless_restarts = 0
        for run in busy or runs.values():
            run.fruitless_restarts += 1

    def _fall_back(self, cause: str) -> None:
        self._on_thread = True
        warn_of_thread_fallback(cause)

    def _give_up(self, number: int, cause: str) -> None:
        """Leave a run alone until its next request, which tries one more writer."""
        if run := self._runs.get(number):
            run.client.notice(protocol.FAILING, cause)
        for waiting, request in list(self._requests.items()):
            if request.run == number:
                self._fail(waiting, errors.WriteError.__name__, cause)

    # The listening thread.

    def _listen(self) -> None:
        while True:
            try:
                writer = self._new_writers.get(timeout=_WATCH_S if self._requests else 1.0)
            except queue.Empty:
                self._watch_for_stalls()
                continue
            self._listen_to(writer)
            had_started, self._has_started = self._has_started, False
            if self._is_ending:
                return
            self._chores.put(partial(self._replace_writer, had_started))

    def _listen_to(self, writer: Writer) -> None:
        """Handle messages until the writer ends."""
        connection, received, watched_at = writer.connection, bytearray(), 0.0
        with suppress(OSError, ValueError), selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_READ)
            while True:
                if selector.select(_WATCH_S if self._requests else 1.0):
                    if not (data := connection.recv(1 << 16)):
                        break
                    received += data
                    for message in protocol.take_messages(received):
                        self._has_started = True
                        self._handle(writer, *message)
                if time.monotonic() - watched_at >= _WATCH_S:
                    watched_at = time.monotonic()
                    writer.express.read(self._settle)  # A loop may be blocked, or have ended.
                    self._watch_for_stalls()

    def _handle(self, writer: Writer, kind: str, number: int, request: int, content: Any) -> None:
        if (run := self._runs.get(number)) is None:
            return
        if kind == protocol.REPLY:
            if not run.is_open:
                run.client.claim.run_id = content["id"]
            run.is_open, run.answered_by = True, writer
            run.fruitless_restarts = 0
            self._settle(request, content)
        elif kind == protocol.ERROR:
            self._fail(request, *content)
        elif kind == protocol.FINISHED:
            del self._runs[number]
            self._has_messages_left |= content
            run.client.notice(kind, content)
            for waiting, other in list(self._requests.items()):
                if other.run == number:
                    self._settle(waiting)
        else:
            run.client.notice(kind, content)

    def _settle(self, number: int, result: Any = None) -> None:
        if request := self._requests.pop(number, None):
            request.answer.settle(result)

    def _fail(self, number: int, error_name: str, text: str) -> None:
        if request := self._requests.pop(number, None):
            run = self._runs.get(request.run)
            if error_name == errors.WriteError.__name__ and run:
                request.answer.settle(error=run.client.write_error(text))
            else:
                other = ImportError if error_name == ImportError.__name__ else ValueError
                request.answer.settle(error=getattr(errors, error_name, other)(text))

    def _watch_for_stalls(self) -> None:
        now = time.monotonic()
        for number, request in list(self._requests.items()):
            if (run := self._runs.get(request.run)) is None:
                continue
            written, activity = run.client.progress()
            progress = min(written, request.arguments["position"]), activity, self._has_started
            if progress != request.progress:
                request.progress, request.progress_at = progress, now
            options, stalled_s = run.client.options, now - request.progress_at
            stall = f"{os.fsdecode(options.path)}: nothing has been written for {stalled_s:.0f} s"
            # Starting Python on a busy machine is no stall of the disk.
            start_s = 0 if self._has_started else _START_TIMEOUT_S
            if stalled_s >= max(options.stall_timeout_s, start_s):
                self._fail(number, errors.WriteError.__name__, f"{stall} (see stall_timeout=)")
            elif stalled_s >= _STALL_WARNING_S and not request.has_warned:
                for other in list(self._requests.values()):
                    other.has_warned |= other.run == request.run
                warn(f"{stall}. The rows are queued, and the wait goes on.")


def warn_of_thread_fallback(cause: str) -> None:
    warn(
        f"No writer process could be started ({cause}), so rows are written by a thread. That is "
        'slower, and a kill loses its backlog. Pass writer="thread" to choose this and not be told.'
    )
