"""Whether a run lives, and how it ended. No log is read through, and nothing is written."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steptally.errors import ReadError
from steptally.formats.cursor import unreadable
from steptally.formats.records import seconds
from steptally.reading.folders import Folder, Location, Writers, writers_in
from steptally.reading.foreign.wandb_state import read_wandb_ending
from steptally.schema.attempts import (
    STATUSES,
    Attempt,
    ending_by_exit_code,
    exit_error,
    new_attempt,
    read_attempts,
)
from steptally.schema.layout import MANIFEST, PULSE, STEP, TIME
from steptally.schema.manifest import read_manifest
from steptally.schema.mirror_state import STATE_FILE, MirrorState
from steptally.schema.pulse import IDLE_BEAT_S, Pulse, read_pulse
from steptally.schema.wandb_record import RECORD
from steptally.util import source
from steptally.util.liveness import is_alive
from steptally.util.source import SourcePath

# Where its process cannot be asked, a run counts as killed once its pulse is this old.
SILENCE_S = 6 * IDLE_BEAT_S

_PRIVATE_KEYS = ("id", "config", "rank", "step", "is_helper")  # Of an attempt.


@dataclass(frozen=True)
class RunStatus:
    """One run's line. None stands for what is not known."""

    path: Path
    status: str = "unknown"
    step: int | None = None
    steps_per_second: float | None = None
    last_row_time: float | None = None
    nonfinite: dict[str, Any] | None = None  # stream, key, step and time.
    error: dict[str, str] | None = None
    shard: str | None = None  # The one that `status` and `error` are of.
    problem: str | None = None  # Why the record could not be read.
    last_step_time: float | None = None
    hung_after: float | None = None  # The seconds within which the next step is expected.
    is_hung: bool = False
    nonfinite_keys: tuple[str, ...] = ()  # Some of those that have raised an alert, and still are.
    alerts: int = 0  # Of the last attempt, its ending aside.
    last_alert: dict[str, Any] | None = None  # time, step, level, title and kind.
    notifies: bool = False  # Whether its writer sends the alerts itself.
    silent_since: float | None = None  # The last sign of a writer that left no ending.
    mirror: dict[str, Any] | None = None  # url, period, seconds_behind and trouble.

    @property
    def fault(self) -> str | None:
        """Say what `status --check` holds against the run."""
        if self.status in ("failed", "killed"):
            return self.status
        if self.is_hung:
            return "hung"
        return f"not finite: {', '.join(self.nonfinite_keys)}" if self.nonfinite_keys else None


def read_status(path: Path) -> RunStatus:
    """Never raises. `path` is a run, as `find_runs` gives it."""
    try:
        return replace(status_of(writers_in(path)), path=path)
    except (ReadError, OSError) as error:
        return RunStatus(path, problem=str(error))


def status_of(writers: Writers) -> RunStatus:
    """A sharded run has the worst status, the furthest step and the first NaN of its shards."""
    lines, deciding = [], []
    for shard, location in _recorders(writers).items():
        attempts, pulse = read_record(location)
        lines.append(line := _line(shard, location, attempts, pulse))
        # A pool ends its workers by killing them.
        if not (attempts and line.status == "killed" and "is_helper" in attempts[-1]):
            deciding.append(line)
    if not lines:
        return RunStatus(Path())
    deciding = deciding or lines
    if lines[1:] and lines[0].shard is None and source.stat(lines[0].path / RECORD).is_file:
        # The wandb layer's later processes may end in any way, and need not close their shards.
        deciding = [lines[0], *(line for line in lines if line.status in ("running", "failed"))]
    worst = min(deciding, key=lambda line: STATUSES.index(line.status))
    ahead = max(lines, key=lambda line: (line.step is not None, line.step or 0))
    nonfinite = [line for line in lines if line.nonfinite]
    first = min(nonfinite, key=_nonfinite_order, default=worst)
    # A learner may hang while its actors' shards go on.
    awaited = [line for line in lines if line.hung_after]
    slowest = min(awaited, key=lambda line: (not line.is_hung, line.last_step_time), default=ahead)
    alerts = [line.last_alert for line in lines if line.last_alert]
    mirrors = [line.mirror for line in lines if line.mirror]
    return replace(
        worst,
        mirror=max(mirrors, key=lambda found: found["seconds_behind"], default=None),
        step=ahead.step,
        steps_per_second=ahead.steps_per_second,
        last_row_time=max(filter(None, [line.last_row_time for line in lines]), default=None),
        nonfinite=first.nonfinite,
        shard=worst.shard if any(line.status != worst.status for line in lines) else None,
        last_step_time=slowest.last_step_time,
        hung_after=slowest.hung_after,
        is_hung=slowest.is_hung,
        nonfinite_keys=tuple({key: None for line in lines for key in line.nonfinite_keys}),
        alerts=sum(line.alerts for line in lines),
        last_alert=max(alerts, key=lambda alert: alert["time"], default=None),
        silent_since=max(filter(None, [line.silent_since for line in deciding]), default=None),
    )


