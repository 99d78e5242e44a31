"""The user's cache directory, in which readers keep what they have worked out.

It is never the truth. Whatever is missing, damaged or cannot be written is worked out again. Some
values are pickled, so nothing is read from a folder that anyone else can enter.
"""

import hashlib
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from fastcrc import crc32

from steptally.errors import SteptallyError
from steptally.formats.cursor import BLOCK_BYTES, LIVE_SECONDS, age_s
from steptally.schema.paths import cache_directory
from steptally.util import source

T = TypeVar("T")
# The offset, size and checksum of one value in a file. A plain tuple loads many times as fast.
Extent = tuple[int, int, int]

# Less is read at once anyway. A file's first block, from which its kind is told, is whole by then.
MIN_BYTES = 2 * BLOCK_BYTES
# Some file systems keep times so coarsely that a second write within this long changes none.
CLOCK_GRAIN_S = 2.0

_DEFAULT_MB = 4096
_SHARE_OF_FREE_SPACE = 0.1
_HEAD = "head"
# This file grows by a byte for each unit that is written, so that nobody need add up the cache.
_TALLY, _TALLY_UNIT_BYTES = "written", 16 << 10
_TRIMMED_SHARE = 0.125  # Of the cap.


class CacheError(Exception):
    """Something in the cache is missing or damaged, or could not be written."""


class Entry:
    """One folder of the cache: a head that is replaced as a whole, and files that never change."""

    def __init__(self, root: Path, key: object) -> None:
        self._root = root
        self._is_writable = True
        name = hashlib.blake2b(ascii((_code_version(), key)).encode(), digest_size=16)
        self._folder = os.path.join(root, name.hexdigest())

    def read_head(self) -> Any:
        """Return None if there is none, or if it is damaged."""
        with suppress(OSError), open(os.path.join(self._folder, _HEAD), "rb") as file:
            checksum, data = file.read(4), file.read()
            if data and checksum == crc32.iscsi(data).to_bytes(4):
                with suppress(OSError):
                    os.utime(self._folder)  # The entries that were used longest ago go first.
                return pickle.loads(data)
        return None

    def write_head(self, value: object) -> None:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.write(_HEAD, crc32.iscsi(data).to_bytes(4) + data)

    def read(self, name: str, extent: Extent, into: Any) -> None:
        """Fill a buffer of the extent's size."""
        offset, size, checksum = extent
        try:
            with open(os.path.join(self._folder, name), "rb", buffering=0) as file:
                file.seek(offset)
                if file.readinto(into) != size or crc32.iscsi(into) != checksum:
                    raise CacheError(name)
        except OSError as error:
            raise CacheError(name) from error

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(os.path.join(self._folder, name))

    def leftovers(self) -> set[str]:
        """Return the files that are too old for another reader to be writing its head for them."""
        with suppress(OSError):
            names = set(source.listing(folder := Path(self._folder)).files) - {_HEAD}
            return {name for name in names if age_s(source.stat(folder / name)) > LIVE_SECONDS}
        return set()

    def give_up(self) -> None:
        """Write no more."""
        self._is_writable = False

    def has_room(self, size: float) -> bool:
        try:
            return self._is_writable and size < _cap(self._root) * (1 - _TRIMMED_SHARE)
        except OSError:
            return False

    def write(self, name: str, data: bytes | bytearray) -> None:
        draft = f"{name}.{os.urandom(8).hex()}"
        try:
            self._make_room(len(data))
            os.makedirs(self._folder, exist_ok=True)
            with open(os.path.join(self._folder, draft), "wb") as file:
                file.write(data)
            os.replace(file.name, os.path.join(self._folder, name))
        except OSError as error:
            self.give_up()
            self.remove([draft])
            raise CacheError(name) from error

    def _make_room(self, size: int) -> None:
        """Whenever a share of the cap has been written, trim the cache to leave that share."""
        cap = _cap(self._root)
        with open(self._root / _TALLY, "ab") as tally:
            tally.write(bytes(1 + size // _TALLY_UNIT_BYTES))
            if tally.tell() * _TALLY_UNIT_BYTES < cap * _TRIMMED_SHARE:
                return
            tally.truncate(0)
        room = cap * (1 - _TRIMMED_SHARE) - size
        folders = [self._root / name for name in source.listing(self._root).folders]
        for folder in sorted(folders, key=lambda each: -source.stat(each).modified_ns):
            room -= sum(source.stat(file).size for file in source.files_below(folder))
            if room < 0:
                shutil.rmtree(folder, ignore_errors=True)


def entry_for(key: object) -> Entry | None:
    """Return None if there is no private place for a cache."""
    user = os.geteuid() if hasattr(os, "geteuid") else None
    root = cache_directory() / f"index-{user or 0}"
    try:
        if not root.exists():
            root.mkdir(0o700, parents=True, exist_ok=True)
        found = root.lstat()
    except OSError:
        return None
    is_private = user is None or (found.st_uid == user and not found.st_mode & 0o077)
    return Entry(root, key) if is_private else None


def remember(key: object, files: Sequence[Path], compute: Callable[[], T]) -> T:
    """Return what `compute` gives, which depends only on `key` and on the content of `files`."""
    stats = list(map(source.stat, files))
    entry = entry_for((key, files)) if sum(stat.size for stat in stats) >= MIN_BYTES else None
    if entry and (head := entry.read_head()) and head[0] == stats:
        remembered: T = head[1]
        return remembered
    is_settled = all(age_s(stat) > CLOCK_GRAIN_S for stat in stats)
    value = compute()
    if entry and is_settled and entry.has_room(0):
        with suppress(CacheError):
            entry.write_head((stats, value))
    return value


def _cap(root: Path) -> float:
    """The cache must never take the space that a run on the same disk needs."""
    text = os.environ.get("STEPTALLY_CACHE_MB") or str(_DEFAULT_MB)
    if not text.strip().isdecimal():
        raise SteptallyError(f"STEPTALLY_CACHE_MB must be a whole number of megabytes: {text!r}")
    return min(int(text) * 1e6, shutil.disk_usage(root).free * _SHARE_OF_FREE_SPACE)


@cache
def _code_version() -> object:
    """Other code may read a file otherwise, and a version number misses an install from git."""
    package = Path(__file__).parents[1]
    folders = (package / name for name in ("analysis", "formats", "reading"))
    files = [file for top in folders for file in source.files_below(top) if file.suffix == ".py"]
    stats = [(stat.size, stat.modified_ns) for stat in map(source.stat, files)]
    return hashlib.blake2b(ascii((sys.version, str(package), stats)).encode()).hexdigest()
