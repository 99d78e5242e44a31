"""Tell a file's format by its content, and read it as batches of rows with their steps."""

import math
import re
from bisect import bisect_right
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, compress, takewhile
from pathlib import Path
from typing import Any, Literal

from steptally.errors import ReadError
from steptally.formats.csv.parser import TextTable
from steptally.formats.cursor import BLOCK_BYTES, Cursor, read_head, stamp
from steptally.formats.events.parser import (
    Events,
    is_event_file_name,
    is_own_event_file_name,
    starts_with_record,
)
from steptally.formats.events.restarts import find_restarts
from steptally.formats.jsonl.documents import LOG_HISTORY, JsonDocument
from steptally.formats.jsonl.parser import JsonLines
from steptally.formats.jsonl.transposed import Transposed, transpose
from steptally.formats.records import Parser, Points, Records
from steptally.formats.steps import Batch, StepFinder, step_rank
from steptally.formats.text import BOM, decode, json_encoding
from steptally.formats.wandb.framing import is_wandb_file
from steptally.formats.wandb.history import WandbHistory
from steptally.reading.foreign.verl import Unwrapper
from steptally.schema.layout import RESERVED_KEYS, ROOT_STEP, STEP, TIME, Row

Format = Literal["jsonl", "json", "csv", "events", "wandb"]

_HEAD_BYTES = 16 << 10
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19]")
_HOLDS_A_LIST = re.compile(r'\{(?!"iter":\d).*?:\s*(\[|\{\s*"0")')
_OTHER_FORMATS = {
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"PAR1": "Parquet; read it with pandas or polars",
}


@dataclass(frozen=True)
class LogFile:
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
            head, (size, changed) = read_head(self.path, _HEAD_BYTES), stamp(self.path)
            # A follower asks on every poll, and appending to a long file does not change its start.
            is_long = size > BLOCK_BYTES and head.count(b"\n") > 1
            return _first_counters(self, (hash(head), is_long or (size, changed)))
        return None

    def is_verl_log(self) -> bool:
        reader = FileReader(self, quiet=True)
        with suppress(ReadError), closing(reader.records(final=True)) as batches:
            return any(records.rows for records in batches) and bool(reader.unwrapper.is_verl)
        return False


def with_restarts(logs: list[LogFile]) -> list[LogFile]:
    """Give each event file its own restarts and the later files'. Ours have been rewound."""
    names = [log.path.name for log in logs]
    if not all(map(is_event_file_name, names)) or all(map(is_own_event_file_name, names)):
        return logs
    marked: list[LogFile] = []
    later: list[tuple[float, int]] = []
    for log in reversed(logs):
        restarts = (*find_restarts(log.path), *later)
        marked.append(replace(log, restarts=tuple(sorted(restarts))))
        later = [(math.inf, min(step for _, step in restarts))] if restarts else []
    return marked[::-1]


@lru_cache(maxsize=1024)
def _first_counters(log: LogFile, version: object) -> Row | None:
    try:
        with closing(FileReader(log, key=ROOT_STEP, quiet=True).records(final=True)) as batches:
            row = next((records.rows[0] for records in batches if records.rows), None)
    except ReadError:
        return None
    if row is None:
        return None
    return {k: v for k, v in row.items() if k in (TIME, ROOT_STEP) or step_rank(k) is not None}