def _nonfinite_order(line: RunStatus) -> tuple[bool, float]:
    return not line.nonfinite_keys, (line.nonfinite or {})["time"]


def attempts_of(writers: Writers) -> list[Attempt]:
    found = []
    for shard, location in _recorders(writers).items():
        for attempt in read_record(location)[0]:
            shown = {key: value for key, value in attempt.items() if key not in _PRIVATE_KEYS}
            found.append(shown if shard is None else shown | {"shard": shard})
    # One writer's are in order already, whatever the clocks of its machines said.
    return sorted(found, key=lambda attempt: attempt["started"] or 0) if len(writers) > 1 else found


def starts_of(writers: Writers) -> dict[str | None, list[float]]:
    """Return when each writer's attempts started. Other tools begin a new file with each."""
    starts = {}
    for shard, location in writers.items():
        with suppress(OSError):
            if (directory := run_directory(location)) and (
                attempts := read_attempts(SourcePath(directory))
            ):
                starts[shard] = sorted(attempt["started"] or 0.0 for attempt in attempts.values())
            elif (
                len(logs := [log for log in location.logs() if not (log.metric or log.settings)])
                > 1
            ):
                starts[shard] = sorted(seconds((x.first_counters() or {}).get(TIME)) for x in logs)
    return starts


def run_directory(location: Location) -> Path | None:
    """Return the directory with the record: a stream, or one of a run's logs, has the run's."""
    directory = location.directory
    if directory != location.path and location.path not in [
        f.path for f in Folder(directory).own_logs()
    ]:
        return None
    for above in (directory, *directory.absolute().parents):
        manifest = read_manifest(SourcePath(above))
        if above is directory and (manifest is None or manifest.kind != "stream"):
            return directory
        if manifest and manifest.kind != "stream":
            name = directory.absolute().relative_to(above).as_posix()
            return above if name in manifest.streams else directory
    return directory


def _recorders(writers: Writers) -> Writers:
    """Leave out a folder that only holds shards."""
    return {
        shard: location
        for shard, location in writers.items()
        if shard is not None or len(writers) == 1 or source.stat(location.path / MANIFEST).is_file
    }


