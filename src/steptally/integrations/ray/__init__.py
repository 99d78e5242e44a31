"""Logger callbacks for Ray Tune, and a collector for clusters with no shared file system."""

from typing import TYPE_CHECKING, Any

from steptally.integrations.ray._collector import Collector, CollectorHandle

if TYPE_CHECKING:
    from steptally.integrations.ray._tune import (
        CSVLoggerCallback,
        JsonLoggerCallback,
        TBXLoggerCallback,
        tune_callbacks,
    )

__all__ = [
    "CSVLoggerCallback",
    "Collector",
    "CollectorHandle",
    "JsonLoggerCallback",
    "TBXLoggerCallback",
    "tune_callbacks",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Tune loads on first use: an actor that only holds a handle should not pay for it.
        if name in __all__:
            from steptally.integrations.ray import _tune

            return getattr(_tune, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
