"""Parse CSV and its relatives into rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

from steptally.errors import ReadError
from steptally.layout import EXTRA, STEP, TIME
from steptally.reading import table_layouts
from steptally.reading.cursor import MAX_RECORD_BYTES, Cursor
from steptally.reading.jsonl import is_too_deep, parse_json
from steptally.reading.records import Records, Row
from steptally.reading.steps import step_rank
from steptally.reading.table_cells import (
    AmbiguousNumberError,
    Quoted,
    foreign_value,
    is_number,
    is_plain_number,
    own_value,
)
from steptally.reading.table_shape import (
    SAMPLE_LINES,
    Shape,
    filled_width,
    find_shape,
    is_blank,
    is_own_header,
    names_a_step,
)
from steptally.reading.table_split import Line, Splitter
from steptally.reading.text import BOM, Lines
from steptally.sinks.cells import restore_nonfinite, unescape_formula


class Table:
    """`settings` is the manifest's entry for the file. Only `wanted` keys need be converted."""

    place_unit = "line"

    def __init__(
        self, cursor: Cursor, settings: Mapping[str, Any], wanted: frozenset[str] | None
    ) -> None:
        self._cursor = cursor
        self._settings = settings
        self._wanted = wanted
        self._lines = Lines(cursor)
        self._next_line = 1
        self._sample: list[Line] = []
        self._rows: _RowMaker | None = None

    def read(self, *, final: bool) -> Iterator[Records]:
        for block in self._lines.blocks():
            self._sample += self._number(block)
            if self._rows or len(self._sample) >= SAMPLE_LINES:
                yield self._parse(final=True)
        if final:
            yield from self._read_to_end()
        elif self._sample:
            yield self._parse(final=False)

    def _number(self, block: bytes) -> list[Line]:
        texts = map(self._lines.decode, block.splitlines(keepends=True))
        lines = list(map(Line._make, enumerate(texts, self._next_line)))
        self._next_line += len(lines)
        return lines

    def _parse(self, *, final: bool, tail: Iterable[Line] = ()) -> Records:
        if self._rows is None:
            shape = self._find_shape([*self._sample, *tail], final=final)
            if shape is None:
                return Records([], [])
            self._rows = _RowMaker(self._cursor, shape, self._settings, self._wanted)
            self._sample = [line for line in self._sample if line.number > shape.header_line]
        lines, self._sample = self._sample, []
        splitter = self._rows.splitter
        records = self._rows.make(splitter.feed(lines))
        if splitter.unfinished and splitter.unfinished_chars > MAX_RECORD_BYTES:
            raise self._cursor.too_big(f"line {splitter.unfinished[0].number}")
        return records

    def _find_shape(self, sample: list[Line], *, final: bool) -> Shape | None:
        if all(line.text is not None and not line.text.strip() for line in sample):
            return None
        path, settings = self._cursor.path, self._settings
        sample = table_layouts.with_borrowed_header(path, sample)
        shape = find_shape(sample, settings.get("delimiter"), settings.get("quotechar") or '"')
        if not final and not (shape and shape.has_rows and shape.is_regular):
            return None  # The next lines may settle it.
        if shape is None:
            if settings and not self._sample[1:]:
                return None  # Our own header, half written.
            raise ReadError(
                f"{path} has no header: no line above the numbers names the columns. "
                "Add one, such as 'step,loss'."
            )
        if not shape.is_regular and not is_own_header(shape.header):
            raise ReadError(
                f"{path} is not a table of numbers: most rows do not have the {len(shape.header)} "
                f"cell(s) of the header on line {shape.header_line}, or hold no number. Cells "
                "must be separated by commas, tabs, semicolons or bars, and a cell that holds "
                "the separator, such as a decimal comma, must be quoted."
            )
        return shape

    def _read_to_end(self) -> Iterator[Records]:
        tail = self._number(self._lines.tail) if self._lines.tail.strip() else []
        is_torn = self._lines.tail_is_zero_filled
        # An unfinished line helps to find the shape only if there is little else.
        yield self._parse(final=True, tail=tail if len(self._sample) < 2 else ())
        place = tail[0].number if tail else self._next_line
        if rows := self._rows:
            splitter = rows.splitter
            if place == rows.shape.header_line:
                tail = []
            if rows.is_own:
                # We end every row, so one without its line end may have lost digits.
                is_torn |= bool(tail or splitter.unfinished)
                place = splitter.unfinished[0].number if splitter.unfinished else place
            else:
                last = chain(splitter.feed([] if is_torn else tail), splitter.abandon())
                yield rows.make(last, unended_line=place)
        if is_torn:
            self._cursor.warn_of_tail(f"line {place}")


