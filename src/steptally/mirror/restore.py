"""Bringing a directory up to its mirror. Nothing changes until all has been fetched and checked.

The directory that made the last upload may be ahead of the bucket, and only gets the files that it
lacks. Any other is made equal to the bucket, and the rows that only it had are kept aside.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import accumulate, count, takewhile
from pathlib import Path
from typing import BinaryIO

import orjson
from fastcrc import crc32

from steptally.errors import MirrorError, StorageBusyError
from steptally.mirror import snapshot
from steptally.mirror.bucket import Bucket, MissingError
from steptally.mirror.contents import Contents, check_name
from steptally.mirror.rewound import read_rewound
from steptally.mirror.snapshot import DATA, File, Head, Piece, Snapshot
from steptally.rundir.locks import OWNER_LOCK, WRITER_LOCK, Lock
from steptally.rundir.rewind import rewinds_in
from steptally.schema.layout import (
    BUILT_IN_SINKS,
    EXIT_CODE,
    MANIFEST,
    MEDIA_FILE_NAME,
    PRIVATE_DIR,
    PULSE,
    REWINDING,
)
from steptally.schema.manifest import read_manifest
from steptally.schema.mirror import FOLDER
from steptally.schema.mirror_state import STATE_FILE, MirrorState
from steptally.util import disk
from steptally.util.disk import Anchor, HeldPath, bytes_between, read_range

Progress = Callable[[int, int], None]  # Takes the bytes just fetched, and those to fetch in all.

_STAGING = f"{PRIVATE_DIR}/restoring"
_LOCK_POLL_S = 0.2


def refuse_another_run(top: HeldPath, url: str, head: Head) -> None:
    if head.run and _run_in(top) not in (None, head.run):
        raise _another_run_error(top, url)


def refuse_to_join_another_run(url: str, directory: Path, part: str) -> None:
    """Readers take a folder and its shards for one run, so these must not be several runs'."""
    folder, url = directory / part, f"{url}/{part}".rstrip("/")
    if part and _is_shard(snapshot.load(Bucket(url))):
        folder, url = folder.parent, url.rpartition("/")[0]
    if not folder.is_dir():
        return
    with closing(Anchor.open(folder)) as anchor:
        runs = {url: own} if (own := _run_in(anchor.top)) is not None else {}
        for name in anchor.top.names():
            if (manifest := read_manifest(anchor.top / name)) and manifest.kind == "shard":
                runs[f"{url}/{name}"] = manifest.id
    if runs and all(snapshot.load(Bucket(at)).head.run != run for at, run in runs.items()):
        raise _another_run_error(folder, url)


def _run_in(top: HeldPath) -> str | None:
    """Return the id of the directory's run, which is "" for another tool's."""
    if manifest := read_manifest(top):
        return manifest.id
    has_logs = any(name in BUILT_IN_SINKS.values() or "tfevents" in name for name in top.names())
    return "" if has_logs else None


def _is_shard(found: Snapshot) -> bool:
    pieces = found.files.get(MANIFEST, File()).pieces
    manifest = b"".join(snapshot.read_piece(found.bucket, piece) for piece in pieces)
    return bool(manifest) and orjson.loads(manifest)["kind"] == "shard"


def _another_run_error(directory: object, url: str) -> ValueError:
    return ValueError(
        f"{directory} holds another run than {url} does. Neither was changed; use an empty "
        "directory to go on with the bucket's run, or another mirror for this one."
    )


def read_state(top: HeldPath) -> MirrorState | None:
    with suppress(FileNotFoundError):
        return MirrorState.parse((top / STATE_FILE).read_bytes())
    return None


def write_state(top: HeldPath, state: MirrorState) -> None:
    (top / STATE_FILE).write_whole([orjson.dumps(state)], durable=False)


