"""The interface between the writer and a file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from steptally.layout import CONFIG, STEP
from steptally.paths import check_file_name

Row = dict[str, Any]

# Where a file is continued, the rows that the other tool wrote have one of these instead.
STEP_KEYS = (STEP, "training_iteration", "iteration", "step")


class Span(NamedTuple):
    """One whole record of a file. A record that is not a row, such as a header, has no step."""

    size: int
    step: int | None = None
    root_step: int | None = None


class Sink(ABC):
    """A file format: subclass it, and pass an instance in `sinks=`.

    The instance is pickled to the writer and its workers, so its class must be importable.
    """

    def __init__(self, name: str) -> None:
        self.name = check_file_name(name, "a sink's file name")
        if name == CONFIG or "tfevents" in name:
            raise ValueError(f"a sink's file cannot be named {name!r}: that name is reserved")

    def header(self) -> bytes:
        """Return the bytes that begin a new file."""
        return b""

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> bytes:
        """Return the bytes to append for `rows`, without changing the rows or `self`.

        Batches are encoded in several processes, in any order, and some more than once.
        """

    @classmethod
    def scan(cls, file: BinaryIO) -> Iterator[Span]:
        """Yield each whole record of an existing file, from its first byte.

        Optional: it lets steptally repair a torn tail, continue the counter and resume by step.
        """
        raise NotImplementedError

    def _describe(self) -> dict[str, Any]:
        """Return the file's entry in the manifest."""
        return {"format": "custom", "class": class_path(type(self))}

    def _spans(self, file: BinaryIO) -> Iterator[Span]:
        """Like `scan`, for formats whose options change how a file is read."""
        return self.scan(file)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def is_custom(sink: Sink) -> bool:
    return not type(sink).__module__.startswith("steptally.")


def class_path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def imported_classes(base: Any = Sink) -> list[str]:
    subclasses = base.__subclasses__()
    return [name for cls in subclasses for name in (class_path(cls), *imported_classes(cls))]


def whole_number(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None
