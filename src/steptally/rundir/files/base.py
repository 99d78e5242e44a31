"""A log file of any sink. What a format does otherwise, its subclass overrides."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from steptally.layout import MEDIA_FILE_NAME, PRIVATE_DIR
from steptally.rundir.context import Context
from steptally.rundir.disk import HeldPath, bytes_between
from steptally.sinks import Sink, Span
from steptally.sinks.base import Row, Table

S = TypeVar("S", bound=Sink)

# A place in a file, as a mark has it: the bytes of rows before it, the number of columns that
# they had, and a fingerprint of the last of them, which tells this history from a later one.
Extent = Sequence[int]
Ranges = list[tuple[int, int]]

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
        self.path.temporary().unlink()  # Left by a crash during a rewrite.
        size, highest = self._scan()
        if size == self.path.size():
            return highest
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
        return highest if size == self.path.size() else self.repair(foreign=False)

    def totals(self) -> dict[str, float]:
        """Return where each of `count()`'s running totals stands, if the format can tell."""
        return {}

    def _foreign_problem(self) -> str | None:
        return None

    def _missing_ending(self, tail: bytes, foreign: bool) -> bytes:
        """Return what makes `tail` a whole record, if it lacks only its end."""
        return b""

    def _scan(self) -> tuple[int, int | None]:
        """Return the size of the whole records, and their highest step."""
        size, highest = 0, None
        try:
            for span in self._spans():
                size += span.size
                if span.step is not None and (highest is None or span.step > highest):
                    highest = span.step
        except NotImplementedError:
            size = self.path.size()
        return size, highest

    def _spans(self) -> Iterator[Span]:
        with self.path.reader() as file:
            for count, span in enumerate(self.sink.scan(file)):
                yield span
                if not count % 4096:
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
            raise ValueError(
                f"{self.path} no longer holds the rows that this mark describes: an earlier resume "
                "abandoned them, or the file was edited. Nothing was rewound; use another mark, or "
                "resume by step."
            )
        start, end = max(start, self.header_size()), self.path.size()
        return [(start, end)] if start < end else []

    def from_step(self, step: int, *, in_stream: bool) -> Ranges:
        """Return the rows from that step of the root on."""
        ranges: Ranges = []
        offset = 0
        try:
            for span in self._spans():
                start, offset = offset, offset + span.size
                at = span.root_step if in_stream else span.step
                if at is not None and at >= step:
                    joins = ranges and ranges[-1][1] == start
                    ranges.append((ranges.pop()[0] if joins else start, offset))
        except NotImplementedError:
            raise ValueError(
                f"{self.path} cannot be rewound to a step: its sink has no scan(), or its class "
                "has not been imported. Nothing was rewound; resume from a mark that checkpoint() "
                "gave."
            ) from None
        return ranges

    def header_size(self) -> int:
        with suppress(NotImplementedError), self.path.reader() as file:
            first = next(self.sink.scan(file), None)
            return first.size if first and first.step is None else 0
        return 0

    @property
    def name_when_aside(self) -> str:
        return self.path.name

    def media_named_in(self, copy: HeldPath) -> set[bytes]:
        with copy.reader() as lines:
            return {name for line in lines for name in MEDIA_FILE_NAME.findall(line)}

    def _fingerprint(self, start: int, end: int, ignored: bytes = b"") -> int:
        with self.path.reader() as file:
            tail = bytes_between(file, max(start, end - _FINGERPRINT_WINDOW), end)
        return zlib.crc32(tail.translate(None, ignored)[-_FINGERPRINT_BYTES:])
