"""One attempt's uploads: each compares the run's files with the last commit, and commits the rest.

A log goes up to its confirmed end, which is a record's. The logs' ends are taken before the other
files are looked for, so no row is in the bucket before the files that it names. For speed, a
checkpoint looks only at the logs, and at the files that the writer or the journal has named since
the last upload.

A change must keep these rules:

- An open restores, checks the run and its config, claims, and then restores what came meanwhile.
  In another order, a mistaken open would fence a live run, or a checkpoint would be lost.
- Only an attempt's first upload may cut a log or remove a file, and only as far as the open
  did. Otherwise deleting the directory would empty the bucket.
"""

import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

from steptally.errors import MirrorError
from steptally.formats.file import FileChangedError
from steptally.mirror import snapshot
from steptally.mirror.bucket import Bucket
from steptally.mirror.commits import Committer, LostMirrorError, fenced
from steptally.mirror.contents import Contents
from steptally.mirror.restore import (
    is_medium,
    matching_pieces,
    read_state,
    refuse_another_run,
    restore,
    write_state,
)
from steptally.mirror.rewound import read_rewound, write_rewound
from steptally.mirror.snapshot import Change, Changes, File, Head, Snapshot
from steptally.rundir.live import FileEnd
from steptally.rundir.rewind import rewinds_in
from steptally.schema.manifest import read_manifest
from steptally.schema.mirror_state import MirrorState
from steptally.schema.pulse import read_pulse
from steptally.util.disk import HeldPath, bytes_between

_SMALL_BYTES = 64 << 10  # Such a file is read each time: a clock's grain can hide its changes.


