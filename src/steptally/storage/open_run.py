"""An open run: the streams that share one queue, one checkpoint and one close."""

import copy
import posixpath
import re
import threading
from collections.abc import Callable, Coroutine, Iterator, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

from steptally import core
from steptally.core import records
from steptally.errors import StorageClosedError
from steptally.schema import journal
from steptally.schema.layout import (
    ALERTS_STREAM,
    BUILT_IN_SINKS,
    CONFIG_STREAM,
    HEALTH_STREAM,
    JOURNAL_STREAM,
    MAX_ROW_BYTES,
    MAX_STREAMS,
    SUMMARY_STREAM,
    TRACE_STREAM,
    Row,
)
from steptally.schema.paths import check_relative_path
from steptally.storage import process
from steptally.storage.aggregates.timer import Spans
from steptally.storage.artifacts import PlannedArtifact
from steptally.storage.attempt import AttemptTracker, Ending
from steptally.storage.backlog import Overload, Stats
from steptally.storage.client.claim import (
    refuse_another_runs_mark,
    refuse_late_rank,
    was_idle,
)
from steptally.storage.client.run_client import RunClient, connect
from steptally.storage.devices import Arrivals, wait_for_arrival
from steptally.storage.ranks import is_a_later_ranks
from steptally.storage.resume.marks import Mark, make_mark, pack_pending
from steptally.storage.resume.start import Starts
from steptally.storage.settings import DeclaredSink, Settings, check_choice, check_sinks
from steptally.storage.stream import Destination, Stamps, Stream
from steptally.storage.values import as_text, rows
from steptally.util.background import Promise, Schedule, done, in_background
from steptally.util.masking import mask_message
from steptally.util.notices import warn

_CONFIG_NAME = re.compile(r"config(\.\d+)?\.json")
_HIGH_BACKLOG = 0.5
_MAX_TITLE_CHARS, _MAX_TEXT_CHARS = 200, 4000
_INHERITED = (
    "This storage belongs to the process that forked this one, so nothing was logged. "
    "Open one here, with a shard= of its own."
)


