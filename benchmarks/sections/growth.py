"""How the cost grows with ten times the rows, keys or open storages."""

import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.checks import check_files
from benchmarks.contenders import Steptally
from benchmarks.harness import Bench
from benchmarks.processes import settle
from benchmarks.results import Table
from benchmarks.workloads import TEN_FLOATS, Row, floats

GROWTH = Table("Growth")
SMALL, LARGE = "as given", "ten times as many"

ROWS = "10,000 rows, ms"
KEYS = "100 keys in 500 rows, ms"
STORAGES = "10 open storages of 100 rows, ms"


async def run(bench: Bench) -> None:
    await _time_runs(bench, 1, floats(10, 100))  # Starts the writer.
    for column, factor in bench.interleave(((SMALL, 1), (LARGE, 10))):
        cases = {
            ROWS: (1, floats(10, bench.scaled(10_000) * factor)),
            KEYS: (1, floats(100 * factor, bench.scaled(500))),
            STORAGES: (bench.scaled(10) * factor, floats(10, 100)),
        }
        for label, (storages, rows) in cases.items():
            bench.results.add(GROWTH, label, {column: await _time_runs(bench, storages, rows)})


async def _time_runs(bench: Bench, count: int, rows: list[Row]) -> float:
    """Return the milliseconds to open `count` storages, log the rows to each, and close them."""
    with tempfile.TemporaryDirectory(dir=bench.scratch) as parent:
        runs = [Steptally(Path(parent, str(index)), TEN_FLOATS) for index in range(count)]
        settle()
        start = perf_counter()
        for run in runs:
            await run.open()
        for run in runs:
            await run.time_burst(rows)
        for run in runs:
            await run.close()
        elapsed = perf_counter() - start
        for run in runs:
            check_files(run.directory, run.formats, run.logged)
    return elapsed * 1000
