"""The index's columns: making them from a block, outlining them, and storing them as segments.

A segment is one file of the cache, with a run of rows. A long text, a list or a mapping is held
only as its digest: bytes, which no logged value is, and which are equal if the values are.
"""

import marshal
import mmap
import pickle
from collections import defaultdict
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from fastcrc import crc32, crc64
from numpy.typing import NDArray

from steptally.formats.records import PACKED_CODES, SHARD, Packed, Transposed
from steptally.formats.steps import Block
from steptally.reading import columns
from steptally.reading.cache import Entry, Extent
from steptally.reading.columns import Column, Table
from steptally.reading.outlines import Keys, Outline
from steptally.schema.layout import STEP

_LONGEST_TEXT = 80
_JOINED_BYTES = 1 << 20  # A smaller segment is joined with the rows that follow it.
_COUNTED_AT_ONCE = 15_000  # So that the allocator uses the same memory each time.
_HUGE_BYTES = 4 << 20  # From this size on, numpy asks for huge pages.
# Evenly spaced steps, by their first and their stride, for as long as some table has them.
_shared_steps: WeakValueDictionary[tuple[int, int], NDArray[np.int32]] = WeakValueDictionary()

# Evenly spaced integers; or else where an array is in the file, and its type in numpy there.
_Stored = range | tuple[Extent, str]


class Segment(NamedTuple):
    name: str
    height: int
    size: int
    # For each key: how many values it has, their type in numpy, the values, and their lines.
    columns: dict[str, tuple[int, str, _Stored, _Stored]]


def shortened(value: Any) -> Any:
    """Return what the index holds in the place of a value."""
    if type(value) in (list, dict) or (type(value) is str and len(value) > _LONGEST_TEXT):
        return crc64.xz(marshal.dumps(value, 2)).to_bytes(8)  # Later versions depend on identity.
    return value


