"""`steptally status`: one line a run."""

import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.table import Table
from rich.text import Text

from steptally.attempts import STATUSES
from steptally.cli.output import format_age, new_table, note, print_json, print_wide, printable
from steptally.cli.selection import PATH, json_option
from steptally.reading import open_run
from steptally.reading.search import find_runs
from steptally.reading.status import RunStatus, read_status

_COLOURS = {"failed": "red", "killed": "red", "interrupted": "yellow", "running": "green"}
_MAX_TEXT_CHARS = 120


@click.command()
@click.argument("path", type=PATH)
@click.option(
    "--only",
    metavar="STATUS",
    type=click.Choice(STATUSES),
    multiple=True,
    help=f"Show only runs that are {', '.join(STATUSES[:-1])} or {STATUSES[-1]}. May be repeated.",
)
@json_option
def status(path: Path, only: tuple[str, ...], as_json: bool) -> None:
    """Show which runs are alive, how far they are, and why the others ended.

    PATH is a run, or a folder with runs below it.

    \b
    Examples:
      steptally status runs
      steptally status runs --only failed --only killed --json
    """
    paths = list(find_runs(path)) or [open_run(path).path]  # Which says why there is none.
    lines = [read_status(found) for found in paths]
    shown, now = [line for line in lines if not only or line.status in only], time.time()
    if as_json:
        print_json([_document(line, now) for line in shown])
    elif shown:
        print_wide(status_table(shown, now))
    if problems := [line.problem for line in lines if line.problem]:
        for problem in problems:
            note(f"error: {problem}")
        click.get_current_context().exit(1)


def status_table(lines: Iterable[RunStatus], now: float) -> Table:
    """In a narrow terminal the texts give way, so that a run keeps to one line."""
    table = new_table()
    table.add_column("run", no_wrap=True)
    table.add_column("status", no_wrap=True)
    for name in ("step", "steps/s", "last row"):
        table.add_column(name, justify="right", no_wrap=True)
    for name in ("non-finite", "error"):
        table.add_column(name)
    for line in lines:
        age_s, rate = _age_s(line, now), line.steps_per_second
        table.add_row(
            _text(str(line.path)),
            _text(line.status + (f" ({line.shard})" if line.shard else ""), line.status),
            "" if line.step is None else f"{line.step:,}",
            "" if rate is None or line.status != "running" else _format_rate(rate),
            "" if age_s is None else f"{format_age(age_s)} ago",
            _text(_describe_nonfinite(line.nonfinite)),
            _text(_shorten(line.problem or _describe_error(line.error))),
        )
    return table


def _document(line: RunStatus, now: float) -> dict[str, Any]:
    return asdict(line) | {"path": str(line.path), "seconds_since_last_row": _age_s(line, now)}


def _age_s(line: RunStatus, now: float) -> float | None:
    return None if line.last_row_time is None else max(0.0, now - line.last_row_time)


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _describe_nonfinite(found: dict[str, Any] | None) -> str:
    if found is None:
        return ""
    key = f"{found['stream']}:{found['key']}" if found["stream"] else found["key"]
    return f"{_shorten(key)} at {found['step']:,}"


def _describe_error(error: dict[str, str] | None) -> str:
    return "" if error is None else ": ".join(filter(None, (error["type"], error["message"])))


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_CHARS else text[: _MAX_TEXT_CHARS - 3] + "..."


def _text(text: str, status: str = "") -> Text:
    return Text(printable(text), _COLOURS.get(status, ""), no_wrap=True, overflow="ellipsis")
