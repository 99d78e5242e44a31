"""The statistics that `std=`, `quantiles=` and `window=` ask for.

Nothing here changes in place, so a call that fails or is interrupted costs no earlier value.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptally.schema.layout import Row
from steptally.storage.aggregates import Moments, Options, combine, quantile_name
from steptally.storage.aggregates.arrays import Array, Weights, counted_parts, moments_of

Floats = NDArray[np.float64]

_RECENT = 8192
_MAX_EXACT = 10_000
_IGNORED_BITS = 53 - 8


class Sketch(NamedTuple):
    """Quantiles: exact for few values, and within 1% for any number, in bounded memory.

    Past the exact limit, values that share their first 8 significant bits go into one bucket, which
    keeps their count and their true extremes. So a bucket is under 0.8% wide, rewards that take
    only a few values stay exact, and so does a quantile that falls between two buckets.

    The buckets are in order. The `loose` values are in no bucket yet.
    """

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


class Spread(NamedTuple):
    """A running variance. It is measured from the first value, so a large mean costs no digits."""

    origin: float = 0.0
    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, values: Floats, weights: Floats) -> "Spread":
        origin = self.origin if self.weight else float(values[0])
        shifted, added = values - origin, weights.sum()
        mean = (shifted * weights).sum() / added
        weight, gap = self.weight + added, mean - self.mean
        squares = ((shifted - mean) ** 2 * weights).sum() + gap**2 * self.weight * (added / weight)
        return Spread(
            origin, float(weight), self.mean + gap * (added / weight), float(self.squares + squares)
        )


class Tally(NamedTuple):
    """One key's values of one step. With a window, it keeps the last that many as they are."""

    options: Options
    moments: Moments = Moments(0, 0, math.inf, -math.inf)
    spread: Spread = Spread()
    sketch: Sketch = Sketch()
    # Each has a row of values and a row of weights. `recent` joins `window` once it is long.
    window: Floats = np.empty((2, 0))
    recent: Floats = np.empty((2, 0))

    def save(self) -> list[Any]:
        return [[*self.moments], [*self.spread], [*self.sketch], self.last_values()]

    def restored(self, saved: list[Any]) -> "Tally":
        """Undo `save`, whose arrays have become lists."""
        moments, spread, (*floats, counts), window = saved
        loose, lows, highs = [np.array(each, float) for each in floats]
        sketch = Sketch(loose, lows, highs, np.array(counts, np.int64))
        return Tally(self.options, Moments(*moments), Spread(*spread), sketch, np.array(window))

    def add(self, values: Any, weights: Any) -> "Tally":
        if isinstance(values, list):
            values, weights = np.array(values), np.array(weights)
        tally = self
        for part in counted_parts(values, weights):
            tally = tally.add_part(*part)
        return tally

    def add_part(self, values: Array, weights: Weights) -> "Tally":
        options, moments, spread, sketch, *_ = self
        if options.window:
            added = np.array([values, np.full(len(values), weights)], float)
            longer = self._replace(recent=np.hstack([self.recent, added]))
            is_long = longer.recent.shape[1] > _RECENT
            return Tally(options, window=longer.last_values()) if is_long else longer
        if options.std:
            with np.errstate(all="ignore"):
                spread = spread.add(values.astype(float), np.full(len(values), weights, float))
        if options.quantiles:
            sketch = sketch.add(values.astype(float, copy=False))
        return Tally(options, combine([*moments, *moments_of(values, weights)]), spread, sketch)

    def statistics(self, earlier: bytes = b"") -> Row:
        """Return them by name. `earlier` has the window's older values, each with its weight."""
        if self.options.window:
            pairs = np.frombuffer(earlier).reshape(-1, 2).T
            values = self._replace(window=np.hstack([pairs, self.window])).last_values()
            return Tally(self.options._replace(window=None)).add(*values).statistics()
        found, wanted = self.moments.statistics(), self.options.quantiles
        if self.options.std:
            found["std"] = math.sqrt(self.spread.squares / self.spread.weight)
        if wanted:
            names = map(quantile_name, wanted)
            found.update(zip(names, self.sketch.quantiles(wanted), strict=True))
        return found

    def last_values(self) -> Floats:
        return np.hstack([self.window, self.recent])[:, -(self.options.window or 0) :].copy()
