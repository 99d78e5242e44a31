"""An open run: the streams that share one queue, one checkpoint and one close."""

import os
import re
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from steptally import core
from steptally.background import Promise, Schedule, done, in_background
from steptally.core import records
from steptally.errors import StorageClosedError
from steptally.layout import (
    CONFIG_STREAM,
    HEALTH_STREAM,
    MAX_ROW_BYTES,
    MAX_STEP,
    MAX_STREAMS,
    SUMMARY_STREAM,
    TRACE_STREAM,
)
from steptally.link.claim import claim
from steptally.link.launch import import_path
from steptally.link.protocol import RunOptions
from steptally.link.session import Session, reserve_memory
from steptally.liveness import name_this_process
from steptally.notices import warn
from steptally.paths import check_relative_path
from steptally.storage import process, rows
from steptally.storage.aggregates.spans import Spans
from steptally.storage.artifacts import Artifact
from steptally.storage.attempt import Attempt, Ending
from steptally.storage.devices import Arrivals, start_logging, wait_for_arrival, write_owed
from steptally.storage.marks import Mark, make_mark, pack_owed, unpack_owed
from steptally.storage.monitor import Monitor
from steptally.storage.overload import Overload
from steptally.storage.settings import DeclaredSink, Settings, check_sinks
from steptally.storage.stats import Stats
from steptally.storage.stream import Destination, Stream
from steptally.storage.summary import Summary

_CONFIG_NAME = re.compile(r"config(\.\d+)?\.json")
_HIGH_BACKLOG = 0.5
_INHERITED = (
    "This storage belongs to the process that forked this one, so nothing was logged. "
    "Open one here, with a shard= of its own."
)


