"""The statistics that `std=`, `quantiles=` and `window=` ask for.

Nothing here changes in place, so a call that fails or is interrupted costs no earlier value.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptally import core
from steptally.schema.layout import Row
from steptally.storage.aggregates import Moments, Options, combine, quantile_name
from steptally.storage.aggregates.arrays import (
    Array,
    Weights,
    counted_parts,
    deviations_of,
    moments_of,
)

Floats = NDArray[np.float64]

_RECENT = 8192
_MAX_EXACT = 10_000
_IGNORED_BITS = 53 - 8
_BUCKET = np.dtype([("low", float), ("high", float), ("count", np.int64)])  # As in the core.


class Sketch(NamedTuple):
    """Quantiles: exact for few values, and within 1% for any number, in bounded memory.

    Past the exact limit, values that share their first 8 significant bits go into one bucket, which
    keeps their count and their true extremes. So a bucket is under 0.8% wide, rewards that take
    only a few values stay exact, and so does a quantile that falls between two buckets.
    Memory then depends only on the values' range: 3 KB for each doubling that they span.

    The buckets are packed, and in order. The `loose` values are in no bucket yet.
    """

    loose: Floats = np.empty(0)
    buckets: bytes = b""

    def save(self) -> list[Array]:
        buckets = np.frombuffer(self.buckets, _BUCKET)
        return [self.loose, *[buckets[name].copy() for name in _BUCKET.names or ()]]

    @classmethod
    def restored(cls, loose: list[float], *columns: list[float]) -> "Sketch":
        buckets = np.array(list(zip(*columns, strict=True)), _BUCKET)
        return cls(np.array(loose, float), buckets.tobytes())

    def add(self, values: Array) -> "Sketch":
        loose = np.concatenate([self.loose, values]) if len(self.loose) else values
        if len(loose) > _MAX_EXACT:
            return Sketch(buckets=_filled(self.buckets, np.ascontiguousarray(loose, float)))
        return Sketch(loose.astype(float), self.buckets)  # A copy: the caller may change its own.

    def quantiles(self, wanted: tuple[float, ...]) -> list[float]:
        """Interpolate between neighbouring ranks, as `numpy.quantile` does."""
        at_rank: Callable[[int], float]
        if self.buckets:
            buckets = np.frombuffer(_filled(self.buckets, self.loose), _BUCKET)
            ends = buckets["count"].cumsum()
            count, highest, at_rank = (
                int(ends[-1]),
                buckets["high"][-1],
                partial(_at, buckets, ends),
            )
        else:
            values = np.sort(self.loose)
            count, highest, at_rank = len(values), values[-1], values.item
        if math.isnan(highest):
            return [math.nan] * len(wanted)
        places = [quantile * (count - 1) for quantile in wanted]
        return [_between(at_rank(int(at)), at_rank(math.ceil(at)), at % 1) for at in places]


def _filled(buckets: bytes, loose: Floats) -> bytes:
    """Return the buckets with the loose values in them."""
    if filled := core.fill_buckets(buckets, loose):
        return filled
    values = np.sort(loose + 0.0)  # -0.0 has other bits.
    added = _merge_neighbours(values, values, np.ones(len(values), np.int64))
    both = np.frombuffer(buckets + added, _BUCKET)
    order = both["low"].argsort(kind="stable")
    return _merge_neighbours(both["low"][order], both["high"][order], both["count"][order])


def _merge_neighbours(lows: Floats, highs: Floats, counts: NDArray[np.int64]) -> bytes:
    bits = lows.view(np.int64) >> _IGNORED_BITS
    starts = np.flatnonzero(np.diff(bits, prepend=bits[:1] - 1))
    merged = np.empty(len(starts), _BUCKET)
    merged["low"], merged["count"] = lows[starts], np.add.reduceat(counts, starts)
    with np.errstate(invalid="ignore"):
        merged["high"] = np.maximum.reduceat(highs, starts)
    return merged.tobytes()


def _at(buckets: Array, ends: Array, rank: int) -> float:
    """Return the value of that rank, as if each bucket's values were evenly spread."""
    index = ends.searchsorted(rank, "right")
    low, high, count = buckets.item(index)
    return _between(low, high, 1 - (ends.item(index) - 1 - rank) / max(count - 1, 1))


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

    def add(self, values: Array, weights: Weights, added: float) -> "Spread":
        """`added` is the values' whole weight."""
        origin = self.origin if self.weight else float(values[0])
        mean, squares = deviations_of(values, weights, origin)
        weight, gap = self.weight + added, mean - self.mean
        squares += gap * gap * self.weight * (added / weight)
        return Spread(origin, weight, self.mean + gap * (added / weight), self.squares + squares)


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
        return [[*self.moments], [*self.spread], self.sketch.save(), self.last_values()]

    def restored(self, saved: list[Any]) -> "Tally":
        """Undo `save`, whose arrays have become lists."""
        moments, spread, columns, window = saved
        sketch = Sketch.restored(*columns)
        return Tally(self.options, Moments(*moments), Spread(*spread), sketch, np.array(window))

    def add(self, values: Any, weights: Any) -> "Tally":
        if isinstance(values, list):
            values, weights = np.array(values), np.array(weights)
        tally = self
        for part in counted_parts(values, weights):
            tally = tally.add_part(*part)
        return tally

    def add_packed(self, floats: bytearray) -> "Tally":
        return self.add(np.frombuffer(floats), 1) if floats else self

    def add_part(self, values: Array, weights: Weights) -> "Tally":
        options, moments, spread, sketch, *_ = self
        if options.window:
            added = np.array([values, np.full(len(values), weights)], float)
            longer = self._replace(recent=np.hstack([self.recent, added]))
            is_long = longer.recent.shape[1] > _RECENT
            return Tally(options, window=longer.last_values()) if is_long else longer
        more = moments_of(values, weights)
        if options.std:
            spread = spread.add(values, weights, more.weight)
        if options.quantiles:
            sketch = sketch.add(values)
        return Tally(options, combine([*moments, *more]), spread, sketch)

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
