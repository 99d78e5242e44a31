"""Parse JSON lines, going on past damage."""

import gc
import re
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from steptally.errors import ReadError
from steptally.formats.cursor import Cursor
from steptally.formats.records import Records
from steptally.formats.spelling import restore_nonfinite
from steptally.formats.text import BOM, Lines
from steptally.schema.layout import NONFINITE, Row
from steptally.util.json_text import MAX_ORJSON_BYTES, parse_json

MAX_DEPTH = 128

# Around a whole row, these hide nothing.
_STRAY = f"{BOM}\u200b\u00a0\x0c\x1a\x1e\t, "
# An object that opens a row, unlike a nested one, follows no colon, comma or bracket.
_ROW_START = re.compile(rb'(?<![:,\[ ])(?=\{")')


def parse_cell(text: str) -> Any:
    """Return the value that a table's cell spells in JSON, or None."""
    try:
        value = parse_json(text)
    except (ValueError, RecursionError):
        return None
    return None if is_too_deep(value) else value


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, so that YAML's aliases cannot multiply the work.
        containers = {id(item): item for item in level if isinstance(item, dict | list)}
        if not containers:
            return False
        level = [
            child
            for item in containers.values()
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True


def too_deep(cursor: Cursor, line_number: int) -> ReadError:
    return ReadError(
        f"{cursor.path}, line {line_number}: a record is nested over the limit of {MAX_DEPTH} "
        "levels. Remove that record from a copy of the file, and read the copy."
    )


def _fault_of(line: bytes) -> str:
    if line.decode(errors="ignore").encode() != line:
        return "what is not UTF-8, as JSON must be, was left out"
    return "what is not a whole JSON object was left out"


class JsonLines:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._lines = Lines(cursor, is_json=True)
        self._next_line = 1
        # It is offered each block first, and returns how many lines it took: all or none.
        # For a block that it took, `read` yields no rows.
        self.take_block: Callable[[bytes], int] = lambda block: 0

    def skip_to(self, offset: int) -> bool:
        self._next_line = 1
        return self._lines.skip_to(offset)

    def read(self, *, final: bool) -> Iterator[Records]:
        for block in self._lines.blocks():
            if taken := self.take_block(block):
                self._next_line += taken
                yield Records([], ())
                continue
            # On bytes neither splits at a raw U+2028. The second is several times faster.
            lines = block.splitlines() if b"\r" in block else block.split(b"\n")[:-1]
            numbers = range(self._next_line, self._next_line + len(lines))
            self._next_line = numbers.stop
            records = self._parse_clean(lines, numbers) if len(block) <= MAX_ORJSON_BYTES else None
            records = records or self._parse_each(lines, numbers)
            for marked in [row for row in records.rows if NONFINITE in row]:
                restore_nonfinite(marked)
            yield records
        if final:
            tail = self._lines.tail.strip()
            row = self._parse_line(tail, self._next_line)
            if (tail and row is None) or self._lines.tail_is_zero_filled:
                self._cursor.warn_of_tail(f"line {self._next_line}")
            if row is not None:
                yield Records([restore_nonfinite(row)], [self._next_line])

    def _parse_clean(self, lines: list[bytes], numbers: range) -> Records | None:
        """The fast path, with no Python code run for each line."""
        try:
            rows = list(map(orjson.loads, lines))
        except ValueError:
            return None
        if set(map(type, rows)) != {dict}:
            return None
        # The collector tracks every dict that holds a container: a free test for nesting.
        if any(map(gc.is_tracked, rows)) and max(map(len, lines)) > 2 * MAX_DEPTH:
            for line, row, number in zip(lines, rows, numbers, strict=True):
                self._check_depth(line, row, number)
        return Records(rows, numbers)

    def _parse_each(self, lines: list[bytes], numbers: range) -> Records:
        rows, places = [], []
        for line, number in zip(lines, numbers, strict=True):
            if (row := self._parse_line(line, number)) is not None:
                found = [row]
            elif line.strip():
                self._cursor.warn(f"line {number}", _fault_of(line))
                found = self._salvage(line, number)
            else:
                continue
            rows += found
            places += [number] * len(found)
        return Records(rows, places)

    def _parse_line(self, line: bytes, number: int) -> Row | None:
        try:
            row = parse_json(line.decode().strip(_STRAY))
        except ValueError:
            return None
        except RecursionError:
            raise too_deep(self._cursor, number) from None
        self._check_depth(line, row, number)
        return row if isinstance(row, dict) else None

    def _check_depth(self, line: bytes, row: Any, number: int) -> None:
        if line.count(b"{") + line.count(b"[") > MAX_DEPTH and is_too_deep(row):
            raise too_deep(self._cursor, number)

    def _salvage(self, line: bytes, number: int) -> list[Row]:
        """Find whole rows in a line that also has stray bytes, or a torn or zero-filled row."""
        pieces = (piece[: piece.rfind(b"}") + 1] for piece in _ROW_START.split(line))
        rows = (self._parse_line(piece, number) for piece in pieces)
        return [row for row in rows if row]
