"""A metrics logger for async training and RL code that never blocks the event loop."""

from importlib import import_module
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
from steptally.storage.event_storage import EventStorage, get_event_storage

if TYPE_CHECKING:
    from steptally.core import COMPILED
    from steptally.reading import Run, open_run, open_runs, read_lined_json, read_stats
    from steptally.storage.backlog import Stats

__version__ = "0.2.0"

__all__ = [
    "COMPILED",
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
    "open_runs",
    "read_lined_json",
    "read_stats",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # These load on first use: a process should not pay for what it does not call.
        if name in __all__:
            home = {"COMPILED": "core", "Stats": "storage.backlog"}.get(name, "reading")
            return getattr(import_module(f"steptally.{home}"), name)
        if name == "sinks":
            return import_module("steptally.sinks")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
