"""An adapter's hold on a run directory, for hosts with no reliable beginning or end.

Hosts log after their "end" hook, forget to close, pickle their loggers and point several at one
directory. So the adapters of a process share one storage a directory. Any of them may close it,
and the next to log opens it again.
"""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steptally.errors import StorageBusyError, StorageClosedError
from steptally.integrations._storage import HostedStorage
from steptally.sinks import Sink
from steptally.storage.settings import check_output_dir

# Given again, these would rewind the run, or repeat a warning, at every reopening.
_FIRST_OPEN_ONLY = ("resume", "start_iter", "config")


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


def absolute(directory: str | os.PathLike[str]) -> Path:
    if (checked := check_output_dir(directory)) is None:
        raise TypeError("the directory must be a path, not None")
    return Path(checked).expanduser().absolute()


class Lease:
    """`options` are those of `EventStorage`. The newest lease with any decides them for all."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        options: dict[str, Any],
        *,
        shard_if_busy: bool = False,
    ) -> None:
        self.directory = absolute(directory)
        self._options = check_options(options)
        self._shard_if_busy = shard_if_busy
        self._is_new = True
        self._held: _Shared | None = None

    def __getstate__(self) -> dict[str, Any]:
        self.close()  # The copy is usually for another process, which needs the directory.
        return self.__dict__.copy()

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

    def _key(self) -> tuple[str, object]:
        return os.path.realpath(self.directory), self._options.get("shard")

    def _acquire(self) -> _Shared:
        if (held := self._held) and held.storage.writable:
            return held
        with _guard:
            held = _shared.get(self._key())
            if held and self._must_reopen():
                held.storage.close()
            if not (held and held.storage.writable):
                held = _shared[self._key()] = _Shared(self._open())
            self._options = {k: v for k, v in self._options.items() if k not in _FIRST_OPEN_ONLY}
            self._held, self._is_new = held, False
            return held

    def _must_reopen(self) -> bool:
        return self._is_new and bool(self._options)

    def _open(self) -> HostedStorage:
        try:
            return HostedStorage(self.directory, **self._options).open()
        except StorageBusyError:
            if not self._shard_if_busy:
                raise
        options: dict[str, Any] = {**self._options, "shard": f"process{os.getpid()}"}
        return HostedStorage(self.directory, **options).open()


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
