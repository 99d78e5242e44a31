"""Take the scalars and text out of an event's summary.

A run repeats a few summaries with other numbers in them. Each is parsed field by field once; its
later copies are recognised by the bytes around the numbers, and unpacked in one call.
"""

import struct
from typing import Any, NamedTuple

from steptally.formats.events import proto
from steptally.schema.layout import RESERVED_KEYS, Row

_TAG, _SIMPLE_VALUE, _MINDSPORE_SCALAR, _TENSOR, _METADATA = 1, 2, 3, 8, 9
_DTYPE, _SHAPE, _CONTENT, _STRINGS = 1, 2, 4, 8
_STRING, _BOOL, _BFLOAT16, _HALF = 7, 10, 14, 19
# For each TensorFlow dtype: its struct code, and the field that lists its values.
_DTYPES = {
    1: ("f", 5),
    2: ("d", 6),
    3: ("i", 7),
    4: ("B", 7),
    5: ("h", 7),
    6: ("b", 7),
    9: ("q", 10),
    _BOOL: ("?", 11),
    _BFLOAT16: ("H", 13),
    _HALF: ("H", 13),
    17: ("H", 7),
    22: ("I", 16),
    23: ("Q", 17),
}
_MAX_PATTERNS = 20_000
_MAX_LAYOUTS_PER_LENGTH = 8


class _Packed(NamedTuple):
    """A number of fixed width, still in its bytes."""

    code: str
    raw: bytes

    def value(self) -> Any:
        return struct.unpack("<" + self.code, self.raw)[0]


# A learned summary's tags, and the offset and struct code of each one's number.
_Pattern = dict[str, tuple[int, str]]


class Summaries:
    """Reads the values of events, and learns the layout of each kind to read the next at once."""

    def __init__(self, *, is_mindspore: bool) -> None:
        self.hparams: Row = {}
        self._is_mindspore = is_mindspore
        # By the summary's length: each layout, and the pattern for each set of surrounding bytes.
        self._layouts: dict[int, dict[str, tuple[struct.Struct, dict[Any, _Pattern]]]] = {}
        self._patterns_left = _MAX_PATTERNS

    def __getstate__(self) -> dict[str, Any]:
        """A Struct cannot be pickled, and the layouts are soon learned again."""
        return vars(self) | {"_layouts": {}, "_patterns_left": _MAX_PATTERNS}

    def add_values(self, summary: bytes, row: Row) -> bool:
        """Add the summary's values to the row, and say whether there were any."""
        if known := self.recognise(summary):
            row.update(zip(*known, strict=True))
            return True
        found = self._parse(summary)
        for _, tag, value in found:
            row[tag] = value.value() if isinstance(value, _Packed) else value
        if found and self._patterns_left and all(isinstance(v, _Packed) for _, _, v in found):
            self._patterns_left -= 1
            self._learn(summary, found)
        return bool(found)

    def recognise(self, summary: bytes) -> tuple[_Pattern, tuple[Any, ...]] | None:
        """Return the pattern and the numbers of a summary like one that has been added."""
        for layout, patterns in self._layouts.get(len(summary), {}).values():
            parts = layout.unpack(summary)
            if pattern := patterns.get(parts[::2]):
                return pattern, parts[1::2]
        return None

    def _learn(self, summary: bytes, found: list[tuple[bytes, str, _Packed]]) -> None:
        codes, probe, position = "<", bytearray(summary), 0
        expected, pattern = [], {}
        for entry, tag, packed in found:
            start = summary.find(entry, position) + entry.rfind(packed.raw)
            if start < position or tag in pattern:
                return
            pattern[tag] = start, packed.code
            codes += f"{start - position}s{packed.code}"
            position = start + len(packed.raw)
            probe[start:position] = inverted = bytes(byte ^ 0xFF for byte in packed.raw)
            expected.append((tag, _Packed(packed.code, inverted)))
        codes += f"{len(summary) - position}s"
        # The same bytes can occur elsewhere in an entry, so prove that these are the numbers.
        try:
            if [(tag, value) for _, tag, value in self._parse(bytes(probe))] != expected:
                return
        except (ValueError, struct.error):
            return
        layouts = self._layouts.setdefault(len(summary), {})
        if codes in layouts or len(layouts) < _MAX_LAYOUTS_PER_LENGTH:
            layout, patterns = layouts.setdefault(codes, (struct.Struct(codes), {}))
            patterns[layout.unpack(summary)[::2]] = pattern

    def _parse(self, summary: bytes) -> list[tuple[bytes, str, Any]]:
        found = []
        for entry in _repeated(summary, 1):
            fields = _messages(entry)
            tag = fields.get(_TAG, b"").decode(errors="replace")
            scalar = fields.get(_MINDSPORE_SCALAR if self._is_mindspore else _SIMPLE_VALUE)
            value: Any = None
            if scalar is not None and len(scalar) == 4:
                value = _Packed("f", scalar)
            elif self._is_mindspore:
                continue
            elif tag.startswith("_hparams_/"):
                self.hparams.update(_hparams(fields.get(_METADATA, b"")))
            elif _TENSOR in fields:
                value = _single_element(fields[_TENSOR])
            if value is not None:
                # Another tool's tag must not take the place of the event's own step or time.
                found.append((entry, f"{tag}_" if tag in RESERVED_KEYS else tag, value))
        return found


