"""A table in memory: a column holds only the values that were logged, and numbers unboxed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptally.formats.records import SHARD, Transposed
from steptally.formats.steps import Block
from steptally.reading.pooling import CLOCKS, Shard, differs, shard_of
from steptally.schema.layout import STEP, TIME, Row

Indexes = NDArray[np.integer[Any]]

VALUE = "value"

_ROWS_AT_ONCE = 1024


class Column(NamedTuple):
    # float64, int64 or, for anything else and for a mixture, objects. Steps from the index may be
    # int32, and shared with other tables.
    values: NDArray[Any]
    lines: Indexes | None = None  # Ascending. None if every line has a value.

    def indexes(self) -> Indexes:
        return np.arange(len(self.values)) if self.lines is None else self.lines

    def first_line(self) -> float:
        return 0 if self.lines is None else self.lines[0] if len(self.lines) else np.inf

    def between(self, start: int, stop: int) -> "Column":
        """Return its part of some lines, which are numbered from 0 again."""
        if self.lines is None:
            return Column(self.values[start:stop])
        part = slice(*self.lines.searchsorted([start, stop]))
        return Column(self.values[part], self.lines[part].astype(int) - start)

    def filled(self, height: int, gap: Any, dtype: Any) -> NDArray[Any]:
        if self.lines is None:
            return self.values.astype(dtype, copy=False)
        whole = np.full(height, gap, dtype)
        whole[self.lines] = self.values
        return whole

    def as_list(self, height: int) -> list[Any]:
        listed: list[Any] = self.filled(height, None, object).tolist()
        return listed


@dataclass
class Table:
    """Rows as columns. A row is called a line here, since merging may make one of several."""

    height: int
    columns: dict[str, Column]
    # Keys whose values at one step had no mean, so that the reduction kept only the last.
    overwritten: set[str] = field(default_factory=set)
    # Keys that have no one value for several shards.
    refused: set[str] = field(default_factory=set)
    # The columns that tell the lines apart, and so are always given.
    labels: tuple[str, ...] = ()
    # The index has seen that the steps strictly increase.
    is_known_to_rise: bool = False

    def column(self, key: str) -> Column:
        return self.columns.get(key) or self.constant(None)

    def constant(self, value: Any) -> Column:
        if value is None:
            return _column([], [], self.height)
        return Column(typed([value]).repeat(self.height))

    def only(self, keys: frozenset[str] | None) -> "Table":
        kept = {key: c for key, c in self.columns.items() if keys is None or key in keys}
        return Table(self.height, kept)

    def rows(self, start: int = 0) -> Iterator[Row]:
        for first in range(start, self.height, _ROWS_AT_ONCE):
            rows: list[Row] = [{} for _ in range(min(_ROWS_AT_ONCE, self.height - first))]
            for key, column in self.columns.items():
                part = column.between(first, first + len(rows))
                for line, value in zip(part.indexes().tolist(), part.values.tolist(), strict=True):
                    rows[line][key] = value
            yield from rows


def from_rows(rows: Iterable[Row], keys: frozenset[str] | None = None) -> Table:
    found: dict[str, tuple[list[Any], list[int]]] = defaultdict(lambda: ([], []), {STEP: ([], [])})
    line = -1
    for line, row in enumerate(rows):
        for key in row if keys is None else filter(keys.__contains__, row):
            values, lines = found[key]
            if (value := row[key]) is not None:
                values.append(value)
                lines.append(line)
    return Table(line + 1, {key: _column(*pair, line + 1) for key, pair in found.items()})


def from_block(block: Block | Transposed, keys: frozenset[str] | None) -> Table:
    if isinstance(block, Block):
        return from_rows(block.flat_rows(), keys)
    columns = {}
    for key, (rows, code, values) in block.columns.items():
        if keys is None or key in keys:
            lines = None if len(rows) == 4 * block.height else np.frombuffer(rows, np.uint32)
            columns[key] = Column(np.frombuffer(values, code) if code else typed(values), lines)
    return Table(block.height, columns)


def is_rising(steps: NDArray[Any]) -> bool:
    """Do the steps strictly increase, so that one writer's points need no reducing?"""
    return bool((steps[1:] > steps[:-1]).all())


def points_of(table: Table, key: str, *, last_run: bool) -> Table:
    """Return the steps and times of the lines that have a key, with its values under `VALUE`.

    With `last_run`, a point replaces the earlier ones at its step or later.
    """
    values, lines = table.column(key)
    points = table.only(frozenset({STEP, TIME}))
    points = points if lines is None else take(points, lines)
    points.columns[VALUE] = Column(values)
    if last_run and not is_rising(steps := points.columns[STEP].values):
        points = take(points, np.flatnonzero(outlives_restarts(steps)))
    return points


def outlives_restarts(steps: NDArray[Any]) -> NDArray[np.bool_]:
    """Say of each step whether all that follow it are higher."""
    return np.append(steps[:-1] < np.minimum.accumulate(steps[::-1])[-2::-1], True)


def by_shard(table: Table) -> dict[Shard, Table]:
    """Split a table that has a column of shards."""
    if (column := table.columns.pop(SHARD, None)) is None:
        return {None: table}
    lines = defaultdict(list)
    for line, name in enumerate(column.as_list(table.height)):
        lines[shard_of({SHARD: name})].append(line)
    return {shard: take(table, np.array(own)) for shard, own in lines.items()}


