"""The runs of a group as one curve with a band. Whatever is left out is said."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from steptally.cli.curves import Curve, Floats, as_floats, smooth
from steptally.cli.groups import Group
from steptally.cli.intervals import estimate
from steptally.cli.output import format_value, note, warn
from steptally.cli.series import Series

# Steps in order, each with one value.
Track = tuple[Floats, Floats]

_FEWEST_GRID_STEPS = 2000


def as_track(series: Series, subject: str) -> Track:
    """Several values at one step, as of rollouts, become their mean."""
    steps, values = map(as_floats, series)
    is_placed = ~np.isnan(steps)  # A `step_metric` may have no value for a point.
    steps, values = steps[is_placed], values[is_placed]
    distinct, places, counts = np.unique(steps, return_inverse=True, return_counts=True)
    if (np.diff(steps) < 0).any():
        warn(f"steps go back in {subject}, and all count. If it was restarted, pass --last-run.")
    return distinct, np.bincount(places, values, len(distinct)) / counts


def group_curve(
    group: Group,
    key: str,
    tracks: Mapping[str, Track],
    colour_index: int,
    *,
    stat: str,
    weight: float,
    log: bool,
) -> Curve:
    subject = f"{key} of {group.name}"
    finite = {}
    for run, (steps, values) in tracks.items():
        if (is_lost := np.isnan(values)).any():
            note(
                f"{subject}: {run} has no finite number at {is_lost.sum():,} of its steps, from "
                f"{format_step(steps[is_lost][0])}. They are left out."
            )
        if not is_lost.all():
            finite[run] = steps[~is_lost], smooth(values[~is_lost], weight)
    size = describe_size(group, finite, subject)
    grid = _shared_grid(finite, subject)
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


def describe_size(group: Group, tracks: Collection[str], subject: str) -> str:
    if absent := [str(run.path) for run in group.runs if str(run.path) not in tracks]:
        warn(f"{subject} leaves out {', '.join(absent)}, with no numbers for it.")
        size = f"{len(tracks)} of {len(group.runs)} runs"
    else:
        size = f"{len(tracks)} runs" if len(tracks) > 1 else "1 run"
    return size + (", no band" if len(tracks) == 1 else "")


def _shared_grid(tracks: Mapping[str, Track], subject: str) -> Floats:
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
        note(
            f"{subject}: {' and '.join(causes)}, so {len(logged) - len(shared):,} of "
            f"{len(logged):,} points are left out."
        )
    grid = np.unique(shared)
    # Each run has a value at each step, so without a limit the cost is the square of their number.
    limit = max(_FEWEST_GRID_STEPS, *(len(steps) for steps, _ in tracks.values()))
    chosen = np.linspace(0, len(grid) - 1, min(len(grid), limit)).round().astype(int)
    return np.asarray(grid[chosen])


def format_step(step: float) -> str:
    return f"{step:,.0f}" if step == int(step) else format_value(float(step))
