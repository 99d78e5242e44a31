"""Starting up in a new process, beside the last release without a compiled core."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import steptally
from benchmarks.harness import ROOT, Bench
from benchmarks.results import Table

RELEASE = "e923d35"
IMPORTS = Table(f"Starting up, ms: share of the time at {RELEASE}")
IMPORT, WITH_OPEN = "`from steptally import EventStorage`", "the import and the first open"

_PAIRS = 4  # In each round.
_PROBE = ROOT / "benchmarks" / "probes" / "imports.py"


async def run(bench: Bench) -> None:
    current = Path(steptally.__file__).parents[1]
    if (release := extract_release(bench.scratch)) is None:
        bench.results.omissions.append(f"The import was not timed: it needs git and {RELEASE}.")
        return
    for source in (current, release):
        _time_start(bench, source)  # Caches the bytecode, the writer's too.
    for number in range(bench.rounds * bench.scaled(_PAIRS)):
        order = (current, release) if number % 2 else (release, current)
        times_ms = {source: _time_start(bench, source) for source in order}
        figures = zip((IMPORT, WITH_OPEN), times_ms[current], times_ms[release], strict=True)
        for row, now_ms, then_ms in figures:
            bench.results.add_pair(IMPORTS, row, now_ms, then_ms, now_ms / then_ms)


def extract_release(scratch: Path) -> Path | None:
    command = ["git", "archive", RELEASE, "src"]
    try:
        archive = subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    subprocess.run(["tar", "-x"], input=archive, cwd=scratch, check=True)
    return scratch / "src"


def _time_start(bench: Bench, source: Path) -> list[float]:
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(bench.scratch / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        command = [sys.executable, "-P", str(_PROBE), directory, str(source)]
        return json.loads(subprocess.check_output(command, env=environment))
