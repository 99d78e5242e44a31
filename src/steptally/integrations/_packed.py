"""Rows that are checked and packed at one time or place, and logged at another."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import ormsgpack

from steptally.channel import records
from steptally.storage.event_storage import EventStorage
from steptally.storage.values import Snapshot, check_key, check_step, too_large

_RECORD_OVERHEAD_BYTES = 64


def pack_row(values: Mapping[str, Any], step: Any, at_time: float, max_bytes: int) -> bytes:
    """Snapshot a row, refusing what `EventStorage.log` refuses."""
    if not isinstance(values, Mapping):
        raise TypeError(f"log() takes a mapping of keys to values, not {type(values).__name__}")
    keys = _pack_keys(tuple(values))
    snapshot = Snapshot(max_bytes)
    cells = [snapshot.take(value, key) for key, value in values.items()]
    packed = ormsgpack.packb(cells, default=lambda marked: marked.array.tolist())
    row = ormsgpack.packb((keys, packed, None if step is None else check_step(step), at_time))
    if len(row) + _RECORD_OVERHEAD_BYTES > max_bytes:
        sizes = dict(zip(values, map(records.size_of_value, cells), strict=True))
        raise too_large(max(sizes, key=sizes.__getitem__), max_bytes)
    return row


def log_packed(storage: EventStorage, row: bytes) -> None:
    """Log a row of `pack_row`, with its own time. One without a step takes the storage's next."""
    keys, packed, step, at_time = ormsgpack.unpackb(row)
    body = records.row_body(packed, _label(storage._channel, keys))
    counters = storage._counter, storage._root_counter
    storage._intake.commit([body], body, *counters, step, int(step is None), at_time=at_time)


@lru_cache(maxsize=512)
def _pack_keys(keys: tuple[str, ...]) -> bytes:
    return ormsgpack.packb([check_key(key) for key in keys])


@lru_cache(maxsize=4096)
def _label(channel: int, keys: bytes) -> bytes:
    return records.pack_label(channel, records.ROW, ormsgpack.unpackb(keys))
