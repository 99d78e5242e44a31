"""A record is the msgpack array `[cells, label, step, time, root step]`, and stands alone.

The label is `[channel, kind, keys, struct codes]`, packed once for all rows with those keys.

- In a ROW, the cells are the values.
- In NUMBERS, they are one C struct, which holds the step, time and root step too.
- In the other kinds, they are `[packed values, *buffers]`. Arrays travel as raw bytes beside the
  values, so that they are copied once and never converted on the caller's side.
"""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import ormsgpack

ROW, NUMBERS, ARRAY_ROW, HISTOGRAM, IMAGE, TEXT, TENSOR, SERIALIZED = range(8)

MAX_ENDING_BYTES = 27  # Three numbers of nine bytes.

_RECORD_START, _LONG_RECORD_START = b"\x95", b"\xdc\x00\x05"
_ARRAY_EXTENSION = 1
_ARRAY32, _BIN32 = 0xDD, 0xC6
_sized = struct.Struct(">BI").pack


class Array:
    """Marks a numpy array among the values; msgpack would turn a bare one into a list."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array


def pack_label(channel: int, kind: int, keys: Sequence[str], codes: str = "") -> bytes:
    return ormsgpack.packb((channel, kind, keys, codes))


@lru_cache(maxsize=256)
def unpack_label(label: bytes) -> tuple[int, int, list[str], Callable[[Any], Any]]:
    """Return the channel, kind and keys, and the function that unpacks the cells of NUMBERS."""
    channel, kind, keys, codes = ormsgpack.unpackb(label)
    return channel, kind, keys, struct.Struct(codes).unpack


def numbers_layout(
    channel: int, keys: Sequence[str], codes: str
) -> tuple[struct.Struct, bytes, bytes]:
    """Return `layout`, `start` and `end`: `layout.pack(start, *numbers, end)` is a record."""
    label = pack_label(channel, NUMBERS, keys, codes)
    # Eight bytes, so that the numbers are aligned as they are when unpacked alone.
    start = _LONG_RECORD_START + _sized(_BIN32, struct.calcsize(codes))
    end = _sized(_BIN32, len(label)) + label + ormsgpack.packb(None) * 3
    return struct.Struct(f"{len(start)}s{codes}{len(end)}s"), start, end


def pack_values(values: Sequence[Any]) -> tuple[bytes, list[Any]]:
    """Return the packed values, and the arrays that they refer to."""
    arrays: list[Any] = []

    def refer(value: Any) -> ormsgpack.Ext:
        arrays.append(value.array)
        reference = (len(arrays) - 1, value.array.dtype.str, value.array.shape)
        return ormsgpack.Ext(_ARRAY_EXTENSION, ormsgpack.packb(reference))

    return ormsgpack.packb(values, default=refer, option=ormsgpack.OPT_SERIALIZE_NUMPY), arrays


def row_body(packed: bytes, label: bytes) -> bytes:
    """Return a ROW record up to its ending."""
    return b"".join((_RECORD_START, packed, _sized(_BIN32, len(label)), label))


def buffered_body(packed: bytes, arrays: Sequence[Any], label: bytes) -> list[Any]:
    """Return the parts, bytes and arrays, of any other record up to its ending."""
    start = _RECORD_START + _sized(_ARRAY32, 1 + len(arrays)) + _sized(_BIN32, len(packed))
    parts = [start, packed]
    for array in arrays:
        parts += [_sized(_BIN32, array.nbytes), array]
    return [*parts, _sized(_BIN32, len(label)) + label]


def size_of(parts: Sequence[Any]) -> int:
    return sum([len(part) if type(part) is bytes else part.nbytes for part in parts])


def size_of_value(value: Any) -> int:
    packed, arrays = pack_values([value])
    return size_of([packed, *arrays])


def join(parts: Sequence[Any]) -> bytes:
    return b"".join([p if type(p) is bytes or p.flags.c_contiguous else p.tobytes() for p in parts])


def pack_ending(step: int, time: float, root_step: int | None) -> bytes:
    return ormsgpack.packb((step, time, root_step))[1:]


def without_ending(record: bytes, step: int, time: float, root_step: int | None) -> bytes:
    return record.removesuffix(pack_ending(step, time, root_step))


def unpack_records(pieces: Sequence[Any], count: int) -> list[Any]:
    records: list[Any] = ormsgpack.unpackb(b"".join([_sized(_ARRAY32, count), *pieces]))
    return records


def unpack_values(cells: Sequence[bytes], *, as_lists: bool) -> list[Any]:
    """Undo `pack_values`. An array whose buffer was left out becomes a description of it."""
    packed, *buffers = cells

    def resolve(_: int, reference: bytes) -> Any:
        import numpy as np

        index, dtype, shape = ormsgpack.unpackb(reference)
        if index >= len(buffers):
            return f"<{np.dtype(dtype).name} array of shape {tuple(shape)}>"
        array = np.frombuffer(buffers[index], dtype).reshape(shape)
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return array.tolist() if as_lists else array

    values: list[Any] = ormsgpack.unpackb(packed, ext_hook=resolve)
    return values
