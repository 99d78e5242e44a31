"""A trial is one open contender, in a new directory that is checked and then deleted."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, TypeVar

from benchmarks.checks import check_files
from benchmarks.contenders import Contender, Steptally
from benchmarks.processes import settle
from benchmarks.results import Results
from benchmarks.workloads import TEN_FLOATS, Row, Workload

Item = TypeVar("Item")

ROOT = Path(__file__).parents[1]
_PILOT_S = 0.01


@dataclass
class Bench:
    scratch: Path
    rounds: int
    scale: float = 1.0  # Below 1 in a smoke run.
    simulate_stall: bool = False
    results: Results = field(default_factory=Results)
    _row_costs_s: dict[tuple[str, str], float] = field(default_factory=dict)

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def interleave(self, items: Sequence[Item]) -> Iterator[Item]:
        """Yield every item once a round, in alternating order, so that drift hits all alike."""
        for number in range(self.rounds):
            yield from reversed(items) if number % 2 else items

    @asynccontextmanager
    async def trial(
        self,
        kind: type[Contender],
        rows: list[Row],
        workload: Workload = TEN_FLOATS,
        parent: Path | None = None,
    ) -> AsyncIterator[Contender]:
        """Open a contender for rows like these, on a quiet machine."""
        keys = list(dict.fromkeys(key for row in rows for key in row)) if kind.needs_keys else []
        with tempfile.TemporaryDirectory(dir=parent or self.scratch) as directory:
            contender = kind(Path(directory), workload, keys)
            await contender.open()
            try:
                gc.collect()
                gc.freeze()  # Collection stays on, but nobody pays for the benchmark's own objects.
                settle()
                yield contender
                if not contender.is_finished:
                    await contender.finish()
                check_files(contender.directory, contender.formats, contender.logged)
            except Exception as error:
                error.add_note(f"While measuring {kind.name} on {workload.name}.")
                raise
            finally:
                await contender.close()

    async def affordable(
        self, kind: type[Contender], rows: list[Row], workload: Workload, seconds: float
    ) -> list[Row]:
        """Return the first rows, as many as a peer writes in that time. steptally gets them all."""
        if issubclass(kind, Steptally):
            return rows
        if (key := (kind.name, workload.name)) not in self._row_costs_s:
            self._row_costs_s[key] = await self._pilot(kind, rows, workload)
        return rows[: max(2, int(seconds * self.scale / self._row_costs_s[key]))]

    async def _pilot(self, kind: type[Contender], rows: list[Row], workload: Workload) -> float:
        async with self.trial(kind, rows, workload) as contender:
            await warm_up(contender, rows[:1])
            count = 1
            while True:
                start = perf_counter()
                await warm_up(contender, rows[:count])
                elapsed = perf_counter() - start
                if elapsed > _PILOT_S or count >= len(rows):
                    return elapsed / count
                count = min(count * 3, len(rows))


async def warm_up(contender: Contender, rows: list[Row]) -> None:
    await contender.time_burst(rows)
    await contender.flush()


async def time_through_flush(
    contender: Contender, rows: list[Row], flush: Callable[[], Awaitable[None]]
) -> tuple[float, float]:
    """Return the seconds that passed, and those of this process's CPU."""
    start, cpu_start = perf_counter(), process_time()
    await contender.time_burst(rows)
    await flush()
    return perf_counter() - start, process_time() - cpu_start


def run_probe(bench: Bench, name: str, *arguments: object, **environment: str) -> Any:
    """Run a module of `benchmarks.probes` in a new process, and return what it printed."""
    settle()
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        module = f"benchmarks.probes.{name}"
        command = [sys.executable, "-m", module, directory, *map(str, arguments)]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | environment))
