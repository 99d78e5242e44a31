"""What the program uses of the CPU and memory, and what the machine's GPUs are doing."""

import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from steptally.util.notices import warn

_MIN_PERIOD_S = 0.2
_MAX_PERIOD_S = 1.0
_PERIODS_UNTIL_STALE = 3
_REST_PER_CPU_SECOND = 50


class Usage:
    """A driver can hang and a large memory is slow to count, so each has a thread of its own."""

    def __init__(self, period_s: float) -> None:
        self._process: psutil.Process | None = None
        with suppress(psutil.Error, OSError):  # A sandbox may have no /proc.
            self._process = psutil.Process()
            self._process.cpu_percent()  # Each call measures from the one before.
        self._period_s = min(max(period_s / 2, _MIN_PERIOD_S), _MAX_PERIOD_S)
        self._gpus: tuple[float, dict[str, int]] = (0.0, {})  # With the time of the reading.
        self._total: dict[str, int] = {}
        self._stopped = threading.Event()
        threading.Thread(target=self._watch_memory, name="steptally-memory", daemon=True).start()
        threading.Thread(target=self._watch_gpus, name="steptally-gpus", daemon=True).start()

    def read(self) -> dict[str, float]:
        values: dict[str, float] = {}
        if self._process:
            with suppress(psutil.Error, OSError):
                values["cpu_percent"] = self._process.cpu_percent()
                values["rss_bytes"] = self._process.memory_info().rss
        values |= self._total
        read_at, gpus = self._gpus
        is_fresh = time.monotonic() - read_at < _PERIODS_UNTIL_STALE * self._period_s
        return values | gpus if is_fresh else values

    def stop(self) -> None:
        self._stopped.set()

    def _watch_memory(self) -> None:
        while self._process and not self._stopped.is_set():
            start = time.thread_time()
            with suppress(psutil.Error, OSError):
                family = [self._process, *self._process.children(recursive=True)]
                self._total = {"total_rss_bytes": sum(map(_share_of_memory, family))}
            # The system walks every page for this, so a larger program is asked less often.
            rest_s = _REST_PER_CPU_SECOND * (time.thread_time() - start)
            self._stopped.wait(max(self._period_s, rest_s))

    def _watch_gpus(self) -> None:
        try:
            import pynvml
        except ImportError:
            return
        try:
            pynvml.nvmlInit()
            while not self._stopped.is_set():
                gpus = _read_gpus(pynvml)
                self._gpus = time.monotonic(), gpus
                self._stopped.wait(self._period_s)
            pynvml.nvmlShutdown()  # NVML counts its users, so the program's own use goes on.
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            pass  # This machine has no GPU.
        except Exception as error:
            warn(f"NVIDIA's library failed, so the health rows have no GPUs: {error}")


def _share_of_memory(process: psutil.Process) -> int:
    """Return its resident bytes. Linux divides each shared page among those that have it."""
    with suppress(psutil.Error, OSError):  # It may have ended.
        with suppress(psutil.AccessDenied):
            if psutil.LINUX:
                return process.memory_full_info().pss
        return process.memory_info().rss
    return 0


def _read_gpus(nvml: Any) -> dict[str, int]:
    """A GPU that is lost, or that does not tell its use, costs only its own keys."""
    values, count = {}, 0
    with suppress(nvml.NVMLError):
        count = nvml.nvmlDeviceGetCount()
    for index in range(count):
        with suppress(nvml.NVMLError):
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
            with suppress(nvml.NVMLError):
                values[f"gpu/{index}/percent"] = nvml.nvmlDeviceGetUtilizationRates(gpu).gpu
            try:  # The first version counts what the driver reserves as used.
                memory = nvml.nvmlDeviceGetMemoryInfo(gpu, version=nvml.nvmlMemory_v2)
            except nvml.NVMLError_FunctionNotFound:  # An old driver has no other.
                memory = nvml.nvmlDeviceGetMemoryInfo(gpu)
            values[f"gpu/{index}/memory_used_bytes"] = memory.used
            values[f"gpu/{index}/memory_total_bytes"] = memory.total
    return values
