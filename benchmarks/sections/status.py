"""What the run's record costs: to read for many runs, and to write at an open."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import steptally
from benchmarks.harness import ROOT, Bench
from benchmarks.pairs import take_turns
from benchmarks.processes import settle
from benchmarks.results import Table
from benchmarks.sections.imports import RELEASE, extract_release

STATUS = Table("`steptally status`, ms: runs of 100,000 rows, over runs of 1,000")
OPENS = Table(f"Opening, ms: share of the time at {RELEASE}, which kept no record")
RUNS, LATER_OPEN = "200 runs", "a new run, once the writer has started"

# In each round. Both ratios lie within a tenth of their bounds, and need many.
_STATUS_PAIRS, _OPEN_PAIRS = 12, 100
_PROBE = ROOT / "benchmarks" / "probes" / "later_opens.py"


async def run(bench: Bench) -> None:
    count, lengths = bench.scaled(200), (bench.scaled(100_000), bench.scaled(1000))
    with tempfile.TemporaryDirectory(dir=bench.scratch) as parent:
        for rows in lengths:
            _make_runs(Path(parent, str(rows)), count, rows)
        sides = [partial(_time_status, Path(parent, str(rows)), count, rows) for rows in lengths]
        pairs = await take_turns(*sides, bench.rounds * bench.scaled(_STATUS_PAIRS), warm_up=1)
        bench.results.add_pairs(STATUS, RUNS, pairs)
    if release := extract_release(bench.scratch):
        for _ in range(bench.rounds):  # New processes, since each has a speed of its own.
            await _compare_opens(bench, release)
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


async def _compare_opens(bench: Bench, earlier: Path) -> None:
    """Two programs, one on each source, take turns."""

    def open_ms(program: subprocess.Popen[str]) -> float:
        settle()
        program.stdin.write(f"{parent}/{next(numbers)}\n")
        return float(program.stdout.readline())

    numbers = itertools.count()
    sources = (Path(steptally.__file__).parents[1], earlier)
    with ExitStack() as stack:
        parent = stack.enter_context(tempfile.TemporaryDirectory(dir=bench.scratch))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        programs = [
            stack.enter_context(subprocess.Popen([sys.executable, "-P", _PROBE, source], **pipes))
            for source in sources
        ]
        sides = [partial(open_ms, program) for program in programs]
        pairs = await take_turns(*sides, bench.scaled(_OPEN_PAIRS))
        bench.results.add_pairs(OPENS, LATER_OPEN, pairs)
