"""A trial is one open contender, in a new directory that is checked and then deleted."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.checks import check_files
from benchmarks.contenders import Contender
from benchmarks.processes import settle
from benchmarks.results import Results
from benchmarks.workloads import TEN_FLOATS, Workload

Item = TypeVar("Item")

ROOT = Path(__file__).parents[1]


@dataclass
class Bench:
    scratch: Path
    rounds: int
    scale: float = 1.0  # Below 1 in a smoke run.
    simulate_stall: bool = False
    results: Results = field(default_factory=Results)

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def interleave(self, items: Sequence[Item]) -> Iterator[Item]:
        """Yield every item once a round, in alternating order, so that drift hits all alike."""
        for number in range(self.rounds):
            yield from reversed(items) if number % 2 else items

    @asynccontextmanager
    async def trial(
        self, kind: type[Contender], workload: Workload = TEN_FLOATS, parent: Path | None = None
    ) -> AsyncIterator[Contender]:
        """Open a contender, on a quiet machine."""
        with tempfile.TemporaryDirectory(dir=parent or self.scratch) as directory:
            contender = kind(Path(directory), workload)
            await contender.open()
            try:
                gc.collect()
                gc.freeze()  # Collection stays on, but nobody pays for the benchmark's own objects.
                settle()
                yield contender
                await contender.finish()
                check_files(contender.directory, contender.formats, contender.logged)
            except Exception as error:
                error.add_note(f"While measuring {kind.name} on {workload.name}.")
                raise
            finally:
                await contender.close()


def run_probe(bench: Bench, name: str, *arguments: object, **environment: str) -> Any:
    """Run a module of `benchmarks.probes` in a new process, and return what it printed."""
    settle()
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        environment.setdefault("STEPTALLY_CACHE_DIR", directory)  # So a read is a first look.
        module = f"benchmarks.probes.{name}"
        command = [sys.executable, "-m", module, directory, *map(str, arguments)]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | environment))
