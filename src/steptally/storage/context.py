"""What a process has one of: the current storage, its writers, and what exit and fork must do."""

import atexit
import os
import sys
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

from steptally.errors import NoStorageError, SteptallyError
from steptally.storage.link import Link
from steptally.storage.notices import warn

if TYPE_CHECKING:
    from steptally.storage.event_storage import EventStorage
    from steptally.storage.session import Session

entered: ContextVar[tuple["EventStorage", ...]] = ContextVar("steptally_entered", default=())
open_roots: dict["EventStorage", None] = {}
sessions: set["Session"] = set()

_links: dict[bool, Link] = {}
_links_guard = threading.Lock()
_parents_links: list[Link] = []  # Kept, or a child would warn of a process it never started.


def innermost() -> "EventStorage | None":
    return next((storage for storage in reversed(entered.get()) if storage._is_open), None)


def get_event_storage() -> "EventStorage":
    """Return the storage whose `with` block this code is in, or else the process's only one."""
    if storage := innermost():
        return storage
    candidates = [storage for storage in list(open_roots) if not storage._is_nested]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise NoStorageError(
            f"{len(candidates)} storages are open, and this code is in the `with` block of none. "
            "Pass it the one you mean."
        )
    raise NoStorageError(
        "No storage is open in this process. Call this inside `async with EventStorage(...)`; "
        "a child process opens its own, with shard=."
    )


def link(*, on_thread: bool) -> Link:
    with _links_guard:
        util = sys.modules.get("multiprocessing.util")
        if not _links and util and sys.modules["multiprocessing"].parent_process():
            # A forked multiprocessing child skips atexit, but not this.
            util.Finalize(None, _close_everything, exitpriority=0)
        if on_thread not in _links:
            _links[on_thread] = Link(on_thread=on_thread)
        return _links[on_thread]


def _close_everything() -> None:
    for closing in [storage._start_closing() for storage in reversed(list(open_roots))]:
        try:
            closing.result()
        except SteptallyError as error:
            warn(str(error))
    with suppress(KeyError):
        while True:
            _links.popitem()[1].end()


def _leave_to_parent() -> None:
    global _links_guard
    _links_guard = threading.Lock()
    for inherited in _links.values():
        inherited.forget()
    _parents_links.extend(_links.values())
    _links.clear()
    reason = (
        "This storage belongs to the process that forked this one, so nothing was logged. "
        "Open one here, with a shard= of its own."
    )
    for session in list(sessions):
        session.forget(reason)
    for storage in list(open_roots):
        storage._disown(reason)


# At import, so that handlers which the program registers later run earlier, and can still log.
atexit.register(_close_everything)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
