"""Keeps a run's attempt, pulse and alerts up to date, in a task that no row or flush waits for."""

import asyncio
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import anyio
import orjson

from steptally.core.memory import SharedMemory
from steptally.core.protocol import RunOptions
from steptally.rundir.config import config_checksum
from steptally.rundir.directory import Directory
from steptally.rundir.run import RunDirectory
from steptally.schema.alerts import Alert, as_row
from steptally.schema.attempts import Attempt, read_attempts
from steptally.schema.layout import ALERTS, ATTEMPTS, INTERNAL_STREAMS, PULSE
from steptally.schema.pulse import IDLE_BEAT_S, Pulse, read_pulse
from steptally.util.background import Promise, done, in_background, wait
from steptally.util.descriptors import no_fork
from steptally.writer.decoding import RowsDigest
from steptally.writer.threads import in_thread

_BUSY_BEAT_S = 1.0
_RATE_WINDOW_S = 15.0  # The rate is of the last one or two of these.
_GIT_WAIT_S = 2.0  # How long a close waits for git.
_GIT_TIMEOUT_S = 30
_PROGRESS_SLOT = 1
# What a writer takes over from the last pulse.
_OF_THE_RUN = ("last_row_time", "last_step_time", "longest_step", "nonfinite", "turned")
_OF_THE_ATTEMPT = ("hung_after", "is_hung", "alerts", "last_alert")


class _Point(NamedTuple):
    time: float
    step: int


