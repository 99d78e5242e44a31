"""What the writer is told of a run when it opens, and again whenever a writer is restarted."""

from dataclasses import dataclass
from typing import Any

from steptally.layout import Kind


@dataclass(frozen=True)
class RunOptions:
    path: bytes
    kind: Kind
    flush_period_s: float
    stall_timeout_s: float
    workers: int
    config: dict[str, Any] | None
    resume: int | dict[str, Any] | None  # A step, or the files of a mark.
    sink_classes: list[str]  # Those that the caller has imported.
    import_path: list[bytes]
    want_latest: bool
