"""Turn one Event message, TensorBoard's or MindSpore's, into a row."""

import re
import struct
from functools import lru_cache
from typing import NamedTuple

from steptally.formats.events import proto
from steptally.formats.events.proto import (
    ROOT_STEP_FIELD,
    STEP_FIELD,
    SUMMARY_FIELD,
    VERSION_FIELD,
    WALL_TIME_FIELD,
)
from steptally.formats.events.summaries import Summaries
from steptally.schema.layout import ROOT_STEP, STEP, TIME, Row

_DOUBLE = struct.Struct("<d")
_VARINT = rb"([\x80-\xff]{0,9}[\x00-\x7f])"
# Nearly every event is a time, a step, a summary with its length, and in our streams a root step.
_USUAL_START = re.compile(rb"\x09(.{8})(?:\x10%b)?\x2a%b" % (_VARINT, _VARINT), re.DOTALL)
_USUAL_END = re.compile(b"(?:%b%b)?" % (proto.tag(ROOT_STEP_FIELD, proto.VARINT), _VARINT))


class Stencil(NamedTuple):
    """Where an event keeps its numbers. `mask` has the bits set that are not part of one."""

    mask: bytes
    time_offset: int
    varints: dict[str, slice]  # The step and, in our streams, the root step.
    slots: dict[str, tuple[int, str]]


class EventSchema:
    def __init__(self, *, is_mindspore: bool) -> None:
        self.summaries = Summaries(is_mindspore=is_mindspore)

    def parse(self, payload: bytes) -> Row | None:
        """Return None for an event without scalars or text. Raise ValueError if it is no event."""
        try:
            if not (usual := _match_usual(payload)):
                return self._parse_any(payload)
            start, end = usual
            row: Row = {STEP: _varint(start[2]), TIME: _DOUBLE.unpack(start[1])[0]}
            if end[1]:
                row[ROOT_STEP] = _varint(end[1])
            summary = payload[start.end() : end.start()]
            return row if self.summaries.add_values(summary, row) else None
        except struct.error as error:
            raise ValueError(str(error)) from None

    def stencil(self, payload: bytes) -> Stencil | None:
        """Describe a usual event that holds only numbers of fixed width."""
        if not self.parse(payload) or not (usual := _match_usual(payload)):
            return None
        start, end = usual
        if not (known := self.summaries.recognise(payload[start.end() : end.start()])):
            return None
        slots = {tag: (start.end() + offset, code) for tag, (offset, code) in known[0].items()}
        mask = bytearray(b"\xff" * len(payload))
        for offset, code in [(start.start(1), "d"), *slots.values()]:
            size = struct.calcsize("<" + code)
            mask[offset : offset + size] = bytes(size)
        for first, last in (start.span(2), end.span(1)):
            mask[first:last] = b"\x80" * (last - first)  # Only a varint's length must match.
        root_step = {ROOT_STEP: slice(*end.span(1))} if end[1] else {}
        varints = {STEP: slice(*start.span(2)), **root_step}
        return Stencil(bytes(mask), start.start(1), varints, slots)

    def _parse_any(self, payload: bytes) -> Row | None:
        row: Row = {STEP: 0}
        has_values = False
        for number, wire_type, value in proto.read_fields(payload):
            if isinstance(value, int):
                if number in (STEP_FIELD, ROOT_STEP_FIELD):
                    row[STEP if number == STEP_FIELD else ROOT_STEP] = proto.signed(value)
            elif number == WALL_TIME_FIELD and wire_type == proto.FIXED64:
                row[TIME] = _DOUBLE.unpack(value)[0]
            elif number == VERSION_FIELD:
                self.summaries = Summaries(is_mindspore=value.startswith(b"MindSpore"))
            elif number == SUMMARY_FIELD:
                has_values |= self.summaries.add_values(value, row)
        return row if has_values else None


def _match_usual(payload: bytes) -> tuple[re.Match[bytes], re.Match[bytes]] | None:
    if start := _USUAL_START.match(payload):
        length = _varint(start[3])
        if 0 <= length <= len(payload) - start.end():
            end = _USUAL_END.fullmatch(payload, start.end() + length)
            return (start, end) if end else None
    return None


@lru_cache(maxsize=1024)
def _varint(encoded: bytes | None) -> int:
    return proto.signed(proto.read_varint(encoded, 0)[0]) if encoded else 0
