"""What logging does to the event loop: when quiet, beside a busy thread, and on a stalled disk."""

import asyncio
import statistics
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter

from benchmarks.contenders import Contender, Nothing, Steptally
from benchmarks.disks import FrozenDisk, stallable_disk
from benchmarks.harness import Bench
from benchmarks.peers import OPTIONAL, PEERS
from benchmarks.results import Table, percentile
from benchmarks.workloads import TEN_FLOATS, Row

QUIET = Table("A quiet loop")
BUSY = Table("Beside a busy thread")
STALLED = Table("Disk stalled for 1 s")

CALL_P50, CALL_P99 = "call p50, µs", "call p99, µs"
LAG_P50, WORST_LAG = "lag p50, ms", "worst lag, ms"

_KINDS = (Steptally, *PEERS, Nothing)
_ROWS_PER_TICK = 5
_TICK_S = 0.002
_WARM_UP_TICKS = 4


async def run(bench: Bench) -> None:
    rows = TEN_FLOATS.make(_ROWS_PER_TICK)
    for table, neighbour, seconds in ((QUIET, nullcontext, 0.2), (BUSY, _busy_thread, 0.4)):
        for kind in bench.interleave(_KINDS):
            async with bench.trial(kind) as contender:
                await _warm_up(contender, rows)
                with neighbour():
                    cells = await log_steadily(contender, rows, _after(seconds * bench.scale))
            bench.results.add(table, kind.name, cells)


async def run_stalled(bench: Bench) -> None:
    rows = TEN_FLOATS.make(_ROWS_PER_TICK)
    with stallable_disk(bench.scratch, bench.simulate_stall) as disk:
        bench.results.notes[STALLED] = disk.description
        # A pipe cannot stand in for trackio's database.
        kinds = [kind for kind in _KINDS if isinstance(disk, FrozenDisk) or kind not in OPTIONAL]
        for kind in bench.interleave(kinds):
            async with bench.trial(kind, parent=disk.directory) as contender:
                await _warm_up(contender, rows)
                async with disk.stall(max(bench.scale, 0.2)) as is_over:
                    cells = await log_steadily(contender, rows, is_over)
                    await contender.flush()
            bench.results.add(STALLED, kind.name, cells)


async def _warm_up(contender: Contender, rows: list[Row]) -> None:
    await contender.time_burst(rows * _WARM_UP_TICKS)
    await contender.flush()


async def log_steadily(
    contender: Contender, rows: list[Row], is_over: Callable[[], bool]
) -> dict[str, float]:
    """Lag is how late a second task wakes, which only sleeps."""
    lags_ms: list[float] = []
    calls_us: list[float] = []

    async def watch() -> None:
        while True:
            due = perf_counter() + _TICK_S
            await asyncio.sleep(_TICK_S)
            lags_ms.append((perf_counter() - due) * 1000)
            if logging.done():
                return

    async def log() -> None:
        while not (calls_us and is_over()):
            await asyncio.sleep(_TICK_S)
            calls_us.extend(await contender.time_calls(rows))

    logging = asyncio.create_task(log())
    await asyncio.gather(logging, watch())
    return {
        "call mean, µs": statistics.fmean(calls_us),
        CALL_P50: percentile(calls_us, 0.5),
        CALL_P99: percentile(calls_us, 0.99),
        "worst call, µs": max(calls_us),
        LAG_P50: percentile(lags_ms, 0.5),
        WORST_LAG: max(lags_ms),
    }


def _after(seconds: float) -> Callable[[], bool]:
    end = perf_counter() + seconds
    return lambda: perf_counter() > end


@contextmanager
def _busy_thread() -> Iterator[None]:
    is_stopped = False

    def spin() -> None:
        while not is_stopped:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        is_stopped = True
        thread.join()
