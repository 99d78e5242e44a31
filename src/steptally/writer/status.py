"""Keeping a run's attempt and pulse up to date, beside its rows and never in their way."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import anyio

from steptally.core.memory import SharedMemory
from steptally.core.protocol import RunOptions
from steptally.rundir.config import config_checksum
from steptally.rundir.run import RunDirectory
from steptally.rundir.status import StatusFiles
from steptally.schema.attempts import Attempt
from steptally.schema.layout import INTERNAL_STREAMS
from steptally.schema.pulse import IDLE_BEAT_S, Pulse
from steptally.util.background import done, wait
from steptally.writer.decoding import Digest
from steptally.writer.git import ask_git
from steptally.writer.threads import in_thread

_BUSY_BEAT_S = 1.0
_RATE_WINDOW_S = 15.0  # The rate is of the last one or two of these.
_GIT_WAIT_S = 2.0
_PROGRESS_SLOT = 1


class _Point(NamedTuple):
    time: float
    step: int


class Status:
    def __init__(self, memory: SharedMemory, options: RunOptions, directory: RunDirectory) -> None:
        self._memory = memory
        self._options = options
        self._directory = directory
        self._files = StatusFiles(directory.root)
        self._attempt = options.attempt
        self._pulse = Pulse(options.attempt["id"], process=options.process)
        self._points: list[_Point] = []  # Where the last two windows began, and the newest.
        self._git: dict[str, Any] = {}
        self._git_answered = done(None)
        self._has_begun = False
        self._has_news = asyncio.Event()
        self._is_urgent = asyncio.Event()

    def begin(self, *, is_restart: bool) -> None:
        """Go on from what earlier attempts, or this one's earlier writer, left. It blocks."""
        pulse, root = self._pulse, self._directory.root
        stored, earlier = self._files.read(pulse.attempt if is_restart else None)
        config = self._options.config
        checksum = {} if config is None else {"config": config_checksum(config)}
        self._attempt = stored or self._attempt | checksum
        if earlier:
            pulse.last_row_time, pulse.nonfinite = earlier.last_row_time, earlier.nonfinite
        if not is_restart:
            pulse.step = root.highest_step
            if pulse.nonfinite and self._was_rewound(pulse.nonfinite):
                pulse.nonfinite = None
            self._write_ledger()
        pulse.step, pulse.last_row_time = self._memory.read_slot(_PROGRESS_SLOT)
        self._files.write(*self._now())
        self._has_begun = True

    async def keep(self) -> None:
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
            await in_thread(self._files.write, *self._now())

    def note_rows(self, stream: str, digest: Digest) -> None:
        if stream in INTERNAL_STREAMS:
            return
        pulse = self._pulse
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

    def note_ending(self, ending: Mapping[str, Any]) -> None:
        self._attempt = {**self._attempt, "ended": time.time(), **ending}
        self._has_news.set()
        self._is_urgent.set()

    async def wait_for_git(self) -> None:
        with anyio.move_on_after(min(_GIT_WAIT_S, self._options.stall_timeout_s / 4)):
            if not self._git_answered.is_done:
                await wait(self._git_answered)

    def finish(self) -> None:
        """It blocks."""
        if self._has_begun:
            self._files.write(*self._now(), is_last=True)

    def _now(self) -> tuple[Attempt, Pulse]:
        self._attempt, now = self._attempt | self._git, time.time()
        status = self._attempt["status"]
        return self._attempt, replace(self._pulse, status=status, time=now, rate=self._rate(now))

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
        self._memory.write_slot(_PROGRESS_SLOT, (self._pulse.step, self._pulse.last_row_time))
