"""Checking media at the call. Nothing here reads the pixels or values: the pool does that."""

from typing import Any

from steptally.storage.values import as_numpy, is_numeric

_CHANNELS = (1, 3, 4)
_PIL_MODES = ("L", "RGB", "RGBA", "F")


def check_array(key: str, values: Any) -> Any:
    try:
        array = as_numpy(values.compressed() if hasattr(values, "compressed") else values)
    except Exception as error:
        raise ValueError(f"{key!r} cannot be read as an array: {error}") from error
    if not is_numeric(array):
        raise TypeError(f"{key!r} must be an array of real numbers, not of dtype {array.dtype}")
    return array


def check_image(key: str, pixels: Any, layout: str | None) -> tuple[Any, str]:
    """Return the pixels as an array, and which of HW, HWC and CHW they are."""
    if layout not in (None, "HW", "HWC", "CHW"):
        raise ValueError(f'{key!r}: layout must be "HW", "HWC" or "CHW", not {layout!r}')
    is_pil = hasattr(pixels, "getbands")
    if is_pil and pixels.mode not in _PIL_MODES and not pixels.mode.startswith("I"):
        has_alpha = "A" in pixels.getbands()[-1:] or "transparency" in pixels.info
        pixels = pixels.convert("RGBA" if has_alpha else "RGB")
    array = check_array(key, pixels)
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
