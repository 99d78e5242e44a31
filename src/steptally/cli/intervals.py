"""The centre of a few runs' values, with a 95% interval for it.

Nothing here is random. A bootstrap cannot leave the range of the values, and so covers the truth
only three times in four with three runs.
"""

import math
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from steptally.cli.curves import Floats

_LEVEL = 0.95
# With fewer runs, too little is left to judge by once the ends are set aside.
_FEWEST_FOR_MEDIAN, _FEWEST_FOR_IQM = 6, 8


class Estimate(NamedTuple):
    centre: Floats
    # None for a single run.
    band: tuple[Floats, Floats] | None


def estimate(values: Floats, stat: str) -> Estimate:
    """`values` has a line for each run, and a column for each thing to estimate."""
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
