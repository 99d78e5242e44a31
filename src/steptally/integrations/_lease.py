"""An adapter's hold on a run directory, for hosts with no reliable beginning or end.

Hosts log after their "end" hook, forget to close, pickle their loggers and point several at one
directory. So the adapters of a process share one storage a directory. Any of them may close it,
and the next to log opens it again.

A rewind cannot wait for that first use, which may come after the training. A lease does it when it
is made, and lets go again: the process that will log may be a child, or another rank.

No trainer is stopped for what the directory holds. One that resumes is followed to its step, and
another experiment gets a new directory beside it.

A `resume=` of the user's rewinds once. A later stage, a copy in another process and a reopening
after `close` do not rewind again.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steptally.errors import ResumeError, StorageBusyError, StorageClosedError, WriteError
from steptally.formats.sink import Sink
from steptally.integrations._earlier_runs import (
    Past,
    RowTest,
    changed_keys,
    new_sibling,
    resumed_sibling,
    siblings_by_likeness,
)
from steptally.schema.layout import MANIFEST
from steptally.schema.mirror import implied_url
from steptally.storage.hosted import HostedStorage, check_output_dir
from steptally.util.notices import warn

# Given again, these would rewind the run, or repeat a warning, at every reopening.
_FIRST_OPEN_ONLY = ("resume", "start_iter", "config")
_OTHERS_REWIND_S = 5.0


@dataclass
class _Shared:
    storage: HostedStorage
    outlets: dict[tuple[str, str], HostedStorage] = field(default_factory=dict)


_shared: dict[tuple[str, object], _Shared] = {}
_guard = threading.RLock()


def _replace_guard() -> None:
    global _guard
    _guard = threading.RLock()  # Another thread may have held it at the fork.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_guard)


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    """Refuse bad `EventStorage` options now, and not in the middle of training."""
    HostedStorage(None, **options)
    return options


def says_resume(options: Mapping[str, Any]) -> bool:
    """Say whether the user chose where the run goes on. That choice overrides the trainer's."""
    return options.get("resume") is not None and options["resume"] is not False


def absolute(directory: str | os.PathLike[str]) -> Path:
    if (checked := check_output_dir(directory)) is None:
        raise TypeError("the directory must be a path, not None")
    return Path(checked).expanduser().absolute()


