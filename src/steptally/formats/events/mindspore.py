"""MindSpore's summary schema. It is proto2, so required fields are written even when zero."""

from itertools import pairwise
from typing import Any

from steptally.formats.events import proto
from steptally.formats.events.sink import EventSink, image_field
from steptally.formats.media.values import Histogram, Image, Tensor

_DTYPES = {
    "bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint8": 6, "uint16": 7,
    "uint32": 8, "uint64": 9, "float16": 10, "float32": 11, "float64": 12,
}  # fmt: skip


class MindSpore(EventSink):
    """MindSpore summary files, which MindInsight reads."""

    _version = "MindSpore.Event:1"
    scalar_field = 3
    file_mode = 0o600
    _file_prefix = "events.out.events.summary."
    _file_suffix = ".0.steptally_MS"

    def __init__(self) -> None:
        super().__init__("mindspore")

    def _encode_media(self, value: Any) -> bytes | None:
        if isinstance(value, Image):
            return image_field(value)
        if isinstance(value, Histogram):
            return _histogram(value)
        if isinstance(value, Tensor):
            return _tensor(value)
        return None


def _tensor(tensor: Tensor) -> bytes:
    import numpy as np

    array = tensor.array
    with np.errstate(over="ignore"):
        floats = array.astype("<f4").tobytes()  # MindInsight reads every dtype from this field.
    return proto.message(
        8,
        *[proto.integer(1, size) for size in array.shape],
        proto.integer(2, _DTYPES[array.dtype.name]),
        proto.message(3, floats),
    )


def _histogram(histogram: Histogram) -> bytes:
    counts = [round(count) for count in histogram["counts"]]
    buckets = [
        proto.message(1, proto.double(1, left), proto.double(2, right - left), proto.integer(3, n))
        for (left, right), n in zip(pairwise(histogram["edges"]), counts, strict=True)
    ]
    nonfinite = [histogram[kind] for kind in ("nan", "posinf", "neginf")]
    totals = [histogram[kind] or 0.0 for kind in ("max", "min", "sum")]
    return proto.message(
        9,
        *buckets,
        *[proto.integer(number, count) for number, count in enumerate(nonfinite, start=2)],
        *[proto.double(number, total) for number, total in enumerate(totals, start=5)],
        proto.integer(8, round(histogram.count) + sum(nonfinite)),
    )
