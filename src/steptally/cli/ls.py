"""`steptally ls`: the runs below a path, and what each holds."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from steptally.analysis.keys import fold
from steptally.analysis.summary import list_run
from steptally.cli.cells import cell, histogram_range, source, source_header
from steptally.cli.options import PATH, all_option, json_option, step_key_option
from steptally.cli.output import (
    format_age,
    format_value,
    note,
    print_json,
    print_notes,
    print_table,
    print_text,
)
from steptally.errors import ReadError
from steptally.reading.reader import open_reader
from steptally.reading.search import find_runs


@click.command()
@click.argument("path", type=PATH)
@all_option
@step_key_option
@json_option
def ls(path: Path, show_all: bool, step_key: str | None, as_json: bool) -> None:
    """List runs, with their keys, counts and last values.

    PATH is a log file, a run, or a folder with runs below it.

    The count is of steps, and the last value is that of the highest step. In a sharded run, the
    column "last is from" names the shards behind that value. For the further fields of --json
    there, see `steptally compare --help`.

    \b
    Examples:
      steptally ls runs
      steptally ls lightning_logs/version_0/metrics.csv --json
    """
    listings: list[dict[str, Any]] = []
    has_failed = False
    for found in list(find_runs(path)) or [path]:
        try:
            listing, notes = list_run(open_reader(found, step_key))
        except ReadError as error:  # One unreadable run must not hide the others.
            note(f"error: {error}")
            has_failed = True
            continue
        print_notes(notes)
        if not as_json:
            _print(listing, is_first=not listings, show_all=show_all)
        listings.append(listing)
    if as_json:
        print_json(listings)
    if has_failed:
        click.get_current_context().exit(1)


def _print(listing: dict[str, Any], *, is_first: bool, show_all: bool) -> None:
    if not is_first:
        print_text()
    facts = [_age(listing["age_seconds"])]
    if listing["shards"]:
        facts.append(f"shards: {', '.join(listing['shards'])}")
    print_text(f"{listing['path']}  ({'; '.join(facts)})", "bold")
    rows = [
        row
        for stream, entries in groupby(listing["keys"], lambda entry: entry["stream"])
        for row in _rows(stream, {entry["key"]: entry for entry in entries}, show_all=show_all)
    ]
    if rows:
        print_table(("key", "count", "step", "last", *source_header(listing["keys"])), rows)


def _rows(
    stream: str | None, entries: dict[str, dict[str, Any]], *, show_all: bool
) -> Iterator[tuple[str, ...]]:
    folds = fold(() if show_all else entries)
    for key, entry in entries.items():
        if key in folds.hidden:
            continue
        label, last = key, cell(entry, "last")
        if name := folds.histograms.get(key):
            ends = [entries.get(f"{name}/{end}") for end in ("min", "max")]
            label, last = f"{name} (histogram)", histogram_range(ends)
        elif others := folds.aggregates.get(key):
            label = f"{key} (+{', '.join(others)})"
        label = label if stream is None else f"{stream}:{label}"
        yield label, f"{entry['count']:,}", format_value(entry["step"]), last, *source(entry)


def _age(seconds: float | None) -> str:
    return "nothing written yet" if seconds is None else f"written {format_age(seconds)} ago"
