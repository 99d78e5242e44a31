"""One sink's file on the disk: how it is begun, repaired, surveyed and rewound."""

import pkgutil
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO, Generic

from steptally.formats.sink import FileState, S, Sink, Span, class_path
from steptally.formats.survey import Ranges, SpanBlock, Survey, as_blocks
from steptally.schema.layout import MEDIA_FILE_NAME, PRIVATE_DIR, Row
from steptally.util.disk import HeldPath, bytes_between, read_range
from steptally.util.json_text import read_line

BlockScanner = Callable[[bytes], tuple[bytes, bytes, bytes]]  # Such as `core.scan_jsonl`.
# A place in a file, as a mark has it: the bytes of rows before it, a number that is the format's
# own, and a fingerprint of the last rows, which tells this history from a later one.
Extent = Sequence[int]

SCAN_BYTES = 256 << 10  # A block of this size stays in the processor's cache.
_MOST_SPANS = 1024
_FINGERPRINT_WINDOW = 16 << 10
_FINGERPRINT_BYTES = 96


class FileChangedError(OSError):
    """The open file is no longer the one at its name, as we left it. Opening it anew mends that."""


@dataclass(frozen=True)
class Context:
    """What the directories and files of one run share."""

    warn: Callable[[str], None]
    progress: Callable[[], None]  # Long work calls it, so that it is not taken for a stall.
    on_remade: Callable[[], None]  # The run's directory was deleted, and has been made again.
    # Only classes that the caller has are imported, whatever a manifest may name.
    sink_classes: frozenset[str]


