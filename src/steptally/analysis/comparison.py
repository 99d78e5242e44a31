"""Runs side by side: each key's last and best values, the settings that differ, and a ranking."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from steptally.analysis.keys import fold, goal_of, is_bookkeeping
from steptally.analysis.selection import Part, QueryError, choose_parts, no_such_key
from steptally.analysis.summary import Fields, KeySummary, describe, summarise
from steptally.reading.pooling import is_number
from steptally.reading.reader import RunReader
from steptally.reading.settings import config_differences, flat_config
from steptally.reading.status import status_of


@dataclass
class Comparison:
    # Each run's status, by its name.
    statuses: dict[str, str]
    # For each setting that differs, its value in the runs that have it.
    config: dict[str, Fields]
    notes: list[str]
    # By label: the key's goal, and its fields in each run.
    metrics: dict[str, Fields] = field(default_factory=dict)
    # The labels for which another line can stand, such as the minimum of an aggregate.
    folded: set[str] = field(default_factory=set)
    # Each histogram's label, its run, its last step, and the fields of its minimum and maximum.
    histograms: list[tuple[str, str, float, list[Fields | None]]] = field(default_factory=list)
    # Where each of the metrics came from: a run's name, its part and a key.
    sources: list[tuple[str, Part, str]] = field(default_factory=list)


def compare_runs(
    runs: list[RunReader],
    patterns: Sequence[str] = (),
    *,
    stream: str | None = None,
    minimise: Sequence[str] = (),
    maximise: Sequence[str] = (),
    show_all: bool = False,
    sort: str | None = None,
    last_run: bool = False,
) -> Comparison:
    """With `sort`, the runs are ordered by that key's last value, the best first."""
    sorts = [sort] if sort else []
    parts, notes = choose_parts(runs, patterns and [*patterns, *sorts], stream, last_run=last_run)
    differences = config_differences({str(run.path): flat_config(run) for run in runs})
    statuses = {str(run.path): status_of(run.writers).status for run in runs}
    result = Comparison(statuses, differences, notes)
    is_brief = not (patterns or show_all)
    found: list[tuple[str, Part, str, KeySummary]] = []
    for run, part in parts:
        summaries, more_notes = summarise(part.run)
        notes += more_notes
        folds = fold(summaries if is_brief else ())
        for key, summary in summaries.items():
            is_asked_for = any(part.matches(key, pattern) for pattern in sorts)
            is_routine = is_brief and is_bookkeeping(key, summaries)
            if summary.is_numeric and (is_asked_for or not is_routine):
                found.append((run, part, key, summary))
            if key in folds.hidden and not is_asked_for:
                result.folded.add(part.label(key))
        for key, name in folds.histograms.items():
            ends = [summaries.get(f"{name}/{end}") for end in ("min", "max")]
            described = [
                describe(end, partial(last_and_best, goal=None)) if end else None for end in ends
            ]
            result.histograms.append((part.label(name), run, summaries[key].last_step, described))
    for pattern in (*patterns, *minimise, *maximise, *sorts):
        if not any(part.matches(key, pattern) for _, part, key, _ in found):
            raise no_such_key(pattern, (part.label(key) for _, part, key, _ in found))

    asked = {"min": minimise, "max": maximise}
    for run, part, key, summary in found:
        if patterns and not any(part.matches(key, pattern) for pattern in (*patterns, *sorts)):
            continue
        goal = next((g for g in asked if any(part.matches(key, p) for p in asked[g])), goal_of(key))
        head = {"goal": goal or "max", "is_goal_known": bool(goal), "runs": {}}
        metric = result.metrics.setdefault(part.label(key), head)
        metric["runs"][run] = describe(summary, partial(last_and_best, goal=goal))
        result.sources.append((run, part, key))
    if sort:
        _sort(result, sort)
    return result


def last_and_best(summary: KeySummary, goal: str | None) -> Fields:
    result = {"last": summary.last, "last_step": summary.last_step}
    extremes = {"best": summary.lowest if goal == "min" else summary.highest}
    if goal is None:
        extremes["lowest"] = summary.lowest
    for name, extreme in extremes.items():
        result[name], result[f"{name}_step"] = extreme or (None, None)
    return result


def _sort(result: Comparison, pattern: str) -> None:
    """Order the runs in place. Those whose last value is NaN or missing come last."""
    labels = {
        part.label(key): None for _, part, key in result.sources if part.matches(key, pattern)
    }
    if pattern not in labels and len(labels) > 1:
        raise QueryError(f"--sort takes one key, and {pattern!r} fits {', '.join(labels)}.")
    label = pattern if pattern in labels else next(iter(labels))
    metric = result.metrics[label]
    if not metric["is_goal_known"]:
        raise QueryError(
            f"the name {label!r} does not tell whether lower or higher is better. "
            f"Add --min {label} or --max {label}."
        )

    def rank(run: str) -> tuple[bool, float]:
        last = metric["runs"].get(run, {}).get("last")
        if not is_number(last) or last != last:
            return True, 0
        return False, last if metric["goal"] == "min" else -last

    order = sorted(result.statuses, key=rank)
    result.statuses = {run: result.statuses[run] for run in order}
    result.metrics = {label: metric} | result.metrics
    for each in result.metrics.values():
        each["runs"] = {run: each["runs"][run] for run in order if run in each["runs"]}
