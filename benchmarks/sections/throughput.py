"""Rows per second until they are in the files, the CPU that takes, and the pool's part."""

from benchmarks.contenders import Steptally, SteptallyJsonl, SteptallyNoPool
from benchmarks.harness import Bench, time_through_flush, warm_up
from benchmarks.peers import PEERS, ThreeFormats
from benchmarks.processes import start_cpu_meter
from benchmarks.results import Table
from benchmarks.workloads import IMAGES, TEN_FLOATS, WORKLOADS

RATES = Table("Rows per second through the final flush", higher_is_better=True)
CPU = Table("CPU per row, all processes, µs")
POOL = Table("The pool's speed as a multiple of workers=0", higher_is_better=True)

_PEER_S = 0.04
_HEADLINE_PEER_S = 0.3


async def run(bench: Bench) -> None:
    await start_pool(bench)
    results = bench.results
    for workload in WORKLOADS:
        rows = workload.make(bench.scaled(workload.run_rows))
        kinds = (Steptally, SteptallyNoPool, SteptallyJsonl, *PEERS, ThreeFormats)
        seconds = _HEADLINE_PEER_S if workload is TEN_FLOATS else _PEER_S
        for kind in bench.interleave([kind for kind in kinds if workload.kind in kind.kinds]):
            run_rows = await bench.affordable(kind, rows, workload, seconds)
            async with bench.trial(kind, rows, workload) as contender:
                await warm_up(contender, run_rows[: 1 + len(run_rows) // 100])
                cpu_used = start_cpu_meter()
                elapsed = await time_through_flush(contender, run_rows)
                cpu_s = cpu_used()
            results.add(RATES, kind.name, {workload.name: len(run_rows) / elapsed})
            results.add(CPU, kind.name, {workload.name: cpu_s / len(run_rows) * 1e6})
        rates = results.column(RATES, workload.name)
        gain = rates[Steptally.name] / rates[SteptallyNoPool.name]
        results.add(POOL, workload.name, {"ratio": gain})


async def start_pool(bench: Bench) -> None:
    rows = IMAGES.make(IMAGES.burst_rows)
    async with bench.trial(Steptally, rows, IMAGES) as contender:
        await warm_up(contender, rows)
