"""A stream's running means and totals, which join the row that ends the step.

One lock covers them. A signal handler or a finalizer may interrupt its own thread while that holds
the lock, and would then find a change half made. So what it observes or counts is put off until
that call ends, and a row that it logs leaves the sums for the next one.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from steptally.core.records import Pending
from steptally.schema import journal
from steptally.schema.layout import Row
from steptally.storage.aggregates import PLAIN, Options, quantile_name
from steptally.storage.aggregates.observed import Detailed, Plain, read_observation, restored
from steptally.storage.resume.start import Start
from steptally.storage.values import check_key, check_number, items_now

T = TypeVar("T")

Observed = Plain | Detailed

_PARTIAL = "/partial"  # Where steps are missing, a key is counted under this suffix.


class _Sums(dict[str, list[float]]):
    """One step's aggregates. They wait in the pending row under the key None, and leave with it.

    As a dict, it has the open inboxes: those that the core may add to, without the lock.
    """

    def __init__(self) -> None:
        self.observed: dict[str, Observed] = {}
        self.counted: dict[str, float] = {}


class Aggregates:
    """Keeps what a stream has observed and counted, and turns it into a step's values.

    Totals and windows outlast a step, and it makes the journal's notes for them. `hold` adds to
    `pending`, or raises. With `has_jsonl`, a reopen finds the totals in the rows, without notes.
    """

    def __init__(
        self, start: Start, pending: Pending, hold: Callable[[Pending], None], *, has_jsonl: bool
    ) -> None:
        self.lock: Any = threading.RLock()
        self.totals = dict(start.totals)
        self._windows = dict(start.windows)  # What the earlier steps have left in each.
        self._journaled_totals = start.journaled_totals
        self._has_jsonl = has_jsonl
        self._has_gap = start.has_gap
        self._pending = pending
        self._hold = hold
        self._put_off: deque[Callable[[], None]] = deque()
        self._written_at: dict[str, float] = {}
        self._last_written_at = time.perf_counter()

    def is_interrupted(self) -> bool:
        """Say whether this call runs inside another of this thread's, which has the lock."""
        return bool(self.lock._is_owned())  # noqa: SLF001  `threading.Condition` relies on it too.

    def locked(self, work: Callable[[], T]) -> T:
        """Call `work` with the lock, and then whatever an interruption has put off."""
        is_interrupted = self.is_interrupted()
        with self.lock:
            result = work()
            if self._put_off and not is_interrupted:
                self.catch_up()
            return result

    def catch_up(self) -> None:
        """Make the changes that were put off. It needs the lock."""
        while self._put_off:
            with suppress(ValueError):  # The call that could have been refused is over.
                self._put_off.popleft()()

    def observe(self, key: str, value: Any, weight: Any, options: Options) -> None:
        observation = read_observation(key, value, weight)
        if not self.is_interrupted():
            return self.locked(partial(self._observe, key, observation, options))
        self.find(key, options)
        if observation is not None:  # The caller may change its arrays meanwhile.
            copies = [part.copy() if hasattr(part, "copy") else part for part in observation]
            self._put_off.append(partial(self._observe, key, copies, options))
        return None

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
        n = n if type(n) is int else check_number(n, key)
        key += _PARTIAL if self._has_gap else ""
        _check_room_for_suffix(key)
        if self.is_interrupted():
            self._put_off.append(partial(self._count, key, n))
        else:
            self.locked(partial(self._count, key, n))

    def resolve(self, taken: Pending, *, step_has_ended: bool) -> tuple[Row, Row]:
        """Return the values that were put, and those of the sums. It needs the lock."""
        put = taken.copy()
        if (sums := put.pop(None, None)) is None:
            return put, {}
        sums.clear()  # Any observation from now on waits for the lock.
        row: Row = {}
        for key, observed in items_now(sums.observed):
            statistics = observed.statistics(self._windows.get(key, b""))
            row |= {f"{key}/{name}": value for name, value in statistics.items()}
            if step_has_ended and observed.options.window:  # It may replace an earlier row's.
                row[f"{key}/window"] = observed.options.window
        now = time.perf_counter()
        for key, added in items_now(sums.counted):
            rate = added / max(now - self._written_at.get(key, self._last_written_at), 1e-9)
            if self._has_gap:  # The whole run's total is not known.
                whole = key.removesuffix(_PARTIAL)
                row[f"{whole}/total"], row[f"{whole}/per_second"] = math.nan, rate
            row[f"{key}/total"], row[f"{key}/per_second"] = self.totals[key], rate
        return put, row

    def note_written(self, taken: Pending, stream: str) -> list[journal.Note]:
        """Carry the written sums over to later steps. Return the notes that do so for a reopen."""
        if (sums := taken.get(None)) is None:
            return []
        self._last_written_at = time.perf_counter()
        self._written_at |= dict.fromkeys(sums.counted, self._last_written_at)
        return [*self._extend_windows(sums, stream), *self._note_totals(sums, stream)]

    def make_plain(self, *, step_has_ended: bool) -> tuple[Row, Row, Pending]:
        """Like `resolve`, and turn the sums into ordinary pending values. It needs the lock."""
        put, sums = self.resolve(taken := self._pending.copy(), step_has_ended=step_has_ended)
        self._pending.update(sums)
        self._pending.pop(None, None)
        return put, sums, taken

    def save(self) -> Row:
        """Return what is pending, for a mark. It needs the lock."""
        put = self._pending.copy()
        sums = put.pop(None, _Sums())
        observed = {key: each.save() for key, each in items_now(sums.observed)}
        saved = {"put": put, "observed": observed, "counted": list(sums.counted)}
        return saved if any(saved.values()) else {}

    def restore(self, saved: Row) -> None:
        """Undo `save`. The totals have the counts already, and a rate covers one attempt."""
        sums = _Sums()
        sums.observed = {key: restored(each) for key, each in saved["observed"].items()}
        sums.counted = dict.fromkeys(saved["counted"], 0)
        self._pending.update(saved["put"] | ({None: sums} if sums.observed or sums.counted else {}))

    def _observe(self, key: str, observation: Any, options: Options) -> None:
        known = self.find(key, options)
        if observation is None:
            return
        observed = known or (Plain() if options is PLAIN else Detailed(options))
        is_number = isinstance(observation[0], int | float)
        (observed.add_number if is_number else observed.add_array)(*observation)
        if not known:  # Only now, so that a key of the step always has a value.
            sums = self._sums()
            sums.observed[key] = observed
            if isinstance(observed, Plain):
                sums[key] = observed.inbox

    def _count(self, key: str, n: float) -> None:
        total = self.totals.get(key, 0) + n
        if not -(2**63) <= total < 2**63 and (isinstance(total, int) or not math.isfinite(n)):
            raise ValueError(f"{key!r}: adding {n!r} would take its total out of range")
        counted = self._sums().counted
        self.totals[key], counted[key] = total, counted.get(key, 0) + n

    def _sums(self) -> _Sums:
        while None not in self._pending:
            self._hold({None: _Sums()})
        sums: _Sums = self._pending[None]
        return sums

    def _extend_windows(self, sums: _Sums, stream: str) -> Iterator[journal.Note]:
        for key, observed in items_now(sums.observed):
            if isinstance(observed, Detailed) and (size := observed.options.window):
                added = observed.window_pairs()
                window = self._windows.get(key, b"") + added
                self._windows[key] = window[-size * journal.PAIR_BYTES :]
                yield from journal.window_notes(stream, key, size, added)
            elif self._windows.pop(key, None):  # A later window must not skip this step's values.
                yield journal.emptied_note(stream, key)

    def _note_totals(self, sums: _Sums, stream: str) -> Iterator[journal.Note]:
        """Note the totals that need it. A reopen prefers the journal, so it must not go stale."""
        for key in list(sums.counted):
            if not self._has_jsonl or key in self._journaled_totals:
                yield journal.total_note(stream, key, self.totals[key])


def _check_room_for_suffix(key: str, quantiles: tuple[float, ...] = ()) -> None:
    if len(key) > 1000:
        for suffix in ("per_second", *map(quantile_name, quantiles)):
            check_key(f"{key}/{suffix}")
