"""Starting a writer, with its two sockets and its number of workers.

Only the thread fallback loads the writer's code into the caller.
"""

import math
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

from steptally import core
from steptally.core.memory import SharedMemory
from steptally.core.protocol import FLUSHED_REQUEST, NO_SIGPIPE
from steptally.util.background import awake_loop

WRITER_CODE = "from steptally.writer.server import run_process; run_process()  # steptally writer"

_EXIT_WAIT_S = 5.0

_MAX_DEFAULT_WORKERS = 4

# Linux takes a message this short whole, or not at all.
_ATOMIC_BYTES = 1024 if sys.platform == "linux" else 0


class Express:
    """The caller's end of a second socket to the writer, which never blocks.

    A flush or a wake is short enough to go there straight from its caller, in a signal handler too.
    If an asyncio task awaits a flush, the answer comes back there, to that task's loop. That spares
    it the link's two threads, which is a quarter of its time.
    """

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


class _Connected:
    """The two sockets to a writer: one for the link's threads, and the express one."""

    def __init__(self) -> None:
        self.connection, theirs = socket.socketpair()
        express, their_express = socket.socketpair()
        self.connection.settimeout(None)  # The program may have set a default.
        self.express = Express(express)
        self._theirs = theirs, their_express

    def _close_their_ends(self) -> None:
        for end in self._theirs:
            end.close()


class ProcessWriter(_Connected):
    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no Python interpreter to start")
        self._stderr: IO[bytes] | None = None
        with suppress(OSError):
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  Closed by `end`.
        super().__init__()
        theirs = [end.fileno() for end in self._theirs]
        try:
            self._process = subprocess.Popen(
                [os.path.abspath(sys.executable), "-P", "-c", WRITER_CODE, *map(str, theirs)],
                pass_fds=theirs,
                # A pipeline or a notebook would wait for whoever holds the caller's output.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr or subprocess.DEVNULL,
                cwd="/",
                env=child_environment(),
                start_new_session=True,  # A kill sent to the caller's group must miss it.
            )
        except BaseException:
            self.forget()
            raise
        finally:
            self._close_their_ends()

    def send_open(
        self, message: bytes, run: int, memory: SharedMemory, directory: int | None
    ) -> None:
        assert memory.fd is not None
        # Without a stderr, that number may be a file of the program's. The directory takes no text.
        stderr = directory if sys.__stderr__ is None or sys.__stderr__.closed else 2
        # Not `socket.send_fds`, which ignores its flags.
        descriptors = (
            socket.SOL_SOCKET,
            socket.SCM_RIGHTS,
            struct.pack("iii", memory.fd, directory, stderr),
        )
        sent = self.connection.sendmsg([message], [descriptors], NO_SIGPIPE)
        send(self.connection, message[sent:])

    def end(self) -> str:
        """Wait for the writer to end, and return its exit status and last error line."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        last_line = ""
        if self._stderr and not self._stderr.closed:
            self._stderr.seek(max(0, self._stderr.seek(0, 2) - 2000))
            lines = self._stderr.read().decode(errors="replace").splitlines()
            last_line = next((line.strip("|+- ") for line in lines[::-1] if line.strip("|+- ")), "")
        self.forget()
        return f"exit status {self._process.returncode} {last_line}".strip()

    def forget(self) -> None:
        self.connection.close()
        if self._stderr:
            self._stderr.close()


class ThreadWriter(_Connected):
    def __init__(self) -> None:
        from steptally.writer.server import run_thread

        super().__init__()
        self._handed: dict[int, tuple[SharedMemory, int | None]] = {}
        self._thread = threading.Thread(
            target=run_thread,
            args=(*self._theirs, self._handed),
            name="steptally-writer",
            daemon=True,
        )
        self._thread.start()

    def send_open(
        self, message: bytes, run: int, memory: SharedMemory, directory: int | None
    ) -> None:
        self._handed[run] = memory, None if directory is None else os.dup(directory)
        send(self.connection, message)

    def end(self) -> str:
        self._thread.join(_EXIT_WAIT_S)
        self.connection.close()
        return "its thread ended"

    def forget(self) -> None:
        self.connection.close()
        self._close_their_ends()


def send(connection: socket.socket, message: bytes) -> None:
    if message:
        connection.sendall(message, NO_SIGPIPE)


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def child_environment() -> dict[str, str]:
    """Give the writer our libraries, the standard one first, so a user's csv.py shadows nothing."""
    standard_library = os.path.dirname(os.__file__)
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
    users_own = {os.path.abspath("."), os.path.dirname(os.path.abspath(script))}
    libraries = [entry for entry in import_path() if entry not in users_own]
    entries = [
        standard_library,
        os.path.join(standard_library, "lib-dynload"),
        *libraries,
        str(Path(__file__).parents[3]),
    ]
    ours = {
        "PYTHONPATH": os.pathsep.join(entries),
        "PYTHONINSPECT": "",
        "OPENBLAS_NUM_THREADS": "1",
        # Else glibc returns each batch's buffers to the system, and faults them in again.
        "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
        "MALLOC_ARENA_MAX": "1",
    }
    return os.environ | ours


def default_workers(root: Path = Path("/")) -> int:
    """Return one for each core, and none on a single core. The first call reads files."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(visible or 1, _MAX_DEFAULT_WORKERS, *_quotas(root))
    return cores if cores > 1 else 0


@cache
def _quotas(root: Path) -> list[int]:
    """Return the CPU quota, in cores rounded up, of each cgroup that this process is inside."""
    quotas = []
    with suppress(OSError, ValueError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # Version 2.
                mount, names = "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            # A container may see its own group as the mount's top, under the host's name for it.
            own = PurePosixPath(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # No quota is spelled "max", or -1.
                    words = " ".join((root / mount / group / name).read_text() for name in names)
                    quota, period = map(int, words.split())
                    if quota > 0:
                        quotas.append(math.ceil(quota / period))
    return quotas
