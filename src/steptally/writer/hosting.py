"""One run in the writer, from its open to its close: what its caller's requests mean."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from steptally.core import protocol
from steptally.core.memory import ACTIVITY, WRITTEN_ROWS, SharedMemory
from steptally.core.protocol import RunOptions
from steptally.errors import SteptallyError, WriteError
from steptally.formats.file import Context
from steptally.rundir.run import RunDirectory
from steptally.util.disk import Anchor
from steptally.writer.alerts import Alerts
from steptally.writer.decoding import RowsDigest
from steptally.writer.encoding import extend_import_path, load_encoder
from steptally.writer.output import Allowance, describe
from steptally.writer.pool import Dispatcher
from steptally.writer.status import Status
from steptally.writer.task import RunTask
from steptally.writer.threads import in_thread

if TYPE_CHECKING:
    from steptally.writer.mirroring import Mirroring

_RETRY_S = 0.25
_LONGEST_ORPHAN_STALL_S = 3600.0

Send = Callable[[str, int, Any], None]  # A kind, the request that it answers or 0, and the content.


class Request(NamedTuple):
    verb: str
    number: int
    arguments: Any


class HostedRun:
    """Owns one run's directory, task and status, and answers its opens, flushes and closes."""

    def __init__(
        self, memory: SharedMemory, anchor: Anchor, options: RunOptions, send: Send
    ) -> None:
        self.orphaned = anyio.Event()
        self._memory = memory
        self._anchor = anchor
        self._options = options
        self._send = send
        self._early: list[Request] | None = []
        self._quick_flushes: deque[Request] = deque()
        self._totals: dict[str, dict[str, float]] | None = None
        self._ending: dict[str, Any] = {"status": "killed"}  # Unless a close says otherwise.
        self._is_complete = False
        self._problem: str | None = None
        context = Context(
            warn=partial(self._notify, protocol.WARNING),
            progress=self._show_progress,
            on_remade=partial(self._notify, protocol.MOVED_IN, None),
            sink_classes=frozenset(options.sink_classes),
        )
        self._directory = RunDirectory(
            anchor, options.kind, options.config, options.stall_timeout_s, context
        )
        self._status = Status(memory, options, self._directory)
        self.alerts = Alerts(options, self._status, self._notify)
        self.mirroring: Mirroring | None = None
        self._close_request = 0
        if options.mirror:
            from steptally.writer import mirroring  # It loads zstd, and soon obstore.

            self.mirroring = mirroring.Mirroring(
                options,
                self._directory,
                lambda: self._task.streams.all_outputs,
                self.alerts.note_trouble,
            )

    async def live(
        self, request: int, earlier_id: str | None, dispatcher: Dispatcher, allowance: Allowance
    ) -> None:
        """Serve the run until it ends. With `earlier_id`, take it over from a dead writer."""
        extend_import_path([os.fsdecode(entry) for entry in self._options.import_path])
        load_encoder.cache_clear()  # A notebook may have redefined a class under the same name.
        refusal = None
        async with anyio.create_task_group() as self._tasks:
            self._task = RunTask(
                *(self._memory, self._options, self._directory, self._tasks, dispatcher, allowance),
                notify=self._notify,
                on_progress=self._answer_quick_flushes,
                on_rows=self._note_rows,
            )
            self._tasks.start_soon(self._drain_when_orphaned)
            if earlier_id is not None:
                await self._reopen(earlier_id)
            else:
                try:
                    self._answer(request, await self._open())
                except Exception as error:
                    refusal = error
                    self._tasks.cancel_scope.cancel()
            if refusal is None:
                self._tasks.start_soon(self._task.run)
                self._tasks.start_soon(self._status.run)
                self._tasks.start_soon(self.alerts.run, self._task)
                if self.mirroring:
                    self._tasks.start_soon(self.mirroring.run)
                early, self._early = self._early or [], None
                for waiting in early:
                    self.submit(waiting)
        for output in self._task.streams.all_outputs:
            output.release_allowance()
        self._note_ending(None if self._is_complete else self._task.failure or "the disk stalled")
        await self._status.wait_for_git()
        await self._while_it_progresses(asyncio.ensure_future(self._end(is_open=refusal is None)))
        self._task.close()
        if refusal is not None:
            self._refuse(request, refusal)
        else:
            await self.alerts.finish()

    def submit(self, request: Request) -> None:
        if request.verb == protocol.CLOSE:
            self._ending = request.arguments["ending"]
            self.alerts.note_ending(self._ending)
            self._close_request = request.number
        if self._early is not None:
            self._early.append(request)
        elif not self._tasks.cancel_scope.cancel_called:
            self._task.wake_now()
            if request.verb == protocol.FLUSH and not request.arguments["durable"]:
                self._quick_flushes.append(request)
                self._answer_quick_flushes()
            elif request.verb != protocol.WAKE:
                self._tasks.start_soon(self._handle, request)

    def release_after_crash(self) -> None:
        """After a crash, free what the death of a process would. Blocks."""
        for output in self._task.streams.all_outputs:
            output.close(is_complete=False)
        self._release()

    # The open and the close.

    async def _open(self) -> dict[str, Any]:
        streams = self._task.streams
        await streams.refresh()
        for output in streams.outputs[0]:
            output.may_stay_open()

        def open_files() -> dict[str, Any]:
            self.alerts.prepare()  # First: a wrong URL must not cost a rewind.
            if self.mirroring:
                self.mirroring.open()
            found = self._directory.open(streams.root_sinks, self._options.resume)
            for output in streams.outputs[0]:
                output.open()
            self._status.begin(is_restart=False)
            if self.mirroring:
                self.mirroring.note_opened()
            return found

        return await in_thread(open_files)

    async def _reopen(self, run_id: str) -> None:
        while True:
            try:
                await in_thread(self._directory.reopen, run_id)
                await self._task.streams.refresh()
                await in_thread(self._status.begin, is_restart=True)
            except Exception as error:
                problem = self._describe(error)
                if problem != self._problem:
                    self._problem = problem
                    self._notify(protocol.FAILING, problem)
                early = self._early or []
                for request in early:
                    self._refuse(request.number, WriteError(problem))
                self._early = [request for request in early if request.verb == protocol.CLOSE]
                await anyio.sleep(_RETRY_S)
            else:
                if self._problem:
                    self._notify(protocol.FAILING, None)
                return

    def _note_ending(self, problem: str | None) -> None:
        """Note how the attempt ended. One whose rows are not all written has failed."""
        error = {"type": WriteError.__name__, "message": problem, "traceback": ""}
        lacks_rows = problem and self._ending["status"] == "finished"
        failed = {"status": "failed", "error": error} if lacks_rows else {}
        self._status.note_ending(ending := {"error": None} | self._ending | failed)
        self.alerts.note_ending(ending)

    def _note_rows(self, stream: str, digest: RowsDigest) -> None:
        self._status.note_rows(stream, digest)
        self.alerts.note_rows(stream, digest)

    async def _end(self, *, is_open: bool) -> None:
        """Close the files, and keep the directory until any mirror has them as they are then."""
        await in_thread(self._close)
        if self.mirroring:
            try:
                problem = await self.mirroring.finish() if is_open else None
            finally:
                await in_thread(self._release)
            if problem:
                self._refuse(self._close_request, problem)

    def _close(self) -> None:
        for output in self._task.streams.all_outputs:
            output.close(is_complete=self._is_complete)
        self._status.finish()
        if self._totals is not None:
            self._directory.record_clean_close(self._totals)
        if not self.mirroring:
            self._release()

    def _release(self) -> None:
        self._directory.release()
        self._anchor.close()

    async def _finish(self, position: int) -> None:
        while not self._is_complete:
            with suppress(WriteError):
                await self._flush(position, durable=True)
                self._is_complete = True
                return
            await anyio.sleep(_RETRY_S)

    async def _drain_when_orphaned(self) -> None:
        await self.orphaned.wait()
        self.alerts.note_ending(self._ending)
        draining = asyncio.get_running_loop().create_future()
        self._tasks.start_soon(self._drain, draining)
        await self._while_it_progresses(draining)
        self._tasks.cancel_scope.cancel()

    async def _drain(self, done: asyncio.Future[None]) -> None:
        while self._early is not None:
            await anyio.sleep(0.01)
        self._task.queue.waits_for_devices = False
        await self._finish(self._task.queue.accepted())
        done.set_result(None)

    async def _while_it_progresses(self, work: asyncio.Future[None]) -> None:
        """Wait for the work, but give up on a stall: no caller may be left to end the process."""
        timeout_s = min(self._options.stall_timeout_s, _LONGEST_ORPHAN_STALL_S)
        words, progress, since = self._memory.words, (-1, -1), anyio.current_time()
        while not work.done() and anyio.current_time() - since < timeout_s:
            await asyncio.wait([work], timeout=_RETRY_S)
            if progress != (progress := (words[WRITTEN_ROWS], words[ACTIVITY])):
                since = anyio.current_time()

    # Flushing.

    def _answer_quick_flushes(self) -> None:
        """Answer flushes that need no fsync. A task for each would cost as much as its writes."""
        while self._quick_flushes:
            request = self._quick_flushes[0]
            if self._task.written >= request.arguments["position"]:
                kind = protocol.FLUSHED if request.arguments.get("is_awaited") else protocol.REPLY
                self._send(kind, request.number, None)
            elif self._task.failure:
                self._tasks.start_soon(self._handle, request)
            else:
                return
            self._quick_flushes.popleft()

    async def _handle(self, request: Request) -> None:
        verb, number, arguments = request
        position = arguments["position"]
        if verb == protocol.CLOSE:
            self._task.queue.waits_for_devices = False
        try:
            await self._flush(position, arguments["durable"], arguments["artifacts"])
            if verb != protocol.CLOSE:
                places = await self._mark_at(position) if verb == protocol.CHECKPOINT else None
                if places and self.mirroring:
                    await self._status.write()  # The machine may go before the next upload.
                    await self.mirroring.catch_up()
                self._answer(number, places)
        except (WriteError, OSError) as error:
            if verb == protocol.CLOSE:  # Its rows may wait for long, and its caller will not.
                self._note_ending(str(error))
            self._refuse(number, error)
        if verb == protocol.CHECKPOINT:
            self._task.marks.pop(position, None)
        elif verb == protocol.CLOSE:
            await self._finish(position)
            self._totals = arguments["totals"]
            self._tasks.cancel_scope.cancel()  # FINISHED is the answer, once the locks are free.

    async def _flush(self, position: int, durable: bool, artifacts: Sequence[bytes] = ()) -> None:
        """Return once everything before `position` is in every file, or raise WriteError."""
        task = self._task
        task.wake()
        while task.delivered < position:
            await task.next_change()
        behind = [o for o in task.streams.all_outputs if o.is_behind(position, durable=durable)]
        failures = [await wait for wait in [o.catch_up(position, durable=durable) for o in behind]]
        root = self._directory.root
        for name in artifacts:
            root.unsynced.add(root.path / os.fsdecode(name))
            self._directory.on_stored(os.fsdecode(name))
        for directory in list(self._directory.directories.values()) if durable else ():
            try:
                if not directory.unsynced.is_empty:
                    await in_thread(directory.unsynced.sync)
            except OSError as error:
                failures.append(self._describe(error))
        if failure := next(filter(None, failures), None):
            raise WriteError(failure)

    async def _mark_at(self, position: int) -> dict[str, Any] | None:
        """Return each file's extent at that position, unless a restart lost that."""
        if (mark := self._task.marks.get(position)) is None:
            return None
        files = await in_thread(self._directory.marked_files, mark.extents)
        return {"files": files, "highest": mark.highest_steps}

    # Messages to the caller.

    def _show_progress(self) -> None:
        self._memory.words[ACTIVITY] += 1

    def _notify(self, kind: str, content: Any) -> None:
        self._send(kind, 0, content)

    def _answer(self, request: int, content: Any) -> None:
        self._send(protocol.REPLY, request, content)

    def _refuse(self, request: int, error: Exception) -> None:
        if not isinstance(error, SteptallyError | ValueError | ImportError):
            error = WriteError(self._describe(error))
        self._send(protocol.ERROR, request, (type(error).__name__, str(error)))

    def _describe(self, error: Exception) -> str:
        return describe(error, self._anchor.path, self._anchor.path)
