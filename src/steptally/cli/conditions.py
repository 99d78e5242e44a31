"""`--where`: a key, an operator and a value. The value is only ever data."""

import json
import operator
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from heapq import nsmallest
from typing import Any

import click

from steptally.cli.output import format_value
from steptally.reading.records import Row, suggest

_OPERATOR = re.compile(r"[<>!=]=|[<>=]")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_REMEMBERED_TEXTS = 1000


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
                others[format_value(found)] = None
        if nearest:
            return f"The nearest values are {', '.join(map(repr, sorted(nearest)))}."
        return suggest(self._text, list(others))


def readings(text: str) -> list[Condition]:
    """A key or a value may hold an operator's character. The longest key comes first."""
    signs = [sign for sign in _OPERATOR.finditer(text) if sign.start()]
    if not signs:
        raise click.UsageError(
            f"--where takes a key, one of = != < <= > >= and a value, not {text!r}. "
            "In a shell, put it in quotes."
        )
    return [Condition(text[: s.start()], s[0], text[s.end() :]) for s in reversed(signs)]


def _parse(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (int, float, json.loads):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return text


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < sys.float_info.max
