"""The costly half of the media calls: from a recipe to bins, or to a PNG, GIF, WAV or .npy file.

A recipe that takes no more work is one of these:

    "text", the text, what its TensorBoard tag ends in
    "binned", the row's fields, the number of finite values, the sum of their squares
    "file", its extension, its content, the sizes that event files state, a warning or None
"""

import io
import struct
import wave
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptally.formats.media.histograms import bin_values

Recipe = tuple[Any, ...]
Pixels = NDArray[np.uint8]

_GRID_COLUMNS = 8
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_PNG_FILTER_SUB = 1
_PNG_COMPRESSION = 3
_GIF_TICKS_A_SECOND = 100
_GIF_MAX_FPS = 50  # Browsers slow a faster one down to 10.


def finish(recipe: Sequence[Any]) -> Recipe:
    name, *arguments = recipe
    return _MAKERS[name](*arguments) if name in _MAKERS else tuple(recipe)


def encode_npy(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _make_npy(array: NDArray[Any]) -> Recipe:
    return "file", "npy", encode_npy(array), array.shape, None


def _make_png(array: NDArray[Any], axes: str) -> Recipe:
    batch, warning = _to_pixels(array, axes)
    columns = min(len(batch), _GRID_COLUMNS)
    (pixels,) = _tile(batch, -(-len(batch) // columns), columns)
    height, width, channels = pixels.shape
    flat = pixels.reshape(height, width * channels)
    lines = np.empty((height, 1 + width * channels), np.uint8)
    lines[:, 0] = _PNG_FILTER_SUB
    lines[:, 1:] = flat
    lines[:, 1 + channels :] -= flat[:, :-channels]
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOUR_TYPES[channels], 0, 0, 0)
    compressed = zlib.compress(lines.data, _PNG_COMPRESSION)
    chunks = [_chunk(b"IHDR", header), _chunk(b"IDAT", compressed), _chunk(b"IEND", b"")]
    return "file", "png", b"".join([b"\x89PNG\r\n\x1a\n", *chunks]), pixels.shape, warning


def _chunk(kind: bytes, data: bytes) -> bytes:
    crc = zlib.crc32(data, zlib.crc32(kind))
    return b"".join([struct.pack(">I", len(data)), kind, data, struct.pack(">I", crc)])


def _make_gif(array: NDArray[Any], axes: str, fps: float) -> Recipe:
    from PIL import Image

    batch, warning = _to_pixels(array, axes)
    # The grid of PyTorch's `add_video`: its sides are powers of two.
    rows = 1 << (len(batch).bit_length() - 1) // 2
    frames = _tile(batch, rows, (1 << (len(batch) - 1).bit_length()) // rows)[..., :3]
    first, *rest = [
        Image.fromarray(frame[:, :, 0])
        if frame.shape[2] == 1
        else Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)  # 200 times faster.
        for frame in frames
    ]
    # The moments are rounded, and not the delays, so that the whole takes the right time.
    ticks = np.rint(np.arange(len(frames) + 1) * _GIF_TICKS_A_SECOND / min(fps, _GIF_MAX_FPS))
    delays_ms = (np.diff(ticks) * 1000 // _GIF_TICKS_A_SECOND).astype(int).tolist()
    buffer = io.BytesIO()
    duration = delays_ms if rest else delays_ms[0]
    first.save(
        buffer, "GIF", save_all=True, append_images=rest, duration=duration, loop=0, optimize=False
    )
    return "file", "gif", buffer.getvalue(), frames.shape[1:], warning


def _make_wav(array: NDArray[Any], channel_axis: int | None, sample_rate: int) -> Recipe:
    samples = array[:, None] if channel_axis is None else np.moveaxis(array, channel_axis, 1)
    warning = None
    if samples.dtype.kind == "f":
        samples, warning = _clip(samples, -1, "samples")
        samples = samples * 32767
    frames, channels = samples.shape
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((channels, 2, sample_rate, frames, "NONE", ""))
        file.writeframes(samples.astype(np.int16).tobytes())
    return "file", "wav", buffer.getvalue(), (sample_rate, channels, frames), warning


def _to_pixels(array: NDArray[Any], axes: str) -> tuple[Pixels, str | None]:
    """Return uint8 with the axes NTHWC, and a warning if any was out of range."""
    warning = None
    if array.dtype != np.uint8:
        array, warning = _clip(array, 0, "pixels")
        array = np.rint(array.astype(np.float32, copy=False) * 255).astype(np.uint8)
    missing = [axis for axis in "NTC" if axis not in axes]
    array = array.reshape(array.shape + (1,) * len(missing))
    return array.transpose([[*axes, *missing].index(axis) for axis in "NTHWC"]), warning


def _clip(array: NDArray[Any], lowest: int, what: str) -> tuple[NDArray[Any], str | None]:
    array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    low, high = array.min(), array.max()
    if low >= lowest and high <= 1:
        return array, None
    clipped = np.clip(np.nan_to_num(array), lowest, 1)
    if low > lowest - 0.002 and high < 1.002:  # Rounding errors, of less than half a grey level.
        return clipped, None
    found = "include NaN" if np.isnan(low) else f"run from {low:.4g} to {high:.4g}"
    return clipped, f"its {what} {found}, and were clipped to between {lowest} and 1. Scale them"


def _tile(batch: Pixels, rows: int, columns: int) -> Pixels:
    """From NTHWC to THWC. Spare cells are black."""
    count, frames, height, width, channels = batch.shape
    if spare := rows * columns - count:
        batch = np.pad(batch, [(0, spare), *[(0, 0)] * 4])
    cells = batch.reshape(rows, columns, frames, height, width, channels)
    return cells.transpose(2, 0, 3, 1, 4, 5).reshape(frames, rows * height, -1, channels)


_MAKERS: dict[str, Callable[..., Recipe]] = {
    "histogram": bin_values,
    "image": _make_png,
    "video": _make_gif,
    "audio": _make_wav,
    "tensor": _make_npy,
}
