"""Take the records out of a `.wandb` file, going on past damage.

The file is a LevelDB log: blocks of 32 KiB, each filled with chunks. A chunk is a CRC-32, a length,
a kind and the data. A record that does not fit in its block is cut into several chunks.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from steptally.errors import ReadError
from steptally.formats.cursor import MAX_RECORD_BYTES, Cursor, read_head

SUFFIX = ".wandb"
MAGIC = b":W&B\xe1\xbe"  # One byte follows, the format's version.

_NEWEST_VERSION = 1  # It differs from 0 in having typed values.
_BLOCK_BYTES = 32 << 10
_HEADER = struct.Struct("<IHB")
_FULL, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_KIND = re.compile(rb"[\x01-\x04]")
_MAX_CHUNKS = MAX_RECORD_BYTES // (_BLOCK_BYTES - _HEADER.size) + 1

# A record's offset in the file, and its bytes.
Payload = tuple[int, bytes]


def is_wandb_file(path: Path) -> bool:
    """The name counts too, since a new file is empty and a header may be damaged."""
    return path.suffix == SUFFIX or read_head(path, len(MAGIC)) == MAGIC


class Framing:
    """Reads on from the cursor. It holds one block, and the chunks of one record."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._chunks: list[bytes] = []
        self._record_start = 0
        self._damage_start: int | None = None
        self._has_skipped = False

    @property
    def torn_at(self) -> int | None:
        """After a read, the offset from which the file holds no whole record, unless it ended."""
        if self._damage_start is not None:
            return self._damage_start
        if self._chunks:
            return self._record_start
        return self._cursor.offset if self._cursor.offset < self._cursor.size else None

    def skip_to(self, offset: int) -> bool:
        """Go to the first block that starts at or after the offset."""
        start = offset + -offset % _BLOCK_BYTES
        if not self._cursor.skip_to(start):
            return False
        self._chunks, self._damage_start, self._has_skipped = [], None, start > 0
        return True

    def read(self) -> Iterator[list[Payload]]:
        """Yield the records that end in each block."""
        cursor = self._cursor
        while data := cursor.peek(room := _BLOCK_BYTES - cursor.offset % _BLOCK_BYTES):
            payloads, end = self._parse_block(data, is_whole=len(data) == room)
            if not end:
                return
            cursor.consume(data[:end])
            yield payloads

    def _parse_block(self, data: bytes, *, is_whole: bool) -> tuple[list[Payload], int]:
        """Also say how many bytes were used: the last chunk may still be being written."""
        payloads = []
        base = self._cursor.offset
        position = 0 if base else self._file_header_size(data)
        while position + _HEADER.size <= len(data):
            if end := _chunk_end(data, position):
                start = position + _HEADER.size
                record = self._add_chunk(data[start - 1], data[start:end], base + position)
                if record is not None:
                    payloads.append((self._record_start, record))
            elif (end := _next_chunk(data, position)) < len(data) or is_whole:
                self._note_damage(base + position)
            else:
                break
            position = end
        return payloads, len(data) if is_whole else position

    def _file_header_size(self, data: bytes) -> int:
        if not data.startswith(MAGIC) or data == MAGIC:
            return 0
        if (version := data[len(MAGIC)]) > _NEWEST_VERSION:
            raise ReadError(
                f"{self._cursor.path} is in version {version} of wandb's format, and "
                f"steptally reads up to version {_NEWEST_VERSION}."
            )
        return len(MAGIC) + 1

    def _add_chunk(self, kind: int, chunk: bytes, offset: int) -> bytes | None:
        """Return the record that this chunk completes."""
        if kind in (_FULL, _FIRST):
            if self._chunks or self._damage_start is not None:
                self._warn_of_damage(offset)
            self._record_start, self._has_skipped = offset, False
        elif not self._chunks:
            if not self._has_skipped:
                self._note_damage(offset)
            return None
        if kind == _FULL:
            return chunk
        self._chunks.append(chunk)
        if kind == _LAST:
            chunks, self._chunks = self._chunks, []
            return b"".join(chunks)
        if kind == _MIDDLE and self._is_too_big(offset):
            raise self._cursor.too_big(f"byte {self._record_start}")
        return None

    def _is_too_big(self, offset: int) -> bool:
        """No header has a record's length, so look ahead once, at the kinds of the next blocks."""
        if len(self._chunks) > 2:
            return len(self._chunks) > _MAX_CHUNKS
        places = (offset + count * _BLOCK_BYTES + _HEADER.size - 1 for count in range(_MAX_CHUNKS))
        return all(self._cursor.read_at(place, 1) == bytes([_MIDDLE]) for place in places)

    def _note_damage(self, offset: int) -> None:
        if self._damage_start is None:
            self._damage_start = self._record_start if self._chunks else offset
        self._chunks = []

    def _warn_of_damage(self, end: int) -> None:
        self._note_damage(end)
        start, self._damage_start = self._damage_start or 0, None
        problem = f"a bad checksum; {end - start:,} bytes up to the next record were left out"
        self._cursor.warn(f"byte {start}", problem)


def _chunk_end(data: bytes, position: int) -> int:
    """Return 0 unless a whole and sound chunk starts here."""
    checksum, length, kind = _HEADER.unpack_from(data, position)
    start = position + _HEADER.size
    end: int = start + length
    # The checksum covers the kind, which is the header's last byte.
    fits = _FULL <= kind <= _LAST and end <= len(data)
    return end if fits and zlib.crc32(data[start - 1 : end]) == checksum else 0


def _next_chunk(data: bytes, damaged: int) -> int:
    """Return where the next sound chunk starts, or else the end of the data."""
    starts = (kind.end() - _HEADER.size for kind in _KIND.finditer(data, damaged + _HEADER.size))
    return next((start for start in starts if _chunk_end(data, start)), len(data))
