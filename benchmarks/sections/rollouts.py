"""Large rows, of arrays or of text, to JSONL alone: the call, the rate and the CPU."""

from dataclasses import replace
from functools import partial

from benchmarks.harness import Bench
from benchmarks.pairs import Case, alternate
from benchmarks.processes import ChildrenCpu
from benchmarks.results import Table
from benchmarks.sections.calls import row_ns
from benchmarks.sections.throughput import rate_and_cpu
from benchmarks.workloads import CHATS, ROLLOUTS

CALLS = Table("A rollout's cost in the call, ns: times cheaper than buffered orjson", True)
RATES = Table("Rollouts a second through the flush: multiple of buffered orjson's", True)
CPU = Table("CPU of all processes for a rollout, ns: multiple of buffered orjson's")

CASES = (
    Case(ROLLOUTS.name, ROLLOUTS, slice_rows=60, pairs=5),
    Case(CHATS.name, CHATS, slice_rows=200, pairs=5),
)


async def run(bench: Bench) -> None:
    for case in bench.interleave(CASES):
        burst = replace(case, slice_rows=10, pairs=10)
        for ours_ns, peer_ns in await alternate(bench, burst, row_ns):
            bench.results.add_pair(CALLS, case.name, ours_ns, peer_ns, peer_ns / ours_ns)
        pairs = await alternate(bench, case, partial(rate_and_cpu, ChildrenCpu()))
        for (our_rate, our_ns), (peer_rate, peer_ns) in pairs:
            bench.results.add_pair(RATES, case.name, our_rate, peer_rate, our_rate / peer_rate)
            bench.results.add_pair(CPU, case.name, our_ns, peer_ns, our_ns / peer_ns)
