"""Pack lines into zstd frames, and unpack any tool's frames in bounded pieces. No I/O.

Each of our frames holds whole lines, states its size and has a checksum. So it can be read alone,
and a file can be cut after it. A gzip member counts as a frame here.
"""

import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from steptally.formats.cursor import BLOCK_BYTES, MAX_RECORD_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ReadAt = Callable[[int, int], bytes]  # Takes an offset and a count.

LEVEL = 1
FRAME_BYTES = 256 << 10  # Of text. Only a frame of one line has more.
# A frame with more text than this is taken in parts, before its checksum has been seen.
HELD_BYTES = 2 * FRAME_BYTES
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
DAMAGE = (zstd.ZstdError, zlib.error)

_GZIP_MAGIC = b"\x1f\x8b\x08"
_MAGIC = re.compile(re.escape(ZSTD_MAGIC) + b"|" + _GZIP_MAGIC)
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: LEVEL,
    zstd.CompressionParameter.checksum_flag: True,
    zstd.CompressionParameter.min_match: 7,  # Shorter matches cost time, and save little.
}
_ARRAY_BYTES = 4 << 10
_FIRST_READ_BYTES = 2 << 10  # The decoder copies what follows a frame, and many frames are tiny.
_LONG_LINE_BYTES = 16 << 20
_PROOF_BYTES = 16  # Bytes that only look like a frame fail before they give this much text.


def pack(lines: bytes | bytearray) -> bytes:
    """Return the lines as frames; with no lines, one empty frame. zstd releases the GIL."""
    compressor, view, start = zstd.ZstdCompressor(options=_OPTIONS), memoryview(lines), 0
    parts: list[bytes] = []
    while start < len(lines) or not parts:
        limit = start + FRAME_BYTES
        end = (lines.rfind(b"\n", start, limit) + 1) or (lines.find(b"\n", limit) + 1) or len(lines)
        compressor.set_pledged_input_size(end - start)
        for edge in _edges_of_arrays(lines, start, end):
            parts.append(compressor.compress(view[start:edge], compressor.FLUSH_BLOCK))
            start = edge
        parts.append(compressor.compress(view[start:end], compressor.FLUSH_FRAME))
        start = end
    return b"".join(parts)


def _edges_of_arrays(lines: bytes | bytearray, start: int, end: int) -> Iterator[int]:
    """Yield where long stretches without a quote begin and end.

    zstd has one Huffman table for each block. A rollout is a tenth smaller when its text, its ids
    and its floats do not share one.
    """
    edge = start
    for at in range(start + _ARRAY_BYTES, end, _ARRAY_BYTES):
        if at > edge and lines.find(b'"', at - _ARRAY_BYTES, at) < 0:
            first = lines.rfind(b'"', edge, at)
            if first - edge > _ARRAY_BYTES // 16:  # A key alone is not worth a block.
                yield first
            if (edge := lines.find(b'"', at, end)) < 0:
                return
            yield edge


class Piece(NamedTuple):
    """Some of a frame's text."""

    text: bytes
    offset: int  # How far the file has been read. With the last piece, where the frame ends.
    is_last: bool


def unpack(read_at: ReadAt, offset: int) -> Iterator[Piece]:
    """Yield the frame at `offset`, with no last piece if it is cut short. May raise `DAMAGE`."""
    data = read_at(offset, count := _FIRST_READ_BYTES)
    decoder = _decoder_for(data)
    while data or not decoder.needs_input:
        offset += len(data)
        text = decoder.decompress(data, BLOCK_BYTES)
        yield Piece(text, offset - len(decoder.unused_data), decoder.eof)
        if decoder.eof:
            return
        count = min(8 * count, BLOCK_BYTES)
        data = read_at(offset, count) if decoder.needs_input else b""


