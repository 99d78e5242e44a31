"""wandb's steps and commits: a current step, and a row that is open at it.

Every call is written at once, so a kill loses none. One that adds to the open row becomes another
line at that step, and a note tells readers to join its keys to the row. A call at a lower step,
which wandb would discard, gets a row of its own.

There is no lock, which would cost as much as the rest of `log`. Instead the step and the open row
are read and changed with no call in between, where CPython neither switches threads nor runs a
signal handler.
"""

import time
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

from steptally.errors import SteptallyError, StorageClosedError
from steptally.integrations._lenient import Lenient
from steptally.integrations.wandb._metrics import Metrics
from steptally.integrations.wandb._shard import Shard
from steptally.integrations.wandb._values import take_values
from steptally.schema.layout import MAX_STEP, Row
from steptally.schema.wandb_record import JOINED, OPENED
from steptally.storage.hosted import HostedStorage, as_text, check_step


class History:
    def __init__(self, shard: Shard, metrics: Metrics, lenient: Lenient) -> None:
        self.step = 0
        self._open_row: Row = {}
        self._merged_row: Row = {}  # The last open row that was copied, so that calls can join it.
        # For each key that needs no conversion, the immutable type that it last had.
        self._kinds: dict[str, type] = {}
        self._due: set[Callable[[], None]] = set()
        self._expects_others = False
        self._shard, self._metrics, self._lenient = shard, metrics, lenient
        self._last, self._defined = metrics.digest.last, metrics.digest.definitions
        self._append: Callable[[Row, int], None] = lambda row, step: shard.storage.log(row, step)
        shard.when_opened.append(self._go_on_in)

    def log(
        self,
        data: Mapping[str, Any],
        step: int | None = None,
        commit: bool | None = None,
        sync: object = None,
    ) -> None:
        """Add values to the row of `step`, or of the current one. Without `step`, commit it."""
        kinds: Any
        row, kinds = {**data}, self._kinds
        try:
            for key in row:
                if type(row[key]) is not kinds[key]:
                    raise KeyError(key)
        except KeyError:
            kinds = None  # The general way comes after this block, or its errors would cite this.
        if kinds is None:
            row = self._take(row, step)
        # The two usual calls are spelt out, for speed. `_merge` and `_write` have the rules.
        if step is None and commit is None and not self._open_row:
            step = self.step
            self.step = step + 1
        elif type(step) is int and not commit and self.step < step < MAX_STEP:
            self.step, self._open_row = step, row
        else:
            whole = self.whole(step)
            if whole is not step and not _is_same(step, whole):
                return self._write(row, whole or 0, None)  # It must replace no value.
            return self._merge(row, whole, step is None if commit is None else commit)
        if self._defined or not row:
            return self._write(row, step, {})
        self._last |= row
        append = self._append
        try:
            return append(row, step)
        except Exception as error:
            return self._mend(row, step, error)

    def log_apart(self, data: Mapping[str, Any], step: int) -> None:
        """Write a row that is no part of the open one."""
        row = self._take({**data}, step)
        self.log({}, step)
        self._write(row, step, None if step < self.step else {})

    @property
    def last_step(self) -> int:
        """The step of the last `log`, to which what is saved or assigned after it belongs."""
        return self.step if self._open_row else max(self.step - 1, 0)

    def whole(self, step: Any) -> int | None:
        try:
            return None if step is None else check_step(int(step))
        except Exception:
            self._lenient.warn_once(
                "\0step", f"{as_text(step)[:100]} is no step; run.step is used."
            )
            return self.step

    def leave_shortcut(self, task: Callable[[], None] | None = None) -> None:
        """Make the next `log` take the general way, which finds the storage and does the task."""
        if task:
            self._due.add(task)
        self._kinds = {}

    def expect_others(self) -> None:
        """The run is being forked or sent. The next `log` goes on after those who have ended."""
        self._expects_others = True
        self.leave_shortcut()

    def leave_to_parent(self) -> None:
        """In a forked child, whose first `log` opens a shard."""
        self._kinds, self._due, self._expects_others = {}, set(), False

    def _go_on_in(self, storage: HostedStorage) -> None:
        self._append, self._open_row, self.step = storage.log, {}, max(self.step, storage.iter)
        opened = time.time()
        storage.note({f"{OPENED}{opened}": opened}, 0)

    def _take(self, data: Row, step: Any) -> Row:
        storage, kinds, at = self._shard.storage, self._kinds, self.whole(step)
        if self._expects_others and step is None and not self._open_row:
            self._expects_others, reached = False, self._shard.next_step_of_others()
            self.step = max(self.step, reached)
        due, self._due = self._due, set()
        for task in due:
            task()
        row = take_values(data, storage, self.step if at is None else at, self._lenient)
        for key, value in row.items():
            if isinstance(value, float | int | str | None | Number):
                kinds[key] = type(value)
        return row

    def _merge(self, row: Row, step: int | None, commit: bool) -> None:
        step = self.step if step is None else step
        if step < self.step:
            return self._write(row, step, None)
        earlier = self._open_row if step == self.step else {}
        if earlier is not self._merged_row:  # Another thread may still be writing that very dict.
            earlier = self._merged_row = {**earlier}
        self._open_row, self.step = ({}, step + 1) if commit else (earlier, step)
        self._write(row, step, earlier)
        earlier |= row
        return None

    def _write(self, row: Row, step: int, earlier: Row | None) -> None:
        """`earlier` has what the step's row holds already. It is None for a late row."""
        if not row:
            return
        if self._defined and earlier is not None:  # The axes have moved on since a late row's step.
            self._metrics.add_axes(row)
        if earlier:
            storage = self._shard.storage
            if new := [JOINED + key for key in row if JOINED + key not in storage.notes]:
                storage.note(dict.fromkeys(new, True), step)
        self._metrics.digest.add(row, earlier or ())
        try:
            self._append(row, step)
        except Exception as error:
            self._mend(row, step, error)

    def _mend(self, row: Row, step: int, error: Exception) -> None:
        """A bad value may have the type of a good one, as a huge integer does."""
        if isinstance(error, SteptallyError) and not isinstance(error, StorageClosedError):
            raise error
        storage = self._shard.storage
        self._lenient.log(storage, take_values(row, storage, step, self._lenient), step)


def _is_same(step: Any, whole: int | None) -> bool:
    try:
        return bool(step == whole)
    except Exception:  # As for an array.
        return False
