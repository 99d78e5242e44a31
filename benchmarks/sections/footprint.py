"""What it costs to have steptally at all: start-up, idling and memory."""

import compileall
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import steptally
from benchmarks.contenders import Steptally
from benchmarks.harness import Bench, run_probe
from benchmarks.peers import PEERS
from benchmarks.results import Table
from benchmarks.workloads import BURST, TEN_FLOATS

FOOTPRINT = Table("Footprint")
MEMORY = Table("Memory added, all processes, MB")

LABELS = {
    "numpy_imports": "`import steptally` loads numpy (1 if so)",
    "first_open_ms": "First open, ms",
    "baseline_ms": "Starting Python and importing the writer's dependencies, ms",
    "later_open_ms": "A later open, ms",
    "later_processes": "Processes that a later open starts",
    "idle_writer_mb": "Idle writer, MB",
    "idle_cpu_percent": "Idle CPU, all processes, % of a core",
}

_BASELINE = "import aiofiles, anyio, asyncio, fastcrc, numpy, orjson, ormsgpack, os; os._exit(0)"
_IDLE_S = 2.0


async def run(bench: Bench) -> None:
    # An install compiles the source, and a checkout may never have been.
    compileall.compile_dir(Path(steptally.__file__).parent, quiet=1)
    _time_baseline()  # Fills the page cache.
    for _ in range(bench.rounds):
        figures = run_probe(bench, "first_open", max(_IDLE_S * bench.scale, 0.5))
        figures["baseline_ms"] = _time_baseline() * 1000
        for key, label in LABELS.items():
            bench.results.add(FOOTPRINT, label, {"value": figures[key]})
    # Once only: memory hardly varies, and each contender needs a process of its own.
    for kind in (Steptally, *PEERS):
        added_mb = run_probe(bench, "burst", kind.name, bench.scaled(BURST))
        bench.results.add(MEMORY, kind.name, {f"a burst of {TEN_FLOATS.name}": added_mb})


def _time_baseline() -> float:
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # As in the writer.
    start = perf_counter()
    subprocess.run([sys.executable, "-c", _BASELINE], env=environment, check=True)
    return perf_counter() - start
