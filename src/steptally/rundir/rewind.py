"""`resume=`: moving the abandoned rows of every file aside, all of them or none.

Everything is first copied to a staging directory. Writing the plan there is the commit: from then
on each step can be repeated, and the next open finishes what a crash interrupted.
"""

import posixpath
import stat
import zlib
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import orjson

from steptally.formats.file import SinkFile
from steptally.formats.survey import Ranges
from steptally.rundir.directory import Directory, media_files
from steptally.schema import journal
from steptally.schema.layout import JOURNAL_STREAM, MANIFEST, REWINDING, REWOUND
from steptally.schema.manifest import read_manifest
from steptally.util.disk import HeldPath, bytes_between
from steptally.util.json_text import lines_of

_PLAN_FILE = f"{REWINDING}/plan.json"
_PROOF_BYTES = 256

Plan = dict[str, Any]
FindAbandoned = Callable[[SinkFile[Any]], Ranges]


def rewinds_in(root: HeldPath) -> int:
    """Count the rewinds of a run, with one that was interrupted."""
    return _last_finished(root) + (root / _PLAN_FILE).exists()


def _last_finished(root: HeldPath) -> int:
    names = (root / REWOUND).names() if (root / REWOUND).is_dir() else []
    return max((int(name) for name in names if name.isdecimal()), default=0)


def rewind(directories: Mapping[str, Directory], find_abandoned: FindAbandoned) -> list[Directory]:
    """Move the abandoned rows of each log aside. Return the directories that changed."""
    root = directories[""].path
    abandoned = [
        (stream, log, ranges)
        for stream, directory in directories.items()
        for log in directory.logs()
        if (ranges := find_abandoned(log))
    ]
    changed = {stream: directories[stream] for stream, _, _ in abandoned}
    media, strays = [], []
    for stream, directory in directories.items():
        was_closed = bool(directory.manifest.closed)
        files = list(media_files(directory.path)) if stream in changed or not was_closed else []
        media += files if stream in changed else []
        strays += [] if was_closed else _stray_media(directory, files)
    if not (abandoned or strays):
        return []

    plan: Plan = {
        "aside": f"{REWOUND}/{_last_finished(root) + 1:04d}",
        "rewinds": {stream: old.manifest.rewinds + 1 for stream, old in changed.items()},
        "cuts": {},
        "endings": {},  # Of each file that is cut within a record: that record's kept rows.
        "moves": {},
        "proofs": {},  # Of each file that is cut or replaced: its size, and a checksum of its end.
    }
    media_names: set[bytes] = set()
    for stream, log, ranges in abandoned:
        aside = _stage(root, log, ranges, plan)
        if stream == JOURNAL_STREAM:
            _plan_noted_files(root, aside, plan)
        if media:
            media_names |= log.media_named_in(aside)
    for path in [*strays, *(path for path in media if path.name.encode() in media_names)]:
        plan["moves"][path.relative] = f"{REWINDING}/aside/{path.relative}"
    (root / f"{REWINDING}/aside").mkdir()
    (root / _PLAN_FILE).write_whole([orjson.dumps(plan)])
    finish_rewind(root)
    return list(changed.values())


def finish_rewind(root: HeldPath) -> bool:
    """Carry out a committed plan, or drop a staging that has none. Say whether there was one."""
    staging = root / REWINDING
    if is_committed := (root / _PLAN_FILE).exists():
        staging.sync()  # Or half of it could outlast a power loss that the plan does not.
        _carry_out(root, orjson.loads((root / _PLAN_FILE).read_bytes()))
        (root / _PLAN_FILE).unlink()
    if staging.exists():
        staging.sync()  # Or the plan could return after a power loss, and cut new rows.
        staging.remove_tree()
    return is_committed


def _stray_media(directory: Directory, files: list[HeldPath]) -> list[HeldPath]:
    """Return the files that no row names, since their writer was killed before it wrote the row."""
    for log in directory.logs():
        named = log.media_named_in(log.path) if files else set()
        files = [path for path in files if path.name.encode() not in named]
    return files


def _carry_out(root: HeldPath, plan: Plan) -> None:
    def is_as_planned(name: str) -> bool:
        """Say whether the file is the one that was planned for, with its step still to do."""
        proof = plan.get("proofs", {}).get(name)
        return _inside(root, name).exists() and proof in (None, _proof(root / name))

    for name, size in plan["cuts"].items():
        staged = plan.get("endings", {}).get(name)
        ending = _inside(root, staged).read_bytes() if staged else b""
        is_half_done = ending and size <= _inside(root, name).size() <= size + len(ending)
        if is_as_planned(name) or (is_half_done and (root / name).exists()):
            with (root / name).open() as file:
                file.cut(min(size, file.stat().st_size))
                if ending:
                    file.sync()  # First: the ending must never lie over rows that are still there.
                    file.seek(size)
                    file.write(ending)
        (root / name).sync()
    for source, target in plan["moves"].items():
        if is_as_planned(target) or not _inside(root, target).exists():
            _inside(root, source).move(root / target)
        (root / target).parent.sync()
    (root / f"{REWINDING}/aside").move(_inside(root, plan["aside"]))
    (root / plan["aside"]).parent.sync()
    for stream, count in plan["rewinds"].items():
        if manifest := read_manifest(_inside(root, stream)):
            manifest.rewinds, manifest.closed = count, None
            (root / stream / MANIFEST).write_whole([manifest.to_json()])


def _inside(root: HeldPath, name: str) -> HeldPath:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise ValueError(f"{root / REWINDING} names {name!r}, outside the run. Delete it to go on.")
    return root / name


def _proof(path: HeldPath) -> list[int]:
    size = path.size()
    with path.reader() as file:
        return [size, zlib.crc32(bytes_between(file, max(size - _PROOF_BYTES, 0), size))]


def _plan_noted_files(root: HeldPath, abandoned_notes: HeldPath, plan: Plan) -> None:
    """Undo what adapters have done to files since the point that the run goes back to."""
    with abandoned_notes.reader() as file:
        sizes = journal.files_noted(lines_of(file))
    for name, size in sizes.items():
        if size is None:
            plan["moves"][name] = f"{REWINDING}/aside/{name}"
        elif (root / name).exists():
            plan["cuts"][name] = size


def _stage(root: HeldPath, log: SinkFile[Any], ranges: Ranges, plan: Plan) -> HeldPath:
    """Copy the abandoned rows aside and plan their removal. Return the copy."""
    path, name, bits = log.path, log.path.relative, log.position_bits
    with path.open() as file:
        size, mode = file.stat().st_size, stat.S_IMODE(file.stat().st_mode)
    path.sync()  # Or a power loss would leave a file that the proof does not fit.

    aside = root / f"{REWINDING}/aside/{posixpath.dirname(name)}/{log.name_when_aside}"
    aside.parent.mkdir()
    aside.write_whole(log.content([(0, log.header_size() << bits), *ranges]), mode=mode)

    plan["proofs"][name] = _proof(path)
    if ranges == [(first := ranges[0][0], size << bits)]:
        cut = plan["cuts"][name] = first >> bits
        if cut << bits < first:
            ending = plan["endings"][name] = f"{REWINDING}/ending{len(plan['endings'])}"
            (root / ending).write_whole(log.content([(cut << bits, first)]), mode=mode)
    else:
        edges = [0, *(edge for pair in ranges for edge in pair), size << bits]
        kept = f"{REWINDING}/kept{len(plan['moves'])}"
        between = [*zip(edges[::2], edges[1::2], strict=True)]
        (root / kept).write_whole(log.content(between), mode=mode)
        plan["moves"][kept] = name
    return aside
