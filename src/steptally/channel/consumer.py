"""The writer's end of the queue. Space is released only once its records are in every file."""

from collections.abc import Sequence
from dataclasses import dataclass

from steptally.channel import segments
from steptally.channel.memory import (
    BLOCKS_START,
    FIRST_LIVE_SERIAL,
    STORES_REORDER,
    WRITTEN_BYTES,
    WRITTEN_RECORDS,
    SharedMemory,
    fence,
)
from steptally.channel.segments import BYTES_MASK, HEADER_BYTES, Position

_TAIL_SLOT = 0


@dataclass(slots=True)
class Batch:
    """Consecutive records, still in the queue."""

    start: Position
    end: Position
    end_segment: int
    pieces: list[tuple[int, int]]
    size: int
    records: int
    ends_at_mark: bool
    outputs_waiting: int = 0


class Consumer:
    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        tail: Sequence[int] = memory.read_slot(_TAIL_SLOT) or (BLOCKS_START, 0)
        self._segment, self._cursor = tail
        self._tail_segment = self._segment
        self._publish(self._segment, self._cursor)

    @property
    def position(self) -> Position:
        """The place where the next batch starts."""
        return Position(self._word(self._segment, segments.SERIAL), self._cursor)

    def cut(self, max_bytes: int, stops: Sequence[Position] = ()) -> Batch | None:
        """Take the next batch, of about `max_bytes`. It ends at the first mark or stop it meets."""
        start = self.position
        stop = next((stop for stop in stops if stop > start), None)
        pieces: list[tuple[int, int]] = []
        size = records = 0
        at_mark = False
        while size < max_bytes and not at_mark and self.position != stop:
            following, end = self._extent(self._segment)
            if stop is not None and stop.serial == self.position.serial:
                following, end = 0, stop.cursor
            if (added := end - self._cursor) > 0:
                first = self._segment + HEADER_BYTES + (self._cursor & BYTES_MASK)
                pieces.append((first, first + (added & BYTES_MASK)))
                size, records = size + (added & BYTES_MASK), records + (added >> 32)
                self._cursor = end
            if not following:
                break
            self._segment, self._cursor = following, 0
            at_mark = bool(self._word(following, segments.AFTER_MARK))
        if self.position == start:
            return None
        return Batch(start, self.position, self._segment, pieces, size, records, at_mark)

    def has_more_than(self, size: int) -> bool:
        """Say whether more than `size` bytes wait beyond the last batch."""
        segment, waiting = self._segment, -(self._cursor & BYTES_MASK)
        while segment and waiting <= size:
            segment, end = self._extent(segment)
            waiting += end & BYTES_MASK
        return waiting > size

    def read(self, batch: Batch) -> list[memoryview]:
        """Return views of the batch's bytes, which are valid until it is released."""
        whole = memoryview(self._memory.map)
        return [whole[start:end] for start, end in batch.pieces]

    def release(self, batch: Batch) -> None:
        """Give up all the queue's space up to the end of `batch`."""
        # First: a restarted writer must not look for records in pages that are gone.
        self._memory.write_slot(_TAIL_SLOT, (batch.end_segment, batch.end.cursor))
        while (segment := self._tail_segment) != batch.end_segment:
            self._tail_segment = self._word(segment, segments.NEXT)
            self._memory.give_back(segment, self._word(segment, segments.SIZE))
        self._publish(batch.end_segment, batch.end.cursor)

    def _extent(self, segment: int) -> tuple[int, int]:
        """Return the segment that follows, or 0, and the cursor after the last whole record."""
        cursor = self._word(segment, segments.CURSOR)
        following = self._word(segment, segments.NEXT)
        if STORES_REORDER:
            fence()
        return following, self._word(following, segments.PREVIOUS_CURSOR) if following else cursor

    def _publish(self, segment: int, cursor: int) -> None:
        words = self._memory.words
        words[WRITTEN_RECORDS] = self._word(segment, segments.RECORDS_BEFORE) + (cursor >> 32)
        words[WRITTEN_BYTES] = self._word(segment, segments.BYTES_BEFORE) + (cursor & BYTES_MASK)
        if STORES_REORDER:
            fence()
        words[FIRST_LIVE_SERIAL] = self._word(segment, segments.SERIAL)

    def _word(self, segment: int, index: int) -> int:
        return self._memory.words[segment // 8 + index]
