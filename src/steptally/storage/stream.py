"""A stream's rows: its counter, its pending row, and the one general way into the queue.

The core has shortcuts for `log`, `log_batch`, `put`, `step` and `observe` of plain values. The twin
has one only for `log`. All else comes here. A call plans its records, and one append takes them,
moves the counter and empties the pending row. If that fails or is interrupted, nothing has changed,
so any task, thread or signal handler may call at any instant.

What is pending is of two kinds. Values that were put belong to the counter's step. The sums of the
aggregates join the next row at the counter or past it.

A `log` ends its step, with or without `step=`. The counter stays at a step that was given, but the
sums, and the rows of other streams, belong to the next one from then on.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, Literal, NamedTuple, NoReturn

from steptally import core
from steptally.core import records, reserved
from steptally.core.records import HEAD, Pending, Record
from steptally.errors import StorageClosedError
from steptally.formats.events.proto import read_steps
from steptally.schema.journal import Note, unfinished_note
from steptally.schema.layout import BUILT_IN_SINKS, MAX_STEP, Row
from steptally.storage.aggregates import check_options
from steptally.storage.aggregates.sums import Aggregates
from steptally.storage.backlog import Overload
from steptally.storage.client.run_client import RunClient
from steptally.storage.resume.start import Start
from steptally.storage.settings import DeclaredSink
from steptally.storage.values import RowTooLargeError, check_key, check_step, rows, without_tensors
from steptally.storage.values.log_batch import ColumnRows
from steptally.storage.values.recipes import Recipe
from steptally.util.background import running_loop

# At a full queue, a usual row follows `on_full`, a closing one may use the spare room, and an
# optional one is left out.
Urgency = Literal["usual", "closing", "optional"]
Plan = tuple[list[Record], Pending | None]  # Records, and the pending values that they hold.


class Destination(NamedTuple):
    """What the streams of one run share."""

    queue: core.Queue
    overload: Overload
    client: RunClient | None  # None if nothing is written, and then the queue is never full.
    note: Callable[[Note, int | None], None]  # Adds to the journal, at that step of the root.


class Stamps(NamedTuple):
    """What a call says of its rows' time and `_root_iter`. None stands for the present one."""

    time: float | None = None
    root_step: int | None = None


NOW = Stamps()


@dataclass
class Reservation:
    """The place in the queue of one row of `alog`. `Stream.reserve` sets the last three fields."""

    most_bytes: Callable[[Row], int]  # The room for the row, with these pending values in it.
    step: int | None
    joining: Row = field(default_factory=dict)
    head: records.Head | None = None
    end: int | None = None  # None unless the place was taken.


