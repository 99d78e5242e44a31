"""A key's reduced series, and which shards stand behind it.

One shard's value must not pass for the run's. So the steps that some shard has yet to reach are
kept apart, and where the shards have no value together, each has its own series.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

from steptally.reading import pooling
from steptally.reading.foreign.wandb_state import read_wandb_axes
from steptally.reading.pooling import Shard, is_number, needed_for
from steptally.reading.reader import RunReader
from steptally.reading.status import starts_of
from steptally.schema.layout import STEP
from steptally.schema.wandb_record import definition_of, read_record

# Steps and values, as two lists or two arrays. An array may be shared, and is not to be changed.
Series = tuple[Any, Any]


class Reduced(NamedTuple):
    """One key of one run, with one point a step."""

    # None where the shards have no one value, as with quantiles, or steps that differ.
    whole: Series | None
    # What to draw, by a label that names its shards. The label is "" in a run without shards.
    lines: dict[str, Series]
    notes: tuple[str, ...] = ()

    def named(self, run: str) -> dict[str, Series]:
        return {f"{run} [{label}]" if label else run: line for label, line in self.lines.items()}


class SeriesReader:
    """Gives the reduced series of a run's keys."""

    def __init__(self, *, last_run: bool = False, by_shard: bool = False) -> None:
        self._last_run = last_run
        self._by_shard = by_shard

    def read(self, run: RunReader, keys: Sequence[str]) -> dict[str, Reduced]:
        """Leave out the keys that have no numbers."""
        found = {} if run.shards or not keys else self._read_plain(run, keys)
        if others := [key for key in keys if key not in found]:
            found |= self._reduce(run, others)
        return {key: found[key] for key in keys if found[key].lines}

    def _read_plain(self, run: RunReader, keys: Sequence[str]) -> dict[str, Reduced]:
        """Return the keys that one writer logs at rising steps, which need no reducing."""
        from steptally.reading.columns import VALUE, is_rising, points_of  # It loads numpy.

        tables = run.tables(frozenset(keys), keys[0] if len(keys) == 1 else None)
        if not tables:
            return dict.fromkeys(keys, Reduced(None, {}))
        found = {}
        for key in keys if tables.keys() == {None} else ():
            points = points_of(tables[None], key, last_run=self._last_run).columns
            line = points[STEP].values, points[VALUE].values
            if tables[None].is_known_to_rise or is_rising(line[0]):
                found[key] = Reduced(line, _with_numbers({"": line}))
        return found

    def _reduce(self, run: RunReader, keys: list[str]) -> dict[str, Reduced]:
        from steptally.reading.reduction import Reducer  # It loads numpy.

        # The starts come second, so that they cover the attempt of every row.
        tables, starts = run.tables(needed_for(keys)), starts_of(run.writers)
        reducer, found = Reducer(tables, starts, last_run=self._last_run), {}
        for key in keys:
            points = reducer.points(key)
            steps, values, shards = points.steps, points.values, points.shards
            label = name_shards(list(map(shard_name, shards)), len(tables)) if any(tables) else ""
            is_ahead = reducer.are_ahead(points)
            lines = {label: (steps[~is_ahead], values[~is_ahead])}
            lines["only the shards ahead"] = steps[is_ahead], values[is_ahead]
            whole: Series | None = lines[label]
            if len(shards) > 1 and (points.refusals or points.are_mostly_partial()):
                whole = None
            if len(shards) > 1 and (self._by_shard or not whole):
                each = {s: Reducer({s: tables[s]}, starts, last_run=self._last_run) for s in shards}
                lines = {shard_name(shard): own.points(key)[:2] for shard, own in each.items()}
            goes_back = points.goes_back and not (starts or self._last_run)
            notes = step_notes(run, is_stale=points.ends_in_earlier_attempt, goes_back=goes_back)
            found[key] = Reduced(whole, _with_numbers(lines), notes)
        return found


def read_series(
    run: RunReader, keys: Sequence[str], *, last_run: bool = False, by_shard: bool = False
) -> dict[str, Reduced]:
    """Reduce those of the keys that have numbers."""
    return SeriesReader(last_run=last_run, by_shard=by_shard).read(run, keys)


def step_metric_of(run: RunReader, key: str) -> str | None:
    """Return the x axis that wandb's `define_metric` gave the key, unless one was asked for."""
    if run.step_key:
        return None
    files = run.wandb_files()
    axes = read_wandb_axes(files) if files else read_record(run.path).get("step_metrics", {})
    return definition_of(key, axes)


def against(reduced: Reduced, axis: Reduced) -> Reduced:
    """Put each point at the axis's value of its step. Points at one place become their mean."""
    places = {step: x for line in axis.lines.values() for step, x in pairs_of(line)}

    def move(series: Series) -> Series:
        pairs = [(places.get(step), value) for step, value in pairs_of(series)]
        placed = [(x, y) for x, y in pairs if is_number(x) and x == x and is_number(y)]
        groups = groupby(sorted(placed, key=itemgetter(0)), itemgetter(0))
        means = {x: pooling.mean([y for _, y in own]) for x, own in groups}
        unplaced = [None] * (len(pairs) - len(placed))  # They count as not drawn.
        return [*means, *unplaced], [*means.values(), *unplaced]

    lines = {label: move(line) for label, line in reduced.lines.items()}
    return reduced._replace(whole=reduced.whole and move(reduced.whole), lines=lines)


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


def pairs_of(series: Series) -> Iterator[tuple[Any, Any]]:
    """Yield each step and value as Python's own numbers."""
    return zip(*(part if type(part) is list else part.tolist() for part in series), strict=True)


def _with_numbers(lines: dict[str, Series]) -> dict[str, Series]:
    return {
        label: line for label, line in lines.items() if any(isinstance(v, Real) for v in line[1])
    }
