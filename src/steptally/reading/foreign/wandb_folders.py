"""Find a wandb run's files. Each `wandb.init` makes a folder, so a resumed run has several."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from steptally.errors import ReadError
from steptally.formats.cursor import Cursor
from steptally.formats.wandb.framing import SUFFIX, Framing
from steptally.formats.wandb.messages import RUN, Message, body_of
from steptally.schema.wandb_record import FILES
from steptally.util import source

SUBFOLDERS = (FILES, "logs", "tmp")
SUMMARY_FILE = "wandb-summary.json"

_FOLDER_NAME = re.compile(r"(?:offline-)?run-(?P<started>\d{8}_\d{6})-(?P<id>.+)")
_PROJECT = 3  # Of a RunRecord.


def run_files(folder: Path, names: list[str]) -> list[Path]:
    """If the folder has one `.wandb` file, return those of its run, oldest first."""
    own = [name for name in names if name.endswith(SUFFIX)]
    if len(own) != 1:
        return []
    real = Path(os.path.realpath(folder))  # It may be `latest-run`.
    files = [each / own[0] for each in _folders_of_id(real) if source.stat(each / own[0]).is_file]
    if len(files) < 2:
        return [real / own[0]]
    # An id is only unique within a project. A file that has no record yet names none.
    projects = {file: _project(file, source.stat(file)) for file in files}
    if len(set(projects.values()) - {None}) < 2:
        return files
    return [file for file in files if projects[file] == projects.get(real / own[0])]


def _folders_of_id(folder: Path) -> list[Path]:
    with suppress(OSError):
        if name := _FOLDER_NAME.fullmatch(folder.name):
            return _by_id(folder.parent, source.stat(folder.parent)).get(name["id"], [])
    return []


@lru_cache(maxsize=64)  # Each of thousands of runs asks for the same listing.
def _by_id(parent: Path, version: object) -> dict[str, list[Path]]:
    names = filter(None, map(_FOLDER_NAME.fullmatch, source.listing(parent).folders))
    found: dict[str, list[Path]] = {}
    for name in sorted(names, key=lambda name: (name["started"], name[0])):
        found.setdefault(name["id"], []).append(parent / name[0])
    return found


@lru_cache(maxsize=4096)
def _project(path: Path, version: object) -> str | None:
    cursor = Cursor(path, quiet=True)
    with suppress(ReadError, ValueError), cursor.opened():
        for payloads in Framing(cursor).read():
            for _, record in payloads:
                if body := body_of(record, (RUN,))[1]:
                    return Message(body).text(_PROJECT) or None
    return None
