"""Tell a file's format by its content, and read it as blocks of rows with their steps."""

import math
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate, compress, takewhile
from pathlib import Path
from typing import Any, Literal

from steptally.errors import ReadError
from steptally.formats.cursor import BLOCK_BYTES, Cursor, read_head
from steptally.formats.events.parser import (
    Events,
    find_restarts,
    is_event_file_name,
    is_own_event_file_name,
    starts_with_record,
)
from steptally.formats.jsonl.documents import LOG_HISTORY
from steptally.formats.records import Hints, Parser, RawRows, Transposed
from steptally.formats.registry import parser_class
from steptally.formats.steps import Block, StepFinder, step_rank
from steptally.formats.text import BOM, decode, json_encoding
from steptally.formats.wandb.framing import is_wandb_file
from steptally.reading import cache
from steptally.reading.foreign.verl import Unwrapper
from steptally.schema.layout import ROOT_STEP, STEP, TIME, Row
from steptally.util import source

Format = Literal["jsonl", "jsonl.zst", "json", "csv", "events", "wandb"]

_HEAD_BYTES = 16 << 10
_ENDING_BYTES = [(16 << 10) * 8**power for power in range(5)]
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19]")
_HOLDS_A_LIST = re.compile(r'\{(?!"iter":\d).*?:\s*(\[|\{\s*"0")')
# zstd may begin with a skippable frame, as pzstd writes it.
_COMPRESSED = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"PAR1": "Parquet; read it with pandas or polars",
}


@dataclass(frozen=True)
class LogFile:
    """One file of rows, and what its folder says about how to read it."""

    path: Path
    # The manifest's entry for this file.
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    writer_open: bool = field(default=False, compare=False)
    # Only the rows older than this time belong to the run: another file has the rest.
    before: float | None = None
    # The key of its values, where a tool keeps a file for each.
    metric: str | None = None
    # Offsets and steps, in order. The events before the offset are purged from the step on.
    restarts: tuple[tuple[float, int], ...] = field(default=(), compare=False)

    def first_counters(self) -> Row | None:
        """Return the first row's steps and time, or None if there is no row or no reading it."""
        with suppress(ReadError):
            head, stat = read_head(self.path, _HEAD_BYTES), source.stat(self.path)
            # A follower asks on every poll, and appending to a long file does not change its start.
            is_long = stat.size > BLOCK_BYTES and head.count(b"\n") > 1
            found = _first_counters(self, (hash(head), is_long or stat))
            # But a long frame gives no row until all of it is there.
            return _first_counters(self, (hash(head), stat)) if found is None else found
        return None

    def is_empty(self) -> bool:
        """Say whether it has nothing to read. Our compressed files have bytes even then."""
        if self.settings.get("format") != "jsonl.zst" or self.first_counters() is not None:
            return not source.stat(self.path).size
        reader = FileReader(self, quiet=True)
        with suppress(ReadError), closing(reader.raw_rows(final=True)) as blocks:
            return not any(block.rows for block in blocks)
        return False  # Reading it will report the cause.

    def first_text(self, count: int) -> bytes:
        """Return how the file begins, unpacked if it is compressed."""
        with (cursor := Cursor(self.path)).opened():
            head = cursor.peek(count)
            return _unpacked_head(cursor, count) if _COMPRESSED.match(head) else head

    def last_time(self) -> object:
        """Return the time of the last whole row, or None."""
        return _last_time(self, source.stat(self.path))

    def is_verl_log(self) -> bool:
        reader = FileReader(self, quiet=True)
        with suppress(ReadError), closing(reader.raw_rows(final=True)) as blocks:
            return any(block.rows for block in blocks) and bool(reader.unwrapper.is_verl)
        return False


def with_restarts(logs: list[LogFile]) -> list[LogFile]:
    """Give each event file its own restarts and the later files'. Ours have been rewound."""
    names = [log.path.name for log in logs]
    if not all(map(is_event_file_name, names)) or all(map(is_own_event_file_name, names)):
        return logs
    marked: list[LogFile] = []
    later: list[tuple[float, int]] = []
    for log in reversed(logs):
        own = cache.remember("restarts", [log.path], partial(find_restarts, log.path))
        restarts = (*own, *later)
        marked.append(replace(log, restarts=tuple(sorted(restarts))))
        later = [(math.inf, min(step for _, step in restarts))] if restarts else []
    return marked[::-1]


