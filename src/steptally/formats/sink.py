"""The two sides of encoding: a `Sink`, which users see, and its `Encoder`, which the writer calls.

Neither does any I/O. `formats/file.py` has the part of a format that does.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Generic, NamedTuple, TypeVar

from steptally import core
from steptally.formats.media.values import SerializedEvent
from steptally.schema.layout import CONFIG, STEP, Row
from steptally.schema.paths import check_file_name

if TYPE_CHECKING:
    from steptally.core.records import ParsedRows

S = TypeVar("S", bound="Sink")

# What a format must know of a file to encode more rows for it, or None if nothing. Other code only
# passes it on, pickles it and compares it.
FileState = Any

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

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Encoder(Generic[S]):
    """Turns a batch into the bytes that one file gains. This base serves a user's own format.

    Each method takes the state of the file, and returns the state that its bytes need.
    `is_built_in` is False for any subclass of our sinks, since that may have its own `encode`.
    """

    compresses = False  # If so, even a small batch is too much work for the writer's loop.
    has_media_inside = False  # If not, its rows name the files that images and tensors go to.

    def __init__(self, sink: S, *, is_built_in: bool) -> None:
        self.sink = sink
        self.is_built_in = is_built_in

    def is_native(self, state: FileState) -> bool:
        """Say whether the C can encode rows for such a file."""
        return self.is_built_in and core.COMPILED

    def own_rows(self, rows: list[Row]) -> list[Row]:
        """Leave out the serialized events that are addressed to other sinks."""
        name = self.sink.name
        return [row for row in rows if type(row) is not SerializedEvent or row.sink == name]

    def encode(self, rows: list[Row], state: FileState) -> tuple[bytes, FileState]:
        if not (rows := self.own_rows(rows)):
            return b"", state
        data, state = self._encode(rows, state)
        if not isinstance(data, bytes):
            raise TypeError(f"encode() must return bytes, not {type(data).__name__}")
        return data, state

    def encode_natively(
        self, segments: "list[ParsedRows | list[Row]]", state: FileState
    ) -> tuple[bytes | bytearray, FileState] | None:
        """Let the C encode the segments that it has parsed. None leaves all rows to `encode`."""
        encoded = [
            self.encode(rows, state)[0]
            if isinstance(rows, list)
            else self._encode_parsed(rows, state)
            for rows in segments
        ]
        return encoded[0] if len(encoded) == 1 else b"".join(encoded), state

    def join(self, first: bytes, state: FileState, rest: bytes, later: FileState) -> bytes:
        """Join the bytes of two parts of a batch, so that all of them suit the `later` state."""
        return first + rest

    def foresee(self, state: FileState, later: Iterable[FileState]) -> FileState:
        """Return the state to give a file that needs `state` now, and the `later` ones soon."""
        return state

    def _encode(self, rows: list[Row], state: FileState) -> tuple[bytes, FileState]:
        return self.sink.encode(rows), None

    def _encode_parsed(self, rows: "ParsedRows", state: FileState) -> bytearray:
        raise NotImplementedError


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
