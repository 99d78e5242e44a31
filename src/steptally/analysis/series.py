"""A key's reduced series, and which shards stand behind it.

One shard's value must not pass for the run's. So the steps that some shard has yet to reach are
kept apart, and where the shards have no value together, each has its own series.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from numbers import Real
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from steptally.formats.records import SHARD, Step
from steptally.reading import pooling
from steptally.reading.foreign.wandb_state import read_wandb_axes
from steptally.reading.reader import RunReader
from steptally.reading.reduction import (
    Point,
    Reducer,
    Shard,
    Starts,
    is_number,
    needed_for,
    part_for,
    rows_for,
    shard_of,
    step_of,
)
from steptally.reading.status import starts_of
from steptally.schema.layout import STEP, TIME, Row
from steptally.schema.wandb_record import definition_of, read_record

if TYPE_CHECKING:
    from steptally.reading.columns import Table

# Steps and values, as two lists or two arrays.
Series = tuple[Any, Any]

# If others end a step this long after a shard's last row, it has left, as after a resume with fewer
# ranks. The step that they are in proves nothing, since one step can take any time.
_GONE_AFTER_S = 60


class Reduced(NamedTuple):
    """One key of one run, with one point a step."""

    # None where the shards have no one value, as with quantiles, or steps that differ.
    whole: Series | None
    # What to draw, by a label that names its shards. The label is "" in a run without shards.
    lines: dict[str, Series]
    notes: tuple[str, ...] = ()

    def named(self, run: str) -> dict[str, Series]:
        return {f"{run} [{label}]" if label else run: line for label, line in self.lines.items()}


class Progress:
    """How far each shard has come. With `last_run`, a step that goes back is a restart."""

    def __init__(self, *, last_run: bool = False) -> None:
        self._last_run = last_run
        self._steps: dict[Shard, Step] = {}
        self._times: dict[Shard, float] = {}
        self._last_step_ended = -math.inf

    @property
    def shards(self) -> Collection[Shard]:
        return self._steps.keys()

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            shard, step = shard_of(row), row[STEP]
            reached = self._steps.setdefault(shard, step)
            if step > reached and shard in self._times:
                self._last_step_ended = max(self._last_step_ended, self._times[shard])
            if step > reached or self._last_run:
                self._steps[shard] = step
            if isinstance(time := row.get(TIME), int | float):
                self._times[shard] = time
            yield row

    def awaited(self, last_steps: dict[Shard, Step]) -> "Awaited":
        """Of the shards that last logged a key at these steps, return those that have not left."""
        limit = self._last_step_ended - _GONE_AFTER_S
        present = [shard for shard in last_steps if self._times.get(shard, limit) >= limit]
        return Awaited({shard: (last_steps[shard], self._steps[shard]) for shard in present})


class Awaited:
    """The shards that may still log a key, each with its last step of that key and of any."""

    def __init__(self, shards: dict[Shard, tuple[Step, Step]]) -> None:
        self._shards = shards

    def is_ahead(self, point: Point) -> bool:
        """Say whether the point lacks a shard that has not come so far. Ask in step order."""
        absent = [shard for shard in self._shards if shard not in point.shards]
        for shard in absent:
            last_with_key, last = self._shards[shard]
            if last < point.step:
                return True
            if last_with_key < point.step < last:  # It went past, so it logs other keys now.
                del self._shards[shard]
        return False


class Coverage:
    """Tells whether shards log a key at different steps, so that most points leave some out."""

    def __init__(self, last_steps: dict[Shard, Step]) -> None:
        self._last_steps = last_steps
        self._begun: set[Shard] = set()
        self._partial_less_full = 0

    @property
    def is_mostly_partial(self) -> bool:
        return self._partial_less_full > 0

    def add(self, point: Point) -> None:
        """Count a point. The points come in step order."""
        if len(self._begun) == len(point.shards) == len(self._last_steps):
            self._partial_less_full -= 1
            return
        absent = self._begun.difference(point.shards)
        is_partial = any(self._last_steps[shard] > point.step for shard in absent)
        self._partial_less_full += 1 if is_partial else -1
        self._begun.update(point.shards)


class KeyRows:
    """The rows of one key and their points, which are kept up to date as more rows come."""

    def __init__(self, key: str, starts: Starts) -> None:
        self._key = key
        self._starts = starts
        self._rows: list[Row] = []  # By step.
        self._points: list[Point] = []
        self._last_steps: dict[Shard, Step] = {}

    def extend(self, new: list[Row]) -> None:
        """Take rows from `rows_for`, and reduce the steps from their first on again."""
        if not new:
            return
        rows, lowest = self._rows, new[0][STEP]
        start = bisect_left(rows, lowest, key=step_of)
        rows[start:] = changed = sorted([*rows[start:], *new], key=step_of)
        for row in changed:
            self._last_steps[shard_of(row)] = row[STEP]
        if self._key.endswith("/total"):  # A shard's total goes on counting once it is silent.
            latest = {shard_of(row): row for row in rows[:start]}
            changed = [*sorted(latest.values(), key=step_of), *changed]
        kept = bisect_left(self._points, lowest, key=itemgetter(0))
        self._points[kept:] = [point for point in self._reduce(changed) if point.step >= lowest]

    def reduced(self, progress: Progress, *, by_shard: bool = False) -> Reduced:
        points, shards = self._points, self._last_steps
        label = name_shards(list(map(shard_name, shards)), len(progress.shards))
        if len(shards) < 2:
            whole = _as_series(points)
            return Reduced(whole, _with_numbers({label if any(progress.shards) else "": whole}))
        coverage = Coverage(shards)
        for point in points:
            coverage.add(point)
        awaited = progress.awaited(shards)
        ahead = {point.step: point for point in points if awaited.is_ahead(point)}
        whole = _as_series([point for point in points if point.step not in ahead])
        lines = {label: whole, "only the shards ahead": _as_series(ahead.values())}
        has_whole = not (coverage.is_mostly_partial or any(point.refusal for point in points))
        if by_shard or not has_whole:
            own: dict[Shard, list[Row]] = {shard: [] for shard in sorted(shards, key=_natural)}
            for row in self._rows:
                own[shard_of(row)].append(row)
            lines = {shard_name(s): _as_series(self._reduce(rows)) for s, rows in own.items()}
        return Reduced(whole if has_whole else None, _with_numbers(lines))

    def ends_in_earlier_attempt(self) -> bool:
        return ends_in_earlier_attempt(self._points)

    def _reduce(self, rows: list[Row]) -> list[Point]:
        return Reducer("auto", self._starts).key(rows, self._key)


class SeriesReader:
    """Gives the reduced series of a run's keys. Asked again, it reduces only what is new."""

    def __init__(self, *, last_run: bool = False, by_shard: bool = False) -> None:
        self._last_run = last_run
        self._by_shard = by_shard
        self._tables: dict[Shard, Table] = {}
        self._rows: dict[str, KeyRows] = {}
        self._progress = Progress(last_run=last_run)
        self._starts: Starts = {}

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
        # The starts come second, so that they cover the attempt of every row.
        tables, starts = run.tables(needed_for(keys)), starts_of(run.writers)
        is_same = starts == self._starts and keys == list(self._rows) and not self._last_run
        known = self._tables.items()
        if not (is_same and all(s in tables and tables[s].begins_with(old) for s, old in known)):
            self._tables, self._progress = {}, Progress(last_run=self._last_run)
            self._rows = {key: KeyRows(key, starts) for key in keys}
        heights = {shard: table.height for shard, table in self._tables.items()}
        gained = (row for s, t in tables.items() for row in shard_rows(s, t, heights.get(s, 0)))
        parts = split_by_key(self._progress.watch(gained), keys)
        self._tables, self._starts, found = tables, starts, {}
        for key, own in self._rows.items():
            own.extend(rows_for(parts[key], key, last_run=self._last_run))
            is_restart = not (starts or self._last_run) and _goes_back(parts[key])
            notes = step_notes(run, is_stale=own.ends_in_earlier_attempt(), goes_back=is_restart)
            found[key] = own.reduced(self._progress, by_shard=self._by_shard)._replace(notes=notes)
        return found


