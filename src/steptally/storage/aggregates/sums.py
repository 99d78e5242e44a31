"""A stream's running means and totals, which join the row that ends the step.

One lock covers them. A signal handler or a finalizer may interrupt its own thread while that holds
the lock, and would then find a change half made. So what it observes or counts is put off until
that call ends, and a row that it logs leaves the sums for the next one.

A step's sums wait in the pending row under the key None, and leave with it. They are a dict with an
entry for each observed key. The core takes no lock: in one uninterruptible step it begins that
dict, adds to it, or writes its row. Two more keys hold it back. Python adds `_CLAIM` before it
changes anything, and the core then only adds observations. After `_CLOSURE` it does not even that.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from steptally import core
from steptally.core.records import Pending
from steptally.schema import journal
from steptally.schema.layout import Row
from steptally.storage.aggregates import PLAIN, Options, quantile_name
from steptally.storage.aggregates.observed import (
    Detailed,
    Entry,
    Plain,
    as_observed,
    read_observation,
    restored,
)
from steptally.storage.resume.start import Start
from steptally.storage.values import check_key, check_number, items_now

T = TypeVar("T")

Observed = Plain | Detailed
Sums = dict[Any, Any]

_PARTIAL = "/partial"  # Where steps are missing, a key is counted under this suffix.
_CLAIM = None  # Its value is a dict of what each counted key has gained in the step.
_CLOSURE = False


class Aggregates:
    """Keeps what a stream has observed and counted, and turns it into a step's values.

    Totals and windows outlast a step, and it makes the journal's notes for them. `hold` adds to
    the pending row, or raises. With `has_jsonl`, a reopen needs no notes to find the totals.
    """

    def __init__(
        self,
        start: Start,
        appender: core.Appender,
        hold: Callable[[Pending], None],
        *,
        has_jsonl: bool,
    ) -> None:
        self.lock: Any = threading.RLock()
        self.totals = dict(start.totals)
        self._appender = appender
        self._windows = appender.windows  # What the earlier steps have left in each.
        self._windows |= start.windows
        self._journaled_totals = start.journaled_totals
        self._has_jsonl = has_jsonl
        self._has_gap = start.has_gap
        self._pending = appender.pending
        self._hold = hold
        self._put_off: deque[Callable[[], None]] = deque()
        self._written_at: dict[str, float] = {}
        appender.sums_written_at = time.perf_counter()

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
        if (entry := self._pending.get(None, {}).get(key)) is None:
            _check_room_for_suffix(key, options.quantiles)
            return None
        if (observed := as_observed(entry)).options != options:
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
        sums[_CLOSURE] = True  # Any observation from now on waits for the lock.
        row: Row = {}
        for key, observed in _observed_in(sums):
            # The core ends no step with a key that is among the windows, as this one may soon be.
            statistics = observed.statistics(self._windows.setdefault(key, b""))
            row |= {f"{key}/{name}": value for name, value in statistics.items()}
            if step_has_ended and observed.options.window:  # It may replace an earlier row's.
                row[f"{key}/window"] = observed.options.window
        now, last_written_at = time.perf_counter(), self._appender.sums_written_at
        for key, added in items_now(sums.get(_CLAIM, {})):
            rate = added / max(now - self._written_at.get(key, last_written_at), 1e-9)
            if self._has_gap:  # The whole run's total is not known.
                whole = key.removesuffix(_PARTIAL)
                row[f"{whole}/total"], row[f"{whole}/per_second"] = math.nan, rate
            row[f"{key}/total"], row[f"{key}/per_second"] = self.totals[key], rate
        return put, row

    def note_written(self, taken: Pending, stream: str) -> list[journal.Note]:
        """Carry the written sums over to later steps. Return the notes that do so for a reopen."""
        if (sums := taken.get(None)) is None:
            return []
        now = self._appender.sums_written_at = time.perf_counter()
        self._written_at |= dict.fromkeys(sums.get(_CLAIM, ()), now)
        return [*self._extend_windows(sums, stream), *self._note_totals(sums, stream)]

    def make_plain(self, *, step_has_ended: bool) -> tuple[Row, Row, Pending]:
        """Like `resolve`, and turn the sums into ordinary pending values. It needs the lock."""
        self._claim()
        put, sums = self.resolve(taken := self._pending.copy(), step_has_ended=step_has_ended)
        self._pending.update(sums)
        self._pending.pop(None, None)
        return put, sums, taken

    def save(self) -> Row:
        """Return what is pending, for a mark. It needs the lock."""
        put = self._pending.copy()
        sums = put.pop(None, {})
        observed = {key: each.save() for key, each in _observed_in(sums)}
        saved = {"put": put, "observed": observed, "counted": list(sums.get(_CLAIM, ()))}
        return saved if any(saved.values()) else {}

    def restore(self, saved: Row) -> None:
        """Undo `save`. The totals have the counts already, and a rate covers one attempt."""
        sums: Sums = {key: restored(each) for key, each in saved["observed"].items()}
        self._pending.update(saved["put"])
        if sums or saved["counted"]:
            self._pending[None] = sums | {_CLAIM: dict.fromkeys(saved["counted"], 0)}

    def _observe(self, key: str, observation: Any, options: Options) -> None:
        known = self.find(key, options)
        if observation is None:
            return
        if isinstance(known, Detailed):  # The core leaves such a step alone.
            _add(known, observation)
            return
        sums = self._sums()
        while (known := self.find(key, options)) is None:
            entry: Entry = [] if options is PLAIN else Detailed(options)
            _add(as_observed(entry), observation)  # First, so that a key always has a value.
            if sums.setdefault(key, entry) is entry:  # Else the core has begun the key meanwhile.
                return
        _add(known, observation)

    def _count(self, key: str, n: float) -> None:
        total = self.totals.get(key, 0) + n
        if not -(2**63) <= total < 2**63 and (isinstance(total, int) or not math.isfinite(n)):
            raise ValueError(f"{key!r}: adding {n!r} would take its total out of range")
        counted = self._sums()[_CLAIM]
        self.totals[key], counted[key] = total, counted.get(key, 0) + n

    def _sums(self) -> Sums:
        """Claim the step's sums, or raise if the stream can hold nothing more."""
        sums: Sums = self._pending.get(None, {})
        if _CLAIM not in sums:
            self._hold({})
            sums = self._claim()
            self._hold({})  # Again, since a signal handler may close the stream at any instant.
        return sums

    def _claim(self) -> Sums:
        while True:
            sums: Sums = self._pending.setdefault(None, {_CLAIM: {}})
            sums.setdefault(_CLAIM, {})
            is_pending = sums is self._pending.get(None)  # The core may have written them since.
            if is_pending:
                return sums

    def _extend_windows(self, sums: Sums, stream: str) -> Iterator[journal.Note]:
        for key, observed in _observed_in(sums):
            if isinstance(observed, Detailed) and (size := observed.options.window):
                added = observed.window_pairs()
                window = self._windows.get(key, b"") + added
                self._windows[key] = window[-size * journal.PAIR_BYTES :]
                yield from journal.window_notes(stream, key, size, added)
            elif self._windows.pop(key, None):  # A later window must not skip this step's values.
                yield journal.emptied_note(stream, key)

    def _note_totals(self, sums: Sums, stream: str) -> Iterator[journal.Note]:
        """Note the totals that need it. A reopen prefers the journal, so it must not go stale."""
        for key in list(sums.get(_CLAIM, ())):
            if not self._has_jsonl or key in self._journaled_totals:
                yield journal.total_note(stream, key, self.totals[key])


def _observed_in(sums: Sums) -> list[tuple[str, Observed]]:
    return [(key, as_observed(entry)) for key, entry in sums.copy().items() if isinstance(key, str)]


def _add(observed: Observed, observation: Any) -> None:
    is_number = isinstance(observation[0], (int, float))
    (observed.add_number if is_number else observed.add_array)(*observation)


def _check_room_for_suffix(key: str, quantiles: tuple[float, ...] = ()) -> None:
    if len(key) > 1000:
        for suffix in ("per_second", *map(quantile_name, quantiles)):
            check_key(f"{key}/{suffix}")
