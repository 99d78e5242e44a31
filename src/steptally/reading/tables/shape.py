"""Work out a table's separator, header and number style from its first lines."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from steptally.layout import STEP, TIME
from steptally.reading.steps import step_rank
from steptally.reading.tables.cells import NumberStyle, Quoted, is_number
from steptally.reading.tables.split import Line, Splitter
from steptally.reading.text import BOM

SAMPLE_LINES = 200
_MAX_TITLE_LINES = 50
_DELIMITERS = ",\t;|"
_OWN_HEADER = re.compile(rf"(\W?){STEP}\1(.)\1{TIME}\1(?:\2|[\r\n])")

Numbered = tuple[int, list[str]]


@dataclass(frozen=True)
class Shape:
    delimiter: str
    quote: str
    header: list[str]
    header_line: int  # Its last, if a name holds a line break.
    style: NumberStyle
    has_rows: bool
    # Most rows have the header's width and hold a number.
    is_regular: bool
    # Many rows are short: their empty last cells were trimmed, and they are not damaged.
    is_ragged: bool


def find_shape(sample: list[Line], delimiter: str | None, quote: str) -> Shape | None:
    """Try each separator. Return None if none of them gives a header."""
    if delimiter is None and (own := _OWN_HEADER.match(sample[0].text)):
        delimiter, quote = own[2], own[1] or quote
    shapes = [_shape_with(sample, candidate, quote) for candidate in delimiter or _DELIMITERS]
    return max(filter(_is_plausible, filter(None, shapes)), key=_merit, default=None)


def is_own_header(cells: list[str]) -> bool:
    return STEP in cells and TIME in cells


def names_a_step(cells: list[str]) -> bool:
    return any(len(cell) < 64 and step_rank(cell.lstrip(BOM)) is not None for cell in cells)


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def filled_width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _is_plausible(shape: Shape) -> bool:
    """A lone name with a separator in it is a row that was split by the wrong one."""
    name, *others = shape.header
    return bool(others) or type(name) is Quoted or not set(name) & set(_DELIMITERS)


def _merit(shape: Shape) -> tuple[bool, bool, bool, int]:
    header = shape.header
    return is_own_header(header), names_a_step(header), shape.is_regular, len(header)


def _shape_with(sample: list[Line], delimiter: str, quote: str) -> Shape | None:
    splitter = Splitter(delimiter, quote)
    split = [*islice(splitter.feed(sample), SAMPLE_LINES), *splitter.abandon()]
    records = [(number, cells) for number, cells in split if cells and not is_blank(cells)]
    if not records or (index := _find_header(records)) is None:
        return None
    first_line, header = records[index]
    header_line = first_line + len(re.findall(r"\r\n?|\n", delimiter.join(header)))
    rows = [cells for _, cells in records[index + 1 :] if cells != header]
    width = filled_width(header)
    short = sum(len(cells) < width for cells in rows)
    is_ragged = short >= max(2, len(rows) / 5) and not any(
        filled_width(cells) < width <= len(cells) for cells in rows
    )
    fitting = [
        cells
        for cells in rows
        if filled_width(cells) <= len(header) and (is_ragged or len(cells) >= width)
    ]
    return Shape(
        delimiter,
        quote,
        header,
        header_line,
        NumberStyle.of(_telling_cells(fitting), delimiter),
        has_rows=bool(rows),
        is_regular=2 * sum(any(map(is_number, cells)) for cells in fitting) >= len(rows),
        is_ragged=is_ragged and not is_own_header(header),
    )


def _telling_cells(rows: list[list[str]]) -> Iterator[str]:
    return islice((cell for cells in rows for cell in cells if "." in cell or "," in cell), 2000)


def _find_header(records: list[Numbered]) -> int | None:
    """Titles and notes may stand above the header, some of them padded to the table's width."""
    top = [cells for _, cells in records[:_MAX_TITLE_LINES]]
    if is_own_header(top[0]):
        return 0
    widths = Counter(len(cells) for _, cells in records if any(map(is_number, cells)))
    usual_width = max(widths, key=lambda width: (widths[width], width), default=1)
    is_text = [not any(map(is_number, cells)) for cells in top]
    for index, cells in enumerate(top):
        if names_a_step(cells) and is_text[index] and filled_width(cells) >= min(2, usual_width):
            return index
    for index, cells in enumerate(top):
        # Such as "step,0,1,2": columns that are named by numbers.
        if names_a_step(cells) and filled_width(cells) == usual_width and not any(is_text[index:]):
            return index
    first_row = next(
        (i for i, cells in enumerate(top) if not is_text[i] and len(cells) == usual_width), len(top)
    )
    above = [index for index in range(first_row) if is_text[index]]
    # Of equally full lines, the last is the header if numbers follow, and the first if none do.
    order = 1 if first_row < len(top) else -1
    return max(above, key=lambda i: (sum(map(bool, top[i])), order * i), default=None)
