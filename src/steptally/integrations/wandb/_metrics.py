"""What `define_metric` asks for: an x axis in a metric's rows, and statistics in the summary."""

from dataclasses import dataclass

from steptally.integrations._lenient import as_key
from steptally.schema.digest import STATISTICS, SummaryDigest
from steptally.schema.layout import Row
from steptally.schema.wandb_record import definition_of
from steptally.storage.hosted import items_now

_CLOCKS = ("_step", "_runtime", "_timestamp")  # No row has these, so none can be an axis.
_BEST = {"minimize": ["min"], "maximize": ["max"], None: ["min", "max"]}


@dataclass
class Metric:
    name: str
    step_metric: str | None = None
    step_sync: bool = True


class Metrics:
    """A run's metric definitions, beginning with those in its record, and its rows' digest."""

    def __init__(self, record: Row) -> None:
        self.digest = SummaryDigest(dict(record.get("summaries", {})))
        self.lacks_rows = False  # Whether the digest must be fed from the files before it is used.
        self._defined: dict[str, Metric] = {}
        self._matched: set[str] = set()  # The keys that have been matched to the definitions.
        self._synced: dict[str, set[str]] = {}  # The keys that get each axis.
        self._positions: Row = {}  # Each axis's latest value, in which late rows have no say.
        for name, axis in record.get("step_metrics", {}).items():
            self.define(name, axis)

    def define(
        self,
        name: str,
        step_metric: Metric | str | None,
        step_sync: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> Metric:
        if not name or "*" in name[:-1]:
            raise ValueError(f"{name!r} is no metric's name; a glob has one `*`, at its end")
        name, wanted = as_key(name), _statistics(summary, goal)
        if overwrite or name not in self._defined:
            self._defined[name] = Metric(name)
        metric = self._defined[name]
        if axis := step_metric.name if isinstance(step_metric, Metric) else step_metric:
            metric.step_metric = None if axis in _CLOCKS else as_key(axis)
        if metric.step_metric and metric.step_metric not in self._defined:
            self.define(metric.step_metric, None)
        if step_sync is not None:
            metric.step_sync = step_sync
        kept = [] if overwrite else self.digest.definitions.get(name, [])
        self.lacks_rows |= self.digest.define(name, list(dict.fromkeys([*kept, *wanted])))
        axes = [each.step_metric for each in list(self._defined.values())]
        self._matched, self._synced = set(), {axis: set() for axis in axes if axis}
        return metric

    def as_record(self) -> Row:
        axes = {name: metric.step_metric for name, metric in items_now(self._defined)}
        return {"step_metrics": axes, "summaries": self.digest.definitions.copy()}

    def add_axes(self, row: Row) -> None:
        """Give a row the latest value of each axis that it lacks, if that has had one."""
        if not self._matched.issuperset(row):
            defined = self._defined.copy()
            for key in row.keys() - self._matched:
                if (metric := definition_of(key, defined)) and metric.step_sync:
                    self._synced.get(metric.step_metric or "", set()).add(key)
            self._matched.update(row)
        for axis, keys in items_now(self._synced):
            if axis in row:
                self._positions[axis] = row[axis]
            elif not keys.isdisjoint(row):
                position = self._positions.get(axis, self.digest.last.get(axis))
                row |= {} if position is None else {axis: position}


def _statistics(summary: str | None, goal: str | None) -> list[str]:
    if goal not in _BEST:
        raise ValueError(f'goal={goal!r} is not "minimize" or "maximize"')
    wanted = [part.strip().lower() for part in summary.split(",")] if summary else []
    if unknown := set(wanted) - STATISTICS - {"none", "copy", "best"}:
        raise ValueError(
            f"summary={unknown.pop()!r} is not among {sorted(STATISTICS)}, best or none"
        )
    spelled = {"best": _BEST[goal], "copy": []}
    return [name for part in wanted for name in spelled.get(part, [part])]
