"""Read a block of event records into columns with numpy, still checking every checksum.

RawRows of one length form a matrix. Rows that equal an example in all but their time, step and
numbers hold the same tags in the same places, so a whole column is read at once.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from fastcrc import crc32
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from steptally.formats.events.framing import FOOTER, HEADER, header_for
from steptally.formats.events.schema import EventSchema, Stencil
from steptally.formats.records import PACKED_CODES, Packed, Transposed
from steptally.schema.layout import STEP, TIME

Bytes = NDArray[np.uint8]

_FRAME_BYTES = HEADER.size + FOOTER.size
_MIN_GROUP = 8
_MAX_EXAMPLES = 256


def scan(data: bytes, schema: EventSchema) -> tuple[Transposed, int]:
    """Return the columns and the bytes they took. Raise ValueError if the block needs more care."""
    starts = np.array(_record_starts(data))
    lengths = np.diff(starts) - _FRAME_BYTES
    found = _Found(len(lengths), schema)
    for length in np.unique(lengths).tolist():
        indexes = np.flatnonzero(lengths == length)
        windows = sliding_window_view(np.frombuffer(data, np.uint8), length + _FRAME_BYTES)
        found.add_group(indexes, _checked_payloads(windows[starts[indexes]], length))
    return found.columns(), int(starts[-1])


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
    """The values of a block's records, gathered by key in any order."""

    def __init__(self, count: int, schema: EventSchema) -> None:
        self._schema = schema
        self._is_row = np.zeros(count, bool)
        # Each part is some records' indexes, and their values.
        self._parts: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    def columns(self) -> Transposed:
        row_numbers, columns = (np.cumsum(self._is_row) - 1).astype(np.uint32), {}
        for key, parts in sorted(self._parts.items(), key=lambda p: min(i[0] for i, _ in p[1])):
            indexes = np.concatenate([indexes for indexes, _ in parts])
            code = PACKED_CODES.get("".join({values.dtype.kind for _, values in parts}), "")
            order = indexes.argsort(kind="stable")
            with np.errstate(invalid="ignore"):  # A signalling NaN is a value like any other.
                values = np.concatenate([v for _, v in parts], dtype=code or object)[order]
            rows = row_numbers[indexes[order]].tobytes()
            columns[key] = Packed(rows, code, values.tobytes() if code else values.tolist())
        return Transposed(int(self._is_row.sum()), columns)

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
            self._add_alike(indexes[is_alike], payloads[is_alike], stencil)
        for index, payload in zip(indexes[is_left], payloads[is_left], strict=True):
            self._add_one(int(index), payload.tobytes())

    def _add_alike(self, indexes: NDArray[np.intp], payloads: Bytes, stencil: Stencil) -> None:
        self._is_row[indexes] = True
        found = {STEP: None, TIME: _numbers(payloads, stencil.time_offset, "d")}
        found |= {key: _varints(payloads[:, span]) for key, span in stencil.varints.items()}
        found |= {tag: _numbers(payloads, *slot) for tag, slot in stencil.slots.items()}
        for key, values in found.items():
            self._parts[key].append((indexes, values))

    def _add_one(self, index: int, payload: bytes) -> None:
        summaries = self._schema.summaries
        row = self._schema.parse(payload)
        if self._schema.summaries is not summaries:
            raise ValueError("the schema changes within the block, so order matters")
        self._is_row[index] = bool(row)
        for key, value in (row or {}).items():
            self._parts[key].append(([index], np.fromiter([value], object)))


def _varints(matrix: Bytes) -> NDArray[np.int64]:
    shifts = np.arange(matrix.shape[1], dtype=np.uint64) * np.uint64(7)
    digits = (matrix & 0x7F).astype(np.uint64) << shifts
    return np.asarray(np.bitwise_or.reduce(digits, axis=1)).view(np.int64)


def _numbers(matrix: Bytes, offset: int, code: str) -> NDArray[Any]:
    dtype = np.dtype("<" + code)
    return np.ascontiguousarray(matrix[:, offset : offset + dtype.itemsize]).view(dtype).ravel()


def _words(matrix: Bytes) -> NDArray[np.uint64]:
    """Give each record a column of 64-bit words: comparing runs along rows, eight bytes a time."""
    padded = np.zeros((len(matrix), -(-matrix.shape[1] // 8) * 8), np.uint8)
    padded[:, : matrix.shape[1]] = matrix
    return np.ascontiguousarray(padded.view(np.uint64).T)
