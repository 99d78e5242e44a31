"""Prepare a series for drawing: order, smoothing, and thinning that keeps spikes."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Beyond this, the span of an axis and its margins would overflow.
_MAX_MAGNITUDE = 1e300


@dataclass(frozen=True)
class Curve:
    name: str
    # The same run has the same colour in every panel.
    colour_index: int
    steps: Floats
    raw: Floats
    smoothed: Floats
    not_drawn: int

    @property
    def legend(self) -> str:
        return self.name + (f" ({self.not_drawn:,} not drawn)" if self.not_drawn else "")


def make_curve(
    name: str, colour_index: int, series: tuple[list[Any], list[Any]], weight: float, *, log: bool
) -> Curve:
    steps, values = (np.array(list(map(_as_float, part)), dtype=float) for part in series)
    is_drawn = (abs(values) < _MAX_MAGNITUDE) & (abs(steps) < _MAX_MAGNITUDE)
    if log:
        is_drawn &= values > 0
    steps, values = steps[is_drawn], values[is_drawn]
    order = np.argsort(steps, kind="stable")  # A late result belongs at its own step.
    steps, values = steps[order], values[order]
    return Curve(name, colour_index, steps, values, smooth(values, weight), int((~is_drawn).sum()))


def smooth(values: Floats, weight: float) -> Floats:
    """An exponential moving average, corrected so that it does not start from zero."""
    if not weight or not len(values):
        return values
    sums = accumulate(values.tolist(), lambda total, value: total * weight + value)
    weights = (1 - weight ** np.arange(1.0, len(values) + 1)) / (1 - weight)
    return np.asarray(np.fromiter(sums, float, len(values)) / weights)


def thin(steps: Floats, values: Floats, buckets: int) -> tuple[Floats, Floats]:
    """Keep the first, lowest, highest and last point in each slice of the ordered steps."""
    if len(steps) <= 4 * buckets:
        return steps, values
    starts = np.searchsorted(steps, np.linspace(steps[0], steps[-1], buckets, endpoint=False))
    kept = set()
    for start, end in pairwise([*np.unique(starts).tolist(), len(steps)]):
        part = values[start:end]
        kept |= {start, start + int(part.argmin()), start + int(part.argmax()), end - 1}
    indexes = sorted(kept)
    return steps[indexes], values[indexes]


def _as_float(value: Any) -> float:
    is_number = isinstance(value, int | float) and abs(value) < _MAX_MAGNITUDE
    return float(value) if is_number else math.nan
