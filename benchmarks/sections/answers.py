"""The memory that finding a run's ten lowest rows takes, in a run and one ten times as long."""

import tempfile

import numpy as np

from benchmarks.harness import Bench, run_probe
from benchmarks.results import Table
from steptally import EventStorage

SORTING = Table("`rows --sort -n 10` on rows of ten floats")
SMALL, LARGE = "100,000 rows", "1,000,000 rows"
PEAK = "peak resident MB"

_KEY = "metric_5"


async def run(bench: Bench) -> None:
    draw = np.random.default_rng(0).random
    for label, batches in ((SMALL, 1), (LARGE, 10)):
        with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
            logged = []
            async with EventStorage(directory, sinks=["jsonl"]) as storage:
                for _ in range(batches):
                    batch = {f"metric_{n}": draw(bench.scaled(100_000)) for n in range(10)}
                    storage.log_batch(batch)
                    logged.append(batch[_KEY])
            found = run_probe(bench, "answers", directory, _KEY)
        if found["steps"] != np.concatenate(logged).argsort(kind="stable")[:10].tolist():
            raise SystemExit("rows and numpy found different rows.")
        bench.results.add(SORTING, label, {PEAK: found["peak_mb"], "CPU seconds": found["cpu"]})
