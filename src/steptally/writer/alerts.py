"""One run's alerts in the writer: it feeds the rules, and records and tells what they raise."""

import asyncio
import math
import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio

from steptally.alerts import delivery
from steptally.alerts.keys import KeyWatch
from steptally.alerts.limits import Limiter
from steptally.alerts.waits import AwakeClock, StepWatch, TroubleWatch
from steptally.core import protocol
from steptally.core.memory import ACTIVITY, DROPPED_ROWS
from steptally.core.protocol import RunOptions
from steptally.schema.alerts import HUNG, INTERRUPTED, Alert, alert_in, ending_alert
from steptally.schema.attempts import Attempt, ending_by_exit_code
from steptally.schema.layout import ALERTS_STREAM, HEALTH_STREAM, INTERNAL_STREAMS, Row
from steptally.util.background import wait
from steptally.util.liveness import cpu_seconds_by_process, is_alive, is_suspended
from steptally.writer.decoding import RowsDigest
from steptally.writer.status import Status
from steptally.writer.task import Notify, RunTask
from steptally.writer.threads import in_thread

CLOSE_WAIT_S = 3.0

_LOOK_S = 5.0
_TICK_WAIT_S = 1.0
_STALL_S = 10.0
_DRAIN_WAIT_S = 2.0  # How long the news of an ending waits for the last rows, and so the last step.
_BLOCKED_S = 0.1
_STACK_FRAMES = 8
_EXIT_POLL_S = 0.1


