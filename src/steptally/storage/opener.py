"""Opening a run on a thread, since that imports modules and waits for a disk.

Nothing can stop that thread. If all who wait for it are cancelled or interrupted, it closes what it
has opened. A later open that finds the directory busy meanwhile waits for that.
"""

import _thread
from pathlib import Path
from typing import TYPE_CHECKING

from steptally.errors import StorageBusyError, StorageClosedError
from steptally.storage import process
from steptally.storage.attempt import AttemptTracker
from steptally.storage.settings import Settings
from steptally.util.background import Promise, done, in_background, running_loop
from steptally.util.descriptors import reserve_stdio

if TYPE_CHECKING:
    from steptally.storage.open_run import OpenRun
    from steptally.storage.stream import Stream

_ABANDONED = "The open was abandoned."

_abandoned: set[Promise[None]] = set()


class Opener:
    """Opens one run, for any number of waiters.

    `directory` is the user's path or, for a nested storage, a name below the stream it is `inside`.
    """

    def __init__(
        self, settings: Settings, directory: Path | None, inside: "tuple[OpenRun, Stream] | None"
    ) -> None:
        reserve_stdio()  # Before our threads start, whose short-lived files could hide a free one.
        self.waiters: set[object] = set()
        if inside and directory and not settings.mirror and (outer := inside[0].settings).mirror:
            parts = outer.mirror, outer.shard, inside[1].name, directory.name
            settings = settings._replace(mirror="/".join(filter(None, parts)))
        self._settings = settings
        self._directory = directory
        self._inside = inside
        self._loop = running_loop()
        self._attempt = AttemptTracker()
        self._ticket = _thread.allocate_lock()  # Whoever takes it settles `_opened`.
        self._opened: Promise[OpenRun] = Promise()
        self._undone: Promise[None] = Promise()

    def join(self, waiter: object) -> "Promise[OpenRun]":
        """Promise the open run. Whatever happens here or afterwards, `leave` must follow."""
        self.waiters.add(waiter)
        in_background(self._open_once)
        return self._opened

    def leave(self, waiter: object, *, is_adopted: bool) -> None:
        """Stop waiting. If no waiter is left and no storage has the run, close it again."""
        self.waiters.discard(waiter)
        if not (self.waiters or is_adopted):
            _abandoned.add(self._undone)
            self._opened.then(self._undo)
            if self._ticket.acquire(False):
                self._opened.settle(error=StorageClosedError(_ABANDONED))

    def undone(self) -> Promise[None]:
        """If the open was abandoned, promise that the directory is free again."""
        return self._undone if self._undone in _abandoned else done(None)

    def _open_once(self) -> None:
        if self._ticket.acquire(False):
            self._opened.fulfil(self._open)

    def _open(self) -> "OpenRun":
        if self._directory and not self._inside and self._settings.writer == "process":
            process.link(on_thread=False).warm_up()
        from steptally.storage.resume.departed import rewind_departed

        run = self._open_own()
        if run.directory is not None:
            rewind_departed(self._settings, run.directory)
        return run

    def _open_own(self) -> "OpenRun":
        from steptally.storage.open_run import OpenRun

        directory, in_the_way = self._find_directory(), _abandoned - {self._undone}
        while True:
            try:
                return OpenRun(
                    self._settings, directory, self._attempt, self._loop, self._check_wanted
                )
            except StorageBusyError:
                if not in_the_way:
                    raise
            in_the_way.pop().wait(self._settings.stall_timeout)

    def _find_directory(self) -> Path | None:
        if self._directory is None:
            return None
        if self._inside is None:
            directory = self._directory.expanduser()
        elif above := self._inside[0].directory_of(self._inside[1]):
            directory = above / self._directory
        else:
            return None
        return directory / (self._settings.shard or "")

    def _check_wanted(self) -> None:
        if not self.waiters:  # A late rewind could take rows that a retry has logged since.
            raise StorageClosedError(_ABANDONED)

    def _undo(self) -> None:
        self._undone.then(lambda: _abandoned.discard(self._undone))
        if self._opened.error:
            self._undone.settle()
        else:
            run = self._opened.result()
            self._attempt.end_as("interrupted")
            run.closed.then(self._undone.settle)
            run.start_closing()
