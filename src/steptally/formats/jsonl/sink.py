"""Strict JSON, one row a line."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import orjson

from steptally import core
from steptally.formats.sink import STEP_KEYS, BlockScanner, Sink, Span, whole_number
from steptally.formats.spelling import find_nonfinite
from steptally.schema.layout import NONFINITE, ROOT_STEP, Row
from steptally.util.json_text import read_line

if TYPE_CHECKING:
    from steptally.core.records import ParsedRows

_GROUP = 64
_LONG_ROW_BYTES = 1 << 14
_OUR_LINE = re.compile(rb'\{"iter":(-?\d+),"_time":[^,}]*(?:,"_root_iter":(-?\d+))?')


class Jsonl(Sink):
    """JSON lines, in the file `name`."""

    def __init__(self, name: str = "history.json") -> None:
        super().__init__(name)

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

    def _encode_parsed(self, rows: "ParsedRows", table: None) -> bytearray:
        return rows.jsonl(lambda row: self.encode([row]))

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

    def _block_scanner(self, first_record: bytes, wants_root: bool) -> BlockScanner:
        return partial(core.scan_jsonl, wants_root)

    def _describe(self) -> dict[str, Any]:
        return {"format": "jsonl"}


def name_nonfinite(row: Row) -> Row:
    """Return the row with a note of the values that orjson will write as null."""
    spellings = dict(find_nonfinite(row))
    return {**row, NONFINITE: spellings} if spellings else row


def totals_in(lines: bytes) -> dict[str, float]:
    """Return where each of `count()`'s running totals stands after these lines."""
    found: dict[str, float] = {}
    for start in sorted(set(core.last_counts(lines).values())):
        row = parse_line(lines[start : lines.index(b"\n", start)]) or {}
        counted = [key.removesuffix("/per_second") for key in row if key.endswith("/per_second")]
        totals = {key: row.get(f"{key}/total") for key in counted}
        found |= {key: n for key, n in totals.items() if isinstance(n, int | float)}
    return found


def parse_line(line: bytes) -> Row | None:
    try:
        row = None if b"\0" in line else json.loads(line)  # Not orjson: others write bare NaN.
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None
