"""A CSV file, which is rewritten to give it more columns.

A rewrite grows the header and pads every row alike. So a place is kept as the bytes of the rows
before it, together with the number of columns that those rows had.

Rewriting for every late key would be quadratic. Once rewrites have cost a few times the file's
size, the next adds only `_extra`, which holds new keys until the file has grown, or is closed.
Giving them columns changes each row differently, so meanwhile a place is also a count of rows.
"""

import csv
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import BinaryIO, TypeVar

from steptally import core
from steptally.formats.csv.sink import Csv
from steptally.formats.csv.syntax import Header
from steptally.formats.file import BlockScanner, Context, Extent, FileChangedError, SinkFile
from steptally.formats.jsonl.sink import parse_line
from steptally.schema.layout import EXTRA, MAX_COLUMNS, TIME, Row
from steptally.util.disk import HeldPath

T = TypeVar("T")

_REWRITES = 3  # With the last two, and the rows themselves, that is under ten times the file.
_FREE_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 18


class CsvFile(SinkFile[Csv]):
    """Gives the file the columns that its rows need, and finds a mark's place again afterwards."""

    state: Header | None

    def __init__(self, path: HeldPath, sink: Csv, context: Context) -> None:
        super().__init__(path, sink, context)
        self._syntax = sink.csv_syntax
        self._rewritten_bytes = 0
        self._holds_keys = False  # Whether `_extra` has keys that still wait for columns.
        self._counted = 0, 0, b""  # Up to an offset: the number of rows, and the last.

    # The manifest.

    def manifest_entry(self) -> Row:
        return {
            "format": "csv",
            "delimiter": self._syntax.delimiter.decode(),
            "quotechar": self._syntax.quote.decode(),
            "escape_formulas": self._syntax.escape_formulas,
        }

    @classmethod
    def sink_from_entry(cls, name: str, entry: Row, known_classes: Collection[str]) -> Csv:
        class Stored(csv.excel):
            delimiter = entry["delimiter"]
            quotechar = entry["quotechar"]

        return Csv(name, Stored, escape_formulas=entry["escape_formulas"])

    # Writing.

    def begin(self) -> None:
        with self.path.reader() as file:
            _, self.state = self._read_header(file)
        self._holds_keys, self._counted = _may_hold_keys(self.state), (0, 0, b"")

    def can_reach(self, state: Header | None) -> bool:
        ours = self.state
        if ours is None or state is None:
            return True
        if state.is_closed and len(state.columns) <= MAX_COLUMNS:
            return False  # The keys in `_extra` have been given columns since.
        starts_alike = state.columns[: len(ours.columns)] == ours.columns
        return starts_alike and state.line_end == ours.line_end and not ours.is_closed

    def header_for(self, state: Header) -> bytes:
        return self._syntax.header_line(state)

    def is_due_to_rewrite(self, size: int) -> bool:
        return self._holds_keys and self._can_afford(size)

    @property
    def may_have_postponed_changes(self) -> bool:
        return self.state is not None and self.state.is_closed

    def rewritten(self, state: Header | None) -> Iterable[bytes] | None:
        if self.state is None:
            return None
        if self._holds_keys:
            keys = self._held_keys()
            self._holds_keys = keys is not None  # Else the column is some other tool's.
            return None if keys is None else self._count(self._with_held_keys(keys))
        if state is None or not (new_columns := state.columns[len(self.state.columns) :]):
            return None
        if not self._can_afford(self.path.size()):
            new_columns = (EXTRA,)
        return self._count(self._with_columns(new_columns))

    def _can_afford(self, size: int) -> bool:
        assert self.state
        if TIME not in self.state.columns:  # Another tool's layout: its readers know no `_extra`.
            return True
        return self._rewritten_bytes <= _REWRITES * size + _FREE_BYTES

    def _count(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            yield block
            self._rewritten_bytes += len(block)
            self._context.progress()

    def _with_columns(self, new_columns: tuple[str, ...]) -> Iterator[bytes]:
        syntax, added = self._syntax, len(new_columns)
        with self.path.reader() as file:
            names, line_end = _split_line_end(self._header_record(file))
            yield names + syntax.delimiter + syntax.header_cells(new_columns) + line_end
            widen = partial(core.csv_widened, syntax.delimiter, added, None)
            for lines, records in self._blocks(file, widen, added):
                yield from filter(None, (lines, syntax.padded(b"".join(records), added)))
            # An edit may have left a quote open. What follows that is kept as it is.
            yield from iter(partial(file.read, _BLOCK_BYTES), b"")

    def _blocks(
        self, file: BinaryIO, take: Callable[[bytes], tuple[int, T]], added: int = 0
    ) -> Iterator[tuple[T, list[bytes]]]:
        """Yield what the core makes of each block's first rows, and the records that it leaves."""
        assert self.state
        # Narrow rows grow manyfold, so a block is only as many as stay small with `added` cells.
        width = len(self.state.columns)
        block_bytes = max(_BLOCK_BYTES * width // (width + added), 4096)
        while block := file.read(block_bytes):
            size, made = take(block if self._syntax.is_usual else b"")
            end = file.tell()
            offset, records = file.seek(end - len(block) + size), []
            rest = self._syntax.records(file)
            while offset < end and (record := next(rest, None)):
                records.append(record)
                offset += len(record)
            file.seek(offset)
            yield made, records
            if offset < end:  # What follows is no whole record.
                return

    def _split_record(self, record: bytes) -> tuple[bytes, bytes, bytes]:
        """Return its other cells, its last, and its line end."""
        cells, line_end = _split_line_end(record)
        return *self._syntax.split_off_last(cells), line_end

    def _held_values(self, cell: bytes) -> Row | None:
        quote = self._syntax.quote
        if cell in (b"", quote * 2):
            return {}
        return parse_line(cell[1:-1].replace(quote * 2, quote)) if cell[:1] == quote else None

    def _held_keys(self) -> list[str] | None:
        keys: Row = {}
        with self.path.reader() as file:
            self._header_record(file)
            find_keys = partial(core.csv_held_keys, self._syntax.delimiter)
            for found, records in self._blocks(file, find_keys):
                cells = (self._split_record(record)[1] for record in records)
                for values in chain([found], map(self._held_values, cells)):
                    if values is None:
                        return None
                    if len(keys) <= MAX_COLUMNS:
                        keys |= dict.fromkeys(values)
                self._context.progress()
        return list(keys)

    def _with_held_keys(self, keys: list[str]) -> Iterator[bytes]:
        assert self.state
        syntax, room = self._syntax, MAX_COLUMNS + 1 - len(self.state.columns)
        new_columns = (*keys[:room], EXTRA) if len(keys) > room else tuple(keys)
        places, added = {key: place for place, key in enumerate(new_columns)}, len(new_columns)
        padding = (syntax.delimiter + syntax.blank) * added

        def widened(record: bytes) -> bytes:
            cells, cell, line_end = self._split_record(record)
            values = self._held_values(cell)
            return cells + (syntax.held_cells(values, places) if values else padding) + line_end

        with self.path.reader() as file:
            names, _, line_end = self._split_record(self._header_record(file))
            new_names = map(syntax.header_cells, zip(new_columns))
            yield syntax.delimiter.join([names, *new_names]) + line_end
            widen = partial(core.csv_widened, syntax.delimiter, added, places)
            for lines, records in self._blocks(file, widen, added):
                yield from filter(None, (lines, b"".join(map(widened, records))))

    def _header_record(self, file: BinaryIO) -> bytes:
        """Read the header of a file that had one when it was begun."""
        if (record := next(self._syntax.records(file), None)) is None:
            raise FileChangedError("its header was cut off by something else")
        return record

    def _read_header(self, file: BinaryIO) -> tuple[int, Header | None]:
        first = next(self._syntax.records(file), None)
        return (len(first), self._syntax.parse_header(first)) if first else (0, None)

    # Taking over.

    def _foreign_problem(self) -> str | None:
        syntax = self._syntax
        with self.path.reader() as file:
            try:
                size, header = self._read_header(file)
            except (UnicodeDecodeError, csv.Error):
                return "its header is not UTF-8 CSV"
            if header is not None:
                if len(header.columns) <= 1 and re.search(r"[,;\t|]|^$", "".join(header.columns)):
                    return f"its header is not separated by {syntax.delimiter.decode()!r}"
                for number, record in enumerate(syntax.records(file), start=1):
                    size += len(record)
                    if len(syntax.split(record)) > len(header.columns):
                        return f"row {number} has more cells than the header"
            file.seek(size)
            return "it has a quote that is never closed" if b"\n" in file.read() else None

    def _missing_ending(self, tail: bytes, foreign: bool) -> bytes:
        """Our own rows all have their end, so a last number of ours may have lost digits."""
        if not foreign or b"\0" in tail or tail.count(self._syntax.quote) % 2:
            return b""
        with self.path.reader() as file:
            _, header = self._read_header(file)
        if header is not None and len(self._syntax.split(tail)) != len(header.columns):
            return b""
        return b"\n" if tail.endswith(b"\r") else (header or self._syntax.empty_header).line_end

    def block_scanner(self, first_record: bytes, wants_root: bool) -> BlockScanner | None:
        syntax = self._syntax
        step_at, root_at = syntax.step_columns(first_record)
        if not step_at or (wants_root and not root_at):
            return None
        columns = step_at[0], root_at[0] if wants_root else 0
        return partial(core.scan_csv, syntax.delimiter, syntax.quote, *columns, wants_root)

    # Marks and rewinds.

    def measure(self, size: int) -> Extent:
        with self.path.reader() as file:
            header_size, header = self._read_header(file) if size else (0, None)
            columns = len(header.columns) if header else 0
            if not _may_hold_keys(header):
                return size - header_size, columns, self._body_fingerprint(header_size, size)
            offset, rows, last = self._counted
            offset = file.seek(max(offset, header_size))
            records = self._syntax.records(file)
            while offset < size and (record := next(records, None)):
                offset, rows, last = offset + len(record), rows + 1, record
        self._counted = offset, rows, last
        return size - header_size, columns, self._row_fingerprint(last, columns), rows

    def locate(self, extent: Extent) -> int | None:
        body_bytes, columns, fingerprint, *rows = extent
        if not body_bytes and not columns:
            return 0
        with self.path.reader() as file:
            header_size, header = self._read_header(file)
            offset, records = header_size, self._syntax.records(file)
            if rows:
                found, last = 0, b""
                for last in islice(records, rows[0]):
                    offset, found = offset + len(last), found + 1
                is_same = [found] == rows and self._row_fingerprint(last, columns) == fingerprint
                return offset if is_same else None
            added = (len(header.columns) if header else 0) - columns
            padding = added * len(self._syntax.delimiter + self._syntax.blank)
            while added > 0 and body_bytes > 0 and (record := next(records, None)):
                offset, body_bytes = offset + len(record), body_bytes - len(record) + padding
        if (
            added < 0
            or (added and body_bytes)
            or (offset := offset + body_bytes) > self.path.size()
        ):
            return None
        return offset if self._body_fingerprint(header_size, offset) == fingerprint else None

    def _body_fingerprint(self, start: int, end: int) -> int:
        return self._fingerprint(start, end, self._syntax.delimiter + self._syntax.blank)

    def _row_fingerprint(self, record: bytes, columns: int) -> int:
        return zlib.crc32(b",".join(self._syntax.split(_split_line_end(record)[0])[: columns - 1]))


def _may_hold_keys(header: Header | None) -> bool:
    return header is not None and header.is_closed and 1 < len(header.columns) <= MAX_COLUMNS


def _split_line_end(record: bytes) -> tuple[bytes, bytes]:
    cells = record.removesuffix(b"\n").removesuffix(b"\r")
    return cells, record[len(cells) :]
