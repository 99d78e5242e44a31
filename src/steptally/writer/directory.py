"""One directory of a run, its own or a stream's: locks, manifest and files. Its methods block."""

import os
import pkgutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from steptally.errors import StorageBusyError
from steptally.layout import MANIFEST, PRIVATE_DIR, Kind
from steptally.locks import OWNER_LOCK, WRITER_LOCK, Lock
from steptally.manifest import Manifest, read_manifest
from steptally.sinks import Jsonl, MindSpore, Sink, Span, TensorBoard
from steptally.sinks.base import Row
from steptally.sinks.csv import csv_from_description
from steptally.sinks.events import EventSink
from steptally.writer import disk, extents, repair
from steptally.writer.decoding import MEDIA_FILE_NAME, Files

_EVENT_SINKS = (TensorBoard(), MindSpore())
_MAX_UNSYNCED_PATHS = 4096


@dataclass(frozen=True)
class Context:
    """What the directories of one run share."""

    warn: Callable[[str], None]
    progress: Callable[[], None]
    # Only classes that the caller has are imported, whatever a manifest may name.
    sink_classes: frozenset[str]


class Directory:
    def __init__(self, path: Path, kind: Kind, context: Context) -> None:
        self.path = path
        self.manifest = Manifest(os.urandom(8).hex(), kind)
        self.highest_step: int | None = None
        self.totals: dict[str, float] = {}
        self.restart_step: int | None = None  # Set by a rewind.
        self.is_inspected = False
        self._context = context
        self._is_stream = kind == "stream"
        self._locks: list[Lock] = []
        self._guard = threading.RLock()
        self._unsynced: dict[Path, bool] = {}  # Whether an fsync of it has failed.

    def acquire(self, timeout_s: float) -> None:
        """Lock the directory, once no earlier writer is draining, and read its manifest."""
        with self._guard:
            if self._locks:
                return
            read_manifest(self.path)  # First: a newer format is refused untouched.
            disk.make_directories(self.path / PRIVATE_DIR)
            try:
                if self._is_stream:  # The caller holds the run's own.
                    self._lock(OWNER_LOCK, min(timeout_s, 1.0))
                self._lock(WRITER_LOCK, timeout_s)
                if stored := read_manifest(self.path):
                    self.manifest = stored
                else:
                    self.save_manifest()
                    self.remember(self.path)
            except BaseException:
                self.release()
                raise

    def _lock(self, name: str, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                return self._locks.append(Lock(self.path / name))
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise StorageBusyError(
                        f"{self.path} is still being written by another storage. Nothing was "
                        "changed; try again later, or give each process its own shard=."
                    ) from None
                self._context.progress()
                time.sleep(0.01)

    def release(self) -> None:
        while self._locks:
            self._locks.pop().release()

    def save_manifest(self) -> None:
        with self._guard:
            disk.write_whole(self.path / MANIFEST, [self.manifest.to_json()])
        self._context.progress()

    def list_streams(self, names: Iterable[str]) -> None:
        with self._guard:
            listed = self.manifest.streams
            self.manifest.streams = list(dict.fromkeys([*listed, *names]))
            try:
                if self.manifest.streams != listed:
                    self.save_manifest()
            except BaseException:
                self.manifest.streams = listed
                raise

    def adopt(self, sinks: Sequence[Sink]) -> None:
        """Enter the sinks' files in the manifest, taking over any that another tool wrote."""
        with self._guard:
            known = self.manifest.files
            named = [sink for sink in sinks if not isinstance(sink, EventSink)]
            for sink in named:
                stored, wanted = known.get(sink.name), sink._describe()
                differs = stored and {**stored, "class": None} != {**wanted, "class": None}
                if differs and self._size(sink.name):
                    raise ValueError(
                        f"{self.path / sink.name} was written as {stored}, and cannot be continued "
                        f"as {wanted}. It was left as it is; keep those options or use a new file."
                    )
            foreign = [sink for sink in named if sink.name not in known and self._size(sink.name)]
            for sink in foreign:
                repair.check_foreign(self.path / sink.name, sink)
            for sink in foreign:
                self._repair(sink.name, sink, foreign=True)
            self.manifest.files = known | {sink.name: sink._describe() for sink in named}
            if self.manifest.files != known:
                try:
                    self.save_manifest()
                except BaseException:
                    self.manifest.files = known
                    raise

    def logs(self) -> dict[str, Sink]:
        """Return every log file of ours that is there, with a sink that can read it."""
        found: dict[str, Sink] = {}
        for name in sorted(os.listdir(self.path)):
            if description := self.manifest.files.get(name):
                found[name] = self._sink_for(name, description)
            elif events := next((sink for sink in _EVENT_SINKS if sink._wrote(name)), None):
                found[name] = events
        return found

    def inspect(self) -> None:
        """Repair torn tails, and find the highest step and the running totals."""
        logs, closed = self.logs(), self.manifest.closed
        self.highest_step, self.totals, self.is_inspected = None, {}, True
        if closed and closed["files"] == self._stamps(logs):
            self.highest_step, self.totals = closed["highest_step"], closed["totals"]
        else:
            for name, sink in logs.items():
                self._repair(name, sink, foreign=False)
                if isinstance(sink, Jsonl):
                    self.totals |= repair.last_totals(self.path / name, self._context.progress)
        # Others' event files may count something else, so they are the last resort.
        if self.highest_step is None:
            for name in set(os.listdir(self.path)) - set(logs):
                if "tfevents" in name and (self.path / name).is_file():
                    self._repair(name, TensorBoard(), foreign=True)

    def _repair(self, name: str, sink: Sink, *, foreign: bool) -> None:
        path = self.path / name
        disk.temporary_for(path).unlink(missing_ok=True)  # Left by a crash during a rewrite.
        size, highest = repair.scan_file(path, sink, self._context.progress)
        if not isinstance(sink, EventSink) and size < self._size(name):
            if warning := repair.mend_tail(path, sink, size, foreign=foreign):
                self._context.warn(warning)
            else:
                _, highest = repair.scan_file(path, sink, self._context.progress)
        self.note_step(highest)

    def note_step(self, step: int | None) -> None:
        if step is not None and (self.highest_step is None or step > self.highest_step):
            self.highest_step = step

    def survey(self) -> dict[str, tuple[str, extents.Extent]]:
        """For each sink's name, return its newest file and how far that reaches."""
        newest = {sink.name: (name, sink) for name, sink in self.logs().items()}
        return {
            sink_name: (name, extents.measure(self.path / name, sink))
            for sink_name, (name, sink) in newest.items()
        }

    def store(self, files: Files) -> None:
        """Write media files. Their names follow from their content, so one that exists is right."""
        with self._guard:
            for name, content in files.items():
                if not (path := self.path / name).exists():
                    self.remember(self._store_one(path, content))
            if len(self._unsynced) > _MAX_UNSYNCED_PATHS:
                self.sync()

    def _store_one(self, path: Path, content: bytes) -> Path:
        try:
            disk.make_directories(path.parent)
        except (FileExistsError, NotADirectoryError):  # No retry would mend that.
            wanted, path = path, self.path / PRIVATE_DIR / "rejected" / path.name
            disk.make_directories(path.parent)
            self._context.warn(
                f"{wanted.parent} is a file, so the media of that key go to {path.parent}, not "
                "where their rows say. Use another key."
            )
        disk.write_whole(path, [content], durable=False)
        return path

    def media_files(self) -> Iterator[Path]:
        for parent, subdirectories, names in os.walk(self.path):
            subdirectories[:] = [
                name
                for name in subdirectories
                if name != PRIVATE_DIR and not Path(parent, name, PRIVATE_DIR).exists()
            ]
            yield from (Path(parent, n) for n in names if MEDIA_FILE_NAME.fullmatch(os.fsencode(n)))

    def remember(self, path: Path) -> None:
        """Have the next `sync` cover `path`, and the directories that lead to it."""
        for step in (path, *path.parents):
            self._unsynced.setdefault(step, False)
            if step == self.path.parent:
                break

    @property
    def is_synced(self) -> bool:
        return not self._unsynced and self._is_idle()

    def _is_idle(self) -> bool:
        if idle := self._guard.acquire(blocking=False):
            self._guard.release()
        return idle

    def sync(self) -> None:
        with self._guard:
            for path in list(self._unsynced):
                failed_before = self._unsynced.pop(path)
                try:
                    disk.sync_path(path, write_again=failed_before)
                except OSError:
                    self._unsynced[path] = True
                    raise
                self._context.progress()

    def record_clean_close(self, totals: dict[str, float]) -> None:
        if self.is_inspected:
            files, totals = self._stamps(self.logs()), self.totals | totals
            self._set_closed({"files": files, "highest_step": self.highest_step, "totals": totals})

    def record_in_use(self) -> None:
        """Tell readers that a half-written last row is no damage."""
        self._set_closed(None)

    def _set_closed(self, closed: dict[str, Any] | None) -> None:
        with self._guard:
            if self.manifest.closed != closed:
                self.manifest.closed = closed
                self.save_manifest()

    def _size(self, name: str) -> int:
        path = self.path / name
        if path.is_dir():
            raise ValueError(f"{path} is a directory. Move it away, or give the sink another name.")
        return path.stat().st_size if path.exists() else 0

    def _stamps(self, names: Iterable[str]) -> dict[str, list[int]]:
        stats = {name: (self.path / name).stat() for name in names}
        return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}

    def _sink_for(self, name: str, description: dict[str, Any]) -> Sink:
        if description["format"] == "jsonl":
            return Jsonl(name)
        if description["format"] == "csv":
            return csv_from_description(name, description)
        known = description["class"] in self._context.sink_classes
        return _Stored(name, description["class"] if known else None)


class _Stored(Sink):
    """Stands for a user's sink, to scan a file that it wrote."""

    def __init__(self, name: str, class_path: str | None) -> None:
        super().__init__(name)
        self._class_path = class_path

    def encode(self, rows: Sequence[Row]) -> bytes:
        raise NotImplementedError

    def _spans(self, file: BinaryIO) -> Iterator[Span]:
        original: Any = Sink
        with suppress(ImportError, AttributeError, ValueError):
            original = pkgutil.resolve_name(self._class_path) if self._class_path else Sink
        spans: Iterator[Span] = original.scan(file)
        return spans
