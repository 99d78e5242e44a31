"""A table in memory: a column holds only the values that were logged, and numbers unboxed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptally.formats.jsonl.transposed import Transposed
from steptally.formats.records import SHARD
from steptally.formats.steps import Batch
from steptally.reading.reduction import CLOCKS, Reducer, differs, step_of
from steptally.schema.layout import STEP, TIME, Row

Indexes = NDArray[np.integer[Any]]


class Column(NamedTuple):
    values: NDArray[Any]  # float64, int64 or, for anything else and for a mixture, objects.
    lines: Indexes | None = None  # Ascending. None if every line has a value.

    def indexes(self) -> Indexes:
        return np.arange(len(self.values)) if self.lines is None else self.lines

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
    height: int
    columns: dict[str, Column]
    # Keys whose values at one step had no mean, so that the reduction kept only the last.
    overwritten: set[str] = field(default_factory=set)
    # Keys that have no one value for several shards.
    refused: set[str] = field(default_factory=set)
    # The columns that tell the lines apart, and so are always given.
    labels: tuple[str, ...] = ()

    def constant(self, value: Any) -> Column:
        if value is None:
            return _column([], [], self.height)
        return Column(_typed([value]).repeat(self.height))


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


def from_block(block: Batch | Transposed, keys: frozenset[str] | None) -> Table:
    if isinstance(block, Batch):
        return from_rows(block.flat_rows(), keys)
    columns = {}
    for key, (rows, code, values) in block.columns.items():
        if keys is None or key in keys:
            lines = None if len(rows) == 4 * block.height else np.frombuffer(rows, np.uint32)
            columns[key] = Column(np.frombuffer(values, code) if code else _typed(values), lines)
    return Table(block.height, columns)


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
    times = np.concatenate([np.fmax.accumulate(_seconds(shard)) for shard in shards])
    return _move(stack(shards), times.argsort(kind="stable").argsort())


def merge_steps(table: Table) -> Table:
    """Order the lines by step and shard, and merge those of one step unless any two conflict."""
    steps = table.columns[STEP].values
    if not (steps[1:] > steps[:-1]).all():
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
        first, second = values[pairs], values[pairs + 1]
        if values.dtype == object:
            is_unequal = np.fromiter(map(differs, first, second), bool, len(pairs))
        else:
            is_unequal = (first != second) & ~(np.isnan(first) & np.isnan(second))
        found.append(np.unique(own[pairs[is_unequal]]))
    order = np.lexsort((key_sets, groups))
    groups, key_sets = groups[order], key_sets[order]
    is_repeat = (groups[1:] == groups[:-1]) & (key_sets[1:] == key_sets[:-1]) & (key_sets[1:] != 0)
    return np.concatenate([*found, groups[1:][is_repeat]])


def reduce_rows(rows: Iterable[Row], reducer: Reducer) -> Table:
    lines, overwritten, refused = [], set(), set()
    for points in reducer.steps(sorted(rows, key=step_of)):
        lines.append({key: point.value for key, point in points.items()})
        overwritten |= {key for key, point in points.items() if point.has_lost_values}
        refused |= {key for key, point in points.items() if point.refusal}
    return replace(from_rows(lines), overwritten=overwritten, refused=refused)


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
    moved.columns = dict(sorted(moved.columns.items(), key=lambda item: _first_line(item[1])))
    return moved


def _first_line(column: Column) -> float:
    return 0 if column.lines is None else column.lines[0] if len(column.lines) else np.inf


def _seconds(table: Table) -> NDArray[np.float64]:
    times = table.columns.get(TIME, table.constant(None))
    if times.values.dtype == object:
        times = times._replace(
            values=np.array([t if type(t) in (int, float) else 0 for t in times.values])
        )
    return times.filled(table.height, 0, float)


def _join(parts: list[tuple[int, Column]], height: int) -> Column:
    if not parts:
        return _column([], [], height)
    dtypes = {column.values.dtype for _, column in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else object  # A float would round an integer.
    values = np.concatenate([column.values for _, column in parts], dtype=dtype)
    if len(values) == height:
        return Column(values)
    return Column(values, np.concatenate([c.indexes().astype(int) + at for at, c in parts]))


def _column(values: list[Any], lines: list[int], height: int) -> Column:
    return Column(_typed(values), None if len(lines) == height else np.array(lines, int))


def _typed(values: list[Any]) -> NDArray[Any]:
    types = set(map(type, values))
    if types == {float}:
        return np.array(values, np.float64)
    if types == {int} and min(values) >= -(2**63) and max(values) < 2**63:
        return np.array(values, np.int64)
    return np.fromiter(values, object, len(values))
