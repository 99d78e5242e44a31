"""Reading a million rows of ten floats, beside `polars.read_ndjson` of the same file."""

import tempfile
from functools import partial

import numpy as np

from benchmarks.harness import Bench, run_probe
from benchmarks.pairs import take_turns
from benchmarks.results import Results, Table
from steptally import EventStorage

SERIES = Table("Reading one series of a million rows, CPU seconds: multiple of polars' whole read")
TABLES = Table("Reading a million rows as a table, seconds: multiple of polars'")
MEMORY = Table("Reading a million rows as a table: peak memory")

ONE_SERIES, TO_POLARS, TO_PANDAS = "series", "to_polars", "to_pandas"
MULTIPLE = "over the table's"


async def run(bench: Bench) -> None:
    draw = np.random.default_rng(0).random
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        async with EventStorage(directory, sinks=["jsonl"]) as storage:
            for _ in range(10):
                storage.log_batch({f"metric_{n}": draw(bench.scaled(100_000)) for n in range(10)})
        for way in (ONE_SERIES, TO_POLARS, TO_PANDAS):
            sides = [partial(run_probe, bench, "tables", directory, one) for one in (way, "polars")]
            for ours, peer in await take_turns(*sides, bench.rounds, warm_up=0):
                _file(bench.results, way, ours, peer)


def _file(results: Results, way: str, ours: dict[str, float], peer: dict[str, float]) -> None:
    if ours["checksum"] != peer["checksum"]:
        raise SystemExit(f"{way} and polars read different values.")
    if way == ONE_SERIES:
        results.add_pairs(SERIES, way, [(ours["cpu"], peer["cpu"])])
        return
    results.add_pairs(TABLES, way, [(ours["seconds"], peer["seconds"])])
    for name, figures in {way: ours, "polars": peer}.items():
        added_mb = figures["added_mb"]
        results.add(MEMORY, name, {"MB": added_mb, MULTIPLE: added_mb / figures["table_mb"]})
