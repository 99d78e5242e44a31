"""Reading mirrors through the readers' seam: below a URL, each looks like the run's directory."""

import os
import re
import threading
import time
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from steptally.errors import MirrorError, ReadError
from steptally.mirror import snapshot
from steptally.mirror.bucket import Bucket, MissingError
from steptally.mirror.snapshot import Piece, Snapshot
from steptally.schema.layout import PULSE
from steptally.schema.mirror import FOLDER
from steptally.schema.mirror_state import STATE_FILE, MirrorState
from steptally.util import source
from steptally.util.source import Listing, Stat

FRESH_S = 2.0  # How long an answer from the bucket is used.
_HELD_PIECES = 48

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # Before Python 3.12, `Path` itself cannot be subclassed.


class UrlPath(_Path):
    """Shown as `s3://bucket/a`. To `os.path` it is `/s3:/bucket/a`, which no `cd` changes."""

    def __fspath__(self) -> str:
        return super().__str__()

    # Newer Pythons compare paths as they are shown, and this must equal its plain `Path`.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Path) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(Path(os.fspath(self)))

    def __str__(self) -> str:
        text = super().__str__()
        if found := re.fullmatch(r"/(\w+):/(.*)", text.replace(os.sep, "/"), re.DOTALL):
            return f"{found[1]}://{'/' * (found[1] == 'file')}{found[2]}"
        return text


def mount(url: str) -> Path:
    """Return the path at which a URL is read. What was known of it is looked up again."""
    scheme, _, rest = url.partition("://")
    top = path = UrlPath(f"/{scheme}:/{rest}")
    for above in [path, *path.parents][:-2]:  # The URL may be of a stream, or of one log.
        try:
            if snapshot.head_numbers(Bucket(str(above))):
                top = above
                break
        except MirrorError as error:
            if above == path:
                raise ReadError(f"{error}.") from None
            break  # Credentials often cover only a prefix.
    for other, mounted in list(source.MOUNTS.items()):
        if isinstance(mounted, _Mirrors) and top.is_relative_to(other):
            mounted.expire()
    if top not in source.MOUNTS:
        source.MOUNTS[top] = _Mirrors(top)
    return path


class _Prefix:
    """One look at a folder of the bucket: its subfolders, and the files of any mirror there."""

    def __init__(self, url: str, earlier: "_Prefix | None") -> None:
        bucket = Bucket(url)
        self.folders = set(bucket.list()[1])
        self.snapshot: Snapshot | None = None
        self.listings: dict[str, tuple[set[str], set[str]]] = {}
        self.small_files: dict[str, bytes] = {}
        if FOLDER in self.folders:
            self.folders.remove(FOLDER)
            self.snapshot = found = snapshot.load(bucket, earlier.snapshot if earlier else None)
            if (head := found.head).run:
                state = MirrorState(url, head.period, [], head.uploaded, heard=head.time)
                self.small_files = {PULSE: head.pulse.encode(), STATE_FILE: orjson.dumps(state)}
            for path in (*found.files, *self.small_files):
                is_folder = False
                while path:
                    path, _, name = path.rpartition("/")
                    self.listings.setdefault(path, (set(), set()))[is_folder].add(name)
                    is_folder = True
        self.expires = time.monotonic() + FRESH_S


class _Mirrors:
    """The source for one URL. A failure is a ReadError, since an OSError would pass for no file."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._prefixes: dict[str, _Prefix] = {}
        self._locks: dict[str, threading.Lock] = {}  # A slow folder holds up no other.

    def expire(self) -> None:
        for prefix in list(self._prefixes.values()):
            prefix.expires = 0.0

    def list(self, folder: Path) -> Listing:
        files, folders = set[str](), set[str]()
        for prefix, rest in self._along(folder):
            own_files, own_folders = prefix.listings.get(rest, ((), ()))
            files.update(own_files)
            folders.update(own_folders, () if rest else prefix.folders)
        if not (files or folders):
            raise FileNotFoundError(str(folder))
        return Listing([*files], [*folders])

    def stat(self, path: Path) -> Stat:
        with suppress(FileNotFoundError):
            return self.open(path).stat
        found = self.list(path)
        names = repr([sorted(found.files), sorted(found.folders)])
        return Stat(is_folder=True, version=zlib.crc32(names.encode()))

    def open(self, path: Path) -> "_SmallFile | _File":
        for prefix, rest in self._along(path):
            if prefix.snapshot and rest in prefix.small_files:
                return _SmallFile(prefix.small_files[rest], prefix.snapshot)
            if prefix.snapshot and rest in prefix.snapshot.files:
                return _File(prefix.snapshot, rest)
        raise FileNotFoundError(2, "No such file in the mirror", str(path))

    def _along(self, path: Path) -> Iterator[tuple[_Prefix, str]]:
        """Yield each of the bucket's folders on the way to a path, with the rest of that path."""
        url, parts = str(self._top), path.parts[len(self._top.parts) :]
        while True:
            with self._locks.setdefault(url, threading.Lock()), _reading():
                prefix = self._prefixes.get(url)
                if prefix is None or time.monotonic() > prefix.expires:
                    prefix = self._prefixes[url] = _Prefix(url, prefix)
            yield prefix, "/".join(parts)
            if not parts or parts[0] not in prefix.folders:
                return
            url, parts = f"{url}/{parts[0]}", parts[1:]


class _SmallFile:
    def __init__(self, content: bytes, found: Snapshot) -> None:
        self._content = content
        self.stat = Stat(True, False, len(content), int(found.head.time * 1e9), identity=-1)

    def read(self, offset: int, count: int) -> bytes:
        return self._content[offset : offset + count]

    def close(self) -> None:
        pass


class _File:
    """A file as of one commit. If its packs are joined meanwhile, it follows them."""

    def __init__(self, found: Snapshot, name: str) -> None:
        self._snapshot, self._name = found, name
        self._ends: list[int] = []
        self.stat = self._stat_in(found)

    def read(self, offset: int, count: int) -> bytes:
        end, parts = min(offset + count, self.stat.size), []
        with _reading():
            while offset < end:
                parts.append(self._read_some(offset, end))
                offset += len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        pass

    def _read_some(self, offset: int, end: int) -> bytes:
        found = self._snapshot
        pieces = found.files[self._name].pieces
        self._ends = self._ends or list(accumulate(piece.size for piece in pieces))
        index = bisect_right(self._ends, offset)
        start = self._ends[index] - pieces[index].size
        try:
            return _content(found.bucket.url, pieces[index])[offset - start : end - start]
        except MissingError:
            if (newer := snapshot.load(found.bucket, found)) is found:
                raise
        if self._stat_in(newer).identity != self.stat.identity:
            raise FileNotFoundError("it was replaced during the reading; read it again")
        self._snapshot, self._ends = newer, []
        return b""

    def _stat_in(self, found: Snapshot) -> Stat:
        if (file := found.files.get(self._name)) is None:
            return Stat()
        identity = zlib.crc32(str(found.head.run).encode()) << 31 | file.born
        return Stat(True, False, file.size, file.modified_ns, identity)


@lru_cache(maxsize=_HELD_PIECES)
def _content(url: str, piece: Piece) -> bytes:
    return snapshot.read_piece(Bucket(url), piece)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except MirrorError as error:
        raise ReadError(f"{error}.") from None
