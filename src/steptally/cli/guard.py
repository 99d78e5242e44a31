"""`steptally guard`: from another machine, tell what the runs cannot tell themselves."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import click

from steptally.alerts import delivery
from steptally.alerts.delivery import Courier, Origin
from steptally.alerts.limits import Limiter
from steptally.alerts.sent import Sent
from steptally.cli.options import PATH
from steptally.cli.output import format_age, note
from steptally.errors import ReadError
from steptally.reading.reader import reader_at
from steptally.reading.search import find_runs
from steptally.reading.status import RunStatus, read_status
from steptally.schema.alerts import KILLED, Alert
from steptally.schema.pulse import IDLE_BEAT_S
from steptally.util import source
from steptally.util.urls import check_notify

# By the guard's own clock: a writer that lives has time to show it, even if its clock is wrong.
CONFIRM_S = 1.5 * IDLE_BEAT_S
_RECENT_S = 600.0  # A run that fell silent longer than this before the guard began is no news.
_LAST_MESSAGES_S = 3.0


@click.command()
@click.argument("path", type=PATH)
@click.option(
    "--notify",
    "urls",
    metavar="URL",
    multiple=True,
    help="An apprise URL. May be repeated; by default those of STEPTALLY_NOTIFY, unseen by ps.",
)
@click.option(
    "--period",
    metavar="SECONDS",
    type=click.FloatRange(0.05, 86_400),
    default=5.0,
    help="The time between two looks (5).",
)
def guard(path: Path, urls: tuple[str, ...], period: float) -> None:
    """Send a message when a run's machine vanishes, until Ctrl-C.

    PATH is a run, or a folder with runs below it. The alerts of runs that have no URL of their
    own are passed on too.

    \b
    Examples:
      STEPTALLY_NOTIFY=ntfys://my-topic steptally guard runs
    """
    try:
        courier = Courier(urls := check_notify(urls or None), note)
        if urls:
            courier.check()
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not any(source.stat(path)):
        if not source.is_mounted(path):
            raise click.ClickException(f"{path} does not exist.")
        note(f"{path} holds no run so far.")  # A bucket has no empty folders.

    def tell(origin: Origin, alert: Alert) -> None:
        courier.send(origin, alert)
        click.echo(origin.line(alert), nl=False, err=True)

    watcher = Guard(path, tell)
    watcher.look(time.monotonic())
    note(f"guarding {path}" + ("." if urls else ". With no --notify, alerts are only printed."))
    try:
        while True:
            time.sleep(period)
            watcher.look(time.monotonic())
    finally:
        delivery.finish(_LAST_MESSAGES_S)


@dataclass
class _Run:
    """What the guard remembers of one run."""

    line: RunStatus | None = None
    silent_at: float | None = None  # When its present silence was first seen, until it is told.
    known: set[tuple[str | None, Alert]] = field(default_factory=set)
    sent: Sent = field(default_factory=Sent)
    limiters: dict[str, Limiter] = field(default_factory=lambda: defaultdict(Limiter))


class Guard:
    """Looks at the runs below a path, and tells each new cause once."""

    def __init__(self, path: Path, tell: Callable[[Origin, Alert], None]) -> None:
        self._path = path
        self._tell = tell
        self._runs: dict[Path, _Run] = defaultdict(_Run)
        self._began = time.time()
        self._is_first_look = True
        self._problems: set[str] = set()

    def look(self, now: float) -> None:
        """A path that cannot be read is said once, and is no news of its runs."""
        problems = set()
        try:
            for path in find_runs(self._path):
                try:
                    self._look_at(path, self._runs[path], now)
                except ReadError as error:
                    problems.add(str(error))
        except (ReadError, OSError) as error:
            problems.add(str(error))
        for problem in problems - self._problems:
            note(f"warning: {problem}")
        self._problems, self._is_first_look = problems, False

    def _look_at(self, path: Path, run: _Run, now: float) -> None:
        if (line := read_status(path)).problem:
            raise ReadError(line.problem)
        news = [*self._stored(run, line), *self._silence(run, line, now)]
        run.line = line
        for shard, alert in news:
            if (new := run.sent.admit(alert, shard or "", alert.time)) and (
                allowed := run.limiters[alert.kind].admit(new, now)
            ):
                self._tell(Origin(str(path), shard), allowed)
        for limiter in run.limiters.values():
            if held := limiter.release(now):
                self._tell(Origin(str(path)), held)

    def _stored(self, run: _Run, line: RunStatus) -> list[tuple[str | None, Alert]]:
        """Return the new alerts of a run that sends none itself."""
        if line == run.line and line.status != "running" and line.silent_since is None:
            return []
        found = [(fields.pop("shard"), Alert(**fields)) for fields in reader_at(line.path).alerts]
        recent = [each for each in found if each[1].time > self._began - _RECENT_S]
        new, run.known = [each for each in recent if each not in run.known], set(recent)
        # It is asked again, since the attempt may have begun after `line` was read.
        return [] if not new or self._is_first_look or read_status(line.path).notifies else new

    def _silence(
        self, run: _Run, line: RunStatus, now: float
    ) -> Iterator[tuple[str | None, Alert]]:
        last_sign = line.silent_since
        grace_s = 2 * line.mirror["period"] if line.mirror else 0.0  # Its silence shows that late.
        if last_sign is None or last_sign + grace_s < self._began - _RECENT_S:
            run.silent_at = None
        elif run.line is None or run.line.silent_since != last_sign:
            run.silent_at = now
        elif run.silent_at is not None and now - run.silent_at >= CONFIRM_S:
            run.silent_at, age = None, format_age(max(time.time() - last_sign, 0))
            text = (
                f"It has left no ending, and no sign of life for {age}. Its machine or container "
                "has gone, or cannot reach the run's files."
            )
            alert = Alert(time.time(), line.step, "error", "The run has vanished", text, KILLED)
            yield line.shard, alert
