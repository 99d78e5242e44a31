"""Becoming the one live storage of a directory. What is refused here leaves it untouched."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steptally.errors import ReadError, StorageBusyError, WriteError
from steptally.rundir.locks import OWNER_LOCK, Lock, try_locks_of_its_run
from steptally.schema.attempts import Attempt, read_attempts
from steptally.schema.layout import BUILT_IN_SINKS, EXIT_CODE, PRIVATE_DIR
from steptally.schema.manifest import Readable, read_manifest
from steptally.schema.pulse import read_pulse
from steptally.storage.ranks import Rank
from steptally.util.background import in_background
from steptally.util.disk import Anchor, HeldPath
from steptally.util.notices import warn

# A function that sees the directory before anything in it has changed, and may raise to refuse it.
Look = Callable[[HeldPath], None]


class Claim:
    """Holds the open directory, which each writer is handed, and its lock. Its methods block."""

    def __init__(self, directory: Path, look: Look) -> None:
        self.run_id: str | None = None  # Once a writer has opened the run.
        self._is_released = False
        try:
            self.anchor = Anchor.open(directory, create=True)
            try:
                self._lock = self._take(look)
            except BaseException:
                self.anchor.close()
                raise
        except BlockingIOError:
            raise StorageBusyError(
                f"{directory} is being written by another open storage. Nothing was changed; close "
                'that one, or give each process its own subdirectory with shard= (such as "auto").'
            ) from None
        except OSError as error:
            raise WriteError(
                f"{directory} cannot be used as a run directory: {error.strerror} "
                f"({directory / error.filename if error.filename else directory}). Nothing was "
                "logged; choose another output_dir."
            ) from error
        if not self._lock.enforced:
            warn(
                f"{directory} is on a file system without locks: see that only one "
                "process writes it."
            )

    def find(self, stream: str) -> Path:
        """Return where the run is now or, if it was deleted, where it will be made again."""
        path = self.anchor.find() or self.anchor.path
        ours, its = read_manifest(path), read_manifest(path / stream) if stream else None
        if (ours and ours.id != self.run_id) or (its and its.kind != "stream"):
            raise WriteError(
                f"Another run has {path / stream} now, and it is left as it is. Nothing was saved; "
                "move that run away, or go on in a new storage."
            )
        return path

    def open_exit_file(self, attempt_id: str) -> int:
        """Return a descriptor of the file for the process's exit code. It outlasts the claim."""
        with (self.anchor.top / EXIT_CODE.format(attempt_id)).open(create=True) as file:
            return os.dup(file.fileno())

    def renew(self) -> None:
        """Follow the writer into the directory that it has made in place of a deleted one."""
        with suppress(OSError, ReadError):
            anchor = Anchor.open(self.anchor.find() or self.anchor.path)
            try:
                manifest = read_manifest(anchor.top)
                if manifest and manifest.id == self.run_id and not self._is_released:
                    earlier, self._lock = self._lock, Lock(anchor.top / OWNER_LOCK)
                    earlier.release()
                    self.anchor.become(anchor)
            finally:
                anchor.close()
        if self._is_released:
            self.release()

    def release(self) -> None:
        """Let another storage in. A writer may still need the directory, to drain the queue."""
        self._is_released = True
        self._lock.release()

    def close(self) -> None:
        self.release()
        self.anchor.close()

    def forget(self) -> None:
        """Close this process's copies only, as a forked child must."""
        self._lock.forget()
        self.anchor.close()

    def _take(self, look: Look) -> Lock:
        top = self.anchor.top
        read_manifest(top)  # It refuses a newer format.
        look(top)
        (top / PRIVATE_DIR).mkdir()
        lock = Lock(top / OWNER_LOCK)
        try:
            if (manifest := read_manifest(top)) and manifest.kind == "stream":
                try_locks_of_its_run(top)
        except BaseException:
            lock.release()
            raise
        return lock


def claim(directory: Path, look: Look, timeout_s: float) -> Claim:
    claiming = in_background(lambda: Claim(directory, look))
    if not claiming.wait(timeout_s):
        claiming.then(lambda: None if claiming.error else claiming.result().close())
        raise WriteError(
            f"{directory} has not answered for {timeout_s:g} s. "
            "Nothing was logged; check its disk, or raise stall_timeout=."
        )
    return claiming.result()


def refuse_another_runs_mark(top: HeldPath, mark: Mapping[str, Any]) -> None:
    """Refuse it, unless there is no run here: the machine that had the rows may be gone."""
    if manifest := read_manifest(top):
        fits = mark["run"] in (manifest.id, manifest.continues)
    else:
        fits = not any(
            name in BUILT_IN_SINKS.values() or "tfevents" in name for name in top.names()
        )
    if not fits:
        raise ValueError(
            f"resume= is a mark of another run than the one in {top}. Nothing was changed; use "
            "that run's directory, or an empty one, or resume by step."
        )


def refuse_late_rank(directory: Readable, own: Rank) -> None:
    """Refuse a directory that has the rows of another rank of this job, though it has let go."""
    other = last_logging_rank(directory)
    if other and other.shard != own.shard and other._replace(shard=own.shard) == own:
        raise StorageBusyError(
            f"{directory} is written by {other.shard} of this job, and this is {own.shard}. "
            'Nothing was changed; give each process its own subdirectory with shard="auto", or log '
            "on one rank only."
        )


def last_logging_rank(directory: Readable) -> Rank | None:
    logging, _ = _split_attempts(directory)
    match logging[-1].get("rank") if logging else None:
        case {"shard": str(shard), "job_size": int(size), "job": str() | None as job}:
            return Rank(shard, size, job)
    return None


def was_idle(directory: Readable) -> bool:
    """Say whether the last attempt logged no row here, as when the job had fewer ranks."""
    logging, idle = _split_attempts(directory)
    return bool(idle) or not logging


def _split_attempts(directory: Readable) -> tuple[list[Attempt], list[Attempt]]:
    """Return the attempts that began before the last row, and those that came after it."""
    attempts, pulse = list(read_attempts(directory).values()), read_pulse(directory)
    last_row_time = (pulse and pulse.last_row_time) or 0.0
    count = sum((attempt["started"] or 0.0) <= last_row_time for attempt in attempts)
    return attempts[:count], attempts[count:]
