"""The viewer in Chromium, beside TensorBoard. A time runs from the start of the command.

The browser is open already, with an empty cache. Copies of a run are hard links, an hour old.
"""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np
import psutil

from benchmarks.harness import Bench
from benchmarks.results import Table
from benchmarks.sections.queries import write_rollouts
from benchmarks.workloads import REAL_ROLLOUTS
from steptally import EventStorage

SOONER = Table.times_cheaper("The first curves of 100 runs, seconds: times sooner than TensorBoard")
TENFOLD = Table("The viewer's first screen, seconds: multiple of that for a tenth of the input")
WAITS = Table("Other waits for the viewer, seconds")
MEMORY = Table("The viewer's server")
COSTS = Table("The viewer's other costs")

FIRST_CURVES = TWELVE_CHOSEN, ALL_CHOSEN = "twelve chosen, as at first", "all 100 chosen"
INPUTS = KEYS, RUNS, ROLLOUTS = "10,000 keys", "2,000 runs", "2 GB of rollouts"
IDLE, REPORT, PEAK, VALUE = "30 idle runs, % of a core", "a report, MB", "peak MB", "value"

_KEYS = ["loss", "reward", *(f"metric_{number}" for number in range(18))]
_A_CURVE = "document.querySelector('.panel .js-line')"
_NO_WORK = "!document.querySelector('[aria-busy=true], .loading')"
_A_ROLLOUT = "document.querySelector('.rollout .turn')"
_PATIENCE_MS = 600_000
_IDLE_S = 20


async def run(bench: Bench) -> None:
    if not (chromium := shutil.which("chromium")):
        bench.results.omissions.append("The viewer was not measured: there is no chromium.")
        return
    from playwright.async_api import async_playwright

    async with async_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await driver.chromium.launch(executable_path=chromium, args=[offline])
        for measure in (_sweep, _tenfold, _long_series, _idle, _report):
            with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
                await measure(_Viewer(bench, browser), Path(folder))
        await browser.close()


class _Viewer:
    def __init__(self, bench: Bench, browser: Any) -> None:
        self.bench, self._browser = bench, browser

    @asynccontextmanager
    async def open(self, path: Path, **state: Any) -> AsyncIterator[tuple[Any, psutil.Process]]:
        page = await self._browser.new_page(viewport={"width": 1440, "height": 900})
        command = [sys.executable, "-m", "steptally", "view", path]
        self.started = time.perf_counter()
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = f"{server.stdout.readline().strip()}#{urlencode(state, doseq=True)}"
                await page.goto(address, wait_until="commit")
                yield page, server
            finally:
                await page.close()
                server.kill()

    async def time(self, name: str, path: Path, shown: str = _A_CURVE, **state: Any) -> list[float]:
        """Return the seconds until something is shown, and until the screen is complete."""
        times = []
        async with self.open(path, **state) as (page, server):
            for condition in (shown, f"{shown} && {_NO_WORK}"):
                await page.wait_for_function(f"() => {condition}", polling=20, timeout=_PATIENCE_MS)
                times.append(time.perf_counter() - self.started)
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
        self.bench.results.add(MEMORY, name, {PEAK: int(peak[1]) / 1000})
        return times

    async def index(self, name: str, path: Path) -> None:
        if self.bench.scale == 1:  # A smoke run's figures mean nothing anyway.
            await self.time(name, path)

    def note(self, what: str, seconds: float) -> None:
        self.bench.results.add(WAITS, what, {VALUE: seconds})


async def _sweep(viewer: _Viewer, top: Path) -> None:
    bench = viewer.bench
    rows, count = bench.scaled(100_000), bench.scaled(100)
    _write(top, count, rows, _KEYS, ["jsonl", "tensorboard"])
    everything, peer_s = [str(number) for number in range(count)], _tensorboard(top, count, rows)
    first, whole = await viewer.time("a first look", top, run=everything)
    viewer.note("the first curve of 100 runs without an index", first)
    viewer.note("their whole screen", whole)
    for _ in range(bench.rounds):
        for name, chosen in ((TWELVE_CHOSEN, []), (ALL_CHOSEN, everything)):
            first, whole = await viewer.time(name, top, run=chosen)
            bench.results.add_pairs(SOONER, name, [(first, peer_s)])
            viewer.note(f"the whole screen with {name}", whole)
    viewer.note("TensorBoard's loading of them", peer_s)


