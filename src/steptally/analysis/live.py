"""Follow runs' statuses and curves. Only what their files have gained is read."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from steptally.analysis.selection import Part, parts_of, pool_samples
from steptally.analysis.series import Reduced, read_series
from steptally.errors import ReadError
from steptally.reading.folders import Location, writers_in
from steptally.reading.reader import open_reader
from steptally.reading.search import find_runs
from steptally.reading.status import RunStatus, read_status
from steptally.schema.layout import ATTEMPTS, PULSE, TRACE_STREAM
from steptally.util import source

_LIVENESS_S = 5.0  # A run whose processes are both killed changes no file.
_SETTLING_S = 3.0  # A new run's folder comes before its files.
_SEARCH_SHARE = 0.003  # Of a core, for new runs in places that are not watched.


class ChangeDetector:
    """Tells whether any of some files or folders has changed. Take it before reading them."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._seen = {path: source.stat(path) for path in paths}

    def have_changed(self) -> bool:
        return any(source.stat(path) != stat for path, stat in self._seen.items())


class WatchedRuns:
    """The runs of a folder and their statuses, read again only where something has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._paths: list[Path] = []
        self._statuses: dict[Path, WatchedStatus] = {}
        self._folders = ChangeDetector([])
        self._search_at = self._settled_at = 0.0

    def statuses(self) -> list[RunStatus]:
        known = self._statuses
        self._statuses = {path: known.get(path) or WatchedStatus(path) for path in self.paths()}
        return [status.current(time.monotonic()) for status in self._statuses.values()]

    def paths(self) -> list[Path]:
        now = time.monotonic()
        if self._folders.have_changed():
            self._settled_at = now + _SETTLING_S
        if now < self._settled_at or now >= self._search_at:
            self._search()
        return self._paths

    def _search(self) -> None:
        above = {up for run in self._paths for up in run.parents if up.is_relative_to(self._path)}
        self._folders, start = ChangeDetector({self._path, *above}), time.thread_time()
        found = list(find_runs(self._path))
        source.stat(self._path)  # A bucket that failed meanwhile raises, and is taken for no run.
        self._paths = found
        self._search_at = time.monotonic() + (time.thread_time() - start) / _SEARCH_SHARE


class WatchedStatus:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._read(time.monotonic())

    def current(self, now: float) -> RunStatus:
        is_due = (self._line.status == "running" or self._line.problem) and now >= self._ask_at
        if is_due or self._files.have_changed():
            self._read(now)
        return self._line

    def _read(self, now: float) -> None:
        writers = [self._path]
        with suppress(ReadError):
            writers = [location.path for location in writers_in(self._path).values()]
        records = [w / name for w in writers for name in ("", PULSE, ATTEMPTS)]
        # A wandb run ends in its last file, and is resumed in a new folder beside its own.
        for file in Location(self._path).wandb_files()[-1:]:
            records += [file, file.parent.parent]
        self._files = ChangeDetector(records)
        self._line, self._ask_at = read_status(self._path), now + _LIVENESS_S


class WatchedPoints:
    """One run's series of the watched keys: the same as `read_series` gives."""

    def __init__(self, path: Path, patterns: tuple[str, ...], step_key: str | None) -> None:
        self.problem = ""  # Why the run cannot be read.
        self._path = path
        self._patterns = patterns
        self._step_key = step_key
        self._keys: list[tuple[Part, str]] = []
        self._files: ChangeDetector | None = None
        self.series: dict[str, Reduced] = {}

    def labels(self) -> list[str]:
        """Return every key that it has met, watched or not."""
        return [part.label(key) for part, key in self._keys]

    def has(self, pattern: str) -> bool:
        return any(p.label(key) in self.series and p.matches(key, pattern) for p, key in self._keys)

    def update(self) -> bool:
        """Read what is new, and say whether a file had changed."""
        if self._files and not self._files.have_changed():
            return False
        before, self.problem = self.problem, ""
        try:
            self._read()
        except (ReadError, OSError) as error:  # One run must not hide the others.
            self.problem = str(error)
            return self.problem != before
        return True

    def _read(self) -> None:
        run = replace(open_reader(self._path, self._step_key), final=False)
        parts, _ = pool_samples([part for part in parts_of(run) if part.stream != TRACE_STREAM])
        folders = [location.path for part in parts for location in part.run.writers.values()]
        # wandb resumes a run in a new folder beside its own.
        folders += [file.parent.parent for file in run.wandb_files()[-1:]]
        self._files = ChangeDetector(
            [*folders, *(file for part in parts for file in part.run.files())]
        )
        self._keys = [(part, key) for part in parts for key in part.run.metrics()]
        series: dict[str, Reduced] = {}
        for part in parts:
            keys = [
                key
                for own, key in self._keys
                if own is part and any(part.matches(key, pattern) for pattern in self._patterns)
            ]
            found = read_series(part.run, keys)
            series |= {part.label(key): reduced for key, reduced in found.items()}
        self.series = series