class SinkFile(Generic[S]):
    """The file of a user's own sink. A built-in format's subclass overrides what differs.

    It holds no descriptor. `rundir/live.py` does the appending, and asks this class what to write.
    """

    # Whether later attempts append to it. If not, each begins a file, and the manifest lists none.
    is_continued = True
    # Whether the bytes of a failed write are cut off, or else only written over.
    may_shrink = True
    format_version = 1  # What a run that has such a file says in its manifest.
    # Spans and ranges count positions. A position is an offset in the file, shifted left by this
    # many bits. Those tell apart the rows of a format that packs several into one record.
    position_bits = 0

    def __init__(self, path: HeldPath, sink: S, context: Context) -> None:
        self.path = path
        self.sink = sink
        self.state: FileState = None  # `begin` reads it.
        self._context = context

    # The manifest.

    def manifest_entry(self) -> Row:
        return {"format": "custom", "class": class_path(type(self.sink))}

    @classmethod
    def sink_from_entry(cls, name: str, entry: Row, known_classes: Collection[str]) -> Sink:
        """Return a sink that can scan the file which has this entry."""
        return _StoredSink(name, entry["class"] if entry.get("class") in known_classes else None)

    @classmethod
    def is_in_family(cls, sink: S, name: str) -> bool:
        """Say whether the sink wrote a file that the manifest does not list."""
        return False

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
        """Read `state` from the file."""

    # Changing the state. Only a format that has one needs these.

    def can_reach(self, state: FileState) -> bool:
        """Say, with no I/O, whether `rewritten` can make the file suit rows that need `state`."""
        return True

    def header_for(self, state: FileState) -> bytes:
        """Return the bytes that give an empty file this state."""
        raise NotImplementedError

    def rewritten(self, state: FileState) -> Iterable[bytes] | None:
        """Return new content, which has any postponed changes, or else comes closer to `state`."""
        return None

    def is_due_to_rewrite(self, size: int) -> bool:
        """Say, with no I/O, whether the file has grown enough to make its postponed changes."""
        return False

    @property
    def may_have_postponed_changes(self) -> bool:
        return False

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
        for block in self.span_blocks(in_stream=in_stream):
            found.add(block)
        found.size >>= self.position_bits
        return found

    def span_blocks(self, *, in_stream: bool) -> Iterator[SpanBlock]:
        """Yield the whole records. The core reads what it can, and the sink's `scan` the rest."""
        with self.path.reader() as file:
            yield from self._span_blocks_in(file, in_stream)

    def _span_blocks_in(self, file: BinaryIO, in_stream: bool) -> Iterator[SpanBlock]:
        spans, count, offset, scan_block = self.sink.scan(file), 1, 0, None
        while taken := list(islice(spans, count)):
            yield from as_blocks(taken, in_stream)
            self._context.progress()
            if not offset and not _has_custom_scan(self.sink):
                first_record = bytes_between(file, 0, taken[0].size)
                scan_block = self.block_scanner(first_record, in_stream)
            offset += sum(span.size for span in taken)
            count = min(2 * count, _MOST_SPANS)  # Records that the core leaves come in numbers.
            while scan_block:
                columns = scan_block(file.read(SCAN_BYTES))
                sizes, steps, root_steps = (array("q", column) for column in columns)
                # Our own sinks' `scan` goes on from wherever the file stands.
                offset = file.seek(offset + sum(sizes))
                if not sizes:
                    break
                yield SpanBlock(sizes, steps, root_steps if in_stream else steps)
                self._context.progress()

    def block_scanner(self, first_record: bytes, wants_root: bool) -> BlockScanner | None:
        """Return the core's quicker stand-in for `scan`, for a file that begins so."""
        return None

    def may_hide_rows(self) -> bool:
        """Say whether it may have rows though it shows no step, as a user's own format may."""
        return type(self) is SinkFile and self.path.size() > self.header_size()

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
        return [(start << self.position_bits, end << self.position_bits)] if start < end else []

    def content(self, ranges: Ranges) -> Iterator[bytes]:
        """Yield the records in those ranges, as a file would have them."""
        with self.path.reader() as file:
            for start, end in ranges:
                for block in read_range(file, start, end):
                    yield block
                    self._context.progress()

    def header_size(self) -> int:
        with suppress(NotImplementedError), self.path.reader() as file:
            first = next(self.sink.scan(file), None)
            return first.size if first and first.step is None else 0
        return 0

    @property
    def name_when_aside(self) -> str:
        return self.path.name

    def media_named_in(self, copy: HeldPath) -> set[bytes]:
        blocks = self._blocks_of_lines(copy)
        return {name for lines in blocks for name in MEDIA_FILE_NAME.findall(lines)}

    def _blocks_of_lines(self, path: HeldPath) -> Iterator[bytes]:
        with path.reader() as file:
            while lines := file.read(SCAN_BYTES) + read_line(file)[0]:
                yield lines
                self._context.progress()

    def _fingerprint(self, start: int, end: int, ignored: bytes = b"") -> int:
        with self.path.reader() as file:
            tail = bytes_between(file, max(start, end - _FINGERPRINT_WINDOW), end)
        return zlib.crc32(tail.translate(None, ignored)[-_FINGERPRINT_BYTES:])


class _StoredSink(Sink):
    """Stands for a user's sink, to scan a file that it wrote."""

    def __init__(self, name: str, path: str | None) -> None:
        super().__init__(name)
        self._class_path = path

    def encode(self, rows: Sequence[Row]) -> bytes:
        raise NotImplementedError

    def scan(self, file: BinaryIO) -> Iterator[Span]:  # type: ignore[override]
        original: Any = Sink
        with suppress(ImportError, AttributeError, ValueError):
            original = pkgutil.resolve_name(self._class_path) if self._class_path else Sink
        spans: Iterator[Span] = original.scan(file)
        return spans


def _has_custom_scan(sink: Sink) -> bool:
    owner = next(cls for cls in type(sink).__mro__ if "scan" in vars(cls))
    return not owner.__module__.startswith("steptally.")


def rows_are_gone(path: HeldPath) -> ValueError:
    return ValueError(
        f"{path} no longer holds the rows that this mark describes: an earlier resume abandoned "
        "them, or the file was edited or deleted. Nothing was rewound; use another mark, or "
        "resume by step."
    )
