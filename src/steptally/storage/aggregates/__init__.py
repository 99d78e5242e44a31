"""`observe`, `count` and `timer`. Single numbers without options need no numpy.

Every observed key has its `Moments`, and its `Options` ask for more.
"""

import math
import numbers
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from steptally.schema.layout import Row
from steptally.storage.settings import check_count

_MAX_QUANTILES = 1001
_MAX_WINDOW = 1_000_000


class Options(NamedTuple):
    """What `observe` or `timer` is asked for beyond the mean, the extremes and the count."""

    std: bool = False
    quantiles: tuple[float, ...] = ()
    window: int | None = None

    def __repr__(self) -> str:
        return f"std={self.std}, quantiles={self.quantiles!r:.100}, window={self.window}"


PLAIN = Options()


def check_options(key: str, std: Any, quantiles: Any, window: Any) -> Options:
    if type(std) is not bool:
        raise TypeError(f"{key!r}: std must be True or False, not {std!r:.100}")
    if window is not None:
        window = check_count(window, f"{key!r}: window", 1, _MAX_WINDOW)
    if type(quantiles) is not tuple:
        is_many = isinstance(quantiles, Iterable) and not isinstance(quantiles, str)
        quantiles = tuple(quantiles) if is_many else (quantiles,)
    if not (std or quantiles or window):
        return PLAIN
    try:
        return Options(std, _check_quantiles(*quantiles), window)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{key!r}: quantiles must be at most {_MAX_QUANTILES:,} numbers from 0 to 1, such as "
            f"(0.5, 0.99), not {quantiles!r:.100}"
        ) from None


def quantile_name(quantile: float) -> str:
    return f"p{100 * quantile:.10f}".rstrip("0").rstrip(".")


@lru_cache(64, typed=True)
def _check_quantiles(*quantiles: Any) -> tuple[float, ...]:
    if any(isinstance(q, bool) or not isinstance(q, numbers.Real) for q in quantiles):
        raise TypeError
    if len(quantiles) > _MAX_QUANTILES or not all(0 <= q <= 1 for q in quantiles):
        raise ValueError
    # By way of its text, a float32's 0.9 is 0.9, and not 0.89999998.
    return tuple(sorted({abs(float(str(q) if hasattr(q, "dtype") else q)) for q in quantiles}))


class Moments(NamedTuple):
    weighted_sum: float
    weight: float
    lowest: float
    highest: float

    def statistics(self) -> Row:
        mean = self.weighted_sum / self.weight
        return {"mean": mean, "min": self.lowest, "max": self.highest, "count": self.weight}


def combine(fields: list[float]) -> Moments:
    """Join several `Moments`, whose fields come one after another in a flat list."""
    weighted_sum, weight, lows = sum(fields[0::4]), sum(fields[1::4]), fields[2::4]
    if math.isnan(weighted_sum) and any(map(math.isnan, lows)):  # `min` may pass one over.
        return Moments(weighted_sum, weight, math.nan, math.nan)
    return Moments(weighted_sum, weight, min(lows), max(fields[3::4]))
