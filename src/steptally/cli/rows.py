"""`steptally rows`: find rows, such as the worst rollouts of a step, and show them whole."""

from pathlib import Path

import click

from steptally.analysis.rows import PLACE, Query, find_rows, readings
from steptally.analysis.selection import open_stream
from steptally.cli import transcript
from steptally.cli.options import PATH, json_option, key_option, step_key_option, stream_option
from steptally.cli.output import print_json, print_notes, printable
from steptally.formats.records import SHARD
from steptally.schema.layout import ROOT_STEP, STEP, TIME, Row


@click.command()
@click.argument("path", metavar="RUN", type=PATH)
@stream_option
@click.option(
    "--where",
    metavar="'KEY<VALUE'",
    multiple=True,
    help="A condition, with = != < <= > >=, or ~ and !~ for text within. May be repeated.",
)
@click.option("--sort", metavar="KEY", help="Order by this key, lowest first.")
@click.option("--descending", is_flag=True, help="Put the highest first.")
@click.option(
    "--group-by",
    metavar="KEY",
    multiple=True,
    help="Put together the rows that agree in this key; -n is then for each group.",
)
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
    group_by: tuple[str, ...],
    limit: int | None,
    patterns: tuple[str, ...],
    step_key: str | None,
    as_json: bool,
) -> None:
    """Filter and sort rows, and print their texts and chat messages whole.

    A row's step is `iter`. In a stream, the run's step is `_root_iter`. --key keeps only the keys
    that it names or that are nested in them, and only the rows that have one. --sort puts numbers
    first, then text, NaN, and rows without the key, in either direction; ties keep their order.

    A condition's value is only compared, never evaluated. The text after ~ keeps its spaces, and is
    not looked for in a mapping's names. If a condition can be split in several ways, as acc>0.5=1
    can, the longest key that the run has wins.

    Conditions on numbers and short texts are answered from the index. One on long texts or lists
    reads every row that the other conditions leave.

    \b
    Examples:
      steptally rows runs/grpo --stream rollouts --where _root_iter=30 --sort reward -n 10
      steptally rows runs/grpo --stream rollouts --where 'messages~final answer'
      steptally rows runs/grpo --stream rollouts --group-by prompt_id --sort reward -n 1
      steptally rows runs/grpo --where 'loss>5' --key 'grad*' --json
    """
    if descending and sort is None:
        raise click.UsageError("--descending needs --sort.")
    for text in where:
        if not readings(text):
            raise click.UsageError(
                f"--where takes a key, one of = != < <= > >= ~ !~ and a value, not {text!r}. "
                "In a shell, put it in quotes."
            )
    run, prefix = open_stream(path, stream, step_key, [*patterns, *where, *group_by, sort or ""])
    notes: list[str] = []
    query = Query(
        where=[text.removeprefix(prefix) for text in where],
        patterns=[pattern.removeprefix(prefix) for pattern in patterns],
        sort=sort and sort.removeprefix(prefix),
        descending=descending,
        group_by=[key.removeprefix(prefix) for key in group_by],
        limit=limit,
    )
    for index, row in enumerate(find_rows(run, query, notes)):
        if as_json:
            print_json(row, indent=None)
        else:
            _print(row, is_first=not index, with_time=bool(patterns))
    print_notes(notes)


def _print(row: Row, *, is_first: bool, with_time: bool) -> None:
    shard = f"  [{row[SHARD]}]" if SHARD in row else ""
    root = f"  {ROOT_STEP}={row[ROOT_STEP]}" if ROOT_STEP in row else ""
    values = {key: value for key, value in row.items() if key not in (*PLACE, TIME)}
    if with_time and TIME in row:
        values[TIME] = str(row[TIME])  # Six digits of it would say nothing.
    # The numbers first, where a long text cannot push them out of sight.
    ordered = sorted(values.items(), key=lambda item: transcript.inline(item[1]) is None)
    heading = click.style(printable(f"step {row[STEP]}{root}{shard}"), bold=True)
    lines = map(printable, transcript.indented(transcript.fields(dict(ordered))))
    click.echo("\n".join([heading, *lines] if is_first else ["", heading, *lines]))
