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
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO

from steptally.formats.csv.sink import Csv
from steptally.formats.file import Extent, LogFile
from steptally.formats.jsonl.sink import parse_line
from steptally.formats.sink import Table
from steptally.rundir.context import Context
from steptally.schema.layout import EXTRA, MAX_COLUMNS, TIME, Row
from steptally.util.disk import CHUNK_BYTES, HeldPath

_REWRITES = 3  # With the last two, and the rows themselves, that is under ten times the file.
_FREE_BYTES = 1 << 20


class CsvFile(LogFile[Csv]):
    def __init__(self, path: HeldPath, sink: Csv, context: Context) -> None:
        super().__init__(path, sink, context)
        self._rewritten_bytes = 0
        self._holds_keys = False
        self._counted = 0, 0, b""  # Up to an offset: the number of rows, and the last.

    # Writing.

    def begin(self) -> None:
        with self.path.reader() as file:
            _, self.table = self._read_header(file)
        self._holds_keys, self._counted = _may_hold_keys(self.table), (0, 0, b"")

    def is_due_to_widen(self, size: int) -> bool:
        return self._holds_keys and self._can_afford(size)

    def header_for(self, table: Table) -> bytes:
        return self.sink._header_cells(table.columns) + table.line_end

    def widened(self, table: Table | None) -> Iterable[bytes] | None:
        if self.table is None:
            return None
        if self._holds_keys:
            keys = self._held_keys()
            self._holds_keys = keys is not None  # Else the column is some other tool's.
            return None if keys is None else self._count(self._with_held_keys(keys))
        if table is None or not (new_columns := table.columns[len(self.table.columns) :]):
            return None
        if not self._can_afford(self.path.size()):
            new_columns = (EXTRA,)
        return self._count(self._with_columns(new_columns))

    def _can_afford(self, size: int) -> bool:
        assert self.table
        if TIME not in self.table.columns:  # Another tool's layout: its readers know no `_extra`.
            return True
        return self._rewritten_bytes <= _REWRITES * size + _FREE_BYTES

    def _count(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            yield block
            self._rewritten_bytes += len(block)
            self._context.progress()

    def _with_columns(self, new_columns: tuple[str, ...]) -> Iterator[bytes]:
        sink = self.sink
        with self.path.reader() as file:
            names, line_end = _split_line_end(next(sink._records(file)))
            yield names + sink._delimiter + sink._header_cells(new_columns) + line_end
            # Narrow rows grow manyfold, so a block is only as many as stay small when padded.
            block_bytes = max(CHUNK_BYTES // len(new_columns), 4096)
            in_quotes = False
            while block := file.read(block_bytes) + file.readline():
                yield sink._padded(block, len(new_columns), in_quotes=in_quotes)
                in_quotes ^= block.count(sink._quote) % 2 == 1

    def _held_rows(self) -> Iterator[tuple[bytes, bytes, bytes]]:
        """Yield each record, the header first, as its other cells, its last, and its line end."""
        with self.path.reader() as file:
            for record in self.sink._records(file):
                cells, line_end = _split_line_end(record)
                yield *self.sink._split_off_last(cells), line_end

    def _held_values(self, cell: bytes) -> Row | None:
        quote = self.sink._quote
        if cell in (b"", quote * 2):
            return {}
        return parse_line(cell[1:-1].replace(quote * 2, quote)) if cell[:1] == quote else None

    def _held_keys(self) -> list[str] | None:
        keys: Row = {}
        for count, (_, cell, _) in enumerate(islice(self._held_rows(), 1, None)):
            if (values := self._held_values(cell)) is None:
                return None
            if len(keys) <= MAX_COLUMNS:
                keys |= dict.fromkeys(values)
            if not count % 4096:
                self._context.progress()
        return list(keys)

    def _with_held_keys(self, keys: list[str]) -> Iterator[bytes]:
        assert self.table
        sink, rows = self.sink, self._held_rows()
        room = MAX_COLUMNS + 1 - len(self.table.columns)
        new_columns = (*keys[:room], EXTRA) if len(keys) > room else tuple(keys)
        names, _, line_end = next(rows)
        yield sink._delimiter.join([names, *map(sink._header_cells, zip(new_columns))]) + line_end
        places = {key: place for place, key in enumerate(new_columns)}
        padding = (sink._delimiter + sink._blank) * len(new_columns)
        block = bytearray()
        for cells, cell, line_end in rows:
            values = self._held_values(cell)
            block += cells + (sink._held_cells(values, places) if values else padding) + line_end
            if len(block) >= CHUNK_BYTES:
                yield bytes(block)
                block.clear()
        yield bytes(block)

    def _read_header(self, file: BinaryIO) -> tuple[int, Table | None]:
        header = next(self.sink._records(file), None)
        return (len(header), self.sink._parse_header(header)) if header else (0, None)

    # Taking over.

    def _foreign_problem(self) -> str | None:
        sink = self.sink
        with self.path.reader() as file:
            try:
                size, table = self._read_header(file)
            except (UnicodeDecodeError, csv.Error):
                return "its header is not UTF-8 CSV"
            if table is not None:
                if len(table.columns) <= 1 and re.search(r"[,;\t|]|^$", "".join(table.columns)):
                    return f"its header is not separated by {sink._delimiter.decode()!r}"
                for number, record in enumerate(sink._records(file), start=1):
                    size += len(record)
                    if len(sink._split(record)) > len(table.columns):
                        return f"row {number} has more cells than the header"
            file.seek(size)
            return "it has a quote that is never closed" if b"\n" in file.read() else None

    def _missing_ending(self, tail: bytes, foreign: bool) -> bytes:
        """Our own rows all have their end, so a last number of ours may have lost digits."""
        if not foreign or b"\0" in tail or tail.count(self.sink._quote) % 2:
            return b""
        with self.path.reader() as file:
            _, table = self._read_header(file)
        if table is not None and len(self.sink._split(tail)) != len(table.columns):
            return b""
        return b"\n" if tail.endswith(b"\r") else (table or self.sink._empty_table()).line_end

    # Marks and rewinds.

    def measure(self, size: int) -> Extent:
        with self.path.reader() as file:
            header_size, table = self._read_header(file) if size else (0, None)
            columns = len(table.columns) if table else 0
            if not _may_hold_keys(table):
                return size - header_size, columns, self._body_fingerprint(header_size, size)
            offset, rows, last = self._counted
            offset = file.seek(max(offset, header_size))
            records = self.sink._records(file)
            while offset < size and (record := next(records, None)):
                offset, rows, last = offset + len(record), rows + 1, record
        self._counted = offset, rows, last
        return size - header_size, columns, self._row_fingerprint(last, columns), rows

    def locate(self, extent: Extent) -> int | None:
        body_bytes, columns, fingerprint, *rows = extent
        if not body_bytes and not columns:
            return 0
        with self.path.reader() as file:
            header_size, table = self._read_header(file)
            offset, records = header_size, self.sink._records(file)
            if rows:
                found, last = 0, b""
                for last in islice(records, rows[0]):
                    offset, found = offset + len(last), found + 1
                is_same = [found] == rows and self._row_fingerprint(last, columns) == fingerprint
                return offset if is_same else None
            added = (len(table.columns) if table else 0) - columns
            padding = added * len(self.sink._delimiter + self.sink._blank)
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
        return self._fingerprint(start, end, self.sink._delimiter + self.sink._blank)

    def _row_fingerprint(self, record: bytes, columns: int) -> int:
        return zlib.crc32(b",".join(self.sink._split(_split_line_end(record)[0])[: columns - 1]))


def _may_hold_keys(table: Table | None) -> bool:
    return table is not None and table.is_closed and 1 < len(table.columns) <= MAX_COLUMNS


def _split_line_end(record: bytes) -> tuple[bytes, bytes]:
    cells = record.removesuffix(b"\n").removesuffix(b"\r")
    return cells, record[len(cells) :]
