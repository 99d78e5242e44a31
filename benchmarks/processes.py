"""CPU and memory of a process together with all that it has started."""

import time
from collections.abc import Callable
from contextlib import suppress

import psutil

_SETTLE_TIMEOUT_S = 10.0
_QUIET_POLLS = 3


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def start_cpu_meter() -> Callable[[], float]:
    """Return a function that gives the CPU seconds since now, without those of looking them up."""
    before = _descendants_cpu_seconds() + time.process_time()
    return lambda: time.process_time() + _descendants_cpu_seconds() - before


def _descendants_cpu_seconds() -> float:
    total = 0.0
    for process in descendants():
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # With the children that it has reaped.
    return total


def resident_mb(root: psutil.Process) -> float:
    """Pages that the processes share are counted in each, which errs against steptally."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total / 1e6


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
