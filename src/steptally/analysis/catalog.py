"""The runs below some paths, by names that stay the same, and what has changed in them."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from steptally.analysis.live import WatchedRuns, WatchedStatus
from steptally.analysis.selection import QueryError, parts_of
from steptally.errors import ReadError
from steptally.reading.reader import RunReader, reader_at
from steptally.reading.status import RunStatus
from steptally.schema.layout import PULSE
from steptally.util import source


class Entry:
    """One run of a catalog. Its files are listed again only when one of them has changed."""

    def __init__(self, path: Path, number: int, step_key: str | None) -> None:
        self.reader = reader_at(path, step_key)
        self.number = number  # It counts the runs in the order in which they were found.
        self.modified_ns = source.stat(path / PULSE).modified_ns or source.stat(path).modified_ns
        self._status: WatchedStatus | None = None
        self._paths = [path]
        self._stats: list[source.Stat] = []
        self._versions: dict[str, str] = {}
        self._problem: str | None = None

    def poll(self) -> tuple[RunStatus, dict[str, str]]:
        """Return its status, and for each stream a text that changes whenever the rows do."""
        self._status = self._status or WatchedStatus(self.reader.path)
        if (stats := list(map(source.stat, self._paths))) != self._stats or self._problem:
            self._stats, self._problem = stats, None
            try:
                self._list()
            except (ReadError, OSError) as error:
                self._problem, self._versions = str(error), {}
        status = self._status.current(time.monotonic())
        return replace(status, problem=status.problem or self._problem), self._versions

    def _list(self) -> None:
        parts = list(parts_of(self.reader.again()))
        files = {part.stream or "": part.run.files() for part in parts}
        self._paths = [location.path for part in parts for location in part.run.writers.values()]
        self._paths += [path for own in files.values() for path in own]
        self._versions = {k: str(hash(tuple(map(source.stat, own)))) for k, own in files.items()}


class Catalog:
    def __init__(self, paths: Sequence[Path], step_key: str | None) -> None:
        self.paths = [p if source.is_mounted(p) else Path(os.path.abspath(p)) for p in paths]
        self._folders = list(map(WatchedRuns, self.paths))
        self._step_key = step_key
        self._lock = threading.Lock()
        self._found: list[Path] = []
        self._entries: dict[str, Entry] = {}
        self._numbers: dict[str, int] = {}
        first, common = self.paths[0], Path(os.path.commonpath(self.paths))
        # Names are relative to it. Unlike `common`, it is shown as a URL if it is one.
        self.top = next((up for up in (first, *first.parents) if up.parts == common.parts), common)

    def entries(self) -> dict[str, Entry]:
        """Look for new runs where a folder has changed."""
        with self._lock:
            found = [path for folder in self._folders for path in folder.paths()]
            if found != self._found:
                top = self.top.parent if self.top in found else self.top
                names = {path.relative_to(top).as_posix(): path for path in found}
                self._entries = {name: self._entry(name, path) for name, path in names.items()}
                self.top, self._found = top, found  # Last, since a bucket may fail at any point.
            return self._entries

    def open(self, name: str, stream: str = "") -> RunReader:
        with suppress(KeyError):
            run = self._entries[name].reader.again()
            if any(source.stat(run.path)):
                return run.stream(stream) if stream else run
        raise QueryError(f"{name}{stream and f' has no stream {stream}, or'} is no longer there.")

    def _entry(self, name: str, path: Path) -> Entry:
        number = self._numbers.setdefault(name, len(self._numbers))
        return self._entries.get(name) or Entry(path, number, self._step_key)
