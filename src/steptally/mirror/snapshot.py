"""The format of a mirror's objects, and loading them. docs/reference/formats.md has an overview.

A file is a list of *pieces*, which lie in *packs*. A *table* says how files have changed. A *head*
is one commit: it names a few tables, and holds the newest changes itself.

    heads/000000000042    a head. The highest number is the mirror's state
    data/17-5-0           a pack: the fifth object of claim 17, joined 0 times
    data/17-6-t           a table

A pack is a series of zstd frames with checksums, one for each piece. A head or a table is JSON in
one such frame. A head has the fields of `Head`. A table maps each path in the run to null, which
removes the file, or to a `Change`. `Change` and `Piece` are stored as lists of their fields.

A path that leaves the run, or names a lock or a rewind's plan, makes its object count as damaged.
No object is named after a file, so a store's limit on names bounds only the URL.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import orjson
from fastcrc import crc32

from steptally.errors import MirrorError
from steptally.mirror.bucket import Bucket, MissingError
from steptally.mirror.contents import check_name
from steptally.schema.mirror import FOLDER

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMAT = 1
HEADS, DATA = f"{FOLDER}/heads", f"{FOLDER}/data"
PIECE_BYTES = 1 << 20
# The claim that made it, a serial number, and `t` for a table or how often a pack was joined.
DATA_NAME = re.compile(r"(\d+)-\d+-(t|\d+)")
TRIES = 8  # Of a read, during which a live writer may replace the objects that it needs.

_MAX_JSON_BYTES = 1 << 30
_ZSTD: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class Piece(NamedTuple):
    """Up to a megabyte of a file, as one zstd frame at `offset` in a pack."""

    pack: str
    offset: int
    length: int
    size: int  # Unpacked, as is what the checksum covers.
    checksum: int  # CRC-32C.


class Change(NamedTuple):
    """A file keeps its first `kept` pieces, and goes on with `pieces`."""

    kept: int
    pieces: list[Piece]
    born: int  # The commit since which it has only been appended to.
    modified_ns: int


Changes = dict[str, Change | None]  # By path in the run. None removes a file.


@dataclass
class File:
    pieces: list[Piece] = field(default_factory=list)
    size: int = 0
    born: int = 0
    modified_ns: int = 0


@dataclass(frozen=True)
class Head:
    """One commit. Its files are the result of each of its `tables` in order, and then `changes`."""

    format: int = FORMAT  # A newer one is refused.
    number: int = 0  # The same as in the object's name.
    claim: int = 0  # The commit with which the present writer took over.
    claimant: str = ""  # That writer's attempt.
    writer: str = ""  # The attempt whose files these are.
    run: str | None = None  # The manifest's `id`. It is None until the first upload.
    continues: str | None = None  # As in the manifest.
    rewinds: int = 0  # The highest number in `.steptally/rewound/`.
    is_closed: bool = False  # Whether this is the upload of a close.
    period: float = 0.0  # The writer's `mirror_period`.
    time: float = 0.0  # When it was committed.
    uploaded: float = 0.0  # When the files were looked at.
    pulse: str = ""  # The text of `.steptally/pulse`.
    tables: list[str] = field(default_factory=list)
    changes: Changes = field(default_factory=dict)


class Snapshot:
    """The files as of one commit. A bucket with no commit gives an empty one, whose number is 0."""

    def __init__(self, bucket: Bucket, head: Head, tables: dict[str, Changes]) -> None:
        self.bucket = bucket
        self.head = head
        self.tables = tables
        self.files: dict[str, File] = {}
        self.used_bytes: Counter[str] = Counter()  # Of each pack.
        self.users: dict[str, set[str]] = defaultdict(set)  # The files that have been in each.
        for changes in (*tables.values(), head.changes):
            self.apply(changes)

    def apply(self, changes: Changes) -> set[str]:
        """Change the files, and return the packs that none needs any more."""
        left = set()
        for name, change in changes.items():
            file = self.files.setdefault(name, File())
            kept, added = (change.kept, change.pieces) if change else (0, [])
            for piece in file.pieces[kept:]:
                self.used_bytes[piece.pack] -= piece.length
                file.size -= piece.size
                left.add(piece.pack)
            for piece in added:
                self.used_bytes[piece.pack] += piece.length
                file.size += piece.size
                self.users[piece.pack].add(name)
            file.pieces[kept:] = added
            if change:
                file.born, file.modified_ns = change.born, change.modified_ns
            else:
                del self.files[name]
        unused = {pack for pack in left if not self.used_bytes[pack]}
        for pack in unused:
            del self.used_bytes[pack], self.users[pack]
        return unused


def read_piece(bucket: Bucket, piece: Piece, pack: bytes | None = None) -> bytes:
    """Return a piece's content, from the bucket unless its whole `pack` is given."""
    name = f"{DATA}/{piece.pack}"
    if pack is None:
        frame = bucket.get(name, piece.offset, piece.length)
    else:
        frame = pack[piece.offset : piece.offset + piece.length]
    with _checking(bucket, name):
        content = _unpack(frame, PIECE_BYTES)
        if (len(content), crc32.iscsi(content)) != (piece.size, piece.checksum):
            raise ValueError("a checksum is wrong")
    return content


