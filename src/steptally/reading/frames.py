"""Hand a table to pandas, polars or Arrow, and say what it lost."""

from __future__ import annotations

import importlib
import json
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain, islice
from types import ModuleType, NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

from steptally.errors import SteptallyWarning
from steptally.formats.records import SHARD, first_few, suggest
from steptally.reading.pooling import Reduce, check_reduce
from steptally.schema.layout import STEP

if TYPE_CHECKING:
    from steptally.reading.columns import Column, Table

# A column's type: that of a plain value, a list of its items' kind, or the kind of each field.
Kind = type | list["Kind"] | dict[str, "Kind"]

_EXACT_IN_A_FLOAT = 2**53
# Mappings with more names than this among them hold data in their names, such as tokens.
_MAX_FIELDS = 64


class Request(NamedTuple):
    merge: bool
    columns: list[str] | None
    reduce: Reduce | None


class Tabular(ABC):
    """What has a table: one run, or several."""

    @abstractmethod
    def _table(self, request: Request) -> Table: ...

    def _table_of(self, part: Tabular, request: Request) -> Table:
        return part._table(request)

    def to_pandas(
        self,
        *,
        merge: bool = True,
        columns: Sequence[str] | None = None,
        reduce: Reduce | None = None,
    ) -> Any:
        """Return a `pandas.DataFrame` in step order, with a line for each step and shard.

        Where a step's rows conflict, as rollouts do, each keeps its line. `merge=False` gives a
        line for each row, in write order. With `reduce` there is one for each step, as in `series`.
        `columns` names the keys to give, besides the step and the shard.
        """
        pandas = require("pandas", "to_pandas()")
        height, found = _deliver(self._table, _request(merge, columns, reduce))
        converted = {key: _for_pandas(pandas, found.pop(key), height) for key in list(found)}
        return pandas.DataFrame(converted, copy=False)

    def to_polars(
        self,
        *,
        merge: bool = True,
        columns: Sequence[str] | None = None,
        reduce: Reduce | None = None,
    ) -> Any:
        """Return a `polars.DataFrame` with the lines that `to_pandas` gives."""
        polars = require("polars", "to_polars()")
        height, found = _deliver(self._table, _request(merge, columns, reduce))
        return polars.DataFrame({key: _for_polars(polars, c, height) for key, c in found.items()})


def _request(merge: bool, columns: Sequence[str] | None, reduce: Reduce | None) -> Request:
    check_reduce(reduce)
    if reduce and not merge:
        raise ValueError("reduce= gives one line a step, and merge=False one a row: choose one")
    keys = None if columns is None else list(columns)
    if isinstance(columns, str) or not all(isinstance(key, str) for key in keys or ()):
        raise TypeError(f"columns must be a list of keys, not {columns!r}")
    return Request(merge, keys, reduce)


def require(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error


def _for_pandas(pandas: Any, column: Column, height: int) -> Any:
    """pandas fills a gap with NaN, which makes floats of integers: not of those it would round."""
    values, is_whole = column.values, column.lines is None
    if values.dtype == object:
        listed = column.as_list(height)
        has_large = any(type(value) is int and abs(value) > _EXACT_IN_A_FLOAT for value in listed)
        is_mixed = has_large and set(map(type, listed)) != {int}
        return pandas.Series(listed, dtype=object) if is_mixed else listed
    if is_whole:
        return values
    if values.dtype == float or max(-int(values.min()), int(values.max())) <= _EXACT_IN_A_FLOAT:
        return column.filled(height, math.nan, float)
    return pandas.array(column.as_list(height), "Int64")


def _for_polars(polars: Any, column: Column, height: int) -> Any:
    if column.values.dtype == object:
        values, kind = with_one_type(column.as_list(height))
        return polars.Series(values, dtype=_polars_type(polars, kind))
    series = polars.Series(column.values)
    if column.lines is None:
        return series
    return polars.Series(dtype=series.dtype).clear(height).scatter(column.lines, series)


def _polars_type(polars: Any, kind: Kind) -> Any:
    """polars would go by the first values, which may be empty lists or lack a field."""
    if isinstance(kind, list):
        return polars.List(_polars_type(polars, kind[0]))
    if isinstance(kind, dict):
        return polars.Struct({name: _polars_type(polars, own) for name, own in kind.items()})
    return {
        NoneType: polars.Null,
        bool: polars.Boolean,
        int: polars.Int64,
        float: polars.Float64,
    }.get(kind, polars.String)


def _deliver(read: Callable[[Request], Table], request: Request) -> tuple[int, dict[str, Column]]:
    """Return the columns that were asked for, with one warning for each kind of loss in them."""
    table = read(request)
    if not table.columns.keys() >= set(request.columns or ()):
        table = read(request._replace(columns=None))  # For the near matches.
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
            stacklevel=3,
        )
    keys = [key for key in keys if key not in table.refused]
    if lost := [repr(key) for key in keys if key in table.overwritten]:
        named = first_few(lost, 10)
        warnings.warn(
            f"Several rows share a step and differ in {named}, whose values have no mean. The "
            "table has only the last of each. The table without reduce= has them all.",
            SteptallyWarning,
            stacklevel=3,
        )
    return table.height, {key: table.columns[key] for key in keys}


def with_one_type(values: list[Any]) -> tuple[list[Any], Kind]:
    """Arrow columns have one type. Only where values have none in common does each become text.

    So chat messages stay a list of structs, even if their `content` must become text.
    Mappings with over 64 names among them become text too.
    """
    types = set(map(type, values)) - {NoneType}
    if types == {list}:
        items = list(chain.from_iterable(filter(None, values)))
        typed, kind = with_one_type(items)
        if typed is not items:
            rest = iter(typed)
            values = [value and list(islice(rest, len(value))) for value in values]
        return values, [kind]
    names = dict.fromkeys(chain.from_iterable(filter(None, values))) if types == {dict} else {}
    if 0 < len(names) <= _MAX_FIELDS:
        fields = {n: with_one_type([(value or {}).get(n) for value in values]) for n in names}
        structs = [
            None if value is None else {name: own[index] for name, (own, _) in fields.items()}
            for index, value in enumerate(values)
        ]
        return structs, {name: kind for name, (_, kind) in fields.items()}
    if int in types and types <= {int, float}:
        whole = [value for value in values if type(value) is int]
        limit = _EXACT_IN_A_FLOAT if float in types else 2**63
        if -limit <= min(whole) and max(whole) < limit:
            if float not in types:
                return values, int
            return [None if value is None else float(value) for value in values], float
    elif len(types) <= 1 and dict not in types:
        return values, next(iter(types), NoneType)
    return [
        value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for value in values
    ], str
