"""What a caller and its writer say to each other: framed msgpack on a socket.

The caller sends `[verb, run, request, arguments]`. The writer answers each numbered request with
REPLY or ERROR, and sends the other kinds unasked, all as `[kind, run, request, content]`.
"""

import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import ormsgpack

from steptally.schema.layout import Kind
from steptally.util.frames import frame, take_frames

OPEN, WAKE, FLUSH, CHECKPOINT, CLOSE = "open", "wake", "flush", "checkpoint", "close"
STARTED, REPLY, ERROR = "started", "reply", "error"
WARNING, FAILING, LATEST, FINISHED = "warning", "failing", "latest", "finished"
MOVED_IN = "moved in"
ALERT = "alert"  # With its line for stderr.
# The answer to a flush that `is_awaited`: its bare number, on the express socket.
FLUSHED, FLUSHED_REQUEST = "flushed", struct.Struct("<Q")

NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # The program may have restored that signal.


@dataclass(frozen=True)
class RunOptions:
    """What the writer is told of a run when it opens, and again whenever a writer is restarted."""

    path: bytes
    kind: Kind
    flush_period_s: float
    stall_timeout_s: float
    workers: int
    config: dict[str, Any] | None
    resume: int | dict[str, Any] | None  # A step, a mark, or True.
    sink_classes: list[str]  # Those that the caller has imported.
    import_path: list[bytes]
    want_latest: bool
    attempt: dict[str, Any]  # As it begins.
    process: list[Any] | None  # The caller's, as `liveness` names it.
    working_directory: bytes | None  # Where to ask git, if at all.
    notify: Sequence[str] = field(default=(), repr=False)  # URLs, which are secrets.
    hung_after_s: float | None = None
    outer_run: bytes | None = None  # The folder of the run that this one is nested in.
    is_first_on_machine: bool = True
    mirror: str | None = None  # This directory's URL.
    mirror_period_s: float = 30.0
    # The caller's credentials for it. A writer on a thread has them already.
    mirror_environment: dict[str, str] | None = field(default=None, repr=False)


def pack_message(kind: str, run: int, request: int, content: Any) -> bytes:
    message = (kind, run, request, content)
    return frame(ormsgpack.packb(message, option=ormsgpack.OPT_REPLACE_SURROGATES))


@lru_cache(maxsize=64)  # A call that logs sends it.
def pack_wake(run: int) -> bytes:
    return pack_message(WAKE, run, 0, None)


def take_messages(received: bytearray) -> list[Any]:
    """Remove the whole messages from the front of `received`, and return them."""
    return [ormsgpack.unpackb(packed) for packed in take_frames(received)]
