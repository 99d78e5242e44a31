"""`.steptally/pulse`: how far a run has got, so that no row need be read to tell.

The writer overwrites it in place, which works on a full disk too. A reader may meet half of a
write, so a line of JSON is followed by its checksum.
"""

import zlib
from dataclasses import dataclass, fields
from typing import Any

import orjson

from steptally.schema.layout import PULSE
from steptally.schema.manifest import Readable

IDLE_BEAT_S = 10.0  # The longest that a live writer leaves it as it is.

_READS = 3


@dataclass
class Pulse:
    attempt: str
    status: str = "running"
    time: float = 0.0
    process: list[Any] | None = None  # The trainer's, as `liveness` names it.
    inode: int = 0  # The file's own, which tells a copy from the one that is being written.
    step: int | None = None
    rate: float | None = None  # Steps a second.
    last_row_time: float | None = None
    nonfinite: dict[str, Any] | None = None  # stream, key, step, root_step and time.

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
                return Pulse(**{field.name: stored[field.name] for field in fields(Pulse)})
        except (FileNotFoundError, NotADirectoryError):
            break
        except (ValueError, KeyError, TypeError):
            continue
    return None
