"""What it costs to have steptally at all: start-up, idling and memory."""

import compileall
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from time import perf_counter

import steptally
from benchmarks.harness import Bench, run_probe
from benchmarks.pairs import take_turns
from benchmarks.results import Table

FOOTPRINT = Table("Footprint")
FIRST_OPEN = Table("The first open, ms: multiple of starting Python with the writer's imports")
VALUE, NEW_PROCESS = "value", "in a new process"

IDLE_MB = "Idle writer, MB"
IDLE_CPU = "Idle CPU, all processes, % of a core"

_LABELS = {"idle_writer_mb": IDLE_MB, "idle_cpu_percent": IDLE_CPU}
_BASELINE = "import aiofiles, anyio, asyncio, fastcrc, numpy, orjson, ormsgpack, os; os._exit(0)"
_IDLE_S = 2.0


async def run(bench: Bench) -> None:
    # An install compiles the source, and a checkout may never have been.
    compileall.compile_dir(Path(steptally.__file__).parent, quiet=1)
    ours = partial(run_probe, bench, "first_open", max(_IDLE_S * bench.scale, 0.5))
    for figures, baseline_ms in await take_turns(ours, _baseline_ms, 2 * bench.rounds, warm_up=1):
        pair = figures["first_open_ms"], baseline_ms
        bench.results.add_pairs(FIRST_OPEN, NEW_PROCESS, [pair])
        for key, label in _LABELS.items():
            bench.results.add(FOOTPRINT, label, {VALUE: figures[key]})


def _baseline_ms() -> float:
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # As in the writer.
    start = perf_counter()
    subprocess.run([sys.executable, "-c", _BASELINE], env=environment, check=True)
    return (perf_counter() - start) * 1000
