"""Reduce rows to one point for each step and key. Every command and `reduce=` go through here.

At one step, the values of a shard's latest attempt replace those of its earlier attempts. What
remains, of all rows and all shards, is pooled as the key's role says: mostly, to its mean.

It works on whole columns. The shards' tables are stacked, and a row is known by its line there.
A *group* is a run of neighbouring rows, and is given by the index at which it starts.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptally.errors import SteptallyWarning
from steptally.formats.records import Step
from steptally.reading import columns, pooling
from steptally.reading.columns import Column, Indexes, Table, typed
from steptally.reading.pooling import BY, NoSingleValueError, Pool, Reduce, Role, Shard, Starts
from steptally.schema.layout import STEP
from steptally.util.source import natural_order

Flags = NDArray[np.bool_]
Values = NDArray[Any]

# If others end a step this long after a shard's last row, it has left, as after a resume with fewer
# ranks. The step that they are in proves nothing, since one step can take any time.
_GONE_AFTER_S = 60


class Points(NamedTuple):
    """One key's values, at rising steps."""

    steps: Values
    values: Values
    # For each shard that has rows about the key: whether it went into each point.
    shards: dict[Shard, Flags]
    # Why a point's value is None, by the point's index.
    refusals: dict[int, str]
    # The first step at which a shard wrote values that cannot be pooled, such as texts.
    lost_at: Step | None = None
    ends_in_earlier_attempt: bool = False
    goes_back: bool = False

    def are_mostly_partial(self) -> bool:
        """Say whether the shards log at different steps, so that most points leave some out."""
        is_partial = np.zeros(len(self.steps), bool)
        for has in filter(np.any, self.shards.values()):
            span = slice(has.argmax(), len(has) - has[::-1].argmax())
            is_partial[span] |= ~has[span]
        return bool(2 * is_partial.sum() > len(is_partial))


