"""One open run on the caller's side: its queue, its claim on the directory, and its requests."""

import concurrent.futures
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from steptally.background import done, in_background
from steptally.channel import messages
from steptally.channel.locks import Lock
from steptally.channel.memory import ACTIVITY
from steptally.channel.options import RunOptions
from steptally.channel.producer import Counter, Producer
from steptally.errors import QueueFullError, WriteError
from steptally.sinks import Sink
from steptally.sinks.base import class_path
from steptally.storage import context
from steptally.storage.claim import claim
from steptally.storage.intake import Policy, QueueIntake
from steptally.storage.launch import import_path
from steptally.storage.link import warn_of_thread_fallback
from steptally.storage.notices import warn
from steptally.storage.settings import PickledSink, Settings

T = TypeVar("T")

_HIGH_BACKLOG = 0.5
_ROOM_POLL_S = 0.001
_FAILURE_WARNING_INTERVAL_S = 30.0
_MAX_UNSYNCED_ARTIFACTS = 10_000


@dataclass(frozen=True)
class Stats:
    """Counts of the rows of a run and all its streams since it was opened."""

    accepted: int
    written: int
    dropped: int
    pending_bytes: int


class QueueStuckError(QueueFullError, WriteError):
    """The queue is full because the files cannot be written."""


