"""What the directories and files of one run share."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Context:
    warn: Callable[[str], None]
    progress: Callable[[], None]  # Long work calls it, so as not to pass for a stall.
    moved_in: Callable[[], None]  # The run's directory was deleted, and has been made again.
    # Only classes that the caller has are imported, whatever a manifest may name.
    sink_classes: frozenset[str]
