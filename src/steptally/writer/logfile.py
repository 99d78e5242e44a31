"""One file that rows are appended to. Its methods block, and are called one at a time.

Bytes past the confirmed place are never trusted: after any failure the file is opened anew, goes
back to that place, and gets the same rows again.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from steptally.sinks import Csv, Sink
from steptally.sinks.csv import Table
from steptally.sinks.events import EventSink
from steptally.writer import disk, extents
from steptally.writer.directory import Context


class LogFile:
    def __init__(
        self, path: Path, sink: Sink, confirmed: tuple[int, int], context: Context
    ) -> None:
        self.path = path
        self.confirmed = confirmed  # Body bytes and columns, as in an Extent.
        self.file: disk.File | None = None
        self.table: Table | None = None
        self.size = 0
        self._sink = sink
        self._warn, self._progress = context.warn, context.progress
        self._header_size = 0
        self._synced_size = 0
        self._sync_failed = False

    @property
    def is_synced(self) -> bool:
        return self._synced_size == self.size and not self._sync_failed

    def open(self, preamble: bytes = b"") -> None:
        size = found = extents.locate(self.path, self._sink, *self.confirmed)
        if size is None:
            self._warn(f"{self.path} was cut or removed by something else. New rows go on there.")
            disk.make_directories(self.path.parent)
            size = self.path.stat().st_size if self.path.exists() else 0
        is_events = isinstance(self._sink, EventSink)
        file = self.file = disk.File(self.path, getattr(self._sink, "_file_mode", 0o666))
        # A live TensorBoard never recovers from a cut, and the same bytes will cover the tail.
        if file.seek(0, 2) > size and not (is_events and size):
            file.cut(size)
        with self.path.open("rb") as reader:
            self._header_size, self.table = extents.read_header(reader, self._sink)
        file.seek(size)
        self.size = size or file.write(preamble)
        self._synced_size = min(self._synced_size, size)
        if found is None:
            self.confirm()

    def confirm(self) -> None:
        self.confirmed = self.size - self._header_size, len(self.table.columns) if self.table else 0

    def header_for(self, table: Table) -> bytes:
        """Adopt `table` for an empty CSV, and return the header to write with its first rows."""
        assert isinstance(self._sink, Csv)
        header = self._sink._header_cells(table.columns) + table.line_end
        self.table, self._header_size = table, len(header)
        return header

    def widen(self, table: Table) -> None:
        assert isinstance(self._sink, Csv) and self.table and self.file
        mode = stat.S_IMODE(os.fstat(self.file.fileno()).st_mode)
        self.close()  # Windows cannot rename over an open file.
        new_columns = table.columns[len(self.table.columns) :]

        def content() -> Iterator[bytes]:
            assert isinstance(self._sink, Csv)
            with self.path.open("rb") as old:
                for block in extents.widened(old, self._sink, new_columns, self.size):
                    yield block
                    self._progress()

        # Durable, or a power loss after the rename would take rows that were already synced.
        disk.write_whole(self.path, content(), mode=mode)
        self.file = disk.File(self.path)
        self.size = self._synced_size = self.file.seek(0, 2)
        self._sync_failed = False
        with self.path.open("rb") as reader:
            self._header_size, self.table = extents.read_header(reader, self._sink)[0], table

    def sync(self) -> None:
        assert self.file
        if self._sync_failed:
            self.file.write_again(self._synced_size, self.size)
        self._sync_failed = True
        self.file.sync()
        self._synced_size, self._sync_failed = self.size, False
        if os.fstat(self.file.fileno()).st_nlink == 0:
            self._warn(f"{self.path} was deleted or replaced while open, and its rows with it.")

    def measure(self) -> extents.Extent:
        return extents.measure(self.path, self._sink, self.size)

    def abandon(self) -> None:
        """Close after a failure, leaving no torn row for readers if the disk allows."""
        self.close()
        with suppress(OSError):
            self.open()
        self.close()

    def close(self) -> None:
        file, self.file = self.file, None
        if file is not None:
            with suppress(OSError):
                file.close()


def fits(current: Table | None, wanted: Table | None) -> bool:
    """Say whether rows encoded for `wanted` can follow those of `current`."""
    if current is None or wanted is None:
        return True
    same_start = wanted.columns[: len(current.columns)] == current.columns
    return same_start and wanted.line_end == current.line_end
