"""The one seam to the disk: every operation on a run's files is a call of `os` or `fcntl` here.

A path can come to mean another directory at any instant. So a run's directory is opened once, as an
`Anchor`, and all else is named relative to that. The tests put a faulty or a simulated system in
place of those two modules.
"""

import errno
import io
import os
import posixpath
import stat
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from steptally.util.descriptors import reserve_stdio

if sys.platform != "win32":
    import fcntl

CHUNK_BYTES = 1 << 20

_DESCRIPTORS = "/proc/self/fd"
_UNNAMED = getattr(os, "O_TMPFILE", 0) if os.path.isdir(_DESCRIPTORS) else 0
_BINARY = getattr(os, "O_BINARY", 0)
_READER_WAIT_S = 2.0
# The ways in which network and FUSE mounts say that they do not offer an operation.
_REFUSALS = {errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


class Anchor:
    """An open directory, wherever it is moved. `path` is where it was opened.

    Windows has no descriptor for one, but cannot move a directory whose files are open either.
    """

    def __init__(self, path: Path, fd: int | None) -> None:
        self.path = path
        self.fd = fd
        self._earlier: int | None = None

    @classmethod
    def open(cls, path: Path, *, create: bool = False) -> Self:
        if create:
            HeldPath(cls(Path(path.anchor), None), path.relative_to(path.anchor).as_posix()).mkdir()
        reserve_stdio()
        return cls(path, None if sys.platform == "win32" else os.open(path, os.O_DIRECTORY))

    @property
    def top(self) -> "HeldPath":
        return HeldPath(self, ".")

    def become(self, other: "Anchor") -> None:
        """Take over its directory. Ours stays open, since another thread may be using it."""
        oldest, self._earlier, self.fd, other.fd = self._earlier, self.fd, other.fd, None
        if oldest is not None:
            os.close(oldest)

    def is_deleted(self) -> bool:
        if self.fd is None or sys.platform == "darwin":  # Its count of links never falls to 0.
            return not ((path := self.find()) and path.exists())
        try:
            return os.fstat(self.fd).st_nlink == 0
        except OSError as error:  # As network and FUSE mounts say it.
            if error.errno not in (errno.ESTALE, errno.ENOENT):
                raise
            return True

    def find(self) -> Path | None:
        """Return the directory's path now, or None if it has been deleted."""
        if self.fd is None or self._is_at(self.path):
            return self.path
        with suppress(FileNotFoundError):
            if sys.platform == "darwin":
                found = fcntl.fcntl(self.fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
            else:
                found = os.readlink(f"{_DESCRIPTORS}/{self.fd}")
            if self._is_at(path := Path(os.fsdecode(found))):
                return path
        return None

    def close(self) -> None:
        """Later operations fail, and never reach the descriptor's next owner."""
        for fd in (self._earlier, self.fd):
            if fd is not None and fd >= 0:
                self._earlier, self.fd = None, -1
                os.close(fd)

    def _is_at(self, path: Path) -> bool:
        assert self.fd is not None
        with suppress(FileNotFoundError, NotADirectoryError):
            here, there = os.fstat(self.fd), os.stat(path)
            return (here.st_dev, here.st_ino) == (there.st_dev, there.st_ino)
        return False


class File(io.RawIOBase):
    """An unbuffered file, whose `write` takes all the bytes or raises."""

    def __init__(self, fd: int, name: str) -> None:
        self._fd = fd
        self.name = name

    def fileno(self) -> int:
        return self._fd

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return os.lseek(self._fd, offset, whence)

    def readinto(self, buffer: Any) -> int:
        data = os.read(self._fd, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        done = os.write(self._fd, data)
        while done < len(data):
            done += os.write(self._fd, memoryview(data)[done:])
        return done

    def stat(self) -> os.stat_result:
        return os.fstat(self._fd)

    def cut(self, size: int) -> None:
        os.ftruncate(self._fd, size)

    def set_mode(self, mode: int) -> None:
        """Set the permissions, unless the mount decides them itself."""
        try:
            if sys.platform != "win32":
                os.fchmod(self._fd, mode)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise

    def sync(self) -> None:
        if sys.platform == "darwin":  # Its fsync stops at the drive's cache.
            with suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_FULLFSYNC)
                return
        os.fsync(self._fd)

    def write_again(self, start: int, end: int) -> None:
        """After a failed fsync the system calls the pages clean; only a new write is believed."""
        position = self.tell()
        for offset in range(start, end, CHUNK_BYTES):
            data = bytes_between(self, offset, min(offset + CHUNK_BYTES, end))
            self.seek(offset)
            self.write(data)
        self.seek(position)

    def lock(self, *, waits: bool = False) -> None:
        """Raise BlockingIOError if another holds it, unless this `waits`."""
        if sys.platform == "win32":
            import msvcrt

            try:
                msvcrt.locking(self._fd, msvcrt.LK_LOCK if waits else msvcrt.LK_NBLCK, 1)
            except PermissionError as error:
                raise BlockingIOError from error
        else:
            fcntl.flock(self._fd, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))

    def unlock(self) -> None:
        """Closing is not enough while a child that is being started shares the descriptor."""
        if sys.platform != "win32":
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        super().close()
        if fd >= 0:
            os.close(fd)


class HeldPath:
    """A name below an anchor. As text, it is the path that the user knows."""

    def __init__(self, anchor: Anchor, relative: str) -> None:
        self.anchor = anchor
        self.relative = relative
        # What system calls are given, beside the anchor's descriptor.
        self.os_name = relative if anchor.fd is not None else str(anchor.path / relative)

    def __truediv__(self, name: str) -> "HeldPath":
        return HeldPath(self.anchor, posixpath.normpath(f"{self.relative}/{name}"))

    def __str__(self) -> str:
        return str(self.anchor.path / self.relative)

    @property
    def name(self) -> str:
        return posixpath.basename(self.relative)

    @property
    def parent(self) -> "HeldPath":
        above = ".." if self.relative == "." else posixpath.dirname(self.relative) or "."
        return HeldPath(self.anchor, above)

    # Looking.

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result | None:
        """Return None if nothing is there."""
        try:
            return os.stat(self.os_name, dir_fd=self.anchor.fd, follow_symlinks=follow_symlinks)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self) -> bool:
        return self.stat() is not None

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        found = self.stat(follow_symlinks=follow_symlinks)
        return found is not None and stat.S_ISDIR(found.st_mode)

    def is_behind_a_link(self) -> bool:
        if self.relative == ".":
            return False
        found = self.stat(follow_symlinks=False)
        return bool(found and stat.S_ISLNK(found.st_mode)) or self.parent.is_behind_a_link()

    def resolve(self) -> Path:
        return ((self.anchor.find() or self.anchor.path) / self.relative).resolve()

    def size(self) -> int:
        return found.st_size if (found := self.stat()) else 0

    def names(self) -> list[str]:
        """Return what is in this directory, in order."""
        if self.anchor.fd is None:
            return sorted(os.listdir(self.os_name))
        with self.open_with(os.O_DIRECTORY) as directory:
            return sorted(os.listdir(directory.fileno()))

    def reader(self) -> BinaryIO:
        return io.BufferedReader(self.open_with(os.O_RDONLY), 64 << 10)

    def read_bytes(self) -> bytes:
        with self.reader() as file:
            return file.read()

    # Changing.

    def open(self, *, create: bool = False, mode: int = 0o666) -> File:
        return self.open_with(os.O_RDWR | (os.O_CREAT if create else 0), mode)

    def mkdir(self) -> None:
        """Make the directory and those above it, so that they outlast a power loss."""
        if self.relative != "." and not self.is_dir():
            self.parent.mkdir()
            try:
                os.mkdir(self.os_name, dir_fd=self.anchor.fd)
            except FileExistsError:
                if not self.is_dir():
                    code = errno.ENOTDIR
                    raise NotADirectoryError(code, os.strerror(code), self.os_name) from None
            self.parent.sync()

    def write_whole(
        self,
        chunks: Iterable[bytes],
        *,
        durable: bool = True,
        mode: int | None = None,
        last_check: Callable[[], None] = lambda: None,
    ) -> None:
        """Create or replace the file, so that it is never seen in part.

        Where it can, it is written without a name. A program that copies the directory meanwhile
        would fail on a temporary file that has vanished.
        """
        temporary, first_mode = self.temporary(), 0o666 if mode is None else mode | stat.S_IWUSR

        def fill(file: File, content: Iterable[bytes]) -> None:
            if mode is not None:
                file.set_mode(mode)
            for chunk in content:
                file.write(chunk)
            if durable:
                file.sync()
            last_check()

        def fill_temporary(content: Iterable[bytes]) -> None:
            with temporary.open_with(os.O_RDWR | os.O_CREAT | os.O_TRUNC, first_mode) as file:
                fill(file, content)

        try:
            is_in_place = False
            if (unnamed := self._open_unnamed(first_mode)) is None:
                fill_temporary(chunks)
            else:
                with unnamed:
                    fill(unnamed, chunks)
                    if not (is_in_place := self.link(unnamed)):
                        temporary.unlink()
                        if not temporary.link(unnamed):
                            fill_temporary(read_range(unnamed, 0, unnamed.tell()))
            if not is_in_place:
                temporary.replace(self)
        except BaseException:
            if isinstance(chunks, Generator):  # It may have a file open.
                chunks.close()
            with suppress(OSError):
                temporary.unlink()
            raise
        if durable:
            self.parent.sync()

    def temporary(self) -> "HeldPath":
        return self.parent / f".{self.name[-60:]}.tmp"

    def move(self, target: "HeldPath") -> None:
        """Rename it, unless an earlier attempt already has."""
        if self.exists():
            target.parent.mkdir()
            self.replace(target)

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.os_name, dir_fd=self.anchor.fd)

    def remove_tree(self) -> None:
        if not self.is_dir(follow_symlinks=False):
            return self.unlink()
        for name in self.names():
            (self / name).remove_tree()
        return os.rmdir(self.os_name, dir_fd=self.anchor.fd)

    def sync(self, *, write_again: bool = False) -> None:
        """Fsync a file or a directory, if it is still there."""
        # Windows flushes only what is open for writing, and cannot open a directory.
        writes = (write_again or sys.platform == "win32") and not self.is_dir()
        try:
            file = self.open_with(os.O_RDWR if writes else os.O_RDONLY)
        except (FileNotFoundError, PermissionError):
            return
        with file:
            if write_again and writes:
                file.write_again(0, file.stat().st_size)
            try:
                file.sync()
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EBADF):  # Some mounts cannot sync these.
                    return
                if error.errno in _REFUSALS and self.is_dir():
                    return
                if not write_again:
                    with suppress(OSError):  # At once: a later open would not know of the failure.
                        self.sync(write_again=True)
                raise

    def open_with(self, flags: int, mode: int = 0o666) -> File:
        reserve_stdio()
        return File(os.open(self.os_name, flags | _BINARY, mode, dir_fd=self.anchor.fd), str(self))

    def _open_unnamed(self, mode: int) -> File | None:
        with suppress(OSError):  # Not every file system has them.
            return self.parent.open_with(os.O_RDWR | _UNNAMED, mode) if _UNNAMED else None
        return None

    def link(self, unnamed: File) -> bool:
        """Give it this name, unless that is taken or the mount has no hard links."""
        try:
            os.link(f"{_DESCRIPTORS}/{unnamed.fileno()}", self.os_name, dst_dir_fd=self.anchor.fd)
        except OSError as error:
            if error.errno not in {errno.EEXIST, errno.EXDEV, errno.EMLINK, *_REFUSALS}:
                raise
            return False
        return True

    def replace(self, target: "HeldPath") -> None:
        fd, deadline = self.anchor.fd, time.monotonic() + _READER_WAIT_S
        while True:
            try:
                return os.replace(self.os_name, target.os_name, src_dir_fd=fd, dst_dir_fd=fd)
            except OSError as error:
                if error.errno not in {errno.EXDEV, *_REFUSALS}:
                    raise
                # Windows cannot replace a file while a reader has it open.
                if sys.platform != "win32" or time.monotonic() > deadline:
                    cause = f"the file system refuses to rename, as a run must ({error.strerror})"
                    raise OSError(error.errno, cause, target.os_name) from error
                time.sleep(0.01)


def read_range(file: BinaryIO | File, start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    while start < end and (data := file.read(min(CHUNK_BYTES, end - start))):
        start += len(data)
        yield data


def bytes_between(file: BinaryIO | File, start: int, end: int) -> bytes:
    return b"".join(read_range(file, start, end))
