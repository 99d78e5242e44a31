"""Arrays, tensors and lists that are observed, and their weights."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptally.storage.aggregates import Moments
from steptally.storage.values import as_numpy, check_number

Array = NDArray[Any]
Weights = Array | float  # One for each value, or one for all.

_PART_VALUES = 1 << 15  # Bounds the temporary arrays. As in core/c/observe.c.


def read_numbers(given: Any, what: str) -> tuple[Array, Array | None]:
    """Return an array, a tensor or a list as numbers and, if some are masked, which are not."""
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
        if not isinstance(weights, int | float):
            its_weights = weights[start : start + _PART_VALUES]
            is_mask, counted = its_weights.dtype == bool, its_weights.astype(bool, copy=False)
            part, its_weights = part[counted], 1 if is_mask else its_weights[counted]
        if len(part):
            yield part, its_weights


def moments_of(values: Array, weights: Weights) -> Moments:
    """Sum from the first value to the last, as the core does, so that both round alike."""
    with np.errstate(all="ignore"):
        if isinstance(weights, np.ndarray):
            weighted_sum = np.multiply(values, weights, dtype=float).cumsum()[-1]
            weight = float(weights.cumsum(dtype=float)[-1])
            weight = int(weight) if weight.is_integer() and weight < 2**53 else weight
        else:
            weighted_sum, weight = values.cumsum(dtype=float)[-1] * weights, weights * len(values)
    # Adding makes a bool a number, and -0.0 zero.
    return Moments(float(weighted_sum), weight, values.min().item() + 0, values.max().item() + 0)
