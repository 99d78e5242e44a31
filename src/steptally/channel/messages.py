"""Control messages: length-prefixed msgpack on a socket.

The caller sends `[verb, run, request, arguments]`. The writer answers each numbered request with
REPLY or ERROR, and sends the other kinds unasked, all as `[kind, run, request, content]`.
"""

import struct
from typing import Any

import ormsgpack

OPEN, WAKE, FLUSH, CHECKPOINT, CLOSE = "open", "wake", "flush", "checkpoint", "close"
STARTED, REPLY, ERROR = "started", "reply", "error"
WARNING, FAILING, LATEST, FINISHED = "warning", "failing", "latest", "finished"

_LENGTH = struct.Struct("<I")


def pack_message(kind: str, run: int, request: int, content: Any) -> bytes:
    packed = ormsgpack.packb((kind, run, request, content), option=ormsgpack.OPT_REPLACE_SURROGATES)
    return _LENGTH.pack(len(packed)) + packed


def take_messages(received: bytearray) -> list[Any]:
    """Remove the whole messages from the front of `received`, and return them."""
    messages = []
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            break
        messages.append(ormsgpack.unpackb(received[_LENGTH.size : end]))
        del received[:end]
    return messages
