"""`steptally rows`: find rows, such as the worst rollouts of a step, and show them whole."""

import heapq
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click

from steptally.cli import transcript
from steptally.cli.conditions import Condition, readings
from steptally.cli.output import note, print_json, printable
from steptally.cli.selection import (
    PATH,
    hint_streams,
    json_option,
    key_option,
    matches,
    open_stream,
    step_key_option,
    stream_option,
)
from steptally.layout import ROOT_STEP, STEP, TIME
from steptally.reading import Run
from steptally.reading.records import SHARD, Row, suggest

_PLACE = (STEP, ROOT_STEP, SHARD)


@click.command()
@click.argument("path", metavar="RUN", type=PATH)
@stream_option
@click.option(
    "--where",
    metavar="'KEY<VALUE'",
    multiple=True,
    help="A condition, with = != < <= > or >=. May be repeated: all must hold.",
)
@click.option("--sort", metavar="KEY", help="Order by this key, lowest first.")
@click.option("--descending", is_flag=True, help="Put the highest first.")
@click.option("-n", "limit", type=click.IntRange(0, 1 << 31), metavar="N", help="Only the first N.")
@key_option
@step_key_option
@json_option
def rows(
    path: Path,
    stream: str | None,
    where: tuple[str, ...],
    sort: str | None,
    descending: bool,
    limit: int | None,
    patterns: tuple[str, ...],
    step_key: str | None,
    as_json: bool,
) -> None:
    """Filter and sort rows, and print their texts and chat messages whole.

    \b
    Examples:
      steptally rows runs/grpo --stream rollouts --where _root_iter=30 --sort reward -n 10
      steptally rows runs/grpo --where 'loss>5' --key 'grad*' --json
    """
    if descending and sort is None:
        raise click.UsageError("--descending needs --sort.")
    choices = list(map(readings, where))
    run = open_stream(path, stream, step_key)
    conditions = _check_keys(run, choices, [] if sort is None else [sort], patterns)
    found: Iterable[Row] = run.rows()
    for condition in conditions:
        found = filter(condition.holds, found)
    if patterns:
        found = (row for row in found if any(_is_chosen(key, patterns) for key in row))
    found = islice(found, limit) if sort is None else _sort(found, sort, limit, descending)
    count = 0
    for count, row in enumerate(found, start=1):
        if patterns:
            row = {k: v for k, v in row.items() if k in _PLACE or _is_chosen(k, patterns)}
        if as_json:
            print_json(row, indent=None)
        else:
            _print(row, is_first=count == 1, with_time=bool(patterns))
    if not count and limit != 0:
        raise click.ClickException(_why_none(run, conditions, patterns))


def _is_chosen(key: str, patterns: Iterable[str]) -> bool:
    return any(matches(key, pattern) or key.startswith(f"{pattern}/") for pattern in patterns)


def _check_keys(
    run: Run, choices: list[list[Condition]], keys: list[str], patterns: Iterable[str]
) -> list[Condition]:
    """Read until every key has been seen, and return the reading of each condition that fits."""
    known: Row = {}
    unseen, wanted = list(patterns), {*keys, *(choice[0].key for choice in choices)}
    for row in run.rows():
        if new := [key for key in row if key not in known]:
            known |= dict.fromkeys(new)
            unseen = [p for p in unseen if not any(_is_chosen(key, [p]) for key in new)]
            if not unseen and wanted <= known.keys():
                break
    conditions = [next((c for c in choice if c.key in known), choice[-1]) for choice in choices]
    unseen += [key for key in (*keys, *(c.key for c in conditions)) if key not in known]
    if unseen:
        hint = suggest(unseen[0], list(known))
        if unseen[0] == "step":
            hint = f"A row's step is {STEP!r}. In a stream, the run's step is {ROOT_STEP!r}."
        raise click.ClickException(
            f"{run.path} has no key {unseen[0]!r}. {hint}{hint_streams(run)}"
        )
    return conditions


def _sort(found: Iterable[Row], key: str, limit: int | None, descending: bool) -> list[Row]:
    """Ties stay in write order. Either way: numbers, then text, then NaN, then rows without."""
    direction = -1 if descending else 1
    nan_count = 0

    def rank(row: Row) -> tuple[int, Any]:
        nonlocal nan_count
        value = row.get(key)
        if value is None:
            return 3 * direction, 0
        if value != value:
            nan_count += 1
            return 2 * direction, 0
        if isinstance(value, int | float):
            return 0, value
        return direction, value if isinstance(value, str) else json.dumps(value)

    if limit is None:
        return sorted(found, key=rank, reverse=descending)
    kept = (heapq.nlargest if descending else heapq.nsmallest)(limit, found, key=rank)
    if hidden := nan_count - sum(row.get(key) != row.get(key) for row in kept):
        note(f"NaN sorts last, which left out {hidden:,} of the rows. See --where '{key}=nan'.")
    return kept


def _print(row: Row, *, is_first: bool, with_time: bool) -> None:
    shard = f"  [{row[SHARD]}]" if SHARD in row else ""
    root = f"  {ROOT_STEP}={row[ROOT_STEP]}" if ROOT_STEP in row else ""
    values = {key: value for key, value in row.items() if key not in (*_PLACE, TIME)}
    if with_time and TIME in row:
        values[TIME] = str(row[TIME])  # Six digits of it would say nothing.
    # The numbers first, where a long text cannot push them out of sight.
    ordered = sorted(values.items(), key=lambda item: transcript.inline(item[1]) is None)
    heading = click.style(printable(f"step {row[STEP]}{root}{shard}"), bold=True)
    lines = map(printable, transcript.indented(transcript.fields(dict(ordered))))
    click.echo("\n".join([heading, *lines] if is_first else ["", heading, *lines]))


def _why_none(run: Run, conditions: list[Condition], patterns: tuple[str, ...]) -> str:
    """Find the first condition that leaves no row."""

    def passing(earlier: list[Condition]) -> Iterator[Row]:
        return (row for row in run.rows() if all(condition.holds(row) for condition in earlier))

    for index, condition in enumerate(conditions):
        earlier = conditions[:index]
        if not any(map(condition.holds, passing(earlier))):
            among = f" with {' and '.join(map(str, earlier))}" if earlier else ""
            return f"no row{among} has {condition}. {condition.near_misses(passing(earlier))}"
    if conditions:
        return f"the rows that meet the conditions have no {' or '.join(map(repr, patterns))}."
    return f"{run.path} has no rows.{hint_streams(run)}"
