"""One cause, one message: first within a writer, and then among all the writers of a run.

A run's writers may be on several machines, and share only its folder. So they agree through one
small file there, under the same kind of lock that gives a directory its one writer.
"""

import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import orjson

from steptally.schema.alerts import FAILED, HUNG, KILLED, TROUBLE, USER, Alert
from steptally.schema.layout import PRIVATE_DIR, SENT
from steptally.util.disk import Anchor

T = TypeVar("T")

SAME_CAUSE_S = 60.0
BURST = 10  # Of one kind. After those, one a minute.
MOST_AN_HOUR = 10  # For one of the writer's own causes, over all attempts.

INTERRUPTED = "interrupted"  # A kind that is only recorded, and never sent.

_ENDED = "ended"
# Ranks hang once one has died. And after a Ctrl-C, a launcher kills the slower ones.
_FOLLOWS_FROM = {HUNG: [_ENDED], KILLED: [INTERRUPTED]}
_HOUR_S = 3600
_MAX_CAUSES = 200
_FILE_BYTES = 4096


class Limiter:
    """Limits the rate of one kind of alert. What it holds back is counted, and told later."""

    def __init__(self) -> None:
        self._free_at = float("-inf")  # From when the whole burst is allowed again.
        self._titles: dict[str, float] = {}  # When each was last let through.
        self._held: Alert | None = None
        self._held_count = 0

    def admit(self, alert: Alert, now: float) -> Alert | None:
        if self._allows(alert, now):
            return self._let_through(alert, now)
        if self._held is None or self._rank(alert) >= self._rank(self._held):
            self._held = alert
        self._held_count += 1
        return None

    def release(self, now: float, *, is_last: bool = False) -> Alert | None:
        """Return the most telling alert that was held back, once the rate allows it."""
        if (alert := self._held) is None or not (is_last or self._allows(alert, now)):
            return None
        others, self._held, self._held_count = self._held_count - 1, None, 0
        return self._let_through(with_count(alert, others, "held back"), now)

    def _rank(self, alert: Alert) -> tuple[bool, bool]:
        return alert.title not in self._titles, alert.level == "error"

    def _allows(self, alert: Alert, now: float) -> bool:
        has_room = self._free_at - now <= (BURST - 1) * SAME_CAUSE_S
        is_repeat = now - self._titles.get(alert.title, float("-inf")) < SAME_CAUSE_S
        return has_room and not is_repeat

    def _let_through(self, alert: Alert, now: float) -> Alert:
        self._free_at = max(self._free_at, now) + SAME_CAUSE_S
        recent = {title: at for title, at in self._titles.items() if now - at < SAME_CAUSE_S}
        self._titles = recent | {alert.title: now}
        return alert


def with_count(alert: Alert, count: int, fate: str) -> Alert:
    note = f"\n({count:,} more like it {fate}.)"
    return alert._replace(text=(alert.text + note).lstrip()) if count else alert


@dataclass
class _Cause:
    times: list[float] = field(default_factory=list)  # Of its messages in the last hour.
    writer: str = ""  # Who sent the last one.
    echoes: int = 0  # How often others have raised it since.
    held: int = 0  # For the hourly limit.


@dataclass
class Sent:
    """Which causes have had a message, and from which writer."""

    causes: dict[str, _Cause] = field(default_factory=dict)

    def admit(self, alert: Alert, writer: str, since: float) -> Alert | None:
        """Return the alert unless another writer has told of it. Its cause began at `since`.

        For an ending that is the last step: ranks may wait for a dead one until they time out.
        """
        name, now = _cause_of(alert), time.time()
        for other in (name, *_FOLLOWS_FROM.get(alert.kind, ())):
            told = self.causes.get(other)
            if told and told.writer != writer and told.times[-1] > since - SAME_CAUSE_S:
                told.echoes += 1
                return None
        cause = self.causes.pop(name, _Cause())
        times = [at for at in cause.times[-MOST_AN_HOUR:] if at > now - _HOUR_S]
        if alert.kind != USER and len(times) >= MOST_AN_HOUR:
            self.causes[name] = _Cause(times, cause.writer, held=cause.held + 1)
            return None
        self.causes[name] = _Cause([*times, now], writer)
        self.causes = dict(list(self.causes.items())[-_MAX_CAUSES:])
        return None if name == INTERRUPTED else with_count(alert, cause.held, "held back")

    def echoes(self, alert: Alert) -> int:
        return self.causes.get(_cause_of(alert), _Cause()).echoes


def _cause_of(alert: Alert) -> str:
    if alert.kind in (USER, TROUBLE):
        return f"{alert.kind} {zlib.crc32(alert.title.encode()):08x}"
    return _ENDED if alert.kind in (FAILED, KILLED) else alert.kind


def with_shared_record(folder: Path, change: Callable[[Sent], T]) -> T:
    """Apply `change` to the record in a run's folder. Blocks, and may raise OSError.

    It is overwritten in place and padded, so that it goes on working on a full disk.
    """
    with closing(Anchor.open(folder)) as anchor:
        (anchor.top / PRIVATE_DIR).mkdir()
        with (anchor.top / SENT).open(create=True) as file:
            with suppress(OSError):  # A mount without locks can only cost a second message.
                file.lock(waits=True)
            stored, sent = file.read() or b"", Sent()
            with suppress(ValueError, TypeError, AttributeError):  # It is new, or damaged.
                sent = Sent({name: _Cause(**each) for name, each in orjson.loads(stored).items()})
            result = change(sent)
            with suppress(OSError):
                file.seek(0)
                file.write(orjson.dumps(sent.causes).ljust(max(len(stored), _FILE_BYTES)))
            with suppress(OSError):
                file.unlock()
            return result
