"""The runs of the wandb layer, which writes each call at once and holds nothing back.

So a step may have several lines, which read as one row; the summary of a run that is live or was
killed comes from its rows; and its processes share one config and one summary, in order of time.
"""

import re
from bisect import bisect
from collections.abc import Iterator
from itertools import groupby, islice

from steptally.formats.cursor import Cursor
from steptally.formats.jsonl.sink import parse_line, replay
from steptally.formats.records import SHARD, RawRows, by_time, seconds
from steptally.formats.steps import StepFinder
from steptally.reading.config import change_lines, read_changes
from steptally.reading.folders import Location, Writers
from steptally.reading.logfile import FileReader
from steptally.schema.digest import SummaryDigest
from steptally.schema.layout import (
    CONFIG_STREAM,
    JOURNAL_STREAM,
    RESERVED_KEYS,
    STEP,
    SUMMARY_STREAM,
    TIME,
    Row,
)
from steptally.schema.wandb_record import JOINED, OPENED, RECORD, SETTLED, SINCE, read_record
from steptally.util import source

_NOT_VALUES = RESERVED_KEYS | {SHARD}
_MAX_LATE_ROWS = 1000  # Of those that may come between two lines of one row.
_BLOCK_ROWS = 1000
_MEDIA_PATH = re.compile(r".*/step_-?\d+_[0-9a-f]{8,16}\.\w+")


def joined_keys(location: Location) -> set[str]:
    """Return the keys that a later call may have added to a step's row, or replaced in it."""
    if not any(source.stat(run / RECORD).is_file for run in (location.path, location.path.parent)):
        return set()
    return set(_notes(location, JOINED))


def join_lines(lines: Iterator[Row], location: Location) -> Iterator[Row]:
    """Move each joined key to the open row's first line. A higher step or a restart ends a row."""
    if not (joined := joined_keys(location)):
        yield from lines
        return
    openings = _openings(location)
    for _, of_attempt in groupby(lines, lambda line: bisect(openings, seconds(line.get(TIME)))):
        held: list[Row] = []
        for line in of_attempt:
            if held and (line[STEP] > held[0][STEP] or len(held) > _MAX_LATE_ROWS):
                yield from held
                held = []
            if is_further := bool(held) and line[STEP] == held[0][STEP]:
                # A call's media come before its values, so these may still be the first call's.
                values = line.keys() - _NOT_VALUES
                moved = values if held[0].keys().isdisjoint(values - joined) else joined
                held[0] |= {key: line.pop(key) for key in list(line) if key in moved}
            if not is_further or line.keys() - _NOT_VALUES:
                held.append(line)
        yield from held


def by_step_key(
    rows: Iterator[Row], location: Location, step_key: str, key: str | None, *, final: bool
) -> Iterator[Row]:
    """Give joined rows another column as their step, which only one of their lines may have had."""
    finder = StepFinder(Cursor(location.path), step_key)
    while block := list(islice(rows, _BLOCK_ROWS)):
        numbers = range(finder.rows_seen + 1, finder.rows_seen + len(block) + 1)
        yield from finder.assign(RawRows(block, numbers, "row")).flat_rows()
    finder.report(key, final=final)


def config_updates(writers: Writers) -> Row:
    """Return what all the processes have changed, if this is a run of the layer with several."""
    return _changes(writers, CONFIG_STREAM) if len(writers) > 1 and _record(writers) else {}


def unsettled_summary(writers: Writers) -> Row | None:
    """Return None if the stored summary is whole, or the run is not the layer's."""
    definitions = _record(writers).get("summaries")
    if not isinstance(definitions, dict):
        return None
    if len(writers) == 1 and read_changes(writers[None].path, JOURNAL_STREAM).get(SETTLED):
        return None
    digest_rows(writers, digest := SummaryDigest(definitions))
    return digest.over(stored_summary(writers))


def stored_summary(writers: Writers) -> Row:
    return _changes(writers, SUMMARY_STREAM)


def digest_rows(writers: Writers, digest: SummaryDigest) -> int | None:
    """Feed the digest from one reading of the rows, and return their highest step."""
    since: dict[str, float] = {}
    for location in writers.values():
        since |= {key: max(at, since.get(key, 0.0)) for key, at in _notes(location, SINCE).items()}
    highest = None
    for row in by_time(join_lines(_lines(location), location) for location in writers.values()):
        highest = row[STEP] if highest is None else max(highest, row[STEP])
        left_out = [key for key in since.keys() & row.keys() if row[TIME] < since[key]]
        for key in (*left_out, *RESERVED_KEYS):
            row.pop(key, None)
        if not {str, dict}.isdisjoint(map(type, row.values())):
            row = {key: value for key, value in row.items() if not _is_medium(value)}
        digest.add(row)
    return highest


def _record(writers: Writers) -> Row:
    return read_record(writers[None].path) if None in writers else {}


def _openings(location: Location) -> list[float]:
    return sorted(_notes(location, OPENED).values())


def _notes(location: Location, prefix: str) -> Row:
    notes = read_changes(location.path, JOURNAL_STREAM).items()
    return {name.removeprefix(prefix): value for name, value in notes if name.startswith(prefix)}


def _changes(writers: Writers, stream: str) -> Row:
    def timed(location: Location) -> Iterator[Row]:
        for line in change_lines(location.path, stream):
            yield {TIME: (parse_line(line) or {}).get(TIME), "line": line}

    return replay(change["line"] for change in by_time(map(timed, writers.values())))


def _lines(location: Location) -> Iterator[Row]:
    """Yield them unflattened, so that a histogram can be told from the values."""
    for log in location.logs():
        for block in FileReader(log).blocks(final=True):
            for step, row in zip(block.steps, block.rows, strict=True):
                yield {TIME: 0.0} | row | {STEP: step}


def _is_medium(value: object) -> bool:
    return type(value) is dict or (type(value) is str and bool(_MEDIA_PATH.fullmatch(value)))
