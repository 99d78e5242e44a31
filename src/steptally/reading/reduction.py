"""Reduce rows to one point for each step and key. Every command and `reduce=` go through here.

At one step, the values of a shard's latest attempt replace those of its earlier attempts. What
remains, of all rows and all shards, is pooled as the key's role says: mostly, to its mean.
"""

import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple, get_args

from steptally.errors import SteptallyWarning
from steptally.formats.records import SHARD, Step, after_restarts, seconds
from steptally.reading import pooling
from steptally.reading.pooling import NoSingleValueError, Role
from steptally.schema.layout import ROOT_STEP, STEP, TIME, Row

Reduce = Literal["auto", "mean", "sum", "min", "max"]
# None is the writer in the run's own directory.
Shard = str | None
# The times at which each shard's attempts started, in order.
Starts = Mapping[Shard, Sequence[float]]
# A shard, and the number of one of its attempts.
_Origin = tuple[Shard, int]

step_of = itemgetter(STEP)
# Of these a step has the latest, whatever is done with its values.
CLOCKS = (STEP, TIME, ROOT_STEP)


class Point(NamedTuple):
    step: Step
    value: Any
    # The shards whose values went into it, and the latest attempt among them.
    shards: tuple[Shard, ...]
    attempt: int
    # Why there is no value, if there is none.
    refusal: str | None = None
    # A shard wrote several values that cannot be pooled, such as texts, and only its last counts.
    has_lost_values: bool = False


class _Source(NamedTuple):
    """Where one key's values are among the rows of a step."""

    # The rows that count, and what the key is in each.
    places: list[int]
    roles: list[Role]
    # Each row that does not count, with the later one of its shard that replaced it.
    replaced: list[tuple[int, int]]
    shards: tuple[Shard, ...] = ()
    attempt: int = 0


class Reducer:
    """Reduces a run's steps in ascending order, and carries counters' totals between them."""

    def __init__(self, reduce: Reduce, starts: Starts) -> None:
        self._reduce = reduce
        self._starts = starts
        self._totals: dict[str, dict[Shard, Row]] = defaultdict(dict)

    def steps(self, rows: Iterable[Row]) -> Iterator[dict[str, Point]]:
        """Yield each step's points. The rows come by step, and within a shard's step as written."""
        return (self.step(own) for _, own in groupby(rows, step_of))

    def step(self, rows: Iterable[Row]) -> dict[str, Point]:
        """Return the points of one step's rows."""
        by_origin: dict[_Origin, list[Row]] = defaultdict(list)
        for row in rows:
            values = {key: value for key, value in row.items() if value is not None}
            _add(by_origin[self._origin(row)], values)
        joined = [row for own in by_origin.values() for row in own]
        layout = tuple((origin, tuple(row)) for origin, own in by_origin.items() for row in own)
        sources = _find_sources(layout)
        return {key: self._point(key, joined, sources) for key in sources}

    def key(self, rows: Iterable[Row], key: str) -> list[Point]:
        """Return one key's points, from the rows that `rows_for` gave, sorted by step."""
        return [points[key] for points in self.steps(rows) if key in points]

    def _origin(self, row: Row) -> _Origin:
        shard = shard_of(row)
        return shard, bisect_right(self._starts.get(shard, ())[1:], seconds(row.get(TIME)))

    def _point(self, key: str, rows: list[Row], sources: dict[str, _Source]) -> Point:
        places, roles, replaced, shards, attempt = sources[key]
        step, found = rows[0][STEP], [rows[place] for place in places]
        is_lossy = bool(replaced) and any(differs(rows[a][key], rows[b][key]) for a, b in replaced)
        if roles[0] is pooling.TOTAL and roles[-1] is pooling.TOTAL:
            # A shard that is silent at this step has still counted what it counted.
            carried = self._totals[key]
            carried |= {shard_of(row): row for row in found}
            found, roles, shards = [*carried.values()], roles[:1] * len(carried), tuple(carried)
        elif len(found) > len(shards) and not all(is_number(row[key]) for row in found):
            kept = _without_earlier_texts(found, key)
            is_lossy |= any(differs(row[key], found[kept[-1]][key]) for row in found)
            found, roles = [found[at] for at in kept], [roles[at] for at in kept]
        try:
            if self._reduce == "auto" and roles[0].is_optional:
                _check_coverage(places, sources[pooling.sibling(key, "mean")].places)
            value = _reduce(key, found, roles, "max" if key in CLOCKS else self._reduce)
        except (NoSingleValueError, OverflowError) as error:
            reason = "is too large" if isinstance(error, OverflowError) else str(error)
            return Point(step, None, shards, attempt, reason)
        return Point(step, value, shards, attempt, None, is_lossy)


def check_reduce(reduce: object) -> None:
    if reduce is not None and reduce not in (names := get_args(Reduce)):
        raise ValueError(f"reduce must be None or one of {', '.join(map(repr, names))}: {reduce!r}")


def differs(old: Any, new: Any) -> bool:
    """Compare two values. NaN equals NaN, also in a list."""
    return bool(old != new) and repr(old) != repr(new)


def is_number(value: Any) -> bool:
    return type(value) is float or isinstance(value, int)


def shard_of(row: Row) -> Shard:
    shard = row.get(SHARD)
    return None if shard is None else str(shard)