class Stream:
    """Turns the calls on one stream into records, and appends them to the run's queue.

    Its `appender`, from the core, holds the counter and the pending row. This class decides which
    pending values join which row, and what happens when the queue is full.
    """

    def __init__(
        self,
        to: Destination,
        number: int,
        name: str,
        sinks: tuple[DeclaredSink, ...],
        start: Start,
        root: "Stream | None",
    ) -> None:
        """`name` is its directory below the run's. With a `root`, rows carry that one's step."""
        self.name = name
        self.sinks = sinks
        self.sink_names = tuple(sink.name for sink in sinks)
        above: core.Appender | None = None if root is None else root.appender
        self.appender: core.Appender = core.Appender(to.queue, number, start.step, above, self)
        self.appender.next_step += start.has_ended
        has_jsonl = BUILT_IN_SINKS["jsonl"] in self.sink_names
        self.aggregates = Aggregates(start, self.appender, self._hold, has_jsonl=has_jsonl)
        self.max_row_bytes = to.queue.max_row_bytes
        self._to = to
        self._root = root
        self._last_filled: tuple[bytes, bytes] | None = None  # The last row, if `alog` reserved it.

    @property
    def open_step(self) -> int:
        """The first step that no `log` has ended."""
        return max(self.appender.iter, self.appender.next_step)

    def check_open(self) -> None:
        if (refusal := self._to.queue.refusal) is not None:
            raise StorageClosedError(refusal)

    def prefix(self) -> str:
        return self.appender.get_prefix() if self.appender.get_prefix else ""

    def full_key(self, key: str) -> str:
        self.check_open()
        return check_key(key, self.prefix())

    def last_row(self, max_bytes: float = inf) -> Row | None:
        if (last := self._last_finished()) is None or len(last[1]) > max_bytes:
            return None
        head = records.read_head(last[0])
        return head.stamps() | records.unpack_values(head, last[1])

    def log(self, values: Mapping[str, Any], step: Any = None, *, root_step: Any = None) -> None:
        self.check_open()
        # Reading a tensor runs Python, which the shortcut must not. It gets a second try.
        if (row := without_tensors(values, self.prefix())) is None:
            self.log_at(None, values, step, root_step)
        else:
            given = {"step": step, "root_step": root_step}
            self.appender.log(row, **{name: at for name, at in given.items() if at is not None})

    def log_at(
        self, at_time: float | None, values: Mapping[str, Any], step: Any, root_step: Any = None
    ) -> None:
        self.check_open()
        step = None if step is None else check_step(step)
        stamps = Stamps(at_time, self._check_root_step(root_step))
        row = rows.freeze_row(values, self.prefix(), self.max_row_bytes)
        advance, limit = int(step is None), self.max_row_bytes
        if not self.appender.pending:
            return self.write([rows.pack(row, step, advance, limit)], stamps)
        return self._join(step, lambda more: rows.pack(more | row, step, advance, limit), stamps)

    def reserve(self, place: Reservation, root_step: Any) -> None:
        """Do all that `log` would, with an empty place for its row. Calls must not overlap."""
        root_step, step, now = self._check_root_step(root_step), place.step, time.time()
        if root_step is None and self._root:
            root_step = self._root.open_step

        def take(joining: Row) -> Record:
            if (size := place.most_bytes(joining)) > self.max_row_bytes and joining:
                raise rows.batch_too_large(self.max_row_bytes)  # They get rows of their own.
            record = reserved.place_for(min(size, self.max_row_bytes), step, int(step is None))
            at = self.appender.iter if step is None else step
            stamps = root_step is not None, at, now, root_step or 0
            place.joining, place.head = joining, records.Head(record.size, 0, 1, 0, 0, *stamps)
            return record

        self._last_filled, end_before = self._last_finished(), self.appender.reserved_end
        try:
            self._join(step, take, Stamps(now, root_step))
        finally:
            if self.appender.reserved_end != end_before or (place.head and not self._to.client):
                place.end = self.appender.reserved_end

    def fill(self, place: Reservation, values: Row) -> None:
        """Give a reserved place its row. With no values, the writer passes it over."""
        assert place.head and place.end is not None
        record = rows.pack(values, None, 0, place.head.size - HEAD.size) if values else None
        if client := self._to.client:
            with client.memory.queue_area() as area:
                reserved.fill(area, place.end - place.head.size, record)
            client.wake()  # The writer may be waiting at that place.
        if record and (kept := rows.keep([record])):
            head = place.head._replace(size=record.size, map_size=len(record.parts[0]))
            self._last_filled = HEAD.pack(*head), kept

    def _last_finished(self) -> tuple[bytes, bytes] | None:
        last = self.appender.last()
        return self._last_filled if last and reserved.is_first_in(last[0]) else last

    def _check_root_step(self, root_step: Any) -> int | None:
        if root_step is None:
            return None
        if self._root is None:
            raise ValueError(
                "root_step= is for the rows of a stream. Nothing was logged; on the root storage, "
                "pass step=."
            )
        return check_step(root_step, "root_step")

    def _join(self, step: int | None, pack: Callable[[Row], Record], stamps: Stamps) -> None:
        """Write the record that `pack` makes of the pending values that belong in it."""
        if step is not None and step < self.appender.iter:
            return self.write([pack({})], stamps)

        def arrange(put: Row, sums: Row) -> list[Record]:
            return [pack(put | sums)] if step is None else [*self._own_row(put), pack(sums)]

        return self._write_pending(arrange, step, stamps)

    def log_batch(
        self, columns: Mapping[str, Any], steps: Any = None, *, root_step: Any = None
    ) -> None:
        self.check_open()
        stamps = Stamps(None, self._check_root_step(root_step))
        given = ColumnRows(columns, steps, self.prefix(), self.max_row_bytes)
        if not (count := given.count):
            return None
        if not self.appender.pending or (joins := given.first_from(self.appender.iter)) == count:
            return self.write(given.pack(0, count), stamps)

        def arrange(put: Row, sums: Row) -> list[Record]:
            if given.steps is None:
                return given.pack_from(0, put | sums)
            return [*given.pack(0, joins), *self._own_row(put), *given.pack_from(joins, sums)]

        step = None if given.steps is None else given.steps[joins]
        return self._write_pending(arrange, step, stamps)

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

    def put_media(
        self,
        key: str,
        recipe: Recipe,
        step: int | None,
        folder: str | None = None,
        at_time: float | None = None,
    ) -> None:
        """Write a row with one recipe. `key` is full, and `folder` is for the recipe's file."""
        step = None if step is None else check_step(step)
        record = rows.pack({key: (folder, *recipe)}, step, None, self.max_row_bytes, records.MEDIA)
        self.write([record], Stamps(at_time))

    def put_serialized(self, sink: str, data: bytes) -> None:
        self.check_open()
        if sink not in ("tensorboard", "mindspore") or sink not in self.sink_names:
            raise ValueError(
                f'put_serialized() needs "tensorboard" or "mindspore" among this storage\'s '
                f"sinks; got {sink!r}, and it has {self.sink_names}"
            )
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"the {sink} event must be bytes, not {type(data).__name__}")
        try:
            step, _ = read_steps(payload := bytes(data))
        except ValueError as error:
            raise ValueError(f"the {sink} event is not a serialized Event: {error}") from None
        row, step = {str.__str__(sink): payload}, None if step is None else check_step(step)
        self.write([rows.pack(row, step, None, self.max_row_bytes, records.SERIALIZED)])

    def step(self, flush: bool = False) -> None:
        def arrange(put: Row, sums: Row) -> list[Record]:
            return self._own_row(put | sums, 1) or [records.no_record(None, 1)]

        self._write_pending(arrange)
        if flush and (client := self._to.client):
            if running_loop():
                client.wake()
            else:
                client.flush(durable=False).result()

    def move_to(self, step: int) -> None:
        """Set the counter. That step is open, even if a `log` has ended it before."""
        self.check_open()
        if step not in (self.appender.iter, self.open_step):
            self.write_pending()
        elif step != self.appender.iter:  # The sums belong to that step already.
            self._write_pending(lambda put, _: self._own_row(put), leaves_sums=True)
        self.appender.iter = self.appender.next_step = step

    def write(self, new: list[Record], stamps: Stamps = NOW, urgency: Urgency = "usual") -> None:
        """Append records, and leave the pending row as it is."""
        at_time, root_step = stamps
        # Try without the lock and the plan first, which would add a third to the cost of a call.
        if self.appender.append(new, rows.keep(new), None, at_time, False, root_step) != "accepted":
            self._append(lambda: (new, None), stamps, urgency)

    def write_pending(self, urgency: Urgency = "usual") -> None:
        """Write what is pending without ending a step: the sums at the open one."""
        if (step := min(self.open_step, MAX_STEP - 1)) <= self.appender.iter:
            return self._write_pending(lambda put, sums: self._own_row(put | sums), urgency=urgency)

        def arrange(put: Row, sums: Row) -> list[Record]:
            later = [rows.pack(sums, step, None, self.max_row_bytes)] if sums else []
            return [*self._own_row(put), *later]

        has_sums = None in self.appender.pending
        self._write_pending(arrange, step, urgency=urgency)
        if has_sums and urgency == "closing":  # Or the next open would skip that step.
            self._to.note(unfinished_note(self.name, step), None)
        return None

    def _own_row(self, values: Row, advance: int = 0) -> list[Record]:
        return [rows.pack(values, None, advance, self.max_row_bytes)] if values else []

    def _write_pending(
        self,
        arrange: Callable[[Row, Row], list[Record]],
        sums_step: int | None = None,
        stamps: Stamps = NOW,
        *,
        leaves_sums: bool = False,
        urgency: Urgency = "usual",
    ) -> None:
        """Write the records that `arrange` makes of the values that were put, and of the sums."""
        leaves_sums |= self.aggregates.is_interrupted() and urgency != "closing"
        step = self.appender.iter if sums_step is None else sums_step
        has_ended = step < self.appender.next_step

        def plan() -> Plan:
            taken = self.appender.pending.copy()
            if leaves_sums:
                taken.pop(None, None)
            new = arrange(*self.aggregates.resolve(taken, step_has_ended=has_ended))
            return rows.check_total(new, self.max_row_bytes), taken

        def make_plain() -> dict[str, int | None]:
            if leaves_sums:
                return {key: None for key in self.appender.pending.copy() if key is not None}
            put, sums, taken = self.aggregates.make_plain(step_has_ended=has_ended)
            self._carry_over(taken, step, stamps)
            return dict.fromkeys(put) | dict.fromkeys(sums, sums_step)

        try:
            self._append(plan, stamps, urgency, sums_step)
        except RowTooLargeError:
            # Values that were each accepted, but are too large together, get a row each.
            rest = rows.check_total(arrange({}, {}), self.max_row_bytes)
            for key, its_step in self.aggregates.locked(make_plain).items():
                self._append(partial(self._plan_one, key, its_step), stamps, urgency)
            self.write(rest, stamps, urgency)

    def _plan_one(self, key: str, step: int | None) -> Plan:
        taken = {k: value for k, value in self.appender.pending.copy().items() if k == key}
        return [records.pack(records.ROW, taken, step, 0)] if taken else [], taken

    def _append(
        self,
        plan: Callable[[], Plan],
        stamps: Stamps,
        urgency: Urgency,
        sums_step: int | None = None,
    ) -> None:
        """Plan and append until the records are in, or dropped, or refused."""
        appender, overload, client = self.appender, self._to.overload, self._to.client
        is_closing, is_dropping, failure = urgency == "closing", False, None

        def try_once() -> tuple[str, list[Record]]:
            turn, counter = appender.turn, appender.iter
            planned, taken = plan()
            new = rows.dropped(planned) if is_dropping else planned
            seen = None if taken is None else (turn, counter, taken)
            kept = rows.keep(new)
            outcome = appender.append(new, kept, seen, stamps.time, is_closing, stamps.root_step)
            if outcome == "accepted" and taken:
                step = counter if sums_step is None else sums_step
                self._carry_over(taken, step, stamps, is_dropped=is_dropping)
            return outcome, planned

        while True:
            # No observation may come between the plan and the append, and no mark before its notes.
            outcome, planned = self.aggregates.locked(try_once)
            if outcome == "stale":
                continue
            if outcome != "full" or client is None or urgency == "optional":
                break
            client.wake()
            # A close waits only once the spare room is gone too, and is never refused.
            if (failure is None) if is_closing else overload.should_wait(failure):
                failure = client.wait_for_room(sum([record.size for record in planned]))
            else:
                is_dropping = True
        if outcome == "accepted":
            overload.dropped += sum([record.rows for record in planned]) if is_dropping else 0
        elif urgency == "usual":
            self._refuse(outcome)

    def _carry_over(
        self, taken: Pending, step: int, stamps: Stamps, *, is_dropped: bool = False
    ) -> None:
        """Journal what outlasts the sums written at `step`, so that it is rewound with that row."""
        notes = self.aggregates.note_written(taken, self.name)
        for note in () if is_dropped else notes:
            self._to.note(note, stamps.root_step if self._root else step)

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
