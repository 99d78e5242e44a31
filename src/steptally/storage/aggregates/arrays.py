"""The statistics that need numpy: those of arrays, and `std`, `quantiles` and `window`.

Nothing here changes in place, so a call that fails or is interrupted costs no earlier value.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steptally.core.records import Row
from steptally.storage.aggregates.moments import Moments
from steptally.storage.aggregates.options import Options, quantile_name
from steptally.storage.aggregates.quantiles import Floats, Sketch
from steptally.storage.values import as_numpy, check_number

Array = NDArray[Any]
Weights = Array | float  # One for each value, or one for all.

_CHUNK = 1 << 15  # Bounds the temporary arrays.


def read_numbers(given: Any, what: str) -> tuple[Array, Array | None]:
    """Return an array, a tensor or a list as numbers and, if some are masked, which are not."""
    if type(given) is np.ndarray and given.dtype.kind in "biuf":
        return given, None
    try:
        if isinstance(given, list | tuple) and given and hasattr(given[0], "detach"):
            given = [as_numpy(tensor) for tensor in given]
        array = as_numpy(given)
        if array.dtype.kind == "O":
            array = np.reshape([check_number(item, what) for item in array.flat], array.shape)
    except Exception as error:
        raise TypeError(f"{what!r} cannot be read as an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        found = "text" if array.dtype.kind in "SUT" else array.dtype
        raise TypeError(f"{what!r} needs numbers, not {found}")
    return array, ~np.ma.getmaskarray(given) if hasattr(given, "filled") else None


def read_weights(given: Any, shape: tuple[int, ...], key: str) -> Array:
    weights, unmasked = read_numbers(given, f"the weight of {key}")
    if weights.shape != shape and not weights.size == math.prod(shape) == 1:
        raise ValueError(
            f"the weight of {key!r} has the shape {weights.shape}, and its values have {shape}. "
            "Nothing was observed; pass one number, or a weight for each value."
        )
    weights = weights if unmasked is None else np.where(unmasked, weights, False)
    if (
        weights.dtype.kind in "if"
        and weights.size
        and not 0 <= weights.min() <= weights.max() < np.inf
    ):
        raise ValueError(f"each weight of {key!r} must be finite and not negative")
    return weights


def add_to_moments(moments: Moments, values: Array, weights: Weights) -> Moments:
    """There must be values, and no weight of 0."""
    lowest, highest = np.minimum.reduce(values).item() + 0, np.maximum.reduce(values).item() + 0
    if isinstance(weights, np.ndarray):
        weighted_sum = np.multiply(values, weights, dtype=float).sum()
        weight = float(weights.sum(dtype=float))
        weight = int(weight) if weight.is_integer() and weight < 2**53 else weight
    else:
        weighted_sum = np.add.reduce(values.astype(float, copy=False)) * weights
        weight = weights * len(values)
    return moments.merge(float(weighted_sum), weight, lowest, highest)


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
        return Spread(origin, weight, self.mean + gap * (added / weight), self.squares + squares)


class Tally(NamedTuple):
    """With a window, it keeps only that many values, and the rest is worked out from them."""

    options: Options
    moments: Moments = Moments()
    spread: Spread = Spread()
    sketch: Sketch = Sketch()
    window: Floats = np.empty((2, 0))  # The values, and their weights.

    @np.errstate(all="ignore")
    def add(self, values: Array, weights: Weights) -> "Tally":
        """Return itself if no value has any weight."""
        tally = self
        for start in range(0, len(values), _CHUNK):
            part, its_weights = values[start : start + _CHUNK], weights
            if isinstance(weights, np.ndarray):
                its_weights = weights[start : start + _CHUNK]
                is_mask, counted = weights.dtype == bool, its_weights.astype(bool, copy=False)
                part, its_weights = part[counted], 1 if is_mask else its_weights[counted]
            if len(part):
                tally = tally._add_part(part, its_weights)
        return tally

    @np.errstate(all="ignore")
    def statistics(self) -> Row:
        if self.options.window:
            return Tally(self.options._replace(window=None)).add(*self.window).statistics()
        found, wanted = self.moments.statistics(), self.options.quantiles
        if self.options.std:
            found["std"] = math.sqrt(self.spread.squares / self.spread.weight)
        if wanted:
            found.update(
                zip(map(quantile_name, wanted), self.sketch.quantiles(wanted), strict=True)
            )
        return found

    def _add_part(self, values: Array, weights: Weights) -> "Tally":
        options, moments, spread, sketch, window = self
        if options.window:
            added = np.array([values, np.full(len(values), weights)], float)
            return self._replace(window=np.hstack([window, added])[:, -options.window :].copy())
        if options.std:
            spread = spread.add(values.astype(float), np.full(len(values), weights, float))
        if options.quantiles:
            sketch = sketch.add(values.astype(float, copy=False))
        return Tally(options, add_to_moments(moments, values, weights), spread, sketch, window)
