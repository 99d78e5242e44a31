"""What `stats()` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Counts of the rows of a run and all its streams since it was opened."""

    accepted: int
    written: int
    dropped: int
    pending_bytes: int
