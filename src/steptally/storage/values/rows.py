"""From a caller's mapping to a record that fits, or to an error that names the key."""

import sys
from collections.abc import Mapping
from typing import Any

from steptally import core
from steptally.core import records
from steptally.core.records import HEAD, Record
from steptally.schema.layout import Row
from steptally.storage.values import (
    RowTooLargeError,
    Snapshot,
    check_key,
    is_numeric,
    items_now,
    too_large,
)

_MAX_KEPT_ARRAY_BYTES = 1 << 20

_scalar_types_shown: set[type] = set()


def freeze_row(values: Mapping[str, Any], prefix: str, max_bytes: int) -> Row:
    """Return the row with full keys and plain values. Only the append copies its arrays."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"log() takes a mapping of keys to values, not {type(values).__name__}; "
            "for a single value, use put(key, value)"
        )
    snapshot, row = _Snapshot(max_bytes), {}
    for key, value in items_now(values):
        key = check_key(key, prefix)
        row[key] = value if type(value) is float else snapshot.take(value, key)
    return row


def freeze_each(values: Mapping[str, Any], prefix: str, max_bytes: int) -> Row:
    """Like `freeze_row`, for pending values: arrays are copied, and each value must fit a row."""
    row = {}
    for key, value in items_now(values):
        key = check_key(key, prefix)
        if type(value) is not float:
            value = _Snapshot(max_bytes, copy_arrays=True).take(value, key)
            if not isinstance(value, int | float | None):
                pack({key: value}, None, None, max_bytes)
        row[key] = value
    return row


def pack(
    row: Row, step: int | None, advance: int | None, max_bytes: int, kind: int = records.ROW
) -> Record:
    record = records.pack(kind, row, step, advance)
    if record.size - HEAD.size > max_bytes:
        sizes = {key: records.pack(kind, {key: row[key]}, None, None).size for key in row}
        raise too_large(max(sizes, key=sizes.__getitem__), max_bytes)
    return record


def check_total(new: list[Record], max_bytes: int) -> list[Record]:
    """Refuse records that are appended together, if in all they pass the limit of one row."""
    if sum([record.size for record in new]) - HEAD.size > max_bytes:
        raise batch_too_large(max_bytes)
    return new


def batch_too_large(max_bytes: int) -> RowTooLargeError:
    return RowTooLargeError(
        f"this batch is past the limit of {max_bytes:,} bytes (128 MiB, or max_pending_bytes if "
        "that is less). None of it was logged; log it in smaller batches."
    )


def dropped(new: list[Record]) -> list[Record]:
    """Return empty records that move the counter as these would."""
    return [records.no_record(record.step, record.advance) for record in new]


def keep(new: list[Record]) -> bytes | None:
    """Return what `get_last` needs of the final record, if that is a row of the counter's."""
    if not new or not new[-1].parts or new[-1].advance is None:
        return None
    packed: bytes = new[-1].parts[0]
    is_small = new[-1].size - len(packed) <= _MAX_KEPT_ARRAY_BYTES + HEAD.size
    return new[-1].body() if is_small else packed


class _Snapshot(Snapshot):
    """Also shows the core each type of numpy scalar, so that its shortcuts take the next one."""

    def take_numpy(self, value: Any, key: str, depth: int) -> Any:
        if type(value) in _scalar_types_shown:
            return value.item()
        if is_numeric(value) and type(value) is sys.modules["numpy"].dtype(value.dtype.char).type:
            core.learn_scalar(value, value.dtype.kind)
            _scalar_types_shown.add(type(value))
        return super().take_numpy(value, key, depth)
