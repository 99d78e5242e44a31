"""The runs of a group as one curve with a band, or one score with an interval.

Each function adds to `notes` whatever it leaves out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from steptally.analysis.curves import Curve, Floats, as_floats, smooth
from steptally.analysis.groups import Group, format_step
from steptally.analysis.selection import Part
from steptally.analysis.series import Reduced, read_series
from steptally.analysis.summary import Fields

# Steps in order, each with one value.
Track = tuple[Floats, Floats]

_FEWEST_GRID_STEPS = 2000
# A run that reaches less of the group's highest step has ended early.
_FULL_LENGTH = 0.9
_LEVEL = 0.95
# With fewer runs, too little is left to judge by once the ends are set aside.
_FEWEST_FOR_MEDIAN, _FEWEST_FOR_IQM = 6, 8


def as_tracks(by_run: Mapping[str, Reduced], key: str, notes: list[str]) -> dict[str, Track]:
    tracks = {}
    for run, reduced in by_run.items():
        if reduced.whole is None:
            notes.append(f"{key} has no one value for the shards of {run}.")
            continue
        steps, values = map(as_floats, reduced.whole)
        if (is_placed := ~np.isnan(steps)).any():  # A `step_metric` may have no value for a point.
            tracks[run] = steps[is_placed], values[is_placed]
    return tracks


def group_curve(
    group: Group,
    key: str,
    tracks: Mapping[str, Track],
    colour_index: int,
    notes: list[str],
    *,
    stat: str,
    weight: float,
    log: bool,
) -> Curve:
    subject = f"{key} of {group.name}"
    finite = {}
    for run, (steps, values) in tracks.items():
        if (is_lost := np.isnan(values)).any():
            notes.append(
                f"{subject}: {run} has no finite number at {is_lost.sum():,} of its steps, from "
                f"{format_step(steps[is_lost][0])}. They are left out."
            )
        if not is_lost.all():
            finite[run] = steps[~is_lost], smooth(values[~is_lost], weight)
    size = _describe_size(group, finite, subject, notes)
    grid = _shared_grid(finite, subject, notes)
    curve = Curve(f"{group.name} ({size})", colour_index, grid, grid, grid, 0)
    if not len(grid):
        return curve
    centre, band = estimate(np.array([np.interp(grid, *track) for track in finite.values()]), stat)
    # Zeros must count in the centre even on a log scale.
    is_drawn = centre > 0 if log else np.full(len(grid), True)
    for steps, values in map(tracks.__getitem__, finite):
        is_drawn &= np.interp(grid, steps, np.isnan(values)) == 0  # No value is made up for a NaN.
    centre = centre[is_drawn]
    return replace(
        curve,
        steps=grid[is_drawn],
        raw=centre,
        smoothed=centre,
        not_drawn=int((~is_drawn).sum()),
        band=band and (band[0][is_drawn], band[1][is_drawn]),
    )


def _describe_size(group: Group, tracks: Collection[str], subject: str, notes: list[str]) -> str:
    if absent := [str(run.path) for run in group.runs if str(run.path) not in tracks]:
        notes.append(f"{subject} leaves out {', '.join(absent)}, with no numbers for it.")
        size = f"{len(tracks)} of {len(group.runs)} runs"
    else:
        size = f"{len(tracks)} runs" if len(tracks) > 1 else "1 run"
    return size + (", no band" if len(tracks) == 1 else "")


def _shared_grid(tracks: Mapping[str, Track], subject: str, notes: list[str]) -> Floats:
    """Return the steps that any run logged, within the range that all of them cover."""
    if not tracks:
        return np.empty(0)
    first = max(tracks, key=lambda run: tracks[run][0][0])
    last = min(tracks, key=lambda run: tracks[run][0][-1])
    start, end = tracks[first][0][0], tracks[last][0][-1]
    logged = np.concatenate([steps for steps, _ in tracks.values()])
    shared = logged[(start <= logged) & (logged <= end)]
    if len(shared) < len(logged):
        causes = [f"{first} starts at step {format_step(start)}"] if start > logged.min() else []
        causes += [f"{last} ends at step {format_step(end)}"] if end < logged.max() else []
        notes.append(
            f"{subject}: {' and '.join(causes)}, so {len(logged) - len(shared):,} of "
            f"{len(logged):,} points are left out."
        )
    grid = np.unique(shared)
    # Each run has a value at each step, so without a limit the cost is the square of their number.
    limit = max(_FEWEST_GRID_STEPS, *(len(steps) for steps, _ in tracks.values()))
    chosen = np.linspace(0, len(grid) - 1, min(len(grid), limit)).round().astype(int)
    return np.asarray(grid[chosen])


def score(
    groups: list[Group],
    keys: Iterable[tuple[str, Part, str]],
    notes: list[str],
    *,
    stat: str,
    last: int,
    last_run: bool,
) -> Fields:
    """Score each run by the mean of its last points, and each group by its runs' scores.

    `keys` has a run's name, its part and a key, run by run.
    """
    scores: dict[str, dict[str, Fields]] = defaultdict(dict)
    for (run, part), own in groupby(keys, lambda each: each[:2]):
        found = read_series(part.run, [key for _, _, key in own], last_run=last_run)
        for key, reduced in found.items():
            notes += reduced.notes
            if (track := as_tracks({run: reduced}, key, notes).get(run)) and reduced.whole:
                values, end = track[1][-last:], np.array(reduced.whole[0][-1:]).item()
                result = {"mean": float(values.mean()), "count": len(values), "last_step": end}
                scores[part.label(key)][run] = result
    described = [
        {
            "name": group.name,
            "config": group.config,
            "runs": [str(run.path) for run in group.runs],
            "metrics": {
                key: _pool(group, key, runs, notes, stat=stat, last=last)
                for key, by_run in scores.items()
                if (runs := group.own(by_run))
            },
        }
        for group in groups
    ]
    return {"stat": stat, "last": last, "groups": described}


def _pool(
    group: Group, key: str, runs: Mapping[str, Fields], notes: list[str], *, stat: str, last: int
) -> Fields:
    subject = f"{key} of {group.name}"
    _describe_size(group, runs, subject, notes)
    highest = max(run["last_step"] for run in runs.values())
    for name, run in runs.items():
        if np.isnan(run["mean"]):
            notes.append(f"{subject} is nan: not all of {name}'s last points are finite numbers.")
        if run["count"] < last:
            notes.append(f"{subject}: {name} has only {run['count']:,} of the {last:,} points.")
        if 0 <= run["last_step"] < _FULL_LENGTH * highest:
            at, others = format_step(run["last_step"]), format_step(highest)
            notes.append(f"{name} is scored at step {at}, and another of its group at {others}.")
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


class Estimate(NamedTuple):
    centre: Floats
    # None for a single run.
    band: tuple[Floats, Floats] | None


def estimate(values: Floats, stat: str) -> Estimate:
    """Return the centre and 95% interval of each column of `values`, which has a line a run.

    It is no bootstrap, which with three runs covers the truth only three times in four.

    The percentage of intervals that held the true value, in 40,000 simulated groups each of
    3, 5 and 10 runs:

        The runs' values             mean       iqm        median
        Normal                       95 95 95   95 98 94   95 96 98
        Log-normal, sigma 0.75       89 88 89   94 98 94   94 96 98
        One in five fails outright   75 70 88   96 98 96   96 97 98
    """
    if len(values) == 1:
        return Estimate(values[0], None)
    method, fewest = _METHODS[stat]
    ordered = np.sort(values, axis=0)
    centre, low, high = method(ordered)
    if len(values) < fewest:
        _, mean_low, mean_high = _trimmed_mean(ordered, 0)
        low, high = np.minimum(low, mean_low), np.maximum(high, mean_high)
    return Estimate(centre, (low, high))


def _trimmed_mean(ordered: Floats, cut: int) -> tuple[Floats, Floats, Floats]:
    """Yuen's interval, which is Student's where nothing is cut."""
    kept = ordered[cut : len(ordered) - cut]
    count, lowest = len(kept), kept[0]
    # From the lowest, so that equal values have exactly their own mean, and no spread.
    winsorised = ordered.clip(lowest, kept[-1]) - lowest
    root_of_squares = np.hypot.reduce(winsorised - winsorised.mean(axis=0), axis=0)
    reach = t_quantile(count - 1) * root_of_squares / math.sqrt(count * (count - 1))
    centre = lowest + (kept - lowest).mean(axis=0)
    return centre, centre - reach, centre + reach


def _median(ordered: Floats) -> tuple[Floats, Floats, Floats]:
    """The sign test's interval: each value is below the true median with a chance of a half."""
    count = len(ordered)
    tails = accumulate(math.comb(count, below) / 2**count for below in range(count // 2))
    cut = max(0, sum(2 * tail <= 1 - _LEVEL for tail in tails) - 1)
    return np.median(ordered, axis=0), ordered[cut], ordered[-1 - cut]


@cache
def t_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(a), the density of a is proportional to cos(a)^(freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 100_001)
    areas = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_LEVEL * areas[-1], areas, edges[1:]))


_METHODS: dict[str, tuple[Callable[[Floats], tuple[Floats, Floats, Floats]], int]] = {
    "mean": (lambda ordered: _trimmed_mean(ordered, 0), 0),
    "iqm": (lambda ordered: _trimmed_mean(ordered, len(ordered) // 4), _FEWEST_FOR_IQM),
    "median": (_median, _FEWEST_FOR_MEDIAN),
}
