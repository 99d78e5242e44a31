"""Rows that are checked and packed in one process, and logged in another."""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, Self

import ormsgpack

from steptally.core import records
from steptally.storage.attempt import Ending
from steptally.storage.hosted import HostedStorage
from steptally.storage.stream import Stamps
from steptally.storage.values import check_step, rows

_ENVELOPE_BYTES = 64
_REMEMBERED_STEPS = 100_000


def pack_row(values: Mapping[str, Any], step: Any, stamps: Stamps, max_bytes: int) -> bytes:
    """Snapshot a row, refusing what `EventStorage.log` refuses."""
    step = None if step is None else check_step(step)
    row = rows.freeze_row(values, "", max_bytes)
    record = rows.pack(row, step, int(step is None), max_bytes - _ENVELOPE_BYTES)
    packed, *arrays = record.parts
    raw = b"".join([array.tobytes() for array in arrays])
    return ormsgpack.packb((record.kind, packed, raw, step, *stamps))


def last_unlabelled_time(packed_rows: list[bytes]) -> float:
    """Return the time of the last row that was given no `root_step`, or 0."""
    unpacked = map(ormsgpack.unpackb, reversed(packed_rows))
    return next((time for *_, time, root_step in unpacked if root_step is None), 0.0)


class CollectedStorage(HostedStorage):
    """Rows arrive late, so a stream's row gets the step that the root had at the row's time."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._step_ends: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED_STEPS)

    def log_packed(self, stream: Self, row: bytes) -> None:
        """Log a row of `pack_row` to this root or its stream, with the row's own time."""
        kind, packed, raw, step, time, root_step = ormsgpack.unpackb(row)
        size = records.HEAD.size + len(packed) + len(raw)
        record = records.Record(kind, (packed, memoryview(raw)), size, step, int(step is None))
        ends, open_step = self._step_ends, self._own_stream.open_step
        if stream is not self and root_step is None and ends and time < ends[-1][0]:
            root_step = ends[bisect_right(ends, time, key=itemgetter(0))][1]
        stream._own_stream.write([record], Stamps(time, root_step))
        if self._own_stream.open_step != open_step:
            ends.append((max(time, ends[-1][0]) if ends else time, open_step))

    def end_as(self, ending: Ending) -> None:
        """Have the close record an ending that another process has described."""
        self._open_run.attempt.end_as(**ending)