def matching_pieces(
    local: BinaryIO | disk.File, file: File, size: int, *, is_log: bool = False
) -> int:
    """Count the pieces that the first `size` local bytes begin with.

    A live log only grows, or is rewritten from its start, so its last piece speaks for all.
    """

    def fits(piece: Piece, end: int) -> bool:
        content = bytes_between(local, end - piece.size, min(end, size))
        return (len(content), crc32.iscsi(content)) == (piece.size, piece.checksum)

    if is_log and file.pieces and fits(file.pieces[-1], file.size):
        return len(file.pieces)
    ends = accumulate(piece.size for piece in file.pieces)
    return sum(takewhile(bool, map(fits, file.pieces, ends)))


def is_medium(name: str) -> bool:
    """A medium's name follows from its content, so it never changes."""
    return bool(MEDIA_FILE_NAME.fullmatch(name.rpartition("/")[2].encode()))


def restore(
    top: HeldPath, found: Snapshot, progress: Progress, warn: Callable[[str], None]
) -> Snapshot:
    """Return the snapshot that was restored: `found`, or a later one if that has gone meanwhile."""
    for tries_left in reversed(range(snapshot.TRIES)):
        refuse_another_run(top, found.bucket.url, found.head)
        try:
            if found.head.run and (aside := _restore(top, found, progress)):
                warn(
                    f"{top} had files that differ from {found.bucket.url}, where the run has gone "
                    f"on. They were moved to {aside}."
                )
            break
        except MissingError:
            if not tries_left or found is (found := snapshot.load(found.bucket, found)):
                raise
        finally:
            (top / _STAGING).remove_tree()
    return found


def _restore(top: HeldPath, found: Snapshot, progress: Progress) -> HeldPath | None:
    """Return the folder to which files were moved, if any were."""
    state, files, local = read_state(top), found.files, Contents(top)
    is_source = state is not None and found.head.writer in state.writers
    expected = files
    if is_source and rewinds_in(top) > found.head.rewinds:  # The bucket has yet to get a rewind.
        if not (rewound := read_rewound(top)):
            return None
        is_source = not rewound.first_lost_log(top)
        left = files.keys() - rewound.removed
        expected = {name: File() if name in local.logs else files[name] for name in sorted(left)}
    sizes = {name: stat.st_size for name in files if (stat := (top / name).stat())}

    def lacks_rows(name: str, file: File) -> bool:
        if name not in sizes:
            return name.endswith((MANIFEST, *BUILT_IN_SINKS.values()))
        if name in local.logs and local.only_grows(name):  # It may have been cut, and grown again.
            with (top / name).reader() as held:
                return matching_pieces(held, file, sizes[name], is_log=True) < len(file.pieces)
        return sizes[name] < file.size and (name in local.logs or is_medium(name))

    # After a power loss, and in a copy, even the source may have less than it has uploaded.
    is_source = is_source and not any(map(lacks_rows, expected, expected.values()))
    files = expected if is_source else files

    def is_right(name: str, file: File) -> bool:
        if name not in sizes or is_source:
            return name in sizes
        progress(0, 0)
        with (top / name).reader() as held:
            is_same_size = sizes[name] == file.size
            return is_same_size and matching_pieces(held, file, file.size) == len(file.pieces)

    wanted = [name for name, file in files.items() if not is_right(name, file)]
    wanted.sort(key=lambda name: name != MANIFEST)  # It makes the directory this run's.
    for name in wanted:
        if (top / name).is_behind_a_link():
            raise MirrorError(f"{top / name} is behind a link, so it may be outside the run")
    staged = _fetch(top / _STAGING, found, wanted, progress)

    folders = (top / f"{PRIVATE_DIR}/superseded/{number:04d}" for number in count(1))
    aside = next(folder for folder in folders if not folder.exists())
    if not is_source:
        (top / STATE_FILE).unlink()
        (top / PRIVATE_DIR).sync()  # Or half of a restore could pass for the source.
        records = [name for name in local.records if not name.startswith(EXIT_CODE.format(""))]
        for name in [*local.media(), *local.below(local.noted(0)[0]), *local.logs, *records]:
            if name not in files and not (top / name).is_behind_a_link():
                (top / name).move(aside / name)
        (top / REWINDING).remove_tree()
    for name, path in staged.items():
        is_record = name in local.records and PRIVATE_DIR in name.split("/")
        if name in sizes and not is_record and not _begins_with(path, top / name):
            (top / name).move(aside / name)
        path.move(top / name)
    for folder in {(top / name).parent.relative for name in wanted}:
        (top / folder).sync()
    if found.head.pulse and not is_source:
        (top / PULSE).write_whole([found.head.pulse.encode()], durable=False)
    return aside if aside.exists() else None


