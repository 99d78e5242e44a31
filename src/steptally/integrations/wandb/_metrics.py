"""What `define_metric` asks for: an x axis in a metric's rows, and statistics in the summary."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from steptally.core.records import Row
from steptally.integrations._lenient import as_key
from steptally.storage.values import items_now
from steptally.wandb_record import definition_of

STATISTICS = frozenset({"min", "max", "mean", "first", "last"})
_CLOCKS = ("_step", "_runtime", "_timestamp")  # No row has these, so none can be an axis.


@dataclass
class Metric:
    name: str
    step_metric: str | None = None
    step_sync: bool = True
    summary: tuple[str, ...] = ()


class Tally:
    """A key's numbers so far. A NaN spoils the mean, and is no extreme."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self.count, self._total = 0, 0.0
        self.min = self.max = self.first = self.last = math.nan
        for value in values:
            self.add(value)

    @property
    def mean(self) -> float:
        return self._total / self.count

    def add(self, value: Any) -> None:
        if isinstance(value, Real):
            number: Any = int(value) if isinstance(value, Integral) else float(value)
            self.first, self.last = self.first if self.count else number, number
            self.min = number if math.isnan(self.min) else min(self.min, number)
            self.max = number if math.isnan(self.max) else max(self.max, number)
            self.count, self._total = self.count + 1, self._total + number


class Metrics:
    """`read_values` gives what a key has had so far, for one that is defined late or resumed."""

    def __init__(self, last: Row, read_values: Callable[[str], list[Any]]) -> None:
        self.last = last  # Each key's last committed value.
        self.defined: dict[str, Metric] = {}
        self._read_values = read_values
        # The keys that have been matched to the definitions, and what that has put them in.
        self._sorted: set[str] = set()
        self._tallied: set[str] = set()
        self._synced: dict[str, set[str]] = {}  # By axis.
        self._positions: Row = {}  # Each axis's latest value, in which late rows have no say.
        self._tallies: dict[str, Tally] = {}

    def define(
        self,
        name: str,
        step_metric: Metric | str | None,
        step_sync: bool | None = None,
        summary: str | None = None,
        overwrite: bool | None = None,
    ) -> Metric:
        if not name or "*" in name[:-1]:
            raise ValueError(f"{name!r} is no metric's name; a glob has one `*`, at its end")
        # wandb has given up the last two.
        wanted = [part.strip().lower() for part in summary.split(",")] if summary else []
        if unknown := set(wanted) - STATISTICS - {"none", "copy", "best"}:
            raise ValueError(f"summary={unknown.pop()!r} is not among {sorted(STATISTICS)} or none")
        name = as_key(name)
        if overwrite or name not in self.defined:
            self.defined[name] = Metric(name)
        metric = self.defined[name]
        if axis := step_metric.name if isinstance(step_metric, Metric) else step_metric:
            metric.step_metric = None if axis in _CLOCKS else as_key(axis)
        if axis := metric.step_metric:
            self.defined.setdefault(axis, Metric(axis))
            self._positions.setdefault(axis, self.last.get(axis, 0))
        if step_sync is not None:
            metric.step_sync = step_sync
        metric.summary = (*metric.summary, *(p for p in wanted if p in STATISTICS or p == "none"))
        self._sorted, self._synced = set(), {axis: set() for axis in self._positions}
        return metric

    def observe(self, row: Row, *, is_late: bool) -> None:
        """Count a row that is about to be written, and add the axes that it lacks."""
        if not self._sorted.issuperset(row):
            self._sort(row.keys() - self._sorted)
        for key in self._tallied.intersection(row):
            self._tally(key).add(row[key])
        if is_late:  # The axes have moved on since its step.
            return
        for axis, keys in items_now(self._synced):
            if axis in row:
                self._positions[axis] = row[axis]
            elif not keys.isdisjoint(row):
                row[axis] = self._positions[axis]

    def summarise(self, key: str) -> Any:
        """Raise KeyError if the summary has no such key."""
        value, metric = self.last[key], definition_of(key, self.defined)
        if metric and "none" in metric.summary:
            raise KeyError(key)
        if metric and metric.summary and (tally := self._tally(key)).count:
            return {name: getattr(tally, name) for name in metric.summary}
        return value

    def forget(self, key: str) -> None:
        self.last.pop(key, None)
        self._tallies.pop(key, None)

    def _sort(self, keys: set[str]) -> None:
        defined = self.defined.copy()
        for key in keys:
            metric = definition_of(key, defined) or Metric(key)
            if metric.summary:
                self._tallied.add(key)
            if metric.step_metric and metric.step_sync:
                self._synced[metric.step_metric].add(key)
        self._sorted |= keys

    def _tally(self, key: str) -> Tally:
        if key not in self._tallies:
            self._tallied.add(key)
            self._tallies[key] = Tally(self._read_values(key) if key in self.last else ())
        return self._tallies[key]
