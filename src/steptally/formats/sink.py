"""The interface between the writer and a file format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from steptally.schema.layout import CONFIG, EXTRA, STEP, Row
from steptally.schema.paths import check_file_name

BlockScanner = Callable[[bytes], tuple[bytes, bytes, bytes]]  # See `core/twin.py`.

# Where a file is continued, the rows that the other tool wrote have one of these instead.
STEP_KEYS = (STEP, "training_iteration", "iteration", "step")


class Span(NamedTuple):
    """One whole record of a file. A record that is not a row, such as a header, has no step."""

    size: int
    step: int | None = None
    root_step: int | None = None


class Table(NamedTuple):
    """What rows must fit to be appended to one file, in a format that has columns."""

    columns: tuple[str, ...]
    line_end: bytes

    @property
    def is_closed(self) -> bool:
        """Whether new keys go into the last column, and get none of their own."""
        return self.columns[-1:] == (EXTRA,)


class Sink(ABC):
    """A file format: subclass it, and pass an instance in `sinks=`.

    The instance is pickled to the writer and its workers, so its class must be importable.
    """

    _has_columns = False  # If so, it has `_table_with`.
    _has_media_inside = False  # Else its rows name the files that images and tensors go to.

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

    def _block_scanner(self, first_record: bytes, wants_root: bool) -> BlockScanner | None:
        """Return the core's quicker stand-in for `scan`, for a file that begins so."""
        return None

    def _describe(self) -> dict[str, Any]:
        """Return the file's entry in the manifest."""
        return {"format": "custom", "class": class_path(type(self))}

    def _encode_batch(self, rows: Sequence[Row], table: Table | None) -> tuple[bytes, Table | None]:
        """Return the bytes that follow those of a file with `table`, and the table they need."""
        return self.encode(rows), None

    def _suits_the_core(self, table: Table | None) -> bool:
        return True

    def _joined(self, first: bytes, table: Table | None, rest: bytes, wider: Table | None) -> bytes:
        """Join two batches, of which the later may have added columns."""
        return first + rest

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def is_custom(sink: Sink) -> bool:
    return not type(sink).__module__.startswith("steptally.")


def has_custom_scan(sink: Sink) -> bool:
    owner = next(cls for cls in type(sink).__mro__ if "scan" in vars(cls))
    return not owner.__module__.startswith("steptally.")


def class_path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def imported_classes(base: Any = Sink) -> list[str]:
    subclasses = base.__subclasses__()
    return [name for cls in subclasses for name in (class_path(cls), *imported_classes(cls))]


def whole_number(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None