class Reducer:
    """Reduces the keys of a run. With `last_run`, a step that goes back is a restart."""

    def __init__(
        self, tables: Mapping[Shard, Table], starts: Starts, *, last_run: bool = False
    ) -> None:
        self._tables = {s: tables[s] for s in sorted(tables, key=lambda s: natural_order(s or ""))}
        self._last_run = last_run
        self._table = columns.stack(self._tables.values())
        self._steps = self._table.columns[STEP].values
        # For each line: the number of its shard, and of that shard's attempt.
        self._shards, self._attempts = np.zeros((2, self._table.height), np.int32)
        end = 0
        for number, (shard, table) in enumerate(self._tables.items()):
            own, end = slice(end, end + table.height), end + table.height
            self._shards[own] = number
            if later := starts.get(shard, ())[1:]:
                self._attempts[own] = np.searchsorted(later, columns.seconds(table), "right")

    def points(self, key: str, reduce: Reduce = "auto") -> Points:
        rows = _Rows(self._table, key, (self._steps, self._shards, self._attempts))
        steps, shards = self._steps, self._shards
        lines: Indexes = np.flatnonzero(rows.where(lambda role, keys: True))
        if not len(lines):
            return Points(steps[:0], typed([]), {}, {})
        firsts = _group_starts(shards[lines])
        numbers, by_shard = shards[lines[firsts]], np.split(lines, firsts[1:])
        goes_back = any((s[1:] < s[:-1]).any() for s in map(steps.take, by_shard))
        if self._last_run:
            lines = np.concatenate([own[columns.outlives_restarts(steps[own])] for own in by_shard])
        ordered = lines[steps[lines].argsort(kind="stable")]
        lines, lost = self._counted(rows, ordered, key)

        starts = _group_starts(steps[lines])
        own_steps, attempts = steps[lines[starts]], self._attempts[lines]
        is_stale = len(lines) > 0 and attempts[starts[-1] :].max() < attempts.max()
        refusals = self._incomplete(rows, ordered, lines) if reduce == "auto" else {}
        lines, points = self._with_carried_totals(rows, lines, starts)
        has = np.zeros((len(self._tables), len(starts)), bool)
        has[shards[lines], points] = True
        if self._table.column(key).values.dtype == object:
            is_kept, is_lost = _without_earlier_texts(
                rows.values(key, lines), points, shards[lines]
            )
            lost, lines, points = np.append(lost, lines[is_lost]), lines[is_kept], points[is_kept]
        values, unpooled = self._pool(rows, lines, points, reduce)
        if refusals := unpooled | refusals:
            values = values.astype(object)
            values[list(refusals)] = None
        names = list(self._tables)
        return Points(
            _narrowed(own_steps),
            _narrowed(values),
            {names[number]: has[number] for number in numbers},
            refusals,
            min(steps[lost].tolist(), default=None),
            bool(is_stale),
            goes_back,
        )

    def are_ahead(self, points: Points) -> Flags:
        """Say of each point whether it lacks a shard that has yet to come so far."""
        steps, is_ahead = points.steps, np.zeros(len(points.steps), bool)
        for shard, has in points.shards.items():
            if has.all() or not has.any() or (reached := self._reached.get(shard)) is None:
                continue
            # If it went past a later point, it logs other keys now.
            if not ((steps > steps[has][-1]) & (steps < reached)).any():
                is_ahead |= ~has & (steps > reached)
        return is_ahead

    @cached_property
    def _reached(self) -> dict[Shard, Step]:
        """The step of each shard that has not left."""
        found, last_step_ended = {}, -np.inf
        for shard, table in self._tables.items():
            steps, times = table.columns[STEP].values, columns.seconds(table, gap=np.nan)
            reached = steps if self._last_run else np.maximum.accumulate(steps)
            last_step_began = np.flatnonzero(steps[1:] > reached[:-1]).max(initial=-1) + 1
            last_step_ended = np.fmax.reduce(times[:last_step_began], initial=last_step_ended)
            found[shard] = reached.item(-1), times[~np.isnan(times)][-1:]
        limit = last_step_ended - _GONE_AFTER_S
        return {shard: step for shard, (step, time) in found.items() if (time >= limit).all()}

    def _incomplete(self, rows: "_Rows", ordered: Indexes, counted: Indexes) -> dict[int, str]:
        """Refuse the points at which only some of the aggregates have the key."""
        if not (is_optional := rows.where(lambda role, _: role.is_optional)).any():
            return {}
        means = self._steps[self._counted(rows, ordered, pooling.sibling(rows.key, "mean"))[0]]
        starts = _group_starts(steps := self._steps[counted])
        count = means.searchsorted(steps[starts], "right") - means.searchsorted(steps[starts])
        found = np.flatnonzero(is_optional[counted[starts]] & (_sizes(starts, counted) < count))
        return dict.fromkeys(found.tolist(), "was written for only some of the step's values")

    def _counted(self, rows: "_Rows", ordered: Indexes, name: str) -> tuple[Indexes, Indexes]:
        """Return the rows with `name` that no later one replaces, and those whose value is lost."""
        lines = ordered[rows.where(lambda _, keys: name in keys)[ordered]]

        def is_latest(ranks: Indexes) -> Flags:
            starts = _group_starts(self._steps[lines], self._shards[lines])
            return np.equal(ranks, _spread(np.maximum, ranks, starts))

        # A later attempt replaces the earlier, and a later window or total includes it.
        if self._attempts.any():
            lines = lines[is_latest(self._attempts[lines])]
        window = pooling.sibling(rows.key, "window")
        includes = rows.where(
            lambda r, k: r is pooling.TOTAL or (window in k and not r.stands_alone)
        )
        if includes.any():
            lines = lines[is_latest(includes[lines].cumsum())]
        if not (replaces := rows.where(lambda role, _: not role.adds_up)).any():
            return lines, lines[:0]
        is_kept = is_latest(replaces[lines].cumsum())
        dropped = np.flatnonzero(~is_kept)
        old, new = (rows.values(rows.key, lines[at]) for at in (dropped, dropped + 1))
        return lines[is_kept], lines[dropped[columns.differ(old, new)]]

    def _with_carried_totals(
        self, rows: "_Rows", lines: Indexes, starts: Indexes
    ) -> tuple[Indexes, Indexes]:
        """Return the rows of each point, and for each row the index of its point.

        A shard that is silent at a step has still counted what it counted.
        """
        points = np.arange(len(starts)).repeat(_sizes(starts, lines))
        if not (is_total := rows.where(lambda role, _: role is pooling.TOTAL)[lines]).any():
            return lines, points
        is_total = _spread(np.logical_and, is_total, starts)
        totals, others = np.flatnonzero(is_total), np.flatnonzero(~is_total)
        latest = np.full((len(starts), len(self._tables)), -1)
        latest[points[totals], self._shards[lines[totals]]] = totals
        latest = np.maximum.accumulate(latest)
        is_carried = (latest >= 0) & is_total[starts, None]
        points = np.append(is_carried.nonzero()[0], points[others])
        order = points.argsort(kind="stable")
        return lines[np.append(latest[is_carried], others)[order]], points[order]

    def _pool(
        self, rows: "_Rows", lines: Indexes, points: Indexes, reduce: Reduce
    ) -> tuple[Values, dict[int, str]]:
        """A `reduce` that is named is over the shards, once each one's own rows are pooled."""
        key = rows.key
        found = {name: rows.values(name, lines) for name in rows.pooled_keys()}
        if key in pooling.CLOCKS or reduce == "auto":
            pool = BY["max"] if key in pooling.CLOCKS else rows.pool
            return _pool_groups(pool, key, found, _group_starts(points))
        is_apart = rows.where(lambda role, _: role is pooling.QUANTILE)[lines]
        starts = _group_starts(points, self._shards[lines], is_apart * lines)
        values, refusals = _pool_groups(rows.pool, key, found, starts)
        points = points[starts]
        values, more = _pool_groups(BY[reduce], key, {key: values}, _group_starts(points))
        return values, more | {points.item(at): refusals[at] for at in reversed(refusals)}


