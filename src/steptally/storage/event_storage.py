"""`EventStorage`: the public face of a stream, and of the run that it belongs to.

What it imports is what `import steptally` costs. The rest is loaded by the first open.
"""

import contextvars
import os
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, overload

from steptally.core import COMPILED
from steptally.errors import NoStorageError, SteptallyError, StorageBusyError, StorageClosedError
from steptally.storage import process  # noqa: F401  It registers the close at exit.
from steptally.storage import settings as checks
from steptally.storage.aggregates import PLAIN, Options, check_options
from steptally.storage.aggregates.timer import Timer
from steptally.storage.opener import Opener
from steptally.storage.ranks import is_daemon
from steptally.storage.resume.marks import Mark, check_mark
from steptally.storage.settings import OnFull, Settings
from steptally.storage.values import check_key, check_step, recipes
from steptally.storage.values.plain_config import check_config
from steptally.util.background import (
    Promise,
    asyncio_loop,
    done,
    in_background,
    wait,
    wait_shielded,
)
from steptally.util.notices import warn
from steptally.util.urls import check_notify

if TYPE_CHECKING:
    from steptally.formats.sink import Sink
    from steptally.storage.backlog import Stats
    from steptally.storage.open_run import OpenRun
    from steptally.storage.stream import Stream

Sinks = Iterable["str | Sink"]
SaveFunc = Callable[[str], object]

_NOT_OPEN = "This storage is not open, so nothing was logged. Use `async with`, `with` or open()."


class _Entered(NamedTuple):
    """A storage whose `with` block the present task is in."""

    storage: "EventStorage"
    run: "OpenRun"
    stream: "Stream"


_entered: ContextVar[tuple[_Entered, ...]] = ContextVar("steptally_entered", default=())
_top_level: dict["EventStorage", "OpenRun"] = {}


