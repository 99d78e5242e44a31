"""Parse CSV and its relatives into rows."""

from collections.abc import Iterable, Iterator
from itertools import chain

from steptally.errors import ReadError
from steptally.formats.csv import layouts
from steptally.formats.csv.rows import RowMaker
from steptally.formats.csv.shape import (
    SAMPLE_LINES,
    Shape,
    find_shape,
    is_own_header,
)
from steptally.formats.csv.split import Line
from steptally.formats.cursor import MAX_RECORD_BYTES, Cursor
from steptally.formats.records import Hints, Parser, RawRows
from steptally.formats.text import Lines


class TextTable(Parser):
    """Finds a table's header and separator from its first lines, then makes rows of the rest."""

    def __init__(self, cursor: Cursor, hints: Hints) -> None:
        super().__init__(cursor, hints)
        self._hints = hints
        self._lines = Lines(cursor, is_own=bool(hints.settings))
        self._next_line = 1
        self._sample: list[Line] = []
        self._rows: RowMaker | None = None

    def skip_to(self, offset: int) -> bool:
        if not (self._rows and self._rows.is_own):
            return False  # Another tool's header may change anywhere.
        self._next_line, self._rows.splitter.unfinished = 1, []
        return self._lines.skip_to(offset, self._rows.shape.quote.encode())

    def read(self, *, final: bool) -> Iterator[RawRows]:
        for block in self._lines.blocks():
            if self._rows and (records := self._rows.make_plain(block, self._next_line)):
                self._next_line += len(records.rows)
                yield records
                continue
            self._sample += self._number(block)
            if self._rows or len(self._sample) >= SAMPLE_LINES:
                yield self._parse(final=True)
        if final:
            yield from self._read_to_end()
        elif self._sample:
            yield self._parse(final=False)

    def _number(self, block: bytes) -> list[Line]:
        texts = (line.decode(errors="replace") for line in block.splitlines(keepends=True))
        lines = list(map(Line._make, enumerate(texts, self._next_line)))
        self._next_line += len(lines)
        return lines

    def _parse(self, *, final: bool, tail: Iterable[Line] = ()) -> RawRows:
        if self._rows is None:
            shape = self._find_shape([*self._sample, *tail], final=final)
            if shape is None:
                return RawRows([], [])
            self._rows = RowMaker(self._cursor, shape, self._hints)
            self._sample = [line for line in self._sample if line.number > shape.header_line]
        lines, self._sample = self._sample, []
        splitter = self._rows.splitter
        records = self._rows.make(splitter.feed(lines))
        if splitter.unfinished and splitter.unfinished_chars > MAX_RECORD_BYTES:
            raise self._cursor.too_big(f"line {splitter.unfinished[0].number}")
        return records

    def _find_shape(self, sample: list[Line], *, final: bool) -> Shape | None:
        if not any(line.text.strip() for line in sample):
            return None
        path, settings = self._cursor.path, self._hints.settings
        sample = layouts.with_borrowed_header(path, sample)
        shape = find_shape(sample, settings.get("delimiter"), settings.get("quotechar") or '"')
        if not final and not (shape and shape.has_rows and (shape.is_regular or settings)):
            return None  # The next lines may settle it.
        if shape is None:
            if settings and not self._sample:
                return None  # Our own header, half written.
            raise ReadError(
                f"{path} has no header: no line above the numbers names the columns. "
                "Add one, such as 'step,loss'."
            )
        if len(shape.header) == 1 and not (self._sample or settings):
            raise ReadError(f"{path} is not a log: it is one unfinished line, or not text.")
        if not (shape.is_regular or settings or is_own_header(shape.header)):
            raise ReadError(
                f"{path} is not a table of numbers: most rows do not have the {len(shape.header)} "
                f"cell(s) of the header on line {shape.header_line}, or hold no number. Cells "
                "must be separated by commas, tabs, semicolons, bars or spaces, and a cell that "
                "holds the separator, such as a decimal comma, must be quoted."
            )
        return shape

    def _read_to_end(self) -> Iterator[RawRows]:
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
