"""steptally and one peer, both open, taking turns at short slices of work.

A shared machine's speed can halve within seconds. Two adjacent slices see the same speed, so each
pair gives one ratio, and the median of those is what a target judges.
"""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from itertools import chain, repeat
from time import perf_counter, process_time
from typing import TypeVar

import numpy as np

from benchmarks.contenders import Contender, Steptally
from benchmarks.harness import Bench
from benchmarks.peers import OrjsonBuffered
from benchmarks.processes import ChildrenCpu, settle
from benchmarks.results import Table
from benchmarks.workloads import TEN_FLOATS, Row, Workload

Sample = TypeVar("Sample")
Slice = Callable[[], Sample | Awaitable[Sample]]  # Does some work, and returns what it cost.

_WARM_UP_PAIRS = 2


async def take_turns(
    ours: Slice[Sample],
    theirs: Slice[Sample],
    count: int,
    *,
    flush: Slice[None] | None = None,
    warm_up: int = _WARM_UP_PAIRS,
) -> list[tuple[Sample, Sample]]:
    """Return our sample and theirs for each pair. Who goes first alternates."""
    pairs = []
    for number in range(warm_up + count):
        samples = {}
        for side in (ours, theirs) if number % 2 else (theirs, ours):
            samples[side] = await _call(side)
            if flush:
                await _call(flush)
                settle()  # The writer must not take a core from the next slice.
        pairs.append((samples[ours], samples[theirs]))
    return pairs[warm_up:]


async def _call(function: Slice[Sample]) -> Sample:
    result = function()
    return await result if isawaitable(result) else result


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload = TEN_FLOATS
    ours: type[Contender] = Steptally
    peer: type[Contender] = OrjsonBuffered
    peer_workload: Workload | None = None  # Where it needs other rows to write the same file.
    slice_rows: int = 500  # Few enough to be in the cache, as a row that was just computed is.
    warm_up_rows: int | None = None  # By default, a slice.
    pairs: int = 14  # In each round.


async def alternate(
    bench: Bench, case: Case, measure: Callable[[Contender, list[Row]], Awaitable[Sample]]
) -> list[tuple[Sample, Sample]]:
    """One round of a case, in which two contenders log its rows."""

    async def turn(contender: Contender, sizes: Iterator[int]) -> Sample:
        # New rows for every slice: neither side finds them warmed or marked by the other.
        sample = await measure(contender, contender.workload.make(bench.scaled(next(sizes))))
        await contender.flush()
        if contender.has_processes:
            settle()
        return sample

    async with (
        bench.trial(case.ours, case.workload) as ours,
        bench.trial(case.peer, case.peer_workload or case.workload) as peer,
    ):
        first = [case.warm_up_rows or case.slice_rows] * _WARM_UP_PAIRS
        sides = [partial(turn, one, chain(first, repeat(case.slice_rows))) for one in (ours, peer)]
        return await take_turns(*sides, min(case.pairs, bench.scaled(case.pairs)))


async def compare_calls(bench: Bench, case: Case, table: Table) -> None:
    """File the caller's nanoseconds for a row."""

    async def measure(contender: Contender, rows: list[Row]) -> float:
        return await contender.time_burst(rows) / len(rows) * 1e9

    bench.results.add_pairs(table, case.name, await alternate(bench, case, measure))


async def compare_rates(bench: Bench, case: Case, rates: Table, cpu: Table | None = None) -> None:
    """File the rows a second through the flush, and a row's nanoseconds of CPU in all processes."""

    async def measure(contender: Contender, rows: list[Row]) -> tuple[float, float]:
        warm_free_memory()
        start, cpu_start = perf_counter(), process_time()
        await contender.time_burst(rows)
        await contender.flush()
        elapsed_s, cpu_s = perf_counter() - start, process_time() - cpu_start
        if contender.has_processes:
            cpu_s += children.lap()  # With whatever the writer put off until the peer's slice.
        return len(rows) / elapsed_s, cpu_s / len(rows) * 1e9

    children = ChildrenCpu()
    for (our_rate, our_ns), (peer_rate, peer_ns) in await alternate(bench, case, measure):
        bench.results.add_pairs(rates, case.name, [(our_rate, peer_rate)])
        if cpu:
            bench.results.add_pairs(cpu, case.name, [(our_ns, peer_ns)])


def warm_free_memory() -> None:
    """A virtual machine's host takes free memory back, and a write that needs some of that costs
    eight times as much. So that chance does not decide a slice, each gets memory just used."""
    np.ones(128 << 20, np.uint8)
