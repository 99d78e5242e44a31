"""steptally and one peer, both open, taking turns at short slices of work.

A shared machine's speed can halve within seconds. Two adjacent slices see the same speed, so each
pair gives one ratio, and the median of those is what a target judges.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.contenders import Contender, Steptally
from benchmarks.harness import Bench
from benchmarks.peers import OrjsonBuffered
from benchmarks.processes import settle
from benchmarks.workloads import TEN_FLOATS, Row, Workload

Figure = TypeVar("Figure")

_WARM_UP_PAIRS = 2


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
    bench: Bench, case: Case, measure: Callable[[Contender, list[Row]], Awaitable[Figure]]
) -> list[tuple[Figure, Figure]]:
    """Return our figure and the peer's, for each pair of slices in one round."""
    async with (
        bench.trial(case.ours, [], case.workload) as ours,
        bench.trial(case.peer, [], case.peer_workload or case.workload) as peer,
    ):
        sizes = [case.warm_up_rows or case.slice_rows] * _WARM_UP_PAIRS
        sizes += [case.slice_rows] * min(case.pairs, bench.scaled(case.pairs))
        pairs = []
        for number, size in enumerate(sizes):
            figures = {}
            for contender in (ours, peer) if number % 2 else (peer, ours):
                # New rows for every slice: neither side finds them warmed or marked by the other.
                rows = contender.workload.make(bench.scaled(size))
                figures[contender] = await measure(contender, rows)
                await contender.flush()
                if contender.has_processes:
                    settle()  # The writer must not take a core from the next slice.
            pairs.append((figures[ours], figures[peer]))
    return pairs[_WARM_UP_PAIRS:]
