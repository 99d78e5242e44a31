"""Just enough of the protobuf wire format for event files."""

import struct
from collections.abc import Iterator

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5

# Fields of an Event.
WALL_TIME_FIELD, STEP_FIELD, VERSION_FIELD, SUMMARY_FIELD = 1, 2, 3, 5
ROOT_STEP_FIELD = 1000  # Ours: it lets a resume by step rewind a stream's event files.


def varint(value: int) -> bytes:
    """Encode an int64; a negative one takes ten bytes."""
    value &= 0xFFFFFFFFFFFFFFFF
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def tag(number: int, wire_type: int) -> bytes:
    return varint(number << 3 | wire_type)


def integer(number: int, value: int) -> bytes:
    return tag(number, VARINT) + varint(value)


def double(number: int, value: float) -> bytes:
    return tag(number, FIXED64) + struct.pack("<d", value)


def message(number: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return tag(number, BYTES) + varint(len(body)) + body


def text(number: int, value: str) -> bytes:
    return message(number, value.encode())


def signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the unsigned value at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value & 0xFFFFFFFFFFFFFFFF, position + index + 1
    raise ValueError(f"a varint at byte {position} does not end")


def read_fields(data: bytes) -> Iterator[tuple[int, int, int | bytes]]:
    """Yield (number, wire type, value): an int for a varint, else the raw bytes."""
    position = 0
    while position < len(data):
        key, position = read_varint(data, position)
        number, wire_type = key >> 3, key & 7
        if wire_type == VARINT:
            value, position = read_varint(data, position)
            yield number, wire_type, value
            continue
        if wire_type == BYTES:
            size, position = read_varint(data, position)
        elif wire_type in (FIXED64, FIXED32):
            size = 8 if wire_type == FIXED64 else 4
        else:
            raise ValueError(f"field {number} has unknown wire type {wire_type}")
        if position + size > len(data):
            raise ValueError(f"field {number} runs past the end of its message")
        yield number, wire_type, data[position : position + size]
        position += size


def read_steps(payload: bytes) -> tuple[int | None, int | None]:
    """Return an event's step and root step, or Nones if it holds no logged values."""
    fields = {number: value for number, _, value in read_fields(payload)}
    summary = fields.get(SUMMARY_FIELD)
    if not isinstance(summary, bytes) or b"_hparams_/" in summary[:20]:
        return None, None
    step, root_step = fields.get(STEP_FIELD, 0), fields.get(ROOT_STEP_FIELD)
    return (
        signed(step) if isinstance(step, int) else None,
        signed(root_step) if isinstance(root_step, int) else None,
    )
