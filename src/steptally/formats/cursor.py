"""A place in a file that may grow, shrink or be replaced, and the reports about that file."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from steptally.errors import ReadError, SteptallyWarning

BLOCK_BYTES = 128 << 10
MAX_RECORD_BYTES = 1 << 30
LIVE_SECONDS = 60

_ANCHOR_BYTES = 512
_MAX_WARNINGS = 5
# Shards are read side by side, and there may be more of them than a process can have open.
_MAX_HELD_FILES = 32
_holding: set["Cursor"] = set()


class Cursor:
    """Everything before `offset` has been consumed. `stale` means that those bytes have changed."""

    def __init__(self, path: Path, *, writer_open: bool = False, quiet: bool = False) -> None:
        self.path = path
        self.offset = 0
        self.size = 0
        self.stale = False
        self.has_faults = False
        self.skipped_to = 0
        self._writer_open = writer_open
        self._warnings_left = 0 if quiet else _MAX_WARNINGS
        self._inode: int | None = None
        self._anchor = b""
        self._file: BinaryIO

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold one file at one size, so that a read is consistent and ends while others write."""
        try:
            with self.path.open("rb", buffering=0) as self._file:
                status = os.fstat(self._file.fileno())
                self.size = status.st_size
                self.stale |= self._inode not in (None, status.st_ino) or self.size < self.offset
                self._inode = status.st_ino
                self.peek(0)
                if len(_holding) < _MAX_HELD_FILES:
                    _holding.add(self)
                else:
                    self._file.close()  # Each read opens it again.
                yield
        except OSError as error:
            raise unreadable(self.path, error) from error
        except MemoryError:
            raise ReadError(
                f"{self.path}: memory ran out after byte {self.offset}. Allow the process more, or "
                "read a copy that is cut there."
            ) from None
        finally:
            _holding.discard(self)

    def peek(self, count: int) -> bytes:
        """Return up to `count` bytes from `offset`, or none if what precedes them has changed."""
        data = self.read_at(self.offset, count)
        # Checked after the read: a change in between must not pass unseen.
        self.stale |= (
            self.read_at(self.offset - len(self._anchor), len(self._anchor)) != self._anchor
        )
        return b"" if self.stale else data

    def read_at(self, offset: int, count: int) -> bytes:
        is_held = not self._file.closed
        with nullcontext(self._file) if is_held else self.path.open("rb", buffering=0) as file:
            if not is_held and os.fstat(file.fileno()).st_ino != self._inode:
                raise FileNotFoundError("it was replaced during the reading; read it again")
            file.seek(offset)
            return file.read(max(0, min(count, self.size - offset)))

    def consume(self, data: bytes) -> None:
        self.offset += len(data)
        self._anchor = (self._anchor + data[-_ANCHOR_BYTES:])[-_ANCHOR_BYTES:]

    def skip_to(self, offset: int) -> bool:
        if is_ahead := offset >= self.offset:
            self._anchor = self.read_at(max(0, offset - _ANCHOR_BYTES), min(offset, _ANCHOR_BYTES))
            self.offset = self.skipped_to = offset
        return is_ahead

    def warn(self, place: str, problem: str) -> None:
        self.has_faults = True
        if self.skipped_to and place.startswith("line"):
            place += f" after byte {self.skipped_to}"
        if self._warnings_left:
            self._warnings_left -= 1
            more = "" if self._warnings_left else " Further faults in this file are not listed."
            warnings.warn(f"{self.path}, {place}: {problem}.{more}", SteptallyWarning, stacklevel=2)

    def warn_of_tail(self, place: str) -> None:
        """Report an unfinished last record, unless its writer seems to be finishing it."""
        size, changed_ns = stamp(self.path)
        is_recent = time.time() - changed_ns / 1e9 < LIVE_SECONDS
        if size == self.size and not (self._writer_open and is_recent):
            self.warn(
                place,
                "the file ends in an unfinished record or zero bytes, which were left out. "
                "Every whole record was read",
            )

    def too_big(self, place: str) -> ReadError:
        return ReadError(
            f"{self.path}, {place}: a record is over the limit of {MAX_RECORD_BYTES >> 30} GiB. "
            "The file is damaged or is not a log; read a copy that is cut before that place."
        )


def stamp(path: Path) -> tuple[int, int]:
    """Return a file's size and the time of its last change, or zeros if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


def read_head(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: OSError) -> ReadError:
    return ReadError(f"{path} cannot be read: {error.strerror or error}.")
