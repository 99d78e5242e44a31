"""Follow runs' statuses and curves. Only what their files have gained is read."""

import os
import time
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from steptally.analysis.curves import as_floats
from steptally.analysis.selection import Part, parts_of
from steptally.analysis.series import (
    KeyRows,
    Progress,
    Reduced,
    is_rising,
    raw_series,
    split_by_key,
)
from steptally.errors import ReadError
from steptally.formats.jsonl.transposed import Transposed
from steptally.formats.records import SHARD
from steptally.reading import open_run
from steptally.reading.folders import Place
from steptally.reading.follow import Writers
from steptally.reading.logfile import FileReader, LogFile, with_restarts
from steptally.reading.reduction import is_number, rows_for
from steptally.reading.run import NOT_METRICS
from steptally.reading.search import find_runs
from steptally.reading.status import RunStatus, read_status, starts_of
from steptally.schema.layout import ATTEMPTS, PULSE, TRACE_STREAM, Row

_LIVENESS_S = 5.0  # A run whose processes are both killed changes no file.
_SETTLING_S = 3.0  # A new run's folder comes before its files.
_SEARCH_SHARE = 0.003  # Of a core, for new runs in places that are not watched.

# The rows for each key, by whether they came late. A late row replaces no other.
_Parts = dict[tuple[bool, str], list[Row]]


class Stamps:
    """Tells whether any of some files or folders has changed. Take it before reading them."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._seen = {name: _stamp(name) for name in map(str, paths)}

    def have_changed(self) -> bool:
        return any(_stamp(name) != stamp for name, stamp in self._seen.items())


class WatchedRuns:
    """The runs of a folder and their statuses, read again only where something has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._runs: dict[Path, _Status] = {}
        self._folders = Stamps([])
        self._search_at = self._settled_at = 0.0

    def statuses(self) -> list[RunStatus]:
        now = time.monotonic()
        if self._folders.have_changed():
            self._settled_at = now + _SETTLING_S
        if now < self._settled_at or now >= self._search_at:
            self._search()
        return [run.current(now) for run in self._runs.values()]

    def _search(self) -> None:
        above = {up for run in self._runs for up in run.parents if up.is_relative_to(self._path)}
        self._folders, start = Stamps({self._path, *above}), time.process_time()
        found = list(find_runs(self._path))
        self._search_at = time.monotonic() + (time.process_time() - start) / _SEARCH_SHARE
        self._runs = {path: self._runs.get(path) or _Status(path) for path in found}


class _Status:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._read(time.monotonic())

    def current(self, now: float) -> RunStatus:
        is_due = self._line.status == "running" and now >= self._ask_at
        if is_due or self._files.have_changed():
            self._read(now)
        return self._line

    def _read(self, now: float) -> None:
        writers = [self._path]
        with suppress(ReadError):
            writers += [place.path for place in Place(self._path).shards().values()]
        records = [w / name for w in writers for name in ("", PULSE, ATTEMPTS)]
        # A wandb run ends in its last file, and is resumed in a new folder beside its own.
        for file in Place(self._path).wandb_files()[-1:]:
            records += [file, file.parent.parent]
        self._files = Stamps(records)
        self._line, self._ask_at = read_status(self._path), now + _LIVENESS_S


class WatchedPoints:
    """One run's series of the watched keys: the same as `read_series` gives."""

    def __init__(self, path: Path, patterns: tuple[str, ...], step_key: str | None) -> None:
        self.problem = ""  # Why the run cannot be read.
        self._path = path
        self._patterns = patterns
        self._step_key = step_key
        self._parts: dict[str | None, _PartPoints] = {}
        self._files: Stamps | None = None
        self.series: dict[str, Reduced] = {}

    def labels(self) -> list[str]:
        """Return every key that it has met, watched or not."""
        return [points.part.label(key) for points in self._parts.values() for key in points.keys]

    def has(self, pattern: str) -> bool:
        found = [(p.part, key) for p in self._parts.values() for key in p.keys]
        return any(p.label(key) in self.series and p.matches(key, pattern) for p, key in found)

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
        self.series = dict(pair for points in self._parts.values() for pair in points.series())
        return True

    def _read(self) -> None:
        run = open_run(self._path, self._step_key)
        parts = [part for part in parts_of(run) if part.stream != TRACE_STREAM]
        places = {part.stream: part.run._find_writers() for part in parts}
        folders = [place.path for writers in places.values() for place in writers.values()]
        # wandb resumes a run in a new folder beside its own.
        folders += [file.parent.parent for file in Place(self._path).wandb_files()[-1:]]
        self._files = Stamps([*folders, *(file for part in parts for file in part.run._files())])
        known, self._parts = self._parts, {}
        for part in parts:
            points = known.get(part.stream) or _PartPoints(part, self._patterns, is_plain=True)
            for _ in range(3):  # It may be rewound, and then turn out not to be plain.
                if points.read_on(places[part.stream]):
                    break
                points = _PartPoints(part, self._patterns, is_plain=points.is_plain)
            self._parts[part.stream] = points


