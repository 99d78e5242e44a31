"""`EventStorage`: its life, its streams, and waiting for its files."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from steptally.background import Schedule, done, in_background, running_loop, wait, wait_shielded
from steptally.errors import SteptallyError, StorageClosedError
from steptally.sinks import Sink
from steptally.storage import context
from steptally.storage import settings as checks
from steptally.storage.family import Family
from steptally.storage.intake import OnFull
from steptally.storage.marks import Mark, check_mark
from steptally.storage.notices import warn
from steptally.storage.recording import Recording
from steptally.storage.session import Session, Stats
from steptally.storage.settings import PickledSink, Settings
from steptally.storage.values import check_step

Sinks = Iterable[str | Sink]


class EventStorage(Recording):
    """Logs rows to a run directory, and leaves the writing to another process."""

    output_dir: Path | None

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = "runs",
        start_iter: int | None = None,
        flush_period: float = 1.0,
        *,
        sinks: Sinks = ("jsonl", "csv", "tensorboard"),
        config: Any = None,
        resume: Mapping[str, Any] | int | None = None,
        shard: str | int | None = None,
        nested: bool = True,
        on_full: OnFull = "wait",
        max_pending_bytes: int = 256 << 20,
        workers: int | None = None,
        writer: Literal["process", "thread"] | None = None,
        console: bool | Iterable[str] | None = None,
        total_steps: int | None = None,
        monitor: bool = False,
        stall_timeout: float = 60.0,
    ) -> None:
        checks.check_interpreter()
        host = checks.check_choice(writer, "writer", None, "process", "thread")
        host = host or ("thread" if sys.platform == "win32" else "process")
        is_mark = isinstance(resume, Mapping)
        settings = Settings(
            start_iter=None if start_iter is None else check_step(start_iter, "start_iter"),
            flush_period=checks.check_seconds(flush_period, "flush_period"),
            sinks=checks.check_sinks(sinks, host),
            config=checks.check_config(config),
            mark=check_mark(resume) if isinstance(resume, Mapping) else None,
            resume_step=None if resume is None or is_mark else check_step(resume, "resume"),
            shard=checks.check_shard(shard),
            nested=checks.check_choice(nested, "nested", True, False),
            on_full=checks.check_choice(on_full, "on_full", "wait", "drop", "raise"),
            max_pending_bytes=checks.check_pending_bytes(max_pending_bytes),
            workers=checks.check_workers(workers),
            writer=host,
            console=checks.check_console(console),
            total_steps=(
                None if total_steps is None else checks.check_count(total_steps, "total_steps", 0)
            ),
            monitor=checks.check_choice(monitor, "monitor", True, False),
            stall_timeout=checks.check_seconds(stall_timeout, "stall_timeout"),
        )
        self._set_up(settings, checks.check_output_dir(output_dir))

    def _set_up(self, settings: Settings, given_dir: str | None) -> None:
        super().__init__()
        self.output_dir = None if given_dir is None else Path(given_dir)
        self._counter.iter = settings.start_iter or 0
        self._settings = settings
        self._given_dir = given_dir
        self._name = ""
        self._sinks: tuple[PickledSink, ...] = ()
        self._family: Family | None = None
        self._opening: Future[None] | None = None
        self._closing: Future[Any] | None = None
        self._is_nested = False

    def __repr__(self) -> str:
        path = None if self.output_dir is None else str(self.output_dir)
        return (
            f"<EventStorage {path!r}, iter={self.iter}, {'open' if self._is_open else 'not open'}>"
        )

    def __reduce__(self) -> Any:
        raise TypeError(
            "An EventStorage cannot be copied or sent to another process. Open one there, with a "
            "shard= of its own."
        )

    @property
    def writable(self) -> bool:
        """Whether rows logged now will reach files."""
        return self._is_open and self._session is not None

    @property
    def _is_open(self) -> bool:
        return self._intake.refusal is None

    @property
    def _session(self) -> Session | None:
        return self._family.session if self._family else None

    @property
    def _is_stream(self) -> bool:
        return self._family is not None and self._family.root is not self

    # Life.

    def open(self) -> Self:
        """Open the run, blocking until it is ready. Opening an open storage does nothing."""
        return self._open_sync(None)

    async def aopen(self) -> Self:
        """Open the run without blocking the event loop."""
        return await self._open_async(None)

    def close(self) -> None:
        """Write everything, pending values included, and release the directory."""
        is_first = self._closing is None
        if (error := self._start_closing().exception()) and is_first:
            raise error

    async def aclose(self) -> None:
        """Like `close`, without blocking the event loop. A cancellation waits for it."""
        is_first = self._closing is None
        with suppress(*() if is_first else (SteptallyError,)):
            await wait_shielded(self._start_closing())

    def __enter__(self) -> Self:
        self._open_sync(self._parent())
        context.entered.set((*context.entered.get(), self))
        return self

    async def __aenter__(self) -> Self:
        await self._open_async(self._parent())
        context.entered.set((*context.entered.get(), self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._leaving(error):
            self.close()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._leaving(error):
            await self.aclose()

    @contextmanager
    def _leaving(self, users_error: BaseException | None) -> Iterator[None]:
        context.entered.set(tuple(other for other in context.entered.get() if other is not self))
        try:
            yield
        except SteptallyError as error:
            if users_error is None:
                raise
            warn(str(error))  # The user's own exception comes out unchanged.

    def _parent(self) -> "EventStorage | None":
        name = self._given_dir
        is_bare = (
            name is not None and name == os.path.basename(name) and name not in (".", "..", "~")
        )
        can_nest = is_bare and self._settings.nested and not self._is_open
        return context.innermost() if can_nest else None

    def _open_sync(self, parent: "EventStorage | None") -> Self:
        with self._opening_inside(parent) as opening:
            opening.result()
        return self

    async def _open_async(self, parent: "EventStorage | None") -> Self:
        with self._opening_inside(parent) as opening:
            await wait(opening)
        return self

    @contextmanager
    def _opening_inside(self, parent: "EventStorage | None") -> Iterator[Future[None]]:
        if self._is_open or self._closing is not None or self._is_stream:
            self._intake.check_open()
            yield done(None)
            return
        if self._opening is None or self._opening.done():
            name = ""
            if parent is not None:
                key = parent.full_key(self._given_dir or "")
                name = f"{self._given_dir}_{parent.iter}"
            self._opening = in_background(partial(self._open, parent, name, running_loop()))
        opening = self._opening
        try:
            yield opening
        except BaseException:
            # Cancelled or interrupted: the open goes on in its thread, and nobody would close it.
            opening.add_done_callback(lambda _: opening.exception() or self._start_closing())
            raise
        if parent is not None and self.output_dir is not None:
            parent._put_frozen({key: str(self.output_dir)}, None)

    def _open(self, parent: "EventStorage | None", name: str, loop: Schedule | None) -> None:
        directory = None if self._given_dir is None else Path(self._given_dir).expanduser()
        if parent is not None:
            above = parent._artifact_directory()
            directory = None if above is None else above / name
        if directory is not None and self._settings.shard is not None:
            directory /= self._settings.shard
        family = Family(self, self._settings, directory)
        self.output_dir, self._is_nested = directory, parent is not None
        family.enrol(self, "", self._settings.sinks)
        context.open_roots[self] = None
        family.start_helpers(loop)

    def _start_closing(self) -> Future[Any]:
        if self._family is None:
            return done(None)
        if self._is_stream:
            if self._is_open:
                self._write_pending()
            return done(None)
        with self._family.guard:
            if self._closing is None:
                context.open_roots.pop(self, None)
                self._closing = self._family.close(
                    f"The storage of {self.output_dir} is closed, so nothing was logged. "
                    "To go on with the run, open a new EventStorage there."
                )
            return self._closing

    def _disown(self, reason: str) -> None:
        """In a forked child. A storage that writes nothing can go on accepting rows there."""
        if self._family and self._family.session:
            self._closing = done(None)
            self._family.guard = threading.RLock()
            self._family.refuse(reason)
            context.open_roots.pop(self, None)

    # Rows and streams.

    def step(self, flush: bool = False) -> None:
        """Write the pending row, if it holds anything, and advance `iter`.

        `flush=True` waits for the write; on an event loop's thread it only wakes the writer.
        """
        if self._pending:
            self._write_pending(None, 1)
        else:
            self._intake.check_open()
            self._counter.iter += 1
        if flush and (session := self._session):
            if running_loop():
                session.wake()
            else:
                self.flush_history()

    def stream(self, name: str, sinks: Sinks | None = None) -> "EventStorage":
        """Return the storage in the subdirectory `name`, which has a step counter of its own."""
        family = self._open_family()
        path = f"{self._name}/{name}" if self._name else name
        if sinks is None and isinstance(name, str) and (known := family.streams.get(path)):
            return known
        wanted = self._sinks if sinks is None else checks.check_sinks(sinks, self._settings.writer)
        with family.guard:
            path = family.check_subdirectory(self._name, name, "the stream")
            if (stream := family.streams.get(path)) is None:
                stream = self._new_member(path, wanted)
                stream._root_counter = family.root._counter
                family.streams[path] = stream
            elif sinks is not None and set(wanted) != set(stream._sinks):
                raise ValueError(f"the stream {name!r} already writes to {stream._sink_names}")
        return stream

    def _outlet(self, directory: str, sinks: Sinks) -> "EventStorage":
        """For adapters: a storage whose rows go to these sinks alone, and carry no `_root_iter`.

        Several can share a directory: "", or one below the root.
        """
        if directory:
            directory = self._open_family().check_subdirectory("", directory, "the directory")
        return self._new_member(directory, checks.check_sinks(sinks, self._settings.writer))

    def _new_member(self, name: str, sinks: tuple[PickledSink, ...]) -> "EventStorage":
        family = self._open_family()
        member = EventStorage.__new__(EventStorage)
        root_dir = family.root.output_dir
        member._set_up(self._settings, None if root_dir is None else str(root_dir / name))
        family.enrol(member, name, sinks)
        return member

    def _open_family(self) -> Family:
        self._intake.check_open()
        assert self._family
        return self._family

    def _check_subdirectory(self, name: str, what: str) -> None:
        self._open_family().check_subdirectory(self._name, name, what)

    def _artifact_directory(self) -> Path | None:
        if self._session is None or self.output_dir is None:
            return None
        absolute = self._session.directory / self._name
        # As given, unless the working directory has changed since the open.
        return self.output_dir if self.output_dir.absolute() == absolute else absolute

    def _artifact_saved(self, path: str) -> None:
        if self._session:
            self._session.artifacts.append(os.fsencode(Path(path).absolute()))

    # Waiting.

    def stats(self) -> Stats:
        """Return the counts of rows for the whole run: the root and its streams."""
        return self._family.stats() if self._family else Stats(0, 0, 0, 0)

    async def flush(self, durable: bool = True) -> None:
        """Wait until every row accepted so far is in every file, and fsynced if `durable`."""
        await wait(self._start_flush(durable))

    def flush_history(self, durable: bool = False) -> None:
        """Like `flush`, but blocking."""
        self._start_flush(durable).result()

    async def drain(self) -> None:
        """Return at once, unless the backlog is high: then wait for room."""
        if (session := self._open_family().session) and (room := session.room()):
            await wait(room)

    async def checkpoint(self) -> Mark:
        """Flush durably, and return a JSON-able mark for `resume=`."""
        family, files = self._open_family(), None
        while files is None:
            snapshot, flushing = family.start_checkpoint()
            files = await wait(flushing)
        return family.mark(snapshot, files)

    def checkpoint_sync(self) -> Mark:
        """Like `checkpoint`, but blocking."""
        family, files = self._open_family(), None
        while files is None:
            snapshot, flushing = family.start_checkpoint()
            files = flushing.result()
        return family.mark(snapshot, files)

    def _start_flush(self, durable: bool) -> Future[Any]:
        # After a close that failed, a flush waits for the rows that it left.
        if self._family is None:
            raise StorageClosedError(self._intake.refusal)
        return self._session.flush(bool(durable)) if self._session else done(None)
