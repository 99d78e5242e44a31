"""Running means and totals, which join the row that ends the step."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from steptally.storage.values import check_key, check_number

# The pending row. Under the key None it has the step's `_Sums`, so that they leave with it.
Pending = dict[Any, Any]


class _Sums:
    def __init__(self) -> None:
        self.observed: dict[str, list[float]] = {}  # Weighted sum, weight, lowest, highest.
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
        self._written_at: dict[str, float] = {}
        self._last_written_at = time.perf_counter()

    def observe(self, key: str, value: Any, weight: Any) -> None:
        _check_room_for_suffix(key)
        if type(value) is not float:
            value = check_number(value, key) + 0  # Adding makes a bool a number.
        if type(weight) is not int or not 0 < weight < 1 << 32:
            weight = float(check_number(weight, f"the weight of {key}"))
            if not 0 <= weight < math.inf:
                raise ValueError(f"the weight of {key!r} must be finite and not negative: {weight}")
        if not weight:
            return
        with self.lock:
            observed = self._sums().observed
            if key not in observed:
                observed[key] = [value * weight, weight, value, value]
                return
            sums = observed[key]
            sums[0] += value * weight
            sums[1] += weight
            if value < sums[2] or value != value:
                sums[2] = value
            if value > sums[3] or value != value:
                sums[3] = value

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

    def resolve(self, taken: Pending) -> dict[str, Any]:
        """Return a copy of the pending row with values in the place of its sums."""
        row = taken.copy()
        if (sums := row.pop(None, None)) is None:
            return row
        for key, (weighted_sum, weight, lowest, highest) in list(sums.observed.items()):
            row[f"{key}/mean"] = weighted_sum / weight
            row[f"{key}/min"], row[f"{key}/max"], row[f"{key}/count"] = lowest, highest, weight
        now = time.perf_counter()
        for key, added in list(sums.counted.items()):
            elapsed = now - self._written_at.get(key, self._last_written_at)
            row[f"{key}/total"] = self._totals[key]
            row[f"{key}/per_second"] = added / max(elapsed, 1e-9)
        return row

    def note_written(self, taken: Pending) -> None:
        if None in taken:
            self._last_written_at = time.perf_counter()
            self._written_at |= dict.fromkeys(taken[None].counted, self._last_written_at)

    def make_plain(self) -> list[str]:
        """Turn the sums into ordinary pending values, and return all the pending keys."""
        with self.lock:
            row = self.resolve(taken := self._pending.copy())
            self._pending.update({key: row[key] for key in row.keys() - taken.keys()})
            self._pending.pop(None, None)
        self.note_written(taken)
        return list(row)

    def _sums(self) -> _Sums:
        while None not in self._pending:
            self._hold({None: _Sums()})
        sums: _Sums = self._pending[None]
        return sums


def _check_room_for_suffix(key: str) -> None:
    if len(key) > 1000:
        check_key(f"{key}/per_second")
