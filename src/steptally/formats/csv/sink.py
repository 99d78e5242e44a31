"""One header and full-width rows. Columns are only ever added, on the right."""

import copy
import csv
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, BinaryIO

import orjson

from steptally import core
from steptally.formats.sink import STEP_KEYS, BlockScanner, Sink, Span, Table, whole_number
from steptally.formats.spelling import escape_formula, flatten, unescape_formula
from steptally.schema.layout import EXTRA, MAX_COLUMNS, ROOT_STEP, TIME, Row
from steptally.util.json_text import lines_of

if TYPE_CHECKING:
    from steptally.core.records import ParsedRows

_NUMBERS = frozenset({float, int, bool})
_NOT_LOGGED = orjson.Fragment(b"")
_CELLS_AT_ONCE = 1 << 17


class _OfClassOrInstance:
    """`scan` is a class method of other sinks. A CSV's also needs its instance's dialect."""

    def __get__(self, sink: "Csv | None", cls: type["Csv"]) -> Callable[[BinaryIO], Iterator[Span]]:
        return (sink or cls())._scan


class Csv(Sink):
    """CSV, in the file `name`. `dialect` is a `csv` module dialect, or the name of one."""

    _has_columns = True

    # For subclasses that write another tool's layout.
    _step_keys: tuple[str, ...] = STEP_KEYS
    _blank = b""
    _nan = b"NaN"

    _continued: Table | None = None  # Set in a copy, while a subclass's `encode` extends a file.

    scan = _OfClassOrInstance()  # type: ignore[assignment]

    def __init__(
        self,
        name: str = "progress.csv",
        dialect: str | csv.Dialect | type[csv.Dialect] = "excel",
        *,
        escape_formulas: bool = True,
    ) -> None:
        super().__init__(name)
        options = _resolve_dialect(dialect)
        self._delimiter: bytes = options.delimiter.encode()
        self._quote: bytes = options.quotechar.encode()
        self._line_end: bytes = options.lineterminator.encode()
        self._quote_all = options.quoting == csv.QUOTE_ALL
        self._quote_header = options.quoting != csv.QUOTE_MINIMAL
        self._escape_formulas = bool(escape_formulas)

    def encode(self, rows: Sequence[Row]) -> bytes:
        """Return `rows` as a whole file, header included.

        A subclass may override this and call it. For the writer it then returns only the lines,
        with the columns of the file.
        """
        body, table = self._encode_into(self._continued or self._empty_table(), rows)
        if self._continued is not None:
            self._continued = table
            return body
        return self._header_cells(table.columns) + table.line_end + body if body else b""

    def _empty_table(self) -> Table:
        return Table((), self._line_end)

    def _encode_batch(self, rows: Sequence[Row], table: Table | None) -> tuple[bytes, Table | None]:
        sink = copy.copy(self)
        sink._continued = table = table or self._empty_table()
        body = sink.encode(rows)
        if sink._continued != table and type(self).encode is not Csv.encode:
            body = sink.encode(rows)  # If it calls ours more than once, all must have every column.
        return body, sink._continued if sink._continued.columns else None

    def _suits_the_core(self, table: Table | None) -> bool:
        return not (self._quote_all or (table and table.is_closed))

    def _table_with(self, table: Table | None, keys: Iterable[str]) -> Table:
        """Return the table that has a place for each key. Raise KeyError if there can be none."""
        table = table or self._empty_table()
        if len(columns := tuple(dict.fromkeys(chain(table.columns, keys)))) > MAX_COLUMNS:
            raise KeyError(columns[MAX_COLUMNS])
        return table if len(columns) == len(table.columns) else Table(columns, table.line_end)

    def _joined(self, first: bytes, table: Table | None, rest: bytes, wider: Table | None) -> bytes:
        added = len(wider.columns) - len(table.columns) if table and wider else 0
        return self._padded(first, added) + rest

    def _encode_into(self, table: Table, rows: Sequence[Row]) -> tuple[bytes, Table]:
        """Return the rows' lines, and `table` with the columns that they add."""
        types = set(map(type, chain.from_iterable(map(dict.values, rows))))
        if any(issubclass(kind, dict) for kind in types):
            rows = [flatten(row) for row in rows]
        blank = dict.fromkeys(table.columns, _NOT_LOGGED)
        fitted = _add_columns(blank, rows, table.is_closed)
        simple = types <= _NUMBERS and fitted is rows and not (self._quote_all or self._blank)
        count, bodies = _CELLS_AT_ONCE // (len(blank) + 1) + 1, []
        for start in range(0, len(rows), count):  # A narrow row of a wide file is many cells.
            lines = [[*(blank | row).values()] for row in fitted[start : start + count]]
            body = self._encode_numbers(lines, table.line_end) if simple else None
            if body is None:
                join, cell = self._delimiter.join, self._encode_cell
                body = table.line_end.join([*(join(map(cell, line)) for line in lines), b""])
            bodies.append(body)
        return b"".join(bodies), Table(tuple(blank), table.line_end)

    def _encode_parsed(self, rows: "ParsedRows", table: Table) -> bytearray:
        """`table` has a column for each of the rows' keys."""
        places = _places(table.columns)
        return rows.csv(
            [places[key] for key in rows.flat_keys()],
            len(table.columns),
            self._delimiter,
            self._quote,
            table.line_end,
            self._encode_cell,
        )

    def _encode_numbers(self, lines: list[list[Any]], line_end: bytes) -> bytes | None:
        """Let orjson format a whole batch, several times faster than `repr` a cell."""
        body = orjson.dumps(lines)
        if b"n" in body:  # A null, which stands for a non-finite number.
            return None
        body = body[2:-2].replace(b"],[", line_end).replace(b",", self._delimiter) + line_end
        if b"t" in body or b"f" in body:
            return body.replace(b"true", b"True").replace(b"false", b"False")
        return body

    def _encode_cell(self, value: Any) -> bytes:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            cell = self._nan if math.isnan(value) else repr(value).encode()
        elif kind is float or kind is int:
            cell = orjson.dumps(value)
        elif value is _NOT_LOGGED or value is None:
            return self._blank
        elif kind is bool:
            cell = b"True" if value else b"False"
        elif isinstance(value, str):
            return self._quoted(self._escaped(value))
        else:
            return self._quoted(_json_text(value))
        return self._quoted(cell) if self._quote_all else cell

    def _escaped(self, text: str) -> bytes:
        return (escape_formula(text) if self._escape_formulas else text).encode()

    def _quoted(self, cell: bytes) -> bytes:
        quote = self._quote
        return b"".join((quote, cell.replace(quote, quote * 2) if quote in cell else cell, quote))

    def _header_cells(self, columns: Sequence[str]) -> bytes:
        special = {*self._delimiter, *self._quote, *b"\r\n,; \t"}
        return self._delimiter.join(
            self._quoted(name) if self._quote_header or not special.isdisjoint(name) else name
            for name in map(self._escaped, columns)
        )

    def _padded(self, lines: bytes, columns: int, *, in_quotes: bool = False) -> bytes:
        """Add empty cells to each line. A line end between quotes is part of its cell."""
        padding, pieces = (self._delimiter + self._blank) * columns, lines.split(self._quote)
        for index in range(in_quotes, len(pieces), 2):
            padded = pieces[index].replace(b"\n", padding + b"\n")
            pieces[index] = padded.replace(b"\r" + padding + b"\n", padding + b"\r\n")
        return self._quote.join(pieces)

    def _held_cells(self, values: Row, places: dict[str, int]) -> bytes:
        """Return the cells that take the place of an `_extra` cell, each behind a delimiter."""
        cells = [self._blank] * len(places)
        for key, value in _with_overflow(values, places).items():
            cells[places[key]] = self._encode_cell(value)
        return self._delimiter.join([b"", *cells])

    def _split_off_last(self, cells: bytes) -> tuple[bytes, bytes]:
        end, quotes = len(cells), 0
        while (start := cells.rfind(self._delimiter, 0, end)) >= 0:
            if (quotes := quotes + cells.count(self._quote, start, end)) % 2 == 0:
                return cells[:start], cells[start + 1 :]
            end = start
        return cells, self._blank

    def _records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Yield each whole record; a line end between quotes is part of its cell."""
        held: list[bytes] = []
        for line in lines:
            if line.count(self._quote) % 2 != bool(held) or not line.endswith(b"\n"):
                held.append(line)
            elif held:
                yield b"".join([*held, line])
                held.clear()
            else:
                yield line

    def _parse_header(self, record: bytes) -> Table:
        options: Any = {"delimiter": self._delimiter.decode(), "quotechar": self._quote.decode()}
        columns: dict[str, None] = {}
        names = next(csv.reader([record.decode("utf-8-sig")], **options))
        is_closed = names[-1:] == [EXTRA] and (TIME in names or len(names) > MAX_COLUMNS)
        for name in names[: -1 if is_closed else None]:
            key = unescape_formula(name) if self._escape_formulas else name
            # Another tool's header may repeat a name, or use ours. That column stays empty.
            columns[f"\0{len(columns)}" if key in columns or key == EXTRA else key] = None
        return Table(
            (*columns, *[EXTRA] * is_closed), b"\r\n" if record.endswith(b"\r\n") else b"\n"
        )

    def _split(self, record: bytes) -> list[bytes]:
        """Split into cells, exactly for numbers only."""
        if self._quote in record:
            pieces = record.split(self._quote)
            pieces[1::2] = [piece.replace(self._delimiter, b"?") for piece in pieces[1::2]]
            record = b"".join(pieces)
        return record.split(self._delimiter)

    def _scan(self, file: BinaryIO) -> Iterator[Span]:
        records = self._records(lines_of(file))
        if (header := next(records, None)) is None:
            return
        yield Span(file.tell())
        step_at, root_at = self._step_columns(header)
        while (start := file.tell()) and (record := next(records, None)):
            cells = self._split(record.lstrip(b"\0"))  # A whole row may follow a hole.
            yield Span(
                file.tell() - start, _first_step(cells, step_at), _first_step(cells, root_at)
            )

    def _block_scanner(self, first_record: bytes, wants_root: bool) -> BlockScanner | None:
        step_at, root_at = self._step_columns(first_record)
        if not step_at or (wants_root and not root_at):
            return None
        columns = step_at[0], root_at[0] if wants_root else 0
        return partial(core.scan_csv, self._delimiter, self._quote, *columns, wants_root)

    def _step_columns(self, header: bytes) -> tuple[list[int], list[int]]:
        """Return the columns that may have a row's step, the best first, and its root step."""
        columns = self._parse_header(header).columns
        step_at = [columns.index(key) for key in self._step_keys if key in columns]
        return step_at, [columns.index(ROOT_STEP)] if ROOT_STEP in columns else []

    def _describe(self) -> dict[str, Any]:
        return {
            "format": "csv",
            "delimiter": self._delimiter.decode(),
            "quotechar": self._quote.decode(),
            "escape_formulas": self._escape_formulas,
        }


def csv_from_description(name: str, description: dict[str, Any]) -> Csv:
    class Stored(csv.excel):
        delimiter = description["delimiter"]
        quotechar = description["quotechar"]

    return Csv(name, Stored, escape_formulas=description["escape_formulas"])


def _resolve_dialect(dialect: Any) -> Any:
    try:
        options = csv.reader([], dialect).dialect
    except csv.Error as error:
        raise ValueError(f"dialect={dialect!r}: {error}") from None
    marks = options.delimiter + (options.quotechar or "")
    if (
        options.quoting == csv.QUOTE_NONE
        or options.escapechar
        or not options.doublequote
        or options.lineterminator not in ("\n", "\r\n")
        or not marks.isascii()
        or any(mark.isalnum() or mark in ".+-\r\n" for mark in marks)
    ):
        raise ValueError(
            f"dialect={dialect!r} cannot hold every value. It must double its quotes, have no "
            "escapechar, end lines with \\n or \\r\\n, and use ASCII marks that no number contains."
        )
    return options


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


@lru_cache(maxsize=16)
def _places(columns: tuple[str, ...]) -> dict[str, int]:
    return {key: place for place, key in enumerate(columns)}


def _json_text(value: Any) -> bytes:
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
