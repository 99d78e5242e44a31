"""The caller's end of a second socket to the writer, which never blocks.

A flush or a wake is short enough to go there straight from its caller, in a signal handler too. If
an asyncio task awaits a flush, the answer comes back there, to that task's loop. That spares it the
link's two threads, which is a quarter of its time.
"""

import socket
import sys
import weakref
from collections.abc import Callable
from typing import Any

from steptally import core
from steptally.core.protocol import FLUSHED_REQUEST, NO_SIGPIPE
from steptally.util.background import awake_loop

# Linux takes a message this short whole, or not at all.
_ATOMIC_BYTES = 1024 if sys.platform == "linux" else 0


class Express:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._loops: weakref.WeakSet[Any] = weakref.WeakSet()
        end.setblocking(False)
        # Not sooner: a call under way could reach the descriptor's next owner.
        weakref.finalize(self, end.close).atexit = False

    def try_send(self, message: bytes) -> bool:
        return len(message) <= _ATOMIC_BYTES and core.try_send(self._socket, message, NO_SIGPIPE)

    def listen_in(self, loop: Any, on_flushed: Callable[[int], None]) -> None:
        def read() -> None:
            awake_loop.set(loop)  # In this callback's own context.
            if not self.read(on_flushed):
                loop.remove_reader(self._socket.fileno())

        if _ATOMIC_BYTES and loop not in self._loops:
            loop.add_reader(self._socket.fileno(), read)
            self._loops.add(loop)

    def read(self, on_flushed: Callable[[int], None]) -> bool:
        """Pass on the numbers of finished requests. Return False once the writer has ended."""
        try:
            data = self._socket.recv(512 * FLUSHED_REQUEST.size)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        for (number,) in FLUSHED_REQUEST.iter_unpack(data):
            on_flushed(number)
        return bool(data)
