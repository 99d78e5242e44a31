"""The caller's stderr in the writer's hands, for the alerts that come once the caller is gone."""

import os
from contextlib import suppress
from functools import partial

from steptally.alerts.delivery import start


class CallersStderr:
    """Holds one descriptor. Let go of it early, since a pipeline waits for every holder."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def hold(self, descriptor: int | None) -> None:
        """Take over that one, and close the last."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = descriptor

    def write(self, line: str) -> None:
        """Start to write it. It may be a full pipe, or a file on a stalled disk."""
        if self._descriptor is not None:
            with suppress(OSError):
                start(partial(_write_and_close, os.dup(self._descriptor), line))


def _write_and_close(descriptor: int, line: str) -> None:
    with suppress(OSError), open(descriptor, "wb") as file:
        file.write(line.encode())
