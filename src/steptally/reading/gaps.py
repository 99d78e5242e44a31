"""Warn of rows that a run has only in a file that is not being read.

Each open of a run chooses its own sinks, so the best format may lack rows. The manifest says which
files are whole. Where it does not vouch for one, rows are compared by their times.
"""

import time
import warnings
from array import array
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from steptally.errors import ReadError, SteptallyWarning
from steptally.formats.csv.parser import TextTable
from steptally.formats.cursor import BLOCK_BYTES, LIVE_SECONDS
from steptally.formats.events.parser import is_event_file_name, is_mindspore_name
from steptally.reading.folders import JSON_LINES, Folder, Location
from steptally.reading.logfile import FileReader, LogFile
from steptally.schema.layout import TIME
from steptally.util import source

# Below this, comparing every row costs next to nothing.
_SMALL_BYTES = 256 << 10
# A spreadsheet that saves the CSV again keeps 15 digits.
_ROUNDING_SECONDS = 1e-5


def warn_of_gaps(location: Location, logs: list[LogFile]) -> bool:
    """`logs` are the files that are being read. Say whether there was a warning."""
    holders = []
    if logs and not (location.is_file or location.only_monitors):
        with suppress(ReadError):  # Reading itself reports a file that it needs.
            holders = _holders_of_other_rows(location.folder, logs)
    if holders:
        warnings.warn(
            f"{logs[-1].path} lacks some of the run's rows, as when its sink was off in one "
            "session, and they were left out. To read them, open one of these by its own path: "
            f"{', '.join(log.path.name for log in holders)}.",
            SteptallyWarning,
            stacklevel=2,
        )
    return bool(holders)


def _holders_of_other_rows(folder: Folder, logs: list[LogFile]) -> list[LogFile]:
    main, whole = logs[-1], folder.manifest.whole if folder.manifest else {}
    unread = [log for log in folder.own_logs() if log not in logs]
    if whole.get(_sink_name(main)):
        # Only a file that stood in for it, when it could not be continued, may have more.
        alike = [log for log in unread if log.settings and log.settings == main.settings]
        unread = [log for log in alike if log.path.name not in whole]
    elif whole and main.writer_open and _sink_name(main) not in whole:
        in_use = [log for log in unread if _sink_name(log) in whole]
        # New JSON lines are joined to the others once they have a row.
        if not any(log.settings.get("format") in JSON_LINES and log.is_empty() for log in in_use):
            return in_use
    stats = tuple(source.stat(log.path) for log in (*logs, *unread))
    return _compare(tuple(logs), tuple(unread), stats)


@lru_cache(maxsize=256)
def _compare(logs: tuple[LogFile, ...], unread: tuple[LogFile, ...], _: object) -> list[LogFile]:
    if len(logs) == 1 and source.stat(logs[0].path).size > _SMALL_BYTES:
        unread = tuple(log for log in unread if not _agrees(log, logs[0]))
    if not unread:
        return []
    import numpy as np

    ours = np.sort(_times(logs))
    if not len(ours) and logs[-1].first_counters() is not None:
        return []  # Another tool's layout, such as Ray's.
    ours = np.append(ours, np.inf)
    # A live writer appends a block to one file after another.
    due = max([time.time() - LIVE_SECONDS, *ours[-2:-1]]) if logs[-1].writer_open else np.inf

    def has_more(log: LogFile) -> bool:
        times = np.array(_times([log], only_first=is_event_file_name(log.path.name)))
        nearest = ours[np.searchsorted(ours, times - _ROUNDING_SECONDS)]
        return bool(((nearest > times + _ROUNDING_SECONDS) & (times <= due)).any())

    return list(filter(has_more, unread))


def _agrees(log: LogFile, main: LogFile) -> bool:
    """A quick test for large files. An event file is one attempt, so its first row tells."""
    if (log.first_counters() or {}).get(TIME) != (main.first_counters() or {}).get(TIME):
        return False
    return is_event_file_name(log.path.name) or _outline(log) == _outline(main)


def _outline(log: LogFile) -> tuple[int, object]:
    """Return the number of lines under any header, and the last row's time."""
    reader = FileReader(log, quiet=True)
    parser = reader.find_parser(final=False)
    if log.settings.get("format") == "jsonl.zst":
        lines = sum(block.height for block in reader.column_blocks(frozenset(), final=False))
    else:
        with reader.cursor.opened():
            starts = range(0, reader.cursor.size, BLOCK_BYTES)
            lines = sum(reader.cursor.read_at(at, BLOCK_BYTES).count(b"\n") for at in starts)
    return lines - isinstance(parser, TextTable), log.last_time()


def _times(logs: Iterable[LogFile], *, only_first: bool = False) -> "array[float]":
    blocks = (b for log in logs for b in FileReader(log, key=TIME, quiet=True).raw_rows(final=True))
    found = islice((row.get(TIME) for b in blocks for row in b.rows), 1 if only_first else None)
    return array("d", (at for at in found if isinstance(at, int | float) and abs(at) < 1e300))


def _sink_name(log: LogFile) -> str:
    if log.settings or not is_event_file_name(log.path.name):
        return log.path.name
    return "mindspore" if is_mindspore_name(log.path.name) else "tensorboard"
