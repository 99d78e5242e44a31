"""What each key of a row is, and how the values of several rows become the value of them all.

An aggregate, a histogram or a counter is known by its keys standing together in a row. Only an
extreme, such as `length/max`, is known by its name alone. Wherever a NaN goes in, a NaN comes out.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

from steptally.formats.records import SHARD
from steptally.schema.layout import ROOT_STEP, STEP, TIME, Row

Number = int | float
Reduce = Literal["auto", "mean", "sum", "min", "max"]
# None is the writer in the run's own directory.
Shard = str | None
# The times at which each shard's attempts started, in order.
Starts = Mapping[Shard, Sequence[float]]
# Some rows, as the values of each of their keys.
Rows = Mapping[str, Sequence[Any]]
Pool = Callable[[str, Rows], Any]

# Of these a step has the latest, whatever is done with its values.
CLOCKS = (STEP, TIME, ROOT_STEP)


class NoSingleValueError(ValueError):
    """No one value stands for the rows. The message goes on from the key's name."""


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


def mean(values: Sequence[Any]) -> Any:
    """Values that agree are their own mean, which also serves for text and lists."""
    if values.count(values[0]) == len(values):
        return values[0]
    total, count = sum(_numbers(values)), len(values)
    if isinstance(total, int):
        return total / count if total % count else total // count
    return total / count if math.isfinite(total) else sum(value / count for value in values)


def _on_numbers(operation: Callable[[Sequence[Number]], Number]) -> Callable[[Sequence[Any]], Any]:
    def apply(values: Sequence[Any]) -> Any:
        if not isinstance(values[0], Number):
            return mean(values)
        # `min` and `max` would keep or lose a NaN by its position.
        has_nan = any(map(operator.ne, _numbers(values), values))
        return math.nan if has_nan else operation(values)

    return apply


OPERATIONS = {
    "mean": mean,
    "sum": _on_numbers(sum),
    "min": _on_numbers(min),
    "max": _on_numbers(max),
}


class Role(NamedTuple):
    name: str
    pool: Pool
    # Of two rows of one shard at one step, both count. Otherwise the later replaces the earlier.
    adds_up: bool = False
    # An aggregate may lack it, and then the value of the others does not cover the step.
    is_optional: bool = False
    # It is not one of the keys of an aggregate, a histogram or a counter.
    stands_alone: bool = False


def _by(operation: Callable[[Sequence[Any]], Any]) -> Pool:
    return lambda key, rows: operation(rows[key])


BY = {name: _by(operation) for name, operation in OPERATIONS.items()}


def weighted_mean(key: str, rows: Rows) -> Any:
    parts = _shares(key, rows, "mean")
    if len({value for _, value in parts}) == 1:
        return parts[0][1]
    return sum(share * value for share, value in parts)


def pooled_std(key: str, rows: Rows) -> float:
    parts = _shares(key, rows, "mean", "std")
    # Differences of nearby means are exact, where their squares would drown the spread.
    origin = parts[0][1]
    centre = sum(share * (value - origin) for share, value, _ in parts)
    terms = [
        math.sqrt(share) * spread
        for share, value, std in parts
        for spread in (std, value - origin - centre)
    ]
    return math.nan if any(map(math.isnan, terms)) else math.hypot(*terms)


def _shares(key: str, rows: Rows, *names: str) -> list[tuple[Any, ...]]:
    """For each aggregate that has weight: its share of the weight, then the named values."""
    keys = [sibling(key, name) for name in ("count", *names)]
    parts = list(zip(*(_numbers(rows[name]) for name in keys), strict=True))
    total = sum(part[0] for part in parts)
    if not 0 < total < math.inf or any(part[0] < 0 for part in parts):
        raise NoSingleValueError(f"cannot be weighted by what is under {keys[0]!r}")
    return [(count / total, *values) for count, *values in parts if count]


def _refuse(reason: str) -> Pool:
    def refuse(key: str, rows: Rows) -> Any:
        raise NoSingleValueError(reason)

    return refuse


def _numbers(values: Sequence[Any]) -> Sequence[Number]:
    if not {int, float, bool}.issuperset(map(type, values)):
        raise NoSingleValueError("has values that differ and are not all numbers")
    return values