class OpenRun:
    """The root and the streams of one open storage, and all that they have in common.

    It makes the streams, keeps the hidden ones (the journal, the summary and the config's changes),
    takes checkpoints and closes. With no directory it has no client, and only counts rows.
    """

    def __init__(
        self,
        settings: Settings,
        directory: Path | None,
        attempt: AttemptTracker,
        loop: Schedule | None,
        check_wanted: Callable[[], None],
        *,
        is_departed: bool = False,
    ) -> None:
        """Open the run. Blocks; call it on a thread.

        `check_wanted` is called once the directory is claimed and before it changes, and may raise.
        With `is_departed`, this is the shard of a rank that is gone, opened only to be rewound.
        """
        self.settings = settings
        self.directory = directory  # As the user spelled it.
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
        self._may_lack_steps = is_departed

        cap, client = settings.max_pending_bytes, None
        found: dict[str, Any] = {}
        if directory is None:
            self._queue = core.Queue(None, cap, min(cap, MAX_ROW_BYTES), cap, None)
        else:
            path = directory.absolute()
            client = connect(settings, path, attempt, self._check_directory, check_wanted)
            found, self._queue = client.open(settings.sinks), client.queue
        self._client = client
        self._overload = Overload(f"{directory}: the queue", cap, settings.on_full)
        self._id: str | None = found.get("id")
        self._taken_names = set(found.get("taken_names", ()))
        self._starts = starts = Starts(settings, found, may_lack_steps=self._may_lack_steps)
        self.paths_in_use: dict[str, object] = dict.fromkeys(starts.paths)
        self.root = self._add_named("", settings.sinks, None)
        for note in starts.notes:
            self.note(*note)
        if starts.warning:
            url = directory and settings.mirror_of(directory.absolute())
            of_mirror = (
                f" The mirror {url} did not have them either. If that address is wrong, correct "
                "it, and resume in an empty directory."
            )
            warn(f"{directory} {starts.warning}{of_mirror if url else ''}")
        self.summary = RunSummary(found.get("summary", {}), partial(self._change, SUMMARY_STREAM))

        process.runs[self] = None
        if client:
            self._overload.on_drop = client.note_dropped
            client.closed.then(self._end_closing)
            client.finished.then(lambda: process.runs.pop(self, None))
            self._start_helpers(client, loop)

    @property
    def is_open(self) -> bool:
        return self._queue.refusal is None

    @property
    def writes(self) -> bool:
        return self._client is not None

    # Streams.

    def stream(self, parent: Stream, name: str, sinks: tuple[DeclaredSink, ...] | None) -> Stream:
        """Return the stream `name` below `parent`, and by default with its sinks."""
        with self._guard:
            path = self.check_subdirectory(parent, name, "the stream")
            if (stream := self._named.get(path)) is None:
                wanted = parent.sinks if sinks is None else sinks
                stream = self._add_named(path, wanted, self.root)
            elif sinks is not None and set(sinks) != set(stream.sinks):
                raise ValueError(f"the stream {name!r} already writes to {stream.sink_names}")
        return stream

    def add_stream(self, name: str, sinks: tuple[DeclaredSink, ...], root: Stream | None) -> Stream:
        """Add a stream in the directory `name`. Several may share one, if their files differ."""
        with self._guard:
            files = {(name, sink.name) for sink in sinks}
            if shared := files & self._files:
                raise ValueError(f"{'/'.join(min(shared))} is already written by another sink")
            if (number := len(self._members)) >= MAX_STREAMS:
                raise ValueError(f"a run has at most {MAX_STREAMS - 1:,} streams")
            to = Destination(self._queue, self._overload, self._client, self.note)
            stream = Stream(to, number, name, sinks, self._starts.of(name), root)
            self._members.append(stream)  # First: a number is never declared twice.
            if self._client and number:
                self._client.declare(number, name, sinks)
            self._files |= files
            return stream

    def _add_named(self, name: str, sinks: tuple[DeclaredSink, ...], root: Stream | None) -> Stream:
        """Add a stream that marks describe, and give it what the resumed mark had pending there."""
        stream = self.add_stream(name, sinks, root)
        if saved := self._starts.pending.get(name):
            stream.aggregates.restore(saved)
            for step, time, root_step, values in saved.get("rows", ()):  # Of a mark of version 0.1.
                record = rows.pack(values, step, None, stream.max_row_bytes)
                stream.write([record], Stamps(time, root_step), "closing")
        self._named[name] = stream
        self._starts.pending.pop(name, None)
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
        """Return its path as given, unless the run or the working directory has moved. Blocks."""
        if self._client is None or self.directory is None:
            return None
        found = self._client.claim.find(stream.name)
        return (self.directory if found == self.directory.absolute() else found) / stream.name

    def plan_artifact(
        self, stream: Stream, key: str, ext: str, label: Any, save: Any
    ) -> PlannedArtifact:
        return PlannedArtifact(self, stream, key, ext, label, save)

    def is_abandoned(self, stream: Stream, path: str) -> bool:
        """Say whether an artifact or a nested storage there is from after the resumed point."""
        has_rewound = self.settings.mark or self.settings.resume_step is not None
        return bool(has_rewound) and posixpath.join(stream.name, path) not in self.paths_in_use

    def note_path(self, stream: Stream, path: str, step: int) -> None:
        """Note an artifact or a nested storage that was made below a stream, at that step."""
        self.paths_in_use[path := posixpath.join(stream.name, path)] = None
        self.note(journal.path_note(path), step if stream is self.root else None)
        self.sync_later(path)

    def sync_later(self, path: str) -> None:
        """Have the next durable flush cover a file that the writer did not write."""
        if self._client:
            self._client.note_artifact(path)

    def alog(
        self, stream: Stream, values: Any, step: Any, root_step: Any
    ) -> Coroutine[Any, Any, None]:
        return wait_for_arrival(self._arrivals.start(stream, values, step, root_step))

    def update_config(self, values: Row) -> None:
        self._change(CONFIG_STREAM, {"set": values})

    def alert(self, title: str, text: str, level: str, step: int | None = None) -> None:
        if not (isinstance(title, str) and isinstance(text, str)):
            found = f"{type(title).__name__} and {type(text).__name__}"
            raise TypeError(f"an alert's title and text must be str, not {found}")
        if not title.strip():
            raise ValueError("an alert needs a title")
        row = {
            "level": check_choice(level, "level", "info", "warning", "error"),
            "title": _shortened(mask_message(as_text(title)), _MAX_TITLE_CHARS),
            "text": _shortened(mask_message(as_text(text)), _MAX_TEXT_CHARS),
        }
        self._change(ALERTS_STREAM, row, step)
        if self._client:
            self._client.wake()

    def outermost_folder(self) -> str | None:
        """Return the folder of the whole run: above any nesting, and above the shards."""
        if self.settings.outer_run or self._client is None:
            return self.settings.outer_run
        own = self._client.directory
        return str(own.parent if self.settings.shard else own)

    def _change(self, name: str, change: Row, step: int | None = None) -> None:
        self.root.check_open()
        stream = self._hidden_stream(name)
        record = rows.pack(change, None, 1, stream.max_row_bytes)
        # A result comes after its step's `log`, so it stays at the counter, as `put` does.
        stream.write([record], Stamps(None, self.root.appender.iter if step is None else step))

    def note(self, note: journal.Note, root_step: int | None) -> None:
        """Add to the journal. A note follows an accepted row, so it is never refused."""
        if self._client and not self._is_inherited:
            stream = self._hidden_stream(JOURNAL_STREAM)
            record = records.pack(records.ROW, note, None, 1)
            stream.write([record], Stamps(None, root_step), "closing")

    def _hidden_stream(self, name: str) -> Stream:
        if name not in self._named:
            with self._guard:
                if name not in self._named:
                    self._add_named(name, check_sinks("jsonl", self.settings.writer), self.root)
        return self._named[name]

    # Waiting.

    def arrivals(self) -> Promise[None] | None:
        """Return what to wait for first, if rows of `alog` are not in the queue yet."""
        return self._arrivals.wait()

    def stats(self) -> Stats:
        written, written_rows = self._client.written() if self._client else (0, 0)
        accepted, accepted_rows = self._queue.accepted()
        accepted_rows -= self._arrivals.failures
        return Stats(accepted_rows, written_rows, self._overload.dropped, accepted - written)

    def flush(self, durable: bool, loop: Any = None) -> Promise[Any]:
        """Promise that the rows so far are written, even those that a failed close has left."""
        if self._is_inherited:
            raise StorageClosedError(_INHERITED)
        if self._client is None or self._client.finished.is_done:
            return done(None)
        return self._client.flush(durable, loop)

    def room(self) -> Promise[Any] | None:
        """Return what to wait for if the backlog is high."""
        self.root.check_open()
        high = _HIGH_BACKLOG * self.settings.max_pending_bytes
        if self._client and self._client.backlog_bytes() > high:
            return self._client.flush_backlog()
        return None

    def start_checkpoint(self) -> tuple[Callable[[Any], Mark], Promise[Any]]:
        """Return a function that makes the mark, and a promise of the files' places to give it.

        If the promise gives None, the checkpoint must be started again.
        """
        outcome = "stale"
        while outcome == "stale":
            (position, _), state = self._queue.accepted(), self._snapshot()
            outcome = self._queue.mark(position)
        self.root.check_open()
        client, pending = self._client, state["pending"]
        if outcome == "full" and client:
            raise client.write_error(f"{self.directory}: no room in the queue for a mark")
        arrivals, state["pending"] = self.arrivals(), ""

        def ask() -> Promise[Any]:
            return (
                client.checkpoint(position + records.HEAD.size) if client else done({"files": {}})
            )

        def ask_when_ready() -> Any:
            state["pending"] = pack_pending(pending)
            if arrivals:
                arrivals.result()
            return ask().result()

        asking = in_background(ask_when_ready) if arrivals or pending else ask()
        return partial(make_mark, state), asking

    # Ending.

    def start_closing(self) -> None:
        """Begin what `closed` promises. Every step can be repeated after an interrupt."""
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
        """In a forked child, refuse further rows, unless the run writes nothing anyway."""
        self._guard = threading.RLock()  # Another thread may have held these at the fork.
        self._arrivals = Arrivals(self.settings.stall_timeout)
        self.summary.lock = threading.RLock()
        for stream in self._members:
            stream.aggregates.lock = threading.RLock()
        if self._client:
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
            for name, saved in self._starts.pending.copy().items():  # Or these would be lost.
                self._add_named(name, check_sinks(saved["sinks"], self.settings.writer), self.root)
        for stream in self._members:
            stream.aggregates.locked(stream.aggregates.catch_up)
            if stream.appender.pending:
                stream.write_pending("closing")
        ending: Promise[Ending] = done({})
        if self._client:
            ending = self.attempt.ending(self._client.claim.open_exit_file)
        self._arrivals.end(lambda: ending.then(partial(self._close_client, ending)))

    def _close_client(self, ending: Promise[Ending]) -> None:
        if self._client:
            lost = {"dropped": self._overload.dropped} if self._overload.dropped else {}
            self._client.close(self._snapshot()["totals"], ending.result() | lost)
        else:
            process.runs.pop(self, None)
            self.closed.settle()

    def _end_closing(self) -> None:
        assert self._client
        for stop in self._stop_helpers:
            stop()
        if dropped := self._overload.dropped:
            warn(f"{self._client.directory}: {dropped:,} rows were dropped from a full queue.")
        self.closed.settle(error=self._client.closed.error)

    def _snapshot(self) -> dict[str, Any]:
        """Return the caller's part of a mark, with what is pending still unpacked."""
        starts = self._starts
        counters, totals = starts.counters.copy(), starts.totals.copy()
        pending, named = starts.pending.copy(), self._named.copy()
        ended = starts.ended - named.keys()
        for name, stream in named.items():
            with stream.aggregates.lock:
                counters[name], totals[name] = stream.appender.iter, stream.aggregates.totals.copy()
                saved = stream.aggregates.save() if stream.appender.pending else None
            if stream.open_step > counters[name]:
                ended.add(name)
            if saved:
                built_in = [sink.source for sink in stream.sinks if sink.source in BUILT_IN_SINKS]
                pending[name] = saved | {"sinks": built_in or ["jsonl"]}
        return {
            "run": self._id,
            "shard": self.settings.shard or "",
            "iter": counters.pop(""),
            "streams": counters,
            "ended": sorted(ended),
            "totals": totals,
            "has_gap": starts.has_gap,
            "pending": pending,
        }

    def _check_directory(self, directory: Any) -> None:
        """Refuse a directory that is not ours to write. It is as the last attempt left it."""
        shard, rank = self.settings.shard, self.settings.rank
        if self.settings.mark:
            refuse_another_runs_mark(directory, self.settings.mark)
        if shard is None and rank and (rank.job_size or 1) > 1:
            refuse_late_rank(directory, rank)
        if is_a_later_ranks(shard) and self.settings.resume_step:
            self._may_lack_steps |= was_idle(directory)

    def _start_helpers(self, client: RunClient, loop: Schedule | None) -> None:
        settings = self.settings
        if settings.monitor:
            from steptally.storage.monitor import Monitor  # It loads psutil.

            health = self.stream(self.root, HEALTH_STREAM, None)
            monitor = Monitor(loop, settings.flush_period, health, self.stats)
            self.before_closing.append(monitor.report_last_block)
            self._stop_helpers.append(monitor.stop)
        if settings.trace:
            self.spans = Spans(self._hidden_stream(TRACE_STREAM).appender.log, self._overload)
        if settings.console:
            from steptally.storage.console import Console  # It loads the sinks.

            self._stop_helpers.append(Console(self.root, client.latest, settings).finish)


