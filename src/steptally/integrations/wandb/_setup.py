"""What `init` is asked for: its settings, and the directory that they lead to.

A setting comes from `init`'s arguments, or else its `settings=`, or else the environment. A new run
always makes a directory of its own, and only its id leads back to that.
"""

import os
import re
import shutil
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import orjson

from steptally.errors import ReadError
from steptally.integrations._lease import absolute
from steptally.integrations.wandb._shard import directories_of
from steptally.integrations.wandb.errors import UsageError
from steptally.schema.layout import BUILT_IN_SINKS, Row
from steptally.schema.mirror import implied_url
from steptally.schema.wandb_record import RECORD, SYNCED, read_record
from steptally.storage.hosted import (
    HostedStorage,
    as_folder_name,
    as_text,
    check_choice,
    replace_file,
)
from steptally.util.notices import warn

# For each setting that is text, the variable WANDB_...
_VARIABLES = {
    "mode": "MODE",
    "root_dir": "DIR",
    "project": "PROJECT",
    "entity": "ENTITY",
    "run_name": "NAME",
    "run_id": "RUN_ID",
    "run_notes": "NOTES",
    "run_tags": "TAGS",
    "run_group": "RUN_GROUP",
    "run_job_type": "JOB_TYPE",
    "resume": "RESUME",
    "resume_from": "RESUME_FROM",
    "fork_from": "FORK_FROM",
    "config_paths": "CONFIG_PATHS",
}
_TEXTS = ("project", "entity", "run_name", "run_id", "run_notes", "run_group", "run_job_type")
_RESUME_ALIASES = {"true": "auto", "false": None, "none": None}
_DEFINITIONS = ("step_metrics", "summaries")  # The parts of the record that `define_metric` sets.


class Settings(SimpleNamespace):
    """It takes any keyword. One that was not given is None."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return None


def resolve(given: Settings | Mapping[str, Any] | None, **arguments: Any) -> Settings:
    values = {name: os.environ.get(f"WANDB_{end}") or None for name, end in _VARIABLES.items()}
    values["sinks"] = os.environ.get("STEPTALLY_WANDB_SINKS") or None  # wandb has no such setting.
    for source in (vars(given) if isinstance(given, Settings) else given or {}, arguments):
        values |= {name: value for name, value in source.items() if value is not None}
    values |= {name: as_text(values[name]) or None for name in _TEXTS if values[name] is not None}
    settings = Settings(**values)

    for name in ("run_tags", "config_paths", "sinks"):
        if isinstance(text := values[name], str):
            setattr(settings, name, text.split(","))
    if settings.sinks is not None:  # Only names, since the record keeps them for other processes.
        names = settings.sinks if isinstance(settings.sinks, list | tuple) else [settings.sinks]
        settings.sinks = [check_choice(name, "a sink's name", *BUILT_IN_SINKS) for name in names]
    if settings.run_id and set(settings.run_id) & set("/\\#?%:"):
        raise UsageError(f"The id {settings.run_id!r} must have none of / \\ # ? % and :.")
    resume = str(settings.resume).lower()
    settings.resume = _RESUME_ALIASES.get(resume, resume)
    if settings.resume not in (None, "allow", "must", "never", "auto"):
        raise UsageError(f"resume={resume!r} is not one of allow, must, never and auto.")
    if sum(map(bool, (settings.resume, settings.resume_from, settings.fork_from))) > 1:
        raise UsageError("Give only one of resume, resume_from and fork_from.")
    if settings.mode not in (None, "online", "offline", "dryrun", "run", "shared", "disabled"):
        raise UsageError(f"mode={settings.mode!r} is not online, offline, shared or disabled.")
    settings.mode = settings.mode if settings.mode in ("disabled", "shared") else "offline"
    settings.project = settings.project or "uncategorized"
    return settings


class RunTarget(NamedTuple):
    """The run that `init` is to write to."""

    directory: Path | None  # None for a disabled run.
    id: str
    is_known: bool = False  # Whether an earlier attempt, or another process, began this run.
    first_step: int | None = None  # The rows from there on are to be set aside.


def generate_id(length: int = 8) -> str:
    return "".join("0123456789abcdefghijklmnopqrstuvwxyz"[b % 36] for b in os.urandom(length))


def project_directory(settings: Settings) -> Path:
    return absolute(settings.root_dir or "runs") / as_folder_name(settings.project)


@contextmanager
def choose_target(settings: Settings) -> Iterator[RunTarget]:
    """Open the run inside the block, so that of the processes with one id, only one begins it."""
    if settings.mode == "disabled":
        yield RunTarget(None, settings.run_id or generate_id())
        return
    project = project_directory(settings)
    project.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        if settings.run_id or settings.resume_from:
            held.enter_context(locked(project))
        yield _find_target(project, settings)


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keep other threads and processes out of the block, where the file system can."""
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                held.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may have a copy.
        yield


