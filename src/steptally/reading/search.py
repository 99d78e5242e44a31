"""Find the runs in a tree of directories."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from steptally.errors import ReadError
from steptally.layout import MANIFEST
from steptally.reading.folders import Folder, SeveralLogsError

_MAX_SEARCH_DEPTH = 8


def find_runs(path: Path, depth: int = _MAX_SEARCH_DEPTH, in_run: bool = False) -> Iterator[Path]:
    """Yield the runs at or below a path. Streams and shards count as parts of their run.

    A table under an unknown name is a run only where it cannot be an artifact or a summary of
    other runs: not inside a run, and not above one.
    """
    if path.is_file():
        yield path
        return
    try:
        folder = Folder(path)
    except ReadError:
        yield path  # Opening it tells what is wrong, and the runs beside it are still found.
        return
    parts = set()
    with suppress(ReadError):  # A child cannot be read: it is searched, and found, by itself.
        parts |= {log.path.parent for log in folder.known_logs()}
        parts |= {part.path for part in (*folder.streams().values(), *folder.shards().values())}
    if has_found := bool(folder.manifest or parts):
        in_run = True
        yield path
    if os.path.isfile(path / "steptally" / MANIFEST):
        # Where our Transformers callback logs. Each checkpoint has a copy of the history so far.
        parts |= set(filter(_is_trainer_checkpoint, folder.children))
    for child in folder.children if depth else ():
        # A link to a folder above would list the same runs again and again.
        if child not in parts and not path.resolve().is_relative_to(child.resolve()):
            for run in find_runs(child, depth - 1, in_run):
                has_found = True
                yield run
    if not has_found and not in_run:
        try:
            loose = [path] if folder.logs() else []
        except SeveralLogsError as several:
            loose = several.paths
        except ReadError:
            loose = [path]
        yield from loose


def _is_trainer_checkpoint(path: Path) -> bool:
    is_named_so = re.fullmatch(r"checkpoint-[0-9]+", path.name)
    return bool(is_named_so) and os.path.isfile(path / "trainer_state.json")
