"""Byte strings one after another, each behind its length."""

import struct

LENGTH = struct.Struct("<Q")


def frame(content: bytes) -> bytes:
    return LENGTH.pack(len(content)) + content


def take_frames(received: bytearray) -> list[bytes]:
    """Remove the whole frames from the front of `received`, and return their contents."""
    contents = []
    while len(received) >= LENGTH.size:
        end = LENGTH.size + LENGTH.unpack_from(received)[0]
        if len(received) < end:
            break
        contents.append(bytes(received[LENGTH.size : end]))
        del received[:end]
    return contents
