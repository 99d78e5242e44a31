"""Models hold their loggers, and get deep-copied: for a target network, or averaged weights."""

from typing import Self


class SharedByCopies:
    """A second logger would close and reopen the run, or start another one beside it."""

    def __deepcopy__(self, memo: object) -> Self:
        return self
