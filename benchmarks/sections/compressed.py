"""Real rollouts to the sink "jsonl.zst", beside orjson that compresses in the call."""

from dataclasses import replace
from time import time

import numpy as np
from orjson import dumps

from benchmarks.checks import zstd
from benchmarks.contenders import Steptally
from benchmarks.harness import Bench
from benchmarks.pairs import Case, compare_calls, compare_rates
from benchmarks.peers import LINE, OrjsonBuffered
from benchmarks.results import Table
from benchmarks.workloads import REAL_ROLLOUTS, Row
from steptally import EventStorage
from steptally.formats.compressed.frames import LEVEL

CALLS = Table.times_cheaper("A compressed rollout's call, ns: times cheaper than orjson and zstd")
RATES = Table("Compressed rollouts a second: multiple of orjson and zstd's", True)
CPU = Table("CPU of all processes for a compressed rollout, ns: multiple of orjson and zstd's")
SIZES = Table.times_cheaper("A compressed rollout's size, KB: times smaller than")

RELEASE = "fc89883"
RELEASED = f"{RELEASE}'s JSON lines"
PEER = "orjson and zstd"
_NAME = "history.json.zst"
_SIZE_ROWS = 64
_CALL_TRIALS = 5  # A trial is so short that one spell of noise can cover all its pairs.


class SteptallyZstd(Steptally):
    name = "steptally, compressed"
    formats = ("jsonl.zst",)

    async def open(self) -> None:
        self.storage = await EventStorage(self.directory, sinks=self.formats).aopen()
        self.log = self.storage.log


class OrjsonZstd(OrjsonBuffered):
    """One zstd stream at our level, whose frame ends at each flush."""

    name = PEER
    formats = ("jsonl.zst",)

    async def open(self) -> None:
        self.file = zstd.ZstdFile(self.directory / _NAME, "wb", level=LEVEL)

    async def flush(self) -> None:
        self.file.flush(self.file.FLUSH_FRAME)


CASE = Case(REAL_ROLLOUTS.name, REAL_ROLLOUTS, SteptallyZstd, OrjsonZstd, slice_rows=120, pairs=5)


async def run(bench: Bench) -> None:
    for case in bench.interleave([CASE]):
        for _ in range(bench.scaled(_CALL_TRIALS)):
            await compare_calls(bench, replace(case, slice_rows=20, pairs=10), CALLS)
        await compare_rates(bench, case, RATES, CPU)

    rows, sizes = REAL_ROLLOUTS.make(bench.scaled(_SIZE_ROWS)), []
    for kind in (SteptallyZstd, OrjsonZstd):
        async with bench.trial(kind, REAL_ROLLOUTS) as contender:
            await contender.time_burst(rows)
            await contender.flush()
            sizes.append((contender.directory / _NAME).stat().st_size)
    sizes.append(sum(len(_as_released(step, row)) for step, row in enumerate(rows)))
    ours, theirs, released = (size / len(rows) / 1000 for size in sizes)
    bench.results.add_pairs(SIZES, RELEASED, [(ours, released)])
    bench.results.add_pairs(SIZES, PEER, [(ours, theirs)])


def _as_released(step: int, row: Row) -> bytes:
    """Return the line that the release wrote, in which a float32 had a float64's digits."""
    listed = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in row.items()}
    return dumps({"iter": step, "_time": time(), **listed}, option=LINE)
