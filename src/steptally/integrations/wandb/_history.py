"""wandb's steps and commits: a current step, and a row that is open at it.

Every call is written at once, so a kill loses none. One that adds to the open row becomes another
line at that step, and a note tells readers to join its keys to the row. A call at a lower step,
which wandb would discard, gets a row of its own.

There is no lock, which would cost as much as the rest of `log`. Instead the step and the open row
are read and changed with no call in between, where CPython neither switches threads nor runs a
signal handler.
"""

import sys
import time
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

from steptally.errors import SteptallyError, StorageClosedError
from steptally.integrations._lenient import Lenient, as_scalar
from steptally.integrations.wandb._media import as_media
from steptally.integrations.wandb._metrics import Metrics
from steptally.integrations.wandb._shard import Shard
from steptally.integrations.wandb._table import Table
from steptally.schema.layout import MAX_STEP, Row
from steptally.schema.wandb_record import JOINED, OPENED, TABLE_STEP
from steptally.storage.hosted import HostedStorage, as_text, check_step


class History:
    """A run's `log`. The run's other parts reach its shard, metrics and warnings through this."""

    def __init__(self, shard: Shard, metrics: Metrics) -> None:
        self.shard, self.metrics, self.lenient = shard, metrics, Lenient()
        self.step = 0
        self._open_row: Row = {}
        self._merged_row: Row = {}  # The last open row that was copied, so that calls can join it.
        # For each key that needs no conversion, the immutable type that it last had.
        self._kinds: dict[str, type] = {}
        self._due: set[Callable[[], None]] = set()  # Tasks to do before the next row.
        self._checks: set[Callable[[], None]] = set()
        self._expects_others = False
        self._last, self._defined = metrics.digest.last, metrics.digest.definitions
        self._append: Callable[[Row, int], None] = lambda row, step: shard.storage.log(row, step)
        shard.when_opened.append(self._use_storage)

    def log(
        self,
        data: Mapping[str, Any],
        step: int | None = None,
        commit: bool | None = None,
        sync: object = None,
    ) -> None:
        """Add values to the row of `step`, or of the current one. Without `step`, commit it.

        Within the open row, a key's last value wins. A step below the current one gets a row of its
        own, and changes nothing else. So does a fraction: 2.5 is written at 2. Readers may take a
        late call at the highest step written for one more line of that step's row.

        A tensor with one element becomes a number, and a longer one a list. Numbers and text under
        known keys are cheapest. A tensor, a nested or reserved key, or a `define_metric` costs
        more.
        """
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
            return self._log_leniently(row, step, error)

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
        """Return the step as an integer. One that is no number stands for the current step."""
        try:
            return None if step is None else check_step(int(step))
        except Exception:
            self.lenient.warn_once("\0step", f"{as_text(step)[:100]} is no step; run.step is used.")
            return self.step

    def leave_shortcut(self, task: Callable[[], None] | None = None) -> None:
        """Make the next `log` take the general way, which finds the storage and does the task."""
        if task:
            self._due.add(task)
        self._kinds = {}

    def add_check(self, check: Callable[[], None]) -> None:
        """Call `check` before the next row, and at each `run_checks` from now on."""
        self._checks.add(check)
        self.leave_shortcut(check)

    def run_checks(self) -> None:
        for check in list(self._checks):
            check()

    def expect_others(self) -> None:
        """The run is being forked or sent. The next `log` goes on after those who have ended."""
        self._expects_others = True
        self.leave_shortcut()

    def leave_to_parent(self) -> None:
        """In a forked child, whose first `log` opens a shard."""
        self._kinds, self._due, self._expects_others = {}, set(), False

    def take_values(self, data: Row, step: int) -> Row:
        """Return a flat row of copies. Tables and media are written apart, at `step`."""
        row = {}
        for key, value in self.lenient.flat(data).items():
            if _is_number(value):
                row[key] = value
                continue
            with self.lenient.skipping(key):  # A bad value costs only itself.
                if (more := self.put_apart(key, value, step)) is None:
                    row[key], _ = self.lenient.copy(key, as_scalar(value))
                else:
                    row |= self.take_values(more, step)
        return row

    def put_apart(self, key: str, value: Any, step: int) -> Row | None:
        """Write a table or a medium, and return what else it brings; or None for other values."""
        if "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame):
            value = Table(dataframe=value)
        if isinstance(value, Table):
            value.write_to(storage := self.shard.storage, key, step, self.lenient)
            if step > storage.notes.get(TABLE_STEP, -1):
                storage.note({TABLE_STEP: step}, step)
            return {}
        if media := as_media(value):
            self.shard.storage.put_media(key, media.recipe(), step)
            return media.extras_under(key)
        is_list = isinstance(value, list | tuple) and value
        if is_list and (isinstance(value[0], Table) or as_media(value[0])):
            return {f"{key}/{index}": item for index, item in enumerate(value)}
        return None

    def _use_storage(self, storage: HostedStorage) -> None:
        self._append, self._open_row = storage.log, {}
        self.step = max(self.step, storage.iter, storage.notes.get(TABLE_STEP, -1) + 1)
        opened = time.time()
        storage.note({f"{OPENED}{opened}": opened}, 0)

    def _take(self, data: Row, step: Any) -> Row:
        """The general way: do what is due, and convert the values."""
        _ = self.shard.storage  # It opens a fork's shard, and raises if the run is finished.
        kinds, at = self._kinds, self.whole(step)
        if self._expects_others and step is None and not self._open_row:
            self._expects_others, reached = False, self.shard.next_step_of_others()
            self.step = max(self.step, reached)
        due, self._due = self._due, set()
        for task in due:
            task()
        row = self.take_values(data, self.step if at is None else at)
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
            self.metrics.add_axes(row)
        if earlier:
            storage = self.shard.storage
            if new := [JOINED + key for key in row if JOINED + key not in storage.notes]:
                storage.note(dict.fromkeys(new, True), step)
        self.metrics.digest.add(row, earlier or ())
        try:
            self._append(row, step)
        except Exception as error:
            self._log_leniently(row, step, error)

    def _log_leniently(self, row: Row, step: int, error: Exception) -> None:
        """A bad value may have the type of a good one, as a huge integer does."""
        if isinstance(error, SteptallyError) and not isinstance(error, StorageClosedError):
            raise error
        self.lenient.log(self.shard.storage, self.take_values(row, step), step)


def _is_same(step: Any, whole: int | None) -> bool:
    try:
        return bool(step == whole)
    except Exception:  # As for an array.
        return False


def _is_number(value: Any) -> bool:
    """numpy's scalars keep their type, by which `log` knows the next one."""
    numpy = sys.modules.get("numpy")
    is_numpy = numpy and isinstance(value, numpy.floating | numpy.integer) and value.itemsize <= 8
    return type(value) is float or bool(is_numpy)