@lru_cache(maxsize=1024)
def _first_counters(log: LogFile, version: object) -> Row | None:
    try:
        with closing(FileReader(log, key=ROOT_STEP, quiet=True).raw_rows(final=True)) as blocks:
            row = next((block.rows[0] for block in blocks if block.rows), None)
    except ReadError:
        return None
    if row is None:
        return None
    return {k: v for k, v in row.items() if k in (TIME, ROOT_STEP) or step_rank(k) is not None}


@lru_cache(maxsize=1024)
def _last_time(log: LogFile, version: object) -> object:
    reader = near_end(log, None, is_enough=any, quiet=True)
    last = deque((row for block in reader.blocks(final=False) for row in block.rows), 1)
    return last[0].get(TIME) if last else None


class FileReader:
    """One pass over one file, which can go on as the file grows.

    With `key`, a table's other columns may be left out.
    """

    is_sieving = False

    def __init__(
        self,
        log: LogFile,
        step_key: str | None = None,
        *,
        key: str | None = None,
        quiet: bool = False,
    ) -> None:
        self.log = log
        self.cursor = Cursor(log.path, writer_open=log.writer_open, quiet=quiet)
        self.parser: Parser | None = None
        self.steps = StepFinder(self.cursor, step_key)
        self.unwrapper = Unwrapper()
        self._needs_rows = not (step_key is None and log.before is None and not log.restarts)
        self._has_ended = False  # It has met a row that is not from before `log.before`.
        self._wanted = None if key is None else frozenset({key, TIME, step_key or STEP})

    def raw_rows(self, *, final: bool) -> Generator[RawRows, None, None]:
        """Yield the rows as the file has them."""
        if (parser := self.find_parser(final=final)) is None:
            return
        with self.cursor.opened():
            blocks: Iterator[RawRows] = map(self.unwrapper.unwrap, parser.read(final=final))
            if self.log.restarts and isinstance(parser, Events):
                blocks = _unpurged(blocks, self.log.restarts)
            yield from blocks if self.log.before is None else self._older(blocks, self.log.before)

    def blocks(self, *, final: bool) -> Generator[Block, None, None]:
        """Yield the rows with their steps."""
        with closing(self.raw_rows(final=final)) as blocks:
            yield from map(self.steps.assign, blocks)
        self.steps.report(final=final)

    def column_blocks(
        self, keys: frozenset[str] | None, *, final: bool
    ) -> Generator[Block | Transposed, None, None]:
        """Yield rows or, where quicker, the columns of `keys`. Call `steps.report` afterwards."""
        if self._needs_rows:
            yield from map(self.steps.assign, self.raw_rows(final=final))
        elif parser := self.find_parser(final=final):
            with self.cursor.opened():
                for block in parser.read_columns(keys, final=final):
                    if isinstance(block, Transposed):
                        self.steps.count_others(block.height)
                        yield block
                    else:
                        yield self.steps.assign(self.unwrapper.unwrap(block))

    def skip_to(self, offset: int) -> bool:
        """Learn the file's kind from its first rows, and go on after `offset`, if that can be."""
        with closing(self.blocks(final=False)) as blocks:
            first = next((block for block in blocks if block.steps), None)
            if not (first and first.step_column and self.parser) or self.log.before:
                return False
            return self.parser.skip_to(offset)

    def find_parser(self, *, final: bool) -> Parser | None:
        """Return None while there is too little to tell the format by."""
        if self.parser is None:
            # Not our cursor, which would go stale if a CSV were widened before it is read.
            with (probe := Cursor(self.log.path)).opened():
                if name := _format_of(probe, self.log.settings.get("format"), final=final):
                    hints = Hints(self.log.settings, self.log.metric, self._wanted, self.is_sieving)
                    self.parser = parser_class(name)(self.cursor, hints)
        return self.parser

    def _older(self, blocks: Iterator[RawRows], before: float) -> Iterator[RawRows]:
        def is_older(row: Row) -> bool:
            time = row.get(TIME)
            return not isinstance(time, int | float) or time < before

        for block in blocks if not self._has_ended else ():
            rows = list(takewhile(is_older, block.rows))
            self._has_ended = len(rows) < len(block.rows)
            yield block._replace(rows=rows)
            if self._has_ended:
                return


