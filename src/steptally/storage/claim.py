"""Becoming the one live storage of a directory. What is refused here leaves it untouched."""

import os
from pathlib import Path

from steptally.channel.locks import OWNER_LOCK, Lock
from steptally.errors import StorageBusyError, WriteError
from steptally.layout import PRIVATE_DIR, read_manifest
from steptally.storage.marks import Mark
from steptally.storage.notices import warn


def claim(directory: Path, mark: Mark | None) -> Lock:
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
