"""This process's part of a run. The first to open the run has its directory; others get a shard.

- A fork or an unpickled copy joins the run when it first logs. It starts at the sender's step, and
  the sender's next `log` goes on after the processes that have ended.
- A process that calls `init` joins at once. With `mode="shared"` it also joins a run that has
  ended, and with `x_primary=False` it always takes a shard. After a resume, it goes on after the
  run's last step, whichever shard it gets.
- Of two processes' changes to one key of the config or the summary, the later counts.
- The run's status is the first process's, unless another is running or has failed. So a pool's
  killed workers do not count.
"""

import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from steptally.errors import StorageBusyError
from steptally.integrations.wandb.errors import UsageError
from steptally.schema.layout import ALERTS_STREAM, MANIFEST
from steptally.schema.manifest import read_manifest
from steptally.schema.wandb_record import ARTIFACTS, FILES, RECORD
from steptally.storage.hosted import HostedStorage

SHARDS = "process[0-9]*"
_KEPT_FOLDERS = re.compile(rf"{FILES}|{ARTIFACTS}|{ALERTS_STREAM}|process\d+")


class Shard:
    """Holds this process's storage of a run, which a fork or an unpickled copy opens on first use.

    A disabled run has no directory.
    """

    def __init__(self, directory: Path | None, sinks: Sequence[str] | None) -> None:
        self.directory = directory
        self._options: dict[str, Any] = {"sinks": sinks} if sinks else {}
        self.when_opened: list[Callable[[HostedStorage], None]] = []
        self.when_finished: list[Callable[[], None]] = []  # The last one is called first.
        self.starter: int | None = None  # The process that called `init`.
        self.is_finished = self.is_synced = False
        # By process id, so that a fork takes over neither.
        self._storages: dict[int, HostedStorage] = {}
        self._guards: dict[int, threading.RLock] = {}

    @property
    def opened(self) -> HostedStorage | None:
        return self._storages.get(os.getpid())

    @property
    def storage(self) -> HostedStorage:
        if self.is_finished:
            raise UsageError("This run is finished, so nothing was logged. Call wandb.init().")
        return self.opened or self.open()

    def open(self, *, may_lead: bool = False, first_step: int | None = None) -> HostedStorage:
        """Open the first shard that is free. With `first_step`, rewind the whole run to it."""
        if self.directory and not (self.directory / RECORD).exists():
            raise UsageError(f"The run in {self.directory} is not there, so nothing was logged.")
        with self._guards.setdefault(os.getpid(), threading.RLock()):
            if self.opened is None:
                storage = self._open_first_free(may_lead, first_step)
                storage.kept_folders = _KEPT_FOLDERS
                self._storages[os.getpid()] = storage
                for prepare in self.when_opened:
                    prepare(storage)
            return self._storages[os.getpid()]

    def release(self) -> None:
        """Close the storage, but not the run."""
        if storage := self.opened:
            storage.close()
            del self._storages[os.getpid()]

    def is_alone(self) -> bool:
        return bool(self.opened) and not any(map(HostedStorage.is_in_use, self.others()))

    def flush(self) -> None:
        if storage := self.opened:
            storage.flush_history()

    def others(self) -> dict[Path, int]:
        """Return the other processes' directories, each with when it was last opened or closed."""
        own, found = self.opened and self.opened.output_dir, {}
        for directory in directories_of(self.directory) if self.directory else ():
            with suppress(OSError):
                if directory != own:
                    found[directory] = (directory / MANIFEST).stat().st_mtime_ns
        return found

    def next_step_of_others(self) -> int:
        """Only those that have closed count, since the others' steps depend on the moment."""
        manifests = filter(None, map(read_manifest, self.others()))
        highest = [(manifest.closed or {}).get("highest_step") for manifest in manifests]
        return max([step + 1 for step in highest if step is not None], default=0)

    def _open_first_free(self, may_lead: bool, first_step: int | None) -> HostedStorage:
        resume = first_step
        if first_step is not None and (written := self.others()):
            names = [None if each == self.directory else each.name for each in written]
            if names != [None] or not may_lead:
                HostedStorage(self.directory, **self._options).rewind_shards(names, first_step)
                resume = None
        # A shard whose process has ended is used again, or each epoch's workers would add more.
        for name in chain([None] * may_lead, map("process{}".format, count(1))):
            with suppress(StorageBusyError):
                storage = HostedStorage(
                    self.directory, first_step, resume=resume, shard=name, **self._options
                )
                # A shard may be a pool's worker, which is killed as a matter of course.
                return (storage.as_helper() if name else storage).open()
        raise AssertionError("the names never end")


def directories_of(run: Path) -> list[Path]:
    return [run, *run.glob(SHARDS)]
