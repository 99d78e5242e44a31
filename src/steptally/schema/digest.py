"""What a run's rows give its summary, by wandb's rules: each key's last value, or statistics.

The wandb layer feeds a `SummaryDigest` as it logs, and a reader feeds one from the files.
"""

import math
from collections.abc import Container
from numbers import Integral, Real
from typing import Any

from steptally.schema.wandb_record import definition_of

STATISTICS = frozenset({"min", "max", "mean", "first", "last"})


class SummaryDigest:
    """Works out the summary from rows.

    `definitions` has, for each key or glob, the statistics that are wanted, or "none".
    """

    def __init__(self, definitions: dict[str, list[str]]) -> None:
        self.definitions = definitions
        self.last: dict[str, Any] = {}
        self._matched: set[str] = set()  # The keys that have been matched to the definitions.
        self._tallies: dict[str, _KeyNumbers] = {}

    def add(self, row: dict[str, Any], replaced: Container[str] = ()) -> None:
        """Count a row. For the keys in `replaced`, its value takes the place of the last one."""
        if not self._matched.issuperset(row):
            for key in filter(self._wanted, row.keys() - self._matched):
                self._tallies.setdefault(key, _KeyNumbers())
            self._matched.update(row)
        for key in self._tallies.keys() & row.keys():
            self._tallies[key].add(row[key], replaces=key in replaced)
        self.last |= row

    def define(self, name: str, statistics: list[str]) -> bool:
        """Add a definition. Return True if it needs earlier rows, which must be added again."""
        self.definitions[name], self._matched = statistics, set()
        untallied = self.last.keys() - self._tallies.keys() if statistics else ()
        return any(self._wanted(key) for key in untallied if key.startswith(name.rstrip("*")))

    def forget(self, key: str) -> None:
        self.last.pop(key, None)
        self._tallies.pop(key, None)
        self._matched.discard(key)

    def clear(self) -> None:
        self.last.clear()
        self._matched, self._tallies = set(), {}

    def value_of(self, key: str) -> Any:
        """Return the key's entry in the summary. Raise KeyError if the rows give it none."""
        last, wanted = self.last[key], self._wanted(key)
        if "none" in wanted:
            raise KeyError(key)
        found = self._tallies[key].statistics() if wanted and key in self._tallies else {}
        return {name: found[name] for name in wanted} if found else last

    def over(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return the whole summary: the stored values of the keys that no row has, and these."""
        shown = [key for key in list(self.last) if "none" not in self._wanted(key)]
        others = {key: value for key, value in stored.items() if key not in self.last}
        return others | {key: self.value_of(key) for key in shown}

    def _wanted(self, key: str) -> list[str]:
        return definition_of(key, self.definitions.copy()) or []


class _KeyNumbers:
    """A key's numbers. The newest is kept apart, since a call at its step may replace it."""

    def __init__(self) -> None:
        self._earlier = 0, 0.0, math.nan, math.nan, math.nan  # Count, sum, min, max and first.
        self._newest: float | None = None

    def add(self, value: Any, *, replaces: bool) -> None:
        if type(value) is float or isinstance(value, Real):
            self._earlier = self._earlier if replaces else self._with_newest()
            self._newest = int(value) if isinstance(value, Integral) else float(value)

    def statistics(self) -> dict[str, Any]:
        """A NaN spoils the mean, and is no extreme."""
        count, total, low, high, first = self._with_newest()
        found = {"min": low, "max": high, "first": first, "last": self._newest}
        return found | {"mean": total / count} if count else {}

    def _with_newest(self) -> tuple[int, float, float, float, float]:
        if (new := self._newest) is None:
            return self._earlier
        count, total, low, high, first = self._earlier
        low, high = (new, new) if math.isnan(low) else (min(low, new), max(high, new))
        return count + 1, total + new, low, high, first if count else new
