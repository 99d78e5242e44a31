"""`.steptally/pulse`: how far a run has got, so that no row need be read to tell.

The writer overwrites it in place, which works on a full disk too. A reader may meet half of a
write, so a line of JSON is followed by a line with its CRC-32 in hexadecimal. Spaces may follow.

It is written each second while rows come, every ten seconds without them, and at the end. The JSON
has the fields of `Pulse`. A field that an earlier release did not write gets its default.
"""

import zlib
from dataclasses import dataclass, field, fields
from typing import Any

import orjson

from steptally.schema.layout import PULSE
from steptally.schema.manifest import Readable

IDLE_BEAT_S = 10.0  # The longest that a live writer leaves it as it is.

_READS = 3


@dataclass
class Pulse:
    """The state of the run's last attempt. `steptally status` shows most of these fields."""

    attempt: str  # The attempt's id.
    status: str = "running"
    time: float = 0.0  # When it was written.
    # The trainer's boot, container, pid and start time, as `liveness` names them. It is there with
    # `provenance=False` too.
    process: list[Any] | None = None
    inode: int = 0  # The file's own, which tells a copy from the one that is being written.
    step: int | None = None
    rate: float | None = None  # Steps a second.
    last_row_time: float | None = None
    nonfinite: dict[str, Any] | None = None  # stream, key, step, root_step and time.
    # The keys that raised an alert, worst first: also value, was_finite, has_lasted, has_mended.
    turned: list[dict[str, Any]] = field(default_factory=list)
    last_step_time: float | None = None
    longest_step: float = 0.0  # Seconds, in this attempt or an earlier one.
    hung_after: float | None = None  # Seconds. None while no step is expected.
    is_hung: bool = False
    alerts: int = 0  # Of this attempt, its ending aside.
    last_alert: dict[str, Any] | None = None  # time, step, level, title and kind.
    notifies: bool = False  # Whether the writer sends its alerts itself.

    def to_bytes(self) -> bytes:
        line = orjson.dumps(self)
        return b"%s\n%08x\n" % (line, zlib.crc32(line))


def read_pulse(directory: Readable) -> Pulse | None:
    """Return None if there is none, or it is damaged."""
    for _ in range(_READS):
        try:
            line, checksum, *_rest = (directory / PULSE).read_bytes().split(b"\n")
            if checksum == b"%08x" % zlib.crc32(line):
                stored = orjson.loads(line)
                return Pulse(**{f.name: stored[f.name] for f in fields(Pulse) if f.name in stored})
        except (FileNotFoundError, NotADirectoryError):
            break
        except (ValueError, TypeError):
            continue
    return None
