"""Writing an attempt's lines and its pulse. No row depends on them, so nothing here raises."""

import threading
from contextlib import suppress
from dataclasses import replace

import orjson

from steptally.rundir.directory import Directory
from steptally.schema.attempts import Attempt, read_attempts
from steptally.schema.layout import ATTEMPTS, PULSE
from steptally.schema.pulse import Pulse, read_pulse


class StatusFiles:
    def __init__(self, root: Directory) -> None:
        self._root = root
        self._appended: Attempt | None = None
        self._is_finished = False
        self._turn = threading.Lock()  # A slow write must not land on top of the last one.

    def read(self, attempt_id: str | None) -> tuple[Attempt | None, Pulse | None]:
        """Return what an earlier writer left: of that attempt, and of any."""
        pulse = None
        with suppress(OSError):
            pulse = read_pulse(self._root.path)
        with suppress(OSError):
            self._appended = read_attempts(self._root.path).get(attempt_id) if attempt_id else None
        return self._appended, pulse

    def write(self, attempt: Attempt, pulse: Pulse, *, is_last: bool = False) -> None:
        """What fails is made good by the next write. A deleted directory is not made again."""
        with self._turn:
            with suppress(OSError):
                is_news = attempt != self._appended or not (self._root.path / ATTEMPTS).exists()
                if is_news and self._may_write():
                    self._append(attempt, durable=is_last)
            with suppress(OSError):
                if self._may_write():
                    self._overwrite(pulse, durable=is_last)
            self._is_finished |= is_last

    def _may_write(self) -> bool:
        return not self._is_finished and self._root.is_secure()

    def _append(self, attempt: Attempt, *, durable: bool) -> None:
        with (self._root.path / ATTEMPTS).open(create=True) as file:
            file.seek(max(file.stat().st_size - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * is_torn + orjson.dumps(attempt) + b"\n")
            self._appended = attempt
        if durable:
            (self._root.path / ATTEMPTS).sync()

    def _overwrite(self, pulse: Pulse, *, durable: bool) -> None:
        with (self._root.path / PULSE).open(create=True) as file:
            found = file.stat()
            file.write(replace(pulse, inode=found.st_ino).to_bytes().ljust(found.st_size))
        if durable:
            (self._root.path / PULSE).sync()
