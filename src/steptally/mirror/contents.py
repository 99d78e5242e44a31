"""Which files of a directory are its run's. A user's other files there, such as models, are not."""

import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

import orjson

from steptally.formats.registry import sink_that_wrote
from steptally.rundir.directory import media_files
from steptally.schema.layout import (
    ALERTS,
    ATTEMPTS,
    CHANGES_FILE,
    JOURNAL_STREAM,
    MANIFEST,
    PRIVATE_DIR,
)
from steptally.schema.manifest import read_manifest
from steptally.schema.wandb_record import ARTIFACTS, FILES, RECORD
from steptally.util.disk import HeldPath

_SMALL_FILE = re.compile(r"config(\.\d+)?\.json|wandb\.json|\.steptally-sibling")
_PRIVATE_FILE = re.compile(r"run\.json|(attempts|alerts)\.jsonl|exit\.\w+")
_SET_ASIDE = ("rewound", "replaced", "torn", "rejected")
_JOURNAL = f"{JOURNAL_STREAM}/{CHANGES_FILE}"


def check_name(name: str) -> str:
    """Refuse a path that leads out of a run, or to what only its own machine may write."""
    parts = name.split("/")
    folded = name.lower().split("/")
    if PRIVATE_DIR in folded:
        first, *rest = parts[folded.index(PRIVATE_DIR) + 1 :] or [""]
        is_sound = first in _SET_ASIDE if rest else bool(_PRIVATE_FILE.fullmatch(first))
    else:
        is_sound = True
    unsafe = r"[\0\ud800-\udfff" + (r"\\:]" if os.name == "nt" else "]")
    if not is_sound or {"", ".", ".."} & set(parts) or re.search(unsafe, name):
        raise ValueError(f"{name!r:.200} cannot name a file of a run")
    return name


class Contents:
    """Finds a run's files, by their paths in it. It is made anew for each look."""

    def __init__(self, top: HeldPath) -> None:
        self._top = top
        self.logs: dict[str, str | None] = {}  # With their formats. An event file has none.
        self.records: list[str] = []  # The manifests, configs and attempts.
        self._folders: list[HeldPath] = []
        root = read_manifest(top)
        for stream in ["", *(root.streams if root else ())]:
            folder = top / check_name(stream) if stream else top
            manifest = read_manifest(folder) if stream else root
            if manifest is None or (stream and manifest.kind != "stream"):
                continue
            self._folders.append(folder)
            for name in folder.names():
                if name in manifest.files or sink_that_wrote(name, None, ()):
                    self.logs[(folder / name).relative] = manifest.files.get(name, {}).get("format")
                elif _SMALL_FILE.fullmatch(name):
                    self.records.append((folder / name).relative)
            private = filter(_PRIVATE_FILE.fullmatch, (folder / PRIVATE_DIR).names())
            self.records += [(folder / PRIVATE_DIR / name).relative for name in private]

    def only_grows(self, name: str) -> bool:
        """Say whether an open run only appends to this file. A CSV is rewritten for a new key."""
        return self.logs[name] != "csv" if name in self.logs else name in (ATTEMPTS, ALERTS)

    def unannounced(self) -> Iterator[str]:
        """Yield the files that can come at any time with no note: those set aside, and wandb's."""
        names = [f"{d.relative}/{PRIVATE_DIR}/{name}" for d in self._folders for name in _SET_ASIDE]
        return self.below([*names, *((FILES, ARTIFACTS) if RECORD in self.records else ())])

    def media(self) -> Iterator[str]:
        return self.below(path.relative for each in self._folders for path in media_files(each))

    def noted(self, start: int) -> tuple[set[str], int]:
        """Return the paths that the journal has noted from that offset on, and where it ends."""
        paths = set()
        with suppress(FileNotFoundError), (self._top / _JOURNAL).reader() as file:
            file.seek(start)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                start += len(line)
                if b'"path"' in line or b'"file"' in line:
                    with suppress(ValueError):
                        match orjson.loads(line):
                            case {"path": str(path)} | {"file": str(path)}:
                                paths.add(path)
        return paths, start

    def below(self, names: Iterable[str]) -> Iterator[str]:
        """Yield the files at or below these paths. Links and other runs are left out."""
        for name in names:
            try:
                path = self._top / check_name(posixpath.normpath(f"{name}/x"))
            except ValueError:
                continue
            found = (path := path.parent).stat(follow_symlinks=False)
            if found and stat.S_ISREG(found.st_mode):
                yield path.relative
            elif found and stat.S_ISDIR(found.st_mode) and not (path / MANIFEST).exists():
                yield from self.below(f"{path.relative}/{child}" for child in path.names())
