"""The bytes of the CSV that we write: cells, lines and the header. No I/O but `scan`'s reading.

Records are split here by counting quotes, on bytes, as the C does. That keeps exact offsets, and a
mark's fingerprint depends on it. The reader's `split.py` forgives other tools' faults, but takes
eight times as long to find where records end.
"""

import csv
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import orjson

from steptally.formats.sink import Span, whole_number
from steptally.formats.spelling import escape_formula, flatten, unescape_formula
from steptally.schema.layout import EXTRA, MAX_COLUMNS, ROOT_STEP, TIME, Row
from steptally.util.json_text import lines_of

_NUMBERS = frozenset({float, int, bool})
_NOT_LOGGED = orjson.Fragment(b"")
_CELLS_AT_ONCE = 1 << 17


class Header(NamedTuple):
    """A CSV file's state: what rows must fit to be appended to it."""

    columns: tuple[str, ...]
    line_end: bytes

    @property
    def is_closed(self) -> bool:
        """Whether new keys go into the last column, and get none of their own."""
        return self.columns[-1:] == (EXTRA,)


class Syntax(NamedTuple):
    """One sink's dialect, with the methods that write and split its records."""

    delimiter: bytes
    quote: bytes
    line_end: bytes
    quote_all: bool
    quote_header: bool
    escape_formulas: bool
    blank: bytes
    nan: bytes
    step_keys: tuple[str, ...]

    @property
    def empty_header(self) -> Header:
        return Header((), self.line_end)

    @property
    def is_usual(self) -> bool:
        """Whether the core knows how it spells an empty cell, a number and an `_extra` cell."""
        return self.quote == b'"' and not (self.quote_all or self.blank)

    def encode(self, header: Header, rows: Sequence[Row]) -> tuple[bytes, Header]:
        """Return the rows' lines, and `header` with the columns that they add."""
        types = set(map(type, chain.from_iterable(map(dict.values, rows))))
        if any(issubclass(kind, dict) for kind in types):
            rows = [flatten(row) for row in rows]
        blank = dict.fromkeys(header.columns, _NOT_LOGGED)
        fitted = _add_columns(blank, rows, header.is_closed)
        simple = types <= _NUMBERS and fitted is rows and not (self.quote_all or self.blank)
        count, bodies = _CELLS_AT_ONCE // (len(blank) + 1) + 1, []
        for start in range(0, len(rows), count):  # A narrow row of a wide file is many cells.
            lines = [[*(blank | row).values()] for row in fitted[start : start + count]]
            body = self._encode_numbers(lines, header.line_end) if simple else None
            if body is None:
                join, cell = self.delimiter.join, self.encode_cell
                body = header.line_end.join([*(join(map(cell, line)) for line in lines), b""])
            bodies.append(body)
        return b"".join(bodies), Header(tuple(blank), header.line_end)

    def _encode_numbers(self, lines: list[list[Any]], line_end: bytes) -> bytes | None:
        """Let orjson format a whole batch, several times faster than `repr` a cell."""
        body = orjson.dumps(lines)
        if b"n" in body:  # A null, which stands for a non-finite number.
            return None
        body = body[2:-2].replace(b"],[", line_end).replace(b",", self.delimiter) + line_end
        if b"t" in body or b"f" in body:
            return body.replace(b"true", b"True").replace(b"false", b"False")
        return body

    def encode_cell(self, value: Any) -> bytes:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            cell = self.nan if math.isnan(value) else repr(value).encode()
        elif kind is float or kind is int:
            cell = orjson.dumps(value)
        elif value is _NOT_LOGGED or value is None:
            return self.blank
        elif kind is bool:
            cell = b"True" if value else b"False"
        elif isinstance(value, str):
            return self._quoted(self._escaped(value))
        else:
            return self._quoted(json_text(value))
        return self._quoted(cell) if self.quote_all else cell

    def _escaped(self, text: str) -> bytes:
        return (escape_formula(text) if self.escape_formulas else text).encode()

    def _quoted(self, cell: bytes) -> bytes:
        quote = self.quote
        return b"".join((quote, cell.replace(quote, quote * 2) if quote in cell else cell, quote))

    def header_cells(self, columns: Sequence[str]) -> bytes:
        special = {*self.delimiter, *self.quote, *b"\r\n,; \t"}
        return self.delimiter.join(
            self._quoted(name) if self.quote_header or not special.isdisjoint(name) else name
            for name in map(self._escaped, columns)
        )

    def header_line(self, header: Header) -> bytes:
        return self.header_cells(header.columns) + header.line_end

    def padded(self, lines: bytes, columns: int) -> bytes:
        """Add empty cells to each line. A line end between quotes is part of its cell."""
        padding, pieces = (self.delimiter + self.blank) * columns, lines.split(self.quote)
        for index in range(0, len(pieces), 2):
            padded = pieces[index].replace(b"\n", padding + b"\n")
            pieces[index] = padded.replace(b"\r" + padding + b"\n", padding + b"\r\n")
        return self.quote.join(pieces)

    def held_cells(self, values: Row, places: dict[str, int]) -> bytes:
        """Return the cells that take the place of an `_extra` cell, each behind a delimiter."""
        cells = [self.blank] * len(places)
        for key, value in _with_overflow(values, places).items():
            cells[places[key]] = self.encode_cell(value)
        return self.delimiter.join([b"", *cells])

    def split_off_last(self, cells: bytes) -> tuple[bytes, bytes]:
        """Return a record's other cells and its last, which may hold the delimiter."""
        end, quotes = len(cells), 0
        while (start := cells.rfind(self.delimiter, 0, end)) >= 0:
            if (quotes := quotes + cells.count(self.quote, start, end)) % 2 == 0:
                return cells[:start], cells[start + 1 :]
            end = start
        return cells, self.blank

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Yield each whole record; a line end between quotes is part of its cell."""
        held: list[bytes] = []
        for line in lines:
            if line.count(self.quote) % 2 != bool(held) or not line.endswith(b"\n"):
                held.append(line)
            elif held:
                yield b"".join([*held, line])
                held.clear()
            else:
                yield line

    def parse_header(self, record: bytes) -> Header:
        options: Any = {"delimiter": self.delimiter.decode(), "quotechar": self.quote.decode()}
        columns: dict[str, None] = {}
        names = next(csv.reader([record.decode("utf-8-sig")], **options))
        is_closed = names[-1:] == [EXTRA] and (TIME in names or len(names) > MAX_COLUMNS)
        for name in names[: -1 if is_closed else None]:
            key = unescape_formula(name) if self.escape_formulas else name
            # Another tool's header may repeat a name, or use ours. That column stays empty.
            columns[f"\0{len(columns)}" if key in columns or key == EXTRA else key] = None
        return Header(
            (*columns, *[EXTRA] * is_closed), b"\r\n" if record.endswith(b"\r\n") else b"\n"
        )

    def split(self, record: bytes) -> list[bytes]:
        """Split into cells, exactly for numbers only."""
        if self.quote in record:
            pieces = record.split(self.quote)
            pieces[1::2] = [piece.replace(self.delimiter, b"?") for piece in pieces[1::2]]
            record = b"".join(pieces)
        return record.split(self.delimiter)

    def scan(self, file: BinaryIO) -> Iterator[Span]:
        records = self.records(lines_of(file))
        if (first := next(records, None)) is None:
            return
        yield Span(file.tell())
        step_at, root_at = self.step_columns(first)
        while (start := file.tell()) and (record := next(records, None)):
            cells = self.split(record.lstrip(b"\0"))  # A whole row may follow a hole.
            yield Span(
                file.tell() - start, _first_step(cells, step_at), _first_step(cells, root_at)
            )

    def step_columns(self, first_record: bytes) -> tuple[list[int], list[int]]:
        """Return the columns that may have a row's step, the best first, and its root step."""
        columns = self.parse_header(first_record).columns
        step_at = [columns.index(key) for key in self.step_keys if key in columns]
        return step_at, [columns.index(ROOT_STEP)] if ROOT_STEP in columns else []


