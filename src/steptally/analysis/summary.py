"""Sum up every key of a run, over the points that `series` gives, without holding them.

One reading serves for a key that one writer logs at rising steps. For the others, a second reading
reduces the rows in step order.
"""

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

from steptally.analysis.selection import parts_with_steps
from steptally.analysis.series import (
    Coverage,
    Progress,
    shard_name,
    step_notes,
)
from steptally.formats.records import Step
from steptally.reading import Run
from steptally.reading.pooling import OPERATIONS
from steptally.reading.reduction import (
    Point,
    Reducer,
    Shard,
    is_number,
    needed_for,
    only,
    shard_of,
    step_of,
)
from steptally.reading.run import NOT_METRICS
from steptally.schema.layout import STEP, Row

Fields = dict[str, Any]

_LONGEST_HELD_TEXT = 200


@dataclass(slots=True)
class KeySummary:
    """Where the shards have no value together, the last or the extremes are None."""

    count: int = 0
    last: Any = None
    last_step: Step = -math.inf
    is_numeric: bool = False
    # Each is a value and the first step that had it. NaN is neither.
    lowest: tuple[float, Step] | None = None
    highest: tuple[float, Step] | None = None
    # Some step was not above those before it; some step was below them.
    needs_reducing: bool = False
    goes_back: bool = False
    # The rest is set only in a run with shards.
    by_shard: dict[str, "KeySummary"] = field(default_factory=dict)
    # The shards that went into the last value, and the number of all that have rows.
    shards: tuple[Shard, ...] = ()
    shard_count: int = 0
    # The last point, if some shard has yet to reach its step. Such points are only counted.
    ahead: Point | None = None

    def add(self, step: Step, value: Any) -> None:
        self.count += 1
        self.last = value
        if step > self.last_step:
            self.last_step = step
        else:
            self.needs_reducing = True
            self.goes_back |= step < self.last_step
        if type(value) is float or isinstance(value, int):
            self.is_numeric = True
            if value == value:
                if self.lowest is None or value < self.lowest[0]:
                    self.lowest = value, step
                if self.highest is None or value > self.highest[0]:
                    self.highest = value, step

    @property
    def is_flat(self) -> bool:
        return all(own.lowest == own.highest for own in self.by_shard.values() or [self])


class Summary(NamedTuple):
    keys: dict[str, KeySummary]
    notes: tuple[str, ...]


class _Hashed(NamedTuple):
    """Stands in for a long text or a list, which the reduction only compares."""

    digest: int


def summarise(run: Run) -> Summary:
    progress = Progress()
    writers = [_StepOrder(partial(run._rows_of, *writer)) for writer in run._find_writers().items()]
    own: dict[Shard, dict[str, KeySummary]] = defaultdict(lambda: defaultdict(KeySummary))
    for writer in writers:
        for row in progress.watch(writer.as_written()):
            summaries, step = own[shard_of(row)], row[STEP]
            for key, value in row.items():
                if value is not None and key not in NOT_METRICS:
                    summaries[key].add(step, value)
    by_key: dict[str, dict[Shard, KeySummary]] = defaultdict(dict)
    for shard, summaries in own.items():
        for key, summary in summaries.items():
            by_key[key][shard] = summary

    whole = {key: _Tally(found, progress) for key, found in by_key.items() if len(found) > 1}
    alone = {
        shard: {key: _Tally({shard: s}, progress) for key, s in found.items() if s.needs_reducing}
        for shard, found in own.items()
    }
    _reduce(run, writers, whole, alone)
    tallies = [*whole.items(), *(pair for found in alone.values() for pair in found.items())]
    _restore_hashed(run, [(key, tally.summary) for key, tally in tallies])
    for shard, found in alone.items():
        for key, tally in found.items():
            by_key[key][shard] = tally.summary

    keys = {}
    for key, shards in by_key.items():
        keys[key] = summary = whole[key].result() if key in whole else next(iter(shards.values()))
        if any(progress.shards):
            by_shard = {shard_name(shard): each for shard, each in shards.items()}
            keys[key] = replace(summary, by_shard=by_shard, shard_count=len(progress.shards))
    is_stale = any(tally.attempt < tally.latest_attempt for _, tally in tallies)
    goes_back = any(tally.goes_back for _, tally in tallies) and not run._starts()
    return Summary(keys, step_notes(run, is_stale=is_stale, goes_back=goes_back))


def list_run(run: Run) -> tuple[Fields, list[str]]:
    """Return what `ls` shows of a run, and notes."""
    parts, notes = parts_with_steps(run)
    times = [path.stat().st_mtime for part in parts for path in part.run._files()]
    keys = []
    for part in parts:
        summary = summarise(part.run)
        notes += summary.notes
        for key, own in summary.keys.items():
            fields = describe(
                own, lambda s: {"count": s.count, "step": s.last_step, "last": s.last}
            )
            keys.append({"key": key, "stream": part.stream, **fields})
    age_s = max(0.0, time.time() - max(times)) if times else None
    listing = {"path": str(run.path), "age_seconds": age_s, "streams": run.streams}
    return listing | {"shards": run.shards, "keys": keys}, notes


