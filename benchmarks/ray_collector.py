"""What 1,000 actors cost a collector, and what a shard costs each of them.

    .venv-integrations/bin/python benchmarks/ray_collector.py

The machine cannot hold 1,000 Ray workers, so one actor on a second node holds 1,000 handles, each
with its own queue, thread and batches. Ray runs in a network namespace that has only loopback.
"""

import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

LOOPBACK = Path(__file__).parents[1] / "tests/integrations/with_ray/loopback.py"
HANDLES = 1000
TICKS = 10
ROWS_PER_TICK = (1, 10, 50)
FLOOD_ROWS = 300_000
ROW = {f"metric{number}": number / 7 for number in range(10)}


class Load:
    def pace(self, handles: list[Any], rows_per_tick: int) -> tuple[float, float]:
        """Log for TICKS seconds, spread evenly. Return the seconds taken, and the last flush's."""
        start = time.monotonic()
        for turn in range(TICKS * len(handles)):
            time.sleep(max(0.0, start + turn / len(handles) - time.monotonic()))
            for _ in range(rows_per_tick):
                handles[turn % len(handles)].log(ROW)
        logged = time.monotonic()
        for handle in handles[::-1]:
            handle.flush_history()
        return time.monotonic() - start, time.monotonic() - logged

    def flood(self, handle: Any) -> tuple[float, float]:
        """Return the median seconds of a call, and the rows a second through the flush."""
        start, calls = time.perf_counter(), []
        for _ in range(FLOOD_ROWS):
            before = time.perf_counter()
            handle.log(ROW)
            calls.append(time.perf_counter() - before)
        handle.flush_history()
        return statistics.median(calls), FLOOD_ROWS / (time.perf_counter() - start)

    def shard(self, directory: Path) -> tuple[float, float]:
        """Return the private megabytes of a shard's writer, and its cores at 10 rows a second."""
        from steptally import EventStorage

        with EventStorage(directory, shard=0) as storage:
            (writer,) = psutil.Process().children()
            before = cpu_seconds(writer)
            for _ in range(10 * TICKS):
                storage.log(ROW)
                time.sleep(0.1)
            return writer.memory_full_info().uss / 1e6, (cpu_seconds(writer) - before) / TICKS


def with_children(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in with_children(process))


def measure(directory: Path) -> None:
    import ray

    from steptally import read_stats
    from steptally.integrations.ray import Collector

    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start")
    load = ray.remote(Load).options(resources={"far": 1}).remote()
    for rows_per_tick in ROWS_PER_TICK:
        with Collector(directory / f"paced{rows_per_tick}") as collector:
            actor = collector._actor  # noqa: SLF001  No public name leads to its process.
            pid = ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))
            process = psutil.Process(pid)
            # Handles with different caps do not share a queue.
            handles = [collector.handle(max_pending_bytes=(16 << 20) + n) for n in range(HANDLES)]
            before = cpu_seconds(process)
            seconds, flush_s = ray.get(load.pace.remote(handles, rows_per_tick))
            cores = (cpu_seconds(process) - before) / TICKS
            megabytes = sum(each.memory_full_info().uss for each in with_children(process)) / 1e6
        rows = len(read_stats(collector.output_dir, "metric0")[0])
        assert rows == HANDLES * TICKS * rows_per_tick
        print(
            f"{rows // TICKS:,} rows/s from {HANDLES:,} handles: {cores:.2f} cores, "
            f"{megabytes:.0f} MB; {seconds:.1f} s in all, of which {flush_s:.1f} s the last flush"
        )
    with Collector(directory / "flood") as collector:
        call_s, rate = ray.get(load.flood.remote(collector.handle()))
    size = sum(path.stat().st_size for path in collector.output_dir.iterdir() if path.is_file())
    print(f"One handle: {call_s * 1e6:.1f} µs a call, {rate:,.0f} rows/s at most")
    print(f"On disk: {size / FLOOD_ROWS:.0f} bytes a row")
    megabytes, cores = ray.get(load.shard.remote(directory / "shards"))
    print(f"A shard's writer: {megabytes:.0f} MB, {cores:.4f} cores")


def main() -> int:
    loopback = runpy.run_path(str(LOOPBACK))
    with tempfile.TemporaryDirectory() as temporary:
        if sys.argv[1:] == ["--isolated"]:
            with loopback["ray_cluster"]({}, {"resources": {"far": 1}}):
                measure(Path(temporary))
            return 0
        isolated = ["unshare", "-n" if os.geteuid() == 0 else "-rn", sys.executable, str(LOOPBACK)]
        # -P: this folder's modules must not shadow those of Ray's workers.
        command = [*isolated, "-P", __file__, "--isolated"]
        return subprocess.run(command, env=loopback["environment"](Path(temporary))).returncode


if __name__ == "__main__":
    sys.exit(main())
