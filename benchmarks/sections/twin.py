"""The plain Python twin's figures for ten floats, as further columns of the core's tables."""

from benchmarks.harness import Bench, run_probe
from benchmarks.results import OURS, PEER, RATIO, TWIN, TWIN_RATIO, Table
from benchmarks.sections import calls, throughput

CALLS = Table("A row's cost in the twin's call, ns: multiple of buffered orjson's")


async def run(bench: Bench) -> None:
    samples = run_probe(bench, "twin", bench.scale, STEPTALLY_PURE_PYTHON="1")
    for table in (calls.CALLS, throughput.CPU, throughput.RATES):
        for row, cells in samples[table.title].items():
            for figure, ratio in zip(cells[OURS], cells[RATIO], strict=True):
                bench.results.add(table, row, {TWIN: figure, TWIN_RATIO: ratio})
    for row, cells in samples[calls.CALLS.title].items():
        bench.results.add_pairs(CALLS, row, list(zip(cells[OURS], cells[PEER], strict=True)))