class _Rows:
    """What one key is in each line of a table. A line's *shape* has a bit for each related key."""

    def __init__(self, table: Table, key: str, origins: tuple[Values, ...]) -> None:
        self.key = key
        self._columns = {name: table.column(name) for name in pooling.related_keys(key)}
        self._shape_key = f"{key}/shape"  # Under this name, a pool is given the shapes.
        self._shapes = shapes = np.zeros(table.height, np.int16)
        for bit, (_, lines) in enumerate(self._columns.values()):
            shapes[slice(None) if lines is None else lines] |= 1 << bit
        found = [1]
        if len(self._columns) > 1:
            self._join(origins)
            found = (np.flatnonzero(np.bincount(shapes)[1:]) + 1).tolist()
        self._keys = {
            shape: tuple(name for bit, name in enumerate(self._columns) if shape >> bit & 1)
            for shape in found
        }
        roles = {shape: pooling.roles_of((*keys, key))[key] for shape, keys in self._keys.items()}
        # An aggregate that could have had the key counts too, as a gap in it.
        self.roles = {s: role for s, role in roles.items() if s & 1 or role.is_optional}
        pools = {role.name: role.pool for role in self.roles.values()}
        self.pool: Pool = pools.popitem()[1] if len(pools) == 1 else self._pool_by_role

    def where(self, test: Callable[[Role, tuple[str, ...]], bool]) -> Flags:
        """Say of each line whether the key has a role there, and that and its keys pass a test."""
        flags = np.zeros(len(self._shapes), bool)
        for shape, role in self.roles.items():
            if test(role, self._keys[shape]):
                flags |= self._shapes == shape
        return flags

    def pooled_keys(self) -> list[str]:
        if self.pool in BY.values():
            return [self.key]
        return [
            self._shape_key,
            *{name for shape in self.roles for name in self._keys[shape]},
            self.key,
        ]

    def values(self, name: str, lines: Indexes) -> Values:
        """A joined row has its first line's number, and so a value may be in a later line."""
        values, own = Column(self._shapes) if name == self._shape_key else self._columns[name]
        return values.take(lines if own is None else own.searchsorted(lines), mode="clip")

    def _join(self, origins: tuple[Values, ...]) -> None:
        """Join a line to the last if it only adds keys to its step. Some tools log them singly."""
        shapes, lines = self._shapes, np.flatnonzero(self._shapes)
        pairs = np.flatnonzero(shapes[lines[:-1]] & shapes[lines[1:]] == 0)
        for own in origins:
            pairs = pairs[own[lines[pairs]] == own[lines[pairs + 1]]]
        first = 0
        for last, line in zip(lines[pairs].tolist(), lines[pairs + 1].tolist(), strict=True):
            first = last if shapes[last] else first
            if not shapes[first] & shapes[line]:
                shapes[first], shapes[line] = shapes[first] | shapes[line], 0

    def _pool_by_role(self, key: str, rows: pooling.Rows) -> Any:
        role, *others = (self.roles[shape] for shape in rows[self._shape_key])
        for other in others:
            if other.name != role.name:
                raise NoSingleValueError(f"is {role.name} in one row and {other.name} in another")
        return role.pool(key, rows)