class _PartPoints:
    """Holds bare numbers while one writer logs at rising steps, and otherwise rows to reduce."""

    def __init__(self, part: Part, patterns: tuple[str, ...], *, is_plain: bool) -> None:
        self.part = part
        self.is_plain = is_plain
        self.keys: dict[str, bool] = {}  # Whether each is watched.
        self._patterns = patterns
        self._readers: dict[LogFile, FileReader] = {}
        self._plain: dict[str, tuple[array[float], ...]] = defaultdict(
            lambda: (array("d"), array("d"))
        )
        self._rows: dict[str, KeyRows] = {}
        self._progress = Progress()
        self._starts: dict[str | None, list[float]] = {}

    def series(self) -> Iterator[tuple[str, Reduced]]:
        for key, (steps, values) in self._plain.items():
            line = np.array(steps), np.array(values)
            yield self.part.label(key), Reduced(line, {"": line})
        for key, rows in self._rows.items():
            if (reduced := rows.reduced(self._progress)).lines:
                yield self.part.label(key), reduced

    def read_on(self, writers: Writers) -> bool:
        """Return False if all must be read again: rows are gone, or are no longer plain."""
        if self.part.run._step_key and self.part.run._joined_keys():
            # A new line may give an earlier one its step, so the rows are read whole.
            self._plain.clear()
            self._rows, self._progress = {}, Progress()
            with suppress(ReadError):  # No row has the step yet. Any damage is met again below.
                self._extend(self._split(self.part.run.rows()), writers, joined=set())
                return True
        by_shard = {shard: place.logs() for shard, place in writers.items()}
        logs = {log: shard for shard, own in by_shard.items() for log in own}
        if not self._readers.keys() <= logs.keys():
            return False
        for own in by_shard.values():
            if not self._readers.keys() >= set(own):
                for log in with_restarts(own):
                    self._readers.setdefault(log, FileReader(log, self.part.run._step_key))
        if not self.is_plain:
            self._read_rows(logs, writers)
        elif any(logs.values()) or not all(self._read_plain(self._readers[log]) for log in logs):
            self.is_plain = False
            return False
        return not any(reader.cursor.stale for reader in self._readers.values())

    def _read_plain(self, reader: FileReader) -> bool:
        """Return False at the first point that needs reducing."""
        for block in reader.blocks(None, final=False):
            if isinstance(block, Transposed):
                keys = filter(self._is_watched, block.columns)
                columns = {key: block.points(key, with_times=False)[:2] for key in keys}
            elif block.rows and SHARD in block.rows[0]:
                return False
            else:
                columns = raw_series(block.flat_rows(), self._is_watched)
            for key, (steps, values) in columns.items():
                if any(map(is_number, values)):
                    if not is_rising([*self._plain[key][0][-1:], *steps]):
                        return False
                    for kept, new in zip(self._plain[key], (steps, values), strict=True):
                        kept.frombytes(as_floats(new).tobytes())
        return True

    def _read_rows(self, logs: dict[LogFile, str | None], writers: Writers) -> None:
        parts: _Parts = defaultdict(list)
        for log, shard in logs.items():
            for batch in self._readers[log].batches(final=False):
                rows = (row | {SHARD: shard} if shard else row for row in batch.flat_rows())
                for kind, own in self._split(rows).items():
                    parts[kind] += own
        self._extend(parts, writers, self.part.run._joined_keys())

    def _split(self, rows: Iterable[Row]) -> _Parts:
        parts: _Parts = defaultdict(list)
        for is_late, alike in groupby(self._progress.watch(rows), self._progress.is_late):
            together = list(alike)
            keys = filter(self._is_watched, {key: None for row in together for key in row})
            for key, own in split_by_key(together, keys).items():
                parts[is_late, key] += own
        return parts

    def _extend(self, parts: _Parts, writers: Writers, joined: set[str]) -> None:
        # After the rows, so that the attempt of each is known. `KeyRows` share this dict.
        self._starts.update(starts_of(writers))
        for is_late, key in sorted(parts, key=itemgetter(0)):
            kept = self._rows.setdefault(key, KeyRows(key, self._starts))
            replace = not is_late and key in joined
            kept.extend(rows_for(parts[is_late, key], key, last_run=False), replace=replace)

    def _is_watched(self, key: str) -> bool:
        if key not in self.keys and key not in NOT_METRICS:
            self.keys[key] = any(self.part.matches(key, pattern) for pattern in self._patterns)
        return self.keys.get(key, False)


def _stamp(name: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(name)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns
