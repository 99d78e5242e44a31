"""The mean, the extremes and the count, which every observed key has."""

import math
from operator import mul
from typing import NamedTuple

from steptally.core.records import Row


class Moments(NamedTuple):
    weighted_sum: float = 0
    weight: float = 0
    lowest: float = math.inf
    highest: float = -math.inf

    def add_numbers(self, values: list[float], weights: list[float]) -> "Moments":
        weighted_sum = sum(map(mul, values, weights))
        if math.isnan(weighted_sum) and any(map(math.isnan, values)):  # `min` may pass one over.
            return self.merge(weighted_sum, sum(weights), math.nan, math.nan)
        return self.merge(weighted_sum, sum(weights), min(values), max(values))

    def merge(self, weighted_sum: float, weight: float, lowest: float, highest: float) -> "Moments":
        return Moments(
            self.weighted_sum + weighted_sum,
            self.weight + weight,
            lowest if lowest < self.lowest or lowest != lowest else self.lowest,
            highest if highest > self.highest or highest != highest else self.highest,
        )

    def statistics(self) -> Row:
        mean = self.weighted_sum / self.weight
        return {"mean": mean, "min": self.lowest, "max": self.highest, "count": self.weight}
