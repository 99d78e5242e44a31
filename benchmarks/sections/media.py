"""What `SummaryWriter.add_scalar` and `put_video` cost the caller."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness import Bench
from benchmarks.peers import OrjsonBuffered
from benchmarks.processes import settle
from benchmarks.results import Table
from benchmarks.workloads import TEN_FLOATS
from steptally import EventStorage
from steptally.integrations.tensorboard import SummaryWriter

SCALARS = Table("`SummaryWriter.add_scalar`, ns: multiple of buffered orjson for the same row")
VIDEOS = Table("`put_video` of 100 frames, ns: multiple of a copy of the array")

FLOAT, SMALL, LARGE = "a float", "64 by 64, RGB", "256 by 256, RGB"

Slice = Callable[[], float]  # Does some calls, and returns the seconds of one.


async def run(bench: Bench) -> None:
    for _ in range(bench.rounds):
        with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
            await _scalars(bench, Path(directory))
            _videos(bench, Path(directory))


async def _scalars(bench: Bench, directory: Path) -> None:
    def ours(values: list[float]) -> float:
        add, start = writer.add_scalar, perf_counter()
        for step, value in enumerate(values):
            add("loss", value, step)
        return (perf_counter() - start) / len(values)

    def theirs(values: list[float]) -> float:
        log, start = peer.log, perf_counter()
        for value in values:
            log({"loss": value})
        return (perf_counter() - start) / len(values)

    peer = OrjsonBuffered(directory, TEN_FLOATS, [])
    await peer.open()
    with SummaryWriter(directory / "scalars") as writer:
        for name, kind in {FLOAT: float, "an np.float32": np.float32}.items():
            values = list(map(kind, np.random.default_rng(0).random(500)))
            slices = partial(ours, values), partial(theirs, values)
            _alternate(bench, SCALARS, name, slices, 30, writer.flush)
    await peer.close()


def _videos(bench: Bench, directory: Path) -> None:
    def once(call: Callable[[], object]) -> float:
        start = perf_counter()
        _kept = call()  # Freeing the copy is no part of making it.
        return perf_counter() - start

    with EventStorage(directory / "videos") as storage:
        for name, side in {SMALL: 64, LARGE: 256}.items():
            shape = bench.scaled(100), side, side, 3
            frames = (np.indices(shape, np.uint8).sum(0) % 256).astype(np.uint8)
            slices = (
                partial(once, partial(storage.put_video, "v", frames)),
                partial(once, frames.copy),
            )
            _alternate(bench, VIDEOS, name, slices, 6, storage.flush_history)


def _alternate(
    bench: Bench,
    table: Table,
    name: str,
    slices: tuple[Slice, Slice],
    pairs: int,
    flush: Callable[[], None],
) -> None:
    ours, theirs = slices
    for number in range(-2, bench.scaled(pairs)):
        ns = {}
        for side in slices[:: (1, -1)[number % 2]]:
            ns[side] = side() * 1e9
            flush()
            settle()  # The writer must not take a core from the next slice.
        if number >= 0:
            bench.results.add_pair(table, name, ns[ours], ns[theirs], ns[ours] / ns[theirs])
