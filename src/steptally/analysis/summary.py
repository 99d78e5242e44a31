"""Sum up every key of a run, over the points that `series` gives.

The index's outline serves for a key that one writer logs at rising steps. The others are reduced
first, and the result is remembered for as long as the run's files stay as they are.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from steptally.analysis.selection import parts_with_steps, pool_samples
from steptally.analysis.series import shard_name, step_notes
from steptally.formats.records import Step
from steptally.reading import cache
from steptally.reading.outlines import Outline
from steptally.reading.pooling import OPERATIONS, Shard, Starts, is_number, needed_for
from steptally.reading.reader import RunReader
from steptally.reading.status import starts_of
from steptally.util import source

if TYPE_CHECKING:
    from steptally.reading.reduction import Reducer

Fields = dict[str, Any]

_OUTLINE_FIELDS = [each.name for each in fields(Outline)]


class Point(NamedTuple):
    step: Step
    value: Any
    shards: tuple[Shard, ...]  # Those whose values went into it.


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
        clock = type(run).__name__, run.step_key
        question = ("summary", clock, list(outlines), starts, run.has_joined_rows())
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
    parts, pooling_notes = pool_samples(parts)
    notes += pooling_notes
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


def _reduce(
    run: RunReader, unreduced: dict[str, dict[Shard, KeySummary]], starts: Starts
) -> _Reduction:
    from steptally.reading.reduction import Reducer  # It loads numpy.

    tables = run.tables(needed_for(unreduced))
    together = Reducer(tables, starts)
    each = {shard: Reducer({shard: table}, starts) for shard, table in tables.items()}
    whole = {key: _sum_up(together, key, own) for key, own in unreduced.items() if len(own) > 1}
    alone = {
        (key, shard): _sum_up(each[shard], key, {shard: own[shard]})
        for key, own in unreduced.items()
        for shard in own
        if own[shard].needs_reducing and shard in each
    }
    return _Reduction(
        {key: summary for key, (summary, _) in whole.items()},
        {name: summary for name, (summary, _) in alone.items()},
        any(is_stale for _, is_stale in (*whole.values(), *alone.values())),
    )


def _sum_up(
    reducer: "Reducer", key: str, unreduced: dict[Shard, KeySummary]
) -> tuple[KeySummary, bool]:
    """Also say whether the key ends in an earlier attempt."""
    from steptally.reading.segments import outline_of  # It loads numpy.

    def point(at: int) -> Point:
        shards = tuple(shard for shard, has in points.shards.items() if has[at])
        return Point(points.steps.item(at), points.values.item(at), shards)

    points = reducer.points(key)
    is_ahead = reducer.are_ahead(points)
    summary = KeySummary(
        len(points.steps),
        is_numeric=any(own.is_numeric for own in unreduced.values()),
        needs_reducing=any(own.needs_reducing for own in unreduced.values()),
        ahead=point(is_ahead.nonzero()[0][-1]) if is_ahead.any() else None,
    )
    if len(reached := (~is_ahead).nonzero()[0]):
        summary.last_step, summary.last, summary.shards = point(reached[-1])
        if len(unreduced) == 1 or not (
            points.are_mostly_partial() or any(~is_ahead[[*points.refusals]])
        ):
            outline = outline_of(points.values[reached], points.steps[reached], is_rising=True)
            summary.lowest, summary.highest = outline.lowest, outline.highest
    return summary, points.ends_in_earlier_attempt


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