class Session:
    def __init__(self, settings: Settings, directory: Path) -> None:
        """Claim `directory`, which is absolute. It blocks."""
        self.directory = directory
        self.latest: dict[str, dict[str, Any]] = {}
        self.artifacts: deque[bytes] = deque(maxlen=_MAX_UNSYNCED_ARTIFACTS)
        self.on_finished: Callable[[], None] = lambda: None
        self._import_path = import_path()
        sink_classes = _sink_classes(Sink)
        has_own_sinks = any(not name.startswith("steptally.") for name in sink_classes)
        self.options = RunOptions(
            path=os.fsencode(directory),
            kind="run" if settings.shard is None else "shard",
            flush_period_s=settings.flush_period,
            stall_timeout_s=settings.stall_timeout,
            workers=settings.workers,
            config=settings.config,
            resume=settings.mark["files"] if settings.mark else settings.resume_step,
            sink_classes=sink_classes,
            import_path=[os.fsencode(entry) for entry in self._import_path if has_own_sinks],
            want_latest=bool(settings.console),
        )
        self._settings = settings
        self._dropped = 0
        self._has_warned_of_waiting = self._is_failing = self._is_inherited = False
        self._next_failure_warning = 0.0
        self._room: Future[Any] | None = None
        self._final_stats: Stats | None = None
        self._lock = self._claim()
        try:
            self._queue = self._make_queue()
            self.memory = self._queue.memory
            self._link = context.link(on_thread=self.memory.fd is None)
        except BaseException:
            self._lock.release()
            raise
        self._run = self._link.add(self)
        self.intake = QueueIntake(
            self._queue, settings.max_pending_bytes, self.wake, self._when_full
        )
        context.sessions.add(self)

    def _claim(self) -> Lock:
        claiming = in_background(lambda: claim(self.directory, self._settings.mark))
        try:
            return claiming.result(min(self._settings.stall_timeout, threading.TIMEOUT_MAX))
        except TimeoutError:
            claiming.add_done_callback(_release_late_claim)
            raise WriteError(
                f"{self.directory} has not answered for {self._settings.stall_timeout:g} s. "
                "Nothing was logged; check its disk, or raise stall_timeout=."
            ) from None

    def _make_queue(self) -> Producer:
        size = self._settings.max_pending_bytes
        if self._settings.writer == "process" and sys.platform != "win32":
            try:
                return Producer(size, between_processes=True)
            except (OSError, ImportError) as error:
                warn_of_thread_fallback(f"no shared memory: {error}")
        try:
            return Producer(size, between_processes=False)
        except (OSError, OverflowError) as error:
            raise ValueError(f"max_pending_bytes={size:,} cannot be reserved: {error}") from error

    def open(self) -> dict[str, Any]:
        """Have the writer open the run, and return what it found there. It blocks."""
        try:
            self.declare("", self._settings.sinks)
            found: dict[str, Any] = self._link.request(self._run, messages.OPEN).result()
        except BaseException:
            self._lock.release()  # Now, so that the caller can try again at once.
            self.close({})
            raise
        return found

    def declare(self, directory: str, sinks: Sequence[PickledSink]) -> None:
        """Announce the next channel. Calls must not overlap."""
        paths = []
        if any(sink.is_custom for sink in sinks):
            paths = [*self._import_path, *filter(os.path.isabs, sys.path)]
        self.memory.declare((directory, [(sink.name, sink.pickled) for sink in sinks], paths))

    def wake(self) -> None:
        self._link.wake(self._run)

    def flush(self, durable: bool) -> Future[Any]:
        if self._is_inherited:
            self.intake.check_open()
        if self._final_stats is not None:
            return done(None)
        return self._request(messages.FLUSH, durable=durable)

    def room(self) -> Future[Any] | None:
        """Return what to wait for if the backlog is high."""
        with suppress(ValueError):  # Closed meanwhile.
            if self._queue.fullness() > _HIGH_BACKLOG:
                self._queue.leave_large_segment()
                return self._shared_flush()
        return None

    def checkpoint(self, observe: Callable[[], T]) -> tuple[T, Future[Any]]:
        """Put a mark in the queue. Return what `observe` saw at that instant, and the flush."""
        self.intake.check_open()
        if (draft := self._queue.draft((), 0, past_cap=True)) is None:
            raise self.write_error(f"{self.directory}: the queue has no room for a checkpoint")
        try:
            while True:
                self.intake.check_open()
                position, seen = self._queue.position(), observe()
                if self._queue.link(draft, b"", Counter(), 0, 0, b"", mark_at=position):
                    return seen, self._request(messages.CHECKPOINT, position=(draft.serial, 0))
        finally:
            self._queue.discard(draft)

    def close(self, totals: dict[str, dict[str, float]]) -> Future[Any]:
        closing = self._request(messages.CLOSE, totals=totals)
        closed: Future[None] = Future()

        def finish(_: Future[Any]) -> None:
            self._lock.release()
            self.on_finished()
            if self._dropped:
                warn(f"{self.directory}: {self._dropped:,} rows were dropped from a full queue.")
            if error := closing.exception():
                closed.set_exception(error)
            else:
                closed.set_result(None)

        closing.add_done_callback(finish)
        return closed

    def forget(self, reason: str) -> None:
        """In a forked child: let go of what is the parent's."""
        self._is_inherited = True
        self.intake.refuse(reason)
        self._lock.forget()
        self._free_memory()

    def stats(self) -> Stats:
        try:
            written, written_bytes = self._queue.written()
        except ValueError:
            assert self._final_stats
            return self._final_stats
        accepted, accepted_bytes = self._queue.accepted()
        return Stats(accepted, written, self._dropped, accepted_bytes - written_bytes)

    def progress(self) -> tuple[int, int]:
        """Return the records written, and a count that long work such as a rewind moves."""
        with suppress(ValueError):
            return self._queue.written()[0], self.memory.words[ACTIVITY]
        return 0, 0

    def has_backlog(self) -> bool:
        return self.stats().pending_bytes > 0

    def notice(self, kind: str, content: Any) -> None:
        if kind == messages.WARNING:
            warn(content)
        elif kind == messages.LATEST:
            name, values = content
            merged = self.latest.get(name, {}) | values
            self.latest[name] = merged if len(merged) <= 4096 else values
        elif kind == messages.FINISHED:
            self._free_memory()
        elif kind == messages.FAILING:
            was_failing, self._is_failing = self._is_failing, content is not None
            if content and not was_failing and time.monotonic() >= self._next_failure_warning:
                self._next_failure_warning = time.monotonic() + _FAILURE_WARNING_INTERVAL_S
                warn(str(self.write_error(content)))

    def write_error(self, cause: str) -> WriteError:
        stats = self.stats()
        if not stats.accepted:
            return WriteError(f"{cause}. No row has been logged; mend that and try again.")
        waiting = stats.accepted - stats.written
        fate = (
            f"{waiting:,} rows ({stats.pending_bytes:,} bytes) are unwritten: they stay queued, "
            "and are retried for as long as this process lives"
            if waiting
            else "Every row is in its files, but may not survive a power loss"
        )
        return WriteError(f"{cause}. {fate}; mend that and flush again.")

    def _free_memory(self) -> None:
        self._final_stats = self.stats()
        self.memory.close()
        context.sessions.discard(self)

    def _request(self, verb: str, **arguments: Any) -> Future[Any]:
        arguments.setdefault("position", tuple(self._queue.position()))
        artifacts = arguments["artifacts"] = []
        with suppress(IndexError):
            while arguments.setdefault("durable", True):
                artifacts.append(self.artifacts.popleft())
        return self._link.request(self._run, verb, arguments, self._queue.accepted()[0])

    def _shared_flush(self) -> Future[Any]:
        if (room := self._room) is None or room.done():
            room = self._room = self.flush(durable=False)
        return room

    def _when_full(self, policy: Policy | None) -> bool:
        policy = policy or self._settings.on_full
        full = (
            f"{self.directory}: the queue is full, at "
            f"max_pending_bytes={self._settings.max_pending_bytes:,}"
        )
        remedy = "To avoid this, `await drain()` in the loop that logs, or raise the cap."
        self.wake()
        if policy == "raise":
            raise QueueFullError(f"{full}. This row was not logged. {remedy}")
        if policy in ("wait", "past_cap"):  # A close waits only once the spare room is gone too.
            if not self._has_warned_of_waiting and policy == "wait":
                self._has_warned_of_waiting = True
                _warn_later(f"{full}, so logging waits for the disk. {remedy}")
            flushing = self._shared_flush()
            concurrent.futures.wait([flushing], _ROOM_POLL_S)
            if not (flushing.done() and (error := flushing.exception())):
                return True
            if policy == "wait":
                raise QueueStuckError(f"{full}, and this row was not logged. {error}")
        if policy != "skip":
            self._dropped += 1
            if self._dropped == 1:
                _warn_later(f"{full}, so rows are dropped; stats() counts them. {remedy}")
        return False


def _release_late_claim(claiming: Future[Lock]) -> None:
    if claiming.exception() is None:
        claiming.result().release()


def _warn_later(text: str) -> None:
    """Warn from another thread: stderr may be a file on the very disk that is slow."""
    with suppress(RuntimeError):
        in_background(lambda: warn(text))


def _sink_classes(base: Any) -> list[str]:
    return [
        name for cls in base.__subclasses__() for name in (class_path(cls), *_sink_classes(cls))
    ]
