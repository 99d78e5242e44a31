"""Split lines into cells. The csv module cannot say which cells were quoted, and we must know."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from steptally.formats.csv.cells import Quoted

# Stands for any run of spaces and tabs, unlike the single space that a dialect may have.
SPACES = "  "
_COMMENT_MARK = re.compile(r"^#\s*(?=[^\W\d])")  # numpy.savetxt puts one before the header.

# What editors, terminals and fixed-width exports leave. Several zero bytes are damage instead.
# ESC is kept, since it opens a colour code.
_STRAY = re.compile(r"[\0-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f\u200b-\u200f\ufeff]")
_STRAY_AT_EDGE = re.compile(rf"^{_STRAY.pattern}(?!\0)|(?<!\0){_STRAY.pattern}$")


class Line(NamedTuple):
    number: int
    text: str  # With its line end.


class Splitter:
    """Joins the lines of a quoted cell. A stray quote costs its own line, not those after it."""

    def __init__(self, delimiter: str, quote: str, *, drops_strays: bool = True) -> None:
        self._drops_strays = drops_strays
        self.delimiter = delimiter
        self.quote = quote
        self.unfinished: list[Line] = []
        self.unfinished_chars = 0
        d, q = re.escape(delimiter), re.escape(quote)
        pad = "" if delimiter in (" ", SPACES) else " *+"
        gap, bare = (r"\s+", r"\S") if delimiter == SPACES else (d, rf"[^{d}\r\n]")
        self._cell = re.compile(
            rf"(?:{pad}{q}((?:[^{q}]++|{q}{q})*+){q}{pad}|(?!{pad}{q})({bare}*+))({gap}|\Z)"
        )

    def feed(self, lines: Iterable[Line]) -> Iterator[tuple[int, list[str] | None]]:
        """Yield each record's first line number and its cells, or None if it is malformed."""
        for line in lines:
            number, text = line
            if self.unfinished:
                self.unfinished.append(line)
                self.unfinished_chars += len(text)
                if text.count(self.quote) % 2:
                    yield from self._finish()
            elif (cells := self.split(text)) is None and self.split(text + self.quote):
                self.unfinished, self.unfinished_chars = [line], len(text)
            else:
                yield number, cells

    def abandon(self) -> Iterator[tuple[int, list[str] | None]]:
        """Give up on the open quote, and read the lines after it as records."""
        lines, self.unfinished = self.unfinished, []
        if lines:
            yield lines[0].number, None
            yield from self.feed(lines[1:])

    def split(self, record: str) -> list[str] | None:
        record = record.rstrip("\r\n")
        if not (self._drops_strays and _STRAY.search(record)):
            return self._split(record)
        cells = self._split(_STRAY_AT_EDGE.sub("", record))
        return cells and [c if type(c) is Quoted else _STRAY_AT_EDGE.sub("", c) for c in cells]

    def _split(self, record: str) -> list[str] | None:
        if self.delimiter == SPACES:
            record = _COMMENT_MARK.sub("", record.strip())
        elif self.quote not in record:
            return record.split(self.delimiter)
        cells: list[str] = []
        position = 0
        while match := self._cell.match(record, position):
            quoted, bare, delimiter = match.groups()
            cells.append(
                bare if quoted is None else Quoted(quoted.replace(self.quote * 2, self.quote))
            )
            if not delimiter:
                return cells
            position = match.end()
        return None

    def _finish(self) -> Iterator[tuple[int, list[str] | None]]:
        cells = self.split("".join(line.text for line in self.unfinished))
        if cells is None:
            yield from self.abandon()
        else:
            yield self.unfinished[0].number, cells
            self.unfinished = []
