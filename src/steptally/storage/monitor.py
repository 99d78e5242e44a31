"""The `_health` stream. A thread measures it, so that reports go on while the loop hangs.

The loop is probed every 20 ms, so a block of under 0.12 s may get no row of its own. C code that
holds the GIL stops this thread too: the lag and the stack of such a block are taken as it ends.

`total_rss_bytes` covers all descendants, including steptally's writer. On Linux it is their PSS;
elsewhere a shared page counts in each process. GPUs are numbered as by `nvidia-smi`.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import psutil

from steptally.storage.backlog import Stats
from steptally.storage.stream import Stream
from steptally.storage.values import as_text, rows
from steptally.util.background import Schedule
from steptally.util.notices import warn

_PROBE_PERIOD_S = 0.02
_BLOCKED_S = 0.1
_MAX_FRAMES = 30
_MAX_LINE_LENGTH = 400
_CO_COROUTINE = 0x80  # As in `inspect`, which is slow to import.
_LOOP_PACKAGES = frozenset({"asyncio", "selectors", "trio", "uvloop"})

_MIN_PERIOD_S = 0.2
_MAX_PERIOD_S = 1.0
_PERIODS_UNTIL_STALE = 3
_REST_PER_CPU_SECOND = 50


class Monitor:
    """Logs a row each period with the event loop's worst lag, and one when the loop is blocked."""

    def __init__(
        self, schedule: Schedule | None, period_s: float, health: Stream, stats: Callable[[], Stats]
    ) -> None:
        self._usage = ResourceUsage(period_s)
        self._schedule = schedule
        self._period_s = period_s
        self._health = health
        self._stats = stats
        self._asked_at: float | None = None
        self._answers = 0
        self._answers_at_block: int | None = None  # While they are equal, it is the same block.
        self._loop_thread: int | None = None
        self._worst_s = 0.0
        self._is_stopped = False
        self._probe()  # Before the open returns, so that the loop names its thread first.
        threading.Thread(target=self._run, name="steptally-monitor", daemon=True).start()

    def report_last_block(self) -> None:
        """A block's own row comes as it begins, so its length would be lost in a close."""
        if self._worst_s > _BLOCKED_S:
            self._report(self._worst_s, {})

    def stop(self) -> None:
        self._is_stopped = True
        self._usage.stop()

    def _run(self) -> None:
        report_at = time.monotonic() + self._period_s
        while not self._is_stopped:
            due = time.monotonic() + min(_PROBE_PERIOD_S, self._period_s)
            self._probe()
            time.sleep(min(_PROBE_PERIOD_S, self._period_s))
            now = time.monotonic()
            # Waking late means that something held the GIL, which stops the loop just as well.
            lag_s = max(now - due, now - (self._asked_at or now))
            self._worst_s = max(self._worst_s, lag_s)
            if self._schedule and lag_s > _BLOCKED_S:
                self._report_block(lag_s)
            if now >= report_at and not self._is_stopped:
                worst_s, self._worst_s = self._worst_s, 0.0
                self._report(worst_s, self._usage.read())
                report_at = now + self._period_s

    def _report_block(self, lag_s: float) -> None:
        """Nothing here gives up the GIL, so the row's `_root_iter` is the step of this stack."""
        if self._answers_at_block != self._answers and (frame := self._loop_frame()):
            self._answers_at_block = self._answers
            self._report(lag_s, {"blocked_at": _format_stack(frame)})

    def _loop_frame(self) -> FrameType | None:
        """Return where the loop's thread is, unless that is only the loop's own waiting."""
        frames = sys._current_frames()  # noqa: SLF001
        del frames[threading.get_ident()]  # A cycle through it would keep others' locals alive.
        if self._loop_thread is None:  # It has been blocked since the open, by one of its tasks.
            found = [frame for frame in frames.values() if _is_in_a_task(frame)]
            frame = found[0] if len(found) == 1 else None
        else:
            frame = frames.get(self._loop_thread)
        package = frame and str(frame.f_globals.get("__name__")).partition(".")[0]
        return None if package in _LOOP_PACKAGES and not _is_in_a_task(frame) else frame

    def _report(self, lag_s: float, values: dict[str, Any]) -> None:
        stats = self._stats()
        row = {
            **({"loop_lag_s": lag_s} if self._schedule else {}),
            "pending_rows": stats.accepted - stats.written,
            "pending_bytes": stats.pending_bytes,
            "dropped": stats.dropped,
            **values,
        }
        record = rows.pack(row, None, 1, self._health.max_row_bytes)
        self._health.write([record], urgency="optional")

    def _probe(self) -> None:
        if self._schedule is None or self._asked_at is not None:
            return
        asked_at = self._asked_at = time.monotonic()

        def answer() -> None:
            self._worst_s = max(self._worst_s, time.monotonic() - asked_at)
            self._loop_thread, self._asked_at = threading.get_ident(), None
            self._answers += 1

        try:
            self._schedule(answer)
        except RuntimeError:  # The loop has ended, and the storage has outlived it.
            self._schedule = None


def _is_in_a_task(frame: FrameType | None) -> bool:
    return any(each.f_code.co_flags & _CO_COROUTINE for each in _outwards(frame))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _format_stack(frame: FrameType) -> str:
    """Format a stack as a traceback does, but without the source, which is on a disk."""
    calls = [(each.f_code, each.f_lineno) for each in _outwards(frame)][:_MAX_FRAMES]
    lines = [f'File "{code.co_filename}", line {n}, in {code.co_name}' for code, n in calls]
    return "\n".join(as_text(line)[-_MAX_LINE_LENGTH:] for line in reversed(lines))


class ResourceUsage:
    """What the program uses of the CPU and memory, and what the machine's GPUs are doing.

    A driver can hang and a large memory is slow to count, so each has a thread of its own.
    """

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
    """Return each GPU's use and memory. One that does not answer loses only its own keys."""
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