def _line(
    shard: str | None, location: Location, attempts: list[Attempt], pulse: Pulse | None
) -> RunStatus:
    if files := location.wandb_files():
        return replace(_wandb_line(files[-1]), path=location.path, shard=shard)
    line = RunStatus(location.path, shard=shard)
    if attempts:
        line = replace(line, status=attempts[-1]["status"], error=attempts[-1]["error"])
    if pulse is None:
        return line
    # A harmless NaN, such as a key's first value, must not hide one that raised an alert.
    first = pulse.turned[0] if pulse.turned else pulse.nonfinite
    still = [entry for entry in pulse.turned if not entry["has_mended"]]
    is_running = line.status == "running"
    has_vanished = (
        line.status == "killed" and pulse.status == "running" and not attempts[-1]["ended"]
    )
    return replace(
        line,
        mirror=_mirror_line(location, pulse, is_running=is_running),
        step=pulse.step,
        steps_per_second=pulse.rate,
        last_row_time=pulse.last_row_time,
        nonfinite=first
        and {"stream": first["stream"] or None} | {k: first[k] for k in ("key", "step", "time")},
        last_step_time=pulse.last_step_time,
        hung_after=pulse.hung_after if is_running else None,
        is_hung=pulse.is_hung and is_running,
        nonfinite_keys=tuple(f"{e['stream']}:{e['key']}".removeprefix(":") for e in still),
        alerts=pulse.alerts,
        last_alert=pulse.last_alert,
        notifies=pulse.notifies,
        silent_since=pulse.time if has_vanished else None,
    )


def _mirror_state(directory: Path) -> MirrorState | None:
    with suppress(OSError):
        return MirrorState.parse(source.read_bytes(directory / STATE_FILE))
    return None


def _mirror_line(location: Location, pulse: Pulse, *, is_running: bool) -> dict[str, Any] | None:
    """A mirror is behind by the part of the run's life that came after its last upload."""
    state = _mirror_state(location.path)
    if state is None or not (state.heard or state.trouble or pulse.attempt in state.writers):
        return None
    behind_s = max((time.time() if is_running else pulse.time) - state.uploaded, 0.0)
    return {
        "url": state.url,
        "period": state.period,
        "seconds_behind": behind_s,
        "trouble": state.trouble,
    }


def _wandb_line(path: Path) -> RunStatus:
    status, code, row = read_wandb_ending(path)
    step, logged = row.get(STEP), row.get(TIME)
    return RunStatus(
        path,
        status,
        step=step if isinstance(step, int) else None,
        last_row_time=logged if isinstance(logged, int | float) else None,
        error=exit_error(code) if status == "failed" else None,
    )


def read_record(location: Location) -> tuple[list[Attempt], Pulse | None]:
    """Return the attempts, each with its true status, and the pulse if it is the last one's."""
    try:
        if (directory := run_directory(location)) is None:
            return [], None
        pulse = read_pulse(SourcePath(directory))
        lives = pulse is not None and _lives(directory, pulse)
        # After that, since it may have ended well meanwhile.
        attempts = read_attempts(SourcePath(directory))
        if pulse:  # A full disk takes no new line.
            attempts.setdefault(pulse.attempt, new_attempt(pulse.attempt, None))
        last = next(reversed(attempts), None)
        for name, attempt in attempts.items():
            has_pulse = pulse is not None and pulse.attempt == name
            if pulse and has_pulse and attempt["status"] == "running":
                attempt["status"] = pulse.status
            if attempt["status"] == "unknown":
                ending = ending_by_exit_code(SourcePath(directory), name)
                attempt |= ending or _if_running(has_pulse and lives)
            elif attempt["status"] == "running" and (name != last or (has_pulse and not lives)):
                attempt["status"] = "killed"
            elif attempt["status"] == "running" and not has_pulse:
                attempt |= _if_running(time.time() - (attempt["started"] or 0) < IDLE_BEAT_S)
    except OSError as error:
        raise unreadable(location.path, error) from error
    return list(attempts.values()), pulse if pulse and pulse.attempt == last else None


def _if_running(is_running: bool) -> dict[str, str]:
    return {"status": "running" if is_running else "unknown"}


def _lives(directory: Path, pulse: Pulse) -> bool:
    if source.is_mounted(directory) and (state := _mirror_state(directory)) and state.heard:
        silence_s = time.time() - state.heard
        return pulse.status == "running" and silence_s < SILENCE_S + 2 * state.period
    is_original = source.stat(directory / PULSE).identity == pulse.inode
    answer = is_alive(pulse.process) if pulse.process and is_original else None
    if answer is None:
        return pulse.status == "running" and time.time() - pulse.time < SILENCE_S
    return answer
