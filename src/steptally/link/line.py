"""The caller's end of the control socket, which never carries two messages at once."""

import socket
import struct
import sys
import threading

from steptally.link.protocol import NO_SIGPIPE

# Linux takes a message this short whole, or not at all.
_ATOMIC_BYTES = 1024 if sys.platform == "linux" else 0
_WITHOUT_WAITING = NO_SIGPIPE | getattr(socket, "MSG_DONTWAIT", 0)


class Line:
    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._turn = threading.RLock()

    def send(self, message: bytes, fd: int | None = None) -> None:
        """It may block, so only the link's own thread calls it."""
        with self._turn:
            if fd is not None:  # Not `socket.send_fds`, which ignores its flags.
                descriptor = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))
                message = message[self.socket.sendmsg([message], [descriptor], NO_SIGPIPE) :]
            if message:
                self.socket.sendall(message, NO_SIGPIPE)

    def close(self) -> None:
        with self._turn:  # Else a send under way could reach the descriptor's next owner.
            self.socket.close()

    def try_send(self, message: bytes) -> bool:
        """Send it now, unless that would mean a wait. Any thread or signal handler may call it."""
        try:
            if len(message) > _ATOMIC_BYTES or not self._turn.acquire(blocking=False):
                return False
            return bool(self.socket.send(message, _WITHOUT_WAITING))
        except OSError:
            return False
        finally:
            try:  # noqa: SIM105  A Ctrl-C could land in `suppress`, and leave the lock held.
                self._turn.release()
            except RuntimeError:
                pass
