"""A stream's rows: its counter, its pending row, and the one general way into the queue.

The core has shortcuts for `log`, `log_batch`, `put` and `step` of plain values. All else comes
here, and so does everything where there is no compiled core. A call plans its records, and one
append takes them, moves the counter and empties the pending row. If that fails or is interrupted,
nothing has changed, so any task, thread or signal handler may call at any instant.
"""

from collections.abc import Callable, Mapping, Sequence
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
from steptally.storage.aggregates import Aggregates, Pending
from steptally.storage.batches import Batch
from steptally.storage.media import Media
from steptally.storage.overload import Overload
from steptally.storage.settings import DeclaredSink
from steptally.storage.values import RowTooLargeError, check_key, check_step

# What a full queue means for rows that are not the user's call: a close's, and the monitor's.
Urgency = Literal["usual", "closing", "optional"]
Plan = tuple[list[Record], Pending]  # Records, and the pending values that they hold.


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
        if step is None and self.appender.pending:
            return self.write_pending(row, advance=1, at_time=at_time)
        record = rows.pack(row, step, int(step is None), self.max_row_bytes)
        if step is not None and step > self.appender.iter and self.appender.pending:
            return self.write_pending(after=[record], at_time=at_time)
        return self.write([record], at_time=at_time)

    def log_batch(self, columns: Mapping[str, Any], steps: Any = None) -> None:
        self.check_open()
        batch = Batch(columns, steps, self.prefix(), self.max_row_bytes)
        if not batch.count:
            return None
        if self.appender.pending and batch.steps is None:
            return self.write_pending(batch.row(0), advance=1, after=batch.pack(1, batch.count))
        # As with `log`, the pending row is written just before the first step past the counter.
        if self.appender.pending and (ahead := batch.first_past(self.appender.iter)) is not None:
            before, after = batch.pack(0, ahead), batch.pack(ahead, batch.count)
            return self.write_pending(before=before, after=after)
        return self.write(batch.pack(0, batch.count))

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
        self.write_pending(advance=1)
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
        self, new: list[Record], *, at_time: float | None = None, urgency: Urgency = "usual"
    ) -> None:
        """Append records, and leave the pending row as it is."""
        self._append(lambda: (new, {}), urgency, at_time)

    def write_pending(
        self,
        row: Row | None = None,
        advance: int = 0,
        *,
        before: Sequence[Record] = (),
        after: Sequence[Record] = (),
        at_time: float | None = None,
        urgency: Urgency = "usual",
    ) -> None:
        """Write the pending values, joined by `row`, at the counter and between those records."""
        limit = self.max_row_bytes

        def around(values: Row | None) -> list[Record]:
            if values is None:
                return [*before, *([records.no_record(None, advance)] if advance else []), *after]
            record = rows.pack(values, None, advance, limit)
            return rows.check_total([*before, record, *after], limit)

        def plan() -> Plan:
            taken = self.appender.pending.copy()
            return around(self.aggregates.resolve(taken) | (row or {}) if taken else row), taken

        try:
            self._append(plan, urgency, at_time)
        except RowTooLargeError:
            # Values that were each accepted, but are too large together, get a row each.
            rest = around(row)
            for key in self.aggregates.make_plain():
                self._append(partial(self._plan_one, key), urgency, at_time)
            self.write(rest, at_time=at_time, urgency=urgency)

    def _plan_one(self, key: str) -> Plan:
        taken = {k: value for k, value in self.appender.pending.copy().items() if k == key}
        return [records.pack(records.ROW, taken, None, 0)] if taken else [], taken

    def _append(self, plan: Callable[[], Plan], urgency: Urgency, at_time: float | None) -> None:
        """Plan and append until the records are in, or dropped, or refused."""
        appender, (_, overload, session) = self.appender, self._to
        is_closing, is_dropping, failure = urgency == "closing", False, None
        while True:
            with self.aggregates.lock:  # No observation may come between the plan and the append.
                turn = appender.turn
                planned, taken = plan()
                new = rows.dropped(planned) if is_dropping else planned
                outcome = appender.append(
                    new, rows.keep(new), (turn, taken) if taken else None, at_time, is_closing
                )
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
            self.aggregates.note_written(taken)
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
