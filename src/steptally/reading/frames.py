"""Make tables of rows, for pandas, polars and Parquet, and say what a table lost."""

import importlib
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from steptally.errors import SteptallyWarning
from steptally.layout import STEP
from steptally.reading.records import SHARD, Row, suggest
from steptally.reading.reduction import (
    CLOCKS,
    Reduce,
    check_reduce,
    differs,
    reduce_steps,
    step_of,
)

Columns = dict[str, list[Any]]

_MAX_NAMED_KEYS = 10


@dataclass(frozen=True)
class Request:
    """The arguments of `to_pandas` and `to_polars`."""

    merge: bool
    columns: Sequence[str] | None
    reduce: Reduce | None

    def __post_init__(self) -> None:
        check_reduce(self.reduce)
        if self.reduce and not self.merge:
            raise ValueError("reduce= gives one line a step, and merge=False one a row: choose one")
        if self.columns is not None:
            keys = list(self.columns)
            if isinstance(self.columns, str) or not all(isinstance(key, str) for key in keys):
                raise TypeError(f"columns must be a list of keys, not {self.columns!r}")
            object.__setattr__(self, "columns", keys)  # An iterator could be read only once.


@dataclass
class Table:
    columns: Columns
    # Keys that lost a value to a later one at the same step.
    overwritten: set[str] = field(default_factory=set)
    # Keys that have no one value for several shards.
    refused: set[str] = field(default_factory=set)
    # The columns that tell the lines apart, and so are always given.
    labels: Sequence[str] = ()

    @property
    def height(self) -> int:
        return len(self.columns[STEP])


def require(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error


def to_pandas(read: Callable[[Request], Table], request: Request) -> Any:
    pandas = require("pandas", "to_pandas()")
    return pandas.DataFrame(_deliver(read(request), request))


def to_polars(read: Callable[[Request], Table], request: Request) -> Any:
    polars = require("polars", "to_polars()")
    columns = _deliver(read(request), request)
    return polars.DataFrame({key: with_one_type(values) for key, values in columns.items()})


def make_table(rows: Iterable[Row], request: Request) -> Table:
    if request.reduce:
        return _reduce_steps(rows, request.reduce)
    return _merge_steps(rows) if request.merge else Table(to_columns(rows))


def stack(tables: list[Table], labels: list[str]) -> Table:
    keys = dict.fromkeys([*labels, STEP, *(key for table in tables for key in table.columns)])
    whole = Table({key: [] for key in keys}, labels=labels)
    for table in tables:
        for key, values in whole.columns.items():
            values += table.columns.get(key) or [None] * table.height
        whole.overwritten |= table.overwritten
        whole.refused |= table.refused
    return whole


def _merge_steps(rows: Iterable[Row]) -> Table:
    merged: dict[tuple[Any, Any], Row] = {}
    overwritten = set()
    for row in rows:
        line = merged.setdefault((row[STEP], str(row.get(SHARD, ""))), {})
        values = {key: value for key, value in row.items() if value is not None}
        overwritten |= {key for key in line.keys() & values if differs(line[key], values[key])}
        line.update(values)
    return Table(to_columns(merged[place] for place in sorted(merged)), overwritten - {*CLOCKS})


def _reduce_steps(rows: Iterable[Row], reduce: Reduce) -> Table:
    lines, overwritten, refused = [], set(), set()
    for points in reduce_steps(sorted(rows, key=step_of), reduce):
        lines.append({key: point.value for key, point in points.items()})
        overwritten |= {key for key, point in points.items() if point.has_lost_values}
        refused |= {key for key, point in points.items() if point.refusal}
    return Table(to_columns(lines), overwritten, refused)


def _deliver(table: Table, request: Request) -> Columns:
    """Return the columns that were asked for, with one warning for each kind of loss in them."""
    keys = list(table.columns)
    if request.columns is not None:
        for key in request.columns:
            if key not in table.columns:
                raise KeyError(f"The table has no column {key!r}. {suggest(key, keys)}")
        labels = [key for key in (*table.labels, STEP, SHARD) if key in table.columns]
        keys = list(dict.fromkeys([*labels, *request.columns]))
    if refused := [key for key in keys if key in table.refused]:
        warnings.warn(
            f"reduce={request.reduce!r} left out {', '.join(map(repr, refused))}: quantiles, a "
            "histogram's bins, text that differs and the like have no one value for several "
            "shards. The table without reduce= has each shard's.",
            SteptallyWarning,
            stacklevel=4,
        )
    keys = [key for key in keys if key not in table.refused]
    if lost := [repr(key) for key in keys if key in table.overwritten]:
        named = ", ".join(lost[:_MAX_NAMED_KEYS]) + (", ..." if lost[_MAX_NAMED_KEYS:] else "")
        warnings.warn(
            f"Several rows share a step and differ in {named}. The table has only the last value "
            "of each, so a line may mix rows. merge=False gives a line for each row.",
            SteptallyWarning,
            stacklevel=4,
        )
    return {key: table.columns[key] for key in keys}


def to_columns(rows: Iterable[Row]) -> Columns:
    columns: Columns = {STEP: []}
    for count, row in enumerate(rows):
        if not row.keys() <= columns.keys():
            columns |= {key: [None] * count for key in row if key not in columns}
        for key, values in columns.items():
            values.append(row.get(key))
    return columns


def with_one_type(values: list[Any]) -> list[Any]:
    """Arrow columns have one type. Where values have none in common, each becomes text."""
    if _share_a_type(values):
        has_floats = float in map(type, values)
        return [float(v) if has_floats and type(v) is int else v for v in values]
    return [
        value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for value in values
    ]


def _share_a_type(values: list[Any]) -> bool:
    types = set(map(type, values)) - {type(None)}
    if types == {list}:
        items = [item for value in values for item in value or ()]
        return len(set(map(type, items)) - {type(None)}) <= 1 and _share_a_type(items)
    if int in types:
        # A float holds an integer exactly only up to 2**53.
        limit = 1 << (53 if float in types else 63)
        fits = all(-limit <= value < limit for value in values if type(value) is int)
        return fits and types <= {int, float}
    return len(types) <= 1 and dict not in types
