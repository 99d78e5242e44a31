"""The index: a log's values as columns, which are kept in the cache and grow with the file.

Its head has an outline of each key, the list of segments, and the reader as it stood after the
last whole record. A look checks that the file still begins with the bytes that were read, lets
the reader go on, and stores what it gained. An unfinished last record is read anew each time.

A log that grew in the last minute has only its last 4 MiB checked, or 512 bytes by `watch`. Once it
has been quiet, all of it is checked once. The index holds numbers, texts of up to 80 characters, a
digest of each longer value, and each key's last value. Other long values are read from the log.
"""

import warnings
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from steptally.errors import SteptallyWarning
from steptally.formats.cursor import BLOCK_BYTES, LIVE_SECONDS, age_s
from steptally.reading import cache
from steptally.reading.cache import CacheError, Entry
from steptally.reading.logfile import FileReader, LogFile
from steptally.reading.outlines import Keys, Outline, extend_outlines
from steptally.schema.layout import Row
from steptally.util import source

if TYPE_CHECKING:
    from steptally.reading.columns import Table
    from steptally.reading.segments import Segment

_SEGMENT_BYTES = 16 << 20  # Of the log.
_SEGMENT_VALUES = 2 << 20  # The bytes of a compressed log do not bound these.
# While a file grows, only this much before its new bytes is checked. All is, once it is quiet.
_LIVE_CHECK_BYTES = 4 << 20
_USUAL_EXPANSION = 16  # A compressed log that is small on the disk may still be slow to read.
_MAX_WATCHED = 1024
# Where the cache cannot be used, a watcher keeps its heads here, each with the columns it asks for.
_watched: "dict[object, tuple[_Head, list[Table]]]" = {}


class Question(NamedTuple):
    log: LogFile
    step_key: str | None
    keys: Keys  # The columns to load.
    # Unless final, an unfinished last record is waited for.
    final: bool = True
    # Raise LongValuesError if the index has only digests of some of the keys' values.
    whole_values: bool = False
    # The columns are loaded a segment at a time, by `Look.rows`, and there is no table.
    is_streamed: bool = False


class Look(NamedTuple):
    """What one look at a log found."""

    question: Question
    outlines: dict[str, Outline]
    table: "Table | None"  # None if no keys were asked for.
    parts: "Iterator[Table]"
    # Each block's offset in the file, and the number of its first row.
    block_offsets: "array[int]"
    block_rows: "array[int]"

    def rows(self) -> Iterator[Row]:
        """Yield the keys that were asked for, row by row. It can be called once."""
        count = 0
        try:
            for part in self.parts:
                yield from part.rows()
                count += part.height
        except CacheError:
            table = _update(self.question._replace(is_streamed=False))[0].table
            yield from table.rows(count) if table else ()


@dataclass
class _Head:
    reader: FileReader
    height: int = 0
    outlines: dict[str, Outline] = field(default_factory=dict)
    segments: "list[Segment]" = field(default_factory=list)
    # At the start of each block: its offset, the rows before it, and the cursor's checksum.
    offsets: "array[int]" = field(default_factory=lambda: array("q", [0]))
    rows: "array[int]" = field(default_factory=lambda: array("q", [0]))
    checksums: "array[int]" = field(default_factory=lambda: array("q", [0]))
    # The file as it was before the last look, and whether all that was read is known to fit that.
    stat: source.Stat = field(default_factory=source.Stat)
    is_settled: bool = False


class LongValuesError(Exception):
    """Whole values were asked for, and the index has only the digests of some."""


def look_at(question: Question, stepless_key: str | None = None) -> Look:
    """Bring a log's index up to date, and answer from it.

    With `stepless_key`, rows that have no step are reported only if they have that key.
    """
    look, reader = _update(question)
    try:
        reader.steps.report(stepless_key, final=question.final)
    finally:
        for fault in reader.cursor.faults:
            warnings.warn(fault, SteptallyWarning, stacklevel=2)
    return look


def _identity(question: Question) -> str:
    """Return all that a log's rows depend on, besides its bytes."""
    log = question.log
    return ascii((log.path, question.step_key, log.settings, log.before, log.metric, log.restarts))


def _update(question: Question) -> tuple[Look, FileReader]:
    expansion = _USUAL_EXPANSION if question.log.settings.get("format") == "jsonl.zst" else 1
    is_large = source.stat(question.log.path).size * expansion >= cache.MIN_BYTES
    entry = cache.entry_for(_identity(question)) if is_large else None
    # Another reader may replace a segment between our reading the head and reading that.
    for is_fresh in (False, False, True) if entry else ():
        with suppress(CacheError):
            return _Update(question, entry, is_fresh=is_fresh).run()
    return _Update(question, None, is_fresh=True).run()