def needed_for(keys: Iterable[str]) -> frozenset[str]:
    """Return what the reduction of these keys reads of a row."""
    return frozenset({STEP, TIME, SHARD}).union(*map(pooling.needed_for, keys))


def part_for(row: Row, key: str) -> Row | None:
    """Return what the reduction of one key reads of a row, or None if that is nothing."""
    values = {name: row[name] for name in pooling.needed_for(key) if row.get(name) is not None}
    if not values:
        return None
    return {STEP: row[STEP], TIME: row.get(TIME), SHARD: row.get(SHARD), **values}


def rows_for(parts: Iterable[Row], key: str, *, last_run: bool) -> list[Row]:
    """Return the rows that bear on a key, sorted by step. `parts` come from `part_for`."""
    by_shard: dict[Shard, list[Row]] = defaultdict(list)
    for row in parts:
        _add(by_shard[shard_of(row)], row)
    kept = []
    for shard_rows in by_shard.values():
        wanted = [row for row in shard_rows if pooling.bears_on(row, key)]
        if last_run:
            wanted = [wanted[index] for index in after_restarts(list(map(step_of, wanted)))]
        kept += wanted
    return sorted(kept, key=step_of)


def reduce_series(
    rows: Iterable[Row], key: str, reducer: Reducer, *, last_run: bool
) -> tuple[list[Any], list[Any]]:
    parts = filter(None, (part_for(row, key) for row in rows))
    points = reducer.key(rows_for(parts, key, last_run=last_run), key)
    for point in points:
        if point.refusal:
            raise ValueError(
                f"{key!r} {point.refusal} (step {point.step}). Read each shard with "
                "shard(name).series(key), or every point without reduce=. Of numbers, "
                "reduce='min' and 'max' give the range over the shards."
            )
    if lossy := next((point for point in points if point.has_lost_values), None):
        warnings.warn(
            f"A shard wrote several values of {key!r} at one step (first at {lossy.step}) that "
            "have no mean, and only its last counts. Without reduce= every point is given.",
            SteptallyWarning,
            stacklevel=3,
        )
    return [point.step for point in points], [point.value for point in points]


@lru_cache(maxsize=32)  # Most steps have the same shards, with the same keys.
def _find_sources(layout: tuple[tuple[_Origin, tuple[str, ...]], ...]) -> dict[str, _Source]:
    """`layout` has the origin and the keys of each of a step's rows."""
    by_key: dict[str, dict[Shard, _Source]] = defaultdict(dict)
    for place, ((shard, attempt), keys) in enumerate(layout):
        for key, role in pooling.roles_of(keys).items():
            own = by_key[key].get(shard)
            is_window = not role.stands_alone and pooling.sibling(key, "window") in keys
            if own and attempt < own.attempt:
                continue
            # A later attempt replaces the earlier, and a later window or total includes it.
            if not own or attempt > own.attempt or is_window or role is pooling.TOTAL:
                own = by_key[key][shard] = _Source([], [], [], attempt=attempt)
            while own.places and not role.adds_up:
                own.roles.pop()
                own.replaced.append((own.places.pop(), place))
            own.places.append(place)
            own.roles.append(role)
    return {
        key: _Source(
            [place for own in shards.values() for place in own.places],
            [role for own in shards.values() for role in own.roles],
            [pair for own in shards.values() for pair in own.replaced],
            tuple(shards),
            max(own.attempt for own in shards.values()),
        )
        for key, shards in by_key.items()
        if key != SHARD
    }


def _add(rows: list[Row], row: Row) -> None:
    """Join a row to the last if it only adds keys to its step: some tools write one a value."""
    is_same_step = rows and rows[-1][STEP] == row[STEP]
    if is_same_step and rows[-1].keys() & row.keys() <= {SHARD, *CLOCKS}:
        rows[-1] = rows[-1] | row
    else:
        rows.append(row)


def _without_earlier_texts(rows: list[Row], key: str) -> list[int]:
    """Return the indexes of the numbers or, if there are none, of each shard's last value."""
    numbers = [index for index, row in enumerate(rows) if is_number(row[key])]
    return numbers or list({shard_of(row): index for index, row in enumerate(rows)}.values())


def _check_coverage(places: list[int], places_of_mean: list[int]) -> None:
    if len(places) < len(places_of_mean):
        raise NoSingleValueError("was written for only some of the step's values")


def _reduce(key: str, rows: list[Row], roles: list[Role], reduce: Reduce) -> Any:
    if reduce == "auto":
        return _pool(key, rows, roles)
    if roles[0] is pooling.QUANTILE or key in CLOCKS:
        return pooling.OPERATIONS[reduce]([row[key] for row in rows])
    shards = groupby(zip(rows, roles, strict=True), lambda pair: shard_of(pair[0]))
    return pooling.OPERATIONS[reduce]([_pool(key, *zip(*own, strict=True)) for _, own in shards])


def _pool(key: str, rows: Sequence[Row], roles: Sequence[Role]) -> Any:
    role = roles[0]
    if len(rows) == 1:
        return rows[0][key]
    for other in roles:
        if other.name != role.name:
            raise NoSingleValueError(f"is {role.name} in one row and {other.name} in another")
    return role.pool(key, rows)
