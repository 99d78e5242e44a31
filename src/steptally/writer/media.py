"""Binning and PNG encoding: the costly half of `put_histogram` and `put_image`."""

import io
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptally.sinks.media import Histogram

_BINS = 30  # What TensorBoard draws; MindInsight drops a histogram of more than 90.
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_PNG_FILTER_SUB = 1
_PNG_COMPRESSION = 3


def make_histogram(array: NDArray[Any]) -> Histogram:
    values = array.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        counts, edges = _bin(finite) if finite.size else ([], [])
        histogram = Histogram(
            edges=edges,
            counts=counts,
            min=float(finite.min()) if finite.size else None,
            max=float(finite.max()) if finite.size else None,
            sum=float(finite.sum()),
            nan=int(np.isnan(values).sum()),
            posinf=int(np.isposinf(values).sum()),
            neginf=int(np.isneginf(values).sum()),
        )
        histogram.sum_squares = float(np.square(finite).sum())
    return histogram


def _bin(finite: NDArray[np.float64]) -> tuple[list[int], list[float]]:
    low, high = float(finite.min()), float(finite.max())
    if low == high:
        return [finite.size], [low, high]
    try:
        counts, edges = np.histogram(finite, _BINS, (low, high))
    except (ValueError, IndexError):  # The range is too narrow or too wide for float64 to divide.
        share = np.linspace(0, 1, _BINS + 1)
        edges = np.unique(np.clip(low * (1 - share) + high * share, low, high))
        counts, _ = np.histogram(finite, edges)
    return counts.tolist(), edges.tolist()


def to_pixels(array: NDArray[Any], layout: str) -> NDArray[np.uint8]:
    """Return height, width and channels of uint8. Floats run from 0 to 1."""
    if layout == "HW":
        array = array[:, :, None]
    elif layout == "CHW":
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8:
        array = np.rint(np.clip(np.nan_to_num(array), 0, 1).astype(np.float32) * 255)
    return np.ascontiguousarray(array, dtype=np.uint8)


def encode_png(pixels: NDArray[np.uint8]) -> bytes:
    height, width, channels = pixels.shape
    flat = pixels.reshape(height, width * channels)
    lines = np.empty((height, 1 + width * channels), np.uint8)
    lines[:, 0] = _PNG_FILTER_SUB
    lines[:, 1:] = flat
    lines[:, 1 + channels :] -= flat[:, :-channels]
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOUR_TYPES[channels], 0, 0, 0)
    compressed = zlib.compress(lines.data, _PNG_COMPRESSION)
    chunks = [_chunk(b"IHDR", header), _chunk(b"IDAT", compressed), _chunk(b"IEND", b"")]
    return b"".join([b"\x89PNG\r\n\x1a\n", *chunks])


def _chunk(kind: bytes, data: bytes) -> bytes:
    crc = zlib.crc32(data, zlib.crc32(kind))
    return b"".join([struct.pack(">I", len(data)), kind, data, struct.pack(">I", crc)])


def encode_npy(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
