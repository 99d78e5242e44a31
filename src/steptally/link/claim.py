"""Becoming the one live storage of a directory. What is refused here leaves it untouched."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steptally.background import in_background
from steptally.errors import StorageBusyError, WriteError
from steptally.layout import PRIVATE_DIR
from steptally.locks import OWNER_LOCK, Lock
from steptally.manifest import read_manifest
from steptally.notices import warn


def claim(directory: Path, mark: Mapping[str, Any] | None, timeout_s: float) -> Lock:
    claiming = in_background(lambda: _lock(directory, mark))
    if not claiming.wait(timeout_s):
        claiming.then(lambda: None if claiming.error else claiming.result().release())
        raise WriteError(
            f"{directory} has not answered for {timeout_s:g} s. "
            "Nothing was logged; check its disk, or raise stall_timeout=."
        )
    return claiming.result()


def _lock(directory: Path, mark: Mapping[str, Any] | None) -> Lock:
    try:
        manifest = read_manifest(directory)
        if mark is not None and (manifest is None or manifest.id != mark["run"]):
            raise ValueError(
                f"resume= is a mark of another run than the one in {directory}. Nothing was "
                "changed; use that run's directory and shard, or resume by step."
            )
        os.makedirs(directory / PRIVATE_DIR, exist_ok=True)
        lock = Lock(directory / OWNER_LOCK)
    except BlockingIOError:
        raise StorageBusyError(
            f"{directory} is being written by another open storage. Nothing was changed; close "
            'that one, or give each process its own subdirectory with shard= (such as "auto").'
        ) from None
    except OSError as error:
        raise WriteError(
            f"{directory} cannot be used as a run directory: {error.strerror} "
            f"({error.filename}). Nothing was logged; choose another output_dir."
        ) from error
    if not lock.enforced:
        warn(f"{directory} is on a file system without locks: see that only one process writes it.")
    return lock
