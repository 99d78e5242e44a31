"""Large rows, of text and arrays or of either, to JSONL alone: the call, the rate and the CPU."""

from dataclasses import replace

from benchmarks.harness import Bench
from benchmarks.pairs import Case, compare_calls, compare_rates
from benchmarks.results import Table
from benchmarks.workloads import CHATS, CYRILLIC, LISTED_ROLLOUTS, REAL_ROLLOUTS, ROLLOUTS

CALLS = Table.times_cheaper("A rollout's cost in the call, ns: times cheaper than buffered orjson")
RATES = Table("Rollouts a second through the flush: multiple of buffered orjson's", True)
CPU = Table("CPU of all processes for a rollout, ns: multiple of buffered orjson's")

REAL = Case(REAL_ROLLOUTS.name, REAL_ROLLOUTS, slice_rows=300, pairs=6)
CASES = (
    REAL,
    Case(LISTED_ROLLOUTS.name, LISTED_ROLLOUTS, slice_rows=100, pairs=3),
    Case(ROLLOUTS.name, ROLLOUTS, slice_rows=60, pairs=5),
    Case(CHATS.name, CHATS, slice_rows=200, pairs=5),
    Case(CYRILLIC.name, CYRILLIC, slice_rows=100, pairs=3),
)


async def run(bench: Bench) -> None:
    for case in bench.interleave(CASES):
        await compare_calls(bench, replace(case, slice_rows=20, pairs=10), CALLS)
        await compare_rates(bench, case, RATES, CPU)
