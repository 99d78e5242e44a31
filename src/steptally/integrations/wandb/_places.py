"""Which directory a run gets. A new run always makes its own; only its id leads back to one."""

import os
import re
import shutil
import socket
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from steptally.core.records import Row
from steptally.errors import ReadError
from steptally.integrations.wandb._settings import Settings
from steptally.integrations.wandb._storage import as_folder_name
from steptally.integrations.wandb.errors import UsageError
from steptally.wandb_record import RECORD, read_record


class Place(NamedTuple):
    directory: Path
    id: str
    record: Row  # What an earlier attempt of this run left. Empty for a new run.
    first_step: int | None = None  # The rows from there on are to be set aside.


def generate_id(length: int = 8) -> str:
    return "".join("0123456789abcdefghijklmnopqrstuvwxyz"[b % 36] for b in os.urandom(length))


def find_place(project: Path, settings: Settings) -> Place:
    run_id, resume = settings.run_id, settings.resume
    if settings.resume_from:
        run_id, directory, first_step = _branch_point(project, settings.resume_from)
        if settings.run_id not in (None, run_id):
            raise UsageError(f"id={settings.run_id!r} is not the run that resume_from names.")
        return Place(directory, run_id, read_record(directory), first_step)
    if settings.fork_from:
        _, parent, first_step = _branch_point(project, settings.fork_from)
        place = _new_place(project, settings)
        ignored = shutil.ignore_patterns(RECORD, "*.lock")
        shutil.copytree(parent, place.directory, symlinks=True, ignore=ignored, dirs_exist_ok=True)
        return place._replace(first_step=first_step)

    found = None
    if resume and run_id:
        found = _newest(project, id=run_id)
    elif resume == "auto":
        found = _crashed(project, settings.run_name)
    if found and resume == "never":
        raise UsageError(f'resume="never", but {found} is the run {run_id!r}.')
    if not found and resume == "must":
        raise UsageError(f'resume="must", but {project} has no run with the id {run_id!r}.')
    if found and (record := read_record(found)):
        return Place(found, record["id"], record)
    return _new_place(project, settings)


def _new_place(project: Path, settings: Settings) -> Place:
    run_id = settings.run_id or generate_id()
    name = settings.run_name or run_id
    project.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        directory = project / as_folder_name(name if number == 1 else f"{name}-{number}")
        try:
            directory.mkdir()  # Of two processes, only one can.
            break
        except FileExistsError:
            continue
    return Place(directory, run_id, {})


def _newest(project: Path, **wanted: object) -> Path | None:
    records = {path.parent: read_record(path.parent) for path in project.glob(f"*/{RECORD}")}
    found = [path for path, record in records.items() if wanted.items() <= record.items()]
    return max(found, key=lambda path: records[path].get("started", 0), default=None)


def _crashed(project: Path, name: str | None) -> Path | None:
    """Return the last run that was started as this one is, if it did not end well."""
    from steptally.reading import open_run

    found = _newest(project, auto_resume=[socket.gethostname(), name])
    with suppress(ReadError):  # It never got as far as its open.
        if found and open_run(found).status in ("failed", "killed", "interrupted"):
            return found
    return None


def _branch_point(project: Path, moment: str) -> tuple[str, Path, int]:
    """Return the run's id and directory, and the step after the last one that is kept."""
    if not (match := re.fullmatch(r"(.+)\?_step=(\d+)", moment)):
        raise UsageError(f'{moment!r} must have the form "ID?_step=N".')
    if not (directory := _newest(project, id=match[1])):
        raise UsageError(f"{project} has no run with the id {match[1]!r}.")
    return match[1], directory, int(match[2]) + 1
