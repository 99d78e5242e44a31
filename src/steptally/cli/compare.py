"""`steptally compare`: runs side by side."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from steptally.cli.folding import all_option, fold, histogram_range
from steptally.cli.goals import goal_of
from steptally.cli.groups import group_option, group_runs, require_grouping, stat_option
from steptally.cli.output import format_value, print_json, print_table, print_text
from steptally.cli.selection import (
    PATH,
    Part,
    json_option,
    key_option,
    last_run_option,
    no_such_key,
    open_runs,
    parts_with_steps,
    step_key_option,
)
from steptally.cli.shard_report import Fields, cell, describe, source, source_header
from steptally.cli.summary import KeySummary, is_bookkeeping, summarise
from steptally.layout import TRACE_STREAM
from steptally.reading.runs import config_differences, flat_config, spell


class _Found(NamedTuple):
    run: str
    part: Part
    key: str
    summary: KeySummary
    # It is not a line of the table: the mean of its aggregate stands for it.
    is_folded: bool


@click.command()
@click.argument("paths", metavar="PATH...", type=PATH, nargs=-1, required=True)
@key_option
@click.option("--min", "minimise", metavar="KEY", multiple=True, help="Lower is better here.")
@click.option("--max", "maximise", metavar="KEY", multiple=True, help="Higher is better here.")
@all_option
@group_option
@stat_option
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    default=1,
    help="In a group, score a run by the mean of its last N points (1).",
)
@last_run_option
@step_key_option
@json_option
def compare(
    paths: tuple[Path, ...],
    patterns: tuple[str, ...],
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

    \b
    Examples:
      steptally compare runs/a runs/b
      steptally compare runs --key 'eval/*' --min eval/latency
      steptally compare runs --key return --group-by algo --last 10
    """
    require_grouping("stat", "last", "last_run")
    runs = open_runs(paths, step_key)
    groups = group_runs(runs, group_by) if group_by else []
    found: list[_Found] = []
    histograms: list[tuple[str, ...]] = []
    for run in runs:
        for part in parts_with_steps(run, patterns):
            if patterns or part.stream != TRACE_STREAM:
                summaries = summarise(part.run)
                is_brief = not (patterns or show_all)
                folds = fold(summaries if is_brief else ())
                found += [
                    _Found(str(run.path), part, key, summary, key in folds.hidden)
                    for key, summary in summaries.items()
                    if summary.is_numeric and not (is_brief and is_bookkeeping(key, summaries))
                ]
                histograms += _histograms(str(run.path), part, folds.histograms, summaries)
    for pattern in (*patterns, *minimise, *maximise):
        if not any(each.part.matches(each.key, pattern) for each in found):
            raise no_such_key(pattern, (each.part.label(each.key) for each in found))
    found = [f for f in found if not patterns or any(f.part.matches(f.key, p) for p in patterns)]
    shown = [each for each in found if as_json or not each.is_folded]
    metrics = _metrics(shown, minimise, maximise)
    differences = config_differences({str(run.path): flat_config(run) for run in runs})
    report = {"runs": [str(run.path) for run in runs], "metrics": metrics, "config": differences}
    if groups:
        from steptally.cli import scores  # Only here is numpy needed.

        keys = [(each.run, each.part, each.key) for each in shown]
        report |= scores.score(groups, keys, stat=stat, last=last, last_run=last_run)
        if not as_json:
            return scores.print_report(report)
    if as_json:
        return print_json(report)
    _print_metrics(metrics, histograms)
    print_text()
    _print_differences([str(run.path) for run in runs], differences)


def _metrics(
    found: list[_Found], minimise: tuple[str, ...], maximise: tuple[str, ...]
) -> dict[str, Fields]:
    metrics: dict[str, Fields] = {}
    for run, part, key, summary, _ in found:
        asked = {"min": minimise, "max": maximise}
        goal = next((g for g in asked if any(part.matches(key, p) for p in asked[g])), goal_of(key))
        head = {"goal": goal or "max", "is_goal_known": bool(goal), "runs": {}}
        metric = metrics.setdefault(part.label(key), head)
        metric["runs"][run] = describe(summary, partial(_result, goal=goal))
    return metrics


def _result(summary: KeySummary, goal: str | None) -> Fields:
    result = {"last": summary.last, "last_step": summary.last_step}
    extremes = {"best": summary.lowest if goal == "min" else summary.highest}
    if goal is None:
        extremes["lowest"] = summary.lowest
    for name, extreme in extremes.items():
        result[name], result[f"{name}_step"] = extreme or (None, None)
    return result


def _histograms(
    run: str, part: Part, names: dict[str, str], summaries: Mapping[str, KeySummary]
) -> Iterator[tuple[str, ...]]:
    for key, name in names.items():
        ends = summaries.keys() & {f"{name}/min", f"{name}/max"}
        described = {end: describe(summaries[end], partial(_result, goal=None)) for end in ends}
        step = format_value(summaries[key].last_step)
        yield (
            f"{part.label(name)} (histogram)",
            run,
            histogram_range(name, described),
            step,
            "-",
            "-",
        )


def _print_metrics(metrics: dict[str, Fields], histograms: list[tuple[str, ...]]) -> None:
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
