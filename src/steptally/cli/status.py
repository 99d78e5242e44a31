"""`steptally status`: one line a run."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.cells import cell_len, chop_cells
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from steptally.cli.options import PATH, json_option
from steptally.cli.output import (
    format_age,
    new_table,
    note,
    print_json,
    print_wide,
    printable,
    table_width,
)
from steptally.reading.reader import open_reader
from steptally.reading.search import find_runs
from steptally.reading.status import RunStatus, read_status
from steptally.schema.attempts import STATUSES

_COLOURS = {
    "failed": "red",
    "killed": "red",
    "hung": "red",
    "interrupted": "yellow",
    "running": "green",
}
_HEADER = (
    "run",
    "status",
    "step",
    "steps/s",
    "last step",
    "last row",
    "non-finite",
    "error or alert",
)
_LAST_ROW = _HEADER.index("last row")
_WIDTH_FOR_LAST_ROW = 110
_GAP = 3
_MIN_PATH_WIDTH = 8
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
@click.option(
    "--check",
    is_flag=True,
    help="Exit with 1 if a run has failed, was killed, hangs, or has a key that is still NaN.",
)
@json_option
def status(path: Path, only: tuple[str, ...], check: bool, as_json: bool) -> None:
    """Show which runs are alive, how far they are, and why the others ended.

    PATH is a run, or a folder with runs below it.

    The step is the highest that the last attempt logged outside streams, or else the highest that
    it found. For "last step", streams count only until the run has a row of its own. The rate
    becomes 0 once no new step has come for twice the time that it covers. A sharded run has the
    furthest step of its shards, their newest row, and the last step of the running shard that has
    waited longest.

    \b
    The fields of --json:
      path, status, step, steps_per_second, error
      shard           The first shard with the worst status, if they differ.
      fault           What --check holds against the run, or null.
      problem         Why its record cannot be read. The exit status is then 1.
      last_step_time, seconds_since_last_step
      last_row_time, seconds_since_last_row
                      Health rows, spans, alerts and the summary do not count.
      is_hung         Whether the next step is overdue.
      hung_after      The seconds after which it would be.
      nonfinite       The stream, key, step and time of a key that raised an
                      alert, or else of the first NaN or infinity. It stays until
                      a resume rewinds that row.
      nonfinite_keys  The keys that raised an alert and are still not finite; up
                      to 20 of each shard.
      alerts          How many the last attempt raised, apart from its ending.
      last_alert      The latest of those.
      notifies        Whether the run sends its own alerts.
      silent_since    The last sign of life from a writer that left no ending.
      mirror          The url, period, seconds_behind and trouble of the mirror
                      that is furthest behind.

    \b
    Examples:
      steptally status runs
      steptally status runs --only failed --only killed --json
      steptally status runs --check
    """
    paths = list(find_runs(path)) or [open_reader(path).path]  # Which says why there is none.
    lines = [read_status(found) for found in paths]
    shown, now = [line for line in lines if not only or line.status in only], time.time()
    if as_json:
        print_json([_document(line, now) for line in shown])
    elif shown:
        print_wide(status_table(shown, now, table_width()))
    faults = [f"{line.path}: {line.fault}" for line in shown if check and line.fault]
    if problems := [line.problem for line in lines if line.problem] + faults:
        for problem in problems:
            note(f"error: {problem}")
        click.get_current_context().exit(1)


def status_table(lines: Sequence[RunStatus], now: float, width: int) -> Table:
    """In a narrow terminal the paths and texts give way, so that a run keeps to one line."""
    header, *rows = [list(_HEADER), *(_cells(line, now) for line in lines)]
    for cells in (header, *rows) if width < _WIDTH_FOR_LAST_ROW else ():
        del cells[_LAST_ROW]
    columns = zip(header, *rows, strict=True)
    _, *figures, nonfinite, error = (max(map(cell_len, column)) for column in columns)
    room = width - sum(figures) - _GAP * (len(header) - 1)
    path_width = max(room - nonfinite - error, room // 2, _MIN_PATH_WIDTH)
    table = new_table()
    for index, name in enumerate(header):
        is_text = index > len(figures)
        justify: JustifyMethod = "left" if index < 2 or is_text else "right"
        table.add_column(_text(name), justify=justify, no_wrap=not is_text)
    for line, (path, state, *others) in zip(lines, rows, strict=True):
        coloured = _text(state, "hung" if line.is_hung else line.status)
        table.add_row(_text(_end(path, path_width)), coloured, *map(_text, others))
    return table


def _cells(line: RunStatus, now: float) -> list[str]:
    rate, ages_s = line.steps_per_second, _ages_s(line, now).values()
    cells = (
        str(line.path),
        line.status + ", hung" * line.is_hung + (f" ({line.shard})" if line.shard else ""),
        "" if line.step is None else f"{line.step:,}",
        "" if rate is None or line.status != "running" else _format_rate(rate),
        *("" if age_s is None else f"{format_age(age_s)} ago" for age_s in ages_s),
        _describe_nonfinite(line.nonfinite),
        _shorten(
            line.problem
            or _describe_error(line.error)
            or _describe_mirror(line)
            or _describe_alerts(line)
        ),
    )
    return list(map(printable, cells))


def _end(path: str, width: int) -> str:
    """The runs of a sweep differ at the end of their paths."""
    return (
        path if cell_len(path) <= width else "\u2026" + chop_cells(path[::-1], width - 1)[0][::-1]
    )


def _document(line: RunStatus, now: float) -> dict[str, Any]:
    return asdict(line) | {"path": str(line.path), "fault": line.fault} | _ages_s(line, now)


def _ages_s(line: RunStatus, now: float) -> dict[str, float | None]:
    times = {"step": line.last_step_time, "row": line.last_row_time}
    return {
        f"seconds_since_last_{name}": None if at is None else max(0.0, now - at)
        for name, at in times.items()
    }


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _describe_nonfinite(found: dict[str, Any] | None) -> str:
    if found is None:
        return ""
    key = f"{found['stream']}:{found['key']}" if found["stream"] else found["key"]
    return f"{_shorten(key)} at {found['step']:,}"


def _describe_error(error: dict[str, str] | None) -> str:
    return "" if error is None else ": ".join(filter(None, (error["type"], error["message"])))


def _describe_alerts(line: RunStatus) -> str:
    earlier = f" (+{line.alerts - 1:,})" if line.alerts > 1 else ""
    return f"{line.last_alert['title']}{earlier}" if line.last_alert else ""


def _describe_mirror(line: RunStatus) -> str:
    """A live run's mirror is always up to a period behind, which is no news."""
    if (mirror := line.mirror) is None:
        return ""
    usual_s = 2 * mirror["period"] if line.status == "running" and not mirror["trouble"] else 0
    if mirror["seconds_behind"] <= usual_s:
        return ""
    lag = f"mirror {format_age(mirror['seconds_behind'])} behind"
    return f"{lag}: {mirror['trouble']}" if mirror["trouble"] else lag


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_CHARS else text[: _MAX_TEXT_CHARS - 3] + "..."


def _text(text: str, status: str = "") -> Text:
    return Text(text, _COLOURS.get(status, ""), no_wrap=True, overflow="ellipsis")
