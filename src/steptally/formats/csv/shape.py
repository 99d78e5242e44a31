"""Work out a table's separator, header and number style from its first lines."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest

from steptally.formats.csv.cells import NumberStyle, Quoted, is_number
from steptally.formats.csv.split import SPACES, Line, Splitter
from steptally.formats.steps import step_rank
from steptally.schema.layout import STEP, TIME

SAMPLE_LINES = 200
_DELIMITERS = ",\t;|"
_OWN_HEADER = re.compile(rf"(\W?){STEP}\1(.)\1{TIME}\1(?:\2|[\r\n])")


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
    is_numeric: bool
    # Many rows are short: their empty last cells were trimmed, and they are not damaged.
    is_ragged: bool


def find_shape(sample: list[Line], delimiter: str | None, quote: str) -> Shape | None:
    """Try each separator. Return None if none of them gives a header."""
    if own := _OWN_HEADER.match(sample[0].text):  # A spreadsheet may have saved it its own way.
        delimiter, quote = own[2], own[1] or quote
    if delimiter:
        shape = _shape_with(sample, delimiter, quote, is_own=True)
        return shape if shape and _is_plausible(shape) else None
    shapes = [_shape_with(sample, candidate, quote) for candidate in _DELIMITERS]
    best = max(filter(_is_plausible, filter(None, shapes)), key=_merit, default=None)
    if best and best.is_regular and len(best.header) > 1:
        return best
    spaced = _shape_with(sample, SPACES, quote)
    if spaced and _is_aligned_table(spaced):
        # "1 100" may also be one number.
        is_unrivalled = spaced.is_numeric and not (best and best.is_regular)
        return spaced if names_a_step(spaced.header) or is_unrivalled else best
    return best


def is_own_header(cells: list[str]) -> bool:
    return STEP in cells and TIME in cells


def names_a_step(cells: list[str]) -> bool:
    return any(len(cell) < 64 and step_rank(cell) is not None for cell in cells)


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
    if others or type(name) is Quoted:
        return True
    is_row = any(map(is_number, name.split()[:99])) and not (shape.has_rows and shape.is_regular)
    return not is_row and not set(name) & set(_DELIMITERS)


def _is_aligned_table(shape: Shape) -> bool:
    """Sentences have spaces too, so more is asked of a table that has no other separator."""
    has_names = len(shape.header) > 1 and not any(map(is_number, shape.header))
    return has_names and shape.has_rows and shape.is_regular and not shape.is_ragged


def _merit(shape: Shape) -> tuple[bool, bool, bool, int, int]:
    """Of two lines that could be the header, the upper one is a title."""
    header, depth = shape.header, shape.header_line if shape.is_regular and shape.has_rows else 0
    return is_own_header(header), names_a_step(header), shape.is_regular, depth, len(header)


def _shape_with(
    sample: list[Line], delimiter: str, quote: str, *, is_own: bool = False
) -> Shape | None:
    splitter = Splitter(delimiter, quote, drops_strays=not is_own)  # Our keys may hold anything.
    split = [*islice(splitter.feed(sample), SAMPLE_LINES), *splitter.abandon()]
    records = [(number, cells) for number, cells in split if cells and not is_blank(cells)]
    if not records or (index := _find_header([cells for _, cells in records])) is None:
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
        is_numeric=all(is_number(cell) for cells in fitting for cell in cells),
        is_ragged=is_ragged and not is_own_header(header),
    )


def _telling_cells(rows: list[list[str]]) -> Iterator[str]:
    return islice((cell for cells in rows for cell in cells if "." in cell or "," in cell), 2000)


def _find_header(records: list[list[str]]) -> int | None:
    """Titles, notes and settings may stand above the header, and may be as wide as the table."""
    if is_own_header(records[0]):
        return 0
    is_text = [not any(map(is_number, cells)) for cells in records]
    width, rows = _usual_rows(records, is_text)
    top = range(rows[2] if rows[2:] else len(records))
    texts = [index for index in top if is_text[index]]
    named = [
        index
        for index in texts
        if names_a_step(records[index]) and filled_width(records[index]) >= min(2, width)
    ]
    for index, end in zip_longest(named, named[1:]):
        if any(_has_step(cells, records[index]) for cells in records[index + 1 : end]):
            return index
    for index in top:
        # Such as "step,0,1,2": columns that are named by numbers.
        cells = records[index]
        if names_a_step(cells) and filled_width(cells) == width and not any(is_text[index:]):
            return index
    if not rows:
        return max(named[-1:] or texts, key=lambda i: sum(map(bool, records[i])), default=None)

    def merit(index: int) -> tuple[bool, int, int]:
        cells = records[index]
        return filled_width(cells) <= width <= len(cells), sum(map(bool, cells)), index

    return max((index for index in texts if index < rows[0]), key=merit, default=None)


def _usual_rows(records: list[list[str]], is_text: list[bool]) -> tuple[int, list[int]]:
    """Return the usual width, and the rows of it that have it."""
    widths = Counter(len(cells) for index, cells in enumerate(records) if not is_text[index])
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    rows = [i for i, cells in enumerate(records) if len(cells) == width and not is_text[i]]
    # Settings are pairs of a name and a value, so the first column tells.
    numbered = [index for index in rows if is_number(records[index][0])]
    is_numbered = rows and rows[-1] in numbered[-1:]
    return width, numbered if is_numbered else rows


def _has_step(cells: list[str], header: list[str]) -> bool:
    pairs = zip(header, cells, strict=False)
    fits = filled_width(cells) <= len(header)
    return fits and any(names_a_step([name]) and is_number(cell) for name, cell in pairs)
