"""Rows that are checked and packed in one process, and logged in another."""

from collections.abc import Mapping
from typing import Any

import ormsgpack

from steptally.core import records
from steptally.integrations._storage import HostedStorage
from steptally.storage import rows
from steptally.storage.values import check_step

_ENVELOPE_BYTES = 64


def pack_row(values: Mapping[str, Any], step: Any, at_time: float, max_bytes: int) -> bytes:
    """Snapshot a row, refusing what `EventStorage.log` refuses."""
    step = None if step is None else check_step(step)
    row = rows.freeze_row(values, "", max_bytes)
    record = rows.pack(row, step, int(step is None), max_bytes - _ENVELOPE_BYTES)
    packed, *arrays = record.parts
    raw = b"".join([array.tobytes() for array in arrays])
    return ormsgpack.packb((record.kind, packed, raw, step, at_time))


def log_packed(storage: HostedStorage, row: bytes) -> None:
    """Log a row of `pack_row`, with its own time. One without a step takes the storage's next."""
    kind, packed, raw, step, at_time = ormsgpack.unpackb(row)
    size = records.HEAD.size + len(packed) + len(raw)
    parts = (packed, memoryview(raw))
    storage.log_record(at_time, records.Record(kind, parts, size, step, int(step is None)))
