"""A key's reduced series, and which shards stand behind it.

One shard's value must not pass for the run's. So the steps that some shard has yet to reach are
kept apart, and where the shards have no value together, each has its own series.
"""

from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any, NamedTuple

from steptally.reading.pooling import Shard, needed_for
from steptally.reading.reader import RunReader
from steptally.reading.status import starts_of
from steptally.schema.layout import STEP

# Steps and values, as two lists or two arrays. An array may be shared, and is not to be changed.
Series = tuple[Any, Any]

AHEAD = "only the shards ahead"  # The label of the steps that some shard has yet to reach.


class Reduced(NamedTuple):
    """One key of one run, with one point a step."""

    # None where the shards have no one value, as with quantiles, or steps that differ.
    whole: Series | None
    # What to draw, by a label that names its shards. The label is "" in a run without shards.
    lines: dict[str, Series]
    notes: tuple[str, ...] = ()

    def named(self, run: str) -> dict[str, Series]:
        return {f"{run} [{label}]" if label else run: line for label, line in self.lines.items()}


def read_series(
    run: RunReader, keys: Sequence[str], *, last_run: bool = False, by_shard: bool = False
) -> dict[str, Reduced]:
    """Reduce those of the keys that have numbers."""
    found = {} if run.shards or not keys else _read_plain(run, keys, last_run=last_run)
    if others := [key for key in keys if key not in found]:
        found |= _reduce(run, others, last_run=last_run, by_shard=by_shard)
    return {key: found[key] for key in keys if found[key].lines}


def _read_plain(run: RunReader, keys: Sequence[str], *, last_run: bool) -> dict[str, Reduced]:
    """Return the keys that one writer logs at rising steps, which need no reducing."""
    from steptally.reading.columns import VALUE, is_rising, points_of  # It loads numpy.

    tables = run.tables(frozenset(keys), keys[0] if len(keys) == 1 else None)
    if not tables:
        return dict.fromkeys(keys, Reduced(None, {}))
    found = {}
    for key in keys if tables.keys() == {None} else ():
        points = points_of(tables[None], key, last_run=last_run).columns
        line = points[STEP].values, points[VALUE].values
        if tables[None].is_known_to_rise or is_rising(line[0]):
            found[key] = Reduced(line, _with_numbers({"": line}))
    return found


def _reduce(
    run: RunReader, keys: list[str], *, last_run: bool, by_shard: bool
) -> dict[str, Reduced]:
    from steptally.reading.reduction import Reducer  # It loads numpy.

    # The starts come second, so that they cover the attempt of every row.
    tables, starts = run.tables(needed_for(keys)), starts_of(run.writers)
    reducer, found = Reducer(tables, starts, last_run=last_run), {}
    for key in keys:
        points = reducer.points(key)
        steps, values, shards = points.steps, points.values, points.shards
        label = name_shards(list(map(shard_name, shards)), len(tables)) if any(tables) else ""
        is_ahead = reducer.are_ahead(points)
        lines = {label: (steps[~is_ahead], values[~is_ahead])}
        lines[AHEAD] = steps[is_ahead], values[is_ahead]
        whole: Series | None = lines[label]
        if len(shards) > 1 and (points.refusals or points.are_mostly_partial()):
            whole = None
        if len(shards) > 1 and (by_shard or not whole):
            each = {s: Reducer({s: tables[s]}, starts, last_run=last_run) for s in shards}
            lines = {shard_name(shard): own.points(key)[:2] for shard, own in each.items()}
        goes_back = points.goes_back and not (starts or last_run)
        notes = step_notes(run, is_stale=points.ends_in_earlier_attempt, goes_back=goes_back)
        found[key] = Reduced(whole, _with_numbers(lines), notes)
    return found


def step_notes(run: RunReader, *, is_stale: bool, goes_back: bool) -> tuple[str, ...]:
    """Say where a restart may have left values that the reader does not want."""
    if is_stale:
        return (f"the last steps of {run.path} are an earlier attempt's: its latest ends sooner.",)
    hint = "If it was restarted, `plot --last-run` drops what was repeated."
    return (f"steps go back in {run.path}, and all values count. {hint}",) if goes_back else ()


def shard_name(shard: Shard) -> str:
    return "." if shard is None else shard


def name_shards(shards: Collection[str], total: int) -> str:
    if len(shards) == 1:
        return next(iter(shards))
    return f"{total} shards" if len(shards) == total else f"{len(shards)} of {total} shards"


def _with_numbers(lines: dict[str, Series]) -> dict[str, Series]:
    return {
        label: line for label, line in lines.items() if any(isinstance(v, Real) for v in line[1])
    }
