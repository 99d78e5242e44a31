"""Turn a text file, however it was saved, into blocks of whole UTF-8 lines."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from steptally.errors import ReadError
from steptally.formats.cursor import BLOCK_BYTES, MAX_RECORD_BYTES, Cursor

BOM = "\ufeff"
_UTF8 = "utf_8"
# Of those that fit, the first is taken: a few short lines of anything also pass for UTF-16.
_ENCODINGS = [_UTF8, "utf_32_le", "utf_32_be", "cp1252", "latin_1", "utf_16_le", "utf_16_be"]
# Colour codes and progress bars score over 1. UTF-16 that is taken for single bytes scores over 2.
_MAX_MESS = 1.5
_OPENS_JSON = re.compile(rf"{BOM}|[\t-~]{{2}}")


def decode(data: bytes, path: Path) -> str:
    """Decode another tool's table or YAML, or its beginning."""
    return data.decode(_encoding_of(_up_to_line_end(data), path), "replace").removeprefix(BOM)


def json_encoding(data: bytes) -> str:
    """JSON is UTF-8, unless it opens with a byte order mark or with ASCII in wider characters."""
    wide = (name for name in _ENCODINGS if name.endswith(("_le", "_be")))
    return next((n for n in wide if _OPENS_JSON.match(data[:8].decode(n, "replace"))), _UTF8)


def _encoding_of(data: bytes, path: Path) -> str:
    from charset_normalizer import from_bytes  # Our own runs need not wait for the import.

    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=_MAX_MESS)
    if not matches:
        raise ReadError(f"{path} is not text in UTF-8, UTF-16, UTF-32, Windows-1252 or Latin-1.")
    return min((match.encoding for match in matches), key=_ENCODINGS.index)


def _up_to_line_end(data: bytes) -> bytes:
    """Drop a last line that may be cut within a character. An even length suits every encoding."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    return data[: end - end % 2] or data


class Lines:
    """Reads on from the cursor. Only lines that have their line end are consumed."""

    def __init__(self, cursor: Cursor, *, is_own: bool = False, is_json: bool = False) -> None:
        self.cursor = cursor
        self.blocks_at_once = 1
        self.tail = b""
        self.tail_is_zero_filled = False
        self._long_line_bytes = 0  # Long lines come in runs, and each is then taken in one read.
        self._encoding = _UTF8
        self._is_settled = is_own
        self._is_json = is_json

    def blocks(self) -> Iterator[bytes]:
        """Yield whole lines, many at a time. What follows the last line end is left in `tail`."""
        cursor = self.cursor
        self.tail, self.tail_is_zero_filled = b"", False
        while data := cursor.peek(max(self.blocks_at_once * BLOCK_BYTES, self._long_line_bytes)):
            hole_bytes = 0
            if not (end := self._whole_lines(data)):
                data, hole_bytes = self._read_long_line()
                end = self._whole_lines(data)
                self._long_line_bytes = min(end + end // 8, 8 * BLOCK_BYTES)
            block = data = data[: end or None]
            if self._encoding != _UTF8:
                block = block.decode(self._encoding, "replace").encode()
            block = block.removeprefix(codecs.BOM_UTF8)
            if not end:
                self.tail = block.rstrip(b"\0\x1a")  # Ctrl-Z is how DOS programs end a file.
                return
            if hole_bytes:
                cursor.pass_over(end + hole_bytes)
            else:
                cursor.consume(data)
            self.tail_is_zero_filled = False
            yield block

    def skip_to(self, offset: int, quote: bytes | None = None) -> bool:
        """Go to the next line that starts outside quotes, as the file's end does."""
        if self._encoding != _UTF8:
            return False
        cursor = self.cursor
        quotes = cursor.read_at(offset, cursor.size).count(quote) if quote else 0
        while data := cursor.read_at(offset, BLOCK_BYTES):
            for piece in data.splitlines(keepends=True):
                offset += len(piece)
                quotes -= piece.count(quote) if quote else 0
                if piece.endswith(b"\n") and quotes % 2 == 0:
                    return cursor.skip_to(offset)
        return False

    def _whole_lines(self, data: bytes) -> int:
        """Count their bytes. A table's encoding stays open for as long as its text is ASCII."""
        if self._is_json:
            if not self.cursor.offset:
                self._encoding = json_encoding(data)
        elif not self._is_settled:
            lines = _up_to_line_end(data)
            if not (self.cursor.offset and lines.isascii()):
                self._encoding = _encoding_of(lines, self.cursor.path)
                is_plain = self._encoding == _UTF8 and lines.isascii()
                self._is_settled = not is_plain and self._last_line_end(data) > 0
        return self._last_line_end(data)

    def _last_line_end(self, data: bytes) -> int:
        for char in "\n\r":
            mark = char.encode(self._encoding)
            index = data.rfind(mark)
            while index > 0 and index % len(mark):
                index = data.rfind(mark, 0, index + len(mark) - 1)
            if index >= 0:
                return index + len(mark)
        return 0

    def _read_long_line(self) -> tuple[bytes, int]:
        """Return the next line less its zero-filled holes and tail, and the size of those holes."""
        cursor, start = self.cursor, self.cursor.offset
        kept: list[int] = []  # The line is measured first, so that one over the limit is not held.
        scanned = length = end = 0
        while not end and (data := cursor.read_at(start + scanned, BLOCK_BYTES)):
            end = self._last_line_end(data)
            filled = end or (data != bytes(len(data)) and len(data.rstrip(b"\0")))
            if filled or length > scanned - BLOCK_BYTES:  # A hole's first block stays, to show it.
                kept.append(scanned)
            length = scanned + filled if filled else length
            if length > MAX_RECORD_BYTES:
                raise cursor.too_big(f"byte {start}")
            scanned += len(data)
        length += -length % len(" ".encode(self._encoding))
        self.tail_is_zero_filled = not end and length < scanned
        line = b"".join(cursor.read_at(start + at, min(BLOCK_BYTES, length - at)) for at in kept)
        return (line, length - len(line)) if cursor.peek(1) else (b"", 0)
