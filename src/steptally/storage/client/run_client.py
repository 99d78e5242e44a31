"""One open run as its writer's client: the claim on its directory, its queue, and its requests."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from steptally import core
from steptally.core import protocol
from steptally.core.memory import ACTIVITY, DROPPED_ROWS, WRITTEN_BYTES, WRITTEN_ROWS, SharedMemory
from steptally.core.protocol import RunOptions
from steptally.errors import WriteError
from steptally.schema.layout import MAX_ROW_BYTES
from steptally.schema.mirror import cloud_environment
from steptally.storage import process
from steptally.storage.attempt import AttemptTracker
from steptally.storage.client.claim import Claim, Look, claim
from steptally.storage.client.launch import default_workers, import_path
from steptally.storage.client.link import Link, warn_of_thread_fallback
from steptally.storage.ranks import is_first_on_machine
from steptally.storage.resume.marks import check_mark_fits
from steptally.storage.settings import DeclaredSink, Settings
from steptally.util.background import Promise, done, in_background
from steptally.util.liveness import name_this_process
from steptally.util.notices import warn

_WAKE_BYTES = 2 << 20
_ROOM_POLL_S = 0.001
_STDERR_WAIT_S = 3.0
_FAILURE_WARNING_INTERVAL_S = 30.0
_MAX_UNSYNCED_ARTIFACTS = 10_000


class RunClient:
    """Makes one run's requests to the writer, and hears what the writer reports about it.

    It owns the run's shared memory and queue, and the claim on its directory, which a close
    releases. Each request returns a promise at once.
    """

    def __init__(
        self,
        options: RunOptions,
        claim: Claim,
        memory: SharedMemory,
        max_pending_bytes: int,
        link: Link,
    ) -> None:
        self.directory = Path(os.fsdecode(options.path))
        self.options = options
        self.memory = memory
        self.latest: dict[str, dict[str, Any]] = {}
        self.closed: Promise[None] = Promise()  # If it fails, the writer still retries the rows.
        self.finished: Promise[None] = Promise()  # Every row is written, and the memory is freed.
        self.queue = core.Queue(
            memory.queue_area(),
            max_pending_bytes,
            min(max_pending_bytes, MAX_ROW_BYTES),
            min(max_pending_bytes // 4, _WAKE_BYTES),
            self.wake,
        )
        self._max_pending_bytes = max_pending_bytes
        self.claim = claim
        self._link = link
        self._import_path = import_path()
        self._artifacts: dict[bytes, object] = {}  # Not yet fsynced; a new object for each save.
        self._is_failing = False
        self._next_failure_warning = 0.0
        self._backlog_flush: Promise[Any] = done(None)
        self._printing = done(None)
        self._written_at_end: tuple[int, int] | None = None
        self._run = link.add(self)

    def open(self, sinks: Sequence[DeclaredSink]) -> dict[str, Any]:
        """Have the writer open the run, and return what it found there. Blocks."""
        try:
            self.declare(0, "", sinks)
            found: dict[str, Any] = self._request(protocol.OPEN).result()
        except BaseException:
            self.claim.release()  # Now, so that the caller can try again at once.
            self.close({}, {"status": "interrupted"})
            raise
        return found

    def declare(self, number: int, directory: str, sinks: Sequence[DeclaredSink]) -> None:
        """Announce a stream, before its first record. Calls must not overlap."""
        has_custom = any(sink.is_custom for sink in sinks)
        paths = [*self._import_path, *filter(os.path.isabs, sys.path)] if has_custom else []
        self.memory.declare((number, directory, [(s.name, s.source) for s in sinks], paths))

    def note_artifact(self, name: str) -> None:
        """Have the next durable request fsync this file. `name` is its path in the run."""
        if len(self._artifacts) < _MAX_UNSYNCED_ARTIFACTS:
            self._artifacts[os.fsencode(name)] = object()

    def wake(self) -> None:
        self._link.wake(self._run)

    def note_dropped(self, count: int) -> None:
        with suppress(ValueError):  # The memory is gone once the run has finished.
            self.memory.words[DROPPED_ROWS] = count

    def flush(self, durable: bool, loop: Any = None) -> Promise[Any]:
        return self._request(protocol.FLUSH, loop=loop, durable=durable)

    def checkpoint(self, position: int) -> Promise[Any]:
        """Flush up to the mark that ends at `position`, and give how far each file then reached."""
        return self._request(protocol.CHECKPOINT, position=position)

    def close(self, totals: dict[str, dict[str, float]], ending: dict[str, Any]) -> None:
        """Ask the writer to close the run, which settles `closed`. Asking again does no harm."""
        answer: Promise[Any] = Promise()
        answer.then(self.claim.release)
        answer.then(lambda: self.closed.settle(error=answer.error))
        self._request(protocol.CLOSE, answer, totals=totals, ending=ending)

    def flush_backlog(self) -> Promise[Any]:
        """Like `flush`, but all who wait for room share one request."""
        if (flushing := self._backlog_flush).is_done:
            flushing = self._backlog_flush = self.flush(durable=False)
        return flushing

    def wait_for_room(self, size: int) -> BaseException | None:
        """Block until `size` bytes may fit. Return the error, if writing fails first."""
        flushing = self.flush_backlog()
        while not flushing.wait(_ROOM_POLL_S):
            if self.backlog_bytes() + size <= self._max_pending_bytes:
                break
        return flushing.error

    def written(self) -> tuple[int, int]:
        """Return the position up to which every file is written, and the rows before it."""
        with suppress(ValueError):  # The memory is gone once the run has finished.
            return self.memory.words[WRITTEN_BYTES], self.memory.words[WRITTEN_ROWS]
        assert self._written_at_end
        return self._written_at_end

    def backlog_bytes(self) -> int:
        written, _ = self.written()
        return self.queue.accepted()[0] - written

    def leave_to_parent(self) -> None:
        """In a forked child: let go of the claim and the memory."""
        self.claim.forget()
        self._free_memory()

    # For the link.

    def progress(self) -> tuple[int, int]:
        """Return the position written, and a count that long work such as a rewind moves."""
        with suppress(ValueError):
            return self.written()[0], self.memory.words[ACTIVITY]
        return 0, 0

    def notice(self, kind: str, content: Any) -> None:
        if kind == protocol.WARNING:
            warn(content)
        elif kind == protocol.ALERT:
            # stderr may be a full pipe or on a stalled disk, and this thread hears every answer.
            wait_s = _STDERR_WAIT_S if self._printing.is_done else 0.0
            self._printing = in_background(partial(_print, content))
            self._printing.wait(wait_s)
        elif kind == protocol.LATEST:
            name, values = content
            merged = self.latest.get(name, {}) | values
            self.latest[name] = merged if len(merged) <= 4096 else values
        elif kind == protocol.MOVED_IN:
            in_background(self.claim.renew)
        elif kind == protocol.FINISHED:
            self._free_memory()
            self.claim.close()
            self.finished.settle()
        elif kind == protocol.FAILING:
            was_failing, self._is_failing = self._is_failing, content is not None
            if content and not was_failing and time.monotonic() >= self._next_failure_warning:
                self._next_failure_warning = time.monotonic() + _FAILURE_WARNING_INTERVAL_S
                warn(str(self.write_error(content)))

    def write_error(self, cause: str) -> WriteError:
        (written, written_rows), (accepted, accepted_rows) = self.written(), self.queue.accepted()
        if not accepted_rows:
            return WriteError(f"{cause}. No row has been logged; mend that and try again.")
        fate = "Every row is in its files, but may not survive a power loss"
        if waiting := accepted_rows - written_rows:
            fate = (
                f"{waiting:,} rows ({accepted - written:,} bytes) are unwritten: they stay queued, "
                "and are retried for as long as this process lives"
            )
        return WriteError(f"{cause}. {fate}; mend that and flush again.")

    def _free_memory(self) -> None:
        self._written_at_end = self.written()
        self.queue.release()
        self.memory.close()

    def _request(
        self, verb: str, answer: Promise[Any] | None = None, loop: Any = None, **arguments: Any
    ) -> Promise[Any]:
        answer = answer or Promise()
        arguments = {"position": self.queue.accepted()[0], "durable": True} | arguments
        artifacts = self._artifacts.copy() if arguments["durable"] else {}
        if artifacts:
            answer.then(lambda: self._forget_artifacts({} if answer.error else artifacts))
        return self._link.request(
            self._run, verb, arguments | {"artifacts": [*artifacts]}, answer, loop
        )

    def _forget_artifacts(self, synced: dict[bytes, object]) -> None:
        for path, save in synced.items():
            if self._artifacts.get(path) is save:
                self._artifacts.pop(path, None)


def _print(line: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # There may be no stderr.
        sys.stderr.write(line)
        sys.stderr.flush()


def connect(
    settings: Settings,
    directory: Path,
    attempt: AttemptTracker,
    look: Look,
    check_wanted: Callable[[], None],
) -> RunClient:
    """Claim the directory and reserve the queue. The writer opens the run at `RunClient.open`."""
    if settings.mark:
        check_mark_fits(settings.mark, settings.shard, directory)
    base = sys.modules.get("steptally.formats.sink")
    sink_classes: list[str] = base.imported_classes() if base else []
    has_own_sinks = any(not name.startswith("steptally.") for name in sink_classes)
    mirror = settings.mirror_of(directory)
    may_idle = settings.is_helper or hasattr(sys, "ps1")  # A notebook or a prompt sets that.
    options = RunOptions(
        path=os.fsencode(directory),
        kind="run" if settings.shard is None else "shard",
        flush_period_s=settings.flush_period,
        stall_timeout_s=settings.stall_timeout,
        workers=default_workers() if settings.workers is None else settings.workers,
        config=settings.config,
        resume=settings.resume,
        sink_classes=sink_classes,
        import_path=[os.fsencode(entry) for entry in import_path() if has_own_sinks],
        want_latest=bool(settings.console),
        attempt=attempt.beginning(settings),
        process=name_this_process(),
        working_directory=_working_directory() if settings.provenance else None,
        notify=settings.notify,
        hung_after_s=settings.hung_after or (math.inf if may_idle else None),
        outer_run=os.fsencode(settings.outer_run) if settings.outer_run else None,
        is_first_on_machine=is_first_on_machine(),
        mirror=mirror,
        mirror_period_s=settings.mirror_period,
        mirror_environment=cloud_environment() if mirror else None,
    )
    held, cap = claim(directory, look, settings.stall_timeout), settings.max_pending_bytes
    try:
        check_wanted()
        memory = _reserve_memory(cap, for_a_process=settings.writer == "process")
        return RunClient(options, held, memory, cap, process.link(on_thread=memory.fd is None))
    except BaseException:
        held.close()
        raise


def _working_directory() -> bytes | None:
    with suppress(OSError):  # It may have been deleted.
        return os.getcwdb()
    return None


def _reserve_memory(max_pending_bytes: int, *, for_a_process: bool) -> SharedMemory:
    if for_a_process and sys.platform != "win32":
        try:
            return SharedMemory.create(max_pending_bytes, between_processes=True)
        except (OSError, ImportError) as error:
            warn_of_thread_fallback(f"no shared memory: {error}")
    try:
        return SharedMemory.create(max_pending_bytes, between_processes=False)
    except (OSError, OverflowError) as error:
        raise ValueError(
            f"max_pending_bytes={max_pending_bytes:,} cannot be reserved: {error}"
        ) from error