def read_series(
    run: RunReader, keys: Sequence[str], *, last_run: bool = False, by_shard: bool = False
) -> dict[str, Reduced]:
    """Reduce those of the keys that have numbers."""
    return SeriesReader(last_run=last_run, by_shard=by_shard).read(run, keys)


def shard_rows(shard: Shard, table: "Table", start: int = 0) -> Iterator[Row]:
    for row in table.rows(start):
        row[SHARD] = shard
        yield row


def split_by_key(rows: Iterable[Row], keys: Iterable[str]) -> dict[str, list[Row]]:
    """Return, for each of the keys, the parts of the rows that its reduction reads."""
    readers = defaultdict(list)
    for key in keys:
        for name in pooling.needed_for(key):
            readers[name].append(key)
    parts = defaultdict(list)
    for row in rows:
        for key in {key: None for name in row if name in readers for key in readers[name]}:
            if part := part_for(row, key):
                parts[key].append(part)
    return parts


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


def ends_in_earlier_attempt(points: Sequence[Point]) -> bool:
    return any(point.attempt > points[-1].attempt for point in points)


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


def _natural(shard: Shard) -> tuple[int, str]:
    """Put `rank2` before `rank10`."""
    return len(shard or ""), shard or ""


def _goes_back(rows: list[Row]) -> bool:
    by_shard = groupby(sorted(rows, key=lambda row: _natural(shard_of(row))), shard_of)
    return any(b < a for _, own in by_shard for a, b in pairwise(map(step_of, own)))


def _as_series(points: Collection[Point]) -> Series:
    return [point.step for point in points], [point.value for point in points]


def _with_numbers(lines: dict[str, Series]) -> dict[str, Series]:
    return {
        label: line for label, line in lines.items() if any(isinstance(v, Real) for v in line[1])
    }
