"""CPU and memory of a process together with all that it has started."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

_SETTLE_TIMEOUT_S = 10.0
_QUIET_POLLS = 3


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def find_writer() -> psutil.Process:
    """Its own children, such as git, come and go."""
    (writer,) = psutil.Process().children()
    return writer


class ChildrenCpu:
    """Reads each descendant's own CPU clock. psutil's figures move in ticks of 10 ms."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self.lap()

    def lap(self) -> float:
        """Let them finish their work, and return their CPU seconds since the last lap."""
        settle()
        before, self._seconds = self._seconds, {}
        for process in descendants():
            with suppress(OSError):  # An idle worker has just ended.
                self._seconds[process.pid] = time.clock_gettime(_cpu_clock(process.pid))
        return sum(seconds - before.get(pid, 0.0) for pid, seconds in self._seconds.items())


def _cpu_clock(pid: int) -> int:
    """What clock_getcpuclockid(3) returns on Linux. Python does not offer the call."""
    return ~pid << 3 | 2


def resident_mb(processes: list[psutil.Process]) -> float:
    """Pages that the processes share are counted in each, which errs against steptally."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6


def status_mb(name: str) -> float:
    """A line of this process's status. Unlike getrusage's peak, VmHWM is not inherited."""
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def settle() -> None:
    """Wait until no child is at work: a pool worker may still be starting after a close."""
    children, quiet_polls = descendants(), 0
    deadline = time.monotonic() + _SETTLE_TIMEOUT_S
    while quiet_polls < _QUIET_POLLS:
        if time.monotonic() > deadline:
            raise TimeoutError("a child process is still busy, and would disturb the next trial")
        time.sleep(0.001)
        quiet_polls = 0 if any(map(_is_busy, children)) else quiet_polls + 1


def _is_busy(process: psutil.Process) -> bool:
    try:
        return process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    except psutil.NoSuchProcess:
        return False
