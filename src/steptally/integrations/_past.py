"""The steps that a run has when a trainer starts, and how to go on from the trainer's step."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from typing import Any

from steptally.schema.layout import STEP

RowTest = Callable[[Mapping[str, Any]], bool]


class Past:
    """`is_trainers` picks the rows whose steps are on the trainer's counter."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], is_trainers: RowTest) -> None:
        self._steps = array("q")  # Of all rows, in the order of their writing.
        self._is_trainers = bytearray()
        for row in rows:
            self._steps.append(row[STEP])
            self._is_trainers.append(is_trainers(row))
        self.trainer_steps = set(compress(self._steps, self._is_trainers))

    @property
    def is_mostly_trainers(self) -> bool:
        return 2 * len(self.trainer_steps) > len(set(self._steps))

    def resume_option(self, step: int) -> int | bool:
        """Return the `resume=` that sets aside the rows from `step` on, or True to keep all."""
        if not self.trainer_steps or max(self._steps) + 1 < step or self._has_other_steps(step):
            return True
        # A rewind that keeps no row would take the steps before the first log for lost ones.
        return step if min(self._steps) < step else min(step, 1)

    def _has_other_steps(self, step: int) -> bool:
        """Say whether a row from before the checkpoint is at `step` or later.

        Its step then counts something else, such as tokens, and a rewind would take it too.
        """
        last_kept = max((own for own in self.trainer_steps if own < step), default=None)
        rows = enumerate(zip(self._steps, self._is_trainers, strict=True))
        end = next((index for index, row in rows if row == (last_kept, True)), 0)
        return any(earlier >= step for earlier in self._steps[:end])
