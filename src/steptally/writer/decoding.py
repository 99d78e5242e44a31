"""From the queue's records to the rows that sinks take. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, islice
from typing import Any, NamedTuple

from steptally import core
from steptally.alerts.keys import FINITE, Numbers, Track
from steptally.core import records
from steptally.core.records import ParsedRows
from steptally.formats.media.values import SerializedEvent, SplitRow
from steptally.formats.spelling import find_nonfinite, flatten
from steptally.schema.layout import ROOT_STEP, STEP, TIME, Row
from steptally.writer import media
from steptally.writer.media import Files, KeyUsage

Segment = ParsedRows | list[Row]

_MAX_PATH_CHARS = 1024


class RowsDigest(NamedTuple):
    """What the writer must know of some rows of one stream, whatever their sinks."""

    first_step: int
    highest_step: int
    latest_time: float
    nonfinite: dict[str, Any] | None  # The first NaN or infinity: key, step, root_step and time.
    numbers: Numbers
    rows: Sequence[Row] = ()  # Only of the streams that the writer itself reads.

    def joined(self, later: "RowsDigest") -> "RowsDigest":
        """Return the digest of both, which takes over this one's `numbers`."""
        self.numbers.extend(later.numbers)
        return RowsDigest(
            self.first_step,
            max(self.highest_step, later.highest_step),
            max(self.latest_time, later.latest_time),
            self.nonfinite or later.nonfinite,
            self.numbers,
            (*self.rows, *later.rows),
        )


class Decoded:
    """One stream's share of a batch, in order: segments that the C has parsed, and other rows."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.files: Files = {}
        self.usage = KeyUsage()
        self._rows: list[Row] | None = None

    @property
    def rows(self) -> list[Row]:
        # Not a `cached_property`: on Python 3.11 all threads would wait for one lock.
        if self._rows is None:
            self._rows = list(chain.from_iterable(map(rows_of, self.segments)))
        return self._rows

    def outlines(self) -> Iterator[Row]:
        """Yield the rows, at less cost than `rows`, since an array may come as None."""
        for segment in self.segments:
            yield from segment if isinstance(segment, list) else segment.outlines()

    def digest(self) -> RowsDigest:
        return reduce(RowsDigest.joined, map(_digest, self.segments))

    def add(self, row: Row) -> None:
        if self.segments and isinstance(last := self.segments[-1], list):
            last.append(row)
        else:
            self.segments.append([row])


def _digest(segment: Segment) -> RowsDigest:
    if not isinstance(segment, list):
        return RowsDigest(
            segment.first_step,
            segment.highest_step,
            segment.latest_time,
            _first_nonfinite(segment.first_nonfinite()),
            _parsed_numbers(segment),
        )
    steps, times = [row[STEP] for row in segment], [row[TIME] for row in segment]
    return RowsDigest(
        steps[0], max(steps), max(times), _first_nonfinite(segment), _numbers(segment)
    )


def _parsed_numbers(segment: ParsedRows) -> Numbers:
    finite, others = segment.numbers()
    if others and len(set(keys := segment.flat_keys())) < len(keys):
        return _numbers(segment.outlines())  # To the C, "a/b" and "b" inside "a" are two keys.
    return Numbers(set(finite), {key: Track(*track) for key, *track in others})


def _numbers(rows: list[Row]) -> Numbers:
    numbers = Numbers()
    finite, tracks = numbers.finite, numbers.tracks
    for row in rows:
        for key, value in (flatten(row) if dict in map(type, row.values()) else row).items():
            if type(value) is float and not math.isfinite(value):
                step = row[STEP]
                seen: Any = step, row.get(ROOT_STEP, step), row[TIME], repr(value)
                earlier = numbers.track_of(key) or Track()
                finite.discard(key)
                tracks[key] = earlier.joined(Track(seen, None, False, seen, 1, step))
            elif type(value) is float or type(value) is int:
                if key in tracks:
                    tracks[key] = tracks[key].joined(FINITE)
                else:
                    finite.add(key)
    return numbers


def _first_nonfinite(rows: list[Row]) -> dict[str, Any] | None:
    for row in rows:
        for path, _ in find_nonfinite(row):
            return {
                "key": path[:_MAX_PATH_CHARS],
                "step": row[STEP],
                "root_step": row.get(ROOT_STEP, row[STEP]),
                "time": row[TIME],
            }
    return None


def rows_of(segment: Segment) -> list[Row]:
    return segment if isinstance(segment, list) else segment.rows()


def decode(data: bytes | memoryview) -> dict[int, Decoded]:
    """Sort records by stream."""
    streams: dict[int, Decoded] = defaultdict(Decoded)
    for run in core.split(data):
        if isinstance(run, bytes):
            _add_rows(streams, records.unpack(run, _as_list))
        else:
            streams[run.stream].segments.append(run)
            streams[run.stream].usage.plain.update(run.flat_keys())
    return streams


def _as_list(array: Any) -> Any:
    """A float32 becomes the float that has its shortest digits, so that every sink writes those."""
    if array.dtype.char == "f":
        import numpy as np

        array = np.frombuffer(core.widen_singles(array.tobytes()), "<f8").reshape(array.shape)
    return array.tolist()


def decode_some(
    data: bytes | memoryview, wanted: range, *, arrays_aside: bool
) -> dict[int, Decoded]:
    """Decode only some rows, in Python. With `arrays_aside`, each array becomes a file as it is."""
    streams: dict[int, Decoded] = defaultdict(Decoded)
    found = records.unpack(data, (lambda array: array) if arrays_aside else _as_list)
    for head, values in islice(found, wanted.start, wanted.stop):
        if arrays_aside and head.kind != records.SERIALIZED:
            values = media.with_arrays_aside(values, head.step, streams[head.stream].files)
        _add_rows(streams, [(head, values)], arrays_aside)
    return streams


def _add_rows(
    streams: dict[int, Decoded], found: Iterable[tuple[records.Head, Row]], as_is: bool = False
) -> None:
    for head, values in found:
        decoded, row = streams[head.stream], head.stamps()
        if head.kind == records.SERIALIZED:
            row = SerializedEvent(row)
            ((row.sink, row.payload),) = values.items()
        elif head.kind == records.SPLIT_ROW:
            row = _split_row(row, values["row"], {} if as_is else values["charts"], decoded)
        elif head.kind == records.MEDIA and not as_is:
            ((key, order),) = values.items()
            row[key] = media.make(key, order, row, decoded.files, decoded.usage)
        else:
            row.update(values)
            is_nested = dict in map(type, values.values())
            decoded.usage.plain.update(flatten(values) if is_nested else values)
        decoded.add(row)


def _split_row(stamps: Row, values: Row, charts: Row, decoded: Decoded) -> SplitRow:
    row = SplitRow(stamps | values)
    row.charted = row | {
        key: recipe and media.make(key, (None, *recipe), stamps, decoded.files, decoded.usage)
        for key, recipe in charts.items()
    }
    return row