def describe(summary: KeySummary, fields: Callable[[KeySummary], Fields]) -> Fields:
    """Return the key's fields for JSON. In a sharded run there are more, and each shard's own."""
    if not summary.by_shard:
        return fields(summary)
    ahead = None
    if point := summary.ahead:
        shards = list(map(shard_name, point.shards))
        ahead = {"step": point.step, "last": point.value, "shards": shards}
    return fields(summary) | {
        "shards": list(map(shard_name, summary.shards) if summary.shards else summary.by_shard),
        "shard_count": summary.shard_count,
        "ahead": ahead,
        "repeats_steps": any(own.needs_reducing for own in summary.by_shard.values()),
        "by_shard": {name: fields(own) for name, own in summary.by_shard.items()},
    }


def range_by_shard(described: Fields, name: str) -> list[Any]:
    """Return the lowest and highest of the shards' own values; or the values, if not numbers."""
    by_shard = described.get("by_shard", {})
    # The last value of a shard that stopped earlier belongs to another part of the run.
    shards = described.get("shards", ()) if name == "last" else by_shard
    own = [by_shard[shard][name] for shard in shards if by_shard[shard][name] is not None]
    if own and all(map(is_number, own)):
        return [OPERATIONS[end](own) for end in ("min", "max")]
    return own


class _Tally:
    """Sums up the reduced points of one key, which come in step order."""

    def __init__(self, unreduced: dict[Shard, KeySummary], progress: Progress) -> None:
        self.summary = KeySummary(
            is_numeric=any(own.is_numeric for own in unreduced.values()),
            needs_reducing=any(own.needs_reducing for own in unreduced.values()),
        )
        self.goes_back = any(own.goes_back for own in unreduced.values())
        self.attempt = self.latest_attempt = 0
        last_steps = {shard: own.last_step for shard, own in unreduced.items()}
        self._awaited, self._coverage = progress.awaited(last_steps), Coverage(last_steps)
        self._has_refusal = False

    def add(self, point: Point) -> None:
        summary = self.summary
        self._coverage.add(point)
        if point.attempt != self.attempt:
            self.attempt = point.attempt
            self.latest_attempt = max(point.attempt, self.latest_attempt)
        if self._awaited.is_ahead(point):
            summary.count += 1
            summary.ahead = point
            return
        summary.shards = point.shards
        summary.add(point.step, point.value)
        self._has_refusal |= bool(point.refusal)

    def result(self) -> KeySummary:
        if self._has_refusal or self._coverage.is_mostly_partial:
            return replace(self.summary, lowest=None, highest=None)
        return self.summary


def _reduce(
    run: Run,
    writers: list["_StepOrder"],
    whole: dict[str, _Tally],
    alone: dict[Shard, dict[str, _Tally]],
) -> None:
    """Give the tallies their points: over all shards, and of each shard alone."""
    if not (keys := set(whole).union(*alone.values())):
        return
    needed, starts = needed_for(keys), run._starts()
    together = Reducer("auto", starts)
    reducers = {shard: Reducer("auto", starts) for shard, tallies in alone.items() if tallies}
    in_order = heapq.merge(*(writer.by_step(needed) for writer in writers), key=step_of)
    for _, rows_of_step in groupby(in_order, step_of):
        rows = list(rows_of_step)
        work = [(whole, together, rows)] + [
            (alone[shard], reducer, [row for row in rows if shard_of(row) == shard])
            for shard, reducer in reducers.items()
        ]
        for tallies, reducer, own_rows in work:
            for key, point in reducer.step(own_rows).items() if tallies else ():
                if key in tallies:
                    tallies[key].add(point)


def _hashed(value: Any) -> Any:
    is_long = type(value) is list or (type(value) is str and len(value) > _LONGEST_HELD_TEXT)
    return _Hashed(hash(value if type(value) is str else repr(value))) if is_long else value


def _restore_hashed(run: Run, summaries: list[tuple[str, KeySummary]]) -> None:
    """Read once more, for the last values that were too long to hold."""
    wanted = {(key, s.last_step) for key, s in summaries if type(s.last) is _Hashed}
    for key, summary in summaries:
        if summary.ahead and type(summary.ahead.value) is _Hashed:
            wanted.add((key, summary.ahead.step))
    found: dict[_Hashed, Any] = {}
    for row in run.rows() if wanted else ():
        values = [row.get(key) for key, step in wanted if row[STEP] == step]
        found |= {mark: value for value in values if type(mark := _hashed(value)) is _Hashed}
    for _, summary in summaries:
        if type(summary.last) is _Hashed:
            summary.last = found.get(summary.last)
        if summary.ahead and type(summary.ahead.value) is _Hashed:
            summary.ahead = summary.ahead._replace(value=found.get(summary.ahead.value))


class _StepOrder:
    """Sorts one writer's rows by reading them twice, and holds only those that came late."""

    def __init__(self, read: Callable[[], Iterator[Row]]) -> None:
        self._read = read
        self._count = 0
        self._late: list[Row] = []

    def as_written(self) -> Iterator[Row]:
        highest = -math.inf
        for row in self._read():
            self._count += 1
            if row[STEP] < highest:
                self._late.append({key: _hashed(value) for key, value in row.items()})
            else:
                highest = row[STEP]
            yield row

    def by_step(self, keys: frozenset[str]) -> Iterable[Row]:
        late = (only(row, keys) for row in sorted(self._late, key=step_of))
        return heapq.merge(self._in_order(keys), late, key=step_of)

    def _in_order(self, keys: frozenset[str]) -> Iterator[Row]:
        highest = -math.inf
        for row in islice(self._read(), self._count):  # A live run has grown since.
            if row[STEP] >= highest:
                highest = row[STEP]
                yield {key: _hashed(value) for key, value in row.items() if key in keys}
