"""What the process pool gains on large rows."""

from benchmarks.contenders import SteptallyNoPool
from benchmarks.harness import Bench
from benchmarks.pairs import Case, compare_rates
from benchmarks.results import Table
from benchmarks.workloads import IMAGES, ROLLOUTS

GAINS = Table("Rows a second with the pool: multiple of the rate with `workers=0`", True)

_CASES = (
    Case(IMAGES.name, IMAGES, peer=SteptallyNoPool, slice_rows=12, warm_up_rows=8, pairs=2),
    Case(ROLLOUTS.name, ROLLOUTS, peer=SteptallyNoPool, slice_rows=60, warm_up_rows=30, pairs=2),
)


async def run(bench: Bench) -> None:
    for case in bench.interleave(_CASES):
        await compare_rates(bench, case, GAINS)
