"""Where the queue's bytes lie.

The queue is one endless stream of records, and a position is a count of its bytes. The caller
publishes records by moving ACCEPTED on, in one store. The writer frees them by moving RELEASED on.

    words | warm blocks, up to 512 | a ring of cold blocks

The stream is cut into numbered blocks of 64 KiB. When the caller begins one, it takes the first
warm block that is free, and notes the number among the HOLDERS. If all are in use, the block has
its own place in the ring. So a writer that keeps up makes the same few pages go round, and only a
backlog touches the ring, whose pages go back to the system as they are released.

The caller's half is written twice, in `c/queue.c` and in `twin.py`, and `tests/core/test_queue.py`
runs both against a model. A change to either side must keep these rules:

- Each shared word is written by one side only: ACCEPTED and the HOLDERS by the caller, RELEASED by
  the writer. Otherwise they would need a lock, which a killed process could keep.
- A block's holder and a record's bytes are stored before ACCEPTED, with a fence where the processor
  may reorder stores. Otherwise the writer would read old bytes.
- No Python runs between the check for room and the store to ACCEPTED. Otherwise a finalizer or a
  signal handler could log into the same place.
- A warm block is free only once RELEASED has passed its end. Otherwise unwritten rows would be
  overwritten.
- The writer notes a release in the ledger before it gives pages back, or its successor would read
  zeros. It gives back only whole blocks, or a large page would take its neighbours with it.
- The ring is 8 MiB larger than the cap, and only a close or a mark may use that room. Otherwise a
  storage with a full queue could not be closed.
"""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile

BLOCK_BYTES = 64 << 10  # Whole pages, also where a page is that large.
_MOST_WARM_BLOCKS = 512  # Enough for a video: a cold page costs several times its copy.

# Words. The two positions have a cache line each. A holder is a block's number plus one.
# FILLED counts the reserved records that have got their rows.
ACCEPTED, FILLED, RELEASED, HOLDERS = 0, 1, 8, 16

_SPARE_BYTES = 8 << 20  # Lets a close or a checkpoint go past the cap.


def area_size(max_bytes: int) -> int:
    cold = -(-(max_bytes + _SPARE_BYTES) // BLOCK_BYTES)
    return (1 + min(cold // 8 + 1, _MOST_WARM_BLOCKS) + cold) * BLOCK_BYTES


def warm_blocks(area: memoryview) -> int:
    return min(area.nbytes // BLOCK_BYTES // 9, _MOST_WARM_BLOCKS)


def ring_start(area: memoryview) -> int:
    return (1 + warm_blocks(area)) * BLOCK_BYTES


def most_bytes(area: memoryview) -> int:
    """Return the backlog past which two blocks could fall on one place in the ring."""
    return len(area) - ring_start(area) - BLOCK_BYTES


def holders_in(words: memoryview) -> memoryview:
    return words[HOLDERS : HOLDERS + warm_blocks(words)]


def warm_starts(holders: Iterable[int]) -> dict[int, int]:
    """Return each holder's place in the area. Warm blocks that were never taken come last."""
    return dict(zip(takewhile(bool, holders), count(BLOCK_BYTES, BLOCK_BYTES), strict=False))


def block_start(area: memoryview, warm: dict[int, int], number: int) -> int:
    if start := warm.get(number + 1):
        return start
    ring = ring_start(area)
    return ring + number * BLOCK_BYTES % (len(area) - ring)


def places(area: memoryview, warm: dict[int, int], start: int, end: int) -> Iterator[slice]:
    """Yield the slices of `area` that hold the stream from `start` to `end`."""
    while start < end:
        number, offset = divmod(start, BLOCK_BYTES)
        first = block_start(area, warm, number) + offset
        size = min(end - start, BLOCK_BYTES - offset)
        yield slice(first, first + size)
        start += size
