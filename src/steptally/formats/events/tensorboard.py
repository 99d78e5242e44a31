"""TensorBoard's event schema, written without TensorFlow or protobuf."""

import struct
from collections.abc import Sequence
from typing import Any

import orjson

from steptally.formats.events import proto
from steptally.formats.events.proto import STEP_FIELD, SUMMARY_FIELD
from steptally.formats.events.sink import (
    HPARAMS_TAG,
    EventSink,
    event,
    image_field,
    summary_value,
)
from steptally.formats.media.values import Audio, Histogram, Image, Tensor, Text
from steptally.formats.spelling import flatten
from steptally.schema.layout import Row

_SESSION_START = proto.message(7, proto.integer(1, 1))
_STRING_DTYPE = 7
_DTYPES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "int64": 9,
    "bool": 10, "uint16": 17, "float16": 19, "uint32": 22, "uint64": 23,
}  # fmt: skip


class TensorBoard(EventSink):
    """TensorBoard event files."""

    _version = "brain.Event:2"
    scalar_field = 2
    _file_prefix = "events.out.tfevents."
    _file_suffix = ".steptally"

    def __init__(self) -> None:
        super().__init__("tensorboard")

    def preamble(self, time: float, config: Row | None, restart_step: int | None) -> bytes:
        records = super().preamble(time, config, restart_step)
        if restart_step is not None:
            # A running server forgets the steps from here on. It ignores the first such record.
            records += 2 * event(time, proto.integer(STEP_FIELD, restart_step), _SESSION_START)
        if config:
            records += event(time, proto.message(SUMMARY_FIELD, _hparams(config)))
        return records

    def _encode_media(self, value: Any) -> bytes | None:
        if isinstance(value, Image):
            return image_field(value)
        if isinstance(value, Audio):
            return _audio(value)
        if isinstance(value, Histogram):
            return _histogram(value)
        if isinstance(value, Text):
            return _plugin("text") + _tensor(_STRING_DTYPE, (), proto.text(8, value))
        if isinstance(value, Tensor):
            array = value.array
            content = proto.message(4, array.tobytes())
            return _plugin("tensor") + _tensor(_DTYPES[array.dtype.name], array.shape, content)
        return None


def _plugin(name: str, content: bytes = b"") -> bytes:
    return proto.message(9, proto.message(1, proto.text(1, name), proto.message(2, content)))


def _tensor(dtype: int, shape: Sequence[int], content: bytes) -> bytes:
    dimensions = [proto.message(2, proto.integer(1, size)) for size in shape]
    return proto.message(8, proto.integer(1, dtype), proto.message(2, *dimensions), content)


def _audio(audio: Audio) -> bytes:
    sample_rate, channels, frames = audio.sizes
    return proto.message(
        6,
        proto.tag(1, proto.FIXED32) + struct.pack("<f", sample_rate),
        proto.integer(2, channels),
        proto.integer(3, frames),
        proto.message(4, audio.content),
        proto.text(5, "audio/wav"),
    )


def _histogram(histogram: Histogram) -> bytes:
    counts, right_edges = histogram["counts"], histogram["edges"][1:]
    totals = (histogram["min"], histogram["max"], histogram.count, histogram["sum"])
    return proto.message(
        5,
        *[proto.double(number, value or 0.0) for number, value in enumerate(totals, start=1)],
        proto.double(5, histogram.sum_squares),
        proto.message(6, struct.pack(f"<{len(counts)}d", *right_edges)),
        proto.message(7, struct.pack(f"<{len(counts)}d", *counts)),
    )


def _hparams(config: Row) -> bytes:
    entries = [
        proto.message(1, proto.text(1, key), proto.message(2, _hparam_value(value)))
        for key, value in flatten(config).items()
    ]
    return summary_value(HPARAMS_TAG, _plugin("hparams", proto.message(3, *entries)))


def _hparam_value(value: Any) -> bytes:
    if isinstance(value, bool):
        return proto.integer(4, value)
    if isinstance(value, int | float):
        # The hparams page fails as a whole on a number that JSON cannot hold.
        return proto.double(2, value) if value - value == 0 else proto.text(3, repr(value))
    return proto.text(3, value if isinstance(value, str) else orjson.dumps(value).decode())
