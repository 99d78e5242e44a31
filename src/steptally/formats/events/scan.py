"""Take one series from a block of event records with numpy, still checking every checksum.

Records of one length form a matrix. Rows that equal an example in all but their time, step and
numbers hold the same tags in the same places, so a whole column is read at once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from fastcrc import crc32
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from steptally.formats.events.framing import FOOTER, HEADER, header_for
from steptally.formats.events.schema import EventSchema, Stencil
from steptally.formats.records import Points
from steptally.schema.layout import STEP, TIME

Bytes = NDArray[np.uint8]

_FRAME_BYTES = HEADER.size + FOOTER.size
_MIN_GROUP = 8
_MAX_EXAMPLES = 256


def scan(data: bytes, key: str, schema: EventSchema) -> tuple[Points, int]:
    """Return the points and the bytes they took. Raise ValueError if the block needs more care."""
    starts = np.array(_record_starts(data))
    lengths = np.diff(starts) - _FRAME_BYTES
    found = _Found(len(lengths), key, schema)
    for length in np.unique(lengths).tolist():
        indexes = np.flatnonzero(lengths == length)
        windows = sliding_window_view(np.frombuffer(data, np.uint8), length + _FRAME_BYTES)
        found.add_group(indexes, _checked_payloads(windows[starts[indexes]], length))
    return found.points(), int(starts[-1])


def _record_starts(data: bytes) -> list[int]:
    """Return where each whole record starts, and where the last one ends."""
    starts, position, last = [], 0, len(data) - HEADER.size
    unpack: Callable[[bytes, int], tuple[int, ...]] = HEADER.unpack_from
    while position <= last:
        starts.append(position)
        position += unpack(data, position)[0] + _FRAME_BYTES
    return [*starts, position] if position <= len(data) else starts


def _checked_payloads(records: Bytes, length: int) -> Bytes:
    payloads = np.ascontiguousarray(records[:, HEADER.size : -FOOTER.size])
    if not length or (records[:, : HEADER.size] != np.frombuffer(header_for(length), "B")).any():
        raise ValueError("a bad header")
    each = payloads.view(f"V{length}").ravel().tolist()
    crcs = np.fromiter(map(crc32.iscsi, each), np.uint32, len(each))
    masked = (crcs >> np.uint32(15) | crcs << np.uint32(17)) + np.uint32(0xA282EAD8)
    if (masked != _numbers(records, length + HEADER.size, "I")).any():
        raise ValueError("a bad checksum")
    return payloads


class _Found:
    """The step, time and value of each record of the block that has the key."""

    def __init__(self, count: int, key: str, schema: EventSchema) -> None:
        self._key = key
        self._schema = schema
        self._has_key = np.zeros(count, bool)
        self._steps = np.zeros(count, np.int64)
        self._times = np.zeros(count)
        self._values = np.empty(count, object)

    def points(self) -> Points:
        parts = (self._steps, self._values, self._times)
        return Points(*(part[self._has_key].tolist() for part in parts))

    def add_group(self, indexes: NDArray[np.intp], payloads: Bytes) -> None:
        is_left = np.ones(len(indexes), bool)
        words = _words(payloads) if len(indexes) >= _MIN_GROUP else None
        for _ in range(_MAX_EXAMPLES):
            if words is None or not is_left.any():
                break
            example = int(is_left.argmax())
            if (stencil := self._schema.stencil(payloads[example].tobytes())) is None:
                break
            mask = _words(np.frombuffer(stencil.mask, np.uint8)[None])
            is_alike = ~((words ^ words[:, [example]]) & mask).any(axis=0)
            is_left &= ~is_alike
            if self._key in stencil.slots:
                self._add_alike(indexes[is_alike], payloads[is_alike], stencil)
        for index, payload in zip(indexes[is_left], payloads[is_left], strict=True):
            self._add_one(int(index), payload.tobytes())

    def _add_alike(self, indexes: NDArray[np.intp], payloads: Bytes, stencil: Stencil) -> None:
        digits = (payloads[:, stencil.step] & 0x7F).astype(np.uint64)
        shifts = np.arange(digits.shape[1], dtype=np.uint64) * np.uint64(7)
        self._has_key[indexes] = True
        self._steps[indexes] = np.bitwise_or.reduce(digits << shifts, axis=1).view(np.int64)
        self._times[indexes] = _numbers(payloads, stencil.time_offset, "d")
        with np.errstate(invalid="ignore"):
            self._values[indexes] = _numbers(payloads, *stencil.slots[self._key])

    def _add_one(self, index: int, payload: bytes) -> None:
        summaries = self._schema.summaries
        row = self._schema.parse(payload)
        if self._schema.summaries is not summaries:
            raise ValueError("the schema changes within the block, so order matters")
        if row and self._key in row:
            self._has_key[index], self._values[index] = True, row[self._key]
            self._steps[index], self._times[index] = row[STEP], row.get(TIME, 0.0)


def _numbers(matrix: Bytes, offset: int, code: str) -> NDArray[Any]:
    dtype = np.dtype("<" + code)
    return np.ascontiguousarray(matrix[:, offset : offset + dtype.itemsize]).view(dtype).ravel()


def _words(matrix: Bytes) -> NDArray[np.uint64]:
    """Give each record a column of 64-bit words: comparing runs along rows, eight bytes a time."""
    padded = np.zeros((len(matrix), -(-matrix.shape[1] // 8) * 8), np.uint8)
    padded[:, : matrix.shape[1]] = matrix
    return np.ascontiguousarray(padded.view(np.uint64).T)
