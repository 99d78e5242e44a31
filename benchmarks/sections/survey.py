"""A wider and rougher look: every peer, arrays and images, and the pool. One trial at a time."""

from benchmarks import workloads
from benchmarks.contenders import Contender, Nothing, Steptally, SteptallyJsonl, SteptallyNoPool
from benchmarks.harness import Bench, time_through_flush, warm_up
from benchmarks.peers import PEERS, OrjsonBuffered, OrjsonPerRow, QueueThread, ThreeFormats
from benchmarks.processes import ChildrenCpu
from benchmarks.results import Table, percentile
from benchmarks.workloads import BURST, IMAGES, ROLLOUTS, TEN_FLOATS, Row, Workload

BURSTS = Table("Cost per call in a burst, µs")
SINGLE_CALLS = Table("Single calls of ten floats, µs")
P99 = Table("p99 of single calls, µs")
RATES = Table("Rows per second through the final flush", higher_is_better=True)
CPU = Table("CPU per row, all processes, µs")
POOL = Table("The pool's speed as a multiple of workers=0", higher_is_better=True)

_PEER_S = 0.06
_BURSTS = 3
# The other peers trail these by far on any row of numbers, as ten floats show.
_RIVALS = (SteptallyJsonl, OrjsonBuffered, OrjsonPerRow, QueueThread)

# A workload, the rows in a burst and in a run, and who meets steptally on it.
_PLAN = (
    (TEN_FLOATS, BURST, 80_000, (SteptallyJsonl, *PEERS, ThreeFormats, Nothing)),
    (workloads.ONE_FLOAT, BURST, 80_000, _RIVALS),
    (workloads.WIDE, 200, 3_000, _RIVALS),
    (workloads.NUMPY_SCALARS, BURST, 40_000, _RIVALS),
    (workloads.SPARSE, BURST, 15_000, _RIVALS),
    (workloads.CHANGING, BURST, 20_000, _RIVALS),
    (ROLLOUTS, 10, 60, (SteptallyNoPool, *PEERS)),
    (IMAGES, 4, 20, (SteptallyNoPool, *PEERS)),
)


async def run(bench: Bench) -> None:
    for workload, burst_rows, run_rows, others in _PLAN:
        rows = workload.make(bench.scaled(run_rows))
        kinds = [kind for kind in (Steptally, *others) if workload.kind in kind.kinds]
        turns = kinds.copy()
        if SteptallyNoPool in kinds:  # Only what a target compares closely takes every round.
            await _start_pool(bench)
            turns += bench.interleave((SteptallyNoPool, Steptally))
        for kind in turns:
            its_rows = await bench.affordable(kind, rows, workload, _PEER_S)
            async with bench.trial(kind, rows, workload) as contender:
                await _measure_calls(bench, contender, its_rows[: bench.scaled(burst_rows)])
                if contender.formats:
                    await _measure_run(bench, contender, its_rows)
        if SteptallyNoPool in kinds:
            rates = bench.results.column(RATES, workload.name)
            gain = rates[Steptally.name] / rates[SteptallyNoPool.name]
            bench.results.add(POOL, workload.name, {"gain": gain})


async def _measure_calls(bench: Bench, contender: Contender, rows: list[Row]) -> None:
    name, workload = contender.name, contender.workload
    await warm_up(contender, rows)
    for _ in range(_repeats(workload)):
        cost_us = await contender.time_burst(rows) / len(rows) * 1e6
        bench.results.add(BURSTS, name, {workload.name: cost_us})
        await contender.flush()
    times_us = await contender.time_calls(rows)
    await contender.flush()
    p50, p99 = percentile(times_us, 0.5), percentile(times_us, 0.99)
    if workload is TEN_FLOATS:
        bench.results.add(SINGLE_CALLS, name, {"p50": p50, "p99": p99, "worst": max(times_us)})
    else:
        bench.results.add(P99, name, {workload.name: p99})


def _repeats(workload: Workload) -> int:
    """A burst of a few milliseconds is easily disturbed, and cheap to repeat."""
    return _BURSTS if workload.kind == "scalars" else 1


async def _measure_run(bench: Bench, contender: Contender, rows: list[Row]) -> None:
    name, column, children = contender.name, contender.workload.name, ChildrenCpu()
    elapsed_s, cpu_s = await time_through_flush(contender, rows, contender.finish)
    contender.is_finished = True
    bench.results.add(RATES, name, {column: len(rows) / elapsed_s})
    bench.results.add(CPU, name, {column: (cpu_s + children.lap()) / len(rows) * 1e6})


async def _start_pool(bench: Bench) -> None:
    rows = IMAGES.make(8)
    async with bench.trial(Steptally, rows, IMAGES) as contender:
        await warm_up(contender, rows)
