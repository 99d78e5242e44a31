"""The mean, the extremes and the count, which every observed key has."""

import math
from typing import NamedTuple

from steptally.schema.layout import Row


class Moments(NamedTuple):
    weighted_sum: float
    weight: float
    lowest: float
    highest: float

    def statistics(self) -> Row:
        mean = self.weighted_sum / self.weight
        return {"mean": mean, "min": self.lowest, "max": self.highest, "count": self.weight}


def combine(fields: list[float]) -> Moments:
    """`fields` has those of one `Moments` after another."""
    weighted_sum, weight, lows = sum(fields[0::4]), sum(fields[1::4]), fields[2::4]
    if math.isnan(weighted_sum) and any(map(math.isnan, lows)):  # `min` may pass one over.
        return Moments(weighted_sum, weight, math.nan, math.nan)
    return Moments(weighted_sum, weight, min(lows), max(fields[3::4]))
