"""Rows of ten floats all the way to the files: the CPU and the rate, beside buffered orjson."""

from functools import partial

from benchmarks.contenders import Contender, SteptallyJsonl
from benchmarks.harness import Bench, time_through_flush
from benchmarks.pairs import Case, alternate
from benchmarks.processes import ChildrenCpu
from benchmarks.results import Table
from benchmarks.workloads import Row

CPU = Table("CPU of all processes for a row, ns: share of buffered orjson's")
RATES = Table("Rows a second through the flush: multiple of buffered orjson's", True)

THREE_FORMATS = Case("three formats", slice_rows=50_000, pairs=4)
JSONL_ALONE = Case("JSONL alone", ours=SteptallyJsonl, slice_rows=50_000, pairs=4)


async def run(bench: Bench) -> None:
    for case in bench.interleave((THREE_FORMATS, JSONL_ALONE)):
        pairs = await alternate(bench, case, partial(rate_and_cpu, ChildrenCpu()))
        for (our_rate, our_ns), (peer_rate, peer_ns) in pairs:
            bench.results.add_pair(CPU, case.name, our_ns, peer_ns, our_ns / peer_ns)
            bench.results.add_pair(RATES, case.name, our_rate, peer_rate, our_rate / peer_rate)


async def rate_and_cpu(
    children: ChildrenCpu, contender: Contender, rows: list[Row]
) -> tuple[float, float]:
    """Return rows a second, and a row's nanoseconds of CPU."""
    elapsed_s, cpu_s = await time_through_flush(contender, rows, contender.flush)
    if contender.has_processes:
        cpu_s += children.lap()  # With whatever the writer put off until the peer's slice.
    return len(rows) / elapsed_s, cpu_s / len(rows) * 1e9