async def _tenfold(viewer: _Viewer, top: Path) -> None:
    bench = viewer.bench
    for name in INPUTS:
        folders = [top / name / size for size in ("whole", "tenth")]
        for folder, share in zip(folders, (1, 0.1), strict=True):
            if name == KEYS:
                keys = [f"layer{n // 10}/norm{n % 10}" for n in range(bench.scaled(10_000 * share))]
                _write(folder, 3, 200, [*_KEYS[:2], *keys])
            elif name == RUNS:
                _write(folder, bench.scaled(2000 * share), 1000, _KEYS)
            else:
                write_rollouts(folder, 2e9 * share * bench.scale)
            await viewer.index(name, folder)
        for _ in range(bench.rounds):
            pair = [(await viewer.time(name, folder))[1] for folder in folders]
            bench.results.add_pairs(TENFOLD, name, [tuple(pair)])
    _, whole = await viewer.time("a step's rollouts", folders[0], _A_ROLLOUT, screen="rollouts")
    viewer.note("a step's rollouts among 2 GB", whole)


async def _long_series(viewer: _Viewer, top: Path) -> None:
    _write(top, 1, viewer.bench.scaled(10_000_000), _KEYS[:2])
    await viewer.index("10 million points", top)
    _, whole = await viewer.time("10 million points, smoothed", top, smooth=0.99)
    viewer.note("two keys of 10 million points, smoothed", whole)


async def _idle(viewer: _Viewer, top: Path) -> None:
    seconds, names = _IDLE_S * viewer.bench.scale, [str(number) for number in range(30)]
    async with AsyncExitStack() as stack:
        for name in names:
            storage = await stack.enter_async_context(EventStorage(top / name))
            storage.log_batch({"loss": np.random.default_rng(0).random(10_000).cumsum()})
            await storage.flush()
        page, server = await stack.enter_async_context(viewer.open(top, run=names))
        await page.wait_for_function(f"() => {_A_CURVE} && {_NO_WORK}", timeout=_PATIENCE_MS)
        before = sum(server.cpu_times()[:2])
        await asyncio.sleep(seconds)
        percent = 100 * (sum(server.cpu_times()[:2]) - before) / seconds
    viewer.bench.results.add(COSTS, IDLE, {VALUE: percent})


async def _report(viewer: _Viewer, top: Path) -> None:
    """No two runs are alike, since compression would then store only one."""
    rollouts = REAL_ROLLOUTS.make(96)
    for number in range(viewer.bench.scaled(12)):
        random = np.random.default_rng(number)
        with EventStorage(top / f"runs/{number}", sinks=["jsonl"], config={"seed": number}) as run:
            for _ in range(4):
                for row in random.choice(rollouts, 8):
                    run.stream("rollouts").log(row | {"reward": random.random()})
                run.put_image("frame", random.integers(0, 256, (64, 64, 3), np.uint8))
                run.log_batch({key: random.random(viewer.bench.scaled(25_000)) for key in _KEYS})
    command = [sys.executable, "-m", "steptally", "report", top / "runs", "-o", top / "runs.html"]
    subprocess.run(command, check=True, capture_output=True)
    viewer.bench.results.add(COSTS, REPORT, {VALUE: (top / "runs.html").stat().st_size / 1e6})


def _write(top: Path, count: int, rows: int, keys: list[str], sinks: Any = ("jsonl",)) -> None:
    draw = np.random.default_rng(0).random
    with EventStorage(top / "0", sinks=list(sinks), config={"lr": 0.1}) as storage:
        for start in range(0, rows, 100_000):
            storage.log_batch({key: draw(min(rows - start, 100_000)) for key in keys})
            storage.flush_sync(durable=False)
    os.utime(top / "0/history.json", (time.time() - 3600,) * 2)
    for number in range(1, count):
        shutil.copytree(top / "0", top / str(number), copy_function=os.link)


def _tensorboard(top: Path, count: int, rows: int) -> float:
    """Return the seconds until its fast loader has every run's last step. No page is drawn."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = ["--logdir", top, "--host", "127.0.0.1", "--port", str(port), "--load_fast=true"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def has_loaded(run: int) -> bool:
        address = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?tag=loss&run={run}"
        with suppress(OSError, IndexError), direct.open(address) as reply:
            return json.load(reply)[-1][1] == rows - 1
        return False

    start = time.perf_counter()
    command = [sys.executable, "-m", "tensorboard.main", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as board:
        try:
            for run in range(count):
                while not has_loaded(run):
                    if board.poll() is not None:
                        raise SystemExit("TensorBoard ended before it had loaded the runs.")
                    time.sleep(0.25)
            return time.perf_counter() - start
        finally:
            board.terminate()
