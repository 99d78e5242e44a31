"""Keeping our file descriptors from forked children, and off stdin, stdout and stderr.

A child closes its copies of our sockets and locks, but only of those that it can find. One that is
still being made would stay open for as long as the child lives, so a fork waits for `no_fork`.

A new descriptor gets the lowest free number. If the program has closed stderr, whatever a native
library then prints would land in the queue or in a run's file. `reserve_stdio` prevents that.
"""

import _thread
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from steptally.util.background import Promise

_PATIENCE_S = 5.0

_forking = _thread.RLock()  # Held from before a fork until after it.
_blocks_under_way: set[Promise[None]] = set()

_STANDARD = range(3)


@contextmanager
def no_fork() -> Iterator[None]:
    """Delay other threads' forks until the block ends. It must not wait for another such block."""
    ended: Promise[None] = Promise()
    try:
        with _forking:
            _blocks_under_way.add(ended)
        yield
    finally:
        _blocks_under_way.discard(ended)
        ended.settle()


def _wait_for_blocks() -> None:
    for block in _blocks_under_way.copy():
        block.wait(_PATIENCE_S)
        _blocks_under_way.discard(block)  # One that is stuck on a disk delays only this fork.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_blocks)  # It runs after the hook below.
    os.register_at_fork(  # These are C functions, so a Ctrl-C cannot leave the lock held.
        before=_forking.acquire,
        after_in_parent=_forking.release,
        after_in_child=_forking._at_fork_reinit,  # type: ignore[attr-defined]  # noqa: SLF001
    )


def reserve_stdio() -> None:
    """Fill those that are closed. Writing to them still fails, and an exec closes them again."""
    for fd in _STANDARD:
        try:
            os.get_inheritable(fd)  # Unlike `fstat`, it keeps the GIL.
        except OSError:
            with suppress(OSError):
                if (filler := os.open(os.devnull, os.O_RDONLY)) not in _STANDARD:
                    os.close(filler)


# Also now: during an open, another thread's short-lived file could hide that one is free.
reserve_stdio()