def _repeated(message: bytes, field: int) -> list[bytes]:
    fields = proto.read_fields(message)
    return [value for number, _, value in fields if number == field and isinstance(value, bytes)]


def _messages(message: bytes) -> dict[int, bytes]:
    fields = proto.read_fields(message)
    return {number: value for number, _, value in fields if isinstance(value, bytes)}


def _all_fields(message: bytes) -> dict[int, Any]:
    return {number: value for number, _, value in proto.read_fields(message)}


def _single_element(tensor: bytes) -> Any:
    """Return the value of a tensor that has one element, else None."""
    fields = _all_fields(tensor)
    dimensions = _repeated(_messages(tensor).get(_SHAPE, b""), 2)
    if any(_all_fields(dimension).get(1) != 1 for dimension in dimensions):
        return None
    dtype = fields.get(_DTYPE)
    if dtype == _STRING:
        strings = _repeated(tensor, _STRINGS)
        return strings[0].decode(errors="replace") if len(strings) == 1 else None
    if dtype not in _DTYPES:
        return None
    code, list_field = _DTYPES[dtype]
    content, listed = fields.get(_CONTENT), fields.get(list_field)
    raw = content or (listed if code in "fd" else None)
    if isinstance(raw, bytes):
        if len(raw) != struct.calcsize("<" + code):
            return None
        if dtype not in (_HALF, _BFLOAT16):
            return _Packed(code, raw)
        listed = _Packed(code, raw).value()
    # A tensor that lists no value holds zero.
    number = proto.read_varint(listed, 0)[0] if isinstance(listed, bytes) else listed or 0
    if dtype == _HALF:
        return _Packed("e", struct.pack("<H", number)).value()
    if dtype == _BFLOAT16:
        return _Packed("f", struct.pack("<2xH", number)).value()
    if code in "fd":
        return float(number)
    return bool(number) if dtype == _BOOL else number if code == "Q" else proto.signed(number)


def _hparams(metadata: bytes) -> Row:
    start_info = metadata
    for field in (1, 2, 3):  # The plugin's data, its content, the session's start.
        start_info = _messages(start_info).get(field, b"")
    hparams: Row = {}
    for entry in map(_messages, _repeated(start_info, 1)):
        name = entry.get(1, b"").decode(errors="replace")
        for number, _, value in proto.read_fields(entry.get(2, b"")):
            if isinstance(value, int):
                hparams[name] = bool(value) if number == 4 else None
            elif number in (2, 3):
                is_text = number == 3
                hparams[name] = (
                    value.decode(errors="replace") if is_text else _Packed("d", value).value()
                )
    return hparams