def near_end(
    log: LogFile,
    step_key: str | None,
    *,
    is_enough: Callable[[Iterator[Row]], bool],
    quiet: bool = False,
) -> FileReader:
    """Return a reader that has enough rows before it, so that a long run costs no more."""
    size = source.stat(log.path).size
    for offset in (size - window for window in _ENDING_BYTES if size - window > BLOCK_BYTES):
        trial = FileReader(log, step_key, quiet=True)
        if not trial.skip_to(offset):
            break
        blocks = trial.blocks(final=True)
        has_enough = is_enough(row for block in blocks for row in block.flat_rows())
        for _ in blocks:
            pass
        # What looks like damage may be a wrong start, and a warning needs the line's number.
        if trial.cursor.faults:
            break
        if has_enough and (reader := FileReader(log, step_key, quiet=quiet)).skip_to(offset):
            return reader
    return FileReader(log, step_key, quiet=quiet)


def _format_of(cursor: Cursor, listed: Format | None, *, final: bool) -> Format | None:
    head = cursor.peek(_HEAD_BYTES)
    compressed = None if starts_with_record(head) else _COMPRESSED.match(head)
    if compressed and listed == "jsonl.zst":
        return listed
    if compressed:
        head = _unpacked_head(cursor, _HEAD_BYTES)
    if not (final or len(head) == _HEAD_BYTES or b"\n" in head or b"\r" in head):
        return None
    if not compressed:
        return listed or detect_format(cursor, head, final=final)
    with suppress(ReadError):
        if json_encoding(head) == "utf_8" and detect_format(cursor, head, final=False) == "jsonl":
            return "jsonl.zst"
    raise ReadError(
        f"{cursor.path} is compressed with {compressed.lastgroup}, and is not JSON lines in UTF-8; "
        "unpack it first."
    )


def _unpacked_head(cursor: Cursor, count: int) -> bytes:
    from steptally.formats.compressed.parser import first_text  # Most runs need no zstd.

    return first_text(cursor, count)


def detect_format(cursor: Cursor, head: bytes, *, final: bool) -> Format:
    path = cursor.path
    if is_wandb_file(path):
        return "wandb"
    if starts_with_record(head):
        return "events"
    for magic, description in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise ReadError(f"{path} is {description}.")
    if is_event_file_name(path.name) and (not head or bytes(4) in head):
        return "events"
    text = head.decode(json_encoding(head), "replace").replace("\0", "").removeprefix(BOM).strip()
    lines = [line for line in map(str.strip, re.split(r"[\r\n]+", text)) if line]
    if re.match(r"\[\s*(\{|\]$|$)", text) or re.match(r"\{[ \t]*[\r\n]", text):
        return "json"
    if (len(lines) == 1 or "{" in lines[:20]) and LOG_HISTORY.search(text):
        return "json"
    if final and len(lines) == 1 and _HOLDS_A_LIST.match(text) and _is_one_line(cursor):
        return "json"
    objects = sum('{"' in line.replace(" ", "")[:4] for line in lines)
    # One object above other lines may be a table's title.
    if 2 * objects >= len(lines) or (text.startswith("{") and (objects > 1 or len(lines) < 3)):
        return "jsonl"
    text = decode(head, path).replace("\0", "").strip()
    if len(_CONTROL.findall(text)) > len(text) / 20 and STEP not in lines[0]:
        raise ReadError(f"{path} is not a log: it is neither text nor an event file.")
    return "csv"


def _is_one_line(cursor: Cursor) -> bool:
    last = cursor.size - 8  # Its own line end is at most this long.
    starts = range(0, last, BLOCK_BYTES)
    return not any(b"\n" in cursor.read_at(at, min(BLOCK_BYTES, last - at)) for at in starts)


def _unpurged(
    blocks: Iterator[RawRows], restarts: tuple[tuple[float, int], ...]
) -> Iterator[RawRows]:
    offsets = [offset for offset, _ in restarts]
    limits = [*accumulate((step for _, step in restarts[::-1]), min, initial=math.inf)][::-1]
    for rows, places, unit in blocks:
        is_kept = [
            row[STEP] < limits[bisect_right(offsets, place)]
            for row, place in zip(rows, places, strict=True)
        ]
        yield RawRows(list(compress(rows, is_kept)), list(compress(places, is_kept)), unit)
