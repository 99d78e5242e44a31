"""Keep one shard's value from passing for the run's: who is behind, and whose a value is."""

import math
from collections.abc import Collection, Iterable, Iterator

from steptally.layout import STEP, TIME
from steptally.reading import Run
from steptally.reading.records import SHARD, Row, Step
from steptally.reading.reduction import Point, Shard, shard_of

# If others end a step this long after a shard's last row, it has left, as after a resume with fewer
# ranks. The step that they are in proves nothing, since one step can take any time.
_GONE_AFTER_S = 60


class Progress:
    """How far each shard has come. With `last_run`, a step that goes back is a restart."""

    def __init__(self, *, last_run: bool = False) -> None:
        self._last_run = last_run
        self._steps: dict[Shard, Step] = {}
        self._times: dict[Shard, float] = {}
        self._last_step_ended = -math.inf

    @property
    def shards(self) -> Collection[Shard]:
        return self._steps.keys()

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            shard, step = shard_of(row), row[STEP]
            reached = self._steps.setdefault(shard, step)
            if step > reached and shard in self._times:
                self._last_step_ended = max(self._last_step_ended, self._times[shard])
            if step > reached or self._last_run:
                self._steps[shard] = step
            if isinstance(time := row.get(TIME), int | float):
                self._times[shard] = time
            yield row

    def awaited(self, shards: Iterable[Shard]) -> dict[Shard, Step]:
        """Of the shards that log a key, return those that have not left, with their steps."""
        limit = self._last_step_ended - _GONE_AFTER_S
        return {s: self._steps[s] for s in shards if self._times.get(s, limit) >= limit}


class Turns:
    """Tells whether shards log a key at different steps, so that most points leave some out."""

    def __init__(self, last_steps: dict[Shard, Step]) -> None:
        self._last_steps = last_steps
        self._begun: set[Shard] = set()
        self._balance = 0

    @property
    def are_taken(self) -> bool:
        return self._balance > 0

    def add(self, point: Point) -> None:
        """The points come in step order."""
        absent = self._begun.difference(point.shards)
        self._balance += 1 if any(self._last_steps[s] > point.step for s in absent) else -1
        self._begun.update(point.shards)


def is_ahead(point: Point, awaited: dict[Shard, Step]) -> bool:
    """Does the point lack a shard that has not come so far?"""
    if point.step <= min(awaited.values(), default=math.inf):
        return False
    return any(step < point.step and s not in point.shards for s, step in awaited.items())


def is_sharded(run: Run, first_row: Row) -> bool:
    """Shards are folders or, in an export, a column."""
    return SHARD in first_row or bool(run.shards)


def shard_name(shard: Shard) -> str:
    return "." if shard is None else shard


def name_shards(shards: Collection[str], total: int) -> str:
    if len(shards) == 1:
        return next(iter(shards))
    return f"{total} shards" if len(shards) == total else f"{len(shards)} of {total} shards"
