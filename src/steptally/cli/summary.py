"""Sum up every key of a run in one pass, without holding its points."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from steptally.layout import STEP
from steptally.reading import Run
from steptally.reading.records import Step
from steptally.reading.run import NOT_METRICS

_TUNE_KEYS = frozenset(
    {"timestamp", "time_this_iter_s", "time_total_s", "time_since_restore", "done", "pid"}
    | {"iterations_since_restore", "timesteps_since_restore", "should_checkpoint"}
)
_HISTOGRAM_TOTALS = frozenset({"min", "max", "sum", "nan", "posinf", "neginf"})


@dataclass(slots=True)
class KeySummary:
    count: int = 0
    last: Any = None
    last_step: Step = 0
    is_numeric: bool = False
    # Each is a value and the first step that had it. NaN is neither.
    lowest: tuple[float, Step] | None = None
    highest: tuple[float, Step] | None = None


def summarise(run: Run) -> dict[str, KeySummary]:
    summaries: dict[str, KeySummary] = {}
    for row in run.rows():
        step = row[STEP]
        for key, value in row.items():
            if value is None or key in NOT_METRICS:
                continue
            summary = summaries.get(key) or summaries.setdefault(key, KeySummary())
            summary.count += 1
            summary.last, summary.last_step = value, step
            if isinstance(value, int | float):
                summary.is_numeric = True
                if value != value:
                    continue
                if summary.lowest is None or value < summary.lowest[0]:
                    summary.lowest = value, step
                if summary.highest is None or value > summary.highest[0]:
                    summary.highest = value, step
    return summaries


def is_bookkeeping(key: str, keys: Container[str]) -> bool:
    """Is it a histogram's total, or something that Ray Tune adds to every row?"""
    group, _, name = key.rpartition("/")
    if name in _HISTOGRAM_TOTALS and f"{group}/edges" in keys:
        return True
    return "trial_id" in keys and (key in _TUNE_KEYS or key.startswith("config/"))
