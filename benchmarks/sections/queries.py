"""Finding rollouts among 2 GB of them, beside a scan with orjson, and beside DuckDB."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, run_probe
from benchmarks.results import Table
from benchmarks.workloads import REAL_ROLLOUTS
from steptally import EventStorage

LOOKUPS = Table.times_cheaper("Rows among 2 GB of rollouts, CPU seconds: times less than a scan")
SEARCH = Table("A text search of 2 GB of rollouts, CPU seconds: multiple of DuckDB's on one thread")
MEMORY = Table("A text search of rollouts")

ONE_STEP, LOWEST, TEXT = "one step's 64 rows", "the ten of lowest reward", "text"
SMALL, LARGE, PEAK = "200 MB", "2 GB", "peak resident MB"

_BYTES = 2e9
_ROWS_A_STEP = 64


async def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir=bench.scratch) as name:
        probe = partial(run_probe, bench, "queries", STEPTALLY_CACHE_DIR=f"{name}/cache")
        small = write_rollouts(Path(name, "small"), _BYTES * bench.scale / 10)
        large = write_rollouts(Path(name, "large"), _BYTES * bench.scale)
        probe(large, "lowest")  # It builds the index.
        for _ in range(bench.rounds):
            scan = probe(large, "scan")
            for row, way in ((ONE_STEP, "step"), (LOWEST, "lowest")):
                if (ours := probe(large, way))["found"] != scan["found"][way]:
                    raise SystemExit(f"The index and the scan found different rows for {row}.")
                bench.results.add_pairs(LOOKUPS, row, [(ours["cpu"], scan["cpu"])])
            ours, peer = probe(large, "text"), probe(large, "duckdb")
            if not ours["found"] or ours["found"] != peer["found"]:
                raise SystemExit("The search and DuckDB found different rows.")
            bench.results.add_pairs(SEARCH, TEXT, [(ours["cpu"], peer["cpu"])])
            bench.results.add(MEMORY, LARGE, {PEAK: ours["peak_mb"]})
            bench.results.add(MEMORY, SMALL, {PEAK: probe(small, "text")["peak_mb"]})


def write_rollouts(run: Path, size: float) -> Path:
    """One rollout in 500 has the text that is looked for."""
    rollouts, draw = REAL_ROLLOUTS.make(_ROWS_A_STEP), np.random.default_rng(0).random
    rare = [{"role": "assistant", "content": "I give up. The Final Answer is unknown."}]
    path = run / "rollouts/history.json"
    with EventStorage(run, sinks=["jsonl"]) as storage:
        stream = storage.stream("rollouts")
        while storage.iter < 2 or path.stat().st_size < size:
            for row in rollouts:
                messages = row["messages"] + rare * (stream.iter % 500 == 1)
                stream.log(row | {"messages": messages, "reward": draw()})
            storage.log({"loss": draw()})
            storage.flush_sync(durable=False)
    os.utime(path, (time.time() - 3600,) * 2)
    return path.parent
