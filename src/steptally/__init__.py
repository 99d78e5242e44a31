"""A metrics logger for async training and RL code that never blocks the event loop."""

from typing import TYPE_CHECKING, Any

from steptally.errors import (
    NoStorageError,
    QueueFullError,
    ReadError,
    SteptallyError,
    SteptallyWarning,
    StorageBusyError,
    StorageClosedError,
    WriteError,
)
from steptally.storage.context import get_event_storage
from steptally.storage.event_storage import EventStorage
from steptally.storage.session import Stats

if TYPE_CHECKING:
    from steptally.reading import Run, open_run, read_lined_json, read_stats

__version__ = "0.1.0"

__all__ = [
    "EventStorage",
    "NoStorageError",
    "QueueFullError",
    "ReadError",
    "Run",
    "Stats",
    "SteptallyError",
    "SteptallyWarning",
    "StorageBusyError",
    "StorageClosedError",
    "WriteError",
    "get_event_storage",
    "open_run",
    "read_lined_json",
    "read_stats",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # The readers load on first use: a process that only logs should not pay for them.
        if name in __all__:
            from steptally import reading

            return getattr(reading, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
