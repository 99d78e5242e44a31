"""The two locks of a directory, which the system releases when their holder dies.

The caller holds the owner's lock while its storage is open. The writer holds the other until the
last row is written. So a newcomer can tell a live run, which it must leave alone, from a draining
one, which it waits for.

A run's locks also stand for its streams, or thousands of those would need two descriptors each. A
stream's own are only tried, by its run and by a storage that is opened in the stream's directory.
Only a stream that is reached through a link keeps one, since other runs may have the same link.
"""

import errno
import os
import weakref
from contextlib import suppress

from steptally.errors import ReadError
from steptally.schema.layout import PRIVATE_DIR
from steptally.schema.manifest import read_manifest
from steptally.util.descriptors import no_fork
from steptally.util.disk import Anchor, File, HeldPath

OWNER_LOCK = f"{PRIVATE_DIR}/owner.lock"
WRITER_LOCK = f"{PRIVATE_DIR}/writer.lock"

_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}

_files: weakref.WeakSet[File] = weakref.WeakSet()


class Lock:
    """Raises BlockingIOError if another holds it. `enforced` is False where there are no locks."""

    def __init__(self, path: HeldPath) -> None:
        with no_fork():
            self.file = path.open(create=True)
            _files.add(self.file)
        self.enforced = True
        try:
            self.file.lock()
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                self.forget()
                raise
            self.enforced = False

    def release(self) -> None:
        if self.enforced and not self.file.closed:
            with suppress(OSError, ValueError):  # Another thread has just released it.
                self.file.unlock()
        self.forget()

    def forget(self) -> None:
        """Close this process's copy only, as a forked child must."""
        self.file.close()


def try_locks_of_its_run(stream: HeldPath, unless_id: str | None = None) -> None:
    """Raise BlockingIOError if the directory is a stream of a run that is being written."""
    real = stream.resolve()
    for above in real.parents:
        with suppress(ReadError, PermissionError):
            manifest = read_manifest(top := Anchor(above, None).top)
            is_listed = manifest and real.relative_to(above).as_posix() in manifest.streams
            if manifest and is_listed and manifest.id != unless_id:
                for name in (OWNER_LOCK, WRITER_LOCK):
                    Lock(top / name).release()


def _leave_to_parent() -> None:
    """A forked child's copy would keep a lock held after its parent has died."""
    for file in list(_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