def until_next_frame(read_at: ReadAt, start: int) -> ReadAt:
    """Return a `read_at` for the frame at `start`, to which the file ends where later rows begin.

    A tool that is killed and started again appends a frame to an unfinished one. A decoder that
    went on into that would fail, or make up text.
    """
    magic = read_at(start, len(_GZIP_MAGIC))

    def read_within(offset: int, count: int) -> bytes:
        data = read_at(offset, count + len(magic) - 1)
        if offset > start and data.startswith(magic) and _begins_rows(read_at, offset):
            return b""
        return data[: end if (end := data.find(magic, 1)) > 0 else count]

    return read_within


def _begins_rows(read_at: ReadAt, offset: int) -> bool:
    """Say whether a frame, finished or not, begins here with a row or is empty."""
    decoder = _decoder_for(data := read_at(offset, 2 * BLOCK_BYTES))  # A whole block of zstd.
    with suppress(*DAMAGE):
        return decoder.decompress(data, _PROOF_BYTES).startswith(b'{"') or decoder.eof
    return False


def _decoder_for(data: bytes) -> "_GzipDecoder | zstd.ZstdDecompressor":
    return _GzipDecoder() if data.startswith(_GZIP_MAGIC) else zstd.ZstdDecompressor()


def find_frame(read_at: ReadAt, offset: int, opening: bytes = b"") -> int | None:
    """Return the offset of the next sound frame whose text starts with `opening`."""
    while data := read_at(offset, BLOCK_BYTES + len(ZSTD_MAGIC) - 1):
        for match in _MAGIC.finditer(data):
            text = b""
            with suppress(*DAMAGE):  # Those few bytes also occur by chance.
                for piece in unpack(read_at, offset + match.start()):
                    text += piece.text
                    if piece.is_last or len(text) > HELD_BYTES:
                        if text.startswith(opening):
                            return offset + match.start()
                        break
        offset += BLOCK_BYTES
    return None


def first_text(read_at: ReadAt, count: int) -> bytes:
    """Return the first `count` bytes of a file's text, or as many as there are. May raise."""
    text, start, offset = b"", -1, 0
    while start < offset:
        start = offset
        for piece in unpack(until_next_frame(read_at, start), start):
            text, offset = text + piece.text, piece.offset
            if len(text) >= count or (piece.is_last and b"\n" in text):
                return text[:count]
    return text


class LongLineError(ValueError):
    """A line is over the limit for a record."""


class LineBuffer:
    """Gathers unpacked text, and gives it back as whole lines."""

    def __init__(self) -> None:
        self.whole_bytes = 0  # Of the lines that have their end.
        self.rest_bytes = 0  # Of the last line, which has none yet.
        self._whole: list[bytes] = []
        self._rest: list[bytes] = []
        # A long line waits compressed, so that a tiny file cannot fill the memory to the limit.
        self._packed_rest: list[bytes] = []

    def add(self, text: bytes) -> None:
        if end := (text.rfind(b"\n") + 1 or text.rfind(b"\r") + 1):
            self.whole_bytes += self.rest_bytes + end
            self._whole += [*self._take_rest(), text[:end]]
        self.rest_bytes += len(text) - end
        if self.rest_bytes > MAX_RECORD_BYTES:
            raise LongLineError(f"a line is over the limit of {MAX_RECORD_BYTES >> 30} GiB")
        if self.rest_bytes > _LONG_LINE_BYTES:
            self._packed_rest.append(zstd.compress(text, LEVEL))
        else:
            self._rest.append(text[end:])

    def take_lines(self) -> bytes:
        lines, self._whole, self.whole_bytes = b"".join(self._whole), [], 0
        return lines

    def take_rest(self) -> bytes:
        return b"".join(self._take_rest())

    def _take_rest(self) -> list[bytes]:
        parts = [*self._rest, *map(zstd.decompress, self._packed_rest)]
        self._rest, self._packed_rest, self.rest_bytes = [], [], 0
        return parts


class _GzipDecoder:
    """zlib's decoder, with the interface of zstd's."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        text = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input = len(text) < max_length
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return text