class EventStorage:
    """Logs rows to a run directory, and leaves the writing to another process.

    The constructor only checks its arguments. Open the storage with `with`, `async with` or
    `open()`. Each of its streams is an `EventStorage` too, which shares its checkpoints and close.
    """

    output_dir: Path | None

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = "runs",
        start_iter: int | None = None,
        flush_period: float = 1.0,
        *,
        sinks: Sinks = ("jsonl", "csv", "tensorboard"),
        config: Any = None,
        resume: Mapping[str, Any] | int | bool | None = None,
        shard: str | int | None = None,
        nested: bool = True,
        on_full: OnFull = "wait",
        max_pending_bytes: int = 256 << 20,
        workers: int | None = None,
        writer: Literal["process", "thread"] | None = None,
        console: bool | Iterable[str] | None = None,
        total_steps: int | None = None,
        monitor: bool = False,
        trace: bool = False,
        provenance: bool = True,
        stall_timeout: float = 60.0,
        notify: str | Iterable[str] | None = None,
        hung_after: float | None = None,
        mirror: str | None = None,
        mirror_period: float = 30.0,
    ) -> None:
        checks.check_interpreter()
        host = checks.check_choice(writer, "writer", None, "process", "thread")
        host = host or ("thread" if sys.platform == "win32" else "process")
        shard, rank = checks.check_shard(shard)
        is_step = not isinstance(resume, Mapping | bool | None)
        urls = check_notify(notify)  # Before the config, in which they are masked.
        settings = Settings(
            start_iter=None if start_iter is None else check_step(start_iter, "start_iter"),
            flush_period=checks.check_seconds(flush_period, "flush_period"),
            sinks=checks.check_sinks(sinks, host),
            config=check_config(config),
            mark=check_mark(resume) if isinstance(resume, Mapping) else None,
            resume_step=check_step(resume, "resume") if is_step else None,
            goes_on=resume is True,
            shard=shard,
            rank=rank,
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
            trace=checks.check_choice(trace, "trace", True, False),
            provenance=checks.check_choice(provenance, "provenance", True, False),
            stall_timeout=checks.check_seconds(stall_timeout, "stall_timeout"),
            notify=urls,
            hung_after=(
                None if hung_after is None else checks.check_seconds(hung_after, "hung_after")
            ),
            mirror=checks.check_mirror(mirror, output_dir),
            mirror_period=checks.check_seconds(mirror_period, "mirror_period"),
            is_helper=shard is not None and is_daemon(),
        )
        self._set_up(settings, checks.check_output_dir(output_dir))

    def _set_up(self, settings: Settings, given_dir: str | None) -> None:
        self.output_dir = None if given_dir is None else Path(given_dir)
        self._settings = settings
        self._given_dir = given_dir
        self._opener: Opener | None = None
        # The open sets this, and a close leaves it.
        self._run_and_stream: tuple[OpenRun, Stream] | None = None
        self._stream_storages: dict[str, EventStorage] = {}  # By directory, for the whole run.
        self._prefix: ContextVar[str] = ContextVar("steptally_scope", default="")
        self._is_scoped = False

    def _adopt(self, run: "OpenRun", stream: "Stream") -> None:
        if self._is_scoped:
            stream.appender.get_prefix = self._prefix.get
        self._run_and_stream = run, stream
        # A Python frame would cost as much as the call. What a subclass overrides stays its own.
        for name in _SHORTCUTS if COMPILED else ():
            if getattr(type(self), name) is _METHODS[name]:
                vars(self).setdefault(name, getattr(stream.appender, name))

    @property
    def _open_run(self) -> "OpenRun":
        if self._run_and_stream is None:
            raise StorageClosedError(_NOT_OPEN)
        return self._run_and_stream[0]

    @property
    def _own_stream(self) -> "Stream":
        if self._run_and_stream is None:
            raise StorageClosedError(_NOT_OPEN)
        return self._run_and_stream[1]

    @property
    def _is_open(self) -> bool:
        return self._run_and_stream is not None and self._run_and_stream[0].is_open

    @property
    def _is_root(self) -> bool:
        return self._run_and_stream is not None and self._own_stream is self._open_run.root

    @property
    def writable(self) -> bool:
        """Whether rows logged now will reach files."""
        return self._is_open and self._open_run.writes

    def __repr__(self) -> str:
        path = None if self.output_dir is None else str(self.output_dir)
        state = "open" if self._is_open else "not open"
        return f"<EventStorage {path!r}, iter={self.iter}, {state}>"

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds this storage logs to the same run."""
        return self

    def __reduce__(self) -> Any:
        raise TypeError(
            "An EventStorage cannot be copied or sent to another process. Open one there, with a "
            "shard= of its own."
        )

    # Opening and closing.

    def open(self) -> Self:
        """Open the run, blocking until it is ready. Opening an open storage does nothing."""
        return self._open_sync(None)

    async def aopen(self) -> Self:
        """Open the run without blocking the event loop."""
        return await self._open_async(None)

    def close(self) -> None:
        """Write everything, pending values included, and release the directory.

        A second close does nothing. On a stream, it only writes the pending row.
        """
        self._start_closing().wait()
        self._raise_close_error()

    async def aclose(self) -> None:
        """Like `close`, without blocking the event loop. A cancellation waits for it."""
        with suppress(SteptallyError):
            await wait_shielded(self._start_closing())
        self._raise_close_error()

    def __enter__(self) -> Self:
        self._open_sync(self._parent())
        _entered.set((*_entered.get(), _Entered(self, self._open_run, self._own_stream)))
        return self

    async def __aenter__(self) -> Self:
        await self._open_async(self._parent())
        _entered.set((*_entered.get(), _Entered(self, self._open_run, self._own_stream)))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._leaving(error):
            self.close()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._leaving(error):
            await self.aclose()

    @contextmanager
    def _leaving(self, users_error: BaseException | None) -> Iterator[None]:
        _entered.set(tuple(entry for entry in _entered.get() if entry.storage is not self))
        if self._is_root:
            self._open_run.attempt.end_by(users_error)
        try:
            yield
        except SteptallyError as error:
            if users_error is None:
                raise
            warn(str(error))  # The user's own exception comes out unchanged.

    def _parent(self) -> _Entered | None:
        """Return the storage to nest in: the innermost one, if our directory is a bare name."""
        name = self._given_dir or "."
        is_bare = name == os.path.basename(name) and name not in (".", "..", "~")
        return _innermost() if is_bare and self._settings.nested else None

    def _open_sync(self, parent: _Entered | None) -> Self:
        if opener := self._opener_inside(parent):
            waiter = object()
            try:
                self._finish_opening(opener.join(waiter).result(), parent)
            finally:
                opener.leave(waiter, is_adopted=self._run_and_stream is not None)
        return self

    async def _open_async(self, parent: _Entered | None) -> Self:
        if opener := self._opener_inside(parent):
            waiter = object()
            try:
                self._finish_opening(await wait(opener.join(waiter)), parent)
            finally:
                opener.leave(waiter, is_adopted=self._run_and_stream is not None)
        return self

    def _opener_inside(self, parent: _Entered | None) -> Opener | None:
        """Return the opener to wait for, or None if the storage is open already."""
        if self._run_and_stream is not None:
            self._own_stream.check_open()
            return None
        if self._opener is None or not self._opener.waiters:
            directory = Path(self._given_dir) if self._given_dir else None
            settings, inside = self._settings, None
            if parent is not None:
                parent.stream.full_key(self._given_dir or "")
                directory = Path(f"{directory}_{parent.storage.iter}")
                inside = parent.run, parent.stream
                settings = settings._replace(outer_run=parent.run.outermost_folder())
                is_abandoned = parent.run.is_abandoned(parent.stream, directory.name)
                if is_abandoned and settings.resume is None:
                    settings = settings._replace(resume_step=0)
            self._opener = Opener(settings, directory, inside)
        elif parent is not None:
            raise StorageBusyError(
                f"The nested storage {self._given_dir!r} is being entered by another task. Nothing "
                "was changed; enter it once, outside those tasks, or give each its own."
            )
        return self._opener

    def _finish_opening(self, run: "OpenRun", parent: _Entered | None) -> None:
        self.output_dir = run.directory
        if parent is not None and run.directory is not None:
            parent.stream.put(self._given_dir or "", str(run.directory))
            name = (run.directory.parent if self._settings.shard else run.directory).name
            parent.run.note_path(parent.stream, name, parent.storage.iter)
        if parent is None and self._stands_for_the_process():
            _top_level[self] = run
        self._adopt(run, run.root)

    def _stands_for_the_process(self) -> bool:
        """Say whether `get_event_storage` may give this storage outside any `with` block."""
        return True

    def _start_closing(self) -> Promise[None]:
        if self._run_and_stream is None:
            return self._opener.undone() if self._opener else done(None)
        run, stream = self._run_and_stream
        if stream is run.root:
            run.start_closing()
            _top_level.pop(self, None)
            return run.closed
        if run.is_open:
            stream.write_pending()
        return done(None)

    def _raise_close_error(self) -> None:
        if self._is_root and (error := self._open_run.take_close_error()):
            raise error

    # Rows.

    @property
    def iter(self) -> int:
        """The step of the next row. Setting it first writes the pending row, at the old step."""
        if self._run_and_stream:
            return self._run_and_stream[1].appender.iter
        return self._settings.start_iter or 0

    @iter.setter
    def iter(self, step: int) -> None:
        self._own_stream.move_to(check_step(step, "iter"))

    def log(
        self, values: Mapping[str, Any], step: int | None = None, *, root_step: int | None = None
    ) -> None:
        """Write one row, and end its step: at `iter`, which then advances; or at `step`.

        In a stream, `root_step` files the row under that step of the root, and not the present one.
        """
        if root_step is None:  # The core has a shortcut for only one option at a time.
            return self._own_stream.appender.log(values, step)
        return self._own_stream.log(values, step, root_step=root_step)

    def alog(
        self, values: Mapping[str, Any], step: int | None = None, *, root_step: int | None = None
    ) -> Coroutine[Any, Any, None]:
        """`log`, to be awaited, for values that a device is still computing.

        The call takes the step, the pending values and the row's place in the files. A thread waits
        for the device. Cancelling ends the wait, and the row is still written. A flush, a
        checkpoint and a close each wait up to `stall_timeout` for the rows of earlier calls.
        """
        return self._open_run.alog(self._own_stream, values, step, root_step)

    def log_batch(
        self, columns: Mapping[str, Any], steps: Any = None, *, root_step: int | None = None
    ) -> None:
        """Write the rows that a `log` for each index of the columns would, all or none.

        A column is an array, a tensor, a list or a data frame's column, whose nulls become None.
        One-dimensional numpy arrays of numbers are cheapest. `steps` is one step for each row, or
        one for all.
        """
        if root_step is None:
            return self._own_stream.appender.log_batch(columns, steps)
        return self._own_stream.log_batch(columns, steps, root_step=root_step)

    def put(self, key: str, value: Any) -> None:
        """Add a value to the pending row. The last value of a key wins."""
        self._own_stream.appender.put(key, value)

    def put_scalars(self, **values: Any) -> None:
        """Put each value, or none if one is refused. detectron2's two options are understood."""
        values.pop("smoothing_hint", None)
        self._put_at(values, values.pop("cur_iter", None))

    def put_scalar(
        self, name: str, value: Any, smoothing_hint: bool = True, cur_iter: int | None = None
    ) -> None:
        """detectron2's `put`. Nothing is smoothed: every value is kept as it is."""
        self._put_at({name: value}, cur_iter)

    def _put_at(self, values: dict[str, Any], step: int | None) -> None:
        stream = self._own_stream
        if step is None:
            return stream.appender.put_all(values)
        return stream.put_at(values, check_step(step, "cur_iter"), stream.prefix())

    def step(self, flush: bool = False) -> None:
        """Write the pending row, if it holds anything, and advance `iter`.

        `flush=True` waits for the write; on an event loop's thread it only wakes the writer.
        """
        self._own_stream.appender.step(flush)

    def get_last(self) -> dict[str, Any] | None:
        """Return the last finished row, or None if there is none yet.

        Its arrays are lists of their exact values. Past 1 MiB, descriptions stand in for them.
        """
        return self._own_stream.last_row() if self._run_and_stream else None

    def full_key(self, key: str) -> str:
        """Return the key as it would be stored, with this task's scopes before it."""
        return self._own_stream.full_key(key)

    def scope(self, prefix: str) -> AbstractContextManager[None]:
        """Prefix keys with `prefix/` inside a `with` block, for this task only."""
        return self._prefixed(prefix, nest=True)

    def name_scope(self, name: str) -> AbstractContextManager[None]:
        """detectron2's `scope`, which replaces an outer prefix instead of adding to it."""
        return self._prefixed(name, nest=False)

    @contextmanager
    def _prefixed(self, prefix: str, *, nest: bool) -> Iterator[None]:
        part = check_key(prefix.rstrip("/") if isinstance(prefix, str) else prefix, inside="scope")
        self._is_scoped = True
        if self._run_and_stream:
            self._own_stream.appender.get_prefix = self._prefix.get
        outer = self._prefix.get()
        token = self._prefix.set(f"{outer if nest else ''}{part}/")
        try:
            yield
        finally:
            try:
                self._prefix.reset(token)
            except ValueError:  # A generator may end in another task than it began in.
                self._prefix.set(outer)

    def stream(self, name: str, sinks: Sinks | None = None) -> "EventStorage":
        """Return the storage in the subdirectory `name`, which has a step counter of its own."""
        parent = self._own_stream
        parent.check_open()
        path = f"{parent.name}/{name}" if parent.name else name
        if sinks is None and isinstance(name, str) and (known := self._stream_storages.get(path)):
            return known
        wanted = None if sinks is None else checks.check_sinks(sinks, self._settings.writer)
        stream = self._open_run.stream(parent, name, wanted)
        return self._stream_storages.setdefault(stream.name, self._storage_of(stream))

    def _storage_of(self, stream: "Stream") -> "EventStorage":
        member: EventStorage = self._new_member()
        above = self._open_run.directory
        member._set_up(self._settings, None if above is None else str(above / stream.name))
        member._stream_storages = self._stream_storages
        member._adopt(self._open_run, stream)
        return member

    def _new_member(self) -> "EventStorage":
        return object.__new__(EventStorage)

    # The run's record.

    @property
    def summary(self) -> MutableMapping[str, Any]:
        """The run's final results, such as a test score. Its streams have the same mapping.

        It takes the keys and values that a row takes, and scopes do not apply. Each change is
        queued like a row: it does no I/O, `on_full` applies, and a resume rewinds it.
        """
        return self._open_run.summary

    def update_config(self, values: Any) -> None:
        """Add to the run's config, or replace entries of it, as `dict.update` would."""
        self._own_stream.check_open()
        if changed := check_config(values):
            self._open_run.update_config(changed)

    def alert(
        self, title: str, text: str = "", level: Literal["info", "warning", "error"] = "warning"
    ) -> None:
        """Say something on stderr, in the run and to the `notify` URLs. It is queued like a row."""
        self._open_run.alert(title, text, level)

    # Aggregates.

    def observe(
        self,
        key: str,
        value: Any,
        weight: Any = 1,
        *,
        std: bool = False,
        quantiles: Iterable[float] = (),
        window: int | None = None,
    ) -> None:
        """Add a number or an array to this step's `key/mean`, `key/min`, `key/max` and `key/count`.

        `weight` is a number, or an array such as a mask. `std` adds `key/std`, and
        `quantiles=(0.5,)` adds `key/p50`. With `window`, all cover the last that many values.
        """
        self._own_stream.observe(key, value, weight, std=std, quantiles=quantiles, window=window)

    def count(self, key: str, n: float = 1) -> None:
        """Add to the running `key/total`, and to this step's `key/per_second`."""
        self._own_stream.aggregates.count(self.full_key(key), n)

    def timer(
        self,
        key: str,
        *,
        std: bool = False,
        quantiles: Iterable[float] = (),
        window: int | None = None,
    ) -> Timer:
        """Observe seconds: use it in `with` or `async with`, or to decorate a function."""
        options = check_options(check_key(key, inside="timer()"), std, quantiles, window)
        if self._is_open:  # Before the block, and not only after it.
            self._own_stream.aggregates.find(self._prefix.get() + key, options)
        return Timer(partial(self._end_timer, key, options))

    def _end_timer(self, key: str, options: Options, start: float, seconds: float) -> None:
        if not self._is_open:  # An error here would replace the block's own.
            return
        stream, full_key = self._own_stream, self.full_key(key)
        if spans := self._open_run.spans:
            spans.add(f"{stream.name}:{full_key}" if stream.name else full_key, start, seconds)
        if options is PLAIN:  # The core has a shortcut for it.
            self.observe(key, seconds)
        else:
            stream.aggregates.observe(full_key, seconds, 1, options)

    # Media and artifacts.

    def put_histogram(
        self, key: str, values: Any, step: int | None = None, *, bins: Any = 30
    ) -> None:
        """Log the distribution of `values`. `bins` is a number, edges, or "tensorflow"."""
        self._put_media(key, recipes.histogram(self.full_key(key), values, bins), step)

    def put_image(
        self, key: str, pixels: Any, step: int | None = None, *, layout: str | None = None
    ) -> None:
        """Log an image, a figure, or a batch as a grid. Pixels are uint8, or float from 0 to 1.

        They have 1, 3 or 4 channels. Other floats are clipped and NaN is black, with one warning
        for the key. A grid is 8 images wide. A matplotlib figure is drawn during the call, at its
        own dpi, and stays open.
        """
        self._put_media(key, recipes.image(self.full_key(key), pixels, layout), step)

    def put_video(
        self,
        key: str,
        frames: Any,
        step: int | None = None,
        *,
        fps: float = 30,
        layout: str | None = None,
    ) -> None:
        """Log THWC, TCHW or THW pixels as an animated GIF. It needs Pillow.

        A frame has at most 256 colours and no transparency. Above 50 fps every frame is kept and
        plays at 50, the most that browsers allow.
        """
        self._put_media(key, recipes.video(self.full_key(key), frames, fps, layout), step)

    def put_audio(
        self, key: str, samples: Any, step: int | None = None, *, sample_rate: int
    ) -> None:
        """Log mono or stereo sound as a WAV file: int16, or float from -1 to 1."""
        self._put_media(key, recipes.audio(self.full_key(key), samples, sample_rate), step)

    def put_text(self, key: str, text: str, step: int | None = None) -> None:
        """Log text, which TensorBoard shows as Markdown."""
        self._put_media(key, recipes.text(self.full_key(key), text), step)

    def put_tensor(self, key: str, array: Any, step: int | None = None) -> None:
        """Log a whole array, with its shape and dtype."""
        self._put_media(key, recipes.tensor(self.full_key(key), array), step)

    def _put_media(self, key: str, recipe: recipes.Recipe, step: int | None) -> None:
        folder = self._file_key(key) if recipes.makes_a_file(recipe) else None
        self._own_stream.put_media(folder or self.full_key(key), recipe, step, folder)

    def put_serialized(self, sink: str, data: bytes) -> None:
        """Append one serialized Event message, without framing, to that sink's file, in order."""
        self._own_stream.put_serialized(sink, data)

    @overload
    def put_artifact(self, key: str, ext: str, save_func: SaveFunc) -> str | None: ...
    @overload
    def put_artifact(self, key: str, ext: str, p: str, save_func: SaveFunc) -> str | None: ...
    def put_artifact(self, key: str, ext: str, p: Any = None, save_func: Any = None) -> str | None:  # type: ignore[misc]
        """Call `save_func(path)` now, put the path under `key`, and return it.

        The path is logged only if the file was made, and a failed save leaves no partial file.
        While an abandoned artifact has the name, `save_func` gets one that begins with `.new-`.
        If the storage is not writable, it calls nothing and returns None.
        """
        artifact = self._open_run.plan_artifact(
            self._own_stream, self._file_key(key), ext, p, save_func
        )
        return artifact.put(artifact.save())

    @overload
    async def aput_artifact(self, key: str, ext: str, save_func: SaveFunc) -> str | None: ...
    @overload
    async def aput_artifact(
        self, key: str, ext: str, p: str, save_func: SaveFunc
    ) -> str | None: ...
    async def aput_artifact(  # type: ignore[misc]
        self, key: str, ext: str, p: Any = None, save_func: Any = None
    ) -> str | None:
        """Like `put_artifact`, with `save_func` on a thread. The row keeps the step of the call."""
        artifact = self._open_run.plan_artifact(
            self._own_stream, self._file_key(key), ext, p, save_func
        )
        saving = in_background(partial(contextvars.copy_context().run, artifact.save))
        return artifact.put(await wait(saving))

    def _file_key(self, key: str) -> str:
        full = self.full_key(key)
        self._open_run.check_subdirectory(self._own_stream, full, "the key")
        return full

    # Waiting.

    def stats(self) -> "Stats":
        """Return the counts of rows for the whole run: the root and its streams."""
        if self._run_and_stream:
            return self._open_run.stats()
        from steptally.storage.backlog import Stats

        return Stats(0, 0, 0, 0)

    async def flush(self, durable: bool = True) -> None:
        """Wait until every row accepted so far is in every file, and fsynced if `durable`."""
        if arrivals := self._open_run.arrivals():
            await wait(arrivals)
        await wait(self._open_run.flush(bool(durable), asyncio_loop()))

    def flush_sync(self, durable: bool = True) -> None:
        """Like `flush`, but blocking."""
        if arrivals := self._open_run.arrivals():
            arrivals.result()
        self._open_run.flush(bool(durable)).result()

    def flush_history(self, durable: bool = False) -> None:
        """SJC's `flush_sync`, which by default does not fsync."""
        self.flush_sync(durable)

    async def drain(self) -> None:
        """Return at once, unless the backlog is high: then wait for room."""
        if room := self._open_run.room():
            await wait(room)

    async def checkpoint(self) -> Mark:
        """Flush durably, to any mirror too, and return a JSON-able mark for `resume=`."""
        while True:
            make_mark, flushing = self._open_run.start_checkpoint()
            if (places := await wait(flushing)) is not None:
                return make_mark(places)

    def checkpoint_sync(self) -> Mark:
        """Like `checkpoint`, but blocking."""
        while True:
            make_mark, flushing = self._open_run.start_checkpoint()
            if (places := flushing.result()) is not None:
                return make_mark(places)


_SHORTCUTS = ("log", "log_batch", "put", "step", "observe")
_METHODS = vars(EventStorage).copy()


def _innermost() -> _Entered | None:
    return next((entry for entry in reversed(_entered.get()) if entry.run.is_open), None)


def get_event_storage() -> EventStorage:
    """Return the storage whose `with` block this code is in, or else the process's only one."""
    if entry := _innermost():
        return entry.storage
    candidates = [storage for storage, run in _top_level.copy().items() if run.is_open]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise NoStorageError(
            f"{len(candidates)} storages are open, and this code is in the `with` block of none. "
            "Pass it the one you mean."
        )
    raise NoStorageError(
        "No storage is open in this process. Call this inside `async with EventStorage(...)`; "
        "a child process opens its own, with shard=."
    )
