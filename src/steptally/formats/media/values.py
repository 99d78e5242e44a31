"""Media as sinks see them: plain JSON values that also carry what event files need."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Text(str):
    tag_suffix = ""  # What follows its key in TensorBoard.


class MediaFile(str):
    """The path of a file in the run."""

    content: bytes
    sizes: tuple[int, ...]


class Image(MediaFile):
    """A picture or an animation. Its sizes are height, width and channels."""


class Audio(MediaFile):
    """A WAV file. Its sizes are the sample rate, channels and frames."""


class Tensor(MediaFile):
    """A .npy file."""

    array: "NDArray[Any]"


class Histogram(dict[str, Any]):
    """Edges, counts, min, max and sum of the finite values, and counts of the others."""

    count: float  # Of the finite values, in a bin or not.
    sum_squares: float


class SplitRow(dict[str, Any]):
    """A row in whose place event files get `charted`."""

    charted: dict[str, Any]


class SerializedEvent(dict[str, Any]):
    """A row that stands for an encoded event, and that only the sink named `sink` receives."""

    sink: str
    payload: bytes
