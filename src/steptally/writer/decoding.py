"""From the queue's records to the rows that sinks take. No I/O."""

import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from steptally.channel import records
from steptally.layout import ROOT_STEP, STEP, TIME
from steptally.sinks.base import Row
from steptally.sinks.media import Image, SerializedEvent, Tensor, Text

MEDIA_FILE_NAME = re.compile(rb"step_-?\d+_[0-9a-f]{8}\.(?:png|npy)")

Files = dict[str, bytes]


@dataclass
class Decoded:
    """One channel's share of a batch."""

    rows: list[Row] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    has_serialized: bool = False


def decode(batch: Sequence[Any], *, describe_arrays: bool = False) -> dict[int, Decoded]:
    """Sort records by channel. `describe_arrays` skips the work that an array would take."""
    channels: dict[int, Decoded] = defaultdict(Decoded)
    last_label = None
    for cells, label, step, time, root_step in batch:
        if label != last_label:
            last_label = label
            channel, kind, keys, unpack = records.unpack_label(label)
            decoded = channels[channel]
            add = decoded.rows.append
        if kind == records.NUMBERS:
            add(dict(zip(keys, unpack(cells))))  # noqa: B905  Passing strict= is slower.
            continue
        row: Row = {STEP: step, TIME: time}
        if root_step is not None:
            row[ROOT_STEP] = root_step
        if kind == records.ROW:
            row.update(zip(keys, cells))  # noqa: B905
        elif kind == records.SERIALIZED:
            row = SerializedEvent(row)
            row.sink, (row.payload,) = keys[0], records.unpack_values(cells, as_lists=False)
            decoded.has_serialized = True
        elif kind == records.ARRAY_ROW or describe_arrays:
            values = records.unpack_values(cells[:1] if describe_arrays else cells, as_lists=True)
            row.update(zip(keys, values, strict=False))
        else:
            row[keys[0]] = _decode_media(kind, keys[0], cells, row, decoded.files)
        add(row)
    return channels


def _decode_media(kind: int, key: str, cells: Sequence[bytes], row: Row, files: Files) -> Any:
    value, *options = records.unpack_values(cells, as_lists=False)
    if kind == records.TEXT:
        return Text(value)

    from steptally.writer import media  # Imports numpy, which a writer of scalars does without.

    def add_file(content: bytes, extension: str) -> str:
        # The same on a replay, and different for another record of the same key and step.
        checksum = zlib.crc32(content, zlib.crc32(f"{key} {row[TIME]!r}".encode()))
        path = f"{key}/step_{row[STEP]}_{checksum:08x}.{extension}"
        files[path] = content
        return path

    if kind == records.HISTOGRAM:
        return media.make_histogram(value)
    if kind == records.IMAGE:
        pixels = media.to_pixels(value, *options)
        png = media.encode_png(pixels)
        image = Image(add_file(png, "png"))
        image.png, image.shape = png, (pixels.shape[0], pixels.shape[1], pixels.shape[2])
        return image
    tensor = Tensor(add_file(media.encode_npy(value), "npy"))
    tensor.array = value
    return tensor
