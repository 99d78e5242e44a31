"""The alerts that come from waiting: a step that does not come, and trouble that does not end.

`now` is an `AwakeClock`'s, so a suspended job or a clock that is set raises neither.
"""

import math
import time
from collections.abc import Callable

from steptally.schema.alerts import HUNG, TROUBLE, Alert
from steptally.schema.pulse import Pulse

LEAST_HANG_S = 600.0
LEAST_BUSY_HANG_S = 3600.0  # For a pause in which the program computes, as an evaluation does.
LASTING_S = 30.0
STREAMS_ONLY_S = 3600.0  # Streams that go on for this long are not waiting for a first step.

_FROZEN_S = 10.0
_LONGEST_STEPS = 10
_BUSY_CORES = 0.25
_LULL_S = 15.0  # Trouble that pauses for less has not ended.
_MENDED_S = 600.0  # After an alert, only this long a pause makes it new trouble.


class AwakeClock:
    """Counts the seconds for which this process has run. It must be read every few seconds.

    A monotonic clock goes on while a scheduler has the whole job stopped, or a container is paused.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._read_at = monotonic()
        self._awake_s = 0.0

    def now(self) -> float:
        earlier, self._read_at = self._read_at, self._monotonic()
        if (passed_s := self._read_at - earlier) < _FROZEN_S:
            self._awake_s += passed_s
        return self._awake_s


class StepWatch:
    """Times the run's steps, and keeps the pulse's fields about them up to date.

    A step is new if it differs from the last, since a later phase may count from 0 again.
    """

    def __init__(self, pulse: Pulse, hung_after_s: float | None) -> None:
        self._pulse = pulse
        self._given_s = hung_after_s
        self._step: int | None = None
        self._stepped_at: float | None = None
        self._streams_began = math.inf
        self._usual_streams: set[str] = set()  # Those that have logged between two steps.
        self._streams_since_step: set[str] = set()
        self._usual_stream_logged_at = -math.inf

    def note(self, first_step: int, highest_step: int, logged: float, now: float) -> None:
        if not first_step == highest_step == self._step:
            knows_pace = self._step is not None or first_step != highest_step  # Not from one row.
            self._step = highest_step
            self._usual_streams |= self._streams_since_step
            self._streams_since_step.clear()
            self._advance(logged, now, knows_pace=knows_pace)

    def note_stream(self, name: str, logged: float, now: float) -> None:
        """Until the root has a row, the streams' rows are the only steps that the run has."""
        if self._pulse.step is None:
            self._streams_began = min(self._streams_began, now)
            self._advance(logged, now, knows_pace=now - self._streams_began >= STREAMS_ONLY_S)
        elif name in self._usual_streams:
            self._usual_stream_logged_at = now
        elif self._step is not None:
            self._streams_since_step.add(name)

    def note_load(self, cores: float, now: float) -> None:
        """Allow a longer pause if it looks like a first evaluation, which no step foretells.

        An evaluation computes, and leaves the usual streams quiet. A deadlock does not compute, and
        the actors of a hung learner go on logging.
        """
        if self._given_s is None and (limit_s := self._pulse.hung_after) and self.is_overdue(now):
            are_streams_quiet = now - self._usual_stream_logged_at >= limit_s / 2
            if cores >= _BUSY_CORES and are_streams_quiet:
                self._pulse.hung_after = max(limit_s, LEAST_BUSY_HANG_S)

    def note_suspension(self, now: float) -> None:
        """Begin the wait anew, since Ctrl-Z stops the program but not its writer."""
        if self._stepped_at is not None:
            self._stepped_at = now

    def _advance(self, logged: float, now: float, *, knows_pace: bool) -> None:
        pulse = self._pulse
        if self._stepped_at is not None:
            pulse.longest_step = max(pulse.longest_step, now - self._stepped_at)
        if self._given_s is not None:
            pulse.hung_after = self._given_s if self._given_s < math.inf else None
        elif knows_pace:
            pulse.hung_after = max(LEAST_HANG_S, _LONGEST_STEPS * pulse.longest_step)
        self._stepped_at, pulse.last_step_time, pulse.is_hung = now, logged, False

    def is_overdue(self, now: float) -> bool:
        if self._pulse.hung_after is None or self._pulse.is_hung:
            return False
        if self._stepped_at is None:  # The last step was an earlier writer's.
            self._step, self._stepped_at = self._pulse.step, now
        return now - self._stepped_at >= self._pulse.hung_after

    def give_up(self, now: float, stack: str | None) -> Alert:
        pulse = self._pulse
        pulse.is_hung = True
        text = "Its process lives."
        if pulse.longest_step:
            text += f" Until then, steps came at most {_duration(pulse.longest_step)} apart."
        if stack:
            text += f"\nIts event loop is blocked at:\n{stack}"
        title = f"No new step for {_duration(now - (self._stepped_at or now))}"
        return Alert(time.time(), self._step, "error", title, text, HUNG)


class _Spell:
    def __init__(self, now: float) -> None:
        self.began = self.last_seen = now
        self.is_told = False


class TroubleWatch:
    """Raises one alert for each spell of trouble that lasts."""

    def __init__(self) -> None:
        self._spells: dict[str, _Spell] = {}

    def note(
        self, title: str, text: str, step: int | None, now: float, age_s: float
    ) -> Alert | None:
        """Note trouble that is there now, and has been for at least `age_s`."""
        spell = self._spells.get(title)
        if spell is None or now - spell.last_seen > (_MENDED_S if spell.is_told else _LULL_S):
            spell = self._spells[title] = _Spell(now)
        spell.began, spell.last_seen = min(spell.began, now - age_s), now
        if spell.is_told or now - spell.began < LASTING_S:
            return None
        spell.is_told = True
        text = f"{text.rstrip('.')}. This has lasted {_duration(now - spell.began)}."
        return Alert(time.time(), step, "error", title, text, TROUBLE)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
