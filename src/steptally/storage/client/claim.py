"""Becoming the one live storage of a directory. What is refused here leaves it untouched."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steptally.errors import ReadError, StorageBusyError, WriteError
from steptally.rundir.locks import OWNER_LOCK, Lock, try_locks_of_its_run
from steptally.schema.layout import BUILT_IN_SINKS, EXIT_CODE, PRIVATE_DIR
from steptally.schema.manifest import read_manifest
from steptally.util.background import in_background
from steptally.util.disk import Anchor, HeldPath
from steptally.util.notices import warn

# It sees the directory before anything in it has changed, and may raise to refuse it.
Look = Callable[[HeldPath], None]


class Claim:
    """The directory itself, which each writer is handed, and its owner's lock. Methods block."""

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
        """Return a descriptor, which outlasts the claim."""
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
    """A directory without a run takes any mark: the machine that had the rows may be gone."""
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
