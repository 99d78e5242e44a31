"""Sum up every key of a run, over the points that `series` gives.

The index's outline serves for a key that one writer logs at rising steps. The others are reduced
step by step, and the result is remembered for as long as the run's files stay as they are.
"""

import heapq
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from steptally.analysis.selection import parts_with_steps
from steptally.analysis.series import Coverage, Progress, shard_name, shard_rows, step_notes
from steptally.formats.records import Step
from steptally.reading import cache
from steptally.reading.outlines import Outline
from steptally.reading.pooling import OPERATIONS
from steptally.reading.reader import RunReader
from steptally.reading.reduction import (
    Point,
    Reducer,
    Shard,
    Starts,
    is_number,
    needed_for,
    shard_of,
    step_of,
)
from steptally.reading.status import starts_of
from steptally.util import source

Fields = dict[str, Any]

_OUTLINE_FIELDS = [each.name for each in fields(Outline)]


@dataclass(slots=True)
class KeySummary(Outline):
    """Where the shards have no value together, the last or the extremes are None."""

    # These are set only in a run with shards.
    by_shard: dict[str, "KeySummary"] = field(default_factory=dict)
    # The shards that went into the last value, and the number of all that have rows.
    shards: tuple[Shard, ...] = ()
    shard_count: int = 0
    # The last point, if some shard has yet to reach its step. Such points are only counted.
    ahead: Point | None = None

    def add(self, step: Step, value: Any) -> None:
        """Take a reduced point. They come in step order."""
        self.count += 1
        self.last, self.last_step = value, step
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


class _Reduction(NamedTuple):
    """The keys that needed reducing: over all their shards, and in each shard alone."""

    whole: dict[str, KeySummary]
    alone: dict[tuple[str, Shard], KeySummary]
    ends_in_earlier_attempt: bool


def summarise(run: RunReader) -> Summary:
    outlines = run.outlines()
    by_key: dict[str, dict[Shard, KeySummary]] = defaultdict(dict)
    for shard, own in outlines.items():
        for key, outline in own.items():
            by_key[key][shard] = KeySummary(*(getattr(outline, name) for name in _OUTLINE_FIELDS))
    unreduced = {
        key: dict(own)
        for key, own in by_key.items()
        if len(own) > 1 or any(each.needs_reducing for each in own.values())
    }
    reduction, goes_back = _Reduction({}, {}, False), False
    if unreduced:
        starts = starts_of(run.writers)
        question = ("summary", run.step_key, list(outlines), starts, run.has_joined_rows())
        reduction = cache.remember(question, run.files(), partial(_reduce, run, unreduced, starts))
        goes_back = not starts and any(s.goes_back for o in unreduced.values() for s in o.values())
    for (key, shard), summary in reduction.alone.items():
        by_key[key][shard] = summary
    each = [(key, summary) for key, own in by_key.items() for summary in own.values()]
    _restore_long_values(run, [*each, *reduction.whole.items()])

    keys = {}
    for key, shards in by_key.items():
        keys[key] = summary = reduction.whole.get(key) or next(iter(shards.values()))
        if any(outlines):
            by_shard = {shard_name(shard): each for shard, each in shards.items()}
            keys[key] = replace(summary, by_shard=by_shard, shard_count=len(outlines))
    is_stale = reduction.ends_in_earlier_attempt
    return Summary(keys, step_notes(run, is_stale=is_stale, goes_back=goes_back))


def list_run(run: RunReader) -> tuple[Fields, list[str]]:
    """Return what `ls` shows of a run, and notes."""
    parts, notes = parts_with_steps(run)
    times = [source.stat(path).modified_ns / 1e9 for part in parts for path in part.run.files()]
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
    listing = {"path": str(run.path), "age_seconds": age_s, "streams": list(run.streams())}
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
    run: RunReader, unreduced: dict[str, dict[Shard, KeySummary]], starts: Starts
) -> _Reduction:
    tables, progress = run.tables(needed_for(unreduced)), Progress()
    for shard, table in tables.items():
        deque(progress.watch(shard_rows(shard, table.only(needed_for([])))), 0)
    whole = {key: _Tally(own, progress) for key, own in unreduced.items() if len(own) > 1}
    alone: dict[Shard, dict[str, _Tally]] = defaultdict(dict)
    for key, own in unreduced.items():
        for shard in (shard for shard in own if own[shard].needs_reducing):
            alone[shard][key] = _Tally({shard: own[shard]}, progress)

    together, reducers = Reducer("auto", starts), {s: Reducer("auto", starts) for s in alone}
    in_order = (shard_rows(shard, table.by_step()) for shard, table in tables.items())
    for _, rows_of_step in groupby(heapq.merge(*in_order, key=step_of), step_of):
        rows = list(rows_of_step)
        work = [(whole, together, rows)] + [
            (alone[shard], reducer, [row for row in rows if shard_of(row) == shard])
            for shard, reducer in reducers.items()
        ]
        for tallies, reducer, own_rows in work:
            for key, point in reducer.step(own_rows).items() if tallies else ():
                if key in tallies:
                    tallies[key].add(point)
    each = {(key, shard): tally for shard, own in alone.items() for key, tally in own.items()}
    return _Reduction(
        {key: tally.result() for key, tally in whole.items()},
        {name: tally.summary for name, tally in each.items()},
        any(tally.attempt < tally.latest_attempt for tally in (*whole.values(), *each.values())),
    )


def _restore_long_values(run: RunReader, summaries: list[tuple[str, KeySummary]]) -> None:
    """Put the last values in the place of their digests."""
    lasts = [(key, each.last) for key, each in summaries]
    lasts += [(key, each.ahead.value) for key, each in summaries if each.ahead]
    if digests := [(key, value) for key, value in lasts if type(value) is bytes]:
        # Not every format can be read from its middle.
        found = cache.remember(digests, run.files(), partial(run.whole_values, digests))
        for _, summary in summaries:
            if type(summary.last) is bytes:
                summary.last = found.get(summary.last)
            if summary.ahead and type(summary.ahead.value) is bytes:
                summary.ahead = summary.ahead._replace(value=found.get(summary.ahead.value))
