"""`steptally tail`: the last rows of a run, and the new ones as they come."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import click

from steptally.analysis.selection import hint_streams, matches, open_stream
from steptally.cli.options import PATH, json_option, key_option, step_key_option, stream_option
from steptally.cli.output import format_value, note, print_json, printable
from steptally.formats.records import SHARD, by_time
from steptally.reading.follow import POLL_SECONDS, Begin, poll
from steptally.reading.logfile import FileReader, near_end
from steptally.reading.reader import NOT_METRICS
from steptally.schema.layout import STEP, Row


@click.command()
@click.argument("path", type=PATH)
@click.option("--follow", "-f", is_flag=True, help="Go on printing new rows, until Ctrl-C.")
@click.option(
    "--lines",
    "-n",
    type=click.IntRange(0, 1 << 31),
    metavar="N",
    default=10,
    help="How many rows (10).",
)
@key_option
@stream_option
@step_key_option
@json_option
def tail(
    path: Path,
    follow: bool,
    lines: int,
    patterns: tuple[str, ...],
    stream: str | None,
    step_key: str | None,
    as_json: bool,
) -> None:
    """Print the last rows of a run.

    It reads only the end of JSON lines, event files and steptally's CSV. It reads all of another
    tool's table, of a file whose rows have no step, and of a file whose end is damaged.

    The wandb layer writes a line for each call. Without -f, a step's lines are joined; with -f,
    each is printed as it comes.

    \b
    Examples:
      steptally tail runs/cartpole -n 3
      steptally tail runs/cartpole -f --stream episodes --key return
    """
    run, prefix = open_stream(path, stream, step_key, patterns)
    patterns = tuple(pattern.removeprefix(prefix) for pattern in patterns)
    is_joined = not follow and run.has_joined_rows()

    def is_enough(rows: Iterator[Row]) -> bool:
        if is_joined:  # A row may have several lines, and the first row read may lack some.
            return len({row[STEP] for row in _select(rows, patterns)}) > lines
        return sum(1 for _ in _select(rows, patterns)) >= lines

    # Which joined rows have a step under another key is known only once they are joined.
    begin: Begin = FileReader if is_joined and step_key else partial(near_end, is_enough=is_enough)
    rows: Iterator[Row] | deque[Row]
    if follow:
        rows = _follow(poll(run.find_writers, step_key, begin), lines, patterns)
    else:
        rows = deque(_select(run.rows(begin=begin), patterns), lines)
        if lines and not rows:
            streams = hint_streams(run)
            note(f"{run.path} has no rows{' with such a key' if patterns else ''}.{streams}")
    for row in rows:
        if as_json:
            print_json(row, indent=None)
        else:
            click.echo(_format(row))


def _follow(
    batches: Iterator[list[Row] | None], lines: int, patterns: tuple[str, ...]
) -> Iterator[Row]:
    latest: defaultdict[object, deque[Row]] = defaultdict(lambda: deque(maxlen=lines))
    for row in _select(chain.from_iterable(iter(batches.__next__, None)), patterns):
        latest[str(row.get(SHARD))].append(row)
    yield from deque(by_time(latest.values()), lines)
    for batch in batches:
        if batch is None:
            time.sleep(POLL_SECONDS)
        else:
            yield from _select(iter(batch), patterns)


def _select(rows: Iterator[Row], patterns: tuple[str, ...]) -> Iterator[Row]:
    if not patterns:
        yield from rows
        return
    for row in rows:
        chosen = {key for key in row if any(matches(key, pattern) for pattern in patterns)}
        if chosen - NOT_METRICS:
            yield {key: row[key] for key in row if key in chosen or key in NOT_METRICS}


def _format(row: Row) -> str:
    shard = [f"[{row[SHARD]}]"] if SHARD in row else []
    values = [f"{key}={format_value(row[key])}" for key in row if key not in NOT_METRICS]
    return printable("  ".join([f"step {row[STEP]}", *shard, *values]))
