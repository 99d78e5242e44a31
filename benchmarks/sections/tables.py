"""Reading a million rows of ten floats, beside `polars.read_ndjson` of the same file."""

import tempfile

import numpy as np

from benchmarks.harness import Bench, run_probe
from benchmarks.results import Table
from steptally import EventStorage

SERIES = Table("Reading one series of a million rows, CPU seconds: multiple of polars' whole read")
TABLES = Table("Reading a million rows as a table, seconds: multiple of polars'")
MEMORY = Table("Reading a million rows as a table: peak memory")

ONE_SERIES, TO_POLARS, TO_PANDAS = "series", "to_polars", "to_pandas"
MULTIPLE = "over the table's"


async def run(bench: Bench) -> None:
    draw, results = np.random.default_rng(0).random, bench.results
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        async with EventStorage(directory, sinks=["jsonl"]) as storage:
            for _ in range(10):
                storage.log_batch({f"metric_{n}": draw(bench.scaled(100_000)) for n in range(10)})
        for way in bench.interleave((ONE_SERIES, TO_POLARS, TO_PANDAS)):
            ours, peer = (run_probe(bench, "tables", directory, name) for name in (way, "polars"))
            if ours["checksum"] != peer["checksum"]:
                raise SystemExit(f"{way} and polars read different values.")
            table, measure = (SERIES, "cpu") if way == ONE_SERIES else (TABLES, "seconds")
            results.add_pair(
                table, way, ours[measure], peer[measure], ours[measure] / peer[measure]
            )
            for name, figures in {way: ours, "polars": peer}.items() if table is TABLES else ():
                added_mb = figures["added_mb"]
                results.add(
                    MEMORY, name, {"MB": added_mb, MULTIPLE: added_mb / figures["table_mb"]}
                )