def reduce_series(
    table: Table, starts: Starts, key: str, reduce: Reduce, *, last_run: bool
) -> tuple[list[Any], list[Any]]:
    points = Reducer(columns.by_shard(table), starts, last_run=last_run).points(key, reduce)
    if points.refusals:
        raise ValueError(
            f"{key!r} {points.refusals[at := min(points.refusals)]} (step {points.steps[at]}). "
            "Read each shard with shard(name).series(key), or every point without reduce=. Of "
            "numbers, reduce='min' and 'max' give the range over the shards."
        )
    if points.lost_at is not None:
        warnings.warn(
            f"A shard wrote several values of {key!r} at one step (first at {points.lost_at}) that "
            "have no mean, and only its last counts. Without reduce= every point is given.",
            SteptallyWarning,
            stacklevel=3,
        )
    return points.steps.tolist(), points.values.tolist()


def reduce_table(table: Table, starts: Starts, reduce: Reduce) -> Table:
    reducer = Reducer(columns.by_shard(table), starts)
    steps = reducer.points(STEP).steps
    reduced = Table(len(steps), {STEP: Column(steps)})
    for key in [key for key in table.columns if key != STEP]:
        points = reducer.points(key, reduce)
        if len(lines := steps.searchsorted(points.steps)):
            reduced.columns[key] = Column(
                points.values, None if len(lines) == len(steps) else lines
            )
        reduced.refused |= {key} if points.refusals else set()
        reduced.overwritten |= set() if points.lost_at is None else {key}
    reduced.columns = dict(sorted(reduced.columns.items(), key=lambda item: item[1].first_line()))
    return reduced


def _without_earlier_texts(values: Values, points: Indexes, shards: Indexes) -> tuple[Flags, Flags]:
    """Where a shard has several rows, keep the numbers or, if there are none, each shard's last.

    Also say which rows' values are lost by that.
    """
    is_number = np.fromiter(map(pooling.is_number, values), bool, len(values))
    is_last = np.zeros(len(values), bool)
    is_last[_group_starts(points, shards) - 1] = True
    starts = _group_starts(points)
    is_odd = _spread(np.logical_or, ~is_last, starts) & _spread(np.logical_or, ~is_number, starts)
    is_lost = is_odd & np.append(points[1:] == points[:-1], False)[: len(points)]
    is_lost[is_lost] = columns.differ(values[is_lost], values[np.flatnonzero(is_lost) + 1])
    return ~is_odd | np.where(
        _spread(np.logical_or, is_number, starts), is_number, is_last
    ), is_lost


