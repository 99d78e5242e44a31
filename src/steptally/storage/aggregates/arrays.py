"""Arrays, tensors and lists that are observed, and their weights."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptally import core
from steptally.storage.aggregates import Moments
from steptally.storage.values import as_numpy, check_number

Array = NDArray[Any]
Weights = Array | float  # One for each value, or one for all.

_PART_VALUES = 1 << 15  # Bounds the temporary arrays. As in core/c/statistics.c.
_LANES = 8


def read_numbers(given: Any, what: str) -> tuple[Array, Array | None]:
    """Return an array, a tensor or a list as numbers and, if some are masked, which are not."""
    if type(given) is np.ndarray and given.dtype.kind in "biuf" and given.itemsize <= 8:
        return given, None
    try:
        array = _as_array(given, what)
    except Exception as error:
        raise TypeError(f"{what} cannot be read as an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        found = "text" if array.dtype.kind in "SUT" else array.dtype
        raise TypeError(f"{what} must be numbers, not {found}")
    unmasked = ~np.ma.getmaskarray(array) if hasattr(array, "filled") else None
    return np.asarray(array, float if array.itemsize > 8 else None), unmasked


def _as_array(given: Any, what: str) -> Any:
    if isinstance(given, Sequence) and not isinstance(given, str | bytes):
        if all(issubclass(kind, int | float | np.generic) for kind in set(map(type, given))):
            given = np.asarray(given)
        else:
            items = [_as_array(item, what) for item in given]
            return (np.ma.stack if any(hasattr(i, "filled") for i in items) else np.stack)(items)
    array = given if hasattr(given, "filled") else as_numpy(given)
    if array.dtype.kind == "O":
        return np.reshape([check_number(item, what) for item in array.flat], array.shape)
    return array


def flat(array: Array) -> Any:
    """Return something to slice, with no copy of the whole."""
    return (
        array.flat if array.size > _PART_VALUES and not array.flags.c_contiguous else array.ravel()
    )


def read_weights(given: Any, shape: tuple[int, ...], key: str) -> Array:
    weights, unmasked = read_numbers(given, f"the weight of {key!r}")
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


def counted_parts(values: Array, weights: Weights) -> Iterator[tuple[Array, Weights]]:
    """Yield the values that have a weight, with that, in parts of a bounded size."""
    for start in range(0, len(values), _PART_VALUES):
        part = values[start : start + _PART_VALUES]
        its_weights: Any = weights
        if not isinstance(weights, (int, float)):
            part, its_weights = _counted(part, weights[start : start + _PART_VALUES])
        if len(part):
            yield part, its_weights


def _counted(values: Array, weights: Array) -> tuple[Array, Weights]:
    if weights.dtype.kind == "b":
        kept = core.masked_floats(values, weights)
        return values[weights] if kept is None else np.frombuffer(kept), 1
    counted = weights.astype(bool)
    return values[counted], weights[counted]


def packed_floats(values: Array, weights: Weights) -> bytes | None:
    """Return the values that count as doubles, if they are one part of floats of weight 1."""
    if len(values) > _PART_VALUES or values.dtype.kind != "f":
        return None
    if isinstance(weights, np.ndarray) and weights.dtype.kind == "b":
        values, weights = _counted(values, weights)
    return np.asarray(values, float).tobytes() if type(weights) is int and weights == 1 else None


def moments_of(values: Array, weights: Weights) -> Moments:
    """Add up in the core's order, so that both round alike."""
    if isinstance(weights, np.ndarray):
        with np.errstate(all="ignore"):
            weighted_sum = float(np.multiply(values, weights, dtype=float).cumsum()[-1])
            weight = float(weights.cumsum(dtype=float)[-1])
        weight = int(weight) if weight.is_integer() and weight < 2**53 else weight
        return Moments(weighted_sum, weight, *_extremes(values))
    found = core.array_moments(values) or (_sum(values), len(values), *_extremes(values))
    total, count, lowest, highest = found
    return Moments(total * weights, count * weights, lowest, highest)


def deviations_of(values: Array, weights: Weights, origin: float) -> tuple[float, float]:
    """Return the mean, as measured from `origin`, and the weighted sum of squares around it."""
    if not isinstance(weights, np.ndarray) and (found := core.deviations(values, origin)):
        return found[0], found[1] * weights
    with np.errstate(all="ignore"):
        shifted = values.astype(float) - origin
        if isinstance(weights, np.ndarray):
            mean = float((shifted * weights).sum() / weights.sum(dtype=float))
            return mean, float(((shifted - mean) ** 2 * weights).sum())
        mean = _sum(shifted) / len(values)
        return mean, _sum((shifted - mean) ** 2) * weights


def _sum(values: Array) -> float:
    """Add up every eighth value in a lane of its own, and then the lanes, as the core does."""
    lanes = np.zeros((math.ceil(len(values) / _LANES), _LANES))
    lanes.ravel()[: len(values)] = values
    with np.errstate(all="ignore"):
        return float(lanes.cumsum(axis=0)[-1].cumsum()[-1])


def _extremes(values: Array) -> tuple[float, float]:
    """Adding makes a bool a number, and -0.0 zero."""
    return values.min().item() + 0, values.max().item() + 0
