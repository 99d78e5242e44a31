"""Starting up in a new process, beside the last release without a compiled core."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import steptally
from benchmarks.harness import ROOT, Bench
from benchmarks.pairs import take_turns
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
    sides = [partial(_time_start, bench, source) for source in (current, release)]
    # The warm-up caches the bytecode, the writer's too.
    for now, then in await take_turns(*sides, bench.rounds * bench.scaled(_PAIRS), warm_up=1):
        for row, pair in zip((IMPORT, WITH_OPEN), zip(now, then, strict=True), strict=True):
            bench.results.add_pairs(IMPORTS, row, [pair])


def extract_release(scratch: Path, release: str = RELEASE) -> Path | None:
    command = ["git", "archive", release, "src"]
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
