"""Split lines into cells. The csv module cannot say which cells were quoted, and we must know."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from steptally.reading.tables.cells import Quoted


class Line(NamedTuple):
    number: int
    text: str  # With its line end.


class Splitter:
    """Joins the lines of a quoted cell. A stray quote costs its own line, not those after it."""

    def __init__(self, delimiter: str, quote: str) -> None:
        self.delimiter = delimiter
        self.quote = quote
        self.unfinished: list[Line] = []
        self.unfinished_chars = 0
        d, q = re.escape(delimiter), re.escape(quote)
        pad = "" if delimiter == " " else " *+"
        self._cell = re.compile(
            rf"(?:{pad}{q}((?:[^{q}]++|{q}{q})*+){q}{pad}|(?!{pad}{q})([^{d}\r\n]*+))({d}|\Z)"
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
        if self.quote not in record:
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
