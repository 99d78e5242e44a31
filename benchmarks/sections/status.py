"""What the run's record costs: to read for many runs, and to write at an open."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import numpy as np

import steptally
from benchmarks.harness import ROOT, Bench
from benchmarks.processes import settle
from benchmarks.results import Table
from benchmarks.sections.imports import RELEASE, extract_release

STATUS = Table("`steptally status`, ms: runs of 100,000 rows, over runs of 1,000")
OPENS = Table(f"Opening, ms: share of the time at {RELEASE}, which kept no record")
RUNS, LATER_OPEN = "200 runs", "a new run, once the writer has started"

_STATUS_PAIRS, _OPEN_PAIRS = 2, 40  # In each round.
_PROBE = ROOT / "benchmarks" / "probes" / "later_opens.py"


async def run(bench: Bench) -> None:
    count, lengths = bench.scaled(200), (bench.scaled(100_000), bench.scaled(1000))
    with tempfile.TemporaryDirectory(dir=bench.scratch) as parent:
        for rows in lengths:
            _make_runs(Path(parent, str(rows)), count, rows)
        for number in range(bench.rounds * _STATUS_PAIRS):
            order = lengths if number % 2 else lengths[::-1]
            times_ms = {rows: _time_status(Path(parent, str(rows)), count, rows) for rows in order}
            long_ms, short_ms = (times_ms[rows] for rows in lengths)
            bench.results.add_pair(STATUS, RUNS, long_ms, short_ms, long_ms / short_ms)
    if release := extract_release(bench.scratch):
        compare_opens(bench, release)
    else:
        bench.results.omissions.append(f"The open was not timed: it needs git and {RELEASE}.")


def _make_runs(folder: Path, count: int, rows: int) -> None:
    with steptally.EventStorage(folder / "0") as storage:
        storage.log_batch(
            {f"key{index}": np.random.default_rng(0).random(rows) for index in range(10)}
        )
    for number in range(1, count):
        shutil.copytree(folder / "0", folder / str(number), copy_function=os.link)


def _time_status(folder: Path, count: int, rows: int) -> float:
    settle()
    start = perf_counter()
    printed = subprocess.check_output(
        [sys.executable, "-m", "steptally", "status", folder, "--json"]
    )
    elapsed = perf_counter() - start
    found = [(line["status"], line["step"]) for line in json.loads(printed)]
    assert found == [("finished", rows - 1)] * count
    return elapsed * 1000


def compare_opens(bench: Bench, earlier: Path) -> None:
    """Two programs, one on each source, take turns."""
    sources = (Path(steptally.__file__).parents[1], earlier)
    with ExitStack() as stack:
        parent = stack.enter_context(tempfile.TemporaryDirectory(dir=bench.scratch))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        programs = [
            stack.enter_context(subprocess.Popen([sys.executable, "-P", _PROBE, source], **pipes))
            for source in sources
        ]
        for number in range(1 + bench.rounds * bench.scaled(_OPEN_PAIRS)):
            times_ms = {}
            for program in programs if number % 2 else programs[::-1]:
                program.stdin.write(f"{parent}/{program.pid}-{number}\n")
                times_ms[program] = float(program.stdout.readline())
            now_ms, then_ms = (times_ms[program] for program in programs)
            if number:  # The first starts the writers.
                bench.results.add_pair(OPENS, LATER_OPEN, now_ms, then_ms, now_ms / then_ms)