def stack(tables: Iterable[Table], labels: tuple[str, ...] = ()) -> Table:
    whole = Table(0, {}, labels=labels)
    parts: dict[str, list[tuple[int, Column]]] = {key: [] for key in (*labels, STEP)}
    for table in tables:
        for key, column in table.columns.items():
            its_parts = parts.setdefault(key, [])
            if len(column.values):
                its_parts.append((whole.height, column))
        whole.height += table.height
        whole.overwritten |= table.overwritten
        whole.refused |= table.refused
    for key in list(parts):  # One at a time, so that the table is not held twice.
        whole.columns[key] = _join(parts.pop(key), whole.height)
    return whole


def interleave(shards: list[Table]) -> Table:
    """Stack them in the order of `Run.rows`: by time, and each in its own order."""
    if len(filled := [shard for shard in shards if shard.height]) < 2:
        return filled[0] if filled else stack([])
    times = np.concatenate([np.fmax.accumulate(seconds(shard)) for shard in shards])
    return _move(stack(shards), times.argsort(kind="stable").argsort())


def merge_steps(table: Table) -> Table:
    """Order the lines by step and shard, and merge those of one step unless any two conflict."""
    steps = table.columns[STEP].values
    if not is_rising(steps):
        groups = np.unique(steps, return_inverse=True)[1]
        if SHARD in table.columns:
            names = table.columns[SHARD].filled(table.height, "", object).astype(str)
            shards, numbers = np.unique(names, return_inverse=True)
            groups = groups * len(shards) + numbers
        stays_apart = np.isin(groups, _conflicting(table, groups))
        within_group = np.arange(table.height) * stays_apart
        places = np.unique(groups * table.height + within_group, return_inverse=True)[1]
        table = _move(table, places)
    kept = {key: c for key, c in table.columns.items() if len(c.values) or key == STEP}
    return replace(table, columns=kept)


def _conflicting(table: Table, groups: Indexes) -> Indexes:
    """Return the groups in which two lines differ in a key, or have the very same keys.

    Lines with the same keys are records, such as rollouts, even where their values are equal.
    """
    found = []
    key_sets = np.zeros(table.height, np.int64)  # A hash of the keys that each line has.
    for key in table.columns.keys() - {SHARD, *CLOCKS}:
        lines = table.columns[key].indexes()
        key_sets[lines] ^= hash(key)
        order = groups[lines].argsort(kind="stable")
        own, values = groups[lines][order], table.columns[key].values[order]
        pairs = np.flatnonzero(own[1:] == own[:-1])
        found.append(np.unique(own[pairs[differ(values[pairs], values[pairs + 1])]]))
    order = np.lexsort((key_sets, groups))
    groups, key_sets = groups[order], key_sets[order]
    is_repeat = (groups[1:] == groups[:-1]) & (key_sets[1:] == key_sets[:-1]) & (key_sets[1:] != 0)
    return np.concatenate([*found, groups[1:][is_repeat]])


def _move(table: Table, places: Indexes) -> Table:
    """`places` has each line's new one. The columns stay in order of appearance."""
    moved = Table(int(places.max()) + 1, {})
    for key in list(table.columns):
        values, lines = table.columns.pop(key)
        lines = places if lines is None else places[lines]
        order = lines.argsort(kind="stable")
        values, lines = values[order], lines[order]
        repeats = np.flatnonzero(lines[1:] == lines[:-1])
        values, lines = np.delete(values, repeats), np.delete(lines, repeats)
        moved.columns[key] = Column(values, None if len(lines) == moved.height else lines)
    moved.columns = dict(sorted(moved.columns.items(), key=lambda item: item[1].first_line()))
    return moved


def take(table: Table, chosen: Indexes) -> Table:
    """Return those lines, which are in ascending order."""
    taken = Table(len(chosen), {})
    for key, (values, lines) in table.columns.items():
        if lines is None:
            taken.columns[key] = Column(values[chosen])
        else:
            _, own, places = np.intersect1d(lines, chosen, assume_unique=True, return_indices=True)
            taken.columns[key] = Column(values[own], None if len(own) == len(chosen) else places)
    return taken


def differ(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """Compare two arrays of one type, value by value. NaN equals NaN."""
    if first.dtype == object:
        return np.fromiter(map(differs, first, second), bool, len(first))
    return np.asarray((first != second) & ~(np.isnan(first) & np.isnan(second)))


def seconds(table: Table, gap: float = 0) -> NDArray[np.float64]:
    times = table.column(TIME)
    if times.values.dtype == object:
        times = times._replace(
            values=np.array([t if type(t) in (int, float) else gap for t in times.values])
        )
    return times.filled(table.height, gap, float)


def _join(parts: list[tuple[int, Column]], height: int) -> Column:
    if not parts:
        return _column([], [], height)
    if len(parts) == 1 and len(parts[0][1].values) == height:
        return parts[0][1]
    is_mixed = len({column.values.dtype.kind for _, column in parts}) > 1
    dtype = object if is_mixed else None  # A float would round an integer.
    values = np.concatenate([column.values for _, column in parts], dtype=dtype)
    if len(values) == height:
        return Column(values)
    return Column(values, np.concatenate([c.indexes().astype(int) + at for at, c in parts]))


def _column(values: list[Any], lines: list[int], height: int) -> Column:
    return Column(typed(values), None if len(lines) == height else np.array(lines, int))


def typed(values: list[Any]) -> NDArray[Any]:
    types = set(map(type, values))
    if types == {float}:
        return np.array(values, np.float64)
    if types == {int} and min(values) >= -(2**63) and max(values) < 2**63:
        return np.array(values, np.int64)
    return np.fromiter(values, object, len(values))
