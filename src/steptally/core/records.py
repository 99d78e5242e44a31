"""What the queue holds. A record stands alone, so any process can decode any run of records.

    head, 40 bytes | a msgpack map of keys to values | raw arrays

The head has the sizes, the stream, the kind, and the stamps: step, time and the root's step.

- In a ROW, the map is the row. For each array it has a reference: where it starts, its dtype and
  its shape. The C also packs a long list of one type of number as an array, and an int64 array as
  int32 if all its values fit.
- An ODD_ROW is a ROW with an array that the C does not read: big-endian, or empty with two axes.
- In COLUMNS, it gives each key's struct code, and an array for each key follows. The rows are at
  consecutive steps from the head's, unless there is a column named `iter`.
- A MARK has no rows. It is the place of a checkpoint, or of a row that never came.
- A SPLIT_ROW has a row, and for some of its keys a recipe, or None, for event files to get instead.
- In MEDIA, the one key has a folder and a recipe: see `formats/media/codecs.py`.
- RESERVED keeps a place for a row that a device is still computing: see `reserved.py`. The row
  that takes it may leave some bytes over.

A long row's call mostly waits for memory, which is why the C narrows integers, and copies long
ASCII text only once, straight into the queue. For `get_last`, a stream therefore keeps its last
row's long strings alive, along with a copy of that row's arrays.

`c/common.h` has the same head, and the kinds that the C knows.
"""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import ormsgpack

from steptally.schema.layout import MAX_KEY_LENGTH, RESERVED_KEYS, ROOT_STEP, STEP, TIME, Row

ROW, COLUMNS, MARK, ODD_ROW, SPLIT_ROW, MEDIA, SERIALIZED, RESERVED = range(8)

HEAD = struct.Struct("<IIIHB?qdq")
MIN_ROW_WEIGHT = 128  # A narrow row counts as this many bytes, since a wide CSV pads it.
DAMAGED = "a record in the queue is damaged"

_ARRAY_EXTENSION = 1
_REFERENCE = struct.Struct("<Q3s")  # A uint64 for each axis follows.
_FLAT_TYPES = frozenset({float, int, bool, str, type(None)})
_REFUSED_KEYS = RESERVED_KEYS | {""}

Pending = dict[Any, Any]  # A stream's values that no row has taken yet.
Convert = Callable[[Any], Any]


class Head(NamedTuple):
    size: int  # Of the whole record.
    map_size: int
    rows: int
    stream: int
    kind: int
    has_root: bool
    step: int
    time: float
    root_step: int

    def stamps(self) -> Row:
        stamps = {STEP: self.step, TIME: self.time}
        return stamps | {ROOT_STEP: self.root_step} if self.has_root else stamps


class Record(NamedTuple):
    """A record before it has its head, which it gets in the instant that it enters the queue."""

    kind: int
    parts: tuple[Any, ...]  # The map, then the arrays. With none, it only moves the counter.
    size: int  # Head included.
    step: int | None  # None: at the counter.
    # The counter goes up to `step`, and this far on. None: it stays. 0 with a step ends that step.
    advance: int | None
    rows: int = 1

    def body(self) -> bytes:
        packed, *arrays = self.parts
        return b"".join([packed, *[array.tobytes() for array in arrays]])


def no_record(step: int | None, advance: int | None) -> Record:
    return Record(ROW, (), 0, step, advance, 0)


def pack(kind: int, values: Row, step: int | None, advance: int | None) -> Record:
    """Pack plain values and numpy arrays. Only the append copies the arrays."""
    arrays: list[Any] = []
    array_bytes = 0

    def refer_to(array: Any) -> ormsgpack.Ext:
        nonlocal array_bytes, kind
        dtype = array.dtype.str.encode()
        reference = _REFERENCE.pack(array_bytes, dtype) + struct.pack(
            f"<{array.ndim}Q", *array.shape
        )
        if kind == ROW and (dtype.startswith(b">") or not (array.ndim == 1 or array.size)):
            kind = ODD_ROW
        arrays.append(array)
        array_bytes += array.nbytes
        return ormsgpack.Ext(_ARRAY_EXTENSION, reference)

    packed = ormsgpack.packb(values, default=refer_to)
    return Record(kind, (packed, *arrays), HEAD.size + len(packed) + array_bytes, step, advance)


def pack_flat(values: Any) -> bytes | None:
    """Return the map of a dict of valid keys to numbers, text and None. For all else, None."""
    if type(values) is not dict:
        return None
    row = values.copy()  # Another thread could change it between the check and the packing.
    if not (_FLAT_TYPES.issuperset(map(type, row.values())) and _REFUSED_KEYS.isdisjoint(row)):
        return None
    try:
        packed = ormsgpack.packb(row)
    except ormsgpack.MsgpackEncodeError:  # A key that is not text, a surrogate or a huge integer.
        return None
    has_long_key = len(packed) > MAX_KEY_LENGTH and max(map(len, row)) > MAX_KEY_LENGTH
    return None if has_long_key else packed