class _RowMaker:
    """Pairs cells with the header's names."""

    def __init__(
        self,
        cursor: Cursor,
        shape: Shape,
        settings: Mapping[str, Any],
        wanted: frozenset[str] | None,
    ) -> None:
        self.shape = shape
        self.splitter = Splitter(shape.delimiter, shape.quote)
        self._cursor = cursor
        self._wanted = wanted
        self._escaped = settings.get("escape_formulas", True)
        self._own_value = partial(own_value, style=shape.style, escaped=self._escaped)
        self._foreign_value = partial(foreign_value, style=shape.style)
        self._has_reported_short_rows = False
        self._previous: list[str] = []
        self._use_header(shape.header, shape.header_line)

    def make(
        self, records: Iterable[tuple[int, list[str] | None]], unended_line: int | None = None
    ) -> Records:
        rows, places = [], []
        for number, cells in records:
            if cells is None:
                self._cursor.warn(f"line {number}", "a line with bad quotes or bytes was left out")
            elif number == unended_line and self._is_cut(cells):
                self._cursor.warn_of_tail(f"line {number}")
            elif self._is_row(cells, number):
                rows.append(self._convert(cells, number))
                places.append(number)
                self._previous = cells
        return Records(rows, places)

    def _use_header(self, cells: list[str], number: int) -> None:
        self.is_own = is_own_header(cells)
        names = [self._name(cell, index) for index, cell in enumerate(cells)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ReadError(
                f"{self._cursor.path}, line {number}: {count} columns are named {name!r}. "
                "Give each a name of its own."
            )
        self._header = [cell.strip() for cell in cells]
        self._width = len(cells) if self.is_own else filled_width(cells)
        self._time_index = names.index(TIME) if self.is_own else None
        self._layout = table_layouts.layout_for(names)
        wanted = None if self._layout else self._wanted
        self._columns = [
            (index, name)
            for index, name in enumerate(names)
            if wanted is None or name in wanted or name == EXTRA or step_rank(name) is not None
        ]

    def _name(self, cell: str, index: int) -> str:
        if self.is_own:
            return unescape_formula(str(cell)) if self._escaped else str(cell)
        return cell.lstrip(BOM).strip() or f"column {index + 1}"

    def _is_row(self, cells: list[str], number: int) -> bool:
        if not is_number(cells[0]):
            if is_blank(cells) or [cell.lstrip(BOM).strip() for cell in cells] == self._header:
                return False
            if self._is_new_header(cells):
                self._use_header(cells, number)
                return False
            if type(cells[0]) is str and cells[0].startswith("#") and len(cells) != self._width:
                return False
        if any("\0" in cell for cell in cells if type(cell) is str):
            problem = "a line with zero bytes was left out"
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

    def _is_new_header(self, cells: list[str]) -> bool:
        """A second session may have appended other columns, or the same in another order."""
        if any(map(is_number, cells)) or filled_width(cells) < min(2, self._width):
            return False
        return names_a_step(cells) or set(self._header) <= {cell.strip() for cell in cells}

    def _is_cut(self, cells: list[str]) -> bool:
        """Editors drop the last line end too, so only a visibly short row counts as torn."""
        if len(cells) < self._width:
            return not self.shape.is_ragged
        follows_number = bool(self._previous) and is_number(self._previous[-1])
        last = cells[-1].strip()
        return follows_number and bool(last) and not is_number(last) and is_number(last + "0")

    def _convert(self, cells: list[str], number: int) -> Row:
        cells += [""] * (len(self._header) - len(cells))
        index = self._time_index
        is_own = index is not None and is_plain_number(cells[index])
        convert: Callable[[str], Any] = self._own_value if is_own else self._foreign_value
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
        if self.is_own and EXTRA in row and STEP in row:
            self._unpack_extra(row, number)
        return self._layout(row, cells) if self._layout else row

    def _unpack_extra(self, row: Row, number: int) -> None:
        try:
            extra = parse_json(str(row.pop(EXTRA)))
        except (ValueError, RecursionError):
            extra = None
        if isinstance(extra, dict) and not is_too_deep(extra):
            row.update(restore_nonfinite(extra))
        else:
            self._cursor.warn(f"line {number}", f"the damaged {EXTRA} cell was left out")
