"""A file of JSON lines in zstd frames. A frame is written, torn and repaired as a whole.

A resume by step may part the rows of one frame. So a position here is a frame's offset in the high
bits and an offset in its text in the low ones, as in the BGZF format.
"""

import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import NamedTuple

from steptally.formats.compressed import frames
from steptally.formats.compressed.frames import LineBuffer, ReadAt
from steptally.formats.cursor import MAX_RECORD_BYTES
from steptally.formats.jsonl.file import JsonlFile
from steptally.formats.jsonl.sink import Jsonl, parse_line
from steptally.formats.survey import Ranges, SpanBlock
from steptally.schema.layout import Row
from steptally.util.disk import HeldPath, bytes_between

_BITS = 64
_HEAD_BYTES = 64


class _Frame(NamedTuple):
    start: int
    end: int
    text: bytes | None  # None if it is too long to hold.


class ZstdFile(JsonlFile):
    """Lets the repair and the rewind of JSON lines work on the text inside the frames."""

    format_version = 2
    position_bits = _BITS

    def manifest_entry(self) -> Row:
        return {"format": "jsonl.zst"}

    @classmethod
    def sink_from_entry(cls, name: str, entry: Row, known_classes: Collection[str]) -> Jsonl:
        return Jsonl(name, compress=True)

    def preamble(self, config: Row | None, restart_step: int | None) -> bytes:
        """Return a frame even if it is empty: a file of no bytes is an error to other readers."""
        return frames.pack(self.sink.header())

    def totals(self) -> dict[str, float]:
        """The journal has them, as for a CSV, so that no row is unpacked again to find them."""
        return {}

    def header_size(self) -> int:
        with _opened(self.path) as read_at:
            first = self._frame_at(read_at, 0)
        return first.end if first and first.text in (b"", self.sink.header()) else 0

    def span_blocks(self, *, in_stream: bool) -> Iterator[SpanBlock]:
        with _opened(self.path) as read_at:
            for frame in self._frames(read_at):
                held, left = None, (frame.end - frame.start) << _BITS
                for lines in self._lines_in(read_at, frame):
                    for block in self._span_blocks_in(io.BytesIO(lines), in_stream):
                        if held:
                            yield held
                        held, left = block, left - sum(block.sizes)
                # The last row reaches to the position of the next frame.
                sizes, steps, root_steps = held or SpanBlock([0], (), ())
                yield SpanBlock([*sizes[:-1], sizes[-1] + left], steps, root_steps)

    def content(self, ranges: Ranges) -> Iterator[bytes]:
        """Copy whole frames as they are, and pack anew the lines of a frame that is parted."""
        with _opened(self.path) as read_at:
            frame_at = lru_cache(1)(partial(self._frame_at, read_at))
            for positions in ranges:
                (start, skipped), (end, taken) = (divmod(at, 1 << _BITS) for at in positions)
                if skipped and (frame := frame_at(start)):
                    yield from self._part(read_at, frame, skipped, taken if start == end else None)
                    start = frame.end
                if start <= end:
                    yield from super().content([(start, end)])
                    if taken and (frame := frame_at(end)):
                        yield from self._part(read_at, frame, 0, taken)

    def _foreign_problem(self) -> str | None:
        with _opened(self.path) as read_at:
            head = read_at(0, _HEAD_BYTES)
            if head.startswith(frames.ZSTD_MAGIC) and self._frame_at(read_at, 0):
                first = next(self._blocks_of_lines(self.path), b"").lstrip().split(b"\n", 1)[0]
                return "it is not JSON lines" if first and parse_line(first) is None else None
        is_torn = not any(head) or frames.pack(b"").startswith(head.rstrip(b"\0"))
        return None if is_torn else "it does not begin with a whole zstd frame"

    def _missing_ending(self, tail: bytes, foreign: bool) -> bytes:
        return b""

    def _blocks_of_lines(self, path: HeldPath) -> Iterator[bytes]:
        with _opened(path) as read_at:
            for frame in self._frames(read_at):
                yield from self._lines_in(read_at, frame)

    def _frames(self, read_at: ReadAt) -> Iterator[_Frame]:
        """Yield all but a torn tail. Damage before a sound frame counts as a frame with no text."""
        offset = 0
        while True:
            if (frame := self._frame_at(read_at, offset)) is None:
                if (end := frames.find_frame(read_at, offset + 1)) is None:
                    return
                frame = _Frame(offset, end, b"")
            yield frame
            offset = frame.end

    def _frame_at(self, read_at: ReadAt, offset: int) -> _Frame | None:
        """Return None if it is torn or damaged."""
        parts, size, line_size = [], 0, 0
        with suppress(*frames.DAMAGE):
            for text, end, is_last in frames.unpack(read_at, offset):
                self._context.progress()
                size, line_end = size + len(text), text.rfind(b"\n") + 1
                line_size = len(text) - line_end + (0 if line_end else line_size)
                if is_held := size <= frames.HELD_BYTES:
                    parts.append(text)
                if line_size > MAX_RECORD_BYTES:
                    raise self._unfit(offset, "has a line that is over the limit for a record")
                if is_last and line_size:
                    raise self._unfit(offset, "ends within a line")
                if is_last:
                    return _Frame(offset, end, b"".join(parts) if is_held else None)
        return None

    def _lines_in(self, read_at: ReadAt, frame: _Frame) -> Iterator[bytes]:
        if frame.text is not None:
            yield from filter(None, [frame.text])
            return
        buffer = LineBuffer()
        for piece in frames.unpack(read_at, frame.start):
            buffer.add(piece.text)
            self._context.progress()
            if buffer.whole_bytes:
                yield buffer.take_lines()

    def _part(self, read_at: ReadAt, frame: _Frame, start: int, end: int | None) -> Iterator[bytes]:
        passed = 0
        for lines in self._lines_in(read_at, frame):
            if end is not None and passed >= end:
                return
            if wanted := lines[max(start - passed, 0) : end and end - passed]:
                yield frames.pack(wanted)
            passed += len(lines)

    def _unfit(self, offset: int, problem: str) -> ValueError:
        return ValueError(
            f"{self.path} cannot be continued: the frame at byte {offset} {problem}. It was left "
            "as it is; move it away, or give the sink another file."
        )


@contextmanager
def _opened(path: HeldPath) -> Iterator[ReadAt]:
    with path.reader() as file:
        yield lambda offset, count: bytes_between(file, offset, offset + count)
