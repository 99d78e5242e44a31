"""Waiting for the files: one row and a flush, and a whole short run."""

import statistics
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.checks import check_files
from benchmarks.contenders import Contender, Steptally, SteptallyJsonl
from benchmarks.harness import Bench, warm_up
from benchmarks.pairs import Case, alternate
from benchmarks.peers import PEERS, TensorboardX, ToThread
from benchmarks.processes import settle
from benchmarks.results import Table, percentile
from benchmarks.workloads import TEN_FLOATS, Row

PAIRED = Table("One row and a flush, µs: multiple of one `asyncio.to_thread` write")
FLUSH = Table("One row and a flush, µs")
SHORT_RUN = Table("Open, 100 rows and close, ms")

ONE_ROW = Case("three formats", peer=ToThread, slice_rows=20, pairs=30)


async def run(bench: Bench) -> None:
    for case in bench.interleave([ONE_ROW]):
        for ours_us, peer_us in await alternate(bench, case, _median_us):
            bench.results.add_pair(PAIRED, case.name, ours_us, peer_us, ours_us / peer_us)
    rows = TEN_FLOATS.make(bench.scaled(200))
    # tensorboardX has no flush that waits for its rows.
    peers = [peer for peer in PEERS if peer is not TensorboardX]
    for kind in bench.interleave((Steptally, SteptallyJsonl, *peers)):
        async with bench.trial(kind, rows) as contender:
            await warm_up(contender, rows[:20])
            times_us = await _flush_each(contender, rows)
        cells = {"p50": statistics.median(times_us), "p99": percentile(times_us, 0.99)}
        bench.results.add(FLUSH, kind.name, cells)
    for kind in bench.interleave((Steptally, SteptallyJsonl, *PEERS)):
        bench.results.add(SHORT_RUN, kind.name, {"10 floats": await _short_run(bench, kind) * 1000})


async def _median_us(contender: Contender, rows: list[Row]) -> float:
    return statistics.median(await _flush_each(contender, rows))


async def _flush_each(contender: Contender, rows: list[Row]) -> list[float]:
    """Return the microseconds of each row's call and flush."""
    times_us = []
    for row in rows:
        call_s = await contender.time_burst([row])
        start = perf_counter()
        await contender.flush()
        times_us.append((call_s + perf_counter() - start) * 1e6)
    return times_us


async def _short_run(bench: Bench, kind: type[Contender]) -> float:
    rows = TEN_FLOATS.make(100)
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        contender = kind(Path(directory), TEN_FLOATS, list(rows[0]))
        settle()
        start = perf_counter()
        await contender.open()
        await contender.time_burst(rows)
        await contender.finish()
        await contender.close()
        elapsed = perf_counter() - start
        check_files(contender.directory, contender.formats, contender.logged)
    return elapsed
