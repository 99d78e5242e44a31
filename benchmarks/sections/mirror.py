"""What a mirror costs: the call and the loop, bytes, objects, requests, checkpoints and a restore.

The bucket is moto, in a process of its own on loopback.
"""

import asyncio
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.contenders import Steptally
from benchmarks.harness import ROOT, Bench, run_probe
from benchmarks.pairs import Case, compare_calls, take_turns
from benchmarks.results import Table
from benchmarks.sections.loop import LAG_P50, log_steadily
from benchmarks.workloads import TEN_FLOATS
from steptally import EventStorage
from steptally.mirror import restore, snapshot
from steptally.mirror.bucket import Bucket

UNCHANGED = Table("With a mirror: multiple of the figure without one")
UPLOADS = Table("What a run uploads, with a checkpoint every 100 rows, and five late keys")
IDLE = Table("An idle mirror")
CHECKPOINTS = Table("A mirrored checkpoint, ms: in a long run, over in a short one")
RESTORES = Table("A restore, MB of the run a second: share of a plain download's", True)

CALL, LAG = "`log()`, ns", "the loop's lag, p50, ms"
SHORT, LONG = "steptally, 30 uploads", "steptally, 300 uploads"
PEER_SHORT, PEER_LONG = "tensorboardX, 30 uploads", "tensorboardX, 300 uploads"
BYTES, OBJECTS = "bytes uploaded, over the run's size", "objects, at most"
REQUESTS, TEN_PERIODS = "requests a period", "ten periods"
MEDIA, ROWS = "100 times the rows and images", "100,000 rows"

_ROWS_AN_UPLOAD = 100
_LAG_TRIALS = 10  # A round's. With one, even two runs without a mirror can differ by 40%.
_numbers = itertools.count()


class Counts(NamedTuple):
    requests: int
    commits: int
    uploaded_bytes: int


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def counts(self) -> Counts:
        """Return what has come since the last call."""
        self._process.stdin.write("\n")
        return Counts(*map(int, self._process.stdout.readline().split()))


def _new_url() -> str:
    return f"s3://bucket/{next(_numbers)}"


class Mirrored(Steptally):
    name = "steptally, mirrored"

    async def open(self) -> None:
        # Uploads are 300 times as frequent as by default, so that the slices meet some.
        self.storage = EventStorage(self.directory, mirror=_new_url(), mirror_period=0.1)
        self.log = (await self.storage.aopen()).log


