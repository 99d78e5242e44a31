"""The one seam between the readers and where runs are kept: list, stat, and read a range.

The local disk is the default. Any other source is mounted at a path, and serves all below it.
"""

import os
import re
import stat as modes
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, Protocol


class Stat(NamedTuple):
    """Two that are equal describe the same content. All fields are false for a missing path."""

    is_file: bool = False
    is_folder: bool = False
    size: int = 0
    modified_ns: int = 0
    # It stays while a file is appended to, and changes when the file is replaced.
    identity: int = 0
    # Anything else that a write changes, since a program can set the time back.
    version: int = 0


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]


class Handle(Protocol):
    """An open file, which stays the same file if its name is given to another."""

    stat: Stat

    def read(self, offset: int, count: int) -> bytes: ...
    def close(self) -> None: ...


class Source(Protocol):
    """Each method raises OSError as the local disk would."""

    def list(self, folder: Path) -> Listing: ...
    def stat(self, path: Path) -> Stat: ...
    def open(self, path: Path) -> Handle: ...


class _LocalDisk:
    def list(self, folder: Path) -> Listing:
        with os.scandir(folder) as scan:
            # A link that leads nowhere, or to itself, is neither a file nor a folder.
            found = [entry for entry in scan if not entry.is_symlink() or os.path.exists(entry)]
        return Listing(
            [e.name for e in found if e.is_file()], [e.name for e in found if e.is_dir()]
        )

    def stat(self, path: Path) -> Stat:
        return _as_stat(os.stat(path))

    def open(self, path: Path) -> Handle:
        return _LocalFile(path)


class _LocalFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self.stat = _as_stat(os.fstat(self._file.fileno()))

    def read(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(count)

    def close(self) -> None:
        self._file.close()


MOUNTS: dict[Path, Source] = {}
_LOCAL_DISK = _LocalDisk()


def source_of(path: Path) -> Source:
    return next((MOUNTS[top] for top in [*MOUNTS] if path.is_relative_to(top)), _LOCAL_DISK)


def is_mounted(path: Path) -> bool:
    return source_of(path) is not _LOCAL_DISK


def listing(folder: Path) -> Listing:
    """Return the names in natural order, and none if there is no such folder."""
    try:
        found = source_of(folder).list(folder)
    except (FileNotFoundError, NotADirectoryError):
        return Listing([], [])
    return Listing(*(sorted(names, key=natural_order) for names in found))


def stat(path: Path) -> Stat:
    try:
        return source_of(path).stat(path)
    except (OSError, ValueError):
        return Stat()


def open_file(path: Path) -> Handle:
    return source_of(path).open(path)


def read_bytes(path: Path, count: int | None = None) -> bytes:
    """Return the first `count` bytes of a file, or all."""
    with closing(open_file(path)) as file:
        return file.read(0, file.stat.size if count is None else count)


def files_below(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth. A link to a folder is not followed, since it may loop."""
    files, folders = listing(folder)
    yield from (folder / name for name in files)
    for child in (folder / name for name in folders if not os.path.islink(folder / name)):
        yield from files_below(child)


def is_forbidden(folder: Path) -> bool:
    """Say whether we lack the permission to look inside."""
    return not is_mounted(folder) and not os.access(folder, os.R_OK | os.X_OK)


def natural_order(name: str) -> list[str | int]:
    """A key for sorting that puts `rank2` before `rank10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


class SourcePath(NamedTuple):
    """A path that is read through the seam, for the records that the writer reads too."""

    path: Path

    def __truediv__(self, name: str) -> "SourcePath":
        return SourcePath(self.path / name)

    def __str__(self) -> str:
        return str(self.path)

    def read_bytes(self) -> bytes:
        return read_bytes(self.path)


def _as_stat(found: os.stat_result) -> Stat:
    is_file, is_folder = modes.S_ISREG(found.st_mode), modes.S_ISDIR(found.st_mode)
    # A folder's time can be too coarse to show a new child, which its count of links does show.
    version = found.st_ctime_ns + found.st_nlink
    return Stat(is_file, is_folder, found.st_size, found.st_mtime_ns, found.st_ino, version)
