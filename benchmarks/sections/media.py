"""What `SummaryWriter.add_scalar` and `put_video` cost the caller."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness import Bench
from benchmarks.pairs import take_turns
from benchmarks.peers import OrjsonBuffered
from benchmarks.results import Table
from benchmarks.workloads import TEN_FLOATS
from steptally import EventStorage
from steptally.integrations.tensorboard import SummaryWriter

SCALARS = Table("`SummaryWriter.add_scalar`, ns: multiple of buffered orjson for the same row")
VIDEOS = Table("`put_video` of 100 square RGB frames, ns: multiple of a copy of the array")

FLOAT, SMALL, LARGE = "a float", "64 px", "256 px"


async def run(bench: Bench) -> None:
    for _ in range(bench.rounds):
        with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
            await _scalars(bench, Path(directory))
            await _videos(bench, Path(directory))


async def _scalars(bench: Bench, directory: Path) -> None:
    def ours(values: list[float]) -> float:
        add, start = writer.add_scalar, perf_counter()
        for step, value in enumerate(values):
            add("loss", value, step)
        return (perf_counter() - start) / len(values) * 1e9

    def theirs(values: list[float]) -> float:
        log, start = peer.log, perf_counter()
        for value in values:
            log({"loss": value})
        return (perf_counter() - start) / len(values) * 1e9

    peer = OrjsonBuffered(directory, TEN_FLOATS)
    await peer.open()
    with SummaryWriter(directory / "scalars") as writer:
        for name, kind in {FLOAT: float, "an np.float32": np.float32}.items():
            values = list(map(kind, np.random.default_rng(0).random(500)))
            slices = partial(ours, values), partial(theirs, values)
            pairs = await take_turns(*slices, bench.scaled(30), flush=writer.flush)
            bench.results.add_pairs(SCALARS, name, pairs)
    await peer.close()


async def _videos(bench: Bench, directory: Path) -> None:
    def once(call: Callable[[], object]) -> float:
        start = perf_counter()
        _kept = call()  # Freeing the copy is no part of making it.
        return (perf_counter() - start) * 1e9

    with EventStorage(directory / "videos") as storage:
        for name, side in {SMALL: 64, LARGE: 256}.items():
            shape = bench.scaled(100), side, side, 3
            frames = (np.indices(shape, np.uint8).sum(0) % 256).astype(np.uint8)
            slices = (
                partial(once, partial(storage.put_video, "v", frames)),
                partial(once, frames.copy),
            )
            pairs = await take_turns(*slices, bench.scaled(10), flush=storage.flush_history)
            bench.results.add_pairs(VIDEOS, name, pairs)
