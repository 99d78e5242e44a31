"""Reduce the rows of all shards to one point for each step and key."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple, get_args

from steptally.errors import SteptallyWarning
from steptally.layout import ROOT_STEP, STEP, TIME
from steptally.reading import pooling
from steptally.reading.pooling import NoSingleValueError, Role
from steptally.reading.records import SHARD, Row, Step, after_restarts

Reduce = Literal["auto", "mean", "sum", "min", "max"]
# None is the writer in the run's own directory.
Shard = str | None

step_of = itemgetter(STEP)
# Of these a step has the latest, whatever is done with its values.
CLOCKS = (STEP, TIME, ROOT_STEP)


class Point(NamedTuple):
    step: Step
    value: Any
    # Those whose values went into it.
    shards: tuple[Shard, ...]
    # Why there is no value, if there is none.
    refusal: str | None = None
    # Some shard wrote several values at this step, and only its last counts.
    has_lost_values: bool = False


class _Entry(NamedTuple):
    """What one shard wrote for one key, with the row that holds its siblings."""

    shard: Shard
    role: Role
    row: Row


def check_reduce(reduce: object) -> None:
    if reduce is not None and reduce not in (names := get_args(Reduce)):
        raise ValueError(f"reduce must be None or one of {', '.join(map(repr, names))}: {reduce!r}")


def differs(old: Any, new: Any) -> bool:
    """As text, NaN equals NaN, also in a list."""
    return bool(old != new) and repr(old) != repr(new)


def shard_of(row: Row) -> Shard:
    shard = row.get(SHARD)
    return None if shard is None else str(shard)


def reduce_steps(rows: Iterable[Row], reduce: Reduce) -> Iterator[dict[str, Point]]:
    """Yield each step's points. The rows come by step, and within a shard's step as written."""
    totals: dict[str, dict[Shard, _Entry]] = defaultdict(dict)
    for step, rows_of_step in groupby(rows, step_of):
        entries, overwritten = _entries(rows_of_step)
        points = {}
        for key, found in entries.items():
            if found[0].role is pooling.TOTAL:
                # A shard that is silent at this step has still counted what it counted.
                totals[key] |= {entry.shard: entry for entry in found}
                found = list(totals[key].values())
            shards = tuple(dict.fromkeys(entry.shard for entry in found))
            try:
                if reduce == "auto" and found[0].role.is_optional:
                    _check_coverage(found, entries[pooling.sibling(key, "mean")])
                value = _reduce(key, found, "max" if key in CLOCKS else reduce)
                points[key] = Point(step, value, shards, None, key in overwritten)
            except (NoSingleValueError, OverflowError) as error:
                reason = "is too large" if isinstance(error, OverflowError) else str(error)
                points[key] = Point(step, None, shards, reason)
        yield points


def reduce_key(rows: Iterable[Row], key: str, reduce: Reduce, *, last_run: bool) -> list[Point]:
    """Return one key's points, from rows in write order."""
    by_shard: dict[Shard, list[Row]] = defaultdict(list)
    prefix = pooling.sibling(key, "")
    is_sibling = key.startswith(prefix)
    for row in rows:
        names = [name for name in row if name.startswith(prefix)] if is_sibling else [key]
        if values := {name: row[name] for name in names if row.get(name) is not None}:
            _add(by_shard[shard_of(row)], {STEP: row[STEP], SHARD: row.get(SHARD), **values})
    kept = []
    for shard_rows in by_shard.values():
        wanted = [row for row in shard_rows if pooling.bears_on(row, key)]
        if last_run:
            wanted = [wanted[index] for index in after_restarts(list(map(step_of, wanted)))]
        kept += wanted
    steps = reduce_steps(sorted(kept, key=step_of), reduce)
    return [points[key] for points in steps if key in points]


def reduce_series(
    rows: Iterable[Row], key: str, reduce: Reduce, *, last_run: bool
) -> tuple[list[Any], list[Any]]:
    points = reduce_key(rows, key, reduce, last_run=last_run)
    for point in points:
        if point.refusal:
            raise ValueError(
                f"{key!r} {point.refusal} (step {point.step}). Read each shard with "
                "shard(name).series(key), or every point without reduce=. Of numbers, "
                "reduce='min' and 'max' give the range over the shards."
            )
    if lossy := next((point for point in points if point.has_lost_values), None):
        warnings.warn(
            f"A shard wrote several values of {key!r} at one step (first at {lossy.step}), and "
            "only its last counts. Without reduce= every point is given. If the run was "
            "restarted, pass last_run=True.",
            SteptallyWarning,
            stacklevel=4,
        )
    return [point.step for point in points], [point.value for point in points]


def _entries(rows: Iterable[Row]) -> tuple[dict[str, list[_Entry]], set[str]]:
    """Return each key's entries in one step's rows, and the keys that lost a value."""
    overwritten = set()
    by_shard: dict[Shard, list[Row]] = defaultdict(list)
    for row in rows:
        _add(by_shard[shard_of(row)], {k: value for k, value in row.items() if value is not None})
    entries: dict[str, list[_Entry]] = defaultdict(list)
    for shard, shard_rows in by_shard.items():
        for row in shard_rows:
            for key, role in pooling.roles_of(tuple(row)).items():
                found = entries[key]
                while found and found[-1].shard == shard and not role.adds_up:
                    # A counter's later total holds the earlier one.
                    if differs(found.pop().row[key], row[key]) and role is not pooling.TOTAL:
                        overwritten.add(key)
                found.append(_Entry(shard, role, row))
    entries.pop(SHARD, None)
    return entries, overwritten.difference(CLOCKS)


def _add(rows: list[Row], row: Row) -> None:
    """Join a row to the last if it only adds keys to its step: some tools write one a value."""
    is_same_step = rows and rows[-1][STEP] == row[STEP]
    if is_same_step and rows[-1].keys() & row.keys() <= {SHARD, *CLOCKS}:
        rows[-1] |= row
    else:
        rows.append(row)


def _check_coverage(found: list[_Entry], means: list[_Entry]) -> None:
    if len(found) < len(means):
        raise NoSingleValueError("was written for only some of the step's values")


def _reduce(key: str, found: list[_Entry], reduce: Reduce) -> Any:
    if reduce == "auto":
        return _pool(key, found)
    if found[0].role is pooling.QUANTILE:
        values = [entry.row[key] for entry in found]
    else:
        values = [_pool(key, list(own)) for _, own in groupby(found, lambda entry: entry.shard)]
    return pooling.OPERATIONS[reduce](values)


def _pool(key: str, found: list[_Entry]) -> Any:
    role = found[0].role
    if len(found) == 1:
        return found[0].row[key]
    for other in found:
        if other.role is not role:
            raise NoSingleValueError(f"is {role.name} in one row and {other.role.name} in another")
    return role.pool(key, [entry.row for entry in found])
