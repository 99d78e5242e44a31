"""Parse TensorBoard and MindSpore event files, going on past damage."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from steptally.formats.cursor import BLOCK_BYTES, MAX_RECORD_BYTES, Cursor
from steptally.formats.events import proto
from steptally.formats.events.framing import FOOTER, HEADER, header_for, masked_crc
from steptally.formats.events.schema import EventSchema
from steptally.formats.records import Hints, Parser, RawRows, Transposed

# A length under 4 GiB ends in four zero bytes, one to four bytes after the header's start.
_LENGTH_END = re.compile(rb"[^\0]\0{4}")
_FRAME_BYTES = HEADER.size + FOOTER.size
_FIRST_BLOCK_BYTES = 32 << 10
# The session log's field, its length, and its status. Only a time and a step stand before it.
_START = re.compile(rb"\x3a[\x02-\x7f]\x08\x01")
_TIME_AND_STEP = re.compile(rb"(?:\x09.{8})?(?:\x10([\x80-\xff]{0,9}[\x00-\x7f]))?", re.DOTALL)
_LOOK_BACK_BYTES = HEADER.size + 20

T = TypeVar("T")


def starts_with_record(data: bytes, position: int = 0) -> bool:
    header = data[position : position + HEADER.size]
    return len(header) == HEADER.size and header == header_for(HEADER.unpack(header)[0])


def is_event_file_name(name: str) -> bool:
    # A rewind sets files aside as tf-events and summary-, which the viewers do not pick up.
    return "tfevents" in name or ".tf-events." in name or is_mindspore_name(name)


def is_own_event_file_name(name: str) -> bool:
    return is_event_file_name(name) and name.endswith((".steptally", ".steptally_MS"))


def is_mindspore_name(name: str) -> bool:
    return bool(re.search(r"summary\.\d+|\.events\.summary-\d+", name)) and not name.endswith(
        "_lineage"
    )


def find_restarts(path: Path) -> list[tuple[int, int]]:
    """Return the offset and step of each SessionLog.START, which purges the steps from it on.

    It searches the bytes, which is far faster than parsing them.
    """
    cursor, found = Cursor(path), []
    with cursor.opened():
        for offset in range(0, cursor.size, BLOCK_BYTES):
            data = cursor.read_at(offset, BLOCK_BYTES + 2 * _LOOK_BACK_BYTES)
            for match in _START.finditer(data):
                for start in range(max(0, match.start() - _LOOK_BACK_BYTES), match.start()):
                    before = _TIME_AND_STEP.fullmatch(data, start + HEADER.size, match.start())
                    if before and starts_with_record(data, start):
                        step = proto.read_varint(before[1] or b"\0", 0)[0]
                        found.append((offset + start, proto.signed(step)))
    return found


class Events(Parser):
    """Gives a row for each event with scalars or text, and finds the next record after damage."""

    def __init__(self, cursor: Cursor, hints: Hints) -> None:
        super().__init__(cursor, hints)
        self._scan_from = 1  # The first block names the schema, and is often the whole file.
        self.schema = EventSchema(is_mindspore=is_mindspore_name(cursor.path.name))

    def read(self, *, final: bool) -> Iterator[RawRows]:
        return self._read(self._parse_block, final=final)

    def read_columns(
        self, keys: frozenset[str] | None, *, final: bool
    ) -> Iterator[RawRows | Transposed]:
        return self._read(self._scan_block, final=final)

    def skip_to(self, offset: int) -> bool:
        start = self._next_record(offset)
        return start is not None and self._cursor.skip_to(start)

    def _scan_block(self, data: bytes) -> tuple[RawRows | Transposed, int]:
        if self._cursor.offset >= self._scan_from:
            from steptally.formats.events.scan import scan  # It loads numpy.

            summaries = self.schema.summaries
            try:
                return scan(data, self.schema)
            except ValueError:
                self.schema.summaries = summaries
                self._scan_from = self._cursor.offset + len(data)
        return self._parse_block(data)

    def _read(self, parse: Callable[[bytes], tuple[T, int]], *, final: bool) -> Iterator[T]:
        cursor = self._cursor
        while data := cursor.peek(4 * BLOCK_BYTES if cursor.offset else _FIRST_BLOCK_BYTES):
            if starts_with_record(data):
                length = HEADER.unpack_from(data)[0]
                if length > MAX_RECORD_BYTES:
                    raise cursor.too_big(f"byte {cursor.offset}")
                if cursor.offset + length + _FRAME_BYTES > cursor.size:
                    if not final:
                        return  # Probably still being written.
                elif length + _FRAME_BYTES > len(data):
                    data = cursor.peek(length + _FRAME_BYTES)
            parsed, end = parse(data)
            if end:
                cursor.consume(data[:end])
                yield parsed
            elif not self._skip_damage():
                if final and not cursor.stale:
                    cursor.warn_of_tail(f"byte {cursor.offset}")
                return

    def _parse_block(self, data: bytes) -> tuple[RawRows, int]:
        """Parse up to the first record that is not whole and sound, and say where that is."""
        rows, places = [], []
        position, size = 0, len(data)
        while position + _FRAME_BYTES <= size:
            length = HEADER.unpack_from(data, position)[0]
            start = position + HEADER.size
            end = start + length
            if end + FOOTER.size > size or data[position:start] != header_for(length):
                break
            payload = data[start:end]
            if FOOTER.unpack_from(data, end)[0] != masked_crc(payload):
                break
            try:
                row = self.schema.parse(payload)
            except ValueError:
                place = f"byte {self._cursor.offset + position}"
                self._cursor.warn(place, "a record that is not an event was left out")
            else:
                if row:
                    rows.append(row)
                    places.append(self._cursor.offset + position)
            position = end + FOOTER.size
        return RawRows(rows, places, "byte"), position

    def _next_record(self, start: int) -> int | None:
        size = 1024  # Small at first: the next record is usually near.
        while len(data := self._cursor.read_at(start, size + HEADER.size)) >= HEADER.size:
            matches = () if data == bytes(len(data)) else _LENGTH_END.finditer(data)
            for match in matches:
                for position in range(max(0, match.start() - 3), match.start() + 1):
                    if starts_with_record(data, position):
                        return start + position
            start += size
            size = BLOCK_BYTES
        return None

    def _skip_damage(self) -> bool:
        cursor, start = self._cursor, self._cursor.offset
        if (end := self._next_record(start + 1)) is None or not cursor.peek(1):
            return False
        problem = f"a bad checksum; {end - start:,} bytes up to the next record were left out"
        cursor.warn(f"byte {start}", problem)
        cursor.pass_over(end - start)
        return cursor.offset == end
