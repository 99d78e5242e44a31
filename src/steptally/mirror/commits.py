"""Writing to a mirror: claiming it, committing, and keeping its objects few.

A commit creates the head after the writer's own last one. A later writer's *claim* takes exactly
that number and is never deleted, so the earlier one can commit nothing more, whenever it wakes.

A change must keep these rules:

- A claim is never deleted. Otherwise a writer that had slept would find its next number free again.
- A claim counts only if a listing then shows no higher head. It may have taken a number that a live
  writer has already used and deleted.
- A failed put of a head is repeated, with the same bytes, before any other commit. Otherwise a lost
  reply would be mistaken for a takeover, or that commit's packs for garbage.
- A pack is deleted only after a commit that does not name it, and a reader that misses a pack loads
  the newer head. Otherwise joining packs would break live readers.

Sixteen small packs of one level are joined into one of the next, and a table is merged with those
of about its size. So each level has at most 15 small packs, and a byte is uploaded more than three
times only if the uploads are tiny.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from fastcrc import crc32

from steptally.errors import MirrorError
from steptally.mirror import snapshot
from steptally.mirror.bucket import MissingError
from steptally.mirror.snapshot import DATA, DATA_NAME, Change, Changes, Head, Piece, Snapshot

PACK_BYTES = 4 << 20  # It must fit obstore's 30 s for a request, on a slow line too.
SMALL_PACK_BYTES = 2 << 20
# So many small packs are joined at once. Fewer would upload the same bytes more often.
JOINED_AT_ONCE = 16
MAX_HEAD_PIECES = 48  # More go to a table, since every commit repeats what its head holds.


class LostMirrorError(MirrorError):
    """This writer can never upload again."""


class Committer:
    """The one writer of a mirror. After any failure, its next call goes on correctly."""

    def __init__(self, base: Snapshot, on_pack: Callable[[], None]) -> None:
        self.snapshot = base
        self._bucket = base.bucket
        self._on_pack = on_pack
        self._serials = count(1)
        self._pack, self._pack_name = bytearray(), ""
        self._packed: dict[object, Piece] = {}  # In the open pack.
        self._sent: dict[object, Piece] = {}  # Uploaded, and not yet committed.
        self._uncommitted: set[str] = set()
        self._garbage: set[str] = set()
        # A commit whose put has failed may still have landed, so it is repeated before any other.
        self._unsettled: tuple[Head, Changes, dict[str, Changes]] | None = None

    def claim(self, attempt: str, check: Callable[[Head], None]) -> None:
        """Take the mirror from any other writer, unless `check` refuses its newest head."""
        for _ in range(8 * snapshot.TRIES):
            base = self.snapshot = snapshot.load(self._bucket, self.snapshot)
            check(base.head)
            number = base.head.number + 1
            head = replace(base.head, number=number, claim=number, claimant=attempt)
            # The number may be free only because a live writer is past it, and has deleted it.
            if (
                self._create(head)
                and (numbers := snapshot.head_numbers(self._bucket))[-1] == number
            ):
                break
        else:
            raise MirrorError(f"{self._bucket.url} could not be taken from its busy writer")
        # Google's store keeps the condition, and throttles a second put to a name within a second.
        is_known = self._bucket.url.startswith("gs://")
        if not is_known and self._bucket.create(snapshot.head_name(number), snapshot.encode(head)):
            raise MirrorError(
                f"{self._bucket.url} ignores the condition of a create-only put, so two writers "
                "could spoil a run there"
            )
        self._garbage |= {snapshot.head_name(n) for n in numbers if base.head.claim < n < number}
        base.head = head

    def add(self, name: str, offset: int, content: bytes, level: int = 0) -> Piece:
        """Put part of a file in a pack, unless a try that failed later has uploaded it."""
        key = name, offset, len(content), crc32.iscsi(content)
        if sent := self._sent.get(key) or self._packed.get(key):
            return sent
        if len(self._pack) >= PACK_BYTES:
            self._send_pack()
            self._on_pack()
        if not self._pack:
            self._pack_name = self._new_name(level)
        frame = snapshot.pack_frame(content)
        piece = self._packed[key] = Piece(self._pack_name, len(self._pack), len(frame), *key[2:])
        self._pack += frame
        return piece

    def commit(self, changes: Changes, **fields: Any) -> None:
        """Make these changes to the files, and these to the head."""
        self._send_pack()
        tables = dict(self.snapshot.tables)
        newest = snapshot.combine(self.snapshot.head.changes, changes)
        if _weight(newest) > MAX_HEAD_PIECES:
            # Each table stays over twice the size of the next, so they are few.
            while tables and _weight(tables[next(reversed(tables))]) <= 2 * _weight(newest):
                newest = snapshot.combine(tables.popitem()[1], newest)
            if not tables:
                newest = {name: change for name, change in newest.items() if change}
            self._put(name := self._new_name("t"), snapshot.encode(newest))
            tables[name], newest = newest, {}
        self._advance(changes, tables, changes_held=newest, **fields)
        self._garbage |= {f"{DATA}/{name}" for name in self._uncommitted}
        self._sent, self._uncommitted = {}, set()

    def beat(self) -> None:
        """Commit only a sign of life, in the middle of a long upload."""
        self._advance({}, self.snapshot.tables, self.snapshot.head.changes)

    def settle(self) -> None:
        if self._unsettled is None:
            return
        (head, changes, tables), now = self._unsettled, self.snapshot
        if not self._create(head):
            raise fenced(self._bucket.url)
        unused = now.apply(changes) | (now.tables.keys() - tables.keys())
        self._garbage |= {f"{DATA}/{name}" for name in unused}
        # The last but one stays, so that a listing which meets this commit still finds a head.
        if head.number - 2 > head.claim:
            self._garbage.add(snapshot.head_name(head.number - 2))
        now.head, now.tables, self._unsettled = head, tables, None
        # What is committed is freed by later commits alone, and is not there to be used again.
        used = {piece.pack for change in changes.values() if change for piece in change.pieces}
        self._uncommitted -= used | tables.keys()
        self._sent = {key: piece for key, piece in self._sent.items() if piece.pack not in used}

    def join_small_packs(self) -> None:
        """Join packs of one level into one of the next, which leaves out what no file needs."""
        self.settle()
        levels = defaultdict(list)
        for pack, used_bytes in self.snapshot.used_bytes.items():
            level = int(pack.rpartition("-")[2])
            # Bytes that have gone up three times go up again only if their pack is still tiny.
            if used_bytes < SMALL_PACK_BYTES // (1 if level < 2 else JOINED_AT_ONCE):
                levels[level].append(pack)
        for level, packs in sorted(levels.items()):
            if len(packs) >= JOINED_AT_ONCE:
                self._join(packs[:JOINED_AT_ONCE], level + 1)
                return self.join_small_packs()
        return None

    def find_leftovers(self) -> None:
        """Note what earlier writers uploaded and never committed, or did not get to delete."""
        now = self.snapshot
        for name in set(self._bucket.list(DATA)[0]) - now.used_bytes.keys() - now.tables.keys():
            if (ours := DATA_NAME.fullmatch(name)) and int(ours[1]) < now.head.claim:
                self._garbage.add(f"{DATA}/{name}")

    def delete_garbage(self) -> None:
        def delete(name: str) -> None:
            self._bucket.delete(name)
            self._garbage.discard(name)

        self._bucket.each(delete, sorted(self._garbage))

    def _join(self, packs: list[str], level: int) -> None:
        now, fetched = self.snapshot, dict[str, bytes]()
        self._bucket.each(lambda p: fetched.update({p: self._bucket.get(f"{DATA}/{p}")}), packs)
        changes: Changes = {}
        for name in sorted({name for pack in packs for name in now.users[pack]} & now.files.keys()):
            file = now.files[name]
            kept = next((i for i, piece in enumerate(file.pieces) if piece.pack in fetched), None)
            if kept is None:
                continue
            pieces, joined = [], bytearray()
            offset = file.size - sum(piece.size for piece in file.pieces[kept:])
            for piece in [*file.pieces[kept:], None]:
                moves = piece is not None and piece.pack in fetched
                is_full = piece is not None and len(joined) + piece.size > snapshot.PIECE_BYTES
                if joined and (is_full or not moves):
                    pieces.append(self.add(name, offset - len(joined), bytes(joined), level))
                    joined.clear()
                if piece and moves:
                    joined += snapshot.read_piece(self._bucket, piece, fetched[piece.pack])
                elif piece:
                    pieces.append(piece)
                offset += piece.size if piece else 0
            changes[name] = Change(kept, pieces, file.born, file.modified_ns)
        self.commit(changes)

    def _advance(
        self, changes: Changes, tables: dict[str, Changes], changes_held: Changes, **fields: Any
    ) -> None:
        last = self.snapshot.head
        head = replace(last, number=last.number + 1, time=time.time(), **fields)
        self._unsettled = replace(head, tables=list(tables), changes=changes_held), changes, tables
        self.settle()

    def _create(self, head: Head) -> bool:
        """Say whether that head is ours. If it was there already, a reply may have been lost."""
        name, content = snapshot.head_name(head.number), snapshot.encode(head)
        return self._bucket.create(name, content) or self._has(name, content)

    def _has(self, name: str, content: bytes) -> bool:
        try:
            return self._bucket.get(name) == content
        except MissingError:  # It was deleted since, or S3 has refused both of two racing puts.
            return self._bucket.create(name, content) or self._bucket.get(name) == content

    def _is_overtaken(self) -> bool:
        with suppress(MirrorError):  # Under some policies, S3 calls a missing object forbidden.
            return bool(self._bucket.get(snapshot.head_name(self.snapshot.head.number + 1)))
        return False

    def _new_name(self, level: int | str) -> str:
        return f"{self.snapshot.head.claim}-{next(self._serials)}-{level}"

    def _send_pack(self) -> None:
        pack, packed, self._pack, self._packed = self._pack, self._packed, bytearray(), {}
        if pack:
            self._put(self._pack_name, bytes(pack))
            self._sent |= packed

    def _put(self, name: str, content: bytes) -> None:
        if self._is_overtaken():  # The commit would fail too, but leave this object behind.
            raise fenced(self._bucket.url)
        self._uncommitted.add(name)  # First: a put that fails may land all the same.
        path = f"{DATA}/{name}"
        if not (self._bucket.create(path, content) or self._has(path, content)):
            raise MirrorError(f"{self._bucket.url}/{path} was made by something else")


def fenced(url: str) -> LostMirrorError:
    return LostMirrorError(f"{url} has been taken over by a later open of this run")


def _weight(changes: Changes) -> int:
    return sum(len(change.pieces) + 1 if change else 1 for change in changes.values())
