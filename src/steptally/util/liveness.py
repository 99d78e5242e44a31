"""Naming a process so that another can later ask whether it lives. Only Linux can tell."""

import os
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any


def name_this_process() -> list[Any] | None:
    """Return the machine, the pid and the start time. A pid alone is reused, and is local."""
    with suppress(OSError):
        return [_machine(os.getpid()), os.getpid(), _state_and_start(os.getpid())[1]]
    return None


def is_alive(process: list[Any]) -> bool | None:
    """Return None if that cannot be told from here."""
    machine, pid, start = process
    with suppress(OSError):
        if machine == _machine(os.getpid()):
            try:
                with suppress(PermissionError):
                    os.kill(pid, 0)  # It sends nothing. /proc may hide other users' processes.
            except ProcessLookupError:
                return False
            state, found_start = _state_and_start(pid)
            return found_start == start and state not in (b"Z", b"X")
    return None


def is_orphan(parent_pid: int) -> bool:
    """Say whether the process that was this one's parent has ended."""
    with suppress(OSError):  # Its other threads keep its children until its memory is freed.
        if _state_and_start(parent_pid)[0] == b"Z":
            return True
    return os.getppid() != parent_pid


def is_suspended(process: list[Any]) -> bool:
    """Say whether a process of this machine is stopped, as by Ctrl-Z."""
    with suppress(OSError):
        return _state_and_start(process[1]) == (b"T", process[2])
    return False


def cpu_seconds_by_process(pid: int) -> dict[int, float]:
    """Return the CPU time of that process and of each descendant. Blocks; call it on a thread."""
    import psutil  # Most programs never ask.

    seconds = {}
    with suppress(psutil.Error, OSError):
        top = psutil.Process(pid)
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.Error):  # It may have ended.
                times = process.cpu_times()
                seconds[process.pid] = times.user + times.system
    return seconds


@cache
def _machine(own_pid: int) -> str:
    """Name the set of processes that our pids stand for: one boot of one container."""
    if os.readlink("/proc/self") != str(own_pid):
        raise OSError("/proc shows another set of processes")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    container = os.readlink("/proc/self/ns/pid") + os.uname().nodename
    return f"{boot}-{zlib.crc32(os.fsencode(container)):08x}"


def _state_and_start(pid: int) -> tuple[bytes, int]:
    after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return after_name[0], int(after_name[19])
