"""Find the column that counts the steps, and give each row its step."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from steptally.errors import ReadError
from steptally.formats.csv.cells import is_integer, is_plain_number
from steptally.formats.cursor import Cursor
from steptally.formats.records import RawRows, Step, column
from steptally.formats.spelling import flatten
from steptally.schema.layout import ROOT_STEP, STEP, TIME, Row

# Best first. The first four are in the order in which a continued file's counter is found.
_STEP_NAMES = (
    *(STEP, "training_iteration", "iteration", "step"),
    *("global_step", "_step", "trainer/global_step", "time/total_timesteps"),
    *("total_timesteps", "timesteps_total", "timestep", "current_steps", "current_step"),
    *("global_steps", "train/global_step", "training/global_step", "train_step", "training_step"),
    *("global_step/max_steps", "iter_num", "num_updates"),
    *("epoch", "episode", "steps", "timesteps", "iterations", "epochs"),
)
_RANKS = {name: rank for rank, name in enumerate(_STEP_NAMES)}
_STEP_AS_TEXT = re.compile(r"\s*(-?[0-9]{1,19})\s*(/\s*[0-9]+\s*)?")  # "10", or "10/438".
_SAMPLE_ROWS = 200
_TUNE_STEP = "training_iteration"
_ITER_METRIC = f"{STEP}_"


@lru_cache(maxsize=4096)
def step_rank(name: str) -> int | None:
    """Say how good a step column this name makes (0 is best), whatever its case and padding."""
    return _RANKS.get(re.sub(r"[\s-]+", "_", name.lstrip("#").strip().casefold()))


def may_be_step(name: str) -> bool:
    """`val/step` may count the steps of some keys only, so it is never chosen unasked."""
    return step_rank(name) is not None or step_rank(name.rpartition("/")[2]) is not None


class Block(NamedTuple):
    """The rows that were parsed together, with their steps."""

    steps: list[Step]
    rows: list[Row]
    step_column: str | None

    @property
    def height(self) -> int:
        return len(self.rows)

    def flat_rows(self) -> Iterable[Row]:
        """Give every format's rows one shape: `iter` first, nested keys joined by "/"."""
        # A name like time/total_timesteps is a metric in its own right, and stays.
        replaced = None if "/" in (self.step_column or "") else self.step_column
        for step, row in zip(self.steps, self.rows, strict=True):
            flat = {STEP: step, **(flatten(row) if dict in map(type, row.values()) else row)}
            flat[STEP] = step
            if replaced not in (None, STEP, ROOT_STEP) and row.get(STEP) is None:
                flat.pop(replaced, None)
            yield flat


