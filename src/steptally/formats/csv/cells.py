"""Read one cell of a table: a number in any common spelling, a boolean, a list or text."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

from steptally.formats.jsonl.parser import parse_cell
from steptally.formats.spelling import unescape_formula

_EXPONENT = r"(?:[eE][+-]?[0-9]+)?"
# Bounded, since Python refuses to convert very long integers.
_INTEGER = re.compile(r"[+-]?[0-9]{1,300}")
_PLAIN = re.compile(
    rf"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}|(?i:nan|inf|infinity))", re.A
)
_WITH_COMMA = re.compile(rf"[+-]?[0-9]*,[0-9]+{_EXPONENT}")
_GROUPED = re.compile(
    r"[+-]?[1-9][0-9]{0,2}(?P<group>[,. '\u2019\u00a0\u202f\u2009])"
    r"[0-9]{3}(?:(?P=group)[0-9]{3}){0,9}"
    r"(?:(?!(?P=group))(?P<mark>[.,])[0-9]+)?"
)
# 1,234 and 1.234 are each a whole number in one country and a fraction in another.
_EITHER_WAY = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# The typographic minus, and the full-width forms that East Asian keyboards give.
_TO_ASCII = {0x2212: "-"} | {ord(char) + 0xFEE0: char for char in "0123456789+-.,eE"}
_WORDS = {"true": True, "false": False}
_MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"})


class Quoted(str):
    """A cell that stood in quotes."""

    __slots__ = ()


class AmbiguousNumberError(ValueError):
    pass


@dataclass(frozen=True)
class NumberStyle:
    """How many cells of a file can only have a decimal point, and how many only a comma."""

    points: int
    commas: int
    delimiter: str

    @property
    def points_are_decimal(self) -> bool:
        """Can 1.234 only be a fraction? Semicolons come from lands where it is a thousand."""
        if self.delimiter == ",":
            return self.points > self.commas or not self.commas
        return not self.commas and (self.points > 0 or self.delimiter != ";")

    @classmethod
    def of(cls, cells: Iterable[str], delimiter: str) -> "NumberStyle":
        marks = [_decimal_mark(_tidy(cell)) for cell in cells]
        return cls(marks.count("."), marks.count(","), delimiter)

    def parse(self, text: str) -> int | float | None:
        if _INTEGER.fullmatch(text):
            return int(text)
        if ("," in text or not self.points_are_decimal) and _EITHER_WAY.fullmatch(text):
            return self._parse_either_way(text)
        if _PLAIN.fullmatch(text):
            return float(text)
        if _WITH_COMMA.fullmatch(text):
            # Among decimal points, "0,1" is more likely a list of devices.
            return float(text.replace(",", ".")) if self.commas >= self.points else None
        if (grouped := _GROUPED.fullmatch(text)) and not self._is_address(grouped):
            digits = text.replace(grouped["group"], "")
            return float(digits.replace(",", ".")) if grouped["mark"] else int(digits)
        return None

    def _is_address(self, grouped: re.Match[str]) -> bool:
        return grouped["group"] == "." and not grouped["mark"] and self.points > self.commas

    def _parse_either_way(self, text: str) -> int | float:
        if bool(self.points) == bool(self.commas):
            raise AmbiguousNumberError(text)
        if ("." if self.points else ",") in text:
            return float(text.replace(",", "."))
        return int(text.replace(",", "").replace(".", ""))


def is_number(cell: str) -> bool:
    text = _tidy(cell)
    return any(form.fullmatch(text) for form in (_PLAIN, _WITH_COMMA, _GROUPED))


def are_names(cells: list[str]) -> bool:
    """Tell a header from a row of words that stand for values, such as NA, True or #DIV/0!."""
    names = set(map(str.strip, cells))
    return len(names) == len(cells) > 1 and all(
        name[:1].isalpha() and not (name in _MISSING or name.lower() in _WORDS or is_number(name))
        for name in names
    )


def is_integer(cell: str) -> bool:
    return _INTEGER.fullmatch(cell) is not None


def is_plain_number(cell: str) -> bool:
    return _PLAIN.fullmatch(cell) is not None


def foreign_value(cell: str, style: NumberStyle) -> Any:
    """Other tools and spreadsheets quote as they please, so quotes say nothing of the type."""
    text = _tidy(cell)
    if (number := style.parse(text)) is not None:
        return number
    if text in _MISSING:
        return None
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    return _json_or_text(str(cell) if type(cell) is Quoted else cell.strip())


def own_value(cell: str, style: NumberStyle, *, escaped: bool, all_quoted: bool) -> Any:
    """In our rows, text is always quoted and numbers never, unless the dialect quotes all."""
    is_quoted = type(cell) is Quoted
    if (all_quoted or not is_quoted) and _PLAIN.fullmatch(cell):
        return int(cell) if _INTEGER.fullmatch(cell) else float(cell)
    if all_quoted and cell in ("True", "False", ""):
        return _WORDS.get(cell.lower())
    value = _own_json_or_text(str(cell)) if is_quoted else foreign_value(cell, style)
    return unescape_formula(value) if escaped and isinstance(value, str) else value


def _own_json_or_text(text: str) -> Any:
    """Only what is spelled exactly as we spell a list is one: "[1, 2]" was logged as text."""
    value = _json_or_text(text)
    if isinstance(value, str):
        return text
    with suppress(TypeError):
        if orjson.dumps(value) == text.encode():
            return value
    return value if json.dumps(value, ensure_ascii=False, separators=(",", ":")) == text else text


def _json_or_text(text: str) -> Any:
    is_json = text == "{}" or (text.startswith("[") and text.endswith("]"))
    value = parse_cell(text) if is_json else None
    return text if value is None else value


def _tidy(cell: str) -> str:
    return cell.strip() if cell.isascii() else cell.strip().translate(_TO_ASCII)


def _decimal_mark(text: str) -> str | None:
    if _EITHER_WAY.fullmatch(text):
        return None
    if "." in text and _PLAIN.fullmatch(text):
        return "."
    if _WITH_COMMA.fullmatch(text):
        return ","
    grouped = _GROUPED.fullmatch(text)
    return grouped["mark"] if grouped else None
