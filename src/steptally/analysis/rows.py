"""Filter, group and sort a run's rows. The value in a condition is only compared, never evaluated.

What the index can decide is decided there, and only the rows that remain are read from the log.
"""

import json
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from heapq import nsmallest
from itertools import islice
from typing import Any

from steptally.analysis.groups import group_of
from steptally.analysis.selection import QueryError, hint_streams, is_within, matches
from steptally.formats.records import SHARD, suggest
from steptally.reading.outlines import Range
from steptally.reading.reader import RunReader
from steptally.schema.layout import ROOT_STEP, STEP, Row

# These say where a row is, and are always given.
PLACE = (STEP, ROOT_STEP, SHARD)
ANY_KEY = "*"  # A search under this key looks in all of a row's texts.

_OPERATOR = re.compile(r"[<>!=]=|!~|[<>=~]")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_REMEMBERED_TEXTS = 1000
_MAX_HINT_CHARS = 60
_SPARE_ROWS = 8  # A group is sorted and cut once it has twice its limit, and these.


class Condition:
    """A key, a sign and a value, as typed after `--where`."""

    def __init__(self, key: str, sign: str, text: str) -> None:
        self.key, self._sign = key.strip(), sign
        self.is_search = sign in ("~", "!~")
        # A search keeps its spaces, which mark a whole word, unless they pad the sign.
        text = text if self.is_search and key == key.rstrip() else text.strip()
        self._value = _parse(text)
        # Logged text is compared with what was typed, so that `answer=42` finds "42".
        self._text = self._value if isinstance(self._value, str) and not self.is_search else text

    def __str__(self) -> str:
        return f"{self.key}{self._sign}{self._text}"

    def holds(self, row: Row) -> bool:
        if self.is_search:
            if self.key == ANY_KEY:
                values: Any = [v for k, v in row.items() if k not in PLACE and _may_be_text(v)]
            elif (values := row.get(self.key)) is None:  # A mapping's values have their own keys.
                values = [value for key, value in row.items() if is_within(key, self.key)]
            return _has_text(values, self._text) == (self._sign == "~")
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
        if readings(self._text.partition(",")[2]):
            return "For several conditions, repeat --where."
        if self.is_search:
            return "The text is looked for as it was typed, and is no pattern."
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


@dataclass(frozen=True)
class Query:
    where: Sequence[str] = ()
    # Only these keys are given, and only the rows that have one.
    patterns: Sequence[str] = ()
    sort: str | None = None
    descending: bool = False
    # The rows of a group come together, and `limit` is for each group.
    group_by: Sequence[str] = ()
    limit: int | None = None


def find_rows(run: RunReader, query: Query, notes: list[str]) -> Iterator[Row]:
    """Yield the rows that meet the conditions. If there are none, raise an error that says why."""
    conditions, patterns = conditions_of(run, query), query.patterns
    shown, row = [*patterns, *query.group_by], None
    for row in _select(run, query, conditions, notes):
        yield {k: row[k] for k in row if k in PLACE or _is_chosen(k, shown)} if patterns else row
    if row is None and query.limit != 0:
        raise QueryError(_why_none(run, conditions, patterns))


def _select(
    run: RunReader, query: Query, conditions: list[Condition], notes: list[str]
) -> Iterable[Row]:
    is_ordered = query.sort is not None or bool(query.group_by)
    if not (is_ordered or conditions):
        return islice(_choose(run.rows(), [], query), query.limit)
    from steptally.reading.lookup import SievingReader, all_whole, whole  # It loads numpy.

    is_search = conditions and all(c.is_search and c.key != ANY_KEY for c in conditions)
    if is_search and not run.has_joined_rows():
        # The index could spare nothing, since every text must be read.
        sieve = partial(SievingReader, conditions[0].key, conditions[0].holds)
        rows = _choose(run.rows(begin=sieve), conditions, query)
        return in_order(rows, query, notes) if is_ordered else islice(rows, query.limit)
    found = matching(run, query, conditions)
    if is_ordered:
        return all_whole(in_order(found, query, notes))
    return map(whole, islice(found, query.limit))


def matching(
    run: RunReader, query: Query, conditions: list[Condition], within: Range | None = None
) -> Iterable[Row]:
    """Yield stubs of the rows that meet the conditions, with the keys that order them."""
    from steptally.reading.lookup import whole  # It loads numpy.

    outlines = [pair for own in run.outlines(with_reserved=True).values() for pair in own.items()]
    names = [*(condition.key for condition in conditions), *query.group_by, query.sort or STEP]
    keys = {key for key, _ in outlines if any(is_within(key, name) for name in names)}
    keys |= {key for key, _ in outlines if _is_chosen(key, query.patterns)}
    long = {key for key, outline in outlines if outline.has_digests}
    late = [c for c in conditions if c.key == ANY_KEY or any(is_within(key, c.key) for key in long)]
    found = _choose(run.stubs(keys, within), [c for c in conditions if c not in late], query)
    if late:
        found = (stub for stub in found if any(_choose([whole(stub)], late, query)))
    return map(whole, found) if query.sort in long else found


