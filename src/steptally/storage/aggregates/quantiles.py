"""Quantiles: exact for few values, and within 1% for any number, in bounded memory.

Past the exact limit, values that share their first 8 significant bits go into one bucket, which
keeps their count and their true extremes. So a bucket is under 0.8% wide, rewards that take only a
few values stay exact, and so does a quantile that falls between two buckets.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MAX_EXACT = 10_000
_IGNORED_BITS = 53 - 8


class Sketch(NamedTuple):
    """It never changes. The buckets are in order, and `loose` values are in none yet."""

    loose: Floats = np.empty(0)
    lows: Floats = np.empty(0)
    highs: Floats = np.empty(0)
    counts: NDArray[np.int64] = np.empty(0, np.int64)

    def add(self, values: Floats) -> "Sketch":
        loose = np.concatenate([self.loose, values])
        return self._with_bucketed(loose) if len(loose) > _MAX_EXACT else self._replace(loose=loose)

    def quantiles(self, wanted: tuple[float, ...]) -> list[float]:
        """Interpolate between neighbouring ranks, as `numpy.quantile` does."""
        if len(self.counts):
            _, lows, highs, counts = self._with_bucketed(self.loose)
        else:
            lows = highs = np.sort(self.loose)
            counts = np.ones(len(lows), np.int64)
        if math.isnan(highs[-1]):
            return [math.nan] * len(wanted)
        ends = counts.cumsum()

        def at_rank(rank: int) -> float:
            bucket = ends.searchsorted(rank, "right")
            share = 1 - (ends[bucket] - 1 - rank) / max(counts[bucket] - 1, 1)
            return _between(float(lows[bucket]), float(highs[bucket]), float(share))

        places = [quantile * (int(ends[-1]) - 1) for quantile in wanted]
        return [_between(at_rank(int(at)), at_rank(math.ceil(at)), at % 1) for at in places]

    def _with_bucketed(self, loose: Floats) -> "Sketch":
        loose = np.sort(loose + 0.0)  # -0.0 has other bits.
        added = _merge_neighbours(loose, loose, np.ones(len(loose), np.int64))
        both = [np.concatenate(pair) for pair in zip(self[1:], added[1:], strict=True)]
        order = both[0].argsort(kind="stable")
        return _merge_neighbours(*[column[order] for column in both])


def _merge_neighbours(lows: Floats, highs: Floats, counts: NDArray[np.int64]) -> Sketch:
    buckets = lows.view(np.int64) >> _IGNORED_BITS
    starts = np.flatnonzero(np.diff(buckets, prepend=buckets[:1] - 1))
    with np.errstate(invalid="ignore"):
        highs = np.maximum.reduceat(highs, starts)
    return Sketch(np.empty(0), lows[starts], highs, np.add.reduceat(counts, starts))


def _between(low: float, high: float, share: float) -> float:
    if math.isinf(low) or math.isinf(high):
        return low + high
    return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)
