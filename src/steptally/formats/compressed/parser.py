"""Parse compressed JSON lines: `JsonLines`, over the text of a file's frames.

A frame's lines are given once its checksum has passed. Another tool's stream may be one huge or
unfinished frame, whose lines are given as they come. A decoder cannot be pickled, so a later read
goes on in such a frame by unpacking it again from its start.
"""

import codecs
from collections.abc import Iterator

from steptally.errors import ReadError
from steptally.formats.compressed import frames
from steptally.formats.compressed.frames import DAMAGE, LineBuffer, LongLineError
from steptally.formats.cursor import BLOCK_BYTES, Cursor
from steptally.formats.jsonl.parser import JsonLines
from steptally.formats.records import Hints
from steptally.formats.text import Lines

# Whole lines, and where `_Unpacked` stands after them: its start, its given bytes, and the cursor.
_Part = tuple[bytes, tuple[int, int, int]]


class CompressedLines(JsonLines):
    def __init__(self, cursor: Cursor, hints: Hints) -> None:
        super().__init__(cursor, hints)
        self._lines = _Unpacked(cursor, is_own=hints.settings.get("format") == "jsonl.zst")


def first_text(cursor: Cursor, count: int) -> bytes:
    """Return how the text begins, to tell its format by."""
    try:
        return frames.first_text(cursor.read_at, count)
    except DAMAGE as error:
        if (offset := frames.find_frame(cursor.read_at, 1, b"{")) is None:
            raise _damaged(cursor, error) from None
        return frames.first_text(lambda at, size: cursor.read_at(offset + at, size), count)


def _damaged(cursor: Cursor, error: Exception) -> ReadError:
    return ReadError(
        f"{cursor.path} cannot be unpacked ({error}). Unpack what you can with zstd or gzip, and "
        "read that."
    )