PLAIN = Role("a plain value", BY["mean"], adds_up=True, stands_alone=True)
TOTAL = Role("a counter's total", BY["sum"])
QUANTILE = Role(
    "a quantile",
    _refuse("is a quantile, and those of several shards or rows cannot be averaged"),
    adds_up=True,
    is_optional=True,
)
_STD = Role("a standard deviation", pooled_std, adds_up=True, is_optional=True)
_BINS = Role("a histogram's bins", _refuse("holds the bins of several histograms"))
# A key may have both an aggregate and a histogram. Its extremes are then those of all its values.
_EXTREMES = {
    "min": Role("a minimum", BY["min"], adds_up=True),
    "max": Role("a maximum", BY["max"], adds_up=True),
}
_OWN_EXTREMES = {name: role._replace(stands_alone=True) for name, role in _EXTREMES.items()}
_AVERAGES = frozenset({"mean", "avg", "average", "frac", "fraction", "pct", "percent"})

_AGGREGATE = {
    "mean": Role("an aggregate's mean", weighted_mean, adds_up=True),
    **_EXTREMES,
    "count": Role("an aggregate's count", BY["sum"], adds_up=True),
}
_COUNTER = {"total": TOTAL, "per_second": Role("a counter's rate", BY["sum"])}
HISTOGRAM = {
    "edges": _BINS,
    "counts": _BINS,
    **_EXTREMES,
    **dict.fromkeys(("sum", "nan", "posinf", "neginf"), Role("a histogram's total", BY["sum"])),
}
_QUANTILE_NAME = re.compile(r"p[0-9]+(\.[0-9]+)?(e-[0-9]+)?")
_GROUP_NAMES = (*_AGGREGATE, "std", "window", *_COUNTER, "edges", "counts")


def sibling(key: str, name: str) -> str:
    return f"{key.rpartition('/')[0]}/{name}"


@lru_cache(maxsize=4096)
def related_keys(key: str) -> tuple[str, ...]:
    """Return the keys of a row that decide what `key` is and how it is pooled, itself included."""
    _, slash, name = key.rpartition("/")
    is_grouped = slash and (name in (*_GROUP_NAMES, *HISTOGRAM) or _QUANTILE_NAME.fullmatch(name))
    siblings = [sibling(key, other) for other in _GROUP_NAMES] if is_grouped else []
    return tuple(dict.fromkeys([key, _as_max(key), *siblings]))


def needed_for(keys: Iterable[str]) -> frozenset[str]:
    """Return what the reduction of these keys reads of a row."""
    return frozenset({STEP, TIME, SHARD}).union(*map(related_keys, keys))


@lru_cache(maxsize=256)  # A run repeats a few sets of keys.
def roles_of(keys: tuple[str, ...]) -> dict[str, Role]:
    """Say what each of one row's keys is."""
    groups: dict[str, set[str]] = {}
    for key in keys:
        group, slash, name = key.rpartition("/")
        if slash:
            groups.setdefault(group, set()).add(name)
    present = set(keys)
    roles = {key: _role_by_name(key, present) for key in keys}
    for group, names in groups.items():
        roles |= {f"{group}/{name}": role for name, role in _group_roles(names) if name in names}
    return roles


def _role_by_name(key: str, keys: set[str]) -> Role:
    """`length/max` and `max_length` are extremes; `mean_max_q` and `tokens_per_min` are not."""
    words = re.findall(r"[a-z0-9]+", key.rpartition("/")[2].lower())
    if not words or _AVERAGES.intersection(words):
        return PLAIN
    if "max" in (words[0], words[-1]):
        return _OWN_EXTREMES["max"]
    # At the end of a name, "min" means minutes unless the row has the maximum too.
    if words[0] == "min" or (_as_max(key) != key and _as_max(key) in keys):
        return _OWN_EXTREMES["min"]
    return PLAIN


def _as_max(key: str) -> str:
    return re.sub(r"(?<![A-Za-z])([Mm])in$", r"\1ax", key)


def _group_roles(names: set[str]) -> Iterator[tuple[str, Role]]:
    if {"edges", "counts"} <= names:
        yield from HISTOGRAM.items()
    if _COUNTER.keys() <= names:
        yield from _COUNTER.items()
    if _AGGREGATE.keys() <= names:
        yield from _AGGREGATE.items()
        yield "std", _STD
        yield "window", _EXTREMES["max"]
        yield from ((name, QUANTILE) for name in names if _QUANTILE_NAME.fullmatch(name))
