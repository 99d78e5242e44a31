"""A log file of any sink. What a format does otherwise, its subclass overrides."""

import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Generic, TypeVar

from steptally.formats.sink import Sink, Table, has_custom_scan
from steptally.rundir.context import Context
from steptally.rundir.files.survey import Ranges, Records, Survey, as_records
from steptally.schema.layout import MEDIA_FILE_NAME, PRIVATE_DIR, Row
from steptally.util.disk import HeldPath, bytes_between
from steptally.util.json_text import read_line

S = TypeVar("S", bound=Sink)

# A place in a file, as a mark has it: the bytes of rows before it, the number of columns that
# they had, and a fingerprint of the last of them, which tells this history from a later one.
Extent = Sequence[int]

SCAN_BYTES = 256 << 10  # A block of this size stays in the processor's cache.
_MOST_SPANS = 1024
_FINGERPRINT_WINDOW = 16 << 10
_FINGERPRINT_BYTES = 96


class LogFile(Generic[S]):
    # Whether later opens append to it. If not, each begins a file, and the manifest lists none.
    is_continued = True
    # Whether the bytes of a failed write are cut off, or else only written over.
    may_shrink = True

    def __init__(self, path: HeldPath, sink: S, context: Context) -> None:
        self.path = path
        self.sink = sink
        self.table: Table | None = None  # What rows must fit. `begin` reads it.
        self._context = context

    # Writing.

    @classmethod
    def next_name(cls, sink: S, taken: Iterable[str]) -> str:
        return sink.name

    @property
    def family(self) -> str:
        """Of the files that share this name, a mark has only the newest."""
        return self.path.name

    @property
    def mode(self) -> int:
        return 0o666

    def preamble(self, config: Row | None, restart_step: int | None) -> bytes:
        """Return the bytes that begin the file; `restart_step` is given after a rewind."""
        return self.sink.header()

    def begin(self) -> None:
        """Learn from the file what its next rows must be like."""

    def is_due_to_widen(self, size: int) -> bool:
        """Say, with no I/O, whether `widened` has work that it put off."""
        return False

    def header_for(self, table: Table) -> bytes:
        """Return the bytes that give an empty file these columns."""
        raise NotImplementedError

    def widened(self, table: Table | None) -> Iterable[bytes] | None:
        """Return new content, with the columns that were put off, or else room for `table`'s."""
        return None

    # Taking over.

    def check_foreign(self) -> None:
        """Refuse a file that another tool wrote, if our rows would spoil it."""
        if problem := self._foreign_problem():
            _, dot, suffix = self.path.name.rpartition(".")
            other = f"{type(self.sink).__name__}('other{dot}{suffix if dot else ''}')"
            raise ValueError(
                f"{self.path} cannot be continued: {problem}. It was left as it is; move it away, "
                f"or give the sink another file, as in sinks=[{other}]."
            )

    def repair(self, *, foreign: bool) -> int | None:
        """End the file on a whole record, and return its highest step. What is cut is kept."""
        try:
            found = self.survey()
        except NotImplementedError:
            found = Survey(None, size=self.path.size())
        has_changed = self.end_on_whole_record(found.size, foreign=foreign)
        return self.repair(foreign=False) if has_changed else found.highest_step

    def end_on_whole_record(self, size: int, *, foreign: bool) -> bool:
        """Complete or set aside what follows `size` bytes. Say whether to read the file again."""
        self.path.temporary().unlink()  # Left by a crash during a rewrite.
        if size == self.path.size():
            return False
        with self.path.open() as file:
            tail = bytes_between(file, size, file.stat().st_size)
            if ending := self._missing_ending(tail, foreign):
                file.write(ending)
            else:
                name = f"{self.path.name[:200]}.{zlib.crc32(tail):08x}"
                aside = self.path.parent / f"{PRIVATE_DIR}/torn/{name}"
                aside.parent.mkdir()
                aside.write_whole([tail])
                file.cut(size)
                self._context.warn(
                    f"{self.path} ended in a torn record. Its {len(tail):,} bytes were moved to "
                    f"{aside}."
                )
        # Again if there is a new record, or if a copy of the torn file has just replaced it.
        return size != self.path.size()

    def totals(self) -> dict[str, float]:
        """Return where each of `count()`'s running totals stands, if the format can tell."""
        return {}

    def _foreign_problem(self) -> str | None:
        return None

    def _missing_ending(self, tail: bytes, foreign: bool) -> bytes:
        """Return what makes `tail` a whole record, if it lacks only its end."""
        return b""

    # Reading. These raise NotImplementedError if the sink has no `scan`.

    def survey(self, cut: int | None = None, *, in_stream: bool = False) -> Survey:
        found = Survey(cut)
        for records in self.records(in_stream=in_stream):
            found.add(records)
        return found

    def records(self, *, in_stream: bool) -> Iterator[Records]:
        """Yield the whole records. The core reads what it can, and the sink's `scan` the rest."""
        with self.path.reader() as file:
            spans, count, offset, scan_block = self.sink.scan(file), 1, 0, None
            while taken := list(islice(spans, count)):
                yield from as_records(taken, in_stream)
                self._context.progress()
                if not offset and not has_custom_scan(self.sink):
                    first_record = bytes_between(file, 0, taken[0].size)
                    scan_block = self.sink._block_scanner(first_record, in_stream)
                offset += sum(span.size for span in taken)
                count = min(2 * count, _MOST_SPANS)  # Records that the core leaves come in numbers.
                while scan_block:
                    columns = scan_block(file.read(SCAN_BYTES))
                    sizes, steps, root_steps = (array("q", column) for column in columns)
                    # Our own sinks' `scan` goes on from wherever the file stands.
                    offset = file.seek(offset + sum(sizes))
                    if not sizes:
                        break
                    yield Records(sizes, steps, root_steps if in_stream else steps)
                    self._context.progress()

    # Marks and rewinds.

    def measure(self, size: int) -> Extent:
        """Return the extent of the first `size` bytes."""
        return size, 0, self._fingerprint(0, size)

    def locate(self, extent: Extent) -> int | None:
        """Return the offset of that place, or None if the file no longer has its rows."""
        size = extent[0]
        return size if size <= self.path.size() and self.measure(size) == tuple(extent) else None

    def after_mark(self, marked: Mapping[str, Extent]) -> Ranges:
        """Return the rows that came after a mark, which has an extent for each file then there."""
        start = self.locate(marked[self.path.relative]) if self.path.relative in marked else 0
        if start is None:
            raise rows_are_gone(self.path)
        start, end = max(start, self.header_size()), self.path.size()
        return [(start, end)] if start < end else []

    def header_size(self) -> int:
        with suppress(NotImplementedError), self.path.reader() as file:
            first = next(self.sink.scan(file), None)
            return first.size if first and first.step is None else 0
        return 0

    @property
    def name_when_aside(self) -> str:
        return self.path.name

    def media_named_in(self, copy: HeldPath) -> set[bytes]:
        names: set[bytes] = set()
        with copy.reader() as file:
            while lines := file.read(SCAN_BYTES) + read_line(file)[0]:
                names.update(MEDIA_FILE_NAME.findall(lines))
                self._context.progress()
        return names

    def _fingerprint(self, start: int, end: int, ignored: bytes = b"") -> int:
        with self.path.reader() as file:
            tail = bytes_between(file, max(start, end - _FINGERPRINT_WINDOW), end)
        return zlib.crc32(tail.translate(None, ignored)[-_FINGERPRINT_BYTES:])


def rows_are_gone(path: HeldPath) -> ValueError:
    return ValueError(
        f"{path} no longer holds the rows that this mark describes: an earlier resume abandoned "
        "them, or the file was edited or deleted. Nothing was rewound; use another mark, or "
        "resume by step."
    )
