"""A stream's rows: its counter, its pending row, and the one general way into the queue.

The core has shortcuts for `log`, `log_batch`, `put`, `step` and `observe` of plain values. All else
comes here, and so does everything where there is no compiled core. A call plans its records, and
one append takes them, moves the counter and empties the pending row. If that fails or is
interrupted, nothing has changed, so any task, thread or signal handler may call at any instant.

What is pending is of two kinds. Values that were put belong to the counter's step. The sums of the
aggregates join the next row at the counter or past it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import Any, Literal, NamedTuple, NoReturn

from steptally import core
from steptally.background import running_loop
from steptally.core import records
from steptally.core.records import Record, Row
from steptally.errors import StorageClosedError
from steptally.layout import MAX_STEP
from steptally.link.session import Session
from steptally.storage import rows
from steptally.storage.aggregates.options import check_options
from steptally.storage.aggregates.sums import Aggregates, Pending
from steptally.storage.batches import Batch
from steptally.storage.media import Media
from steptally.storage.overload import Overload
from steptally.storage.settings import DeclaredSink
from steptally.storage.values import RowTooLargeError, check_key, check_step

# What a full queue means for rows that are not the user's call: a close's, and the monitor's.
Urgency = Literal["usual", "closing", "optional"]
Plan = tuple[list[Record], Pending | None]  # Records, and the pending values that they hold.


class Destination(NamedTuple):
    """What the streams of one run share."""

    queue: core.Queue
    overload: Overload
    session: Session | None  # None if nothing is written, and then the queue is never full.


class Stream:
    def __init__(
        self,
        to: Destination,
        number: int,
        name: str,
        sinks: tuple[DeclaredSink, ...],
        first_step: int,
        totals: dict[str, float],
        root: "Stream | None",
    ) -> None:
        """`name` is its directory below the run's. With a `root`, rows carry that one's step."""
        self.name = name
        self.sinks = sinks
        self.sink_names = tuple(sink.name for sink in sinks)
        above: core.Appender | None = None if root is None else root.appender
        self.appender: core.Appender = core.Appender(to.queue, number, first_step, above, self)
        self.aggregates = Aggregates(totals, self.appender.pending, self._hold)
        self.max_row_bytes = to.queue.max_row_bytes
        self.media = Media(self.write, self.sink_names, self.max_row_bytes)
        self._to = to

    @property
    def position(self) -> int:
        """The end of the run's queue."""
        return self._to.queue.accepted()[0]

    def check_open(self) -> None:
        if (refusal := self._to.queue.refusal) is not None:
            raise StorageClosedError(refusal)

    def prefix(self) -> str:
        return self.appender.get_prefix() if self.appender.get_prefix else ""

    def full_key(self, key: str) -> str:
        self.check_open()
        return check_key(key, self.prefix())

    def last_row(self, max_bytes: float = inf) -> Row | None:
        if (last := self.appender.last()) is None or len(last[1]) > max_bytes:
            return None
        head = records.read_head(last[0])
        return head.stamps() | records.unpack_values(head, last[1])

    def log(self, values: Mapping[str, Any], step: Any = None) -> None:
        self.log_at(None, values, step)

    def log_at(self, at_time: float | None, values: Mapping[str, Any], step: Any) -> None:
        self.check_open()
        step = None if step is None else check_step(step)
        row = rows.freeze_row(values, self.prefix(), self.max_row_bytes)
        advance, limit = int(step is None), self.max_row_bytes
        if not self.appender.pending:
            return self.write([rows.pack(row, step, advance, limit)], at_time=at_time)
        return self._join(step, lambda more: rows.pack(more | row, step, advance, limit), at_time)

    def reserve(self, step: int | None) -> tuple[int, Row]:
        """Do all that `log` would but write its row. Return that row's step, and what joins it."""
        plans = []

        def take(joining: Row) -> Record:
            plans.append((self.appender.iter if step is None else step, joining))
            return records.no_record(step, int(step is None))

        self._join(step, take, None)
        return plans[-1]

    def _join(self, step: int | None, pack: Callable[[Row], Record], at_time: float | None) -> None:
        """Write the record that `pack` makes of the pending values that belong in it."""
        counter = self.appender.iter
        if step is not None and step < counter:
            return self.write([pack({})], at_time=at_time)

        def arrange(put: Row, sums: Row) -> list[Record]:
            return [pack(put | sums)] if step is None else [*self._own_row(put), pack(sums)]

        return self._write_pending(arrange, step, leaves_put=step == counter, at_time=at_time)

    def log_batch(self, columns: Mapping[str, Any], steps: Any = None) -> None:
        self.check_open()
        batch = Batch(columns, steps, self.prefix(), self.max_row_bytes)
        if not (count := batch.count):
            return None
        if not self.appender.pending:
            return self.write(batch.pack(0, count))
        if batch.steps is None:
            return self._write_pending(lambda put, sums: batch.pack_joined(0, count, 0, put | sums))
        joins, ahead = (batch.first_from(self.appender.iter + more) for more in (0, 1))
        if joins == count:
            return self.write(batch.pack(0, count))

        def arrange(put: Row, sums: Row) -> list[Record]:
            before = batch.pack_joined(0, ahead, joins, sums)
            return [*before, *self._own_row(put), *batch.pack_joined(ahead, count, joins, sums)]

        return self._write_pending(arrange, batch.steps[joins], leaves_put=ahead == count)

    def observe(
        self,
        key: str,
        value: Any,
        weight: Any = 1,
        *,
        std: bool = False,
        quantiles: Any = (),
        window: int | None = None,
    ) -> None:
        key = self.full_key(key)
        self.aggregates.observe(key, value, weight, check_options(key, std, quantiles, window))

    def put(self, key: str, value: Any) -> None:
        self.put_at({self.full_key(key): value}, None, prefix="")

    def put_all(self, values: Mapping[str, Any]) -> None:
        self.put_at(values, None, self.prefix())

    def put_at(self, values: Mapping[str, Any], step: int | None, prefix: str) -> None:
        """Add to the pending row or, if `step` is another one, write a row there."""
        self.check_open()
        row = rows.freeze_each(values, prefix, self.max_row_bytes)
        if step is None or step == self.appender.iter:
            self._hold(row)
        elif row:
            self.write([rows.pack(row, step, None, self.max_row_bytes)])

    def step(self, flush: bool = False) -> None:
        self.write_pending(1)
        if flush and (session := self._to.session):
            if running_loop():
                session.wake()
            else:
                session.flush(durable=False).result()

    def move_to(self, step: int) -> None:
        self.check_open()
        if step != self.appender.iter:
            self.write_pending()
            self.appender.iter = step

    def write(
        self,
        new: list[Record],
        *,
        at_time: float | None = None,
        root_step: int | None = None,
        urgency: Urgency = "usual",
    ) -> None:
        """Append records, and leave the pending row as it is."""
        self._append(lambda: (new, None), urgency, at_time, root_step)

    def write_pending(self, advance: int = 0, *, urgency: Urgency = "usual") -> None:
        """Write the pending values as a row at the counter, if there are any."""

        def arrange(put: Row, sums: Row) -> list[Record]:
            return self._own_row(put | sums, advance) or [records.no_record(None, advance)]

        self._write_pending(arrange, urgency=urgency)

    def _own_row(self, values: Row, advance: int = 0) -> list[Record]:
        return [rows.pack(values, None, advance, self.max_row_bytes)] if values else []

    def _write_pending(
        self,
        arrange: Callable[[Row, Row], list[Record]],
        sums_step: int | None = None,
        *,
        leaves_put: bool = False,
        at_time: float | None = None,
        urgency: Urgency = "usual",
    ) -> None:
        """Write the records that `arrange` makes of the values that were put, and of the sums."""

        def plan() -> Plan:
            taken = self.appender.pending.copy()
            if leaves_put:
                taken = {None: taken[None]} if None in taken else {}
            new = arrange(*self.aggregates.resolve(taken))
            return rows.check_total(new, self.max_row_bytes), taken

        try:
            self._append(plan, urgency, at_time)
        except RowTooLargeError:
            # Values that were each accepted, but are too large together, get a row each.
            rest = rows.check_total(arrange({}, {}), self.max_row_bytes)
            put, sums = self.aggregates.make_plain()
            for key, step in (dict.fromkeys(put) | dict.fromkeys(sums, sums_step)).items():
                self._append(partial(self._plan_one, key, step), urgency, at_time)
            self.write(rest, at_time=at_time, urgency=urgency)

    def _plan_one(self, key: str, step: int | None) -> Plan:
        taken = {k: value for k, value in self.appender.pending.copy().items() if k == key}
        return [records.pack(records.ROW, taken, step, 0)] if taken else [], taken

    def _append(
        self,
        plan: Callable[[], Plan],
        urgency: Urgency,
        at_time: float | None,
        root_step: int | None = None,
    ) -> None:
        """Plan and append until the records are in, or dropped, or refused."""
        appender, (_, overload, session) = self.appender, self._to
        is_closing, is_dropping, failure = urgency == "closing", False, None
        while True:
            with self.aggregates.lock:  # No observation may come between the plan and the append.
                turn, counter = appender.turn, appender.iter
                planned, taken = plan()
                new = rows.dropped(planned) if is_dropping else planned
                seen = None if taken is None else (turn, counter, taken)
                outcome = appender.append(new, rows.keep(new), seen, at_time, is_closing, root_step)
            if outcome == "stale":
                continue
            if outcome != "full" or session is None or urgency == "optional":
                break
            session.wake()
            # A close waits only once the spare room is gone too, and is never refused.
            if (failure is None) if is_closing else overload.should_wait(failure):
                failure = session.wait_for_room(sum([record.size for record in new]))
            else:
                is_dropping = True
        if outcome == "accepted":
            self.aggregates.note_written(taken or {})
            overload.dropped += sum([record.rows for record in planned]) if is_dropping else 0
        elif urgency == "usual":
            self._refuse(outcome)

    def _hold(self, row: Pending) -> None:
        if (outcome := self.appender.hold(row)) != "accepted":
            self._refuse(outcome)

    def _refuse(self, outcome: str) -> NoReturn:
        if outcome == "closed":
            self.check_open()
        raise ValueError(
            f"iter is {self.appender.iter}, and every step must be below {MAX_STEP}. "
            "Nothing was logged; set iter, or pass step=."
        )
