"""wandb's steps and commits: a current step, and a row that is open at it.

A higher step commits the open row. A lower one, which wandb would discard, gets a row of its own.

There is no lock, which would cost as much as the rest of `log`. Instead the step and the open row
are read and changed with no call in between, where CPython neither switches threads nor runs a
signal handler.
"""

from collections.abc import Mapping
from numbers import Number
from typing import Any

from steptally.core.records import Row
from steptally.errors import SteptallyError
from steptally.integrations._lenient import Lenient
from steptally.integrations.wandb._metrics import Metrics
from steptally.integrations.wandb._storage import WandbStorage
from steptally.integrations.wandb._values import take_values
from steptally.integrations.wandb.errors import UsageError
from steptally.layout import MAX_STEP
from steptally.storage.values import as_text, check_step


class History:
    def __init__(self, storage: WandbStorage, metrics: Metrics, lenient: Lenient) -> None:
        self.step = storage.iter
        self._open_row: Row = {}
        # For each key that needs no conversion, the immutable type that it last had.
        self._kinds: dict[str, type] = {}
        self._is_closed = False
        self._storage, self._metrics, self._lenient = storage, metrics, lenient
        self._append, self._last, self._defined = storage.log, metrics.last, metrics.defined

    def log(
        self,
        data: Mapping[str, Any],
        step: int | None = None,
        commit: bool | None = None,
        sync: object = None,
    ) -> None:
        """Add values to the row of `step`, or of the current one. Without `step`, commit it."""
        row, kinds = {**data}, self._kinds
        try:
            for key in row:
                if type(row[key]) is not kinds[key]:
                    raise KeyError(key)
        except KeyError:
            row = self._take(row, step)
        # The two usual calls are spelt out, for speed. `_merge` and `_write` have the rules.
        if step is None and commit is None and not self._open_row:
            at = self.step
            self.step = at + 1
        elif type(step) is int and not commit and self.step < step < MAX_STEP:
            row, self._open_row = self._open_row, row
            at, self.step = self.step, step
        else:
            whole = self.whole(step)
            if whole is not step and not _is_same(step, whole):
                return self._write(row, whole or 0, is_late=True)  # It must replace no value.
            return self._merge(row, whole, step is None if commit is None else commit)
        if self._defined or not row:
            return self._write(row, at)
        self._last |= row
        append = self._append
        try:
            return append(row, at)
        except Exception as error:
            return self._mend(row, at, error)

    def log_apart(self, data: Mapping[str, Any], step: int) -> None:
        """Write a row at once, which no later value replaces."""
        self.log({}, step)
        self._write(self._take({**data}, step), step, is_late=step < self.step)

    def whole(self, step: Any) -> int | None:
        try:
            return None if step is None else check_step(int(step))
        except Exception:
            self._lenient.warn_once(
                "\0step", f"{as_text(step)[:100]} is no step; run.step is used."
            )
            return self.step

    def catch_up(self, key: str) -> None:
        """Call this before the summary's `key` is assigned."""
        if self._open_row:
            self._storage.iter = self.step  # The step by which that change is rewound.
        if key in self._open_row:  # Its commit would replace the newer value.
            row, self._open_row = self._open_row, {}
            self._write(row, self.step)

    def close(self) -> None:
        self._is_closed = True
        self._kinds.clear()
        if self._open_row:
            self._merge({}, None, commit=True)

    def _take(self, data: Row, step: Any) -> Row:
        if self._is_closed:
            raise UsageError("This run is finished, so nothing was logged. Call wandb.init().")
        at = self.whole(step)
        row = take_values(data, self._storage, self.step if at is None else at, self._lenient)
        for key, value in row.items():
            if isinstance(value, float | int | str | None | Number):
                self._kinds[key] = type(value)
        return row

    def _merge(self, row: Row, step: int | None, commit: bool) -> None:
        earlier, current = self._open_row, self.step
        step = current if step is None else step
        if step < current:
            return self._write(row, step, is_late=True)
        if step == current:
            earlier |= row
            earlier, row = {}, earlier
        self._open_row, self.step = ({}, step + 1) if commit else (row, step)
        self._write(earlier, current)
        return self._write(row, step) if commit else None

    def _write(self, row: Row, step: int, is_late: bool = False) -> None:
        if not row:
            return
        if self._defined:
            self._metrics.observe(row, is_late=is_late)
        self._last |= row
        try:
            self._append(row, step)
        except Exception as error:
            self._mend(row, step, error)

    def _mend(self, row: Row, step: int, error: Exception) -> None:
        """A bad value may have the type of a good one, as a huge integer does."""
        if isinstance(error, SteptallyError):
            raise error
        self._lenient.log(self._storage, take_values(row, self._storage, step, self._lenient), step)


def _is_same(step: Any, whole: int | None) -> bool:
    try:
        return bool(step == whole)
    except Exception:  # As for an array.
        return False
