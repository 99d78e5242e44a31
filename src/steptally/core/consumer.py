"""The writer's end of the queue. Space is released only once its records are in every file."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from steptally import core
from steptally.core import blocks, reserved
from steptally.core.blocks import ACCEPTED, BLOCK_BYTES, FILLED, RELEASED
from steptally.core.memory import STORES_REORDER, WRITTEN_BYTES, WRITTEN_ROWS, SharedMemory, fence
from steptally.core.records import DAMAGED

_RELEASED_SLOT = 0


@dataclass(slots=True)
class Batch:
    """Consecutive records, still in the queue."""

    start: int
    end: int
    rows: int
    unusual_bytes: int  # The bytes of the records that only Python can encode.
    ends_at_mark: bool
    outputs_waiting: int = 0

    @property
    def size(self) -> int:
        return self.end - self.start


class Consumer:
    """Cuts batches from a run's queue, reads them, and releases their space in order."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._area = memory.queue_area()
        self._words = self._area.cast("Q")
        stored: Sequence[int] = memory.read_slot(_RELEASED_SLOT) or (0, 0)
        self._released, self._rows_released = stored
        self.position = self._released  # Where the next batch starts.
        self.waits_for_devices = True  # Until the caller has closed the run, or is gone.
        self._window = b""  # A copy that begins with the latest batch.
        self._warm: dict[int, int] = {}
        self._known_blocks = 0  # `_warm` is up to date for this many blocks.
        self._publish()

    def close(self) -> None:
        self._words.release()
        self._area.release()

    def accepted(self) -> int:
        """Return the position after the last whole record."""
        return self._load(ACCEPTED)

    def cut(self, accepted: int, max_bytes: int, stops: Sequence[int] = ()) -> Batch | None:
        """Take the next batch, of about `max_bytes`. It ends at the first mark or stop it meets.

        Return None if there is no record, or if the next one is still waiting for its row.
        """
        if (start := self.position) == accepted:
            return None
        limit = stops[bisect(stops, start)] if stops and stops[-1] > start else accepted
        window = self._copy(start, min(limit, start + max_bytes))
        if reserved.is_first_in(window):
            if self.waits_for_devices:
                return None
            reserved.fill(self._area, start, None)
            return self.cut(accepted, max_bytes, stops)
        size, rows, unusual_bytes, ends_at_mark = core.measure(window, max_bytes)
        if not start < (end := start + size) <= limit:
            raise ValueError(DAMAGED)
        self.position, self._window = end, window
        return Batch(start, end, rows, unusual_bytes, ends_at_mark)

    def read(self, batch: Batch) -> list[memoryview]:
        """Return views of the batch's bytes, which are valid until it is released."""
        if batch.end == self.position and batch.size <= len(self._window):
            return [memoryview(self._window)[: batch.size]]
        return self._read(batch.start, batch.end)

    def release(self, batch: Batch) -> None:
        """Give up the space of the oldest batch, which must have been read."""
        self._released, self._rows_released = batch.end, self._rows_released + batch.rows
        # First: a restarted writer must not look for records in pages that are gone.
        self._memory.write_slot(_RELEASED_SLOT, (self._released, self._rows_released))
        for number in range(batch.start // BLOCK_BYTES, batch.end // BLOCK_BYTES):
            if number + 1 not in self._warm:
                self._memory.give_back(blocks.block_start(self._area, self._warm, number))
        self._publish()

    def _copy(self, start: int, end: int) -> bytes:
        """Copy again if a reserved record was filled meanwhile: it may have been caught halfway."""
        while True:
            filled = self._load(FILLED)
            copy = b"".join(self._read(start, end))
            if self._load(FILLED) == filled:
                return copy

    def _load(self, index: int) -> int:
        """Read one of the caller's words, in order with the reads before and after it."""
        if STORES_REORDER:
            fence()
        value = self._words[index]
        if STORES_REORDER:
            fence()
        return value

    def _read(self, start: int, end: int) -> list[memoryview]:
        if end > self._known_blocks * BLOCK_BYTES:  # A block keeps its place until it is released.
            self._known_blocks = -(-end // BLOCK_BYTES)
            self._warm = blocks.warm_starts(blocks.holders_in(self._words))
        return [self._area[place] for place in blocks.places(self._area, self._warm, start, end)]

    def _publish(self) -> None:
        if STORES_REORDER:
            fence()
        self._words[RELEASED] = self._released
        self._memory.words[WRITTEN_ROWS] = self._rows_released
        self._memory.words[WRITTEN_BYTES] = self._released