def _begins_with(longer: HeldPath, shorter: HeldPath) -> bool:
    size = shorter.size()
    with longer.reader() as one, shorter.reader() as other:
        pairs = zip(read_range(one, 0, size), read_range(other, 0, size), strict=True)
        return longer.size() >= size and all(a == b for a, b in pairs)


def _fetch(
    staging: HeldPath, found: Snapshot, names: list[str], progress: Progress
) -> dict[str, HeldPath]:
    """Download each pack once, and put its pieces in their places in new files."""
    staging.remove_tree()
    staging.mkdir()
    staged = {name: staging / str(number) for number, name in enumerate(names)}
    places, total = defaultdict(list), sum(found.files[name].size for name in names)
    for name, path in staged.items():
        path.open(create=True).close()
        offset = 0
        for piece in found.files[name].pieces:
            places[piece.pack].append((path, offset, piece))
            offset += piece.size

    def fetch(name: str) -> None:
        pack = found.bucket.get(f"{DATA}/{name}")
        for path, offset, piece in places[name]:
            with path.open() as file:
                file.seek(offset)
                progress(file.write(snapshot.read_piece(found.bucket, piece, pack)), total)

    def sync(path: HeldPath) -> None:
        path.sync()  # Or a power loss could leave zeros, which the source would take for its own.
        progress(0, total)

    # The small ones first, before a live writer joins them.
    found.bucket.each(fetch, sorted(places, key=found.used_bytes.__getitem__))
    found.bucket.each(sync, staged.values())
    return staged


def _lock_unless_open(top: HeldPath) -> Lock:
    """Wait for another pull, or for a writer that is finishing, but not for an open storage."""
    while True:
        with suppress(BlockingIOError):
            return Lock(top / WRITER_LOCK)
        try:
            Lock(top / OWNER_LOCK).release()
        except BlockingIOError:
            raise StorageBusyError(f"{top} is being written, and was left as it is.") from None
        time.sleep(_LOCK_POLL_S)


def mirrors_below(url: str) -> Iterator[str]:
    """Yield the paths of the runs and shards at or below a URL. Its own is ""."""
    for name in sorted(Bucket(url).list()[1]):
        if name == FOLDER:
            yield ""
            continue
        try:
            check_name(name)
        except ValueError:
            continue
        yield from (f"{name}/{path}".rstrip("/") for path in mirrors_below(f"{url}/{name}"))


def pull(
    url: str, directory: Path, part: str, progress: Progress, warn: Callable[[str], None]
) -> bool:
    """Restore the mirror at `part` below the URL, without claiming it. Say whether there is one."""
    found = snapshot.load(Bucket(f"{url}/{part}".rstrip("/")))
    if not found.head.run:
        return False
    with closing(Anchor.open(directory, create=True)) as outer:
        if (outer.top / part / PRIVATE_DIR).is_behind_a_link():
            raise MirrorError(f"{directory / part} is behind a link, so it may be outside the run")
    with closing(Anchor.open(directory / part, create=True)) as anchor:
        refuse_another_run(top := anchor.top, found.bucket.url, found.head)
        (top / PRIVATE_DIR).mkdir()
        lock = _lock_unless_open(top)
        try:
            head = restore(top, found, progress, warn).head
            if head.is_closed and not read_state(top):  # It may go on here, as the source would.
                state = MirrorState(found.bucket.url, head.period, [head.writer], head.uploaded)
                write_state(top, state)
        finally:
            lock.release()
    return True
