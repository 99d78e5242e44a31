"""Prepare a reduced series for drawing: smoothing, and thinning that keeps spikes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Beyond this, the span of an axis and its margins would overflow.
_MAX_MAGNITUDE = 1e300
# From this many points a slice, a call for each slice is quicker than passes over them all.
_LONG_SLICE = 500
_SMOOTHED_AT_ONCE = 1 << 14  # They stay in the processor's cache.


@dataclass(frozen=True)
class Curve:
    name: str
    # The same run has the same colour in every panel.
    colour_index: int
    steps: Floats
    raw: Floats
    smoothed: Floats
    not_drawn: int
    # The low and high ends of an interval at each step.
    band: tuple[Floats, Floats] | None = None

    def extent(self, *, log: bool) -> Floats:
        """The values that the axis must cover. On a log scale, a band may run off its foot."""
        parts = [part for part in (self.smoothed, *(self.band or ())) if len(part)]
        values = np.array([end for part in parts for end in (part.min(), part.max())])
        return values.clip(min=values[:1] / 2) if log else values

    @property
    def legend(self) -> str:
        return self.name + (f" ({self.not_drawn:,} not drawn)" if self.not_drawn else "")


def make_curve(
    name: str, colour_index: int, series: tuple[Any, Any], weight: float, *, log: bool
) -> Curve:
    steps, values = series
    is_counted = isinstance(steps, np.ndarray) and steps.dtype.kind == "i"
    is_counted = is_counted and (abs(steps[:: max(len(steps) - 1, 1)].astype(float)) < 2**53).all()
    # A long series is not copied unless it must be. Whole steps stay integers until it is thinned.
    steps, count = steps if is_counted else as_floats(steps), len(steps)
    if not (is_counted and _are_modest(values) and (not log or values.min(initial=1) > 0)):
        values = as_floats(values)
        is_drawn = ~np.isnan(steps) & (values > (0 if log else -np.inf))
        steps, values = steps[is_drawn], values[is_drawn]
    return Curve(name, colour_index, steps, values, smooth(values, weight), count - len(steps))


def smooth(values: Floats, weight: float) -> Floats:
    """An exponential moving average, corrected so that it does not start from zero."""
    if not weight or not len(values):
        return values
    smoothed, carried = values.copy(), 0.0
    for start in range(0, len(values), _SMOOTHED_AT_ONCE):
        sums, reach = smoothed[start : start + _SMOOTHED_AT_ONCE], 1
        sums[0] += weight * carried
        # Each pass doubles the number of earlier values that a sum includes.
        while reach < len(sums) and weight**reach:
            sums[reach:] += weight**reach * sums[:-reach]
            reach *= 2
        carried = sums[-1]
        counts = np.arange(start + 1.0, start + len(sums) + 1)
        sums /= (1 - (weight**counts if weight**start else 0)) / (1 - weight)
    return smoothed


def thin(steps: Floats, values: Floats, buckets: int) -> tuple[Floats, Floats]:
    """Keep the first, lowest, highest and last point in each slice of the ordered steps."""
    if len(steps) <= 4 * buckets:
        return steps.astype(float), values
    starts = _slice_starts(steps, buckets)
    ends = np.append(starts[1:], len(steps))
    kept = [starts, ends - 1]
    if len(steps) > _LONG_SLICE * buckets:
        parts = map(values.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        kept += list(starts + np.array([(part.argmin(), part.argmax()) for part in parts]).T)
    else:
        for extreme in (np.minimum, np.maximum):
            found = np.flatnonzero(values == extreme.reduceat(values, starts).repeat(ends - starts))
            kept.append(found[found.searchsorted(starts)])
    indexes = _without_repeats(np.sort(np.concatenate(kept)))
    return steps[indexes].astype(float), values[indexes]


def thin_band(steps: Floats, band: tuple[Floats, Floats], buckets: int) -> tuple[Floats, ...]:
    """Return steps, lows and highs that enclose the band, with two points for each slice."""
    if len(steps) <= 2 * buckets:
        return steps, *band
    starts = _slice_starts(steps, buckets)
    ends = np.column_stack([starts, [*starts[1:] - 1, len(steps) - 1]]).ravel()
    lows, highs = np.minimum.reduceat(band[0], starts), np.maximum.reduceat(band[1], starts)
    return steps[ends], lows.repeat(2), highs.repeat(2)


def _slice_starts(steps: Floats, buckets: int) -> NDArray[np.intp]:
    edges = np.linspace(steps[0], steps[-1], buckets, endpoint=False)
    if steps.dtype != float:  # Or else all the steps would be converted, for the search.
        edges = np.append(steps[0], np.ceil(edges[1:]).astype(steps.dtype))
    return _without_repeats(np.searchsorted(steps, edges).clip(max=len(steps) - 1))


def _without_repeats(ordered: NDArray[np.intp]) -> NDArray[np.intp]:
    """`np.unique` would take longer than all the rest of a thinning."""
    return ordered.compress(np.append(True, ordered[1:] > ordered[:-1]))


def as_floats(values: list[Any] | NDArray[Any]) -> Floats:
    """What is not a finite number becomes NaN."""
    if not isinstance(values, np.ndarray) or values.dtype == object:
        return np.array(list(map(_as_float, values)), dtype=float)
    floats = values.astype(float, copy=False)
    return floats if _are_modest(floats) else np.where(abs(floats) < _MAX_MAGNITUDE, floats, np.nan)


def _are_modest(values: Any) -> bool:
    """Say, in one pass, whether these are floats whose squares add up to a finite number."""
    is_floats = isinstance(values, np.ndarray) and values.dtype == float
    return is_floats and math.isfinite(np.einsum("i,i", values, values))  # `dot` starts threads.


def _as_float(value: Any) -> float:
    is_number = isinstance(value, int | float) and abs(value) < _MAX_MAGNITUDE
    return float(value) if is_number else math.nan
