"""Waiting for the files: one row and a flush, and a whole short run."""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks.checks import check_files
from benchmarks.contenders import Contender, Steptally
from benchmarks.harness import Bench
from benchmarks.pairs import Case, alternate, take_turns
from benchmarks.peers import OrjsonBuffered, ToThread
from benchmarks.processes import settle
from benchmarks.results import Table
from benchmarks.workloads import TEN_FLOATS, Row

FLUSH = Table("One row and a flush, µs: multiple of the peer's")
SHORT_RUN = Table("Open, 100 rows and close, ms: multiple of buffered orjson's")

ONE_ROW = Case("`to_thread`", peer=ToThread, slice_rows=20, pairs=30)
_SYNCHRONOUS = Case("orjson", slice_rows=20, pairs=6)


async def run(bench: Bench) -> None:
    for case in bench.interleave((ONE_ROW, _SYNCHRONOUS)):
        bench.results.add_pairs(FLUSH, case.name, await alternate(bench, case, _median_us))
    sides = [partial(_short_run_ms, bench, kind) for kind in (Steptally, OrjsonBuffered)]
    pairs = await take_turns(*sides, bench.rounds * bench.scaled(6))
    bench.results.add_pairs(SHORT_RUN, TEN_FLOATS.name, pairs)


async def _median_us(contender: Contender, rows: list[Row]) -> float:
    times_us = []
    for row in rows:
        call_s = await contender.time_burst([row])
        start = perf_counter()
        await contender.flush()
        times_us.append((call_s + perf_counter() - start) * 1e6)
    return statistics.median(times_us)


async def _short_run_ms(bench: Bench, kind: type[Contender]) -> float:
    rows = TEN_FLOATS.make(100)
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        contender = kind(Path(directory), TEN_FLOATS)
        settle()
        start = perf_counter()
        await contender.open()
        await contender.time_burst(rows)
        await contender.finish()
        await contender.close()
        elapsed = perf_counter() - start
        check_files(contender.directory, contender.formats, contender.logged)
    return elapsed * 1000
