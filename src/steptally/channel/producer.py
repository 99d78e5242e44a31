"""The caller's end of the queue. It takes no lock, so any thread or signal handler may append.

Each change is prepared first, then checked and made in one source line that holds no call and
allocates no container. CPython switches threads, runs signal handlers and debuggers, and collects
garbage only outside such a line, which makes it a compare-and-swap. Keep those lines whole.
"""

# ruff: noqa: E501, E701, E702

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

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
from steptally.channel.segments import BYTES_MASK, HEADER_BYTES, ONE_RECORD, Position

_LARGEST_BLOCK = 256 << 10
_SMALLEST_BLOCK = 16 << 10
_SPARE_BLOCKS = 64
_NOTHING: tuple[int, ...] = ()

# The line of `Producer._append`, for generated code to paste: a call would add a tenth to a row.
INLINE_APPEND = "if not nothing[:] and (end := (start := queue._end) + size) <= queue._limit and counter.iter == seen: queue._map[start:end] = record; queue._end = end; queue._words[queue._cursor_at] = queue._cursor = queue._cursor + cursor_step; counter.iter = then; counter.last_record = record; return True"


class Counter:
    """A step counter that moves in the same instant as its row enters the queue."""

    __slots__ = ("iter", "last_record")

    def __init__(self, start: Any = 0) -> None:
        self.iter: int = start
        self.last_record = b""


class Segment:
    """Until it is linked, it is a draft that only its maker knows of."""

    def __init__(self, blocks: slice, block_bytes: int) -> None:
        self.blocks = blocks
        self.free_blocks = bytes(blocks.stop - blocks.start)
        self.start: int = BLOCKS_START + blocks.start * block_bytes
        self.size = len(self.free_blocks) * block_bytes
        self.header = self.start // 8
        self.filled = self.start + HEADER_BYTES
        self.serial = self.records_before = self.bytes_before = 0
        self.next: Segment | None = None