class FileReader:
    """One pass over one file, which can go on as the file grows."""

    def __init__(
        self,
        log: LogFile,
        step_key: str | None = None,
        *,
        key: str | None = None,
        quiet: bool = False,
    ) -> None:
        self.cursor = Cursor(log.path, writer_open=log.writer_open, quiet=quiet)
        self.parser: Parser | None = None
        self._log = log
        self._step_key = step_key
        self._wanted = None if key is None else frozenset({key, TIME, step_key or STEP})
        self._steps = StepFinder(self.cursor, step_key, key)
        self.unwrapper = Unwrapper()

    def records(self, *, final: bool) -> Generator[Records, None, None]:
        """Yield the rows as the file has them."""
        if (parser := self._find_parser(final=final)) is None:
            return
        with self.cursor.opened():
            batches = self.unwrapper.unwrap(parser.read(final=final))
            if self._log.restarts and isinstance(parser, Events):
                batches = _unpurged(batches, self._log.restarts)
            before = self._log.before
            yield from batches if before is None else _older(batches, before)

    def batches(self, *, final: bool) -> Generator[Batch, None, None]:
        """Yield the rows with their steps."""
        with closing(self.records(final=final)) as batches:
            for records in batches:
                yield self._steps.assign(records)
        self._steps.report(final=final)

    def skip_to(self, offset: int) -> bool:
        """Learn the file's kind from its first rows, and go on after `offset`, if that can be."""
        with closing(self.batches(final=False)) as batches:
            first = next((batch for batch in batches if batch.steps), None)
            if not (first and first.step_column and self.parser) or self._log.before:
                return False
            return self.parser.skip_to(offset)

    def points(self, key: str, *, with_times: bool) -> Iterator[Points]:
        parser = self._find_parser(final=True)
        if isinstance(parser, Events) and self._is_plain and key not in RESERVED_KEYS:
            with self.cursor.opened():
                yield from parser.read_points(key)
            return
        for block in self.blocks(frozenset({key}), final=True):
            yield block.points(key, with_times=with_times)

    def blocks(self, keys: frozenset[str] | None, *, final: bool) -> Iterator[Batch | Transposed]:
        """Yield the rows, and where that is quicker only the columns of `keys`, or all columns."""
        taken: list[Transposed] = []

        def take(lines: bytes) -> int:
            # The first rows always go to the step finder, which learns the file's kind from them.
            if not self._steps.rows_seen or (block := transpose(lines, keys)) is None:
                return 0
            self._steps.count_others(block.height)
            taken.append(block)
            return block.height

        if isinstance(parser := self._find_parser(final=final), JsonLines) and self._is_plain:
            parser.take_block = take
        for batch in self.batches(final=final):
            yield taken.pop() if taken else batch

    @property
    def _is_plain(self) -> bool:
        return self._step_key is None and self._log.before is None and not self._log.restarts

    def _find_parser(self, *, final: bool) -> Parser | None:
        if self.parser is None:
            # Not our cursor, which would go stale if a CSV were widened before it is read.
            with (probe := Cursor(self._log.path)).opened():
                self.parser = self._choose_parser(probe, final=final)
        return self.parser

    def _choose_parser(self, probe: Cursor, *, final: bool) -> Parser | None:
        cursor, settings = self.cursor, self._log.settings
        head = probe.peek(_HEAD_BYTES)
        if not final and len(head) < _HEAD_BYTES and b"\n" not in head and b"\r" not in head:
            return None  # Too little to tell the format by.
        match settings.get("format") or detect_format(probe, head, final=final):
            case "events":
                return Events(cursor)
            case "wandb":
                return WandbHistory(cursor)
            case "json":
                return JsonDocument(cursor)
            case "csv":
                return TextTable(cursor, settings, self._wanted, self._log.metric)
            case _:
                return JsonLines(cursor)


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
    batches: Iterator[Records], restarts: tuple[tuple[float, int], ...]
) -> Iterator[Records]:
    offsets = [offset for offset, _ in restarts]
    limits = [*accumulate((step for _, step in restarts[::-1]), min, initial=math.inf)][::-1]
    for rows, places, unit in batches:
        is_kept = [
            row[STEP] < limits[bisect_right(offsets, place)]
            for row, place in zip(rows, places, strict=True)
        ]
        yield Records(list(compress(rows, is_kept)), list(compress(places, is_kept)), unit)


def _older(batches: Iterator[Records], before: float) -> Iterator[Records]:
    def is_older(row: Row) -> bool:
        time = row.get(TIME)
        return not isinstance(time, int | float) or time < before

    for records in batches:
        rows = list(takewhile(is_older, records.rows))
        yield records._replace(rows=rows)
        if len(rows) < len(records.rows):
            return
