"""Find the SessionLog.START events of a file. Each purges the earlier events from its step on."""

import re
from collections.abc import Iterator
from pathlib import Path

from steptally.formats.cursor import BLOCK_BYTES, Cursor
from steptally.formats.events import proto
from steptally.formats.events.framing import HEADER
from steptally.formats.events.parser import starts_with_record

# The session log's field, its length, and its status. Only a time and a step stand before it.
_START = re.compile(rb"\x3a[\x02-\x7f]\x08\x01")
_TIME_AND_STEP = re.compile(rb"(?:\x09.{8})?(?:\x10([\x80-\xff]{0,9}[\x00-\x7f]))?", re.DOTALL)
_LOOK_BACK_BYTES = HEADER.size + 20


def find_restarts(path: Path) -> Iterator[tuple[int, int]]:
    """Yield each one's offset and step. It searches the bytes, far faster than parsing them."""
    cursor = Cursor(path)
    with cursor.opened():
        for offset in range(0, cursor.size, BLOCK_BYTES):
            data = cursor.read_at(offset, BLOCK_BYTES + 2 * _LOOK_BACK_BYTES)
            for match in _START.finditer(data):
                for start in range(max(0, match.start() - _LOOK_BACK_BYTES), match.start()):
                    before = _TIME_AND_STEP.fullmatch(data, start + HEADER.size, match.start())
                    if before and starts_with_record(data, start):
                        step = proto.read_varint(before[1] or b"\0", 0)[0]
                        yield offset + start, proto.signed(step)
