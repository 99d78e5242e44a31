"""Media, each a row of its own. Nothing here reads the pixels or values: the pool does that."""

from collections.abc import Callable
from typing import Any

from steptally.core import records
from steptally.core.records import Record
from steptally.proto import read_steps
from steptally.storage import rows
from steptally.storage.values import as_numpy, check_step, check_text, is_numeric

_CHANNELS = (1, 3, 4)
_PIL_MODES = ("L", "RGB", "RGBA", "F")


class Media:
    """One stream's media calls. Keys are full, and `write` appends records."""

    def __init__(
        self, write: Callable[[list[Record]], None], sink_names: tuple[str, ...], max_bytes: int
    ) -> None:
        self._write = write
        self._sink_names = sink_names
        self._max_bytes = max_bytes

    def put_histogram(self, key: str, values: Any, step: int | None) -> None:
        self._put(records.HISTOGRAM, key, _check_array(key, values), step)

    def put_image(self, key: str, pixels: Any, step: int | None, layout: str | None) -> None:
        self._put(records.IMAGE, key, _check_image(key, pixels, layout), step)

    def put_text(self, key: str, text: str, step: int | None) -> None:
        if not isinstance(text, str):
            raise TypeError(f"the text of {key!r} must be a string, not {type(text).__name__}")
        self._put(records.TEXT, key, check_text(text, f"the text of {key!r}"), step)

    def put_tensor(self, key: str, array: Any, step: int | None) -> None:
        if hasattr(array, "mask") and hasattr(array, "filled"):
            raise TypeError(f"{key!r}: a masked array would lose its mask; pass array.filled(...)")
        self._put(records.TENSOR, key, _check_array(key, array), step)

    def put_serialized(self, sink: str, data: bytes) -> None:
        if sink not in ("tensorboard", "mindspore") or sink not in self._sink_names:
            raise ValueError(
                f'put_serialized() needs "tensorboard" or "mindspore" among this storage\'s '
                f"sinks; got {sink!r}, and it has {self._sink_names}"
            )
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"the {sink} event must be bytes, not {type(data).__name__}")
        try:
            step, _ = read_steps(payload := bytes(data))
        except ValueError as error:
            raise ValueError(f"the {sink} event is not a serialized Event: {error}") from None
        self._put(records.SERIALIZED, str.__str__(sink), payload, step)

    def _put(self, kind: int, key: str, value: Any, step: int | None) -> None:
        step = None if step is None else check_step(step)
        self._write([rows.pack({key: value}, step, None, self._max_bytes, kind)])


def _check_array(key: str, values: Any) -> Any:
    try:
        array = as_numpy(values.compressed() if hasattr(values, "compressed") else values)
    except Exception as error:
        raise ValueError(f"{key!r} cannot be read as an array: {error}") from error
    if not is_numeric(array):
        raise TypeError(f"{key!r} must be an array of real numbers, not of dtype {array.dtype}")
    return array


def _check_image(key: str, pixels: Any, layout: str | None) -> tuple[Any, str]:
    """Return the pixels as an array, and which of HW, HWC and CHW they are."""
    if layout not in (None, "HW", "HWC", "CHW"):
        raise ValueError(f'{key!r}: layout must be "HW", "HWC" or "CHW", not {layout!r}')
    is_pil = hasattr(pixels, "getbands")
    if is_pil and pixels.mode not in _PIL_MODES and not pixels.mode.startswith("I"):
        has_alpha = "A" in pixels.getbands()[-1:] or "transparency" in pixels.info
        pixels = pixels.convert("RGBA" if has_alpha else "RGB")
    array = _check_array(key, pixels)
    if array.dtype.kind not in "fb" and array.dtype.name != "uint8":
        raise TypeError(
            f"{key!r}: an image must be uint8, or float from 0 to 1, not {array.dtype}; convert it"
        )
    shape = array.shape
    fitting = ["HW"] if len(shape) == 2 else []
    if len(shape) == 3:
        fitting += ["HWC"] if shape[2] in _CHANNELS else []
        fitting += ["CHW"] if shape[0] in _CHANNELS and not is_pil else []
    if layout is not None:
        fitting = [layout] if layout in fitting else []
    if not fitting or not array.size:
        raise ValueError(
            f"{key!r}: shape {shape} is not an image in {layout or 'HW, HWC or CHW'} layout, "
            "with 1, 3 or 4 channels"
        )
    if len(fitting) > 1 and array.size > 1:
        raise ValueError(
            f'{key!r}: shape {shape} could be either layout; pass layout="HWC" or layout="CHW"'
        )
    return array, fitting[0]
