"""From a caller's media to a recipe, or to an error that names the key.

A recipe is a name and its arguments, which `formats/media/codecs.py` carries out. Nothing here
reads the pixels, samples or values.
"""

import math
import sys
from functools import cache, lru_cache
from typing import Any

from steptally.storage.values import as_numpy, check_number, check_step, check_text, is_numeric

Recipe = tuple[Any, ...]

_CHANNELS = (1, 3, 4)
_IMAGE_LAYOUTS = ("HW", "HWC", "CHW", "NHW", "NHWC", "NCHW")
_VIDEO_LAYOUTS = ("THW", "THWC", "TCHW")
_PIL_MODES = ("L", "RGB", "RGBA", "F")
_MAX_BINS = 100_000
_MAX_SAMPLE_RATE = 1 << 29  # A WAV file has 32 bits for the bytes of a second.


def text(key: str, content: Any, tag_suffix: str = "") -> Recipe:
    if not isinstance(content, str):
        raise TypeError(f"the text of {key!r} must be a string, not {type(content).__name__}")
    return "text", check_text(content, f"the text of {key!r}"), tag_suffix


def tensor(key: str, array: Any) -> Recipe:
    return "tensor", _check_whole(key, array)


def histogram(key: str, values: Any, bins: Any, max_bins: int | None = None) -> Recipe:
    return "histogram", check_array(key, values), _check_bins(key, bins), max_bins


def image(key: str, pixels: Any, layout: str | None) -> Recipe:
    _check_layout(key, layout, _IMAGE_LAYOUTS)
    array, known = _as_pixels(key, pixels, "N")
    # Three axes are one image unless the caller says otherwise.
    guesses = tuple(each for each in _IMAGE_LAYOUTS if each != "NHW")
    return "image", *in_memory_order(array, _find_layout(key, array, layout or known, guesses))


def video(key: str, frames: Any, fps: Any, layout: str | None) -> Recipe:
    _check_layout(key, layout, _VIDEO_LAYOUTS)
    array, known = _as_pixels(key, frames, "T")
    if not (layout or known) and array.ndim == 3 and array.shape[2] in _CHANNELS:
        raise ValueError(
            f"{key!r}: shape {array.shape} could be one image; pass a sequence of them, or "
            'layout="THW" if these are grey frames'
        )
    if known and "T" not in known:
        raise ValueError(f"{key!r}: this is one image; a video is a sequence of them")
    return animation(key, array, _find_layout(key, array, layout or known, _VIDEO_LAYOUTS), fps)


def animation(key: str, array: Any, axes: str, fps: Any) -> Recipe:
    """Return the recipe of a video whose pixels are checked already."""
    if not 0 < (rate := fps if type(fps) is int else check_number(fps, f"{key}: fps")) < 1 << 63:
        raise ValueError(f"{key!r}: fps must be above 0, not {fps!r}")
    if not _has_pillow():
        _has_pillow.cache_clear()
        raise ModuleNotFoundError(
            f"{key!r} was not logged: a video needs Pillow. Install it with `pip install pillow`, "
            'or `pip install ".[video]"` in a steptally clone.',
            name="PIL",
        )
    return "video", *in_memory_order(array, axes), rate


def audio(key: str, samples: Any, sample_rate: Any) -> Recipe:
    array = _check_whole(key, samples)
    if array.dtype.kind != "f" and array.dtype.name != "int16":
        raise TypeError(
            f"{key!r}: audio must be int16, or float from -1 to 1, not {array.dtype}; convert it"
        )
    if not 0 < (rate := check_step(sample_rate, f"{key!r}: sample_rate")) < _MAX_SAMPLE_RATE:
        raise ValueError(f"{key!r}: sample_rate must be the samples in a second, not {rate}")
    shape = array.shape
    channel_axes = [axis for axis, size in enumerate(shape) if size in (1, 2)]
    if not array.size or not (array.ndim == 1 or (array.ndim == 2 and len(channel_axes) == 1)):
        raise ValueError(
            f"{key!r}: shape {shape} is not audio. That has one axis, or two, of which just one "
            "can be the 1 or 2 channels"
        )
    return "audio", array, channel_axes[0] if array.ndim == 2 else None, rate


def makes_a_file(recipe: Recipe) -> bool:
    return recipe[0] not in ("text", "histogram", "binned")


def check_array(key: str, values: Any) -> Any:
    if (numpy := sys.modules.get("numpy")) and type(values) is numpy.ndarray and is_numeric(values):
        return values
    try:
        array = as_numpy(values.compressed() if hasattr(values, "compressed") else values)
    except Exception as error:
        raise ValueError(f"{key!r} cannot be read as an array: {error}") from error
    if not is_numeric(array):
        raise TypeError(f"{key!r} must be an array of real numbers, not of dtype {array.dtype}")
    return array


