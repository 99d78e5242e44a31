"""Keeps a run's mirror up to date, in a task that only a checkpoint and the close wait for."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import anyio

from steptally.core.protocol import RunOptions
from steptally.errors import MirrorError, SteptallyError
from steptally.formats.file import FileChangedError
from steptally.mirror.bucket import use_environment
from steptally.mirror.commits import LostMirrorError
from steptally.mirror.upload import Uploader
from steptally.rundir.live import FileEnd
from steptally.rundir.run import RunDirectory
from steptally.writer.output import Output
from steptally.writer.threads import in_thread

_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 5.0
_WATCH_S = 0.25
_LOOK_S = 2.0
_STUCK_S = 20.0  # Shorter waits are no trouble, however many there are.


class Mirroring:
    """Uploads every period and on request, and tries again for as long as that fails."""

    def __init__(
        self,
        options: RunOptions,
        directory: RunDirectory,
        outputs: Callable[[], Iterable[Output]],
        note_trouble: Callable[[str, str, float], None],
    ) -> None:
        assert options.mirror
        self._trouble: str | None = None  # Why uploads fail at present.
        self._waits_since: float | None = None  # For the bucket to take anything, if it must.
        self._note_trouble = note_trouble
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
        self._asked = self._answered = 0
        self._is_lost = self._is_closing = False
        self._warned: set[str] = set()
        self._wanted, self._changed = asyncio.Event(), asyncio.Event()
        if options.mirror_environment is not None:
            use_environment(options.mirror_environment)

    def open(self) -> None:
        """Restore the directory and claim the mirror, before the run is opened. Blocks."""
        resume = self._options.resume
        mark: Mapping[str, Any] | None = resume if isinstance(resume, Mapping) else None
        check = self._directory.check_config if resume is None else lambda: None
        try:
            with self._directory.root.held(self._options.stall_timeout_s):
                self._uploader.open(mark, check, self._context.warn)
        except MirrorError as error:
            advice = "; check the mirror's address, and the credentials in the environment"
            advice *= not isinstance(error.__cause__, ImportError)
            raise MirrorError(f"{error}. The run was not opened{advice}.") from None

    def note_opened(self) -> None:
        self._uploader.note_opened()

    async def run(self) -> None:
        self._waits_since = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_uploading)
            while True:
                await anyio.sleep(_LOOK_S)
                since = self._waits_since
                if since is not None and (age_s := time.monotonic() - since) >= _STUCK_S:
                    text = f"{self._cause}. Later rows are only in {self._top}"
                    self._note_trouble("The mirror takes no rows", text, age_s)

    async def _keep_uploading(self) -> None:
        period_s, delay_s, thorough_at = self._options.mirror_period_s, _FIRST_RETRY_S, -math.inf
        while not self._is_lost:
            self._wanted.clear()
            asked, began, is_last = self._asked, anyio.current_time(), self._is_closing
            is_thorough = asked == self._answered or began - thorough_at >= period_s
            self._waits_since = self._waits_since or time.monotonic()
            try:
                await in_thread(self._uploader.upload, is_thorough=is_thorough, is_last=is_last)
            except (SteptallyError, OSError, ValueError) as error:
                await self._fail(error)
                wait_s, delay_s = delay_s, min(2 * delay_s, _LAST_RETRY_S)
            else:
                self._trouble, self._waits_since = None, time.monotonic()
                if not is_last:
                    self._answer(asked)
                await self._tidy()
                self._waits_since = None
                self._answer(asked)
                thorough_at = began if is_thorough else thorough_at
                wait_s, delay_s = thorough_at + period_s - anyio.current_time(), _FIRST_RETRY_S
            with anyio.move_on_after(wait_s):
                await self._wanted.wait()

    async def catch_up(self) -> None:
        """Return once the bucket has what the files hold now. Raise if it stalls, or is lost."""
        self._asked = asked = self._asked + 1
        self._wanted.set()
        timeout_s, asked_at = self._options.stall_timeout_s, time.monotonic()
        while self._answered < asked:
            if self._is_lost:
                raise MirrorError(f"{self._cause}. Later rows are only in {self._top}.")
            if time.monotonic() - max(asked_at, self._waits_since or 0.0) >= timeout_s:
                raise MirrorError(
                    f"{self._cause}. The mirror has taken nothing for {timeout_s:g} s (see "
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

    @property
    def _cause(self) -> str:
        return self._trouble or f"{self._options.mirror} does not answer"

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
        self._trouble = str(error).rstrip(".")
        self._changed.set()
        if self._is_lost:
            self._warn("lost", f"{self._trouble}. Later rows are only in {self._top}.")
        if not isinstance(error, FileChangedError):  # A CSV's rewrite passes by itself.
            await in_thread(self._uploader.note_trouble, self._trouble)

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warned and not self._is_closing:
            self._warned.add(subject)
            self._context.warn(text)

    def _ends(self) -> dict[str, FileEnd]:
        return dict(filter(None, (output.confirmed_end() for output in self._outputs())))

    def _note_progress(self) -> None:
        self._waits_since = time.monotonic()
        self._context.progress()
