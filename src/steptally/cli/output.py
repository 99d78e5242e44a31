"""Print what was logged. A key or a text stays text: it can never steer the terminal."""

import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import starmap, zip_longest
from typing import Any

import click
from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

# Control characters, line separators, marks that reorder text, and what cannot be encoded.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MAX_VALUE_CHARS = 60
_GAP = "   "
_UNLIMITED_WIDTH = 100_000
_AGE_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_CHARS else text[: _MAX_VALUE_CHARS - 3] + "..."


def format_age(seconds: float) -> str:
    unit, size = next(((u, size) for u, size in _AGE_UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds // size:.0f} {unit}"


def note(message: str) -> None:
    click.echo(f"steptally: {printable(message)}", err=True)


def print_notes(notes: Iterable[str]) -> None:
    for message in dict.fromkeys(notes):
        note(message)


def print_text(text: Text | str = "", style: str = "") -> None:
    line = Text(printable(text), style) if isinstance(text, str) else text
    Console().print(line, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, labels: int = 1) -> None:
    """The first `labels` columns are aligned left, and the rest right."""
    lines = [list(map(printable, line)) for line in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
    if (width := sum(widths) + len(_GAP) * (len(widths) - 1)) > table_width():
        table = new_table()
        for index, name in enumerate(lines[0]):
            justify: JustifyMethod = "left" if index < labels else "right"
            table.add_column(Text(name), justify=justify, overflow="fold")
        for line in lines[1:]:
            table.add_row(*map(Text, line))
        return print_wide(table)

    # Where nothing need be folded, this looks the same, and is fifty times as quick as rich.
    def padded(index: int, cell: str) -> str:
        room = " " * (widths[index] - cell_len(cell))
        return cell + room if index < labels else room + cell

    title, *body = (_GAP.join(starmap(padded, enumerate(line))).rstrip() for line in lines)
    print_text(title, "bold")
    rule = "\u2500" if Console().encoding.startswith("utf") else "-"
    click.echo("\n".join([rule * width, *body]))


def new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def table_width() -> int:
    """In a pipe, a row stays on one line for grep."""
    return Console().width if sys.stdout.isatty() else _UNLIMITED_WIDTH


def print_wide(table: Table) -> None:
    Console(width=table_width()).print(table)


def print_json(document: Any, *, indent: int | None = 2) -> None:
    """Print strict JSON in ASCII. Non-finite numbers are the strings "nan", "inf" and "-inf"."""
    click.echo(json.dumps(_strict(document), indent=indent))


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