def check_edges(key: str, edges: Any) -> Any:
    array = check_array(f"{key}: the edges", edges).astype(float)
    if array.ndim != 1 or not 1 < array.size <= _MAX_BINS + 1 or not all(array[1:] >= array[:-1]):
        raise ValueError(f"{key!r}: the edges must be 2 to {_MAX_BINS + 1:,} rising numbers")
    return array


@lru_cache(maxsize=256)
def fitting_layouts(shape: tuple[int, ...], layouts: tuple[str, ...]) -> tuple[str, ...]:
    """Return those that can name the axes of pixels with this shape."""
    named = (axes for axes in layouts if len(axes) == len(shape) and all(shape))
    return tuple(axes for axes in named if "C" not in axes or shape[axes.index("C")] in _CHANNELS)


def in_memory_order(array: Any, axes: str) -> tuple[Any, str]:
    """Undo a transposition, so that the copy is of one run of bytes."""
    if array.flags.c_contiguous:
        return array, axes
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return array.transpose(order), "".join([axes[axis] for axis in order])


@cache
def _has_pillow() -> bool:
    """The answer is cached, since looking reads the disk."""
    from importlib.util import find_spec

    return find_spec("PIL") is not None


def _check_whole(key: str, array: Any) -> Any:
    if hasattr(array, "mask") and hasattr(array, "filled"):
        raise TypeError(f"{key!r}: a masked array would lose its mask; pass array.filled(...)")
    return check_array(key, array)


def _check_bins(key: str, bins: Any) -> Any:
    if isinstance(bins, str):
        if bins != "tensorflow":
            raise ValueError(f'{key!r}: bins must be a number, edges or "tensorflow", not {bins!r}')
        return "tensorflow"
    if getattr(bins, "ndim", hasattr(bins, "__len__")):
        return check_edges(key, bins)
    if not 0 < (count := check_step(bins, f"{key!r}: bins")) <= _MAX_BINS:
        raise ValueError(f"{key!r}: bins must be from 1 to {_MAX_BINS:,}, not {count}")
    return count


def _check_layout(key: str, layout: str | None, layouts: tuple[str, ...]) -> None:
    if layout not in (None, *layouts):
        raise ValueError(f"{key!r}: layout must be one of {', '.join(layouts)}, not {layout!r}")


def _find_layout(key: str, array: Any, given: str | None, guesses: tuple[str, ...]) -> str:
    layouts = (given,) if given else guesses
    if not (fitting := fitting_layouts(array.shape, layouts)):
        raise ValueError(
            f"{key!r}: shape {array.shape} is not {' or '.join(layouts)}, with 1, 3 or 4 channels"
        )
    if len(fitting) > 1 and math.prod(array.shape[-3:]) > 1:
        choices = " or ".join(f'layout="{layout}"' for layout in fitting)
        raise ValueError(f"{key!r}: shape {array.shape} could be either layout; pass {choices}")
    return fitting[0]


def _as_pixels(key: str, value: Any, list_axis: str) -> tuple[Any, str | None]:
    """Return an array, and its layout if the value's type tells it."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    if _is_picture(value):
        array = check_array(key, _draw(value))
        layout = "HWC"[: array.ndim]
    elif _is_picture(first) or hasattr(first, "ndim"):
        parts, layouts = zip(*[_as_one(key, part) for part in value], strict=True)
        if len({(part.shape, part.dtype == "uint8") for part in parts}) > 1:
            kinds = sorted({f"{part.dtype} {part.shape}" for part in parts})
            raise ValueError(f"{key!r}: its images differ: {', '.join(kinds[:4])}")
        array = check_array(key, parts)
        layout = layouts[0] and list_axis + layouts[0]
    else:
        array, layout = _check_whole(key, value), ""
    if array.dtype.char != "B" and array.dtype.kind not in "fb":
        raise TypeError(
            f"{key!r}: pixels must be uint8, or float from 0 to 1, not {array.dtype}; convert them"
        )
    return array, layout or None


def _as_one(key: str, part: Any) -> tuple[Any, str | None]:
    return _as_pixels(key, part, "") if _is_picture(part) else (_check_whole(key, part), None)


def _is_picture(value: Any) -> bool:
    figures = sys.modules.get("matplotlib.figure")
    return hasattr(value, "getbands") or bool(figures and isinstance(value, figures.Figure))


def _draw(picture: Any) -> Any:
    """Return the pixels of a PIL image or a figure. A figure cannot be copied to draw later."""
    if hasattr(picture, "getbands"):
        if picture.mode in _PIL_MODES or picture.mode.startswith("I"):
            return picture
        has_alpha = "A" in picture.getbands()[-1:] or "transparency" in picture.info
        return picture.convert("RGBA" if has_alpha else "RGB")

    from matplotlib.backends import backend_agg

    own_canvas = picture.canvas
    try:
        canvas: Any = backend_agg.FigureCanvasAgg(picture)
        canvas.draw()
        return as_numpy(canvas.buffer_rgba())[:, :, :3]
    finally:
        picture.set_canvas(own_canvas)
