"""Parse TensorBoard and MindSpore event files, going on past damage."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from steptally.formats.cursor import BLOCK_BYTES, MAX_RECORD_BYTES, Cursor
from steptally.formats.events.framing import FOOTER, HEADER, header_for, masked_crc
from steptally.formats.events.schema import EventSchema
from steptally.formats.records import Points, Records
from steptally.schema.layout import STEP, TIME

# A length under 4 GiB ends in four zero bytes, one to four bytes after the header's start.
_LENGTH_END = re.compile(rb"[^\0]\0{4}")
_FRAME_BYTES = HEADER.size + FOOTER.size
_FIRST_BLOCK_BYTES = 32 << 10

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


class Events:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._scan_from = 1  # The first block names the schema, and is often the whole file.
        self.schema = EventSchema(is_mindspore=is_mindspore_name(cursor.path.name))

    def read(self, *, final: bool) -> Iterator[Records]:
        return self._read(self._parse_block, final=final)

    def skip_to(self, offset: int) -> bool:
        start = self._next_record(offset)
        return start is not None and self._cursor.skip_to(start)

    def read_points(self, key: str) -> Iterator[Points]:
        """Several times faster than `read`, since it makes no rows."""
        return self._read(lambda data: self._scan_block(data, key), final=True)

    def _scan_block(self, data: bytes, key: str) -> tuple[Points, int]:
        if self._cursor.offset >= self._scan_from:
            from steptally.formats.events.scan import scan  # Small files do without numpy.

            summaries = self.schema.summaries
            try:
                return scan(data, key, self.schema)
            except ValueError:
                self.schema.summaries = summaries
                self._scan_from = self._cursor.offset + len(data)
        records, end = self._parse_block(data)
        rows = [row for row in records.rows if key in row]
        return Points(*([row.get(name, 0.0) for row in rows] for name in (STEP, key, TIME))), end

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

    def _parse_block(self, data: bytes) -> tuple[Records, int]:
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
        return Records(rows, places, "byte"), position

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
        return cursor.skip_to(end)
