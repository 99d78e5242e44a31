"""The index's columns: making them from a block, outlining them, and storing them as segments.

A segment is one file of the cache, with a run of rows. A long text, a list or a mapping is held
only as its digest: bytes, which no logged value is, and which are equal if the values are.
"""

import marshal
from collections import Counter, defaultdict
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from fastcrc import crc64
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


class Segment(NamedTuple):
    name: str
    height: int
    # For each key: where its column is, how many values it has, and their type in numpy.
    columns: dict[str, tuple[Extent, int, str]]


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
        key: _outline(values, steps if lines is None else steps[lines], is_rising=is_rising)
        for key, (values, lines) in ordered
    }


def _outline(values: NDArray[Any], steps: NDArray[Any], *, is_rising: bool) -> Outline:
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
    return sum(size for segment in segments for (_, size, _), _, _ in segment.columns.values())


def append(entry: Entry, segments: list[Segment], table: Table, checksum: int) -> None:
    """Store the rows that follow the segments. `checksum` is the log's, and makes the name."""
    # Each segment stays twice as long as the next, so that a row is rewritten only a few times.
    while segments and segments[-1].height <= 2 * table.height:
        if stored_bytes(segments[-1:]) > _JOINED_BYTES:
            break
        table = columns.stack([load(entry, [segments.pop()], None), table])
    name = f"{sum(segment.height for segment in segments)}-{table.height}-{checksum:08x}"
    packed = (tuple(map(_pack, column)) for column in table.columns.values())
    stored = {
        key: (extent, len(values), str(values.dtype))
        for (key, (values, _)), extent in zip(
            table.columns.items(), entry.write(name, packed), strict=True
        )
    }
    segments.append(Segment(name, table.height, stored))


def load(entry: Entry, segments: list[Segment], keys: Keys) -> Table:
    """Each column is filled in place, since joining its parts would hold it twice."""
    table = Table(sum(segment.height for segment in segments), {})
    chosen = [
        {key: stored for key, stored in segment.columns.items() if keys is None or key in keys}
        for segment in segments
    ]
    lengths: Counter[str] = Counter()
    kinds: dict[str, set[str]] = defaultdict(set)
    for key, (_, length, kind) in (pair for own in chosen for pair in own.items()):
        lengths[key] += length
        kinds[key] |= {kind} if length else set()
    for key, length in lengths.items():
        values = np.empty(length, kinds[key].pop() if len(kinds[key]) == 1 else object)
        table.columns[key] = Column(
            values, None if length == table.height else np.empty(length, int)
        )
    filled: Counter[str] = Counter()
    first_row = 0
    for segment, wanted in zip(segments, chosen, strict=True):
        found = entry.read(segment.name, [extent for extent, _, _ in wanted.values()])
        for (key, (_, length, _)), (packed, rows) in zip(wanted.items(), found, strict=True):
            values, lines = table.columns[key]
            part = slice(filled[key], filled[key] + length)
            values[part] = _unpack(packed)
            if lines is not None:
                lines[part] = _unpack(range(segment.height) if rows is None else rows)
                lines[part] += first_row
            filled[key] = part.stop
        first_row += segment.height
    return table


def _pack(values: NDArray[Any] | None) -> NDArray[Any] | range | None:
    """Return the smallest form that gives the very same values back."""
    if values is None or values.dtype == object or len(values) < 2:
        return values
    if values.dtype == float:
        with np.errstate(all="ignore"):
            is_single = values.item(0) == np.float32(values[0]).item()
            narrow = values.astype(np.float32) if is_single else values
        return narrow if is_single and np.array_equal(narrow, values, equal_nan=True) else values
    largest = max(-int(values.min()), int(values.max()))
    stride = values.item(1) - values.item(0)
    if largest < 2**31 and stride and (np.diff(values.astype(int)) == stride).all():
        return range(values.item(0), values.item(-1) + stride, stride)
    return values.astype(np.min_scalar_type(-largest - 1)) if largest < 2**31 else values


def _unpack(packed: NDArray[Any] | range) -> NDArray[Any]:
    return np.arange(packed.start, packed.stop, packed.step) if type(packed) is range else packed
