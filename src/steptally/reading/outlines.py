"""What the index keeps of each key beside its column. It is all that most summaries need."""

import math
from dataclasses import dataclass
from typing import Any

from steptally.formats.records import Step

Keys = frozenset[str] | None  # None stands for all.
Range = tuple[str, float, float]  # A key, and the lowest and highest of its values.


@dataclass(slots=True)
class Outline:
    """What can be said of one key's points without reading them."""

    count: int = 0
    last: Any = None
    first_step: Step = math.inf  # The lowest, as `last_step` is the highest.
    last_step: Step = -math.inf
    is_numeric: bool = False
    # Each is a value and the first step that had it. NaN is neither.
    lowest: tuple[float, Step] | None = None
    highest: tuple[float, Step] | None = None
    # Some step was not above those before it; some step was below them.
    needs_reducing: bool = False
    goes_back: bool = False
    # Some value was too long for the index, which has its digest instead.
    has_digests: bool = False

    @property
    def varies(self) -> bool:
        return bool(self.lowest and self.highest and self.lowest[0] != self.highest[0])

    def extend(self, later: "Outline") -> None:
        self.count += later.count
        self.last = later.last if later.count else self.last
        self.needs_reducing |= later.needs_reducing or later.first_step <= self.last_step
        self.goes_back |= later.goes_back or later.first_step < self.last_step
        self.first_step = min(self.first_step, later.first_step)
        self.last_step = max(self.last_step, later.last_step)
        self.is_numeric |= later.is_numeric
        self.has_digests |= later.has_digests
        if later.lowest and not (self.lowest and self.lowest[0] <= later.lowest[0]):
            self.lowest = later.lowest
        if later.highest and not (self.highest and self.highest[0] >= later.highest[0]):
            self.highest = later.highest


def extend_outlines(outlines: dict[str, Outline], later: dict[str, Outline]) -> None:
    """Keep the keys in the order of their first values."""
    for key, outline in later.items():
        if outline.count:
            outlines.setdefault(key, Outline()).extend(outline)
