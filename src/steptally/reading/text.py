"""Turn a text file, however it was saved, into blocks of whole UTF-8 lines."""

import codecs
from collections.abc import Iterator

from steptally.reading.cursor import BLOCK_BYTES, MAX_RECORD_BYTES, Cursor

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
BOM = "\ufeff"


def wide_encoding(head: bytes) -> str | None:
    """Name the UTF-16 or UTF-32 form, by its mark or else by the zero bytes of ASCII text."""
    for encoding in _WIDE_ENCODINGS:
        if head.startswith(BOM.encode(encoding)):
            return encoding
    if b"\0" in head[:16]:
        for encoding in _WIDE_ENCODINGS:
            start = head[:64].decode(encoding, "replace")
            if sum(" " <= char <= "~" or char in "\t\r\n" for char in start) > len(start) * 0.6:
                return encoding
    return None


def to_utf8(data: bytes, encoding: str | None) -> bytes:
    if encoding is None:
        return data
    # Bytes that are invalid in UTF-8 too keep a damaged line recognisable.
    return data.decode(encoding, "replace").encode().replace("\ufffd".encode(), b"\x81")


def decode_document(data: bytes) -> str:
    """Decode a whole file, or its beginning."""
    data = to_utf8(data, wide_encoding(data)).removeprefix(codecs.BOM_UTF8)
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


class Lines:
    """Reads on from the cursor. Only lines that have their line end are consumed."""

    def __init__(self, cursor: Cursor, *, only_utf8: bool = False) -> None:
        self.cursor = cursor
        self.tail = b""
        self.tail_is_zero_filled = False
        self._encoding: str | None = None
        self._only_utf8 = only_utf8

    def blocks(self) -> Iterator[bytes]:
        """Yield whole lines, many at a time. What follows the last line end is left in `tail`."""
        cursor = self.cursor
        self.tail, self.tail_is_zero_filled = b"", False
        while data := cursor.peek(BLOCK_BYTES):
            if is_first := cursor.offset == 0:
                self._encoding = wide_encoding(data)
            end = self._last_line_end(data)
            if not end:
                data = cursor.peek(self._measure_long_line())
                end = self._last_line_end(data)
            block = to_utf8(data[: end or None], self._encoding)
            if is_first:
                block = block.removeprefix(codecs.BOM_UTF8)
            if not end:
                # A lone Ctrl-Z is how DOS programs end a file.
                self.tail = block.rstrip(b"\0\x1a")
                return
            cursor.consume(data[:end])
            self.tail_is_zero_filled = False
            yield block

    def decode(self, line: bytes) -> str | None:
        """Return the line's text, or None if it is damaged."""
        try:
            text = line.decode()
        except UnicodeDecodeError:
            try:
                return None if self._only_utf8 else line.decode("cp1252")
            except UnicodeDecodeError:
                return None
        # Valid UTF-8 beyond ASCII is no accident, so invalid bytes after it are damage.
        self._only_utf8 |= not text.isascii()
        return text

    def _last_line_end(self, data: bytes) -> int:
        for char in "\n\r":
            mark = char.encode(self._encoding or "ascii")
            index = data.rfind(mark)
            while index > 0 and index % len(mark):
                index = data.rfind(mark, 0, index + len(mark) - 1)
            if index >= 0:
                return index + len(mark)
        return 0

    def _measure_long_line(self) -> int:
        """Count the bytes to read for the next line without holding it, less a zero-filled tail."""
        cursor = self.cursor
        scanned = length = 0
        while data := cursor.read_at(cursor.offset + scanned, BLOCK_BYTES):
            end = self._last_line_end(data)
            if filled := end or (data != bytes(len(data)) and len(data.rstrip(b"\0"))):
                length = scanned + filled
            if length > MAX_RECORD_BYTES:
                raise cursor.too_big(f"byte {cursor.offset}")
            if end:
                return length
            scanned += len(data)
        length += -length % len(" ".encode(self._encoding or "ascii"))
        self.tail_is_zero_filled = length < scanned
        return length
