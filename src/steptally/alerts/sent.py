"""One cause, one message, among all the writers of a run.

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

from steptally.alerts.limits import SAME_CAUSE_S, with_count
from steptally.schema.alerts import FAILED, HUNG, INTERRUPTED, KILLED, TROUBLE, USER, Alert
from steptally.schema.layout import PRIVATE_DIR, SENT
from steptally.util.disk import Anchor

T = TypeVar("T")

MOST_AN_HOUR = 10  # For one of the writer's own causes, over all attempts.

_ENDED = "ended"
# Ranks hang once one has died. And after a Ctrl-C, a launcher kills the slower ones.
_FOLLOWS_FROM = {HUNG: [_ENDED], KILLED: [INTERRUPTED]}
_HOUR_S = 3600
_MAX_CAUSES = 200
_FILE_BYTES = 4096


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
