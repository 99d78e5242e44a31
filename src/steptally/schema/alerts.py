"""What an alert is, and the three places where a run keeps one.

The program's own are rows of the stream `_alerts`, so a resume rewinds them with the other rows.
The writer's tell what happened to an attempt, and stay: a bad ending in the attempt's line, and the
others in `.steptally/alerts.jsonl`.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from steptally.schema.layout import ROOT_STEP, TIME
from steptally.util.json_text import loads

USER, FAILED, KILLED = "user", "failed", "killed"
NONFINITE, HUNG, TROUBLE = "nonfinite", "hung", "trouble"
INTERRUPTED = "interrupted"  # No alert has this kind. It only tells a run's other writers.

_TRACEBACK_LINES, _TRACEBACK_CHARS = 8, 1000


class Alert(NamedTuple):
    time: float
    step: int | None
    level: str
    title: str
    text: str
    kind: str


def level_named(name: str) -> str:
    """Return our name for a level that may be spelled as wandb spells it."""
    known = {"info": "info", "warn": "warning", "error": "error"}
    return known.get(name.lower(), "warning")


def alert_in(row: Any) -> Alert | None:
    """Return the alert in a row of `_alerts` or a line of `alerts.jsonl`, if it holds one."""
    match row:
        case {"level": str(level), "title": str(title), "text": str(text)}:
            time, step, kind = row.get(TIME), row.get(ROOT_STEP), str(row.get("kind", USER))
            if isinstance(time, float) and isinstance(step, int | None):
                return Alert(time, step, level_named(level), title, text, kind)
    return None


def as_row(alert: Alert) -> dict[str, Any]:
    time, step, level, title, text, kind = alert
    return {TIME: time, ROOT_STEP: step, "level": level, "title": title, "text": text, "kind": kind}


def alerts_in(lines: Iterable[bytes]) -> Iterator[Alert]:
    """Yield the alerts of JSON lines. A damaged line is passed over."""
    for line in lines:
        with suppress(ValueError, RecursionError):
            if alert := alert_in(loads(line)):
                yield alert


def ending_alert(attempt: Mapping[str, Any]) -> Alert | None:
    """Return the alert for an attempt whose writer saw it end badly."""
    ended, step, error = attempt["ended"], attempt.get("step"), attempt["error"]
    if ended is None or "step" not in attempt:  # Nobody saw it, or a release without alerts did.
        return None
    if attempt["status"] == KILLED and not attempt.get("is_helper"):
        text = "Its process ended without closing the run: a signal, a crash or a lack of memory."
        text = f"A signal stopped it: {error['type']}." if error else text
        return Alert(ended, step, "error", "The run was killed", text, KILLED)
    if attempt["status"] == FAILED and error:
        cause = ": ".join(filter(None, (error["type"], error["message"])))
        frames = [line for line in error["traceback"].splitlines() if line.startswith("  ")]
        last_frames = "\n".join(frames[-_TRACEBACK_LINES:])[-_TRACEBACK_CHARS:]
        text = f"{cause}\n{last_frames}".rstrip()
        return Alert(ended, step, "error", "The run failed", text, FAILED)
    return None
