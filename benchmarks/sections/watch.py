"""What `steptally watch` costs beside 30 open runs that log nothing."""

import asyncio
import fcntl
import os
import struct
import subprocess
import sys
import tempfile
import termios
import threading
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Bench
from benchmarks.results import Table
from steptally import EventStorage

WATCH = Table("`steptally watch` of 30 idle runs")
CPU = "% of a core"

_SECONDS = 20


async def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        async with AsyncExitStack() as runs:
            for number in range(30):
                storage = await runs.enter_async_context(EventStorage(Path(directory, str(number))))
                storage.log_batch({"loss": np.random.default_rng(number).random(10_000).cumsum()})
                await storage.flush()
            percent = await _watch(directory, _SECONDS * bench.scale)
    bench.results.add(WATCH, "with `--key`, in 160 by 60 cells", {CPU: percent})


async def _watch(directory: str, seconds: float) -> float:
    def read_screen() -> None:
        with suppress(OSError):
            while data := os.read(master, 1 << 16):
                screen.extend(data)

    (master, slave), screen = os.openpty(), bytearray()
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 60, 160, 0, 0))
    command = [sys.executable, "-m", "steptally", "watch", directory, "--key", "loss"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        os.close(slave)
        (reader := threading.Thread(target=read_screen)).start()
        while b"  last " not in screen:
            if process.poll() is not None:
                raise SystemExit(f"watch drew no curve: {screen[-500:]!r}")
            await asyncio.sleep(0.1)
        watcher = psutil.Process(process.pid)
        before = sum(watcher.cpu_times()[:2])
        await asyncio.sleep(seconds)
        spent = sum(watcher.cpu_times()[:2]) - before
        process.kill()
    reader.join()
    os.close(master)
    return 100 * spent / seconds
