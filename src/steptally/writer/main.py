"""Where a writer begins: as a process of its own, or on a thread of the caller's."""

import os
import signal
import socket
import sys
from contextlib import suppress

import anyio

from steptally.writer.server import Handed, Server
from steptally.writer.worker import collect_garbage_rarely


def run_process() -> None:
    import resource

    # A scheduler may signal every process of a job. This one ends when its caller has, and the
    # workers inherit that.
    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(name, signal.SIG_IGN)
    with suppress(OSError, ValueError):  # Hundreds of runs need more than the usual 1,024 files.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(0.001)  # A big batch on a thread must not keep a flush waiting.
    collect_garbage_rarely()
    connection, express = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:])
    anyio.run(Server(connection, express).serve, os.getppid())
    os._exit(0)  # A thread may be stuck on a dead disk.


def run_thread(connection: socket.socket, express: socket.socket, handed: Handed) -> None:
    server = Server(connection, express, handed)
    with connection, express:
        try:
            anyio.run(server.serve)
        finally:
            server.let_go()