class StepFinder:
    """Gives each row of a file its step, and leaves out and counts those that have none.

    A row's step is its `iter`, else the file's own step column, else its number from 0.
    """

    def __init__(self, cursor: Cursor, step_key: str | None) -> None:
        self._cursor = cursor
        self._step_key = step_key
        self._column = step_key
        self._is_tune = False
        self.rows_seen = 0
        self._rows_kept = 0
        # Of the rows that were left out, how many had each key, and where the first was.
        # None stands for any key.
        self._stepless: Counter[str | None] = Counter()
        self._first_stepless: dict[str | None, str] = {}

    def assign(self, records: RawRows) -> Block:
        if not (rows := records.rows):
            return Block([], [], None)
        if not self.rows_seen:
            self._is_tune = _TUNE_STEP in rows[0] and TIME not in rows[0]
        if self._is_tune and self._step_key != STEP:
            _rename_iter_metric(rows)
        if not self.rows_seen and self._step_key is None:
            self._column = _choose_column(rows[:_SAMPLE_ROWS])
            if self._column is None:
                self._warn_of_unused_steps(rows[0], records.place_of(0))
        steps = column(rows, self._step_key or STEP)
        if set(map(type, steps)) != {int}:
            if self._step_key is None:
                steps = [
                    other if own is None else own
                    for own, other in zip(steps, self._other_steps(rows), strict=True)
                ]
            for step, row in zip(steps, rows, strict=True):
                if type(step) is str and type(row.get(STEP)) is not int and _is_quoted(step, row):
                    _unquote_numbers(row)
            steps = list(map(_as_step, steps))
        self.rows_seen += len(rows)
        if None in steps:
            for index in (index for index, step in enumerate(steps) if step is None):
                logged = [key for key, value in flatten(rows[index]).items() if value is not None]
                for key in (None, *logged):
                    self._stepless[key] += 1
                    self._first_stepless.setdefault(key, records.place_of(index))
            has_step = [step is not None for step in steps]
            steps, rows = list(compress(steps, has_step)), list(compress(rows, has_step))
        self._rows_kept += len(rows)
        return Block(steps, rows, self._column)

    def count_others(self, count: int) -> None:
        """Take note of rows that had an `iter`, and did not come here."""
        self._column = self._column if self.rows_seen else STEP
        self.rows_seen += count
        self._rows_kept += count

    def report(self, key: str | None = None, *, final: bool) -> None:
        """Tell of the rows left out since the last report; with `key`, of those that had it."""
        count, first = self._stepless[key], self._first_stepless.get(key, "")
        self._stepless, self._first_stepless = Counter(), {}
        if count and final and not self._rows_kept:
            raise ReadError(
                f"{self._cursor.path}: no row has a number under {self._column!r} to serve as "
                "its step. Name another column with step_key= (--step-key)."
            )
        if count:
            self._cursor.warn(
                first,
                f"{count:,} row(s), the first of them here, have no number under "
                f"{self._column or STEP!r} to serve as their step, and were left out",
            )

    def _warn_of_unused_steps(self, row: Row, place: str) -> None:
        if names := [name for name in flatten(row) if "/" in name and may_be_step(name)]:
            self._cursor.warn(
                place,
                f"the rows were numbered from 0. If {' or '.join(map(repr, names[:5]))} counts "
                "the steps, name it with step_key= (--step-key)",
            )

    def _other_steps(self, rows: list[Row]) -> Iterable[Any]:
        if self._column is None:
            return range(self.rows_seen, self.rows_seen + len(rows))
        return column(rows, self._column)


def _rename_iter_metric(rows: list[Row]) -> None:
    """In Ray Tune's rows, unlike those that we appended, `iter` is something a trial reported."""
    for row in rows:
        if STEP in row and TIME not in row and _TUNE_STEP in row and _ITER_METRIC not in row:
            row[_ITER_METRIC] = row.pop(STEP)


def _is_quoted(step: str, row: Row) -> bool:
    """A step such as "10/438" is text anyway, so then the other values must tell."""
    return is_plain_number(step) or (
        "/" in step and not {int, float} & set(map(type, row.values()))
    )


def _unquote_numbers(row: Row) -> None:
    """What wrote a row's step as text, such as a converter from CSV, wrote every number so."""
    for key, value in row.items():
        if type(value) is dict:
            _unquote_numbers(value)
        elif type(value) is str and is_plain_number(value):
            row[key] = int(value) if is_integer(value) else float(value)


def _choose_column(sample: list[Row]) -> str | None:
    """Choose for the rows that have no `iter`: the best name that half of them have."""
    others = [flatten(row) for row in sample if row.get(STEP) is None]
    names = dict.fromkeys(name for row in others for name in row)
    ranked = sorted((rank, name) for name in names if (rank := step_rank(name)) is not None)
    for _, name in ranked:
        if 2 * sum(row.get(name) is not None for row in others) >= len(others):
            return name
    # Rows that lack a step are numbered only if they open the file, as in one that we continued.
    return STEP if sample[0].get(STEP) is not None else None


def _as_step(value: Any) -> Step | None:
    if type(value) is str and (match := _STEP_AS_TEXT.fullmatch(value)):
        return int(match[1])
    if type(value) is float and math.isfinite(value):
        return int(value) if value.is_integer() else value
    return value if type(value) is int else None
