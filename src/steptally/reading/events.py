"""Parse TensorBoard and MindSpore event files, going on past damage."""

import re
import struct
from collections.abc import Iterator

from steptally.layout import ROOT_STEP, STEP, TIME
from steptally.reading.cursor import BLOCK_BYTES, MAX_RECORD_BYTES, Cursor
from steptally.reading.records import Records, Row
from steptally.reading.summaries import Summaries
from steptally.sinks import proto
from steptally.sinks.events import (
    ROOT_STEP_FIELD,
    STEP_FIELD,
    SUMMARY_FIELD,
    VERSION_FIELD,
    WALL_TIME_FIELD,
)
from steptally.sinks.framing import FOOTER, HEADER, header_for, masked_crc

_DOUBLE = struct.Struct("<d")
# How nearly every event begins: its time, its step, and the length of its summary.
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_USUAL_START = re.compile(rb"\x09(.{8})(?:\x10(%b))?\x2a(%b)" % (_VARINT, _VARINT), re.DOTALL)
_USUAL_END = re.compile(re.escape(proto.tag(ROOT_STEP_FIELD, proto.VARINT)) + b"(%b)" % _VARINT)
# A length under 4 GiB ends in four zero bytes, one to four bytes after the header's start.
_LENGTH_END = re.compile(rb"[^\0]\0{4}")
_FRAME_BYTES = HEADER.size + FOOTER.size


def starts_with_record(data: bytes, position: int = 0) -> bool:
    header = data[position : position + HEADER.size]
    return len(header) == HEADER.size and header == header_for(HEADER.unpack(header)[0])


def is_event_file_name(name: str) -> bool:
    return "tfevents" in name or is_mindspore_name(name)


def is_mindspore_name(name: str) -> bool:
    return bool(re.search(r"summary\.\d+", name)) and not name.endswith("_lineage")


class Events:
    place_unit = "byte"

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.summaries = Summaries(is_mindspore=is_mindspore_name(cursor.path.name))

    def read(self, *, final: bool) -> Iterator[Records]:
        cursor = self._cursor
        while data := cursor.peek(BLOCK_BYTES):
            if starts_with_record(data):
                length = HEADER.unpack_from(data)[0]
                if length > MAX_RECORD_BYTES:
                    raise cursor.too_big(f"byte {cursor.offset}")
                if cursor.offset + length + _FRAME_BYTES > cursor.size:
                    if not final:
                        return  # Probably still being written.
                elif length + _FRAME_BYTES > len(data):
                    data = cursor.peek(length + _FRAME_BYTES)
            records, end = self._parse_block(data)
            if end:
                cursor.consume(data[:end])
                yield records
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
                row = self._parse_event(payload)
            except (ValueError, struct.error):
                place = f"byte {self._cursor.offset + position}"
                self._cursor.warn(place, "a record that is not an event was left out")
            else:
                if row:
                    rows.append(row)
                    places.append(self._cursor.offset + position)
            position = end + FOOTER.size
        return Records(rows, places), position

    def _parse_event(self, payload: bytes) -> Row | None:
        row: Row
        if usual := _USUAL_START.match(payload):
            time, step, length = usual.groups()
            start = usual.end()
            end = start + _VARINTS[length]
            row = {STEP: _VARINTS[step], TIME: _DOUBLE.unpack(time)[0]}
            is_usual = end == len(payload)
            if start <= end < len(payload) and (root := _USUAL_END.fullmatch(payload, end)):
                row[ROOT_STEP], is_usual = _VARINTS[root[1]], True
            if is_usual:
                return row if self.summaries.add_values(payload[start:end], row) else None
        row = {STEP: 0}
        has_values = False
        for number, wire_type, value in proto.read_fields(payload):
            if isinstance(value, int):
                if number in (STEP_FIELD, ROOT_STEP_FIELD):
                    row[STEP if number == STEP_FIELD else ROOT_STEP] = proto.signed(value)
            elif number == WALL_TIME_FIELD and wire_type == proto.FIXED64:
                row[TIME] = _DOUBLE.unpack(value)[0]
            elif number == VERSION_FIELD:
                self.summaries = Summaries(is_mindspore=value.startswith(b"MindSpore"))
            elif number == SUMMARY_FIELD:
                has_values |= self.summaries.add_values(value, row)
        return row if has_values else None

    def _skip_damage(self) -> bool:
        """Move to the next record header, if there is one."""
        cursor = self._cursor
        start = cursor.offset + 1
        size = 1024  # Small at first: the next record is usually near.
        while len(data := cursor.read_at(start, size + HEADER.size)) >= HEADER.size:
            matches = () if data == bytes(len(data)) else _LENGTH_END.finditer(data)
            for match in matches:
                for position in range(max(0, match.start() - 3), match.start() + 1):
                    if starts_with_record(data, position):
                        return self._skip_to(start + position)
            start += size
            size = BLOCK_BYTES
        return False

    def _skip_to(self, offset: int) -> bool:
        cursor = self._cursor
        place, count = f"byte {cursor.offset}", offset - cursor.offset
        while data := cursor.peek(min(BLOCK_BYTES, offset - cursor.offset)):
            cursor.consume(data)
        if not cursor.stale:
            cursor.warn(
                place, f"a bad checksum; {count:,} bytes up to the next record were left out"
            )
        return cursor.offset == offset


class _VarintCache(dict[bytes | None, int]):
    def __missing__(self, encoded: bytes | None) -> int:
        if len(self) > 4096:
            self.clear()
        value = self[encoded] = proto.signed(proto.read_varint(encoded, 0)[0]) if encoded else 0
        return value


_VARINTS = _VarintCache()
