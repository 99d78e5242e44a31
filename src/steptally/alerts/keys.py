"""Which keys have turned NaN or infinite. Each key is followed by itself.

Only a key's own number counts. A list or an array may well hold `-inf`, as a mask does.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steptally.schema.alerts import NONFINITE, Alert
from steptally.schema.pulse import Pulse

LASTING_STEPS = 100

_SAME_CAUSE_STEPS = 10  # A NaN spreads from key to key within a few steps.
_MAX_KEYS = 20_000  # Of one stream. A program may make up a new key for every row.
_MAX_IN_PULSE = 20
_MAX_NAMED = 5
_MAX_KEY_CHARS = 1024

Sighting = tuple[int, int, float, str]  # A step, the run's step, a time, and the value's repr.
Entry = dict[str, Any]  # Of the pulse's `turned`.


class Track(NamedTuple):
    """What one key did in some rows. `core/c/tracks.c` makes these too."""

    first: Sighting | None = None  # Its first value that is not finite.
    turned: Sighting | None = None  # The first one of those that follows a finite one.
    was_finite: bool = False
    streak: Sighting | None = None  # The first one since its last finite value.
    streak_steps: int = 0
    last_step: int = 0  # Of that streak.

    def joined(self, later: "Track") -> "Track":
        streak, steps = later.streak, later.streak_steps
        if streak and self.streak and not later.was_finite:
            steps += self.streak_steps - (streak[0] == self.last_step)
            streak = self.streak
        return Track(
            self.first or later.first,
            self.turned or (later.first if self.was_finite else later.turned),
            self.was_finite or later.was_finite,
            streak,
            steps,
            later.last_step,
        )


FINITE = Track(was_finite=True)


@dataclass(slots=True)
class Numbers:
    """The keys with a number in some rows of a stream. Each is in `finite`, or has a track."""

    finite: set[str] = field(default_factory=set)
    tracks: dict[str, Track] = field(default_factory=dict)

    def extend(self, later: "Numbers") -> None:
        tracked = [*later.tracks, *(self.tracks.keys() & later.finite if self.tracks else ())]
        for key in tracked:
            if (earlier := self.track_of(key)) or len(self.tracks) < _MAX_KEYS:
                self.tracks[key] = (earlier or Track()).joined(later.tracks.get(key, FINITE))
        if len(self.finite) < _MAX_KEYS:
            self.finite |= later.finite
        self.finite.difference_update(tracked)

    def track_of(self, key: str) -> Track | None:
        return FINITE if key in self.finite else self.tracks.get(key)


class KeyWatch:
    """Raises the keys' alerts, and keeps the pulse's `turned` up to date.

    A key raises one when it first turns, and one for the first other streak that lasts. So a single
    overflow does not hide that the key diverges a day later.
    """

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        self._streams: dict[str, Numbers] = defaultdict(Numbers)
        self._told: set[tuple[str, str, bool]] = set()
        self._last_told: Entry | None = None

    def note(self, stream: str, later: Numbers) -> Alert | None:
        self._streams[stream].extend(later)
        if not (later.tracks or self._pulse.turned):
            return None
        new = [entry for key in later.tracks for entry in self._news_of(stream, key)]
        new.sort(key=lambda entry: (entry["has_lasted"], entry["time"]))
        by_key = {(e["stream"], e["key"]): self._updated(e) for e in (*self._pulse.turned, *new)}
        self._pulse.turned = sorted(by_key.values(), key=_worst_first)[:_MAX_IN_PULSE]
        if not new or all(map(self._has_same_cause, new)):
            return None
        self._last_told = new[0]
        return _alert(new)

    def _news_of(self, stream: str, key: str) -> Iterator[Entry]:
        track = self._streams[stream].tracks.get(key, FINITE)
        lasting = track.streak if track.streak_steps >= LASTING_STEPS else None
        lasting = None if lasting == track.turned else lasting
        for seen, has_lasted in ((track.turned, False), (lasting, True)):
            if seen and (stream, key, has_lasted) not in self._told:
                self._told.add((stream, key, has_lasted))
                step, root_step, at, value = seen
                place = {"stream": stream, "key": key[:_MAX_KEY_CHARS]}
                stamps = {"step": step, "root_step": root_step, "time": at}
                if track.was_finite or not self._was_so_before(place):
                    history = {"was_finite": track.was_finite, "has_lasted": has_lasted}
                    yield place | stamps | {"value": value} | history

    def _was_so_before(self, place: Entry) -> bool:
        """Say whether an earlier writer has told of this key, and left it that way."""
        return any(place.items() <= e.items() and not e["has_mended"] for e in self._pulse.turned)

    def _updated(self, entry: Entry) -> Entry:
        track = self._streams[entry["stream"]].track_of(entry["key"])
        return {"has_mended": False} | entry | ({"has_mended": not track.streak} if track else {})

    def _has_same_cause(self, entry: Entry) -> bool:
        """Say whether it began with the last alert's key, in the same way, and that is still so."""
        last = self._last_told
        if (
            not last
            or last["has_lasted"] != entry["has_lasted"]
            or self._updated(last)["has_mended"]
        ):
            return False
        return bool(abs(entry["root_step"] - last["root_step"]) <= _SAME_CAUSE_STEPS)


def _worst_first(entry: Entry) -> tuple[bool, bool]:
    return entry["has_mended"], not entry["was_finite"]


def _alert(entries: list[Entry]) -> Alert:
    first = entries[0]
    name, *others = {f"{e['stream']}:{e['key']}".removeprefix(":")[:100]: None for e in entries}
    value = "NaN" if first["value"] == "nan" else first["value"]
    if first["has_lasted"]:
        title, text = (
            f"{name} stays {value}",
            f"It has had no finite value for {LASTING_STEPS} steps.",
        )
    else:
        title, text = f"{name} became {value}", "It had been finite until then."
    if others:
        more = f" and {len(others) - _MAX_NAMED:,} more" * (len(others) > _MAX_NAMED)
        text += f" Also not finite: {', '.join(others[:_MAX_NAMED])}{more}."
    return Alert(time.time(), first["root_step"], "error", title, text, NONFINITE)
