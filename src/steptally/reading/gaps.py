"""Warn of rows that a run has only in a file that is not being read.

Each session chooses its own sinks, so the best format may lack whole sessions. A row is known in
every format by its time.
"""

import re
import time
import warnings
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeGuard

import orjson

from steptally.errors import ReadError, SteptallyWarning
from steptally.layout import MANIFEST, TIME
from steptally.manifest import read_manifest
from steptally.reading.cursor import BLOCK_BYTES, LIVE_SECONDS
from steptally.reading.events.parser import is_event_file_name
from steptally.reading.folders import Folder, Place
from steptally.reading.logfile import FileReader, LogFile

# Below this, comparing every row costs next to nothing.
_SMALL_BYTES = 256 << 10
# A live writer appends a batch to one file after another.
_CATCH_UP_SECONDS = 1.0
# A spreadsheet that saves the CSV again keeps 15 digits.
_ROUNDING_SECONDS = 1e-5
_TIME_TEXT = re.compile(rb"[0-9]+\.[0-9]+")  # The first fraction of a row.

Stamp = tuple[int, int]


def warn_of_gaps(place: Place, logs: list[LogFile]) -> None:
    """`logs` are the files that are being read."""
    _warn(logs, _unread(place, logs))


class GapWatch:
    """Looks again only when a session may have begun or ended, and warns once of each file."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._stamps: tuple[Stamp, list[Stamp], list[Stamp]] | None = None
        self._reported: list[LogFile] = []

    def check(self, logs: list[LogFile]) -> None:
        unread = [log for log in _unread(self._place, logs) if log not in self._reported]
        old = self._stamps
        new = self._stamps = _stamp(self._place.path / MANIFEST), _stamps(logs), _stamps(unread)
        if old is None or old[0] != new[0] or (old[1] == new[1] and old[2] != new[2]):
            self._reported += _warn(logs, unread)


def _unread(place: Place, logs: list[LogFile]) -> list[LogFile]:
    if place.only_monitors or not logs or not place.path.is_dir():
        return []
    return [log for log in Folder(place.path).own_logs() if log not in logs]


def _warn(logs: list[LogFile], unread: list[LogFile]) -> list[LogFile]:
    try:
        holders = _holders_of_missing_rows(logs, unread) if unread else []
    except (ReadError, OSError):  # Reading itself reports a file that it needs.
        return []
    if holders:
        warnings.warn(
            f"{logs[-1].path} lacks some of the run's rows, as when its sink was off in one "
            "session, and they were left out. To read them, open one of these by its own path: "
            f"{', '.join(log.path.name for log in holders)}.",
            SteptallyWarning,
            stacklevel=2,
        )
    return holders


def _holders_of_missing_rows(logs: list[LogFile], unread: list[LogFile]) -> list[LogFile]:
    main = logs[-1]
    if main.first_counters() is not None and _first_time(main) is None and not _has_times(main):
        return []  # Another tool's layout, such as Ray's.
    # An event file is one session, so its first row speaks for all of them.
    starts = {log: _first_time(log) for log in unread if is_event_file_name(log.path.name)}
    tables = [log for log in unread if log not in starts]
    if logs == [main] and _stamp(main.path)[0] > _SMALL_BYTES and _agrees(main, tables, starts):
        return []
    theirs = {log: array("d", _times(log)) for log in tables}
    theirs |= {log: array("d", [start]) for log, start in starts.items() if start is not None}
    before = _stamps(logs)
    ours = array("d", sorted(at for log in logs for at in _times(log)))
    earliest = {
        log: min((at for at in times if not _is_among(at, ours)), default=None)
        for log, times in theirs.items()
    }
    missing = {log: at for log, at in earliest.items() if at is not None}
    if any(map(_is_live, missing)) and _grows(logs, before):
        return [log for log, at in missing.items() if ours and at < ours[-1]]
    return list(missing)


def _is_among(at: float, ordered: Sequence[float]) -> bool:
    index = bisect_left(ordered, at - _ROUNDING_SECONDS)
    return index < len(ordered) and ordered[index] <= at + _ROUNDING_SECONDS


def _agrees(main: LogFile, tables: list[LogFile], starts: dict[LogFile, float | None]) -> bool:
    """A quick test that parses nothing: as many lines, and the same first and last rows."""
    first = _first_time(main)
    wanted = [orjson.dumps(at) for at in starts.values() if at not in (None, first)]
    if not tables and not wanted:
        return True
    counts = {_count_rows(log, []) for log in tables}
    if is_event_file_name(main.path.name) or counts - {_count_rows(main, wanted)} or wanted:
        return False
    return all(_first_time(log) == first and _ends_alike(main, log) for log in tables)


def _count_rows(log: LogFile, wanted: list[bytes]) -> int:
    """Count the lines under the header, and take each text that turns up off `wanted`."""
    count = 0
    with log.path.open("rb") as file:
        is_json = file.peek(1).startswith(b"{")
        while block := file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES):
            count += block.count(b"\n")
            while wanted and wanted[0] in block:
                wanted[:] = [text for text in wanted if text not in block]
    return count - (not is_json)


def _ends_alike(one: LogFile, other: LogFile) -> bool:
    def last_time(log: LogFile) -> bytes | None:
        with log.path.open("rb") as file:
            file.seek(max(0, _stamp(log.path)[0] - BLOCK_BYTES))
            last_line = file.read().rstrip().rpartition(b"\n")[2]
        found = _TIME_TEXT.search(last_line)
        return found[0] if found else None

    return last_time(one) == last_time(other)


def _is_live(log: LogFile) -> bool:
    size, written_ns = _stamp(log.path)
    manifest = read_manifest(log.path.parent)
    closed = manifest.closed if manifest else None
    sizes = closed.get("files") if isinstance(closed, dict) else None
    is_as_closed = isinstance(sizes, dict) and sizes.get(log.path.name) == [size, written_ns]
    return not is_as_closed and time.time() - written_ns / 1e9 < LIVE_SECONDS


def _grows(logs: list[LogFile], before: list[Stamp]) -> bool:
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    while _stamps(logs) == before:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _times(log: LogFile) -> Iterator[float]:
    for records in FileReader(log, key=TIME, quiet=True).records(final=True):
        yield from (at for row in records.rows if _is_time(at := row.get(TIME)))


def _has_times(log: LogFile) -> bool:
    return bool(log.settings) and next(_times(log), None) is not None


def _first_time(log: LogFile) -> float | None:
    at = (log.first_counters() or {}).get(TIME)
    return at if _is_time(at) else None


def _is_time(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < 1e300


def _stamps(logs: list[LogFile]) -> list[Stamp]:
    return [_stamp(log.path) for log in logs]


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns
