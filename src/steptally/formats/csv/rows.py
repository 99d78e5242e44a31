"""Pair a table's cells with the names in its header."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import orjson

from steptally.errors import ReadError
from steptally.formats.csv import layouts
from steptally.formats.csv.cells import (
    AmbiguousNumberError,
    Quoted,
    are_names,
    foreign_value,
    is_integer,
    is_number,
    is_plain_number,
    own_value,
)
from steptally.formats.csv.shape import (
    Shape,
    filled_width,
    is_blank,
    is_own_header,
    names_a_step,
)
from steptally.formats.csv.split import SPACES, Splitter
from steptally.formats.cursor import Cursor
from steptally.formats.jsonl.parser import parse_cell
from steptally.formats.records import Hints, RawRows
from steptally.formats.spelling import restore_nonfinite, unescape_formula
from steptally.formats.steps import may_be_step
from steptally.schema.layout import EXTRA, STEP, TIME, Row
from steptally.util.json_text import MAX_ORJSON_BYTES


class RowMaker:
    """Turns cells into rows, follows a change of header, and reports what it leaves out.

    A file is ours if the manifest lists it, or if its header has `iter` and `_time`.
    """

    def __init__(self, cursor: Cursor, shape: Shape, hints: Hints) -> None:
        self.shape = shape
        self.splitter = Splitter(shape.delimiter, shape.quote)
        self._cursor = cursor
        self._hints = hints
        self._escaped = hints.settings.get("escape_formulas", True)
        self._is_listed = bool(hints.settings)
        self._own_values = [
            partial(own_value, style=shape.style, escaped=self._escaped, all_quoted=all_quoted)
            for all_quoted in (False, True)
        ]
        self._foreign_value = partial(foreign_value, style=shape.style)
        self._has_reported_short_rows = False
        self._previous: list[str] = []
        self._numeric_keys: set[str] = set()
        self._text_keys: dict[str, tuple[int, str]] = {}
        self._reported_keys: set[str] = set()
        self._use_header(shape.header, shape.header_line)

    def make(
        self, records: Iterable[tuple[int, list[str] | None]], unended_line: int | None = None
    ) -> RawRows:
        rows, places = [], []
        for number, cells in records:
            if cells is None:
                self._cursor.warn(f"line {number}", "a line with bad quotes was left out")
            elif number == unended_line and self._is_cut(cells):
                self._cursor.warn_of_tail(f"line {number}")
            elif self._is_row(cells, number):
                rows.append(self._convert(cells, number))
                places.append(number)
                self._previous = cells
        return RawRows(rows, places)

    def make_plain(self, block: bytes, first_line: int) -> RawRows | None:
        """The fast path, for full-width rows without quotes whose wanted cells are all numbers."""
        if self._layout or self.splitter.unfinished or not self.shape.style.points_are_decimal:
            return None
        if not block.isascii() or self.shape.quote.encode() in block or b"\0" in block:
            return None
        if len(block) > MAX_ORJSON_BYTES:
            return None
        delimiter = None if self.shape.delimiter == SPACES else self.shape.delimiter.encode()
        lines = [line.split(delimiter) for line in block.splitlines()]
        if set(map(len, lines)) != {len(self._header)}:
            return None
        rows: list[Row] = [{} for _ in lines]
        for index, name in self._columns:
            try:
                values = orjson.loads(b"[%b]" % b",".join([c[index] or b"null" for c in lines]))
            except ValueError:
                return None
            if len(values) != len(rows) or not set(map(type, values)) <= {int, float, type(None)}:
                return None
            for row, value in zip(rows, values, strict=True):
                if value is not None:
                    row[name] = value
        if not all(rows):
            return None
        self._previous = [cell.decode() for cell in lines[-1]]
        self._numeric_keys.update(rows[0], rows[-1])
        return RawRows(rows, range(first_line, first_line + len(rows)))

    def _use_header(self, cells: list[str], number: int) -> None:
        self.is_own = self._is_listed or is_own_header(cells)
        names = [self._name(cell, index) for index, cell in enumerate(cells)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ReadError(
                f"{self._cursor.path}, line {number}: {count} columns are named {name!r}. "
                "Give each a name of its own."
            )
        self._header = [cell.strip() for cell in cells]
        self._width = len(cells) if self.is_own else filled_width(cells)
        self._counters = [names.index(key) for key in (STEP, TIME) if is_own_header(names)]
        self._layout = layouts.layout_for(names, self._cursor.path, self._hints.metric)
        wanted = None if self._layout else self._hints.wanted
        self._columns = [
            (index, name)
            for index, name in enumerate(names)
            if wanted is None or name in wanted or name == EXTRA or may_be_step(name)
        ]

    def _name(self, cell: str, index: int) -> str:
        # We quote a name that has spaces, so bare ones are another tool's padding.
        if self.is_own and cell and (type(cell) is Quoted or cell == cell.strip(" ")):
            return unescape_formula(str(cell)) if self._escaped else str(cell)
        return cell.strip() or f"column {index + 1}"

    def _is_row(self, cells: list[str], number: int) -> bool:
        if type(cells[0]) is str and cells[0].startswith("\0"):
            # A crash leaves them between two lines, and the next session writes on after them.
            self._cursor.warn(f"line {number}", "zero bytes were left out")
            cells[0] = cells[0].lstrip("\0")
        if not is_number(cells[0]):
            if is_blank(cells) or [cell.strip() for cell in cells] == self._header:
                return False
            if not self._is_listed and self._is_new_header(cells, number):
                self._use_header(cells, number)
                return False
            if type(cells[0]) is str and cells[0].startswith("#") and len(cells) != self._width:
                return False
        if any("\0" in cell or "\ufffd" in cell for cell in cells if type(cell) is str):
            problem = "a line with zero or invalid bytes was left out"
        elif len(cells) >= self._width and filled_width(cells) <= len(self._header):
            return True
        elif len(cells) < self._width and self.shape.is_ragged:
            if not self._has_reported_short_rows:
                self._has_reported_short_rows = True
                self._cursor.warn(
                    f"line {number}",
                    "this row and others are shorter than the header. Their last columns were "
                    "read as not logged",
                )
            return True
        else:
            problem = f"a row of {len(cells)} cell(s) under a header of {self._width} was left out"
        self._cursor.warn(f"line {number}", problem)
        return False

    def _is_new_header(self, cells: list[str], number: int) -> bool:
        """A second session may have appended other columns, or the same in another order."""
        if any(map(is_number, cells)) or filled_width(cells) < min(2, self._width):
            return False
        if names_a_step(cells) or set(self._header) <= {cell.strip() for cell in cells}:
            return True
        follows_numbers = bool(self._previous) and all(map(is_number, self._previous))
        if names_a_step(self._header) or not (follows_numbers and are_names(cells)):
            return False
        self._cursor.warn(f"line {number}", "these words among numbers were read as a new header")
        return True

    def _is_cut(self, cells: list[str]) -> bool:
        """Editors drop the last line end too, so only a visibly short row counts as torn."""
        if len(cells) < self._width:
            return not self.shape.is_ragged
        follows_number = bool(self._previous) and is_number(self._previous[-1])
        last = cells[-1].strip()
        return follows_number and bool(last) and not is_number(last) and is_number(last + "0")

    def _convert(self, cells: list[str], number: int) -> Row:
        cells += [""] * (len(self._header) - len(cells))
        convert = self._converter(cells)
        try:
            row = {
                name: value
                for index, name in self._columns
                if (cells[index] or type(cells[index]) is Quoted)
                and (value := convert(cells[index])) is not None
            }
        except AmbiguousNumberError as error:
            raise ReadError(
                f"{self._cursor.path}, line {number}: {error} may be a fraction or a number of "
                "thousands, and the other numbers do not settle which. Save the file with "
                "decimal points and no thousands separators."
            ) from None
        if convert is self._foreign_value:
            self._report_text_among_numbers(row, number)
        if self.is_own and EXTRA in row:
            self._unpack_extra(row, number)
        return self._layout(row, cells) if self._layout else row

    def _report_text_among_numbers(self, row: Row, number: int) -> None:
        """Such as #DIV/0! or (1.5): it stays text, which a caller who expects numbers must know."""
        for key, value in row.items():
            if type(value) in (float, int):
                self._numeric_keys.add(key)
            elif type(value) is str:
                self._text_keys.setdefault(key, (number, value[:40]))
        for key in sorted((self._numeric_keys & self._text_keys.keys()) - self._reported_keys):
            self._reported_keys.add(key)
            line, text = self._text_keys[key]
            self._cursor.warn(
                f"line {line}",
                f"{text!r} stands among the numbers of {key!r}, and was read as text",
            )

    def _converter(self, cells: list[str]) -> Callable[[str], Any]:
        if not self._counters:
            return self._own_values[False] if self.is_own else self._foreign_value
        # Other rows are those of a tool whose file we continued, or a spreadsheet respelled them.
        step, time = cells[self._counters[0]], cells[self._counters[1]]
        if is_integer(step) and (not time or is_plain_number(time)):
            return self._own_values[type(step) is Quoted]
        return self._foreign_value

    def _unpack_extra(self, row: Row, number: int) -> None:
        if isinstance(extra := parse_cell(str(row.pop(EXTRA))), dict):
            row.update({k: v for k, v in restore_nonfinite(extra).items() if v is not None})
        else:
            self._cursor.warn(f"line {number}", f"the damaged {EXTRA} cell was left out")
