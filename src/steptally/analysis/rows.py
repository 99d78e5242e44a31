"""Filter and sort a run's rows. The value in a condition is only compared, never evaluated."""

import json
import operator
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from heapq import nlargest, nsmallest
from itertools import islice
from typing import Any

from steptally.analysis.selection import QueryError, hint_streams, matches
from steptally.formats.records import SHARD, suggest
from steptally.reading.reader import RunReader
from steptally.schema.layout import ROOT_STEP, STEP, Row

# These say where a row is, and are always given.
PLACE = (STEP, ROOT_STEP, SHARD)

_OPERATOR = re.compile(r"[<>!=]=|[<>=]")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_REMEMBERED_TEXTS = 1000
_MAX_HINT_CHARS = 60


class Condition:
    def __init__(self, key: str, sign: str, text: str) -> None:
        self.key, self._sign = key.strip(), sign
        self._value = _parse(text := text.strip())
        # Logged text is compared with what was typed, so that `answer=42` finds "42".
        self._text = self._value if isinstance(self._value, str) else text

    def __str__(self) -> str:
        return f"{self.key}{self._sign}{self._text}"

    def holds(self, row: Row) -> bool:
        found, wanted = row.get(self.key), self._value
        if ordering := _ORDERINGS.get(self._sign):
            kind = str if isinstance(wanted, str) else int | float
            return isinstance(found, kind) and isinstance(wanted, kind) and ordering(found, wanted)
        if isinstance(found, str):
            is_equal = found == self._text
        else:
            is_equal = found == wanted or (found != found and wanted != wanted)
        return found is not None and not is_equal if self._sign == "!=" else is_equal

    def near_misses(self, rows: Iterable[Row]) -> str:
        """Say which of the key's values come closest."""
        nearest: list[Any] = []
        others: dict[str, None] = {}
        for found in (row[self.key] for row in rows if row.get(self.key) is not None):
            if _is_finite(found) and _is_finite(self._value):
                nearest = nsmallest(3, {*nearest, found}, key=lambda n: (abs(n - self._value), n))
            elif len(others) < _MAX_REMEMBERED_TEXTS:
                others[
                    (found if isinstance(found, str) else json.dumps(found))[:_MAX_HINT_CHARS]
                ] = None
        if nearest:
            return f"The nearest values are {', '.join(map(repr, sorted(nearest)))}."
        return suggest(self._text, list(others))


def readings(text: str) -> list[Condition]:
    """Return each way to read a condition, longest key first: a key may hold a `<` or `=` too."""
    signs = [sign for sign in _OPERATOR.finditer(text) if sign.start()]
    return [Condition(text[: s.start()], s[0], text[s.end() :]) for s in reversed(signs)]


def find_rows(
    run: RunReader,
    where: Sequence[str],
    patterns: Sequence[str],
    notes: list[str],
    *,
    sort: str | None,
    descending: bool,
    limit: int | None,
) -> Iterator[Row]:
    """Yield the rows that meet the conditions. If there are none, raise an error that says why."""
    choices = list(map(readings, where))
    conditions = _check_keys(run, choices, [] if sort is None else [sort], patterns)
    found: Iterable[Row] = run.rows()
    for condition in conditions:
        found = filter(condition.holds, found)
    if patterns:
        found = (row for row in found if any(_is_chosen(key, patterns) for key in row))
    found = islice(found, limit) if sort is None else _sort(found, sort, limit, descending, notes)
    row = None
    for row in found:
        yield {k: row[k] for k in row if k in PLACE or _is_chosen(k, patterns)} if patterns else row
    if row is None and limit != 0:
        raise QueryError(_why_none(run, conditions, patterns))


def _is_chosen(key: str, patterns: Iterable[str]) -> bool:
    return any(matches(key, pattern) or key.startswith(f"{pattern}/") for pattern in patterns)


def _check_keys(
    run: RunReader, choices: list[list[Condition]], keys: list[str], patterns: Iterable[str]
) -> list[Condition]:
    """Read until every key has been seen, and return the reading of each condition that fits."""
    known: Row = {}
    unseen, wanted = list(patterns), {*keys, *(choice[0].key for choice in choices)}
    for row in run.rows():
        if new := [key for key in row if key not in known]:
            known |= dict.fromkeys(new)
            unseen = [p for p in unseen if not any(_is_chosen(key, [p]) for key in new)]
            if not unseen and wanted <= known.keys():
                break
    conditions = [next((c for c in choice if c.key in known), choice[-1]) for choice in choices]
    unseen += [key for key in (*keys, *(c.key for c in conditions)) if key not in known]
    if unseen:
        hint = suggest(unseen[0], list(known))
        if unseen[0] == "step":
            hint = f"A row's step is {STEP!r}. In a stream, the run's step is {ROOT_STEP!r}."
        raise QueryError(f"{run.path} has no key {unseen[0]!r}. {hint}{hint_streams(run)}")
    return conditions


def _sort(
    found: Iterable[Row], key: str, limit: int | None, descending: bool, notes: list[str]
) -> list[Row]:
    """Ties stay in write order. Either way: numbers, then text, then NaN, then rows without."""
    direction = -1 if descending else 1
    nan_count = 0

    def rank(row: Row) -> tuple[int, Any]:
        nonlocal nan_count
        value = row.get(key)
        if value is None:
            return 3 * direction, 0
        if value != value:
            nan_count += 1
            return 2 * direction, 0
        if isinstance(value, int | float):
            return 0, value
        return direction, value if isinstance(value, str) else json.dumps(value)

    if limit is None:
        return sorted(found, key=rank, reverse=descending)
    kept = (nlargest if descending else nsmallest)(limit, found, key=rank)
    if hidden := nan_count - sum(row.get(key) != row.get(key) for row in kept):
        notes.append(
            f"NaN sorts last, which left out {hidden:,} of the rows. See --where '{key}=nan'."
        )
    return kept


def _why_none(run: RunReader, conditions: list[Condition], patterns: Sequence[str]) -> str:
    """Find the first condition that leaves no row."""

    def passing(earlier: list[Condition]) -> Iterator[Row]:
        return (row for row in run.rows() if all(condition.holds(row) for condition in earlier))

    for index, condition in enumerate(conditions):
        earlier = conditions[:index]
        if not any(map(condition.holds, passing(earlier))):
            among = f" with {' and '.join(map(str, earlier))}" if earlier else ""
            return f"no row{among} has {condition}. {condition.near_misses(passing(earlier))}"
    if conditions:
        return f"the rows that meet the conditions have no {' or '.join(map(repr, patterns))}."
    return f"{run.path} has no rows.{hint_streams(run)}"


def _parse(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (int, float, json.loads):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return text


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < sys.float_info.max