def _add_columns(columns: dict[str, Any], rows: Sequence[Row], is_closed: bool) -> Sequence[Row]:
    """Add the rows' new keys to `columns`; return the rows with the overflow moved to `_extra`."""
    for key in dict.fromkeys(chain.from_iterable(rows)):
        if key not in columns:
            if is_closed or len(columns) >= MAX_COLUMNS:
                columns[EXTRA] = _NOT_LOGGED
                return [_with_overflow(row, columns) for row in rows]
            columns[key] = _NOT_LOGGED
    return rows


def _with_overflow(row: Row, columns: dict[str, Any]) -> Row:
    extra = {key: value for key, value in row.items() if key not in columns}
    kept = {key: value for key, value in row.items() if key in columns}
    return {**kept, EXTRA: extra} if extra else row


def json_text(value: Any) -> bytes:
    text = orjson.dumps(value)
    # A cell has no `_nonfinite` beside it, so NaN is spelled out. One byte is far quicker to find.
    if b"u" in text and b"null" in text:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
    return text


def _first_step(cells: list[bytes], indexes: list[int]) -> int | None:
    for index in indexes:
        try:
            cell = cells[index]
            return whole_number(float(cell)) if b"." in cell else int(cell)
        except (ValueError, IndexError):
            continue
    return None
