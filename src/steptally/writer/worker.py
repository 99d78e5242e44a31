"""A process of the pool: it encodes one batch at a time, and ends when its socket closes."""

import gc
import pickle
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from steptally.util.frames import LENGTH
from steptally.writer.encoding import Encoded, encode, extend_import_path


def send_frame(connection: socket.socket, pieces: Sequence[Any]) -> None:
    connection.sendall(LENGTH.pack(sum(map(len, pieces))))
    for piece in filter(len, pieces):
        connection.sendall(piece)


def receive_frame(connection: socket.socket) -> bytes:
    (length,) = LENGTH.unpack(_receive_exactly(connection, LENGTH.size))
    return _receive_exactly(connection, length)


def _receive_exactly(connection: socket.socket, length: int) -> bytes:
    received = b""
    while len(received) < length:
        if not (more := connection.recv(length - len(received), socket.MSG_WAITALL)):
            raise ConnectionResetError("the other process has ended")
        received += more
    return received


def send_encoded(connection: socket.socket, encoded: Encoded) -> None:
    """Send the bulk of the bytes outside the pickle, which would copy them at both ends."""
    bulk: list[bytes | bytearray] = []
    for chunk in encoded.chunks.values():
        bulk.append(chunk.data)
        chunk.data = b""
    for frame in (pickle.dumps(encoded, pickle.HIGHEST_PROTOCOL), *bulk):
        send_frame(connection, [frame])


def receive_encoded(connection: socket.socket) -> Encoded | None:
    """Return None if the worker could not take the job."""
    if not (pickled := receive_frame(connection)):
        return None
    encoded: Encoded = pickle.loads(pickled)
    for chunk in encoded.chunks.values():
        chunk.data = receive_frame(connection)
    return encoded


def collect_garbage_rarely() -> None:
    """A batch is thousands of short-lived containers, which collections would walk for nothing."""
    gc.freeze()
    gc.set_threshold(200_000)


def main() -> None:
    collect_garbage_rarely()
    with socket.socket(fileno=int(sys.argv[1])) as connection, suppress(ConnectionError):
        send_frame(connection, [])  # Ready.
        while True:
            job = pickle.loads(receive_frame(connection))
            records = receive_frame(connection)
            extend_import_path(job.import_path)
            try:
                encoded = encode(job, [records])
            except MemoryError:
                return  # As if it had been killed for that.
            except Exception:  # As when a sink's module has been edited since the writer loaded it.
                send_frame(connection, [])
            else:
                send_encoded(connection, encoded)
