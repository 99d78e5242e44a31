"""A stream's running means and totals, which join the row that ends the step."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from steptally.core.records import Row
from steptally.storage.aggregates.observed import Detailed, Plain, read_observation
from steptally.storage.aggregates.options import PLAIN, Options, quantile_name
from steptally.storage.values import check_key, check_number, items_now

# The pending row. Under the key None it has the step's `_Sums`, so that they leave with it.
Pending = dict[Any, Any]
Observed = Plain | Detailed


class _Sums(dict[str, list[float]]):
    """As a dict, it has the open inboxes: those that the core may add to, without the lock."""

    def __init__(self) -> None:
        self.observed: dict[str, Observed] = {}
        self.counted: dict[str, float] = {}
        self.totals_before: dict[str, float | None] = {}


class Aggregates:
    """`hold` adds to `pending`, or raises."""

    def __init__(
        self, totals: dict[str, float], pending: Pending, hold: Callable[[Pending], None]
    ) -> None:
        self.lock = threading.RLock()  # Reentrant: a signal handler may end the step.
        self._totals = dict(totals)
        self._pending = pending
        self._hold = hold
        self._windowed: dict[str, Detailed] = {}
        self._written_at: dict[str, float] = {}
        self._last_written_at = time.perf_counter()

    def observe(self, key: str, value: Any, weight: Any, options: Options) -> None:
        observation = read_observation(key, value, weight)
        with self.lock:
            known = self.find(key, options)
            if observation is None:
                return
            observed = known or self._begin(key, options)
            is_number = isinstance(observation[0], int | float)
            (observed.add_number if is_number else observed.add_array)(*observation)
            if not known:  # Only now, so that a key of the step always has a value.
                self._enter(key, observed)

    def find(self, key: str, options: Options) -> Observed | None:
        """Return what the key has observed in this step. Refuse options that it cannot take."""
        sums = self._pending.get(None)
        if (observed := None if sums is None else sums.observed.get(key)) is None:
            _check_room_for_suffix(key, options.quantiles)
        elif observed.options != options:
            raise ValueError(
                f"{key!r} has {observed.options} in this step, and cannot also have {options}. "
                "Nothing was observed; pass the same options, or use another key."
            )
        return observed

    def count(self, key: str, n: Any) -> None:
        _check_room_for_suffix(key)
        n = n if type(n) is int else check_number(n, key)
        with self.lock:
            before = self._totals.get(key)
            total = (before or 0) + n
            if not -(2**63) <= total < 2**63 and (isinstance(total, int) or not math.isfinite(n)):
                raise ValueError(f"{key!r}: adding {n!r} would take its total out of range")
            sums = self._sums()
            if key not in sums.counted:
                sums.counted[key], sums.totals_before[key] = 0, before
            sums.counted[key] += n
            self._totals[key] = total

    def written_totals(self) -> dict[str, float]:
        """Return the running totals without what is still pending."""
        with self.lock:
            totals = self._totals | self._pending.get(None, _Sums()).totals_before
        return {key: total for key, total in totals.items() if total is not None}

    def resolve(self, taken: Pending) -> tuple[Row, Row]:
        """Return the values that were put, and those of the sums. It needs the lock."""
        put = taken.copy()
        if (sums := put.pop(None, None)) is None:
            return put, {}
        sums.clear()  # Any observation from now on waits for the lock.
        row: Row = {}
        for key, observed in items_now(sums.observed):
            row |= {f"{key}/{name}": value for name, value in observed.statistics().items()}
        now = time.perf_counter()
        for key, added in items_now(sums.counted):
            elapsed = now - self._written_at.get(key, self._last_written_at)
            row[f"{key}/total"] = self._totals[key]
            row[f"{key}/per_second"] = added / max(elapsed, 1e-9)
        return put, row

    def note_written(self, taken: Pending) -> None:
        if None in taken:
            self._last_written_at = time.perf_counter()
            self._written_at |= dict.fromkeys(taken[None].counted, self._last_written_at)

    def make_plain(self) -> tuple[Row, Row]:
        """Like `resolve`, and turn the sums into ordinary pending values."""
        with self.lock:
            put, sums = self.resolve(taken := self._pending.copy())
            self._pending.update(sums)
            self._pending.pop(None, None)
        self.note_written(taken)
        return put, sums

    def _begin(self, key: str, options: Options) -> Observed:
        if options is PLAIN:
            return Plain()
        return Detailed(options, self._windowed.get(key) if options.window else None)

    def _enter(self, key: str, observed: Observed) -> None:
        sums = self._sums()
        sums.observed[key] = observed
        self._windowed.pop(key, None)
        if isinstance(observed, Plain):
            sums[key] = observed.inbox
        elif observed.options.window:
            self._windowed[key] = observed

    def _sums(self) -> _Sums:
        while None not in self._pending:
            self._hold({None: _Sums()})
        sums: _Sums = self._pending[None]
        return sums


def _check_room_for_suffix(key: str, quantiles: tuple[float, ...] = ()) -> None:
    if len(key) > 1000:
        for suffix in ("per_second", *map(quantile_name, quantiles)):
            check_key(f"{key}/{suffix}")