def _pool_groups(
    pool: Pool, key: str, rows: dict[str, Values], starts: Indexes
) -> tuple[Values, dict[int, str]]:
    """Return each group's value, and why some have none.

    numpy does the common pools. Where it gives no finite number, the pool itself has the say.
    """
    values, sizes = rows[key][starts], _sizes(starts, rows[key])
    is_left = sizes > 1
    with np.errstate(all="ignore"):
        if is_left.any() and (quick := _pool_with_numpy(pool, key, rows, starts)) is not None:
            values = np.where(is_left, quick, values)
            is_left &= ~np.isfinite(quick) if quick.dtype == float else False
    refusals = {}
    values = values.astype(object) if is_left.any() else values
    for at in np.flatnonzero(is_left).tolist():
        own = slice(starts[at], starts[at] + sizes[at])
        try:
            values[at] = pool(key, {name: column[own].tolist() for name, column in rows.items()})
        except (NoSingleValueError, OverflowError) as error:
            refusals[at] = "is too large" if isinstance(error, OverflowError) else str(error)
    return _narrowed(values), refusals


def _pool_with_numpy(
    pool: Pool, key: str, rows: dict[str, Values], starts: Indexes
) -> Values | None:
    values, sizes = rows[key], _sizes(starts, rows[key])
    if values.dtype == object:
        return None
    if pool in (BY["min"], BY["max"]):
        return (np.minimum if pool is BY["min"] else np.maximum).reduceat(values, starts)
    if values.dtype != float:
        if pool not in BY.values() or abs(values.astype(float)).max() * sizes.max() >= 2**53:
            return None
        sums = np.add.reduceat(values, starts, dtype=np.int64)
        means = np.where(sums % sizes, (sums / sizes).astype(object), sums // sizes)
        return means if pool is BY["mean"] else sums
    # Unlike `add.reduceat`, `bincount` adds in the order in which `sum` does.
    groups = np.arange(len(starts)).repeat(sizes)
    if pool is BY["sum"]:
        return np.bincount(groups, values)
    if pool is BY["mean"]:
        means = np.bincount(groups, values) / sizes
    else:
        counts, own = (rows.get(pooling.sibling(key, name), values) for name in ("count", "mean"))
        is_weighted = pool in (pooling.weighted_mean, pooling.pooled_std)
        if not is_weighted or counts.dtype == object or own.dtype != float:
            return None
        totals = np.bincount(groups, np.where(counts > 0, counts, np.nan))
        shares = counts / np.where(totals < 2**53, totals, np.nan)[groups]
        if pool is pooling.pooled_std:
            offsets = own - own[starts][groups]
            offsets = offsets - np.bincount(groups, shares * offsets)[groups]
            return np.asarray(np.hypot.reduceat(shares**0.5 * np.hypot(values, offsets), starts))
        means = np.bincount(groups, shares * values)
    differs = np.logical_or.reduceat(values != values[starts][groups], starts)
    return np.where(differs | np.isnan(means), means, values[starts])


def _group_starts(first: Values, *others: Values) -> Indexes:
    """Return the indexes at which any of the arrays changes."""
    changes = np.ones(len(first), bool)
    changes[1:] = first[1:] != first[:-1]
    for other in others:
        changes[1:] |= other[1:] != other[:-1]
    return np.flatnonzero(changes)


def _sizes(starts: Indexes, values: Values) -> Indexes:
    return np.diff(starts, append=len(values))


def _spread(operation: np.ufunc, values: Values, starts: Indexes) -> Values:
    """Give each row the result for its whole group."""
    return operation.reduceat(values, starts).repeat(_sizes(starts, values))


def _narrowed(values: Values) -> Values:
    return typed(values.tolist()) if values.dtype == object else values
