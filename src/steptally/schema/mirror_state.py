"""`.steptally/mirror.json`: how far a directory's mirror has got, and whether it is the source."""

from contextlib import suppress
from dataclasses import dataclass, fields

from steptally.schema.layout import PRIVATE_DIR
from steptally.util.json_text import loads

STATE_FILE = f"{PRIVATE_DIR}/mirror.json"
REWOUND_FILE = f"{PRIVATE_DIR}/mirror-rewind.json"


@dataclass
class MirrorState:
    url: str
    period: float
    # The attempts whose uploads this directory has in full. If another came later, it is stale.
    writers: list[str]
    uploaded: float  # The bucket has what the files held at this time.
    trouble: str | None = None
    heard: float | None = None  # Only as read from a bucket: when its writer last reached it.

    @classmethod
    def parse(cls, content: bytes) -> "MirrorState | None":
        with suppress(ValueError, LookupError, TypeError):
            stored = loads(content)
            return cls(**{field.name: stored[field.name] for field in fields(cls)})
        return None
