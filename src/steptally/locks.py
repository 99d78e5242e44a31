"""The two locks of a directory, which the system releases when their holder dies.

The caller holds the owner's lock while its storage is open. The writer holds the other until the
last row is written. So a newcomer can tell a live run, which it must leave alone, from a draining
one, which it waits for.
"""

import errno
import os
import sys
from pathlib import Path

from steptally.layout import PRIVATE_DIR

OWNER_LOCK = f"{PRIVATE_DIR}/owner.lock"
WRITER_LOCK = f"{PRIVATE_DIR}/writer.lock"

_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


class Lock:
    """Raises BlockingIOError if another holds it. `enforced` is False where there are no locks."""

    def __init__(self, path: Path) -> None:
        self._fd: int | None = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.enforced = True
        try:
            _lock(self._fd)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                self.forget()
                raise
            self.enforced = False

    def release(self) -> None:
        if self._fd is not None and self.enforced and sys.platform != "win32":
            import fcntl

            # Closing is not enough while a child that is being started shares the descriptor.
            fcntl.flock(self._fd, fcntl.LOCK_UN)
        self.forget()

    def forget(self) -> None:
        """Close this process's copy only, as a forked child must."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def _lock(fd: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error
    else:
        import fcntl

        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