def _choose(rows: Iterable[Row], conditions: list[Condition], query: Query) -> Iterable[Row]:
    for condition in conditions:
        rows = filter(condition.holds, rows)
    if query.patterns:
        return (row for row in rows if any(_is_chosen(key, query.patterns) for key in row))
    return rows


def _is_chosen(key: str, patterns: Iterable[str]) -> bool:
    return any(matches(key, pattern) or is_within(key, pattern) for pattern in patterns)


def _may_be_text(value: Any) -> bool:
    """Token ids and log-probabilities would take most of a search's time."""
    return not isinstance(value[0] if isinstance(value, list) and value else value, int | float)


def _has_text(value: Any, text: str) -> bool:
    """Look in every value, however nested, but not in the names of a mapping."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_has_text(item, text) for item in items)
    if value is None:
        return False
    if text.isascii():  # This is several times as quick where the value is not all ASCII.
        return text.lower().encode() in str(value).encode(errors="surrogatepass").lower()
    return text.casefold() in str(value).casefold()


def conditions_of(run: RunReader, query: Query, *, may_scan: bool = True) -> list[Condition]:
    """Return the reading of each condition that fits. Raise an error for a key that no row has.

    Only a scan of all rows finds a key that has always been None.
    """
    choices = list(map(readings, query.where))
    known: dict[str, None] = {}

    def is_known(key: str, *, may_be_outer: bool) -> bool:
        is_outer = may_be_outer and (key == ANY_KEY or any(is_within(own, key) for own in known))
        return key in known or is_outer

    def more_keys() -> Iterator[tuple[Iterable[str], bool]]:
        """Yield keys from ever dearer places, and whether all that have a value are now known."""
        yield next(run.rows(), {}), False
        yield [key for own in run.outlines(with_reserved=True).values() for key in own], True
        if may_scan:
            yield from ((row, True) for row in run.rows() if not row.keys() <= known.keys())

    for keys, is_complete in more_keys():
        known |= dict.fromkeys(keys)
        fits = [[c for c in own if is_known(c.key, may_be_outer=c.is_search)] for own in choices]
        unseen = [p for p in query.patterns if not any(_is_chosen(key, [p]) for key in known)]
        unseen += [query.sort] if query.sort is not None and query.sort not in known else []
        unseen += [key for key in query.group_by if not is_known(key, may_be_outer=True)]
        unseen += [own[-1].key for own, fit in zip(choices, fits, strict=True) if not fit]
        # A longer key, which would win, may be in a later row.
        is_longest = all(fit[:1] == own[:1] for own, fit in zip(choices, fits, strict=True))
        if not unseen and (is_complete or is_longest):
            return [fit[0] for fit in fits]
    hint = suggest(unseen[0], list(known))
    if unseen[0] == "step":
        hint = f"A row's step is {STEP!r}. In a stream, the run's step is {ROOT_STEP!r}."
    raise QueryError(f"{run.path} has no key {unseen[0]!r}. {hint}{hint_streams(run)}")


def in_order(found: Iterable[Row], query: Query, notes: list[str]) -> list[Row]:
    """Return each group's first rows. The groups come in the order of their first rows."""
    from steptally.reading.segments import shortened

    key, limit = query.sort or "", query.limit
    direction = -1 if query.descending else 1

    def rank(numbered: tuple[int, Row]) -> tuple[int, Any, int]:
        """Ties stay in write order. Either way: numbers, then text, then NaN, then rows without."""
        place, value = numbered[0] * direction, numbered[1].get(key) if query.sort else None
        if value is None or value != value:
            return (3 if value is None else 2) * direction, 0, place
        if isinstance(value, int | float):
            return 0, value, place
        return direction, value if isinstance(value, str) else json.dumps(value), place

    def group(row: Row) -> object:
        own = [k for name in query.group_by for k in row if is_within(k, name)]
        return frozenset((k, group_of(shortened(row[k]))) for k in own if row[k] is not None)

    groups: dict[object, list[tuple[int, Row]]] = defaultdict(list)
    first_of = partial(sorted, key=rank, reverse=query.descending)
    nan_count = 0
    for numbered in enumerate(found):
        (own := groups[group(numbered[1]) if query.group_by else None]).append(numbered)
        nan_count += (value := numbered[1].get(key)) != value
        if limit is not None and len(own) > 2 * limit + _SPARE_ROWS:
            own[:] = first_of(own)[:limit]
    firsts = [first for own in groups.values() if (first := first_of(own)[:limit])]
    firsts.sort(key=lambda own: rank(own[0]), reverse=query.descending)
    kept = [row for own in firsts for _, row in own]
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
