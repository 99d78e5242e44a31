"""Keeps a run's mirror up to date, in a task that only a checkpoint and the close wait for."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import anyio

from steptally.core.protocol import RunOptions
from steptally.errors import MirrorError, SteptallyError
from steptally.mirror.bucket import use_environment
from steptally.mirror.commits import LostMirrorError
from steptally.mirror.upload import Uploader
from steptally.rundir.live import FileChangedError, FileEnd
from steptally.rundir.run import RunDirectory
from steptally.writer.output import Output
from steptally.writer.threads import in_thread

_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 5.0
_WATCH_S = 0.25
_WARN_AFTER_S = 10.0


class Mirroring:
    """Uploads every period and on request, and tries again for as long as that fails.

    `trouble` is why uploads fail at present, and `trouble_since` the Unix time of the first.
    """

    def __init__(
        self, options: RunOptions, directory: RunDirectory, outputs: Callable[[], Iterable[Output]]
    ) -> None:
        assert options.mirror
        self.trouble: str | None = None
        self.trouble_since: float | None = None
        self._options = options
        self._directory = directory
        self._outputs = outputs
        self._context = directory.context
        self._uploader = Uploader(
            *(directory.root.path, options.mirror, options.mirror_period_s, options.attempt["id"]),
            ends=self._ends,
            progress=self._note_progress,
        )
        directory.on_stored = self._uploader.new_paths.add
        self._asked = self._answered = self._packs = 0
        self._is_lost = self._is_closing = False
        self._warned: set[str] = set()
        self._wanted, self._changed = asyncio.Event(), asyncio.Event()
        if options.mirror_environment is not None:
            use_environment(options.mirror_environment)

    @property
    def lag_s(self) -> float:
        """The age of the last upload. It stays below about a period while all is well."""
        return time.time() - self._uploader.state.uploaded

    def open(self) -> None:
        """Restore the directory and claim the mirror, before the run is opened. Blocks."""
        resume = self._options.resume
        mark: Mapping[str, Any] | None = resume if isinstance(resume, Mapping) else None
        check = self._directory.check_config if resume is None else lambda: None
        try:
            with self._directory.root.held(self._options.stall_timeout_s):
                self._uploader.open(mark, check, self._context.warn)
        except MirrorError as error:
            raise MirrorError(
                f"{error}. The run was not opened; check the mirror's address, and the credentials "
                "in the environment."
            ) from None

    async def run(self) -> None:
        period_s, delay_s, thorough_at = self._options.mirror_period_s, _FIRST_RETRY_S, -math.inf
        while not self._is_lost:
            self._wanted.clear()
            asked, began, is_last = self._asked, anyio.current_time(), self._is_closing
            is_thorough = asked == self._answered or began - thorough_at >= period_s
            try:
                await in_thread(self._uploader.upload, is_thorough=is_thorough, is_last=is_last)
            except (SteptallyError, OSError, ValueError) as error:
                await self._fail(error)
                wait_s, delay_s = delay_s, min(2 * delay_s, _LAST_RETRY_S)
            else:
                self.trouble = self.trouble_since = None
                self._warned.discard("trouble")
                if not is_last:
                    self._answer(asked)
                await self._tidy()
                self._answer(asked)
                thorough_at = began if is_thorough else thorough_at
                wait_s, delay_s = thorough_at + period_s - anyio.current_time(), _FIRST_RETRY_S
            with anyio.move_on_after(wait_s):
                await self._wanted.wait()

    async def catch_up(self) -> None:
        """Return once the bucket has what the files hold now. Raise if it stalls, or is lost."""
        self._asked = asked = self._asked + 1
        self._wanted.set()
        timeout_s, packs, since = self._options.stall_timeout_s, self._packs, anyio.current_time()
        while self._answered < asked:
            if packs != self._packs:
                packs, since = self._packs, anyio.current_time()
            if self._is_lost:
                raise MirrorError(f"{self.trouble}. Later rows are only in {self._top}.")
            if anyio.current_time() - since >= timeout_s:
                cause = self.trouble or f"{self._options.mirror} does not answer"
                raise MirrorError(
                    f"{cause}. The mirror has taken nothing for {timeout_s:g} s (see "
                    f"stall_timeout=). Every row is in {self._top}, and is uploaded once it works "
                    "again, by this storage or by the next that is opened there."
                )
            self._context.progress()  # The caller leaves the timing to us, who know the cause.
            self._changed.clear()
            with anyio.move_on_after(min(_WATCH_S, timeout_s / 8)):
                await self._changed.wait()

    async def finish(self) -> MirrorError | None:
        """Upload the closed run, once `run` has been cancelled. Return why that failed."""
        self._is_closing = True
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.run)
            try:
                await self.catch_up()
            except MirrorError as error:
                # What is left to do after the last commit is only tidying.
                return None if self._uploader.is_finished else error
            finally:
                tasks.cancel_scope.cancel()
        return None

    @property
    def _top(self) -> object:
        return self._directory.root.path

    def _answer(self, asked: int) -> None:
        self._answered = asked
        self._changed.set()

    async def _tidy(self) -> None:
        await in_thread(self._uploader.note_trouble, None)
        try:
            await in_thread(self._uploader.tidy)
        except MirrorError as error:
            if not isinstance(error, LostMirrorError):  # The next upload says that.
                self._warn("tidy", f"{error}. The mirror is whole, but keeps needless objects.")

    async def _fail(self, error: Exception) -> None:
        self._is_lost = isinstance(error, LostMirrorError)
        self.trouble, self.trouble_since = str(error).rstrip("."), self.trouble_since or time.time()
        self._changed.set()
        if self._is_lost:
            self._warn("lost", f"{self.trouble}. Later rows are only in {self._top}.")
        elif time.time() - self.trouble_since >= _WARN_AFTER_S:
            self._warn("trouble", f"{self.trouble}. Logging goes on, and the mirror will catch up.")
        if not isinstance(error, FileChangedError):  # A CSV's rewrite passes by itself.
            await in_thread(self._uploader.note_trouble, self.trouble)

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warned and not self._is_closing:
            self._warned.add(subject)
            self._context.warn(text)

    def _ends(self) -> dict[str, FileEnd]:
        return dict(filter(None, (output.confirmed_end() for output in self._outputs())))

    def _note_progress(self) -> None:
        self._packs += 1
        self._context.progress()