def pack_columns(codes: dict[str, str], columns: Sequence[memoryview]) -> Record:
    """With a column of steps, the record leaves the counter as it is."""
    packed, rows = ormsgpack.packb(codes), len(columns[0])
    size = HEAD.size + len(packed) + sum([column.nbytes for column in columns])
    step, advance = (0, None) if STEP in codes else (None, rows)
    return Record(COLUMNS, (packed, *columns), size, step, advance, rows)


def read_head(data: bytes | memoryview, start: int = 0) -> Head:
    if start + HEAD.size > len(data):
        raise ValueError(DAMAGED)
    head = Head._make(HEAD.unpack_from(data, start))
    map_size = 0 if head.kind == RESERVED else head.map_size  # It may be half written.
    if head.size < HEAD.size + map_size or head.kind > RESERVED:
        raise ValueError(DAMAGED)
    return head


def as_list(array: Any) -> Any:
    return array.tolist()


def unpack(data: bytes | memoryview, convert: Convert = as_list) -> Iterator[tuple[Head, Row]]:
    """Yield the head and the values of each row in a run of whole records."""
    view, start = memoryview(data), 0
    while start < len(data):
        head = read_head(data, start)
        if start + head.size > len(data):
            raise ValueError(DAMAGED)
        body = view[start + HEAD.size : start + head.size]
        start += head.size
        if head.kind == COLUMNS:
            yield from _unpack_columns(head, body)
        elif head.kind not in (MARK, RESERVED):
            yield head, unpack_values(head, body, convert)


def unpack_values(head: Head, body: bytes | memoryview, convert: Convert = as_list) -> Row:
    """Undo `pack`. A row's arrays are converted, and one that was left out is described."""

    def resolve(_: int, reference: bytes) -> Any:
        import numpy as np

        start, code = _REFERENCE.unpack_from(reference)
        dtype, shape = (
            np.dtype(code.decode()),
            np.frombuffer(reference, "<u8", -1, _REFERENCE.size).tolist(),
        )
        if HEAD.size + len(body) < head.size:
            return f"<{dtype.name} array of shape {tuple(shape)}>"
        array = np.frombuffer(body, dtype, math.prod(shape), head.map_size + start).reshape(shape)
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return array if head.kind == MEDIA else convert(array)

    values: Row = ormsgpack.unpackb(body[: head.map_size], ext_hook=resolve)
    return values


def _unpack_columns(head: Head, body: memoryview) -> Iterator[tuple[Head, Row]]:
    columns, start = {}, head.map_size
    for key, code in ormsgpack.unpackb(body[:start]).items():
        layout = struct.Struct(f"<{head.rows}{code}")
        columns[key] = layout.unpack_from(body, start)
        start += layout.size
    steps = columns.pop(STEP, range(head.step, head.step + head.rows))
    for step, *values in zip(steps, *columns.values(), strict=True):
        yield head._replace(kind=ROW, step=step), dict(zip(columns, values, strict=True))


class ParsedRows(Protocol):
    """Consecutive plain rows of one stream, as `c/rows.c` holds them. Only the C makes these.

    Its encoders give the same bytes as the sinks' own, and call back for a rare row or cell.
    """

    stream: int
    first_step: int
    highest_step: int
    latest_time: float

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows as sinks take them."""

    def outlines(self) -> list[dict[str, Any]]:
        """Return the rows with None for all of an array but its NaNs and infinities."""

    def first_nonfinite(self) -> list[dict[str, Any]]:
        """Return the outline of the first row that has a NaN or an infinity, or no row."""

    def numbers(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """Return the flat keys whose numbers are all finite, and each other key with its track.

        The fields after the key are those of `alerts.keys.Track`.
        """

    def flat_keys(self) -> list[str]:
        """Return the keys, stamps included and nested ones joined, in the order they first came."""

    def jsonl(self, encode_row: Callable[[dict[str, Any]], bytes], /) -> bytearray: ...

    def csv(
        self,
        places: list[int | tuple[str, bytes]],
        width: int,
        delimiter: bytes,
        quote: bytes,
        line_end: bytes,
        encode_cell: Callable[[Any], bytes],
        /,
    ) -> bytearray:
        """`places` has the column of each of `flat_keys`, or its key and label in `_extra`."""

    def events(self, starts: list[bytes], /) -> bytearray:
        """`starts` has, for each of `flat_keys`, its Summary.Value up to the float."""
