"""The queue is a linked list of segments, each a run of blocks that starts with a header.

A segment's cursor is one word, `records << 32 | bytes`, so a single store publishes a record.
"""

from typing import NamedTuple

HEADER_BYTES = 64
ONE_RECORD = 1 << 32
BYTES_MASK = ONE_RECORD - 1

# Words of the header. All but the first two are fixed before the segment is linked.
CURSOR, NEXT, SIZE, SERIAL, RECORDS_BEFORE, BYTES_BEFORE, PREVIOUS_CURSOR, AFTER_MARK = range(8)


class Position(NamedTuple):
    """A place between two records. Later places compare greater."""

    serial: int
    cursor: int