class OpenRun:
    def __init__(
        self,
        settings: Settings,
        directory: Path | None,
        attempt: Attempt,
        loop: Schedule | None,
        check_wanted: Callable[[], None],
    ) -> None:
        """It blocks. `check_wanted` may raise: the directory is then claimed, and unchanged."""
        self.settings = settings
        self.directory = directory  # As given.
        self.attempt = attempt
        self.closed: Promise[None] = Promise()
        self.spans: Spans | None = None
        self.before_closing: list[Callable[[], None]] = []  # Adapters write what they still hold.
        self._arrivals = Arrivals(settings.stall_timeout)
        self._guard = threading.RLock()
        self._members: list[Stream] = []
        self._named: dict[str, Stream] = {}
        self._files: set[tuple[str, str]] = set()
        self._stop_helpers: list[Callable[[], None]] = []
        self._is_inherited = self._is_close_reported = False

        cap, session = settings.max_pending_bytes, None
        found: dict[str, Any] = {}
        if directory is None:
            self._queue = core.Queue(None, cap, min(cap, MAX_ROW_BYTES), cap, None)
        else:
            session = _start_session(settings, directory.absolute(), attempt, check_wanted)
            found, self._queue = session.open(*_declared(settings.sinks)), session.queue
        self._session = session
        self._overload = Overload(f"{directory}: the queue", cap, settings.on_full)
        self._id: str | None = found.get("id")
        self._taken_names = set(found.get("taken_names", ()))
        self._counters, self._totals = _starting_point(settings, found)
        self._owed = unpack_owed(settings.mark)  # Until their streams are opened.
        self.root = self._named[""] = self.add_stream("", settings.sinks, None)
        self.summary = Summary(found.get("summary", {}), partial(self._change, SUMMARY_STREAM))

        process.runs[self] = None
        if session:
            session.closed.then(self._end_closing)
            session.finished.then(lambda: process.runs.pop(self, None))
            self._start_helpers(session, loop)

    @property
    def is_open(self) -> bool:
        return self._queue.refusal is None

    @property
    def writes(self) -> bool:
        return self._session is not None

    # Streams.

    def stream(self, parent: Stream, name: str, sinks: tuple[DeclaredSink, ...] | None) -> Stream:
        """Return the stream `name` below `parent`, and by default with its sinks."""
        with self._guard:
            path = self.check_subdirectory(parent, name, "the stream")
            if (stream := self._named.get(path)) is None:
                wanted = parent.sinks if sinks is None else sinks
                stream = self._named[path] = self.add_stream(path, wanted, self.root)
            elif sinks is not None and set(sinks) != set(stream.sinks):
                raise ValueError(f"the stream {name!r} already writes to {stream.sink_names}")
        return stream

    def add_stream(self, name: str, sinks: tuple[DeclaredSink, ...], root: Stream | None) -> Stream:
        """Several may share the directory `name`, if their files differ."""
        with self._guard:
            if self._members:
                self.root.check_open()
            files = {(name, sink.name) for sink in sinks}
            if shared := files & self._files:
                raise ValueError(f"{'/'.join(min(shared))} is already written by another sink")
            if (number := len(self._members)) >= MAX_STREAMS:
                raise ValueError(f"a run has at most {MAX_STREAMS - 1:,} streams")
            to = Destination(self._queue, self._overload, self._session)
            first_step, totals = self._counters.get(name, 0), self._totals.get(name, {})
            stream = Stream(to, number, name, sinks, first_step, totals, root)
            self._members.append(stream)  # First: a number is never declared twice.
            if self._session and number:
                self._session.declare(number, name, *_declared(sinks))
            self._files |= files
            for row in [row for row in self._owed if row.stream == name]:
                write_owed(stream, row)
                self._owed.remove(row)
            return stream

    def check_subdirectory(self, parent: Stream, name: str, what: str) -> str:
        """Return the path of `name` below `parent`, if a directory can be made there."""
        parent.check_open()
        parts = [*filter(None, parent.name.split("/")), *check_relative_path(name, what).split("/")]
        for depth, part in enumerate(parts):
            if ("/".join(parts[:depth]), part) in self._files or (
                not depth and (part in self._taken_names or _CONFIG_NAME.fullmatch(part))
            ):
                raise ValueError(f"{what} {name!r} is taken: {part!r} is a file, or another run")
        return check_relative_path("/".join(parts), what)

    def directory_of(self, stream: Stream) -> Path | None:
        """Return it as given, unless it or the working directory has moved. It blocks."""
        if self._session is None or self.directory is None:
            return None
        found = self._session.claim.find(stream.name)
        return (self.directory if found == self.directory.absolute() else found) / stream.name

    def plan_artifact(self, stream: Stream, key: str, ext: str, label: Any, save: Any) -> Artifact:
        on_saved = self._session.note_artifact if self._session else lambda path: None
        return Artifact(stream, partial(self.directory_of, stream), on_saved, key, ext, label, save)

    def alog(self, stream: Stream, values: Any, step: Any) -> Coroutine[Any, Any, None]:
        return wait_for_arrival(start_logging(stream, self._arrivals, self.root, values, step))

    def update_config(self, values: records.Row) -> None:
        self._change(CONFIG_STREAM, {"set": values})

    def _change(self, name: str, change: records.Row) -> None:
        stream = self._own_stream(name)
        stream.write([rows.pack(change, None, 1, stream.max_row_bytes)])

    def _own_stream(self, name: str) -> Stream:
        return self.stream(self.root, name, check_sinks("jsonl", self.settings.writer))

    # Waiting.

    def arrivals(self) -> Promise[None] | None:
        """Return what to wait for first, if rows of `alog` are not in the queue yet."""
        return in_background(self._arrivals.wait) if self._arrivals.waiting else None

    def stats(self) -> Stats:
        written, written_rows = self._session.written() if self._session else (0, 0)
        accepted, accepted_rows = self._queue.accepted()
        return Stats(accepted_rows, written_rows, self._overload.dropped, accepted - written)

    def flush(self, durable: bool, loop: Any = None) -> Promise[Any]:
        """After a close that failed, this waits for the rows that it left."""
        if self._is_inherited:
            raise StorageClosedError(_INHERITED)
        if self._session is None or self._session.finished.is_done:
            return done(None)
        return self._session.flush(durable, loop)

    def room(self) -> Promise[Any] | None:
        """Return what to wait for if the backlog is high."""
        self.root.check_open()
        high = _HIGH_BACKLOG * self.settings.max_pending_bytes
        if self._session and self._session.backlog_bytes() > high:
            return self._session.flush_backlog()
        return None

    def start_checkpoint(self) -> tuple[Callable[[Any], Mark], Promise[Any]]:
        """Return how to make the mark from the promised places. None for those means: try again."""
        outcome = "stale"
        while outcome == "stale":
            (position, _), (counters, totals) = self._queue.accepted(), self._snapshot()
            find_owed = self._arrivals.owed_at(position) if self._arrivals.waiting else None
            outcome = self._queue.mark(position)
        self.root.check_open()
        make = partial(make_mark, self._id, counters, totals)
        if self._session is None:
            return make, done({"files": {}})
        if outcome == "full":
            raise self._session.write_error(f"{self.directory}: no room in the queue for a mark")
        flushing, unopened = self._session.checkpoint(position + records.HEAD.size), self._owed[:]
        if not (find_owed or unopened):
            return make, flushing

        def with_owed_rows() -> dict[str, Any] | None:
            owed, places = find_owed() if find_owed else [], flushing.result()
            if owed is None or places is None:
                return None
            self.flush(durable=True).result()
            return {**places, "owed": pack_owed(unopened + owed)}

        return make, in_background(with_owed_rows)

    # Ending.

    def start_closing(self) -> None:
        """Every step can be repeated, so an interrupted close is finished by the next one."""
        try:
            self._close()
        except BaseException:
            self._close()
            raise

    def take_close_error(self) -> BaseException | None:
        """Return why the close failed, to the first who asks."""
        error = None if self._is_close_reported else self.closed.error
        self._is_close_reported = True
        return error

    def leave_to_parent(self) -> None:
        """In a forked child. A run that writes nothing can go on accepting rows there."""
        self._guard = threading.RLock()  # Another thread may have held these at the fork.
        self._arrivals = Arrivals(self.settings.stall_timeout)
        self.summary.lock = threading.RLock()
        for stream in self._members:
            stream.aggregates.lock = threading.RLock()
        if self._session:
            self._is_inherited = True
            self._queue.refuse(_INHERITED)
            self.closed = done(None)
            del process.runs[self]

    def _close(self) -> None:
        if self.closed.is_done:
            return
        while self.before_closing:
            self.before_closing.pop()()
        with self._guard:
            self._queue.refuse(
                f"The storage of {self.directory} is closed, so nothing was logged. "
                "To go on with the run, open a new EventStorage there."
            )
        for stream in self._members:
            if stream.appender.pending:
                stream.write_pending(urgency="closing")
        ending: Promise[Ending] = done({})
        if self._session:
            ending = self.attempt.ending(self._session.claim.open_exit_file)
        self._arrivals.end(lambda: ending.then(partial(self._close_session, ending)))

    def _close_session(self, ending: Promise[Ending]) -> None:
        if self._session:
            self._session.close(self._snapshot()[1], ending.result())
        else:
            process.runs.pop(self, None)
            self.closed.settle()

    def _end_closing(self) -> None:
        assert self._session
        for stop in self._stop_helpers:
            stop()
        if dropped := self._overload.dropped:
            warn(f"{self._session.directory}: {dropped:,} rows were dropped from a full queue.")
        self.closed.settle(error=self._session.closed.error)

    def _snapshot(self) -> tuple[dict[str, int], dict[str, dict[str, float]]]:
        named = self._named.copy().items()
        counters = self._counters | {name: stream.appender.iter for name, stream in named}
        totals = self._totals | {name: stream.aggregates.written_totals() for name, stream in named}
        return counters, totals

    def _start_helpers(self, session: Session, loop: Schedule | None) -> None:
        settings = self.settings
        if settings.monitor:
            health = self.stream(self.root, HEALTH_STREAM, None)
            self._stop_helpers.append(Monitor(loop, settings.flush_period, health, self.stats).stop)
        if settings.trace:
            self.spans = Spans(self._own_stream(TRACE_STREAM).appender.log, self._overload)
        if settings.console:
            from steptally.storage.console import Console  # It loads the sinks.

            self._stop_helpers.append(Console(self.root, session.latest, settings).finish)


