"""What a call costs the caller."""

from benchmarks.contenders import Contender, Nothing, Steptally, SteptallyPuts, SteptallyScoped
from benchmarks.harness import Bench, warm_up
from benchmarks.peers import PEERS
from benchmarks.results import Table, percentile
from benchmarks.workloads import TEN_FLOATS, WORKLOADS, Row, Workload

BURSTS = Table("Cost per call in a burst, µs")
SINGLE_CALLS = Table("Single calls of ten floats, µs")
P99 = Table("p99 of single calls, µs")

_MOST_BURSTS = 5
_SLOW_PEER_S = 0.04
_SLOW_PEER_CALLS = 500


async def run(bench: Bench) -> None:
    for workload in WORKLOADS:
        rows = workload.make(bench.scaled(workload.burst_rows))
        kinds = [kind for kind in (Steptally, *PEERS) if workload.kind in kind.kinds]
        if workload is TEN_FLOATS:
            kinds += [SteptallyPuts, SteptallyScoped, Nothing]
        for kind in bench.interleave(kinds):
            await _measure(bench, kind, workload, rows)


async def _measure(
    bench: Bench, kind: type[Contender], workload: Workload, rows: list[Row]
) -> None:
    few_rows = await bench.affordable(kind, rows, workload, _SLOW_PEER_S)
    is_fast = 2 * len(few_rows) > len(rows)
    burst = rows if is_fast or workload is TEN_FLOATS else few_rows
    # A burst of a few milliseconds is easily disturbed, and cheap to repeat.
    repeats = _MOST_BURSTS if is_fast and workload.kind == "scalars" and len(rows[0]) <= 10 else 1
    async with bench.trial(kind, rows, workload) as contender:
        await warm_up(contender, burst if is_fast else few_rows)
        for _ in range(repeats):
            cost_us = await contender.time_burst(burst) / len(burst) * 1e6
            bench.results.add(BURSTS, kind.name, {workload.name: cost_us})
            await contender.flush()
        if kind is SteptallyPuts:
            return
        times_us = await contender.time_calls(burst if is_fast else burst[:_SLOW_PEER_CALLS])
    p50, p99 = percentile(times_us, 0.5), percentile(times_us, 0.99)
    if workload is TEN_FLOATS:
        bench.results.add(SINGLE_CALLS, kind.name, {"p50": p50, "p99": p99, "worst": max(times_us)})
    else:
        bench.results.add(P99, kind.name, {workload.name: p99})