class RunSummary(MutableMapping[str, Any]):
    """A run's final results. Each change is a row, so it is flushed, kept and rewound as rows are.

    It gives out copies, since a change inside a value would never reach the run.
    """

    def __init__(self, earlier: Row, write: Callable[[Row], None]) -> None:
        self.lock = threading.RLock()  # So that the rows are in the order of the changes.
        self._values = earlier
        self._write = write

    def __repr__(self) -> str:
        return f"<Summary {self._values!r}>"

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._values))

    def __getitem__(self, key: str) -> Any:
        return copy.deepcopy(self._values[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        with self.lock:
            if key not in self._values:
                raise KeyError(key)
            self._write({"remove": key})
            del self._values[key]

    def update(self, values: Any = (), /, **more: Any) -> None:
        """Set every value, or none if one is refused."""
        if plain := _as_stored(rows.freeze_row(dict(values, **more), "", MAX_ROW_BYTES)):
            with self.lock:
                self._write({"set": plain})
                self._values |= plain


def _shortened(text: str, limit: int) -> str:
    """Keep both ends, since a traceback's cause comes last."""
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[5 - limit // 2 :]}"


def _as_stored(row: Row) -> Row:
    """Return a copy, with arrays as the lists that a reopen finds."""
    record = rows.pack(row, None, None, MAX_ROW_BYTES)
    head = records.Head(record.size, len(record.parts[0]), 1, 0, record.kind, False, 0, 0.0, 0)
    return records.unpack_values(head, record.body())
