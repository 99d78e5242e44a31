"""`steptally compare`: runs side by side."""

from pathlib import Path
from typing import Any

import click

from steptally.analysis.comparison import Comparison, compare_runs
from steptally.analysis.groups import METHODS, format_step, group_runs
from steptally.analysis.selection import open_runs
from steptally.analysis.summary import Fields
from steptally.cli import options
from steptally.cli.cells import cell, histogram_range, source, source_header
from steptally.cli.output import format_value, print_json, print_notes, print_table, print_text
from steptally.reading.settings import spell


@click.command()
@click.argument("paths", metavar="PATH...", type=options.PATH, nargs=-1, required=True)
@options.key_option
@options.stream_option
@click.option("--table", "as_table", is_flag=True, help="A line for each run, with last values.")
@click.option("--sort", metavar="KEY", help="Put first the run whose last value of KEY is best.")
@click.option("--min", "minimise", metavar="KEY", multiple=True, help="Lower is better here.")
@click.option("--max", "maximise", metavar="KEY", multiple=True, help="Higher is better here.")
@options.all_option
@options.group_option
@options.stat_option
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    default=1,
    help="In a group, score a run by the mean of its last N points (1).",
)
@options.last_run_option
@options.step_key_option
@options.json_option
def compare(
    paths: tuple[Path, ...],
    patterns: tuple[str, ...],
    stream: str | None,
    as_table: bool,
    sort: str | None,
    minimise: tuple[str, ...],
    maximise: tuple[str, ...],
    show_all: bool,
    group_by: tuple[str, ...],
    stat: str,
    last: int,
    last_run: bool,
    step_key: str | None,
    as_json: bool,
) -> None:
    """Compare runs: last and best values, and config differences.

    Whether the lowest or the highest is best is told from the key's name, or by --min and --max.
    Where the name does not tell, both are shown.

    An aggregate is shown by its mean, and a histogram by its range. Their other keys, and those
    that Ray Tune adds to each row, need --all or --key. The _trace stream needs --key. With
    --table, a setting that has a key's name is shown as config/NAME. With --sort, NaN and the runs
    without the key come last.

    With --group-by, the values 1, 1.0, true and "1" are four groups, and the runs that lack the
    entry are another. A NaN among a run's last N points makes its group's result NaN.

    In --json, a key whose name does not tell which way is best has is_goal_known: false. Its `best`
    is the highest value, and it also has `lowest` and `lowest_step`. --group-by adds `groups`, with
    each run's score. A value that cannot be reduced over the shards is null.

    \b
    In --json, each key of a sharded run also has:
      shards         The shards behind `last`; "." is the run's own folder.
      shard_count    How many shards have rows.
      ahead          The step, last and shards of the newest point, if some shard
                     has not reached it. Otherwise null.
      repeats_steps  Whether some shard wrote a step again, or late.
      by_shard       Each shard's own fields.

    \b
    Examples:
      steptally compare runs/a runs/b
      steptally compare runs --table --sort eval/accuracy
      steptally compare runs --key 'eval/*' --min eval/latency
      steptally compare runs --key return --group-by algo --last 10
    """
    options.require_grouping("stat", "last", "last_run")
    if group_by and (as_table or sort):
        raise click.UsageError("--table and --sort list runs, so they exclude --group-by.")
    runs = open_runs(paths, step_key)
    groups, notes = group_runs(runs, group_by)
    result = compare_runs(
        runs,
        patterns,
        stream=stream,
        minimise=minimise,
        maximise=maximise,
        show_all=show_all,
        sort=sort,
        last_run=last_run,
    )
    notes += result.notes
    metrics = {k: v for k, v in result.metrics.items() if as_json or k not in result.folded}
    names = list(result.statuses)
    report = {"runs": names, "status": result.statuses, "metrics": metrics, "config": result.config}
    if groups:
        from steptally.analysis import seeds  # Only here is numpy needed.

        keys = [(run, part, key) for run, part, key in result.sources if part.label(key) in metrics]
        report |= seeds.score(groups, keys, notes, stat=stat, last=last, last_run=last_run)
    print_notes(notes)
    if as_json:
        print_json(report)
    elif groups:
        _print_groups(report)
    elif as_table:
        _print_runs(result, metrics)
    else:
        _print_metrics(result, metrics)
        print_text()
        _print_differences(names, result.config)


def _print_runs(result: Comparison, metrics: dict[str, Fields]) -> None:
    rows = [
        (
            run,
            status,
            *(spell(values[run]) if run in values else "-" for values in result.config.values()),
            *(cell(m["runs"][run], "last") if run in m["runs"] else "-" for m in metrics.values()),
        )
        for run, status in result.statuses.items()
    ]
    settings = [f"config/{name}" if name in metrics else name for name in result.config]
    print_table(("run", "status", *settings, *metrics), rows, labels=2 + len(settings))


def _print_metrics(comparison: Comparison, metrics: dict[str, Fields]) -> None:
    histograms = [
        (f"{label} (histogram)", run, histogram_range(ends), format_value(step), "-", "-")
        for label, run, step, ends in comparison.histograms
    ]
    rows = [
        (
            f"{label} ({metric['goal'] if metric['is_goal_known'] else 'min or max'})",
            name,
            *_cells(result),
            *source(result),
        )
        for label, metric in metrics.items()
        for name, result in metric["runs"].items()
    ]
    more = source_header(
        result for metric in metrics.values() for result in metric["runs"].values()
    )
    header = ("key (best is)", "run", "last", "at step", "best", "at step", *more)
    print_table(header, [*rows, *sorted(histograms, key=lambda row: row[0])], labels=2)


def _cells(result: Fields) -> list[str]:
    ends = [end for end in ("lowest", "best") if end in result]
    steps = [result[f"{end}_step"] for end in ends]
    return [
        cell(result, "last"),
        format_value(result["last_step"]),
        " or ".join(dict.fromkeys(cell(result, end) for end in ends)),
        " or ".join(dict.fromkeys("-" if step is None else format_value(step) for step in steps)),
    ]


def _print_differences(names: list[str], differences: dict[str, dict[str, Any]]) -> None:
    if not differences:
        print_text("The configs do not differ.")
        return
    settings = [
        (key, name, spell(values[name]) if name in values else "(not set)")
        for key, values in differences.items()
        for name in names
    ]
    print_table(("config", "run", "value"), settings, labels=3)


def _print_groups(report: dict[str, Any]) -> None:
    rows = [
        (key, group["name"], *_group_cells(group["metrics"].get(key), len(group["runs"])))
        for key in report["metrics"]
        for group in report["groups"]
    ]
    header = ("key", "group", "runs", report["stat"], "95% interval", "last step")
    print_table(header, rows, labels=2)
    points = (
        f"the mean of its last {report['last']:,} points"
        if report["last"] > 1
        else "its last point"
    )
    print_text(f"{METHODS[report['stat']]}. A run counts as {points}.", "dim")


def _group_cells(result: Fields | None, total: int) -> list[str]:
    if result is None:
        return [f"0 of {total}", "-", "-", "-"]
    size, ends = result["size"], [run["last_step"] for run in result["runs"].values()]
    interval = f"{format_value(result['low'])} to {format_value(result['high'])}"
    return [
        str(size) if size == total else f"{size} of {total}",
        format_value(result["value"]),
        interval if size > 1 else "none for one run",
        " to ".join(dict.fromkeys(map(format_step, (min(ends), max(ends))))),
    ]