class _Unpacked(Lines):
    """Gives the text of a compressed file as blocks of whole lines."""

    def __init__(self, cursor: Cursor, *, is_own: bool) -> None:
        super().__init__(cursor)
        self._is_own = is_own
        # The last place where both a frame and a line began, and the text given since. The cursor
        # is past all that this text came from, so that a change there is noticed.
        self._start = 0
        self._given = 0
        self._has_caught_up = False

    def blocks(self) -> Iterator[bytes]:
        cursor = self.cursor
        if self._has_caught_up and cursor.offset == cursor.size:
            return  # Nothing is new, so the long way to the end would only find the same tail.
        self.tail, self.tail_is_zero_filled, self._has_caught_up = b"", False, False
        ahead = _ReadAhead(cursor)
        parts = _joined(self._parts(ahead))
        try:
            for lines, (start, given, offset) in parts:
                self._start, self._given = start, given
                ahead.consume_to(offset)
                if lines and not cursor.stale:
                    yield lines.removeprefix(codecs.BOM_UTF8)
        except LongLineError:
            raise cursor.too_big(f"byte {self._start}") from None
        self._has_caught_up = True

    def skip_to(self, offset: int, quote: bytes | None = None) -> bool:
        """Go to the next frame that begins with a row or, after the last one, back to that."""
        cursor, back = self.cursor, 0
        while not self._given:
            start = max(offset + 1 - back, cursor.offset)
            if (found := frames.find_frame(cursor.read_at, start, b"{")) is not None:
                self._start = found
                return cursor.skip_to(found)
            if start == cursor.offset:
                break
            back = 4 * back + BLOCK_BYTES
        return False

    def _parts(self, ahead: "_ReadAhead") -> Iterator[_Part]:
        """Yield the lines of each sound frame, and go on past damage. It consumes nothing."""
        cursor, buffer = self.cursor, LineBuffer()
        start = offset = self._start
        given = to_skip = self._given
        while offset < cursor.size and not cursor.stale:
            frame, is_whole, is_unchecked, error = offset, False, False, None
            read_at: frames.ReadAt = ahead.read_at
            if not self._is_own:
                read_at = frames.until_next_frame(read_at, frame)
            try:
                for text, offset, is_whole in frames.unpack(read_at, frame):
                    buffer.add(text[to_skip:])
                    is_unchecked |= bool(to_skip and text)
                    to_skip = max(to_skip - len(text), 0)
                    if is_whole and not (buffer.rest_bytes or to_skip):
                        start, given = offset, 0
                        yield buffer.take_lines(), (start, given, offset)
                    elif buffer.whole_bytes and (is_whole or _is_overfull(buffer, text)):
                        given, is_unchecked = given + buffer.whole_bytes, True
                        # With text to come, stop short of the next frame: a lookup would go there.
                        yield buffer.take_lines(), (start, given, offset - (not is_whole))
            except DAMAGE as caught:
                error = caught
            if is_whole or cursor.stale:
                continue
            if error and is_unchecked:  # Wrong rows may have been given, so a warning will not do.
                raise _damaged(cursor, error)
            later = None
            if not (error or self._is_own) and frame < offset < cursor.size:
                later, lines = offset, buffer.take_lines()
                cursor.warn(f"byte {frame}", "a frame was left unfinished, and may lack rows")
            elif not is_unchecked and (later := self._end_of_damage(frame, error)) is not None:
                lines = b""
                cursor.warn(f"byte {frame}", f"{later - frame:,} damaged bytes were left out")
            if later is not None:
                start = offset = later
                buffer, given, to_skip = LineBuffer(), 0, 0
                yield lines, (start, given, offset)
                continue
            self.tail_is_zero_filled = True  # Or torn otherwise: the warning is the same.
            # Our next open sets a torn frame aside. Other tools flush in the middle of one.
            if not (error or self._is_own) and (given := given + buffer.whole_bytes):
                yield buffer.take_lines(), (start, given, offset)
            return
        self.tail = b"" if cursor.stale else buffer.take_rest()

    def _end_of_damage(self, frame: int, error: Exception | None) -> int | None:
        """Return None if the frame is only a tail that is cut short or filled with zeros."""
        cursor = self.cursor
        later = frames.find_frame(cursor.read_at, frame + 1)
        if error and later is None and any(cursor.read_at(max(cursor.size - 8, frame), 8)):
            return cursor.size
        return later


def _joined(parts: Iterator[_Part]) -> Iterator[_Part]:
    """Make blocks of small parts, since a run that flushes each row has a frame for each."""
    held, size = [], 0
    for lines, place in parts:
        held.append(lines)
        # A part without lines may pass over damage, which must be consumed and not held.
        if (size := size + len(lines)) >= BLOCK_BYTES or not lines:
            yield b"".join(held), place
            held, size = [], 0
    if held:
        yield b"".join(held), place


def _is_overfull(buffer: LineBuffer, text: bytes) -> bool:
    """Say whether to give lines before their frame ends. Our own frames never are."""
    has_several = buffer.rest_bytes or b"\n" in text[:-1]
    return buffer.whole_bytes > frames.HELD_BYTES and bool(has_several)


class _ReadAhead:
    """Keeps what is read past the cursor, so that it consumes the very bytes that were unpacked."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._data = bytearray()

    def read_at(self, offset: int, count: int) -> bytes:
        cursor, data = self._cursor, self._data
        start = offset - cursor.offset
        if (lacking := start + count - len(data)) > 0 and cursor.offset + len(data) < cursor.size:
            data += cursor.read_at(cursor.offset + len(data), max(lacking, BLOCK_BYTES))
            cursor.peek(0)  # It notices a rewrite.
        if cursor.stale:
            return b""
        behind = cursor.read_at(offset, min(count, -start))
        return behind + data[max(start, 0) : max(start + count, 0)]

    def consume_to(self, offset: int) -> None:
        cursor = self._cursor
        while (count := min(offset - cursor.offset, BLOCK_BYTES)) > 0:
            if not (data := self.read_at(cursor.offset, count)):
                return
            cursor.consume(data)
            del self._data[: len(data)]