class Uploader:
    """Restores a directory at its open, and then keeps its mirror up to date.

    `ends` gives the confirmed end of each log that this attempt writes, by its path in the run.
    """

    def __init__(
        self,
        top: HeldPath,
        url: str,
        period_s: float,
        attempt: str,
        ends: Callable[[], Mapping[str, FileEnd]],
        progress: Callable[[], None],
    ) -> None:
        self.new_paths: set[str] = set()  # Any thread may add files and folders to look at.
        self.state = MirrorState(url, period_s, [attempt], time.time())
        self.is_finished = False
        self._top = top
        self._attempt = attempt
        self._ends = ends
        self._progress = progress
        self._committer: Committer | None = None
        self._is_checked = False  # Whether an upload has compared every file.
        self._has_leftovers = True
        self._journal_offset = 0
        self._lock = threading.Lock()  # A call that nobody waits for any more may still run.

    def open(
        self, mark: Mapping[str, Any] | None, check: Callable[[], None], warn: Callable[[str], None]
    ) -> None:
        """Restore and claim. `check` sees the restored run, and may refuse it before the claim."""

        def refuse(head: Head) -> None:
            refuse_another_run(self._top, self.state.url, head)
            if mark and head.run and mark["run"] not in (head.run, head.continues):
                raise ValueError(
                    f"resume= is a mark of another run than the one in {self.state.url}. Nothing "
                    "was changed; use that run's mirror, or resume by step."
                )

        found = snapshot.load(Bucket(self.state.url))
        self._progress()
        refuse(found.head)
        found = restore(self._top, found, lambda *_: self._progress(), warn)
        check()
        restored, committer = found.head, Committer(found, self._after_pack)
        committer.claim(self._attempt, refuse)
        self._progress()
        if (head := committer.snapshot.head).number > restored.number + 1:  # Its writer was alive.
            restore(self._top, committer.snapshot, lambda *_: self._progress(), lambda _: None)
        self.state.writers.append(head.writer)
        self.state.uploaded = head.uploaded or self.state.uploaded
        write_state(self._top, self.state)
        self._committer = committer

    def note_opened(self) -> None:
        """Call it once the directory is rewound, and before the caller can touch it."""
        assert self._committer
        write_rewound(self._top, self._committer.snapshot.files)

    def upload(self, *, is_thorough: bool, is_last: bool = False) -> None:
        """Commit the files as they are now. Unless thorough, it looks only where it was told to."""
        with self._lock:
            committer = self._committer = self._committer or self._take_back()
            committer.settle()
            taken = [self.new_paths.pop() for _ in range(len(self.new_paths))]
            try:
                self._upload(committer, taken, is_thorough, is_last)
            except BaseException:
                self.new_paths.update(taken)
                raise

    def tidy(self) -> None:
        with self._lock:
            if committer := self._committer:
                committer.join_small_packs()
                if self._has_leftovers:
                    committer.find_leftovers()
                    self._has_leftovers = False
                committer.delete_garbage()

    def note_trouble(self, trouble: str | None) -> None:
        """Write the state for `steptally status`, unless the directory is no longer the source."""
        with self._lock, suppress(OSError):
            self.state.trouble = trouble
            if (stored := read_state(self._top)) and self._attempt in stored.writers:
                self.state.writers = stored.writers
                write_state(self._top, self.state)

    def _take_back(self) -> Committer:
        """Go on after a writer of this attempt that has died. Its late puts are fenced too."""

        def refuse(head: Head) -> None:
            if head.claimant != self._attempt:
                raise fenced(self.state.url)

        committer = Committer(Snapshot(Bucket(self.state.url), Head(), {}), self._after_pack)
        committer.claim(self._attempt, refuse)
        return committer

    def _upload(
        self, committer: Committer, taken: list[str], is_thorough: bool, is_last: bool
    ) -> None:
        began, last, local = time.time(), committer.snapshot, Contents(self._top)
        state, manifest = read_state(self._top), read_manifest(self._top)
        if not (state and manifest and self._attempt in state.writers):
            raise self._would_lose_rows(self._top)
        # The sizes first: a log that has no end afterwards had not been touched before.
        stats = {name: (self._top / name).stat() for name in local.logs}
        ends = self._ends()
        taken += [self.new_paths.pop() for _ in range(len(self.new_paths))]
        is_whole = is_last or not self._is_checked
        noted, journal_offset = local.noted(0 if is_whole else self._journal_offset)
        others = {*local.below([*taken, *noted]), *local.records}
        if is_thorough or is_whole:
            others.update(local.unannounced())
        if is_whole:
            others.update(local.media(), local.below(last.files))

        rewound = read_rewound(self._top) if last.head.writer != self._attempt else None
        changes: Changes = {}
        for name in sorted({*others, *stats}):
            path, old = self._top / name, last.files.get(name)
            stat = stats[name] if name in stats else path.stat()
            if stat and (change := self._compare(committer, path, stat, name in stats, ends)):
                is_cut = old and change.kept < len(old.pieces)
                if is_cut and not rewound and local.only_grows(name):
                    raise self._would_lose_rows(path)
                changes[name] = change
        if rewound:
            if lost := rewound.first_lost_log(self._top):
                raise self._would_lose_rows(self._top / lost)
            changes |= dict.fromkeys(set(rewound.removed) - others - stats.keys())
        made = [*taken, *(name for name in changes if name not in last.files)]
        changes |= dict.fromkeys(self._displaced(made, last.files, local))
        pulse = read_pulse(self._top)
        committer.commit(
            changes,
            writer=self._attempt,
            run=manifest.id,
            continues=manifest.continues,
            rewinds=rewinds_in(self._top),
            is_closed=is_last,
            period=self.state.period,
            uploaded=began,
            pulse=pulse.to_bytes().decode() if pulse else "",
        )
        self.state.uploaded, self._journal_offset, self._is_checked = began, journal_offset, True
        self.is_finished = is_last

    def _displaced(self, made: list[str], old: Mapping[str, File], local: Contents) -> set[str]:
        """Return the bucket's files whose place these new files and folders have taken.

        An artifact that is made again may lack files that the abandoned one had. And a name that
        is both a file and a folder could not be restored.
        """

        def with_folders(name: str) -> Iterator[str]:
            return accumulate(name.split("/"), "{}/{}".format)

        found = {above for name in made for above in with_folders(posixpath.dirname(name))}
        if places := {n for n in made if not is_medium(n) and (self._top / n).exists()}:
            found.update(name for name in old if not places.isdisjoint(with_folders(name)))
        found = {name for name in found if name in old}
        return found - set(local.below(found))

    def _compare(
        self,
        committer: Committer,
        path: HeldPath,
        stat: os.stat_result,
        is_log: bool,
        ends: Mapping[str, FileEnd],
    ) -> Change | None:
        """Upload what the bucket lacks of one file, and return the change, if there is any."""
        name, end = path.relative, ends.get(path.relative)
        size = stat.st_size if end is None else end.size
        if size is None:
            raise FileChangedError(f"{path} is being rewritten")
        old = committer.snapshot.files.get(name)
        is_stamped = is_log or size > _SMALL_BYTES
        before = old or File()
        is_unchanged = is_medium(name) or (is_stamped and before.modified_ns == stat.st_mtime_ns)
        if old and old.size == size and is_unchanged:
            return None
        with path.open_with(os.O_RDONLY) as file:
            kept = matching_pieces(file, before, size, is_log=is_log and self._is_checked)
            if end and (
                file.stat().st_ino != end.inode
                or bytes_between(file, size - len(end.tail), size) != end.tail
            ):
                raise FileChangedError(f"{path} is being rewritten")
            offset = before.size - sum(piece.size for piece in before.pieces[kept:])
            is_appended, pieces = old is not None and offset == before.size, []
            if is_appended and offset == size and not is_stamped:
                return None
            while offset < size:
                content = bytes_between(file, offset, min(offset + snapshot.PIECE_BYTES, size))
                if not content:
                    raise FileChangedError(f"{path} is being rewritten")
                pieces.append(committer.add(name, offset, content))
                offset += len(content)
        born = before.born if is_appended else committer.snapshot.head.number + 1
        return Change(kept, pieces, born, stat.st_mtime_ns)

    def _after_pack(self) -> None:
        self._progress()
        committer = self._committer
        if committer and time.time() - committer.snapshot.head.time > self.state.period:
            committer.beat()

    def _would_lose_rows(self, path: HeldPath) -> MirrorError:
        error = LostMirrorError(
            f"{path} was deleted, cut or replaced while the run was open, so {self.state.url} "
            "keeps what it has and gets no more. The next open restores the run from there"
        )
        with suppress(OSError):  # The directory is no longer the source, however its files grow.
            write_state(self._top, replace(self.state, writers=[], trouble=str(error)))
        return error
