"""The files and directory entries that the next durable flush must fsync."""

import threading

from steptally.formats.file import Context
from steptally.util.disk import HeldPath


class Unsynced:
    def __init__(self, directory: HeldPath, context: Context) -> None:
        self._directory = directory
        self._context = context
        self._paths: dict[str, bool] = {}  # Whether an fsync of it has failed.
        self._syncing = threading.Lock()

    def __len__(self) -> int:
        return len(self._paths)

    @property
    def is_empty(self) -> bool:
        return not self._paths and not self._syncing.locked()

    def add(self, path: HeldPath, up_to: HeldPath | None = None) -> None:
        """Note `path`, and the directories that lead to it. It does no I/O."""
        last = (up_to or self._directory).relative
        self._paths.setdefault(path.relative, False)
        while path.relative not in (last, ".."):
            path = path.parent
            self._paths.setdefault(path.relative, False)

    def sync(self) -> None:
        with self._syncing:
            for name in list(self._paths):
                has_failed = self._paths.pop(name)
                try:
                    HeldPath(self._directory.anchor, name).sync(write_again=has_failed)
                except OSError:
                    self._paths[name] = True
                    raise
                self._context.progress()
