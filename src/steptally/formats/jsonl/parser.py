"""Parse JSON lines, going on past damage."""

import gc
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import orjson

from steptally import core
from steptally.errors import ReadError
from steptally.formats.cursor import Cursor
from steptally.formats.records import Hints, Packed, Parser, RawRows, Transposed
from steptally.formats.spelling import restore_nonfinite
from steptally.formats.text import BOM, Lines
from steptally.schema.layout import NONFINITE, STEP, TIME, Row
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


def transpose(
    block: bytes, keys: frozenset[str] | None, is_trusting: bool = False
) -> Transposed | None:
    """Return those keys, or all, unless the block has anything that needs the general parser."""
    if (
        found := core.transpose(block, keys and keys | {STEP, TIME, NONFINITE}, is_trusting)
    ) is None:
        return None
    height, columns = found
    try:
        if not (keys is None or is_trusting or block.isascii()):
            block.decode()  # The core has not looked inside the texts that were not asked for.
        names = orjson.loads('["{}"]'.format('","'.join([column[0] for column in columns])))
    except ValueError:
        return None
    named = {name: Packed(*column[1:]) for name, column in zip(names, columns, strict=False)}
    stamps = [(len(named[key].rows), named[key].code) for key in (STEP, TIME) if key in named]
    is_ours = stamps == [(4 * height, "q"), (4 * height, "d")]
    is_plain = len(named) == len(columns) and not any(key.startswith(NONFINITE) for key in named)
    return Transposed(height, named) if is_ours and is_plain else None


class JsonLines(Parser):
    """Gives a row for each line, and salvages the whole rows of a damaged line."""

    def __init__(self, cursor: Cursor, hints: Hints) -> None:
        super().__init__(cursor, hints)
        self._lines = Lines(cursor, is_json=True)
        self._is_sieving = hints.is_sieving
        self._next_line = 1

    def skip_to(self, offset: int) -> bool:
        self._next_line = 1
        return self._lines.skip_to(offset)

    def read(self, *, final: bool) -> Iterator[RawRows]:
        yield from map(self._parse_block, self._lines.blocks())
        yield from self._parse_tail() if final else ()

    def read_columns(
        self, keys: frozenset[str] | None, *, final: bool
    ) -> Iterator[RawRows | Transposed]:
        for block in self._lines.blocks():
            if transposed := transpose(block, keys, self._is_sieving):
                # Each column of a block has a fixed cost, which more rows then share.
                self._lines.blocks_at_once = min(1 + len(transposed.columns) // 64, 8)
                self._next_line += transposed.height
                yield transposed._replace(parse=partial(self._parse_again, block))
            else:
                yield self._parse_block(block)
        yield from self._parse_tail() if final else ()

    def _parse_block(self, block: bytes) -> RawRows:
        # On bytes neither splits at a raw U+2028. The second is several times faster.
        lines = block.splitlines() if b"\r" in block else block.split(b"\n")[:-1]
        numbers = range(self._next_line, self._next_line + len(lines))
        self._next_line = numbers.stop
        parsed = self._parse_clean(lines, numbers) if len(block) <= MAX_ORJSON_BYTES else None
        parsed = parsed or self._parse_each(lines, numbers)
        for marked in [row for row in parsed.rows if NONFINITE in row]:
            restore_nonfinite(marked)
        return parsed

    def _parse_again(self, block: bytes) -> RawRows:
        """Parse the block that was transposed last."""
        self._next_line -= block.count(b"\n")
        return self._parse_block(block)

    def _parse_tail(self) -> Iterator[RawRows]:
        tail = self._lines.tail.strip()
        row = self._parse_line(tail, self._next_line)
        if (tail and row is None) or self._lines.tail_is_zero_filled:
            self._cursor.warn_of_tail(f"line {self._next_line}")
        if row is not None:
            yield RawRows([restore_nonfinite(row)], [self._next_line])

    def _parse_clean(self, lines: list[bytes], numbers: range) -> RawRows | None:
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
        return RawRows(rows, numbers)

    def _parse_each(self, lines: list[bytes], numbers: range) -> RawRows:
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
        return RawRows(rows, places)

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