def _start_session(
    settings: Settings, directory: Path, attempt: Attempt, check_wanted: Callable[[], None]
) -> Session:
    base = sys.modules.get("steptally.sinks.base")
    sink_classes: list[str] = base.imported_classes() if base else []
    has_own_sinks = any(not name.startswith("steptally.") for name in sink_classes)
    options = RunOptions(
        path=os.fsencode(directory),
        kind="run" if settings.shard is None else "shard",
        flush_period_s=settings.flush_period,
        stall_timeout_s=settings.stall_timeout,
        workers=settings.workers,
        config=settings.config,
        resume=settings.mark or settings.resume_step,
        sink_classes=sink_classes,
        import_path=[os.fsencode(entry) for entry in import_path() if has_own_sinks],
        want_latest=bool(settings.console),
        attempt=attempt.beginning(provenance=settings.provenance),
        process=name_this_process(),
        working_directory=_working_directory() if settings.provenance else None,
    )
    held, cap = claim(directory, settings.mark, settings.stall_timeout), settings.max_pending_bytes
    try:
        check_wanted()
        memory = reserve_memory(cap, for_a_process=settings.writer == "process")
        return Session(options, held, memory, cap, process.link(on_thread=memory.fd is None))
    except BaseException:
        held.close()
        raise


def _working_directory() -> bytes | None:
    with suppress(OSError):  # It may have been deleted.
        return os.getcwdb()
    return None


def _declared(sinks: tuple[DeclaredSink, ...]) -> tuple[list[tuple[str, bytes | str]], bool]:
    return [(sink.name, sink.source) for sink in sinks], any(sink.is_custom for sink in sinks)


def _starting_point(
    settings: Settings, found: dict[str, Any]
) -> tuple[dict[str, int], dict[str, dict[str, float]]]:
    """Return each stream's first step and running totals."""
    highest = found.get("highest_steps", {}).items()
    counters = {name: min(step + 1, MAX_STEP) for name, step in highest if step is not None}
    totals = found.get("totals", {})
    if mark := settings.mark:
        counters, totals = {"": mark["iter"], **mark["streams"]}, mark["totals"]
    for first_step in (settings.resume_step, settings.start_iter):
        if first_step is not None:
            counters[""] = first_step
    return counters, totals