def update_record(directory: Path, changes: Row, earlier: Row) -> None:
    """Write what differs from `earlier`, and keep what other processes have written meanwhile."""
    with locked(directory):
        record = read_record(directory)
        for name, value in changes.items():
            if name in _DEFINITIONS:
                known = earlier.get(name, {})
                new = {key: item for key, item in value.items() if known.get(key, ...) != item}
                value = record.get(name, {}) | new
            elif name == SYNCED:
                value = sorted({*record.get(name, ()), *value})
            record[name] = value
        replace_file(directory / RECORD, orjson.dumps(record, option=orjson.OPT_INDENT_2))


def newest(project: Path, **wanted: object) -> Path | None:
    """Return the last run that was started whose record has these entries."""
    if url := implied_url(project):
        HostedStorage.ask_mirror("fetch_recorded", url, project, wanted)
    records = {path.parent: read_record(path.parent) for path in project.glob(f"*/{RECORD}")}
    found = [path for path, record in records.items() if wanted.items() <= record.items()]
    return max(found, key=lambda path: records[path].get("started", 0), default=None)


def _find_target(project: Path, settings: Settings) -> RunTarget:
    run_id, resume = settings.run_id, settings.resume
    if settings.resume_from:
        run_id, directory, first_step = _branch_point(project, settings.resume_from)
        if settings.run_id not in (None, run_id):
            raise UsageError(f"id={settings.run_id!r} is not the run that resume_from names.")
        if not _is_live(directory):
            return RunTarget(directory, run_id, True, first_step)
        warn(f"Another process has {directory} open, so this one joins it, and rewinds nothing.")
        return RunTarget(directory, run_id, True)

    found = None
    if run_id:
        found = newest(project, id=run_id)
    elif resume == "auto":
        found = _crashed(project, settings.run_name)
    if found and resume == "never":
        raise UsageError(f'resume="never", but {found} is the run {run_id!r}.')
    if not found and resume == "must":
        raise UsageError(f'resume="must", but {project} has no run with the id {run_id!r}.')
    if found and (resume or settings.mode == "shared" or _is_live(found)):
        return RunTarget(found, read_record(found)["id"], True)
    if not settings.fork_from:
        return RunTarget(*_new_directory(project, settings))

    _, parent, first_step = _branch_point(project, settings.fork_from)
    directory, run_id = _new_directory(project, settings)
    ignored = shutil.ignore_patterns(RECORD, "*.lock", "mirror.json", "mirror-rewind.json")
    shutil.copytree(parent, directory, symlinks=True, ignore=ignored, dirs_exist_ok=True)
    record = read_record(parent)
    inherited = {name: record[name] for name in (*_DEFINITIONS, "sinks") if name in record}
    update_record(directory, inherited, {})
    return RunTarget(directory, run_id, False, first_step)


def _is_live(run: Path) -> bool:
    return any(map(HostedStorage.is_in_use, directories_of(run)))


def _new_directory(project: Path, settings: Settings) -> tuple[Path, str]:
    run_id = settings.run_id or generate_id()
    name, numbers = settings.run_name or run_id, count(2)
    directory = project / as_folder_name(name)
    while True:
        with suppress(FileExistsError):
            directory.mkdir()  # Of two processes, only one can.
            if not (url := implied_url(directory)) or HostedStorage.ask_mirror("reserve", url):
                return directory, run_id
            directory.rmdir()
        directory = project / as_folder_name(f"{name}-{next(numbers)}")


def _crashed(project: Path, name: str | None) -> Path | None:
    """Return the last run that was started as this one is, if it did not end well."""
    from steptally.reading import open_run

    found = newest(project, auto_resume=[socket.gethostname(), name])
    with suppress(ReadError):  # It never got as far as its open.
        if found and open_run(found).status in ("failed", "killed", "interrupted"):
            return found
    return None


def _branch_point(project: Path, moment: str) -> tuple[str, Path, int]:
    """Return the run's id and directory, and the step after the last one that is kept."""
    if not (match := re.fullmatch(r"(.+)\?_step=(\d+)", moment)):
        raise UsageError(f'{moment!r} must have the form "ID?_step=N".')
    if not (directory := newest(project, id=match[1])):
        raise UsageError(f"{project} has no run with the id {match[1]!r}.")
    return match[1], directory, int(match[2]) + 1