class Producer:
    __slots__ = (
        "_block_bytes", "_cursor", "_cursor_at", "_end", "_limit", "_map", "_max_blocks",
        "_oldest", "_published", "_segment", "_used", "_words", "append", "closed", "memory",
    )  # fmt: skip

    _end: int
    _limit: int

    def __init__(self, max_bytes: int, *, between_processes: bool) -> None:
        self._block_bytes = _LARGEST_BLOCK if max_bytes >= 16 << 20 else _SMALLEST_BLOCK
        self._max_blocks = max_bytes // self._block_bytes
        # Address space is free. Spare blocks keep a long run of them available, and let a close
        # or a checkpoint go past the cap.
        self._used = bytearray(2 * self._max_blocks + _SPARE_BLOCKS)
        self.memory = SharedMemory.create(
            len(self._used) * self._block_bytes, between_processes=between_processes
        )
        self._map, self._words = self.memory.map, self.memory.words
        self._used[0] = 1
        first = self._oldest = self._segment = Segment(slice(0, 1), self._block_bytes)
        self._words[first.header + segments.SIZE] = first.size
        self._cursor_at, self._cursor = first.header, 0
        self._end, self._limit = first.filled, first.start + first.size
        self.closed = False
        # Where stores can be reordered, the cursor must be published after a fence.
        self._published: Any = {} if STORES_REORDER else self._words
        self.append = self._append_and_publish if STORES_REORDER else self._append

    def _append(self, record: bytes, counter: Counter, seen: int, then: int) -> bool:
        """Add `record` and move `counter` from `seen` to `then`, or do nothing and return False."""
        size = len(record)
        # Making a slice can start a collection in Python 3.11, unless one has just been freed.
        if not _NOTHING[:] and (end := (start := self._end) + size) <= self._limit and counter.iter == seen: self._map[start:end] = record; self._end = end; self._published[self._cursor_at] = self._cursor = self._cursor + (size + ONE_RECORD); counter.iter = then; counter.last_record = record; return True  # fmt: skip
        return False

    def _append_and_publish(self, record: bytes, counter: Counter, seen: int, then: int) -> bool:
        if is_added := self._append(record, counter, seen, then):
            fence()
            self._words[self._cursor_at] = self._cursor
        return is_added

    def fits(self, size: int) -> bool:
        """Say whether `append` has room for `size` bytes without a new segment."""
        return self._end + size <= self._limit

    def draft(self, parts: Sequence[Any], size: int, *, past_cap: bool = False) -> Segment | None:
        """Copy `parts` to a new segment with room for `size` bytes; None if the queue is full."""
        wanted = -(-(size + HEADER_BYTES) // self._block_bytes)
        if (draft := self._allocate(wanted, past_cap)) is None:
            return None
        try:
            self.memory.make_resident(draft.start, max(size, self._block_bytes) if size else 0)
            for part in parts:
                draft.filled += self._copy(part, draft.filled)
        except BaseException:
            self.discard(draft)
            raise
        return draft

    def discard(self, draft: Segment) -> None:
        if not draft.serial:
            self._used[draft.blocks] = draft.free_blocks

    def link(
        self,
        draft: Segment,
        ending: bytes,
        counter: Counter,
        seen: int,
        then: int,
        keepsake: bytes,
        *,
        mark_at: Position | None = None,
    ) -> bool:
        """Like `append`, for the record that is the draft's parts and `ending`, if it has any."""
        previous, old = self._segment, self._cursor
        if mark_at is not None and mark_at != (previous.serial, old):
            return False
        end, limit = draft.filled + len(ending), draft.start + draft.size
        self._map[draft.filled : end] = ending
        new = end - draft.start - HEADER_BYTES + ONE_RECORD if ending else 0
        serial = previous.serial + 1
        draft.records_before = previous.records_before + (old >> 32)
        draft.bytes_before = previous.bytes_before + (old & BYTES_MASK)
        header = (new, 0, draft.size, serial, draft.records_before, draft.bytes_before, old)
        for index, word in enumerate((*header, mark_at is not None), start=draft.header):
            self._words[index] = word
        next_at = previous.header + segments.NEXT
        if STORES_REORDER:
            fence()
        if self._segment is previous and self._cursor == old and counter.iter == seen and not self.closed: self._words[next_at] = draft.start; draft.serial = serial; self._segment = previous.next = draft; self._cursor_at = draft.header; self._cursor = new; self._end = end; self._limit = limit; counter.iter = then; counter.last_record = keepsake  # fmt: skip
        return draft.serial == serial

    def leave_large_segment(self) -> bool:
        """Move on from a segment of several blocks, since the last one is never released."""
        if self._segment.size > self._block_bytes and (draft := self.draft((), 0, past_cap=True)):
            try:
                return self.link(draft, b"", Counter(), 0, 0, b"")
            finally:
                self.discard(draft)
        return False

    def position(self) -> Position:
        """Return the place after every record accepted so far."""
        segment, cursor = self._segment, self._cursor
        fence()
        with suppress(ValueError):  # The memory is gone once the run has finished.
            self._words[self._cursor_at] = self._cursor  # An interrupted append may not have.
        return Position(segment.serial, cursor)

    def accepted(self) -> tuple[int, int]:
        """Return the number of records accepted, and their bytes."""
        segment, cursor = self._segment, self._cursor
        return segment.records_before + (cursor >> 32), segment.bytes_before + (cursor & BYTES_MASK)

    def written(self) -> tuple[int, int]:
        """Return the number of records that are in every file, and their bytes."""
        return self._words[WRITTEN_RECORDS], self._words[WRITTEN_BYTES]

    def fullness(self) -> float:
        """Return the share of the cap that is taken; a lone block counts as nothing."""
        self._reclaim()
        used = self._used.count(1)
        return used / self._max_blocks if used > 1 else 0.0

    def close(self) -> None:
        self.closed, self._limit = True, -1

    def _allocate(self, count: int, past_cap: bool) -> Segment | None:
        free, taken = bytes(count), b"\x01" * count
        while True:
            self._reclaim()
            used = self._used.count(1)
            first = self._used.find(free)
            if first < 0 or (used > 1 and used + count > self._max_blocks and not past_cap):
                return None
            blocks = slice(first, first + count)
            segment = Segment(blocks, self._block_bytes)
            if self._used[blocks] == free: self._used[blocks] = taken; return segment  # fmt: skip

    def _reclaim(self) -> None:
        first_live = self._words[FIRST_LIVE_SERIAL]
        while (oldest := self._oldest).serial < first_live and (newer := oldest.next):
            if self._oldest is oldest: self._oldest = newer; self._used[oldest.blocks] = oldest.free_blocks  # fmt: skip

    def _copy(self, part: Any, start: int) -> int:
        if isinstance(part, bytes):
            self._map[start : start + len(part)] = part
            return len(part)
        if part.flags.c_contiguous:  # This copy keeps the GIL, so the caller keeps its turn.
            self._map[start : start + part.nbytes] = part.reshape(-1).view("u1")
        else:
            type(part)(part.shape, part.dtype, self._map, start)[...] = part
        return int(part.nbytes)