@contextmanager
def _serving() -> Iterator[Server]:
    command = [sys.executable, "-m", "benchmarks.probes.bucket"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        variables = dict(pair.split("=") for pair in process.stdout.readline().split())
        assert variables["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        with patch.dict(os.environ, others | variables, clear=True):
            yield Server(process)


async def run(bench: Bench) -> None:
    with _serving() as server, tempfile.TemporaryDirectory(dir=bench.scratch) as scratch:
        top = Path(scratch)
        for case in bench.interleave([Case(CALL, ours=Mirrored, peer=Steptally)]):
            await compare_calls(bench, case, UNCHANGED)
            for _ in range(bench.scaled(_LAG_TRIALS)):
                await _compare_lags(bench)
        for ours, theirs, uploads in ((SHORT, PEER_SHORT, 30), (LONG, PEER_LONG, 300)):
            count = bench.scaled(uploads)
            bench.results.add(UPLOADS, ours, _upload(server, top / ours, count))
            if bench.scale == 1 or ours == LONG:  # Once is enough to see that it runs.
                bench.results.add(UPLOADS, theirs, _upload_with_tensorboardx(bench, server, count))
        await _idle(bench, server, top / "idle")
        await _compare_checkpoints(bench, top)
        await _compare_restores(bench, top)


async def _compare_lags(bench: Bench) -> None:
    async def lag_ms(contender: Steptally) -> float:
        end = perf_counter() + 0.15 * bench.scale
        cells = await log_steadily(contender, TEN_FLOATS.make(5), lambda: perf_counter() > end)
        return cells[LAG_P50]

    async with bench.trial(Mirrored) as ours, bench.trial(Steptally) as plain:
        pairs = await take_turns(partial(lag_ms, ours), partial(lag_ms, plain), 3, warm_up=1)
    bench.results.add_pairs(UNCHANGED, LAG, pairs)


def _upload(server: Server, directory: Path, count: int) -> dict[str, float]:
    server.counts()
    bucket, objects = Bucket(_new_url()), 0
    with EventStorage(directory, mirror=bucket.url) as storage:
        for number in range(count):
            storage.put(f"late{5 * number // count}", 1.0)  # Each new key rewrites the CSV.
            for row in TEN_FLOATS.make(_ROWS_AN_UPLOAD):
                storage.log({key: np.random.random() for key in row})
            storage.checkpoint_sync()
            folders = (snapshot.HEADS, snapshot.DATA)
            objects = max(objects, sum(len(bucket.list(folder)[0]) for folder in folders))
    size = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    return {BYTES: server.counts().uploaded_bytes / size, OBJECTS: objects}


def _upload_with_tensorboardx(bench: Bench, server: Server, count: int) -> dict[str, float]:
    server.counts()
    url, endpoint = _new_url(), os.environ["AWS_ENDPOINT_URL"]
    run_probe(bench, "tensorboardx_uploads", url, count, _ROWS_AN_UPLOAD, S3_ENDPOINT=endpoint)
    uploaded_bytes, (name,) = server.counts().uploaded_bytes, Bucket(url).list()[0]
    return {BYTES: uploaded_bytes / len(Bucket(url).get(name)), OBJECTS: 1}


async def _idle(bench: Bench, server: Server, directory: Path) -> None:
    options = {"mirror": _new_url(), "mirror_period": 0.05, "provenance": False}
    async with EventStorage(directory, **options) as storage:
        storage.log({"loss": 1.0})
        for _ in range(4):  # From the third on, each commit also deletes an older one.
            await storage.checkpoint()
        await asyncio.sleep(0.025)
        server.counts()
        requests = commits = 0
        while commits < bench.scaled(10):
            await asyncio.sleep(0.05)
            more = server.counts()
            requests, commits = requests + more.requests, commits + more.commits
    # The count may begin or end between a period's two requests.
    bench.results.add(IDLE, TEN_PERIODS, {REQUESTS: round(requests / commits)})


def _fill(storage: EventStorage, rows: int, images: int = 0) -> None:
    storage.log_batch({f"key{index}": np.random.random(rows) for index in range(10)})
    for step in range(images):
        storage.put_image("frames", np.zeros((2, 2), np.uint8), step)


async def _compare_checkpoints(bench: Bench, top: Path) -> None:
    def checkpoint_ms(storage: EventStorage) -> float:
        _fill(storage, _ROWS_AN_UPLOAD, 1)
        start = perf_counter()
        storage.checkpoint_sync()
        return (perf_counter() - start) * 1000

    short, long = (EventStorage(top / name, mirror=_new_url()) for name in ("short", "long"))
    with short, long:
        for storage, times in ((short, 1), (long, bench.scaled(100))):
            _fill(storage, 1000 * times, 10 * times)
        sides = [partial(checkpoint_ms, storage) for storage in (long, short)]
        pairs = await take_turns(*sides, bench.rounds * bench.scaled(10))
    bench.results.add_pairs(CHECKPOINTS, MEDIA, pairs)


async def _compare_restores(bench: Bench, top: Path) -> None:
    """The plain download gets each of the run's files whole, several at a time, and fsyncs it."""
    with EventStorage(directory := top / "restored", mirror=(url := _new_url())) as storage:
        _fill(storage, bench.scaled(100_000))
    paths = [path for path in directory.iterdir() if path.is_file()]
    megabytes, plain = sum(path.stat().st_size for path in paths) / 1e6, Bucket(_new_url())
    for path in paths:
        plain.create(path.name, path.read_bytes())

    def download(target: Path, name: str) -> None:
        with (target / name).open("wb") as file:
            file.write(plain.get(name))
            file.flush()
            os.fsync(file.fileno())

    def rate(is_ours: bool) -> float:
        with tempfile.TemporaryDirectory(dir=top) as target:
            start = perf_counter()
            if is_ours:
                restore.pull(url, Path(target), "", lambda *_: None, print)
            else:
                plain.each(partial(download, Path(target)), [path.name for path in paths])
            return megabytes / (perf_counter() - start)

    pairs = await take_turns(partial(rate, True), partial(rate, False), 2 * bench.rounds, warm_up=1)
    bench.results.add_pairs(RESTORES, ROWS, pairs)
