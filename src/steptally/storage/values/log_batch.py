"""The arguments of `log_batch`, checked.

Columns of numbers go into the queue as they are, and the writer makes the rows.
"""

import array
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from steptally.core import records
from steptally.core.records import HEAD, MIN_ROW_WEIGHT, Record
from steptally.schema.layout import MAX_STEP, STEP, Row
from steptally.storage.values import as_numpy, check_key, check_step, is_numeric, items_now, rows

# The most bytes that one record's rows may come to. The writer holds a whole record in memory.
_RECORD_BYTES = 512 << 10
_CODES_BY_KIND = {"f": "d", "i": "q", "u": "Q", "b": "?"}
_CODES_BY_TYPE = {float: "d", int: "q"}
_NUMBER_BYTES = 8


class ColumnRows:
    """The rows that one `log_batch` was given as columns, ready to be packed as records."""

    def __init__(self, columns: Mapping[str, Any], steps: Any, prefix: str, max_bytes: int) -> None:
        if not isinstance(columns, Mapping):
            raise TypeError(
                f"log_batch() takes a mapping of keys to columns, not {type(columns).__name__}; "
                "for a data frame, pass dict(frame) or frame.to_dict()"
            )
        named = {check_key(key, prefix): column for key, column in items_now(columns)}
        self._columns = {key: _check_column(repr(key), column) for key, column in named.items()}
        self._max_bytes = max_bytes
        self.count = _common_length(self._columns)
        if self.count * len(named) > max_bytes:  # First: a view or a range can be of any length.
            raise rows.batch_too_large(max_bytes)
        self.steps, self._highest_step = _check_steps(steps, self.count)
        numbers = {key: _as_numbers(column, max_bytes) for key, column in self._columns.items()}
        self._numbers = {key: found for key, found in numbers.items() if found is not None}

    def first_from(self, lowest: int) -> int:
        """Return the index of the first row at that step or past it, or else the count."""
        if self.steps is None:  # They start at the counter.
            return 0
        return next((at for at, step in enumerate(self.steps) if step >= lowest), self.count)

    def pack_from(self, start: int, values: Row) -> list[Record]:
        """Return the records of the rows from `start` on, with `values` in the first."""
        return [self._pack_row(start, values), *self.pack(start + 1, self.count)]

    def pack(self, start: int, end: int) -> list[Record]:
        """Return the records of these rows. The final one is a plain row, for `get_last`."""
        new: list[Record] = []
        if len(self._numbers) == len(self._columns) and start < end:
            new, start = self._pack_columns(start, end - 1), end - 1
            if self.steps is not None and end == self.count:
                new.append(records.no_record(self._highest_step, 0))
        size = sum([record.size for record in new])
        for index in range(start, end):
            new.append(self._pack_row(index, {}))
            if (size := size + new[-1].size) - HEAD.size > self._max_bytes:
                raise rows.batch_too_large(self._max_bytes)
        return new

    def _row(self, index: int) -> Row:
        if len(self._numbers) == len(self._columns):
            return {key: numbers[index] for key, (_, numbers) in self._numbers.items()}
        values = {key: column[index] for key, column in self._columns.items()}
        try:
            return rows.freeze_row(values, "", self._max_bytes)
        except (TypeError, ValueError) as error:
            error.add_note(f"That is in row {index:,} of the batch, none of which was logged.")
            raise

    def _pack_row(self, index: int, values: Row) -> Record:
        step = None if self.steps is None else self.steps[index]
        return rows.pack(values | self._row(index), step, int(step is None), self._max_bytes)

    def _pack_columns(self, start: int, end: int) -> list[Record]:
        named = self._numbers if self.steps is None else {STEP: ("q", self.steps), **self._numbers}
        codes = {key: code for key, (code, _) in named.items()}
        row_bytes = HEAD.size + sum([len(key) + 2 + _NUMBER_BYTES for key in codes])
        length = max(_RECORD_BYTES // max(row_bytes, MIN_ROW_WEIGHT), 1)
        pieces = [slice(first, min(first + length, end)) for first in range(start, end, length)]
        return [
            records.pack_columns(codes, [numbers[piece] for _, numbers in named.values()])
            for piece in pieces
        ]


def _check_column(name: str, column: Any) -> Any:
    """Return the column as a sequence or a numpy array."""
    if _is_plain_array(column) and column.ndim:
        return column
    if isinstance(column, Sequence) and not isinstance(column, str | bytes | bytearray):
        return column
    if (values := _with_gaps(column)) is not None:
        return values
    if getattr(column, "ndim", 1) and any(hasattr(column, name) for name in ("__array__", "numpy")):
        try:
            found = column if hasattr(column, "filled") else as_numpy(column)  # Keeps a mask.
        except Exception as error:
            raise TypeError(f"{name} cannot be read as an array: {error}") from error
        if found.ndim:
            return found
    remedy = "repeat a constant, and call list() on an iterator"
    raise TypeError(
        f"{name} must be an array, a tensor or a list with a value for each row, not "
        f"{column!r:.60}; {'join nested keys with /' if isinstance(column, Mapping) else remedy}"
    )


def _with_gaps(column: Any) -> list[Any] | None:
    """Return a data frame's column if it may have nulls: as an array, its integers would round."""
    values: list[Any] | None = None
    if hasattr(column, "to_pylist") and getattr(column, "null_count", True):  # Arrow
        values = column.to_pylist()
    elif hasattr(column, "has_nulls") and column.has_nulls():  # polars
        values = column.to_list()
    elif hasattr(getattr(column, "dtype", None), "na_value"):  # pandas
        values = column.to_numpy(object, na_value=None).tolist()
    return values


def _is_plain_array(column: Any) -> bool:
    """Say whether it is exactly an ndarray. A subclass, such as a masked array, may hide values."""
    return "numpy" in sys.modules and type(column) is sys.modules["numpy"].ndarray


def _common_length(columns: dict[str, Any]) -> int:
    keys_by_length: dict[int, list[str]] = {}
    for key, column in columns.items():
        keys_by_length.setdefault(len(column), []).append(key)
    if len(keys_by_length) > 1:
        lengths = [f"{n:,} in {repr(keys)[1:-1]:.200}" for n, keys in keys_by_length.items()]
        raise ValueError(
            f"log_batch() needs columns of one length, and got {'; '.join(lengths[:10])}. "
            "Nothing was logged."
        )
    return next(iter(keys_by_length), 0)


def _as_numbers(column: Any, max_bytes: int) -> tuple[str, memoryview] | None:
    """Return a struct code and a view, if the column has one number of one type for each row."""
    if not _is_plain_array(column):
        types = set(map(type, column))
        if len(types) != 1 or (code := _CODES_BY_TYPE.get(types.pop())) is None:
            return None
        try:
            return code, memoryview(array.array(code, column))
        except OverflowError:
            return None
    if column.ndim != 1 or not is_numeric(column):
        return None
    code = _CODES_BY_KIND[column.dtype.kind]
    if code != "?" and len(column) * _NUMBER_BYTES > max_bytes:
        raise rows.batch_too_large(max_bytes)
    return code, memoryview(column.astype(code, copy=not column.flags.aligned))


def _check_steps(steps: Any, count: int) -> tuple[memoryview | None, int]:
    """Return a step for each row, and the highest."""
    if steps is None:
        return None, 0
    try:
        column = _check_column("steps", steps)
    except TypeError:
        step = check_step(steps, "steps")
        return memoryview(array.array("q", [step]) * count), step
    if len(column) != count:
        raise ValueError(
            f"log_batch() got {len(column):,} step(s) for {count:,} rows. Nothing was logged; pass "
            "one step for each row, or a single number for all."
        )
    if count and _is_plain_array(column) and column.ndim == 1 and column.dtype.kind in "iu":
        highest = int(column.max())
        if int(column.min()) > -MAX_STEP and highest < MAX_STEP:
            return memoryview(column.astype("q")), highest
    listed = column.tolist() if hasattr(column, "filled") else column  # A masked one is None.
    checked = array.array("q", [check_step(step, "each of steps") for step in listed])
    return memoryview(checked), max(checked, default=0)
