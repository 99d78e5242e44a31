"""A run's directory on the disk. Everything here blocks, and nothing knows of the queue."""

from collections.abc import Iterator
from itertools import count

from steptally.schema.layout import PRIVATE_DIR


def replaced_folders() -> Iterator[str]:
    """Yield the folders for files that others have replaced. Take the first that has no clash."""
    return (f"{PRIVATE_DIR}/replaced/{number:04d}" for number in count(1))
