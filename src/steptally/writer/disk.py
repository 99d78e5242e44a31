"""Blocking file operations. Every change to a disk goes through here."""

import errno
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

CHUNK_BYTES = 1 << 20


class File(io.FileIO):
    """An unbuffered file, created if need be, whose `write` takes all the bytes or raises."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        super().__init__(
            path, "r+", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, mode)
        )

    def write(self, data: Any) -> int:
        if self.tell() > os.fstat(self.fileno()).st_size:  # Writing there would leave a hole.
            raise OSError(errno.ESTALE, "it was cut short by something else", self.name)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self.fileno(), rest) :]
        return len(data)

    def cut(self, size: int) -> None:
        os.ftruncate(self.fileno(), size)

    def sync(self) -> None:
        os.fsync(self.fileno())

    def write_again(self, start: int, end: int) -> None:
        """After a failed fsync the system calls the pages clean; only a new write is believed."""
        position = self.tell()
        for offset in range(start, end, CHUNK_BYTES):
            self.seek(offset)
            data = self.read(min(CHUNK_BYTES, end - offset))
            self.seek(offset)
            self.write(data)
        self.seek(position)


def read_range(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    while start < end and (data := file.read(min(CHUNK_BYTES, end - start))):
        start += len(data)
        yield data


def temporary_for(path: Path) -> Path:
    return path.with_name(f".{path.name[-60:]}.tmp")


def write_whole(
    path: Path, chunks: Iterable[bytes], *, durable: bool = True, mode: int | None = None
) -> None:
    """Create or replace a file, so that it is never seen in part."""
    temporary = temporary_for(path)
    try:
        with File(temporary) as file:
            file.cut(0)
            if mode is not None:
                os.chmod(temporary, mode)
            for chunk in chunks:
                file.write(chunk)
            if durable:
                file.sync()
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if durable:
        sync_path(path.parent)


def sync_path(path: Path, *, write_again: bool = False) -> None:
    """Fsync a file or a directory, if it is still there."""
    if write_again and path.is_file():
        with File(path) as file:
            file.write_again(0, path.stat().st_size)
    try:
        fd = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):  # Windows cannot open a directory.
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF):  # Some mounts cannot sync these.
            raise
    finally:
        os.close(fd)


def make_directories(path: Path) -> None:
    os.makedirs(path, exist_ok=True)


def move(source: Path, target: Path) -> None:
    """Rename `source`, unless an earlier attempt already has."""
    if source.exists():
        make_directories(target.parent)
        os.replace(source, target)
        sync_path(target.parent)
