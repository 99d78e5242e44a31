"""Binning."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Edges = NDArray[np.float64]


def bin_values(array: ArrayLike, bins: Any, max_bins: int | None) -> tuple[Any, ...]:
    """Return the recipe of the binned values. Those outside given edges are in no bin."""
    values = np.asarray(array, np.float64).ravel()
    is_finite = np.isfinite(values)
    finite, others = values if is_finite.all() else values[is_finite], values[~is_finite]
    with np.errstate(all="ignore"):
        counts, edges = _bin(finite, bins, max_bins)
        fields = {
            "edges": edges.tolist(),
            "counts": counts.tolist(),
            "min": float(finite.min()) if finite.size else None,
            "max": float(finite.max()) if finite.size else None,
            "sum": float(finite.sum()),
            "nan": int(np.isnan(others).sum()),
            "posinf": int(np.isposinf(others).sum()),
            "neginf": int(np.isneginf(others).sum()),
        }
        return "binned", fields, finite.size, float(np.square(finite).sum())


def _bin(finite: NDArray[np.float64], bins: Any, max_bins: int | None) -> tuple[Any, Edges]:
    if isinstance(bins, int):
        counts, edges = _bin_evenly(finite, bins)
    else:
        counts, edges = np.histogram(finite, _growing_edges() if isinstance(bins, str) else bins)
    if max_bins and len(counts) > max_bins:
        starts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    if not isinstance(bins, str):
        return counts, edges
    if not (used := np.flatnonzero(counts)).size:
        return counts[:0], edges[:0]
    return counts[used[0] : used[-1] + 1], edges[used[0] : used[-1] + 2]


def _bin_evenly(finite: NDArray[np.float64], count: int) -> tuple[Any, Edges]:
    if not finite.size:
        return finite, finite
    low, high = float(finite.min()), float(finite.max())
    if low == high:
        return np.array([finite.size]), np.array([low, high])
    try:
        return np.histogram(finite, count, (low, high))
    except (ValueError, IndexError):  # The range is too narrow or too wide for float64 to divide.
        share = np.linspace(0, 1, count + 1)
        return np.histogram(finite, np.unique(np.clip(low * (1 - share) + high * share, low, high)))


@cache
def _growing_edges() -> Edges:
    """TensorFlow's: each a tenth beyond the last, from 1e-12 to 1e20, on both sides of 0."""
    positive = np.cumprod([1e-12] + [1.1] * 773)
    return np.concatenate([-positive[::-1], [0.0], positive])
