"""What TensorBoard's and MindSpore's event files share: a row is one framed Event message."""

import math
import re
import struct
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import add
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

from steptally.formats.events import proto
from steptally.formats.events.framing import FOOTER, HEADER, frame, whole_payloads
from steptally.formats.events.proto import (
    ROOT_STEP_FIELD,
    STEP_FIELD,
    SUMMARY_FIELD,
    VERSION_FIELD,
    WALL_TIME_FIELD,
    read_steps,
)
from steptally.formats.media.values import Image, SerializedEvent, SplitRow
from steptally.formats.sink import Encoder, Sink, Span
from steptally.schema.layout import ROOT_STEP, STEP, TIME, Row

if TYPE_CHECKING:
    from steptally.core.records import ParsedRows

HPARAMS_TAG = "_hparams_/session_start_info"

_pack_float32 = struct.Struct("<f").pack
_pack_event_start = struct.Struct("<BdB").pack
_WALL_TIME_TAG = proto.tag(WALL_TIME_FIELD, proto.FIXED64)[0]
_STEP_TAG = proto.tag(STEP_FIELD, proto.VARINT)[0]


class EventSink(Sink):
    """The base of both event sinks. Its `name` stands for a family of files, one an attempt."""

    _version: ClassVar[str]
    scalar_field: ClassVar[int]
    file_mode: ClassVar[int] = 0o666
    _file_prefix: ClassVar[str]
    _file_suffix: ClassVar[str]

    def encode(self, rows: Sequence[Row]) -> bytes:
        scalar_start = _scalar_starts(self.scalar_field).__getitem__
        records = []
        for row in rows:
            if type(row) is SerializedEvent:
                records.append(frame(row.payload + _root_step_field(row.get(ROOT_STEP))))
                continue
            values = (row.charted if type(row) is SplitRow else row).copy()
            step, time, root_step = values.pop(STEP), values.pop(TIME), values.pop(ROOT_STEP, None)
            try:
                starts, floats = map(scalar_start, values), map(_pack_float32, values.values())
                summary = b"".join(map(add, starts, floats))
            except (struct.error, OverflowError):
                summary = b"".join(self._encode_mixed(values))
            if summary:
                start = _pack_event_start(_WALL_TIME_TAG, time, _STEP_TAG) + proto.varint(step)
                end = _root_step_field(root_step)
                records.append(frame(start + _summary_start(len(summary)) + summary + end))
        return b"".join(records)

    def _encode_mixed(self, values: Row, prefix: str = "") -> Iterator[bytes]:
        scalar_starts = _scalar_starts(self.scalar_field)
        for key, value in values.items():
            if isinstance(value, int | float):
                yield scalar_starts[prefix + key] + _float32(value)
            elif type(value) is dict:
                yield from self._encode_mixed(value, f"{prefix}{key}/")
            elif fields := self._encode_media(value):
                yield summary_value(prefix + key + getattr(value, "tag_suffix", ""), fields)

    @abstractmethod
    def _encode_media(self, value: Any) -> bytes | None:
        """Return the fields of a Summary.Value other than its tag, or None to leave it out."""

    def preamble(self, time: float, config: Row | None, restart_step: int | None) -> bytes:
        """Return the records that begin a new file; `restart_step` is given after a rewind."""
        return event(time, proto.text(VERSION_FIELD, self._version))

    def next_file_name(self, taken: Iterable[str], time: float) -> str:
        """Return a name that sorts after every event file there, whoever wrote it."""
        stamped = re.compile(re.escape(self._file_prefix) + r"(\d{1,10})\b")
        stamps = [int(found[1]) for name in taken if (found := stamped.match(name))]
        stamp = max(int(time), max(stamps, default=0) + 1)
        return f"{self._file_prefix}{stamp:010d}{self._file_suffix}"

    def wrote(self, file_name: str) -> bool:
        return file_name.startswith(self._file_prefix) and file_name.endswith(self._file_suffix)

    @classmethod
    def scan(cls, file: BinaryIO) -> Iterator[Span]:
        for payload in whole_payloads(file):
            yield Span(HEADER.size + len(payload) + FOOTER.size, *read_steps(payload))


class EventEncoder(Encoder[EventSink]):
    has_media_inside = True

    def _encode_parsed(self, rows: "ParsedRows", state: None) -> bytearray:
        starts = _scalar_starts(self.sink.scalar_field)
        return rows.events([starts[key] for key in rows.flat_keys()])


def event(time: float, *fields: bytes) -> bytes:
    return frame(proto.double(WALL_TIME_FIELD, time) + b"".join(fields))


def summary_value(key: str, fields: bytes) -> bytes:
    return proto.message(1, proto.text(1, key), fields)


def image_field(image: Image) -> bytes:
    sizes = [proto.integer(number, size) for number, size in enumerate(image.sizes, start=1)]
    return proto.message(4, *sizes, proto.message(4, image.content))


def _float32(value: float) -> bytes:
    try:
        return _pack_float32(value)
    except OverflowError:
        return _pack_float32(math.copysign(math.inf, value))


@lru_cache(maxsize=1024)
def _summary_start(length: int) -> bytes:
    return proto.tag(SUMMARY_FIELD, proto.BYTES) + proto.varint(length)


@lru_cache(maxsize=16)
def _root_step_field(root_step: int | None) -> bytes:
    return b"" if root_step is None else proto.integer(ROOT_STEP_FIELD, root_step)


class _ScalarStarts(dict[str, bytes]):
    """For each key, the bytes of its scalar value up to the float itself."""

    def __init__(self, field: int) -> None:
        self._tag = proto.tag(field, proto.FIXED32)

    def __missing__(self, key: str) -> bytes:
        if len(self) >= 1 << 16:
            self.clear()
        start = self[key] = summary_value(key, self._tag + bytes(4))[:-4]
        return start


_scalar_starts = lru_cache(_ScalarStarts)