class Lease:
    """Gives an adapter the open storage of a directory, and opens it again after a close.

    `options` are those of `EventStorage`. The newest lease that has any decides them for all.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        options: dict[str, Any],
        *,
        shard_if_busy: bool = False,
    ) -> None:
        settings = HostedStorage(None, **options).settings
        self._named = absolute(directory)
        self._chosen: Path | None = None  # Among the named directory and its siblings.
        self._options = options
        self._config, self._shard = settings.config, settings.shard
        self.hparams: Mapping[str, Any] = {}  # Without a config, these tell the siblings apart.
        self._follows = not says_resume(options)
        self._shard_if_busy = shard_if_busy
        self._is_new = True
        self._held: _Shared | None = None
        self._patience_s = 0.0
        self._restore_siblings()
        if not isinstance(options.get("resume"), bool | None):
            self._rewind()

    def __getstate__(self) -> dict[str, Any]:
        self.close()  # The copy is usually for another process, which needs the directory.
        return self.__dict__.copy()

    @property
    def directory(self) -> Path:
        return self._chosen or self._siblings()[0][0]

    @property
    def has_run(self) -> bool:
        return (self._own_part(self.directory) / MANIFEST).exists()

    @property
    def storage(self) -> HostedStorage:
        return self._acquire().storage

    def use(self, action: Callable[[HostedStorage], object]) -> None:
        """Log something, even if another thread closes the shared storage just then."""
        try:
            action(self.storage)
        except StorageClosedError:
            with _guard:
                action(self.storage)

    def flush(self) -> None:
        if self._held:
            self._held.storage.flush_history()

    def close(self) -> None:
        with _guard:
            held, self._held = self._held, None
            if held:
                if _shared.get(self._key()) is held:
                    del _shared[self._key()]
                held.storage.close()

    def close_by(self, error: BaseException | None) -> None:
        """Close with the host's own verdict. An error is recorded even if nothing was logged."""
        with _guard:
            if held := self._acquire() if error else self._held:
                held.storage.end_by(error)
            self.close()

    def close_for_all(self) -> None:
        """Close the run whoever opened it: a trainer that raised has left it open."""
        with _guard:
            self._held = _shared.get(self._key())
            self.close()

    def read_past(self, is_trainers: RowTest) -> Past:
        """Read the run's steps, for `begin` or `go_on`."""
        if (held := _shared.get(self._key())) and held.storage.writable:
            held.storage.flush_history()
        own = self._own_part(self.directory)
        return Past.read(own, is_trainers) if self._follows else Past((), is_trainers)

    def follow(self, is_trainers: RowTest, step: int) -> None:
        """Follow a trainer that will not log below `step`. At 0, it starts from nothing."""
        if step:
            self.find_resumed(is_trainers, step)
            self.go_on(self.read_past(is_trainers), step)
        else:
            self.begin(self.read_past(is_trainers))
        self._acquire()  # A training that dies before its first row is then on record too.

    def find_resumed(self, is_trainers: RowTest, step: int) -> None:
        """Choose the sibling that a checkpoint at `step` has come from."""
        if not self._follows or (siblings := self._siblings()) == [[self._named]]:
            return
        self.close_for_all()
        for equals in siblings:
            equals.sort(key=lambda directory: directory != self._chosen)
        found = resumed_sibling(
            siblings, step, lambda each: Past.read(self._own_part(each), is_trainers)
        )
        if self._chosen not in (None, found):
            warn(f"This run resumes in {found}, and not in {self._chosen}.")
        self._chosen, self._options = found, self._options | {"config": self._config}

    def find_trained(self, is_trainers: RowTest) -> None:
        """Choose a sibling for a trained model's evaluation, unless this lease has one already."""
        if self._chosen is None:
            self.find_resumed(is_trainers, 0)

    def begin(self, past: Past) -> None:
        """Follow a trainer that starts from nothing."""
        if past.trainer_steps:
            self.close_for_all()
            self._move_to_sibling(f"{self.directory} has the rows of an earlier training")

    def go_on(self, past: Past, step: int) -> None:
        """Follow a trainer that has resumed, and will not log below `step`."""
        resume = past.resume_option(step)
        if not self._follows or (resume is True and self._held and self._held.storage.writable):
            return
        self.close_for_all()
        self._options = self._options | {"resume": resume, "start_iter": step}
        try:
            self._acquire()
        except ValueError as error:  # Such as a user's sink that cannot be rewound by step.
            warn(f"This run goes on after its last row, and may repeat steps: {error}")
            self._options = self._options | {"resume": True}

    def _own_part(self, run: Path) -> Path:
        return run / (self._shard or "")

    def _siblings(self) -> list[list[Path]]:
        return siblings_by_likeness(self._named, self._config or self.hparams)

    def _restore_siblings(self) -> None:
        """Fetch what a mirror has of these runs, since one is chosen before the open."""
        url = self._options.get("mirror") or implied_url(self._named)
        if not url or _is_imported_again():
            return
        above, _, name = url.rstrip("/").rpartition("/")
        endings = [""]
        if not above.endswith(":/"):  # A whole bucket has no siblings.
            with suppress(WriteError):  # The credentials may cover only the run's own prefix.
                found = HostedStorage.ask_mirror("folders", above)
                own = re.compile(rf"{re.escape(name)}(-\d+)?")
                endings = [match[1] or "" for match in map(own.fullmatch, found) if match]
        for ending in endings:
            directory = f"{self._named}{ending}"
            HostedStorage.ask_mirror(
                "fetch", url.rstrip("/") + ending, directory, [self._shard or ""]
            )

    def _own_options(self) -> dict[str, Any]:
        """A sibling's mirror is named as the sibling is."""
        if not (url := self._options.get("mirror")):
            return self._options
        ending = self.directory.name.removeprefix(self._named.name)
        return self._options | {"mirror": url.rstrip("/") + ending}

    def _key(self) -> tuple[str, object]:
        return os.path.realpath(self.directory), self._options.get("shard")

    def _rewind(self) -> None:
        resume, first_step = self._options["resume"], self._options.get("start_iter")
        if first_step is None and not isinstance(resume, Mapping):
            first_step = resume
        if (isinstance(resume, Mapping) or self.directory.exists()) and not _is_imported_again():
            try:
                first_step = self._acquire(may_shard=False).storage.iter
                self.close()
            except StorageBusyError:
                if not self._shard_if_busy:
                    return  # Another rank may have it. If it stays busy, the first use says so.
            finally:
                self._patience_s = _OTHERS_REWIND_S
        self._options = self._options | {"resume": True, "start_iter": first_step}

    def _acquire(self, *, may_shard: bool = True) -> _Shared:
        if (held := self._held) and held.storage.writable:
            return held
        with _guard:
            self._chosen = self.directory
            held = _shared.get(self._key())
            if held and self._must_reopen():
                held.storage.close()
            if not (held and held.storage.writable):
                held = _shared[self._key()] = _Shared(self._open(may_shard and self._shard_if_busy))
            self._options = {k: v for k, v in self._options.items() if k not in _FIRST_OPEN_ONLY}
            self._held, self._is_new = held, False
            return held

    def _must_reopen(self) -> bool:
        """Say whether the shared storage must be opened again, to take this lease's options."""
        return self._is_new and bool(self._options)

    def _open(self, may_shard: bool) -> HostedStorage:
        """Other ranks that were given the same `resume` hold the directory for a moment."""
        deadline, self._patience_s = time.monotonic() + self._patience_s, 0.0
        while True:
            try:
                return HostedStorage(self.directory, **self._own_options()).open()
            except ResumeError:
                if says_resume(self._options):
                    raise
                changed = ", ".join(sorted(changed_keys(self.directory, self._config))[:10])
                self._move_to_sibling(f"{self.directory} has a run with another config ({changed})")
            except StorageBusyError:
                if time.monotonic() < deadline:
                    time.sleep(0.05)
                elif may_shard:
                    break
                else:
                    raise
        options: dict[str, Any] = {**self._own_options(), "shard": f"process{os.getpid()}"}
        return HostedStorage(self.directory, **options).open()

    def _move_to_sibling(self, reason: str) -> None:
        self._chosen = new_sibling(self._named, self._shard)
        self._options = self._options | {"config": self._config}
        warn(f"This run goes to {self._chosen}, since {reason}.")


def _is_imported_again() -> bool:
    """A spawned child, such as a data loader's worker, first runs the top level of the script."""
    module = sys.modules.get("multiprocessing")
    return bool(module and getattr(module.current_process(), "_inheriting", False))


class OutletLease(Lease):
    """For a directory in another tool's layout, where each file gets rows of its own."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__(directory, {"sinks": ()})

    def outlet(self, subdirectory: str, sink: Sink) -> HostedStorage:
        held, key = self._acquire(), (subdirectory, sink.name)
        if key not in held.outlets:
            held.outlets[key] = held.storage.outlet(subdirectory, [sink])
        return held.outlets[key]

    def _must_reopen(self) -> bool:
        return False
