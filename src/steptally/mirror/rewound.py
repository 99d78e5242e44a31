"""What an open has left of the mirror's files, so that a later loss is not taken for its rewind.

It is stored, since the upload that carries the rewind may fall to a later writer or a later open.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import orjson
from fastcrc import crc32

from steptally.mirror.contents import Contents
from steptally.mirror.snapshot import File
from steptally.rundir.rewind import rewinds_in
from steptally.schema.mirror_state import REWOUND_FILE
from steptally.util.disk import HeldPath, bytes_between

_TAIL_BYTES = 4096  # A log that was cut and has grown again does not repeat so many.


@dataclass
class Rewound:
    rewinds: int  # How many the run had had.
    removed: list[str]
    ends: dict[str, tuple[int, int]]  # A size that each log had, and the checksum of its end there.

    def first_lost_log(self, top: HeldPath) -> str | None:
        for name, (size, checksum) in self.ends.items():
            if not (top / name).exists() or _checksum_before(top / name, size) != checksum:
                return name
        return None


def write_rewound(top: HeldPath, mirrored: Mapping[str, File]) -> None:
    local, ends = Contents(top), {}
    left = set(local.below(mirrored))
    for name in filter(local.only_grows, sorted(left)):
        size = min((top / name).size(), mirrored[name].size)
        ends[name] = size, _checksum_before(top / name, size)
    rewound = Rewound(rewinds_in(top), sorted(mirrored.keys() - left), ends)
    (top / REWOUND_FILE).write_whole([orjson.dumps(rewound)], durable=False)


def read_rewound(top: HeldPath) -> Rewound | None:
    """Return None if the last rewind has no record, as after a crash in the open."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        rewound = Rewound(**orjson.loads((top / REWOUND_FILE).read_bytes()))
        return rewound if rewound.rewinds == rewinds_in(top) else None
    return None


def _checksum_before(path: HeldPath, size: int) -> int:
    with path.reader() as file:
        return crc32.iscsi(bytes_between(file, max(size - _TAIL_BYTES, 0), size))
