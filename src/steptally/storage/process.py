"""The open runs and the writers of this process, and what happens to them at an exit or a fork."""

import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING, Protocol

from steptally.storage.attempt import AttemptTracker
from steptally.util import descriptors  # noqa: F401  Its guards must be in place before any open.
from steptally.util.background import Promise
from steptally.util.notices import warn

if TYPE_CHECKING:
    from steptally.storage.client.link import Link


class _Closable(Protocol):
    """What an exit or a fork needs from an `OpenRun`."""

    closed: Promise[None]
    attempt: AttemptTracker

    def start_closing(self) -> None: ...
    def take_close_error(self) -> BaseException | None: ...
    def leave_to_parent(self) -> None: ...


runs: dict[_Closable, None] = {}  # Each stays until its last row is written.

_links: dict[bool, "Link"] = {}
_links_guard = threading.Lock()
_parents_links: list["Link"] = []  # Kept, or a child would warn of a process it never started.


def link(*, on_thread: bool) -> "Link":
    from steptally.storage.client.link import Link

    with _links_guard:
        if not _links:
            _close_when_this_child_ends()
        if on_thread not in _links:
            _links[on_thread] = Link(on_thread=on_thread)
        return _links[on_thread]


def close_everything() -> None:
    closing = list(reversed(runs.copy()))
    for run in closing:
        run.start_closing()
    for run in closing:
        run.closed.wait()
        if error := run.take_close_error():
            warn(str(error))
    while _links:
        _links.popitem()[1].end()


def _close_when_this_child_ends() -> None:
    """Close in a finalizer of multiprocessing, since a child that it forked skips atexit."""
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process():
        if util.is_exiting():
            _close_after_other_threads()
        else:
            util.Finalize(None, _close_after_other_threads, exitpriority=0)


def _close_after_other_threads() -> None:
    """Wait for threads that may still log. Before Python 3.13, finalizers run before they end."""

    def others() -> list[threading.Thread]:
        alive = [thread for thread in threading.enumerate() if thread.is_alive()]
        return [t for t in alive if not t.daemon and t is not threading.current_thread()]

    def wait_and_close() -> None:
        while threads := [thread for thread in others() if thread.name != "steptally-exit"]:
            threads[0].join()
        close_everything()

    for run in runs.copy():
        run.attempt.look_for_exception()  # Only this thread can see it.
    if others():
        threading.Thread(target=wait_and_close, name="steptally-exit", daemon=False).start()
    else:
        close_everything()


def _leave_to_parent() -> None:
    global _links_guard
    _links_guard = threading.Lock()
    for inherited in _links.values():
        inherited.leave_to_parent()
    _parents_links.extend(_links.values())
    _links.clear()
    for run in list(runs):
        run.leave_to_parent()


# At import, so that handlers which the program registers later run earlier, and can still log.
atexit.register(close_everything)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
