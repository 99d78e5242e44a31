"""The runs of the wandb layer, which writes each call at once and holds nothing back.

So a step may have several lines, which read as one row; the summary of a run that is live or was
killed comes from its rows; and its processes share one config and one summary, in order of time.
"""

import math
import os
import re
from bisect import bisect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path

from steptally.formats.cursor import Cursor
from steptally.formats.jsonl.sink import parse_line, replay
from steptally.formats.records import SHARD, Points, Records, by_time, seconds
from steptally.formats.steps import StepFinder
from steptally.reading.changes import read_changes
from steptally.reading.folders import Place
from steptally.reading.logfile import FileReader
from steptally.schema.digest import Digest
from steptally.schema.layout import (
    CHANGES_FILE,
    CONFIG_STREAM,
    JOURNAL_STREAM,
    RESERVED_KEYS,
    STEP,
    SUMMARY_STREAM,
    TIME,
    Row,
)
from steptally.schema.wandb_record import JOINED, OPENED, RECORD, SETTLED, SINCE, read_record

Writers = Mapping[str | None, Place]

_NOT_VALUES = RESERVED_KEYS | {SHARD}
_MAX_LATE_ROWS = 1000  # Of those that may come between two lines of one row.
_BATCH_ROWS = 1000
_MEDIA_PATH = re.compile(r".*/step_-?\d+_[0-9a-f]{8,16}\.\w+")


def writers_in(directory: Path) -> Writers:
    return {None: Place(directory)} | Place(directory).shards()


def joined_keys(place: Place) -> set[str]:
    """Return the keys that a later call may have added to a step's row, or replaced in it."""
    if not any(os.path.exists(run / RECORD) for run in (place.path, place.path.parent)):
        return set()
    return set(_notes(place, JOINED))


def join_lines(lines: Iterator[Row], place: Place) -> Iterator[Row]:
    """Move each joined key to the open row's first line. A higher step or a restart ends a row."""
    if not (joined := joined_keys(place)):
        yield from lines
        return
    openings = _openings(place)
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


def by_step_key(rows: Iterator[Row], place: Place, step_key: str, key: str | None) -> Iterator[Row]:
    """Give joined rows another column as their step, which only one of their lines may have had."""
    finder = StepFinder(Cursor(place.path), step_key, key)
    while batch := list(islice(rows, _BATCH_ROWS)):
        numbers = range(finder.rows_seen + 1, finder.rows_seen + len(batch) + 1)
        yield from finder.assign(Records(batch, numbers, "row")).flat_rows()
    finder.report(final=True)


def last_of_each_step(points: Points, place: Place) -> Points:
    """Do for one joined key what `join_lines` does for them all. The points need their times."""
    kept: list[int] = []
    openings = _openings(place)
    for _, of_attempt in groupby(enumerate(points.times), lambda point: bisect(openings, point[1])):
        open_step, slot = -math.inf, 0
        for index, _ in of_attempt:
            step = points.steps[index]
            if step > open_step or len(kept) - slot > _MAX_LATE_ROWS:
                open_step, slot = step, len(kept)
            if step == open_step:
                kept[slot : slot + 1] = [index]
            else:
                kept.append(index)
    return Points(*([part[index] for index in kept] for part in points))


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
    digest_rows(writers, digest := Digest(definitions))
    return digest.over(stored_summary(writers))


def stored_summary(writers: Writers) -> Row:
    return _changes(writers, SUMMARY_STREAM)


def digest_rows(writers: Writers, digest: Digest) -> int | None:
    """Feed the digest from one reading of the rows, and return their highest step."""
    since: dict[str, float] = {}
    for place in writers.values():
        since |= {key: max(at, since.get(key, 0.0)) for key, at in _notes(place, SINCE).items()}
    highest = None
    for row in by_time(join_lines(_lines(place), place) for place in writers.values()):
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


def _openings(place: Place) -> list[float]:
    return sorted(_notes(place, OPENED).values())


def _notes(place: Place, prefix: str) -> Row:
    notes = read_changes(place.path, JOURNAL_STREAM).items()
    return {name.removeprefix(prefix): value for name, value in notes if name.startswith(prefix)}


def _changes(writers: Writers, stream: str) -> Row:
    def timed(place: Place) -> Iterator[Row]:
        with suppress(FileNotFoundError):  # Read whole, so that no shard keeps a file open.
            lines = (place.path / stream / CHANGES_FILE).read_bytes().splitlines()
            yield from ({TIME: (parse_line(line) or {}).get(TIME), "line": line} for line in lines)

    return replay(change["line"] for change in by_time(map(timed, writers.values())))


def _lines(place: Place) -> Iterator[Row]:
    """Yield them unflattened, so that a histogram can be told from the values."""
    for log in place.logs():
        for batch in FileReader(log).batches(final=True):
            for step, row in zip(batch.steps, batch.rows, strict=True):
                yield {TIME: 0.0} | row | {STEP: step}


def _is_medium(value: object) -> bool:
    return type(value) is dict or (type(value) is str and bool(_MEDIA_PATH.fullmatch(value)))
