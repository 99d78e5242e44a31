"""Media as sinks see them: plain JSON values that also carry what event files need."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Text(str):
    __slots__ = ()


class Image(str):
    """The path of a PNG file."""

    png: bytes
    shape: tuple[int, int, int]  # Height, width, channels.


class Tensor(str):
    """The path of a .npy file."""

    array: "NDArray[Any]"


class Histogram(dict[str, Any]):
    """Edges, counts, min, max and sum of the finite values, and counts of the others."""

    sum_squares: float


class SerializedEvent(dict[str, Any]):
    """A row that stands for an encoded event, and that only the sink named `sink` receives."""

    sink: str
    payload: bytes
