"""Looking at many long runs through the index, beside polars reading the same JSON lines.

polars is asked for only the columns that a question needs. The runs are hard links of one file, so
that both sides read from memory. They are an hour old, as a finished sweep is.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import steptally
from benchmarks.harness import Bench, run_probe
from benchmarks.pairs import take_turns
from benchmarks.results import Table
from benchmarks.sections.imports import extract_release
from steptally.sinks import Jsonl

INDEXED = Table.times_cheaper("With the index built, CPU seconds: times less than polars")
FIRST = Table("The first look, which builds the index, CPU seconds: multiple of polars'")
COSTS = Table("The index of runs of 20 floats")
HELP = Table("`steptally --help`, ms: share of the time at fc89883")

ONE_KEY, LS, COMPARE = "one key of 100 runs, thinned", "`ls`", "`compare`"
LONG, SHARDED = "10 million points, thinned", "one key of 8 shards, reduced"
SIZE, PEAK, GROWTH = "size, over the JSON lines'", "10 million points, MB", "100 more rows, ms"
GROWTH_SHARE, VALUE, START = "100 more rows, over the first look", "value", "start"

_KEYS = [f"metric_{number}" for number in range(20)]


async def run(bench: Bench) -> None:
    rows, count = bench.scaled(100_000), bench.scaled(100)
    with tempfile.TemporaryDirectory(dir=bench.scratch) as name:
        top, cache = Path(name), Path(name, "cache")
        probe = partial(run_probe, bench, "index", STEPTALLY_CACHE_DIR=str(cache))
        _write(top / "runs/0", rows)
        for number in range(1, count):
            shutil.copytree(top / "runs/0", top / f"runs/{number}", copy_function=os.link)
        for _ in range(bench.rounds):
            shutil.rmtree(cache, ignore_errors=True)
            _compare_sweep(bench, probe, top / "runs", cache)
        size = _size(cache) / (count * _size(top / "runs/0"))
        bench.results.add(COSTS, SIZE, {VALUE: size})
        shutil.rmtree(cache)

        for shard in range(8):
            _write(top / "sharded/0", rows // 8, shard=shard)
        probe(top / "sharded", "curves")
        for _ in range(bench.rounds):
            ours, peer = probe(top / "sharded", "curves"), probe(top / "sharded", "polars shards")
            bench.results.add_pairs(INDEXED, SHARDED, [(ours["cpu"], peer["cpu"])])

        _write(top / "long/0", rows, count)
        first = probe(top / "long", "curves")
        for _ in range(bench.rounds):
            ours, peer = probe(top / "long", "curves"), probe(top / "long", "polars key")
            _check(ours, peer)
            bench.results.add_pairs(INDEXED, LONG, [(ours["cpu"], peer["cpu"])])
            bench.results.add(COSTS, PEAK, {VALUE: ours["peak_mb"]})
        for number in range(bench.rounds):
            _grow(top / "long/0/history.json", rows * count + 100 * number)
            gained_s = probe(top / "long", "keys")["cpu"]
            bench.results.add(COSTS, GROWTH, {VALUE: gained_s * 1000})
            bench.results.add(COSTS, GROWTH_SHARE, {VALUE: gained_s / first["cpu"]})
        await _compare_help(bench, top)


def _compare_sweep(bench: Bench, probe: partial[dict[str, float]], runs: Path, cache: Path) -> None:
    first, one_key = probe(runs, "curves"), probe(runs, "polars key")
    indexed = probe(runs, "curves")
    _check(first, one_key)
    _check(indexed, one_key)
    bench.results.add_pairs(FIRST, ONE_KEY, [(first["cpu"], one_key["cpu"])])
    bench.results.add_pairs(INDEXED, ONE_KEY, [(indexed["cpu"], one_key["cpu"])])
    all_keys = probe(runs, "polars all")
    for row in (LS, COMPARE):
        command = [sys.executable, "-m", "steptally", row.strip("`"), runs]
        cpu_s = _command_cpu_s(command, STEPTALLY_CACHE_DIR=str(cache))
        bench.results.add_pairs(INDEXED, row, [(cpu_s, all_keys["cpu"])])


async def _compare_help(bench: Bench, scratch: Path) -> None:
    def time_ms(source: Path) -> float:
        environment = os.environ | {
            "PYTHONPATH": str(source),
            "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        start = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "steptally", "--help"], env=environment)
        return (time.perf_counter() - start) * 1000

    if release := extract_release(scratch, "fc89883"):
        sides = [partial(time_ms, each) for each in (Path(steptally.__file__).parents[1], release)]
        pairs = await take_turns(*sides, bench.rounds * bench.scaled(8), warm_up=1)
        bench.results.add_pairs(HELP, START, pairs)


def _write(run: Path, rows: int, batches: int = 1, shard: int | None = None) -> None:
    draw = np.random.default_rng(shard).random
    with steptally.EventStorage(run, sinks=["jsonl"], shard=shard) as storage:
        for _ in range(batches):
            storage.log_batch({key: draw(rows) for key in _KEYS})
            storage.flush_sync(durable=False)
    for path in run.rglob("history.json"):
        os.utime(path, (time.time() - 3600,) * 2)


def _grow(path: Path, first_step: int) -> None:
    values = dict.fromkeys(_KEYS, 0.1)
    rows = [{"iter": first_step + n, "_time": time.time(), **values} for n in range(100)]
    with path.open("ab") as file:
        file.write(Jsonl().encode(rows))


def _command_cpu_s(command: list[object], **environment: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    printed = subprocess.check_output(command, env=os.environ | environment)
    if _KEYS[-1].encode() not in printed:
        raise SystemExit(f"{command} did not show every key.")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def _check(ours: dict[str, float], peer: dict[str, float]) -> None:
    if ours["extremes"] != peer["extremes"]:
        raise SystemExit("The thinned curves and polars have different extremes.")


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
