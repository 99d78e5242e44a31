"""Choose rows by the index's columns, and then read only those rows from the log."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import Any

from steptally.errors import ReadError
from steptally.formats.csv.parser import TextTable
from steptally.formats.records import SHARD
from steptally.formats.steps import Block
from steptally.reading.columns import from_block
from steptally.reading.index import Look
from steptally.reading.logfile import FileReader, LogFile
from steptally.reading.outlines import Range
from steptally.reading.pooling import Shard, differs, is_number
from steptally.reading.segments import shortened
from steptally.schema.layout import STEP, Row


class Stub(dict[str, Any]):
    """Some keys of a row, as the index has them. `whole` reads all of it."""

    __slots__ = ("finder", "number")
    finder: "_RowFinder"
    number: int


def stubs_of(look: Look, shard: Shard, within: Range | None) -> Iterator[Stub]:
    """With `within`, leave out the rows before the first that is in it, and after the last."""
    finder, rows, first = _RowFinder(look, shard), look.rows(), 0
    column = look.table.columns.get(within[0]) if within and look.table else None
    if within and look.table and column and column.values.dtype != object:
        lines = column.indexes()[(within[1] <= column.values) & (column.values <= within[2])]
        first, end = (int(lines[0]), int(lines[-1]) + 1) if len(lines) else (0, 0)
        rows = islice(look.table.rows(first), end - first)
    for number, row in enumerate(rows, first):
        stub = Stub(row)
        stub.finder, stub.number = finder, number
        if shard is not None:
            stub[SHARD] = shard
        yield stub


def is_in(within: Range, row: Row) -> bool:
    key, lowest, highest = within
    return is_number(row.get(key)) and lowest <= row[key] <= highest


def whole(row: Row) -> Row:
    """Return the row that a stub stands for. Each log's are quickest in their order."""
    return row.finder.read(row) if isinstance(row, Stub) else row


def all_whole(rows: Iterable[Row]) -> list[Row]:
    """Read the rows of stubs that come in any order."""
    found = list(rows)
    for index in sorted(range(len(found)), key=lambda at: getattr(found[at], "number", 0)):
        found[index] = whole(found[index])
    return found


class SievingReader(FileReader):
    """Leaves out a block in which every row has `key`, and that shows that no row passes `test`.

    That spares the parsing of all other keys, such as the arrays beside a rollout's text.
    """

    is_sieving = True

    def __init__(
        self, key: str, test: Callable[[Row], bool], log: LogFile, step_key: str | None
    ) -> None:
        super().__init__(log, step_key)
        self._key = key
        self._test = test

    def blocks(self, *, final: bool) -> Generator[Block, None, None]:
        for block in self.column_blocks(frozenset({self._key}), final=final):
            if isinstance(block, Block):
                yield block
                continue
            table = from_block(block, None)
            is_known = self._key in table.columns and table.columns[self._key].lines is None
            if not is_known or any(map(self._test, table.rows())):
                rows = block.parse().rows if block.parse else list(table.rows())
                yield Block([row[STEP] for row in rows], rows, STEP)
        self.steps.report(final=final)


def values_of(look: Look, digests: set[tuple[str, bytes]]) -> dict[bytes, Any]:
    """Return the values of those of the keys' digests that this log has."""
    numbers: dict[tuple[str, bytes], int] = {}
    for key, column in look.table.columns.items() if look.table else ():
        if column.values.dtype == object:
            pairs = zip(column.indexes().tolist(), column.values, strict=True)
            numbers |= {(key, value): at for at, value in pairs if (key, value) in digests}
    stubs: dict[int, Stub] = defaultdict(Stub)
    finder = _RowFinder(look, None)
    for (key, digest), number in numbers.items():
        stub = stubs[number]
        stub[key], stub.finder, stub.number = digest, finder, number
    rows = zip(stubs.values(), all_whole(stubs.values()), strict=True)
    return {digest: row[key] for stub, row in rows for key, digest in stub.items()}


class _RowFinder:
    """Reads on through one log, and skips the blocks that hold no row that is asked for."""

    def __init__(self, look: Look, shard: Shard) -> None:
        self._look = look
        self._shard = shard
        self._may_skip = True
        self._last: Row = {}
        self._next: int  # The number of the row that `_rows` gives next.
        self._start(self._new_reader(), 0)

    def read(self, stub: Stub) -> Row:
        if stub.number != self._next - 1:  # A row that passed a test is often wanted next.
            self._go_near(stub.number)
            self._last = next(islice(self._rows, stub.number - self._next, None), {})
            self._next = stub.number + 1
        row = self._last
        if self._shard is not None:
            row[SHARD] = self._shard
        if not any(differs(shortened(row.get(key)), shortened(own)) for key, own in stub.items()):
            return row
        if not self._may_skip:
            path = self._look.question.log.path
            raise ReadError(f"{path} was rewritten during the reading; read it again.")
        # In some formats a record may begin in the block before its own.
        self._may_skip = False
        self._start(self._new_reader(), 0)
        return self.read(stub)

    def _go_near(self, number: int) -> None:
        look = self._look
        block = bisect_right(look.block_rows, number) - 1
        is_ahead = self._next <= number
        is_near = is_ahead and look.block_rows[max(block - 1, 0)] <= self._next
        if block and self._may_skip and not is_near:
            offset, reader = look.block_offsets[block], self._new_reader()
            # A table would be read to its end, to tell whether the offset is within quotes.
            is_table = isinstance(reader.find_parser(final=True), TextTable)
            if not is_table and reader.skip_to(offset - 1) and reader.cursor.offset == offset:
                return self._start(reader, look.block_rows[block])
        if not is_ahead:
            self._start(self._new_reader(), 0)

    def _new_reader(self) -> FileReader:
        return FileReader(self._look.question.log, self._look.question.step_key, quiet=True)

    def _start(self, reader: FileReader, number: int) -> None:
        self._rows = (row for block in reader.blocks(final=True) for row in block.flat_rows())
        self._next = number
