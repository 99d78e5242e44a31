"""`steptally compare`: runs side by side."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import click

from steptally.cli.output import format_value, print_json, print_table, print_text
from steptally.cli.selection import (
    PATH,
    Part,
    json_option,
    key_option,
    no_such_key,
    open_runs,
    parts_of,
    step_key_option,
)
from steptally.cli.shard_report import cell, describe, source, source_header
from steptally.cli.summary import KeySummary, is_bookkeeping, summarise
from steptally.layout import TRACE_STREAM
from steptally.reading.runs import config_differences, flat_config, spell

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|(?<![a-z])(err|ppl|nll|r?mse|mae|mape|wer|cer|fid|kl|cost|regret)"
    r"(?![a-z])",
    re.IGNORECASE,
)


@click.command()
@click.argument("paths", metavar="PATH...", type=PATH, nargs=-1, required=True)
@key_option
@click.option("--min", "minimise", metavar="KEY", multiple=True, help="Lower is better here.")
@click.option("--max", "maximise", metavar="KEY", multiple=True, help="Higher is better here.")
@step_key_option
@json_option
def compare(
    paths: tuple[Path, ...],
    patterns: tuple[str, ...],
    minimise: tuple[str, ...],
    maximise: tuple[str, ...],
    step_key: str | None,
    as_json: bool,
) -> None:
    """Compare runs: last and best values, and config differences.

    The best value is the lowest for a key named like a loss or an error, and otherwise the
    highest. The table says which; --min and --max change it.

    \b
    Examples:
      steptally compare runs/a runs/b
      steptally compare runs --key 'eval/*' --min eval/latency
    """
    runs = open_runs(paths, step_key)
    found = [
        (run, part, key, summary)
        for run in runs
        for part in parts_of(run)
        if patterns or part.stream != TRACE_STREAM
        for summaries in [summarise(part.run)]
        for key, summary in summaries.items()
        if summary.is_numeric and (patterns or not is_bookkeeping(key, summaries))
    ]
    for pattern in (*patterns, *minimise, *maximise):
        if not any(part.matches(key, pattern) for _, part, key, _ in found):
            raise no_such_key(pattern, (part.label(key) for _, part, key, _ in found))
    metrics: dict[str, dict[str, Any]] = {}
    for run, part, key, summary in found:
        if not patterns or any(part.matches(key, pattern) for pattern in patterns):
            goal = _goal(part, key, minimise, maximise)
            metric = metrics.setdefault(part.label(key), {"goal": goal, "runs": {}})
            metric["runs"][str(run.path)] = describe(summary, partial(_result, goal=goal))
    names = [str(run.path) for run in runs]
    differences = config_differences(dict(zip(names, map(flat_config, runs), strict=True)))
    if as_json:
        print_json({"runs": names, "metrics": metrics, "config": differences})
    else:
        _print(names, metrics, differences)


def _goal(part: Part, key: str, minimise: tuple[str, ...], maximise: tuple[str, ...]) -> str:
    for goal, patterns in (("min", minimise), ("max", maximise)):
        if any(part.matches(key, pattern) for pattern in patterns):
            return goal
    return "min" if _LOWER_IS_BETTER.search(key) else "max"


def _result(summary: KeySummary, goal: str) -> dict[str, Any]:
    best, step = (summary.lowest if goal == "min" else summary.highest) or (None, None)
    return {"last": summary.last, "last_step": summary.last_step, "best": best, "best_step": step}


def _print(
    names: list[str], metrics: dict[str, dict[str, Any]], differences: dict[str, dict[str, Any]]
) -> None:
    rows = [
        (f"{label} ({metric['goal']})", name, *_cells(result), *source(result))
        for label, metric in metrics.items()
        for name, result in metric["runs"].items()
    ]
    more = source_header(
        result for metric in metrics.values() for result in metric["runs"].values()
    )
    header = ("key (best is)", "run", "last", "at step", "best", "at step", *more)
    print_table(header, rows, labels=2)
    print_text()
    if not differences:
        print_text("The configs do not differ.")
        return
    settings = [
        (key, name, spell(values[name]) if name in values else "(not set)")
        for key, values in differences.items()
        for name in names
    ]
    print_table(("config", "run", "value"), settings, labels=3)


def _cells(result: dict[str, Any]) -> list[str]:
    best_step = "-" if result["best_step"] is None else format_value(result["best_step"])
    return [
        cell(result, "last"),
        format_value(result["last_step"]),
        cell(result, "best"),
        best_step,
    ]
