"""A place in a file that may grow, shrink or be replaced, and the reports about that file."""

import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fastcrc import crc32

from steptally.errors import ReadError, SteptallyWarning
from steptally.util import source

BLOCK_BYTES = 128 << 10
MAX_RECORD_BYTES = 1 << 30
LIVE_SECONDS = 60

_ANCHOR_BYTES = 512
_MAX_FAULTS = 5
# Shards are read side by side, and there may be more of them than a process can have open.
_MAX_HELD_FILES = 32
_held: dict["Cursor", source.Handle] = {}


class Cursor:
    """Reads one file from front to back, over any number of opens, and notices if it is rewritten.

    Everything before `offset` has been consumed. `stale` means that those bytes have changed.
    """

    def __init__(self, path: Path, *, writer_open: bool = False, quiet: bool = False) -> None:
        self.path = path
        self.writer_open = writer_open
        self.offset = 0
        self.checksum = 0  # Of the bytes that were consumed.
        self.size = 0
        self.identity: int | None = None
        self.stale = False
        self.faults: list[str] = []
        self.skipped_to = 0
        self._quiet = quiet
        self._anchor = b""

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold one file at one size, so that a read is consistent and ends while others write."""
        try:
            with closing(source.open_file(self.path)) as file:
                self.size, identity = file.stat.size, file.stat.identity
                self.stale |= self.identity not in (None, identity) or self.size < self.offset
                self.identity = identity
                _held[self] = file
                self.peek(0)
                if len(_held) > _MAX_HELD_FILES:
                    _held.pop(self).close()  # Each read opens it again.
                yield
        except OSError as error:
            raise unreadable(self.path, error) from error
        except MemoryError:
            raise ReadError(
                f"{self.path}: memory ran out after byte {self.offset}. Allow the process more, or "
                "read a copy that is cut there."
            ) from None
        finally:
            _held.pop(self, None)

    def peek(self, count: int) -> bytes:
        """Return up to `count` bytes from `offset`, or none if what precedes them has changed."""
        data = self.read_at(self.offset, count)
        # Checked after the read: a change in between must not pass unseen.
        self.stale |= (
            self.read_at(self.offset - len(self._anchor), len(self._anchor)) != self._anchor
        )
        return b"" if self.stale else data

    def read_at(self, offset: int, count: int) -> bytes:
        if (count := min(count, self.size - offset)) <= 0:
            return b""
        if file := _held.get(self):
            return file.read(offset, count)
        with closing(source.open_file(self.path)) as file:
            if file.stat.identity != self.identity:
                raise FileNotFoundError("it was replaced during the reading; read it again")
            return file.read(offset, count)

    def consume(self, data: bytes) -> None:
        self.offset += len(data)
        self.checksum = crc32.iscsi(data, self.checksum)
        self._anchor = (self._anchor + data[-_ANCHOR_BYTES:])[-_ANCHOR_BYTES:]

    def pass_over(self, count: int) -> None:
        """Consume damage, which must count in the checksum too."""
        end = self.offset + count
        while data := self.read_at(self.offset, min(BLOCK_BYTES, end - self.offset)):
            self.consume(data)

    def is_unchanged_from(self, offset: int, checksum: int) -> bool:
        """Read what was consumed again, from where `checksum` was this cursor's, and compare."""
        for start in range(offset, self.offset, BLOCK_BYTES):
            data = self.read_at(start, min(BLOCK_BYTES, self.offset - start))
            checksum = crc32.iscsi(data, checksum)
        return checksum == self.checksum and not self.stale

    def skip_to(self, offset: int) -> bool:
        if is_ahead := offset >= self.offset:
            self._anchor = self.read_at(max(0, offset - _ANCHOR_BYTES), min(offset, _ANCHOR_BYTES))
            self.offset = self.skipped_to = offset
        return is_ahead

    def warn(self, place: str, problem: str) -> None:
        if self.skipped_to and place.startswith("line"):
            place += f" after byte {self.skipped_to}"
        if room := _MAX_FAULTS - len(self.faults):
            more = "" if room > 1 else " Further faults in this file are not listed."
            self.faults.append(f"{self.path}, {place}: {problem}.{more}")
            if not self._quiet:
                warnings.warn(self.faults[-1], SteptallyWarning, stacklevel=2)

    def warn_of_tail(self, place: str) -> None:
        """Report an unfinished last record, unless its writer seems to be finishing it."""
        now = source.stat(self.path)
        if now.size == self.size and not (self.writer_open and age_s(now) < LIVE_SECONDS):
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


def age_s(stat: source.Stat) -> float:
    return time.time() - stat.modified_ns / 1e9


def read_head(path: Path, count: int) -> bytes:
    try:
        return source.read_bytes(path, count)
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: OSError) -> ReadError:
    return ReadError(f"{path} cannot be read: {error.strerror or error}.")
