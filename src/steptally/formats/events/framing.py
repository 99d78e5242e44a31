"""The record framing that TensorBoard and MindSpore share.

length u64 | masked CRC-32C of the length u32 | payload | masked CRC-32C of the payload u32
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

from fastcrc import crc32

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")


def masked_crc(data: bytes) -> int:
    crc = crc32.iscsi(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(maxsize=4096)
def header_for(length: int) -> bytes:
    return HEADER.pack(length, masked_crc(length.to_bytes(8, "little")))


def frame(payload: bytes) -> bytes:
    return header_for(len(payload)) + payload + FOOTER.pack(masked_crc(payload))


def whole_payloads(file: BinaryIO) -> Iterator[bytes]:
    """Yield payloads up to the end of the file, or up to its first torn or damaged record."""
    while len(header := file.read(HEADER.size)) == HEADER.size:
        length, _ = HEADER.unpack(header)
        if header != header_for(length):
            return
        payload = file.read(length)
        if file.read(FOOTER.size) != FOOTER.pack(masked_crc(payload)):
            return
        yield payload