class _Update:
    """One try at bringing an index up to date. Without an entry it all happens in memory."""

    def __init__(self, question: Question, entry: Entry | None, *, is_fresh: bool) -> None:
        log, step_key = question.log, question.step_key
        self._question, self._keys, self._final = question, question.keys, question.final
        self._entry = entry
        self._stat = source.stat(log.path)
        self._name = (_identity(question), self._keys)
        stored: _Head | None
        self._unstored: list[Table]
        stored, self._unstored = (None, []) if self._final else _watched.pop(self._name, (None, []))
        stored = stored or (entry.read_head() if entry else None)
        self._files = {segment.name for segment in stored.segments} if stored else set()
        self._is_settled = age_s(self._stat) > cache.CLOCK_GRAIN_S
        if stored is None or is_fresh or not self._still_fits(stored):
            stored, self._unstored = _Head(FileReader(log, step_key, quiet=True)), []
        self._head = stored
        self._head.reader.cursor.writer_open = log.writer_open

    def run(self) -> tuple[Look, FileReader]:
        head, entry, final = self._head, self._entry, self._final
        self._check_values()
        is_news = head.stat != self._stat or (self._is_settled and not head.is_settled)
        if is_news or not head.is_settled:
            is_stored = bool(entry and entry.has_room(0) and not self._unstored)
            head.reader.find_parser(final=final)
            for table in self._read_on(final=False):
                self._keep(table, is_stored=is_stored)
            # One line may be a whole document, and only a final reading takes it for that.
            if entry and is_stored and is_news and (final or head.height > 1):
                self._store_head(entry)
        for table in self._read_on(final=True) if final else ():
            self._keep(table, is_stored=False)
        if entry and head.reader.cursor.stale:
            raise CacheError("the file was rewritten")
        loaded = None if self._question.is_streamed or self._keys == frozenset() else self._table()
        look = Look(self._question, head.outlines, loaded, self._parts(), head.offsets, head.rows)
        if self._unstored and not final and head.reader.cursor.offset >= cache.MIN_BYTES:
            self._keep_watching()
        return look, head.reader

    def _still_fits(self, stored: _Head) -> bool:
        """Say whether the file begins with the bytes that the index was made from."""
        now, cursor = self._stat, stored.reader.cursor
        if stored.is_settled and now == stored.stat:
            return True
        has_grown = now.identity == stored.stat.identity and now.size > stored.stat.size
        is_live = (has_grown or now == stored.stat) and age_s(now) < LIVE_SECONDS
        start, checksum = 0, 0
        if is_live and not self._final:  # A watcher asks often, so the cursor's check must do.
            start, checksum = cursor.offset, cursor.checksum
        elif is_live:
            block = bisect_right(stored.offsets, max(cursor.offset - _LIVE_CHECK_BYTES, 0)) - 1
            start, checksum = stored.offsets[block], stored.checksums[block]
        cursor.identity = None  # A copy that begins the same is as good.
        with cursor.opened():
            fits = cursor.is_unchanged_from(start, checksum)
        self._is_settled &= not (fits and start)
        return fits

    def _read_on(self, *, final: bool) -> Iterator["Table"]:
        """Yield the new rows, a segment's worth at a time."""
        head, cursor = self._head, self._head.reader.cursor
        gatherer, start = None, cursor.offset
        with closing(head.reader.column_blocks(None, final=final)) as blocks:
            for block in filter(lambda each: each.height, blocks):
                from steptally.reading.segments import Gatherer  # It loads numpy.

                gatherer = gatherer or Gatherer()
                gatherer.add(block)
                head.height += block.height
                if cursor.offset - head.offsets[-1] >= BLOCK_BYTES // 2:
                    head.offsets.append(cursor.offset)
                    head.rows.append(head.height)
                    head.checksums.append(cursor.checksum)
                is_full = gatherer.value_count >= _SEGMENT_VALUES
                if is_full or cursor.offset - start >= _SEGMENT_BYTES:
                    yield gatherer.table()
                    gatherer, start = None, cursor.offset
        if gatherer:
            yield gatherer.table()

    def _keep(self, table: "Table", *, is_stored: bool) -> None:
        from steptally.reading import segments

        head = self._head
        extend_outlines(head.outlines, segments.outlines_of(table))
        self._check_values()
        if not (self._entry and is_stored):
            self._unstored.append(table.only(self._keys))
            return
        cursor = head.reader.cursor
        segments.append(self._entry, head.segments, table, cursor.checksum)
        self._files.add(head.segments[-1].name)
        if not self._entry.has_room(
            segments.stored_bytes(head.segments) * cursor.size / cursor.offset
        ):
            self._entry.remove(self._files)  # Or it would push all else out, and then itself.
            self._entry.give_up()
            raise CacheError("the index is larger than the cache")

    def _store_head(self, entry: Entry) -> None:
        head = self._head
        if not head.reader.cursor.stale:
            head.stat, head.is_settled = self._stat, self._is_settled
            entry.write_head(head)
            entry.remove((self._files | entry.leftovers()) - {each.name for each in head.segments})

    def _keep_watching(self) -> None:
        from steptally.reading.columns import stack

        self._head.stat, self._head.is_settled = self._stat, self._is_settled
        _watched[self._name] = self._head, [stack(self._unstored)]
        if len(_watched) > _MAX_WATCHED:
            del _watched[next(iter(_watched))]

    def _check_values(self) -> None:
        for key, outline in self._head.outlines.items() if self._question.whole_values else ():
            if outline.has_digests and (self._keys is None or key in self._keys):
                raise LongValuesError

    def _table(self) -> "Table":
        from steptally.reading import columns, segments

        stored = (
            [segments.load(self._entry, self._head.segments, self._keys)] if self._entry else []
        )
        return columns.stack([*stored, *self._unstored])

    def _parts(self) -> Iterator["Table"]:
        from steptally.reading import segments

        if entry := self._entry:
            yield from (segments.load(entry, [each], self._keys) for each in self._head.segments)
        yield from self._unstored
