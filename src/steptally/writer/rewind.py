"""`resume=`: moving the abandoned rows of every file aside, all of them or none.

Everything is first copied to a staging directory. Writing the plan there is the commit: from then
on each step can be repeated, and the next open finishes what a crash interrupted.
"""

import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from steptally.layout import MANIFEST, PRIVATE_DIR
from steptally.manifest import read_manifest
from steptally.sinks import Sink
from steptally.sinks.events import EventSink
from steptally.writer import disk, extents
from steptally.writer.decoding import MEDIA_FILE_NAME
from steptally.writer.directory import Directory

_STAGING = f"{PRIVATE_DIR}/rewinding"

Ranges = list[tuple[int, int]]


def rewind(
    directories: Mapping[str, Directory], target: int | dict[str, Any], progress: Callable[[], None]
) -> list[Directory]:
    """Rewind to a step, or to a mark's files. Return the directories that changed."""
    root = directories[""].path
    logs = {name: directory.logs() for name, directory in directories.items()}
    abandoned: dict[tuple[str, str], Ranges] = {}
    for stream, files in logs.items():
        for name, sink in files.items():
            path = root / stream / name
            if isinstance(target, int):
                ranges = _from_step(path, sink, target, bool(stream), progress)
            else:
                ranges = _from_mark(root, Path(stream, name), sink, target)
            if ranges:
                abandoned[stream, name] = ranges
    if not abandoned:
        return []

    changed = {stream: directories[stream] for stream, _ in abandoned}
    earlier = [old.name for old in root.glob(f"{PRIVATE_DIR}/rewound/*") if old.name.isdecimal()]
    number = 1 + max(map(int, earlier), default=0)
    plan: dict[str, Any] = {
        "aside": f"{PRIVATE_DIR}/rewound/{number:04d}",
        "rewinds": {stream: old.manifest.rewinds + 1 for stream, old in changed.items()},
        "cuts": {},
        "moves": {},
    }
    media_names: set[bytes] = set()
    for (stream, name), ranges in abandoned.items():
        media_names |= _stage(root, Path(stream, name), logs[stream][name], ranges, plan, progress)
    for directory in changed.values() if media_names else ():
        for path in directory.media_files():
            if path.name.encode() in media_names:
                relative = path.relative_to(root).as_posix()
                plan["moves"][relative] = f"{_STAGING}/aside/{relative}"
    disk.write_whole(root / _STAGING / "plan.json", [orjson.dumps(plan)])
    disk.sync_path(root / PRIVATE_DIR)
    finish_rewind(root)
    return list(changed.values())


def finish_rewind(root: Path) -> bool:
    """Carry out a committed plan, or drop a staging that has none. Say whether there was one."""
    staging = root / _STAGING
    committed = (staging / "plan.json").exists()
    if committed:
        plan = orjson.loads((staging / "plan.json").read_bytes())
        for name, size in plan["cuts"].items():
            with disk.File(_inside(root, name)) as file:
                file.cut(size)
                file.sync()
        for source, target in plan["moves"].items():
            disk.move(_inside(root, source), _inside(root, target))
        disk.move(staging / "aside", _inside(root, plan["aside"]))
        for stream, count in plan["rewinds"].items():
            if manifest := read_manifest(_inside(root, stream)):
                manifest.rewinds, manifest.closed = count, None
                disk.write_whole(root / stream / MANIFEST, [manifest.to_json()])
        (staging / "plan.json").unlink()
        disk.sync_path(staging)  # Or the plan could return after a power loss, and cut new rows.
    if staging.exists():
        shutil.rmtree(staging)
    return committed


def _inside(root: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{root / _STAGING} names {name!r}, outside the run. Delete it to go on.")
    return root / name


def _from_step(
    path: Path, sink: Sink, step: int, in_stream: bool, progress: Callable[[], None]
) -> Ranges:
    ranges: Ranges = []
    offset = 0
    with path.open("rb") as file:
        try:
            for count, span in enumerate(sink._spans(file)):
                start, offset = offset, offset + span.size
                at = span.root_step if in_stream else span.step
                if at is not None and at >= step:
                    joins = ranges and ranges[-1][1] == start
                    ranges.append((ranges.pop()[0] if joins else start, offset))
                if not count % 4096:
                    progress()
        except NotImplementedError:
            raise ValueError(
                f"{path} cannot be rewound to a step: its sink has no scan(), or its class has not "
                "been imported. Nothing was rewound; resume from a mark that checkpoint() gave."
            ) from None
    return ranges


def _from_mark(root: Path, file: Path, sink: Sink, marked: dict[str, Sequence[int]]) -> Ranges:
    path = root / file
    if extent := marked.get(file.as_posix()):
        body_bytes, columns, fingerprint = extent
        start = extents.locate(path, sink, body_bytes, columns)
        if start is None or extents.measure(path, sink, start).fingerprint != fingerprint:
            raise _stale_mark(path)
    elif isinstance(sink, EventSink) and any(
        other.parent == file.parent and sink._wrote(other.name) and other.name > file.name
        for other in map(Path, marked)
    ):
        return []  # A mark names only the newest event file; older ones were complete.
    else:
        start = 0
    start, end = max(start, _header_size(path, sink)), path.stat().st_size
    return [(start, end)] if start < end else []


def _stale_mark(path: Path) -> ValueError:
    return ValueError(
        f"{path} no longer holds the rows that this mark describes: an earlier resume abandoned "
        "them, or the file was edited. Nothing was rewound; use another mark, or resume by step."
    )


def _header_size(path: Path, sink: Sink) -> int:
    with path.open("rb") as file:
        try:
            first = next(sink._spans(file), None)
        except NotImplementedError:
            return 0
    return first.size if first and first.step is None else 0


def _stage(
    root: Path,
    file: Path,
    sink: Sink,
    ranges: Ranges,
    plan: dict[str, Any],
    progress: Callable[[], None],
) -> set[bytes]:
    """Copy the abandoned rows aside and plan their removal. Return the media that they name."""
    path = root / file
    size, mode = path.stat().st_size, stat.S_IMODE(path.stat().st_mode)

    def content(wanted: Ranges) -> Iterator[bytes]:
        with path.open("rb") as source:
            for start, end in wanted:
                yield from disk.read_range(source, start, end)
                progress()

    # Under their own names, TensorBoard and MindInsight would find them and show them.
    hidden_name = file.name.replace("tfevents", "tf-events").replace("summary.", "summary-")
    aside = root / _STAGING / "aside" / file.with_name(hidden_name)
    disk.make_directories(aside.parent)
    disk.write_whole(aside, content([(0, _header_size(path, sink)), *ranges]), mode=mode)

    if ranges == [(ranges[0][0], size)]:
        plan["cuts"][file.as_posix()] = ranges[0][0]
    else:
        edges = [0, *(edge for pair in ranges for edge in pair), size]
        kept = f"{_STAGING}/kept{len(plan['moves'])}"
        disk.write_whole(
            root / kept, content([*zip(edges[::2], edges[1::2], strict=True)]), mode=mode
        )
        plan["moves"][kept] = file.as_posix()

    if isinstance(sink, EventSink):
        return set()
    with aside.open("rb") as lines:
        return {name for line in lines for name in MEDIA_FILE_NAME.findall(line)}
