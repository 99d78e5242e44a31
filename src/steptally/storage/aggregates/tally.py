"""`std`, `quantiles` and `window`.

Nothing here changes in place, so a call that fails or is interrupted costs no earlier value.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from steptally.schema.layout import Row
from steptally.storage.aggregates.arrays import Array, Weights, counted_parts, moments_of
from steptally.storage.aggregates.moments import Moments, combine
from steptally.storage.aggregates.options import Options, quantile_name
from steptally.storage.aggregates.quantiles import Floats, Sketch

_RECENT = 8192


class Spread(NamedTuple):
    """Measured from the first value, so that a large mean costs no digits."""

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
    # Each has a row of values, and one of their weights. Only once `recent` is long is it joined.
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
        """`earlier` has the window's values from before this step, each followed by its weight."""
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