class StatusFiles:
    """Writes the attempt's line, the alerts and the pulse. No row needs them, so nothing raises."""

    def __init__(self, root: Directory) -> None:
        self.new_alerts: deque[Alert] = deque()
        self._root = root
        self._appended: Attempt | None = None
        self._is_finished = False
        self._lock = threading.Lock()  # A slow write must not land on top of the last one.

    def read(self, attempt_id: str | None) -> tuple[Attempt | None, Pulse | None]:
        """Return what earlier writers left: the line of that attempt, and the last pulse."""
        pulse = None
        with suppress(OSError):
            pulse = read_pulse(self._root.path)
        with suppress(OSError):
            self._appended = read_attempts(self._root.path).get(attempt_id) if attempt_id else None
        return self._appended, pulse

    def write(self, attempt: Attempt, pulse: Pulse, *, is_last: bool = False) -> None:
        """Write them. The next call makes up for a failure, and a deleted directory stays so."""
        with self._lock:
            with suppress(OSError):
                has_changed = attempt != self._appended or not (self._root.path / ATTEMPTS).exists()
                if has_changed and self._may_write():
                    self._append(ATTEMPTS, attempt, durable=is_last)
                    self._appended = attempt
            with suppress(OSError):
                while self.new_alerts and self._may_write():
                    self._append(ALERTS, as_row(self.new_alerts[0]), durable=False)
                    self.new_alerts.popleft()
            with suppress(OSError):
                if self._may_write():
                    self._overwrite(pulse, durable=is_last)
            self._is_finished |= is_last

    def _may_write(self) -> bool:
        return not self._is_finished and self._root.is_secure()

    def _append(self, name: str, line: dict[str, Any], *, durable: bool) -> None:
        with (self._root.path / name).open(create=True) as file:
            file.seek(max(file.stat().st_size - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * is_torn + orjson.dumps(line) + b"\n")
        if durable:
            (self._root.path / name).sync()

    def _overwrite(self, pulse: Pulse, *, durable: bool) -> None:
        with (self._root.path / PULSE).open(create=True) as file:
            found = file.stat()
            file.write(replace(pulse, inode=found.st_ino).to_bytes().ljust(found.st_size))
        if durable:
            (self._root.path / PULSE).sync()


class Status:
    """What a run shows of itself: how its attempt stands, its last step, its rate and first NaN."""

    def __init__(self, memory: SharedMemory, options: RunOptions, directory: RunDirectory) -> None:
        self._memory = memory
        self._options = options
        self._directory = directory
        self._files = StatusFiles(directory.root)
        self._attempt = options.attempt
        self.pulse = Pulse(options.attempt["id"], process=options.process)
        self.pulse.notifies = bool(options.notify)
        self._points: list[_Point] = []  # Where the last two windows began, and the newest.
        self._git: dict[str, Any] = {}
        self._git_answered = done(None)
        self.has_begun = False
        self._has_news = asyncio.Event()
        self._is_urgent = asyncio.Event()

    def begin(self, *, is_restart: bool) -> None:
        """Go on from what earlier writers left. Blocks; call it on a thread."""
        pulse, root = self.pulse, self._directory.root
        stored, earlier = self._files.read(pulse.attempt if is_restart else None)
        config = self._options.config
        checksum = {} if config is None else {"config": config_checksum(config)}
        self._attempt = stored or self._attempt | checksum
        if earlier:
            is_ours = earlier.attempt == pulse.attempt
            for name in (*_OF_THE_RUN, *(_OF_THE_ATTEMPT if is_ours else ())):
                setattr(pulse, name, getattr(earlier, name))
        if not is_restart:
            pulse.step = root.highest_step
            if pulse.nonfinite and self._was_rewound(pulse.nonfinite):
                pulse.nonfinite = None
            pulse.turned = [entry for entry in pulse.turned if not self._was_rewound(entry)]
            self._write_ledger()
        pulse.step, pulse.last_row_time = self._memory.read_slot(_PROGRESS_SLOT)
        self._files.write(*self._now())
        self.has_begun = True

    async def run(self) -> None:
        """Write the pulse every second while rows come, and seldom while none do."""
        if self._options.working_directory and not self._attempt.get("git_commit"):
            self._git, self._git_answered = ask_git(self._options.working_directory)
        while True:
            with anyio.move_on_after(_BUSY_BEAT_S):
                await self._is_urgent.wait()
            if self._attempt | self._git == self._attempt:  # Or git has brought news.
                with anyio.move_on_after(IDLE_BEAT_S - _BUSY_BEAT_S):
                    await self._has_news.wait()
            self._has_news.clear()
            self._is_urgent.clear()
            await self.write()

    async def write(self) -> None:
        await in_thread(self._files.write, *self._now())

    def note_rows(self, stream: str, digest: RowsDigest) -> None:
        if stream in INTERNAL_STREAMS:
            return
        pulse = self.pulse
        pulse.last_row_time = max(digest.latest_time, pulse.last_row_time or 0.0)
        if not stream and (not self._points or digest.highest_step > self._points[-1].step):
            pulse.step = digest.highest_step
            self._add_point(_Point(digest.latest_time, digest.highest_step))
        self._write_ledger()
        self._has_news.set()
        found = digest.nonfinite
        if found and (not pulse.nonfinite or found["time"] < pulse.nonfinite["time"]):
            pulse.nonfinite = {"stream": stream, **found}
            self._is_urgent.set()  # A crash often follows.

    def note_alert(self, alert: Alert, *, is_stored: bool) -> None:
        """Show an alert in the pulse, and store it unless it is a row already."""
        self.pulse.alerts += 1
        self.pulse.last_alert = {k: v for k, v in alert._asdict().items() if k != "text"}
        self._has_news.set()
        if not is_stored:
            self._files.new_alerts.append(alert)
            self._is_urgent.set()

    def note_ending(self, ending: Mapping[str, Any]) -> None:
        self._attempt = {**self._attempt, "ended": time.time(), "step": self.pulse.step, **ending}
        self._has_news.set()
        self._is_urgent.set()

    async def wait_for_git(self) -> None:
        with anyio.move_on_after(min(_GIT_WAIT_S, self._options.stall_timeout_s / 4)):
            if not self._git_answered.is_done:
                await wait(self._git_answered)

    def finish(self) -> None:
        """Write the attempt's ending durably. Blocks; call it on a thread."""
        if self.has_begun:
            self._files.write(*self._now(), is_last=True)

    def _now(self) -> tuple[Attempt, Pulse]:
        self._attempt, now = self._attempt | self._git, time.time()
        status = self._attempt["status"]
        return self._attempt, replace(self.pulse, status=status, time=now, rate=self._rate(now))

    def _add_point(self, point: _Point) -> None:
        older, newer, _ = self._points or [point] * 3
        is_new_window = point.time - newer.time >= _RATE_WINDOW_S
        self._points = [newer, point, point] if is_new_window else [older, newer, point]

    def _rate(self, now: float) -> float | None:
        if not self._points or (span_s := self._points[-1].time - self._points[0].time) <= 0:
            return None
        first, _, last = self._points
        has_stopped = now - last.time > 2 * max(span_s, _RATE_WINDOW_S)
        return 0.0 if has_stopped else (last.step - first.step) / span_s

    def _was_rewound(self, row: Mapping[str, Any]) -> bool:
        resume, directory = self._options.resume, self._directory.directories.get(row["stream"])
        if type(resume) is int and row["root_step"] >= resume:
            return True
        if directory is None or directory.highest_step is None:
            return resume is not None and resume is not True  # Not every sink can tell its steps.
        return bool(row["step"] > directory.highest_step)

    def _write_ledger(self) -> None:
        """A restarted writer does not see again the rows that were written since the last beat."""
        self._memory.write_slot(_PROGRESS_SLOT, (self.pulse.step, self.pulse.last_row_time))


@cache
def ask_git(working_directory: bytes) -> tuple[dict[str, Any], Promise[None]]:
    """Ask which commit a run is made with. The answers fill in until the promise is done.

    A directory is asked once: a program goes on running the code that it started with.
    """
    answers: dict[str, Any] = {}

    def git(*arguments: str) -> str:
        with no_fork():  # A child would keep the pipes open, and the answer would never end.
            process = subprocess.Popen(
                ["git", "--no-optional-locks", *arguments],  # Or the user's own commit could fail.
                cwd=working_directory,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        with process:
            try:
                answer, _ = process.communicate(timeout=_GIT_TIMEOUT_S)
            finally:
                process.kill()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return answer.decode("ascii", "replace").strip()

    def ask() -> None:
        with suppress(OSError, subprocess.SubprocessError):
            if commit := git("rev-parse", "--verify", "HEAD"):
                answers["git_commit"] = commit
                answers["git_dirty"] = bool(git("status", "--porcelain", "--untracked-files=no"))

    return answers, in_background(ask)
