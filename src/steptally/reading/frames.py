"""Merge rows into a table with one line for each step, for pandas, polars and Parquet."""

import importlib
import json
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from steptally.layout import STEP
from steptally.reading.records import SHARD, Row

Columns = dict[str, list[Any]]


def require(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error


def merge_steps(rows: Iterable[Row]) -> Columns:
    """Order the lines by step. Where a key was logged twice at one step, the later value wins."""
    merged: dict[tuple[Any, Any], Row] = {}
    for row in rows:
        line = merged.setdefault((row[STEP], str(row.get(SHARD, ""))), {})
        line.update({key: value for key, value in row.items() if value is not None})
    return to_columns([merged[place] for place in sorted(merged)])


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
