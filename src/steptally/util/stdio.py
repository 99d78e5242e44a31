"""Keeping our descriptors off the numbers of stdin, stdout and stderr.

A new descriptor gets the lowest free number. If the program has closed stderr, whatever a native
library then prints would land in the queue or in a run's file.
"""

import os
from contextlib import suppress

_STANDARD = range(3)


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
