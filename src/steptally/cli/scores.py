"""`compare --group-by`: each run's last points make its score, and a group's scores an interval."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from steptally.cli.groups import METHODS, Group
from steptally.cli.intervals import estimate
from steptally.cli.output import format_value, print_table, print_text, warn
from steptally.cli.seeds import as_track, describe_size, format_step
from steptally.cli.selection import Part
from steptally.cli.series import whole_series
from steptally.cli.shard_report import Fields

# A run that reaches less of the group's highest step has ended early.
_FULL_LENGTH = 0.9


def score(
    groups: list[Group],
    keys: Iterable[tuple[str, Part, str]],
    *,
    stat: str,
    last: int,
    last_run: bool,
) -> Fields:
    """Return the fields for JSON. `keys` has a run's name, its part and a key, run by run."""
    scores: dict[str, dict[str, Fields]] = defaultdict(dict)
    for (run, part), own in groupby(keys, lambda each: each[:2]):
        found = whole_series(part.run, [key for _, _, key in own], last_run=last_run)
        for key, series in found.items():
            _, values = as_track(series, run)
            scores[part.label(key)][run] = {
                "mean": float(values[-last:].mean()),
                "count": len(values[-last:]),
                "last_step": max(series[0]),
            }
    described = [
        {
            "name": group.name,
            "config": group.config,
            "runs": [str(run.path) for run in group.runs],
            "metrics": {
                key: _pool(group, key, runs, stat=stat, last=last)
                for key, by_run in scores.items()
                if (runs := group.own(by_run))
            },
        }
        for group in groups
    ]
    return {"stat": stat, "last": last, "groups": described}


def _pool(group: Group, key: str, runs: Mapping[str, Fields], *, stat: str, last: int) -> Fields:
    subject = f"{key} of {group.name}"
    describe_size(group, runs, subject)
    highest = max(run["last_step"] for run in runs.values())
    for name, run in runs.items():
        if np.isnan(run["mean"]):
            warn(f"{subject} is nan: not all of {name}'s last points are finite numbers.")
        if run["count"] < last:
            warn(f"{subject}: {name} has only {run['count']:,} of the {last:,} points.")
        if 0 <= run["last_step"] < _FULL_LENGTH * highest:
            at, others = format_step(run["last_step"]), format_step(highest)
            warn(f"{name} is scored at step {at}, and another of its group at {others}.")
    means = np.array([[run["mean"]] for run in runs.values()])
    # To drop a run that diverged would flatter its group.
    centre, band = estimate(np.full_like(means, np.nan) if np.isnan(means).any() else means, stat)
    low, high = [float(end[0]) for end in band] if band else (None, None)
    return {
        "size": len(runs),
        "value": float(centre[0]),
        "low": low,
        "high": high,
        "runs": dict(runs),
    }


def print_report(report: dict[str, Any]) -> None:
    rows = [
        (key, group["name"], *_cells(group["metrics"].get(key), len(group["runs"])))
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


def _cells(result: Fields | None, total: int) -> list[str]:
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
