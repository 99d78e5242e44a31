"""Strict JSON, one row a line."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

import orjson

from steptally.formats.sink import STEP_KEYS, Encoder, Sink, Span, whole_number
from steptally.formats.spelling import find_nonfinite, restore_nonfinite
from steptally.schema.layout import NONFINITE, ROOT_STEP, Row
from steptally.util.json_text import parse_json, read_line

if TYPE_CHECKING:
    from steptally.core.records import ParsedRows

_GROUP = 64
_LONG_ROW_BYTES = 1 << 14
_OUR_LINE = re.compile(rb'\{"iter":(-?\d+),"_time":[^,}]*(?:,"_root_iter":(-?\d+))?')


class Jsonl(Sink):
    """JSON lines, in the file `name`. With `compress` they are in zstd frames, in `name`.zst."""

    compress = False

    def __init__(self, name: str = "history.json", *, compress: bool = False) -> None:
        super().__init__(name)
        if compress or self.name.endswith(".zst"):
            super().__init__(self.name.removesuffix(".zst") + ".zst")
            self.compress = True

    def encode(self, rows: Sequence[Row]) -> bytes:
        dumps = partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE)
        # In groups, since orjson reserves a kilobyte or more for each line.
        groups = (rows[start : start + _GROUP] for start in range(0, len(rows), _GROUP))
        encoded = b"".join([b"".join(map(dumps, group)) for group in groups])
        # Long rows have few values to look at, or lists that are quicker to add up than to search.
        is_long = len(encoded) > _LONG_ROW_BYTES * len(rows)
        if not (any(find_nonfinite(rows)) if is_long else b"null" in encoded):
            return encoded
        return b"".join([dumps(name_nonfinite(row)) for row in rows])

    @classmethod
    def scan(cls, file: BinaryIO) -> Iterator[Span]:
        while True:
            line, size = read_line(file)
            if not line.endswith(b"\n"):
                return
            line = line.lstrip(b"\0")  # A whole row may follow a hole, and readers find it.
            if ours := _OUR_LINE.match(line):
                step, root_step = ours.groups()
                yield Span(size, int(step), int(root_step) if root_step else None)
            else:
                row = parse_line(line) or {}
                steps = (whole_number(row[key]) for key in STEP_KEYS if key in row)
                yield Span(size, next(steps, None), whole_number(row.get(ROOT_STEP)))


class JsonlEncoder(Encoder[Jsonl]):
    def _encode_parsed(self, rows: "ParsedRows", state: None) -> bytearray:
        return rows.jsonl(lambda row: self.sink.encode([row]))


def name_nonfinite(row: Row) -> Row:
    """Return the row with a note of the values that orjson will write as null."""
    spellings = dict(find_nonfinite(row))
    return {**row, NONFINITE: spellings} if spellings else row


def parse_line(line: bytes) -> Row | None:
    """Return the row, or None if the line is damaged or holds no object."""
    try:
        row = None if b"\0" in line else parse_json(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def replay(lines: Iterable[bytes]) -> Row:
    """Rebuild a mapping from lines that each set keys or remove one. Skip any damaged line."""
    values: Row = {}
    for line in lines:
        match restore_nonfinite(parse_line(line) or {}):
            case {"set": dict(changed)}:
                values |= changed
            case {"remove": str(key)}:
                values.pop(key, None)
    return values