class Alerts:
    """Watches one run from its open to its end. Nothing here raises, or makes a row wait."""

    def __init__(self, options: RunOptions, status: Status, notify: Notify) -> None:
        self._options = options
        self._status = status
        self._notify = notify
        self._now = AwakeClock().now
        self._keys = KeyWatch(status.pulse)
        self._steps = StepWatch(status.pulse, options.hung_after_s)
        self._troubles = TroubleWatch()
        self._limiters: dict[str, Limiter] = defaultdict(Limiter)
        self._stack: str | None = None
        self._ending: Attempt = {}
        self._timer: asyncio.TimerHandle | None = None
        self._has_told_ending = self._awaits_exit_code = False
        self._path = path = Path(os.fsdecode(options.path))
        run, shard = (path.parent, path.name) if options.kind == "shard" else (path, None)
        self._origin = delivery.Origin(str(run), shard, options.attempt.get("host"))
        self._notifier = None
        if options.notify:
            from steptally.alerts.notifier import Notifier  # Most writers start without it.

            self._notifier = Notifier(
                options.notify,
                self._origin,
                folder := Path(os.fsdecode(options.outer_run)) if options.outer_run else run,
                os.path.relpath(path, folder).encode(errors="replace").decode(),
                lambda text: notify(protocol.WARNING, f"{path}: {text}"),
                is_first_on_machine=options.is_first_on_machine,
            )

    @property
    def has_work_left(self) -> bool:
        """Whether the writer should outlive its caller for a message."""
        return bool(self._notifier and (self._notifier.sending or self._awaits_exit_code))

    def prepare(self) -> None:
        """Raise ImportError or ValueError if a URL cannot be used. Blocks; call it on a thread."""
        if self._notifier:
            self._notifier.prepare()

    def note_rows(self, stream: str, digest: RowsDigest) -> None:
        if stream == ALERTS_STREAM:
            for alert in filter(None, map(alert_in, digest.rows)):
                self._status.note_alert(alert, is_stored=True)
                self._tell(alert)
        elif stream == HEALTH_STREAM:
            for row in digest.rows:
                self._note_health(row)
        elif stream not in INTERNAL_STREAMS:
            logged, now = digest.latest_time, self._now()
            if stream:
                self._steps.note_stream(stream, logged, now)
            else:
                self._steps.note(digest.first_step, digest.highest_step, logged, now)
            self._raise(self._keys.note(stream, digest.numbers))

    def note_trouble(self, title: str, text: str, age_s: float = 0.0) -> None:
        """Note trouble that is there now. Call it every few seconds for as long as that is so."""
        self._raise(self._troubles.note(title, text, self._status.pulse.step, self._now(), age_s))

    def note_ending(self, ending: Attempt) -> None:
        """Tell of a bad ending soon, even if the disk keeps the run from closing."""
        self._ending = ending
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_DRAIN_WAIT_S, self._tell_ending)

    async def run(self, task: RunTask) -> None:
        words, progress, moved_at = task.memory.words, None, self._now()
        dropped = words[DROPPED_ROWS]
        look_s = min(_LOOK_S, max((self._options.hung_after_s or math.inf) / 10, _TICK_WAIT_S))
        while True:
            await anyio.sleep(look_s)
            now, has_dropped = self._now(), dropped < (dropped := words[DROPPED_ROWS])
            has_moved = progress != (progress := (task.written, words[ACTIVITY]))
            moved_at = now if has_moved or task.written == task.queue.position else moved_at
            if is_stuck := bool(task.failure) or now - moved_at >= _STALL_S:
                cause = task.failure or "The disk does not answer"
                self.note_trouble("Rows cannot be written", cause, now - moved_at)
            elif has_dropped:
                text = f"The queue is full, and has dropped at least {dropped:,} rows"
                self.note_trouble("Rows are being dropped", text)
            if self._options.process and is_suspended(self._options.process):
                self._steps.note_suspension(now)
            # A program that waits for the disk is not hung as well.
            if not (is_stuck or self._ending) and self._steps.is_overdue(now):
                await self._check_for_a_hang(task)
            self._release_held()

    async def finish(self) -> None:
        """Tell what is left to tell, and give the messages a few seconds."""
        self._release_held(is_last=True)
        self._tell_ending()
        if self._notifier:
            if self._ending["status"] == "unknown" and self._options.process:
                self._awaits_exit_code = True
                delivery.start(self._tell_exit_code)
            with anyio.move_on_after(min(CLOSE_WAIT_S, self._options.stall_timeout_s / 4)):
                for sending in self._notifier.sending.copy():
                    with suppress(Exception):
                        await wait(sending)
            self._notifier.courier.warn_of_unanswered()

    async def _check_for_a_hang(self, task: RunTask) -> None:
        if self._options.hung_after_s is None:
            self._steps.note_load(await self._callers_load(), self._now())
        accepted = task.queue.accepted()  # A new step may still be waiting for the next tick.
        task.wake()
        with anyio.move_on_after(_TICK_WAIT_S):
            while task.delivered < accepted:
                await task.next_change()
            if not self._ending and self._steps.is_overdue(now := self._now()):
                self._raise(self._steps.give_up(now, self._stack))

    async def _callers_load(self) -> float:
        """Return how many cores the caller and its children keep busy for the next few seconds."""
        if not self._options.process:
            return 0.0
        _, pid, _ = self._options.process
        before = await in_thread(cpu_seconds_by_process, pid)
        await anyio.sleep(_LOOK_S)
        after = await in_thread(cpu_seconds_by_process, pid)
        return sum(seconds - before.get(each, 0.0) for each, seconds in after.items()) / _LOOK_S

    def _note_health(self, row: Row) -> None:
        lag_s, stack = row.get("loop_lag_s"), row.get("blocked_at", self._stack)
        is_blocked = stack and isinstance(lag_s, float) and lag_s > _BLOCKED_S
        self._stack = "\n".join(str(stack).splitlines()[-_STACK_FRAMES:]) if is_blocked else None

    def _raise(self, alert: Alert | None) -> None:
        if alert:
            self._status.note_alert(alert, is_stored=False)
            self._tell(alert)

    def _tell(self, alert: Alert) -> None:
        self._announce(self._limiters[alert.kind].admit(alert, self._now()))

    def _release_held(self, *, is_last: bool = False) -> None:
        for limiter in self._limiters.values():
            self._announce(limiter.release(self._now(), is_last=is_last))

    def _announce(self, alert: Alert | None, since: float = math.inf) -> None:
        if alert:
            self._notify(protocol.ALERT, self._origin.line(alert))
            if self._notifier:
                since = self._last_step_time() if alert.kind == HUNG else since
                self._notifier.send(alert, min(since, alert.time))

    def _tell_ending(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._has_told_ending or not self._status.has_begun:
            return
        if alert := self._alert_for(self._ending):
            self._has_told_ending = True
            self._announce(alert, self._last_step_time())
        elif self._notifier and self._origin.shard and self._ending["status"] == INTERRUPTED:
            self._has_told_ending = True
            self._notifier.send(Alert(now := time.time(), None, "info", "", "", INTERRUPTED), now)

    def _tell_exit_code(self) -> None:
        """The code of a `sys.exit` is known only once the caller has gone. Blocks."""
        assert self._notifier and self._options.process
        while is_alive(self._options.process):
            time.sleep(_EXIT_POLL_S)
        ending = ending_by_exit_code(self._path, self._options.attempt["id"])
        if ending and (alert := self._alert_for(ending)):
            self._notifier.send(alert, self._last_step_time())

    def _alert_for(self, ending: dict[str, Any]) -> Alert | None:
        known = {"ended": time.time(), "step": self._status.pulse.step}
        return ending_alert(self._options.attempt | known | ending)

    def _last_step_time(self) -> float:
        return max(self._status.pulse.last_step_time or 0.0, self._options.attempt["started"])