class Gatherer:
    """Joins a log's blocks into one table. Its numbers stay bytes until then, which is quicker."""

    def __init__(self) -> None:
        self.height = self.value_count = 0
        # For each key and block: the block's first row, and its part of the column.
        self._parts: dict[str, list[tuple[int, Packed]]] = defaultdict(list, {STEP: []})

    def add(self, block: Block | Transposed) -> None:
        found = block.columns if isinstance(block, Transposed) else _transposed(block)
        for key, part in found.items():
            if not part.code and key != SHARD:
                part = part._replace(values=list(map(shortened, part.values)))
            self._parts[key].append((self.height, part))
            self.value_count += len(part.rows) // 4
        self.height += block.height

    def table(self) -> Table:
        return Table(self.height, {key: self._column(own) for key, own in self._parts.items()})

    def _column(self, parts: list[tuple[int, Packed]]) -> Column:
        codes = {part.code for _, part in parts if part.rows}
        if len(codes) == 1 and (code := codes.pop()):
            values = np.frombuffer(b"".join([p.values for _, p in parts if p.rows]), code)
        else:
            lists = (memoryview(p.values).cast(p.code) if p.code else p.values for _, p in parts)  # type: ignore[call-overload]
            values = columns.typed(list(chain.from_iterable(lists)))
        if len(values) == self.height:
            return Column(values)
        rows = np.frombuffer(b"".join([part.rows for _, part in parts]), np.uint32)
        firsts = np.array([first for first, _ in parts], int)
        return Column(values, rows + firsts.repeat([len(part.rows) // 4 for _, part in parts]))


def _transposed(block: Block) -> dict[str, Packed]:
    found = {}
    for key, column in columns.from_rows(block.flat_rows()).columns.items():
        code = PACKED_CODES.get(column.values.dtype.kind, "")
        values = column.values.tobytes() if code else column.values.tolist()
        found[key] = Packed(column.indexes().astype(np.uint32).tobytes(), code, values)
    return found


def outlines_of(table: Table) -> dict[str, Outline]:
    """Return an outline of each key that has a value, in the order of their first values."""
    filled = {key: column for key, column in table.columns.items() if len(column.values)}
    ordered = sorted(filled.items(), key=lambda item: item[1].first_line())
    steps = table.columns[STEP].values
    is_rising = columns.is_rising(steps)
    return {
        key: outline_of(values, steps if lines is None else steps[lines], is_rising=is_rising)
        for key, (values, lines) in ordered
    }


def outline_of(values: NDArray[Any], steps: NDArray[Any], *, is_rising: bool) -> Outline:
    outline = Outline(len(values), values.item(-1), steps.item(0), steps.item(-1))
    if not (is_rising or columns.is_rising(steps)):
        outline.first_step, outline.last_step = (
            steps.item(steps.argmin()),
            steps.item(steps.argmax()),
        )
        outline.needs_reducing, outline.goes_back = True, bool((steps[1:] < steps[:-1]).any())
    if values.dtype == object:
        outline.has_digests = bytes in map(type, values)
        is_number = np.fromiter((isinstance(value, int | float) for value in values), bool)
        values, steps = values[is_number], steps[is_number]
    outline.is_numeric = len(values) > 0
    if not (is_ordered := values == values).all():
        values, steps = values[is_ordered], steps[is_ordered]
    if len(values):
        ends = (values.argmin(), values.argmax())
        outline.lowest, outline.highest = ((values.item(at), steps.item(at)) for at in ends)
    return outline


def stored_bytes(segments: list[Segment]) -> int:
    return sum(segment.size for segment in segments)


def append(entry: Entry, segments: list[Segment], table: Table, checksum: int) -> None:
    """Store the rows that follow the segments. `checksum` is the log's, and makes the name."""
    # Each segment stays twice as long as the next, so that a row is rewritten only a few times.
    while segments and segments[-1].height <= 2 * table.height:
        if segments[-1].size > _JOINED_BYTES:
            break
        table = columns.stack([load(entry, [segments.pop()], None), table])
    name = f"{sum(segment.height for segment in segments)}-{table.height}-{checksum:08x}"
    data = bytearray()

    def store(values: NDArray[Any]) -> _Stored:
        if isinstance(packed := _pack(values), range):
            return packed
        own = pickle.dumps(packed) if packed.dtype == object else packed.tobytes()
        data.extend(own)
        return (len(data) - len(own), len(own), crc32.iscsi(own)), packed.dtype.char

    stored = {}
    for key, (values, lines) in table.columns.items():
        kind = {"i": "int64", "f": "float64"}.get(values.dtype.kind, "object")
        places = range(table.height) if lines is None else store(lines)
        stored[key] = len(values), kind, store(values), places
    entry.write(name, data)
    segments.append(Segment(name, table.height, len(data), stored))


def load(entry: Entry, segments: list[Segment], keys: Keys) -> Table:
    """Each column is read straight into its place, since fresh memory costs more than reading."""
    table = Table(0, {})
    parts = defaultdict(list)
    for segment in segments:
        for key in segment.columns if keys is None else filter(keys.__contains__, segment.columns):
            parts[key].append((segment.name, table.height, *segment.columns[key]))
        table.height += segment.height
    for key, own in parts.items():
        _, _, lengths, kinds, stored, _ = zip(*own, strict=True)
        if key == STEP and (steps := _even_steps(stored)) is not None:
            table.columns[key] = Column(steps)
            continue
        kind, *others = {k for k, length in zip(kinds, lengths, strict=True) if length} or {object}
        values = _empty(sum(lengths), object if others else kind)
        lines = None if len(values) == table.height else _empty(len(values), int)
        table.columns[key], start = Column(values, lines), 0
        for name, first_line, length, _, own_values, own_lines in own:
            part, start = slice(start, start + length), start + length
            _unpack(entry, name, own_values, values[part])
            if lines is not None:
                _unpack(entry, name, own_lines, lines[part])
                lines[part] += first_line
    return table


def _even_steps(parts: tuple[_Stored, ...]) -> NDArray[np.int32] | None:
    """Return the steps if they are evenly spaced. The runs of a sweep then share one array."""
    if not isinstance(first := parts[0], range):
        return None
    stop, stride = first.start, first.step
    for part in parts:
        if not (isinstance(part, range) and part == range(stop, stop + stride * len(part), stride)):
            return None
        stop += stride * len(part)
    count, steps = (stop - first.start) // stride, _shared_steps.get((first.start, stride))
    if steps is None or len(steps) < count:
        steps = _empty(count, np.int32)
        _count(range(first.start, stop, stride), steps)
        steps.flags.writeable = False
        _shared_steps[first.start, stride] = steps  # Last, since another thread may take it.
    return steps[:count]


def _empty(length: int, dtype: Any) -> NDArray[Any]:
    """Avoid huge pages: on a virtual machine, the first write to one can cost three times more."""
    size = length * np.dtype(dtype).itemsize
    if size < _HUGE_BYTES or np.dtype(dtype) == object:
        return np.empty(length, dtype)
    return np.ndarray(length, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def _pack(values: NDArray[Any]) -> NDArray[Any] | range:
    """Return the smallest form that gives the very same values back."""
    if values.dtype == object or not len(values):
        return values
    if values.dtype == float:
        with np.errstate(all="ignore"):
            is_single = values.item(0) == np.float32(values[0]).item()
            narrow = values.astype(np.float32) if is_single else values
        return narrow if is_single and np.array_equal(narrow, values, equal_nan=True) else values
    largest = max(-int(values.min()), int(values.max()))
    stride = values.item(1) - values.item(0) if len(values) > 1 else 1
    if largest < 2**31 and stride and (np.diff(values.astype(int)) == stride).all():
        return range(values.item(0), values.item(-1) + stride, stride)
    return values.astype(np.min_scalar_type(-largest - 1)) if largest < 2**31 else values


def _unpack(entry: Entry, name: str, stored: _Stored, into: NDArray[Any]) -> None:
    if isinstance(stored, range):
        _count(stored, into)
    elif stored[1] == into.dtype.char != "O":
        entry.read(name, stored[0], into.view(np.uint8).data)
    else:
        entry.read(name, stored[0], data := bytearray(stored[0][1]))
        into[:] = pickle.loads(data) if stored[1] == "O" else np.frombuffer(data, stored[1])


def _count(numbers: range, into: NDArray[Any]) -> None:
    for at in range(0, len(numbers), _COUNTED_AT_ONCE):
        part = numbers[at : at + _COUNTED_AT_ONCE]
        into[at : at + len(part)] = np.arange(part.start, part.stop, part.step)
