"""Waiting for the files: one row and a flush, and a whole short run."""

import statistics
import tempfile
from pathlib import Path
from time import perf_counter, time

import aiofiles
from orjson import dumps

from benchmarks.checks import check_files
from benchmarks.contenders import Contender, Steptally, SteptallyJsonl
from benchmarks.harness import Bench, warm_up
from benchmarks.peers import LINE, PEERS, TensorboardX
from benchmarks.processes import settle
from benchmarks.results import Table, percentile
from benchmarks.workloads import TEN_FLOATS, Row

FLUSH = Table("One row and a flush, µs")
SHORT_RUN = Table("Open, 100 rows and close, ms")


class AiofilesThreeFiles(Contender):
    """The floor for an async flush of three sinks: the same line, written and flushed to each."""

    name = "aiofiles, write and flush to 3 files"
    is_awaited = True

    async def open(self) -> None:
        names = ("history.json", "second.json", "third.json")
        self.files = [await aiofiles.open(self.directory / name, "wb") for name in names]

    async def log(self, row: Row) -> None:
        line = dumps({"iter": self.step, "_time": time(), **row}, option=LINE)
        for file in self.files:
            await file.write(line)
        self.step += 1

    async def flush(self) -> None:
        for file in self.files:
            await file.flush()

    async def close(self) -> None:
        for file in self.files:
            await file.close()


async def run(bench: Bench) -> None:
    rows = TEN_FLOATS.make(bench.scaled(200))
    # tensorboardX has no flush that waits for its rows.
    peers = [peer for peer in PEERS if peer is not TensorboardX]
    for kind in bench.interleave((Steptally, SteptallyJsonl, *peers, AiofilesThreeFiles)):
        times_us = []
        async with bench.trial(kind, rows) as contender:
            await warm_up(contender, rows[:20])
            for row in rows:
                call_s = await contender.time_burst([row])
                start = perf_counter()
                await contender.flush()
                times_us.append((call_s + perf_counter() - start) * 1e6)
        cells = {"p50": statistics.median(times_us), "p99": percentile(times_us, 0.99)}
        bench.results.add(FLUSH, kind.name, cells)
    for kind in bench.interleave((Steptally, SteptallyJsonl, *PEERS)):
        bench.results.add(SHORT_RUN, kind.name, {"10 floats": await _short_run(bench, kind) * 1000})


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
