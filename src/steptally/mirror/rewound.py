"""What an open has left of the mirror's files, so that a later loss is not taken for its rewind."""

from collections.abc import Mapping

from steptally.mirror.contents import Contents
from steptally.mirror.snapshot import File
from steptally.util.disk import HeldPath, bytes_between

_TAIL_BYTES = (
    256  # It spans a row's time, which a log that was cut and grew again would not repeat.
)


class Rewound:
    """The local state of a mirror's `files` at one moment. It reads only the logs' ends."""

    def __init__(self, top: HeldPath, files: Mapping[str, File]) -> None:
        self._top = top
        local = Contents(top)
        left = set(local.below(files))
        self.removed = files.keys() - left
        self._ends: dict[str, tuple[int, bytes]] = {}
        for name in filter(local.only_grows, left):
            size = min((top / name).size(), files[name].size)
            self._ends[name] = size, self._tail(name, size)

    def is_intact(self, name: str) -> bool:
        """Say whether a log still has all that it had then."""
        size, tail = self._ends.get(name, (0, b""))
        return self._tail(name, size) == tail

    def _tail(self, name: str, size: int) -> bytes:
        with (self._top / name).reader() as file:
            return bytes_between(file, max(size - _TAIL_BYTES, 0), size)
