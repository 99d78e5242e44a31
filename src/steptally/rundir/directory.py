"""One directory of a run: who owns it, its manifest, and which files it has.

Nothing in it is changed before `secure` has shown that it is still this run's. The quick proof is
that the writer's lock is the very file that was locked. Failing that, the manifest's id decides.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from steptally.errors import StorageBusyError
from steptally.formats.file import Context, SinkFile
from steptally.formats.registry import file_class, make_sink, sink_that_wrote
from steptally.formats.sink import Sink
from steptally.rundir.locks import OWNER_LOCK, WRITER_LOCK, Lock, try_locks_of_its_run
from steptally.schema.layout import MANIFEST, MEDIA_FILE_NAME, PRIVATE_DIR, Kind, Row
from steptally.schema.manifest import Manifest, read_manifest
from steptally.util.disk import Anchor, HeldPath

T = TypeVar("T")


class Unsynced:
    """The files and directory entries that the next durable flush must fsync."""

    def __init__(self, directory: HeldPath, context: Context) -> None:
        self._directory = directory
        self._context = context
        self._paths: dict[str, bool] = {}  # For each path, whether an fsync of it has failed.
        self._syncing = threading.Lock()

    def __len__(self) -> int:
        return len(self._paths)

    @property
    def is_empty(self) -> bool:
        return not self._paths and not self._syncing.locked()

    def add(self, path: HeldPath, up_to: HeldPath | None = None) -> None:
        """Note `path`, and the directories that lead to it. It does no I/O."""
        last = (up_to or self._directory).relative
        self._paths.setdefault(path.relative, False)
        while path.relative not in (last, ".."):
            path = path.parent
            self._paths.setdefault(path.relative, False)

    def sync(self) -> None:
        with self._syncing:
            for name in list(self._paths):
                has_failed = self._paths.pop(name)
                try:
                    HeldPath(self._directory.anchor, name).sync(write_again=has_failed)
                except OSError:
                    self._paths[name] = True
                    raise
                self._context.progress()


class Directory:
    """The lock, manifest, logs and media of the run's own directory, or of one stream's."""

    def __init__(
        self, path: HeldPath, kind: Kind, context: Context, root: "Directory | None" = None
    ) -> None:
        self.path = path
        self.manifest = Manifest(os.urandom(8).hex(), kind)
        # Whether that id has been on the disk. If so, a manifest with another is another run's.
        self.is_known = False
        self.unsynced = Unsynced(path, context)
        self.highest_step: int | None = None
        self.totals: dict[str, float] = {}
        self.restart_step: int | None = None  # Set by a rewind.
        self.is_inspected = False
        self.sink_names: set[str] = set()  # Those of this attempt.
        # Each output stores the same media, and two threads must not share a temporary file.
        self.storing = threading.Lock()
        self._context = context
        self._root = root
        self._has_manifest = False
        # The inode and size of each file when it was last seen to end on a whole record.
        self._whole: dict[str, tuple[int, int]] = {}
        self._sinks: dict[str, Sink] = {}
        self._lock_path = path / WRITER_LOCK
        self._lock: Lock | None = None
        self._lock_stamp: tuple[int, int] | None = None
        self._guard = threading.RLock()

    # Owning the directory.

    def is_secure(self) -> bool:
        """Say whether the lock's file is still the one that we locked, and the root's too."""
        found = self._lock_path.stat()
        if found is None or (found.st_ino, found.st_mtime_ns) != self._lock_stamp:
            return False
        return self._root is None or self._root.is_secure()

    def secure(self, timeout_s: float = 0) -> None:
        """Take the directory, once no earlier writer is draining; or remake a deleted one."""
        if self._root:
            self._root.secure()
        if not self.is_secure():
            with self._guard:
                if not self.is_secure():
                    self._take(timeout_s)

    def release(self) -> None:
        lock, self._lock, self._lock_stamp = self._lock, None, None
        if lock:
            lock.release()

    @contextmanager
    def held(self, timeout_s: float) -> Iterator[None]:
        """Keep other writers out before `secure`, with no manifest read or written."""
        (self.path / PRIVATE_DIR).mkdir()
        lock = self._wait_for(partial(Lock, self._lock_path), timeout_s)
        try:
            yield
        finally:
            lock.release()

    def _take(self, timeout_s: float) -> None:
        self.release()
        with ExitStack() as tried:
            home = self.path
            if self._root is None and home.anchor.is_deleted():
                home = Anchor.open(home.anchor.path, create=True).top
                tried.callback(home.anchor.close)
            stored = self._read_own_manifest(home)  # First: what is refused stays untouched.
            (home / PRIVATE_DIR).mkdir()
            if self._root or (self.is_known and stored is None):  # Else our caller holds this lock.
                tried.callback(
                    self._wait_for(partial(Lock, home / OWNER_LOCK), min(timeout_s, 1)).release
                )
            is_linked = home.is_behind_a_link()
            if self._root and is_linked:
                self._wait_for(partial(try_locks_of_its_run, home, self._root.manifest.id), 0)
            self._lock = self._wait_for(partial(Lock, home / WRITER_LOCK), timeout_s)
            try:
                stamp = (home / WRITER_LOCK).stat()
                is_made_again = self._settle_manifest(home)
            except BaseException:
                self.release()
                raise
            if self._root and not is_linked:
                self.release()
            self._lock_stamp = stamp and (stamp.st_ino, stamp.st_mtime_ns)
        if is_made_again:
            self._context.warn(
                f"{self.path}, or its {PRIVATE_DIR}, was removed while the run was open. It has "
                "been made again, and later rows go there."
            )
        if self._root is None and (is_made_again or home is not self.path):
            self._context.on_remade()

    def _settle_manifest(self, home: HeldPath) -> bool:
        """Take on the stored manifest, or write ours. Say whether ours had been deleted."""
        stored = self._read_own_manifest(home)
        if stored and not self._has_manifest:
            if stored.closed is None:  # Its writer may have died between a rename and its fsync.
                (home / PRIVATE_DIR).sync()
            self.manifest = stored
        elif stored != self.manifest:
            home.sync()  # Or a log could outlast a power loss that the manifest's folder does not.
            (home / MANIFEST).write_whole([self.manifest.to_json()])
        if home is not self.path:
            self.path.anchor.become(home.anchor)
        # Whoever made these may not have synced them.
        self.unsynced.add(self.path / MANIFEST, up_to=self.path.anchor.top.parent)
        was_known, self.is_known, self._has_manifest = self.is_known, True, True
        self._context.progress()
        return was_known and stored is None

    def _read_own_manifest(self, home: HeldPath) -> Manifest | None:
        stored = read_manifest(home)
        is_taken = stored and self.is_known and stored.id != self.manifest.id
        if is_taken or (stored and self._root and stored.kind != "stream"):
            raise StorageBusyError(f"another run has {self.path} now, and it is left as it is")
        return stored

    def _wait_for(self, lock: Callable[[], T], timeout_s: float) -> T:
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                return lock()
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise StorageBusyError(
                        f"{self.path} is still being written by another storage. Nothing was "
                        "changed; try again later, or give each process its own shard=."
                    ) from None
                self._context.progress()
                time.sleep(0.01)

    # The manifest.

    def expect(self, sinks: Sequence[Sink]) -> None:
        """Before `secure`, enter the sinks in a new directory's manifest. That spares fsyncs."""
        if self.path.names() == [PRIVATE_DIR]:
            files, whole, version = self._entries(sinks), self._whole_sinks(), _version_for(sinks)
            self.manifest = replace(self.manifest, files=files, whole=whole, format=version)

    def _entries(self, sinks: Sequence[Sink]) -> dict[str, Row]:
        logs = [self.log(sink.name, sink) for sink in sinks]
        return {log.sink.name: log.manifest_entry() for log in logs if log.is_continued}

    def list_streams(self, names: Iterable[str]) -> None:
        with self._guard:
            self._change(streams=list(dict.fromkeys([*self.manifest.streams, *names])))

    def adopt(self, sinks: Sequence[Sink]) -> None:
        """Enter the sinks' files in the manifest, taking over any that another tool wrote."""
        with self._guard:
            known, entries = self.manifest.files, self._entries(sinks)
            named = [sink for sink in sinks if sink.name in entries]
            for sink in named:
                stored, wanted = known.get(sink.name), entries[sink.name]
                differs = stored and {**stored, "class": None} != {**wanted, "class": None}
                if differs and self._has_bytes(sink.name):
                    raise ValueError(
                        f"{self.path / sink.name} was written as {stored}, and cannot be continued "
                        f"as {wanted}. It was left as it is; keep those options or use a new file."
                    )
            new = [sink for sink in named if sink.name not in known and self._has_bytes(sink.name)]
            foreign = [self.log(sink.name, sink) for sink in new]
            for log in foreign:
                log.check_foreign()
            for log in foreign:
                self.note_step(log.repair(foreign=True))
            self.require_format(_version_for(sinks))
            self._change(files=known | entries)
            self._sinks |= {sink.name: sink for sink in named}

    def require_format(self, version: int) -> None:
        """Have older releases refuse the whole run, before it has a file that they do not know."""
        if self._root:
            self._root.require_format(version)
        if version > self.manifest.format:
            self._change(format=version)

    def record_in_use(self) -> None:
        """Tell readers that a half-written last row is no damage, and which files have all rows."""
        with self._guard:
            self._change(closed=None, whole=self._whole_sinks())

    def _whole_sinks(self) -> dict[str, bool]:
        known = self.manifest.whole
        is_first = not known and not any(log.path.size() for log in self.logs())
        return {name: known.get(name, is_first) for name in sorted(self.sink_names)}

    def record_clean_close(self, totals: dict[str, float]) -> None:
        logs = self.logs()
        if self.is_inspected and all(self.is_whole(log) for log in logs if log.is_continued):
            files, totals = self._stamps(logs), self.totals | totals
            self._change(
                closed={"files": files, "highest_step": self.highest_step, "totals": totals}
            )

    def _change(self, **fields: Any) -> None:
        with self._guard:
            if (changed := replace(self.manifest, **fields)) != self.manifest:
                self.secure()
                (self.path / MANIFEST).write_whole([changed.to_json()])
                self.manifest = changed
                self._context.progress()

    # The logs.

    def log(self, name: str, sink: Sink) -> SinkFile[Any]:
        return file_class(sink)(self.path / name, sink, self._context)

    def logs(self) -> list[SinkFile[Any]]:
        """Return every log file of ours that is there, in order."""
        files, classes, found = self.manifest.files, self._context.sink_classes, []
        for name in self.path.names():
            if sink := self._sinks.get(name) or sink_that_wrote(name, files.get(name), classes):
                found.append(self.log(name, sink))
        return found

    def inspect(self, highest_in: Callable[[SinkFile[Any]], int | None] | None = None) -> None:
        """Repair torn tails, and find the highest step and the running totals.

        `highest_in` stands in for the repair, where the logs have just been read and repaired.
        """
        logs, closed = self.logs(), self.manifest.closed
        self.highest_step, self.totals, self.is_inspected = None, {}, True
        if closed and closed["files"] == self._stamps(logs):
            self.highest_step, self.totals = closed["highest_step"], closed["totals"]
        else:
            for log in logs:
                self.note_step(highest_in(log) if highest_in else log.repair(foreign=False))
                self.totals |= log.totals()
            self.distrust_disk()
        # Others' event files may count something else, so they are the last resort.
        if self.highest_step is None:
            for log in self.foreign_event_logs():
                self.note_step(log.repair(foreign=True))

    def foreign_event_logs(self) -> list[SinkFile[Any]]:
        others = set(self.path.names()) - {log.path.name for log in self.logs()}
        names = [name for name in others if "tfevents" in name and not (self.path / name).is_dir()]
        return [self.log(name, make_sink("tensorboard")) for name in names]

    def note_whole(self, name: str, inode: int, size: int) -> None:
        self._whole[name] = inode, size

    def is_whole(self, log: SinkFile[Any]) -> bool:
        """Say whether it is known to end on a whole record, with no need to read it."""
        found = log.path.stat()
        return not found or self._whole.get(log.path.name) == (found.st_ino, found.st_size)

    def distrust_disk(self) -> None:
        """Have the next sync cover all that a writer which died may have left unsynced."""
        for path in [*(log.path for log in self.logs()), *media_files(self.path)]:
            self.unsynced.add(path)

    def note_step(self, step: int | None) -> None:
        if step is not None and (self.highest_step is None or step > self.highest_step):
            self.highest_step = step

    def _has_bytes(self, name: str) -> bool:
        if (path := self.path / name).is_dir():
            raise ValueError(f"{path} is a directory. Move it away, or give the sink another name.")
        return path.size() > 0

    def _stamps(self, logs: list[SinkFile[Any]]) -> dict[str, list[int]]:
        stats = {log.path.name: log.path.stat() for log in logs}
        return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items() if stat}


def _version_for(sinks: Sequence[Sink]) -> int:
    return max((file_class(sink).format_version for sink in sinks), default=1)


def media_files(directory: HeldPath) -> Iterator[HeldPath]:
    """Yield the media files below a directory, but not those of its streams or of other runs."""
    for name in directory.names():
        path = directory / name
        if MEDIA_FILE_NAME.fullmatch(os.fsencode(name)):
            yield path
        elif name != PRIVATE_DIR and path.is_dir(follow_symlinks=False):
            with suppress(PermissionError, FileNotFoundError):  # It is the user's.
                if not (path / PRIVATE_DIR).exists():
                    yield from media_files(path)
