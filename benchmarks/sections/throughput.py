"""Rows all the way to the files: the CPU and the rate, beside buffered orjson."""

import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks import workloads
from benchmarks.checks import check_files
from benchmarks.contenders import Contender, SteptallyJsonl
from benchmarks.harness import Bench
from benchmarks.pairs import Case, compare_rates, take_turns, warm_free_memory
from benchmarks.processes import settle
from benchmarks.results import Table

CPU = Table("CPU of all processes for a row, ns: share of buffered orjson's")
RATES = Table("Rows a second through the flush: multiple of buffered orjson's", True)
CLOSED = Table(
    "50,000 rows and the close, in which only we fsync, ms: multiple of buffered orjson's"
)

THREE_FORMATS = Case("10 floats", slice_rows=50_000, pairs=6)
JSONL_ALONE = Case("JSONL alone", ours=SteptallyJsonl, slice_rows=50_000, pairs=4)
SMALL_FLOATS = Case(workloads.SMALL_FLOATS.name, workloads.SMALL_FLOATS, slice_rows=50_000, pairs=4)
_WIDE = Case(workloads.WIDE.name, workloads.WIDE, slice_rows=2000, pairs=3)
_SPARSE = Case(workloads.SPARSE.name, workloads.SPARSE, slice_rows=10_000, pairs=3)
CHANGING = Case(workloads.CHANGING.name, workloads.CHANGING, slice_rows=50_000, pairs=3)


async def run(bench: Bench) -> None:
    for case in bench.interleave((THREE_FORMATS, SMALL_FLOATS, JSONL_ALONE, _WIDE, _SPARSE)):
        await compare_rates(bench, case, RATES, CPU)
    for case in bench.interleave((CHANGING,)):
        sides = [partial(_whole_run, bench, case, kind) for kind in (case.ours, case.peer)]
        bench.results.add_pairs(CLOSED, case.name, await take_turns(*sides, case.pairs, warm_up=0))


async def _whole_run(bench: Bench, case: Case, kind: type[Contender]) -> float:
    """Keys are new only once in a run, and the CSV's last rewrite may wait for the close."""
    rows = case.workload.make(bench.scaled(case.slice_rows))
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        contender = kind(Path(directory), case.workload)
        await contender.open()
        settle()
        warm_free_memory()
        start = perf_counter()
        await contender.time_burst(rows)
        await contender.close()
        elapsed = perf_counter() - start
        check_files(contender.directory, contender.formats, contender.logged)
    return elapsed * 1000