def head_name(number: int) -> str:
    return f"{HEADS}/{number:012d}"


def head_numbers(bucket: Bucket) -> list[int]:
    return sorted(int(name) for name in bucket.list(HEADS)[0] if re.fullmatch("[0-9]{12}", name))


def load(bucket: Bucket, earlier: Snapshot | None = None) -> Snapshot:
    """Return the newest snapshot. What an `earlier` one has is not fetched again."""
    known, tries_left = earlier.tables if earlier else {}, TRIES
    while numbers := head_numbers(bucket):
        try:
            with _checking(bucket, name := head_name(numbers[-1])):
                head = _parse_head(bucket, _get_json(bucket, name), numbers[-1])
            if earlier and head.run != earlier.head.run:  # The prefix was emptied and used again.
                known = {}
            elif earlier and head == earlier.head:
                return earlier
            tables = {}
            for table in head.tables:
                with _checking(bucket, name := f"{DATA}/{table}"):
                    tables[table] = known.get(table) or _parse_changes(_get_json(bucket, name))
            return Snapshot(bucket, head, tables)
        except MissingError:
            if not (tries_left := tries_left - 1):
                raise
    return Snapshot(bucket, Head(), {})


def combine(older: Changes, newer: Changes) -> Changes:
    """Return the changes that do what these two do in turn."""
    both = older | newer
    for name, change in newer.items():
        if change and (before := older.get(name)) and change.kept > before.kept:
            pieces = before.pieces[: change.kept - before.kept] + change.pieces
            both[name] = change._replace(kept=before.kept, pieces=pieces)
    return both


def pack_frame(content: bytes) -> bytes:
    return zstd.compress(content, options=_ZSTD)


def encode(value: Head | Changes) -> bytes:
    return pack_frame(orjson.dumps(value, default=list))


def _unpack(frame: bytes, most_bytes: int) -> bytes:
    unpacker = zstd.ZstdDecompressor()
    content = unpacker.decompress(frame, most_bytes + 1)
    if not unpacker.eof:
        raise ValueError("its frame does not end")
    return content


def _get_json(bucket: Bucket, name: str) -> Any:
    return orjson.loads(_unpack(bucket.get(name), _MAX_JSON_BYTES))


def _parse_head(bucket: Bucket, stored: Any, number: int) -> Head:
    if stored["format"] > FORMAT:
        raise MirrorError(
            f"{bucket.url} has mirror format {stored['format']}, and this steptally knows up to "
            f"{FORMAT}; upgrade it"
        )
    stored["changes"] = _parse_changes(stored["changes"])
    head = Head(**{each.name: stored[each.name] for each in fields(Head)})
    if head.number != number or not all(map(DATA_NAME.fullmatch, head.tables)):
        raise ValueError("it names the wrong objects")
    return head


def _parse_changes(stored: Any) -> Changes:
    changes: Changes = {}
    for name, change in stored.items():
        changes[check_name(name)] = None
        if change is not None:
            kept, rows, born, modified_ns = change
            pieces = [Piece(*row) for row in rows]
            if not all(DATA_NAME.fullmatch(piece.pack) for piece in pieces):
                raise ValueError("it names the wrong objects")
            changes[name] = Change(kept, pieces, born, modified_ns)
    return changes


@contextmanager
def _checking(bucket: Bucket, name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, zstd.ZstdError) as error:
        raise MirrorError(f"{bucket.url}/{name} is damaged ({error})") from None
