"""Time the reader beside its peers, and print a Markdown table. Needs the `test` extra.

Times are the least CPU time of a few runs, so that a busy machine disturbs them little.
"""

import csv
import json
import random
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from steptally.reading import open_run
from steptally.sinks import Csv, Jsonl, Sink, TensorBoard

KEY = "metric_0"
BLOCK_ROWS = 10_000

Series = tuple[list[Any], list[Any]]


def write(path: Path, sink: Sink, row_count: int, key_count: int) -> Path:
    """One block of random rows, repeated: making the file must not take longer than reading it."""
    generator = random.Random(0)
    keys = [f"metric_{index}" for index in range(key_count)]
    rows = [
        {"iter": step, "_time": 1.8e9 + step / 7, **{key: generator.random() for key in keys}}
        for step in range(min(row_count, BLOCK_ROWS))
    ]
    block = sink.encode(rows)
    header_size = block.index(b"\n") + 1 if isinstance(sink, Csv) else 0
    with path.open("wb") as file:
        file.write(block[:header_size])
        file.writelines([block[header_size:]] * (row_count // len(rows)))
    return path


def ours(path: Path) -> Series:
    return open_run(path).series(KEY)


def json_loop(path: Path) -> Series:
    steps, values = [], []
    with path.open(encoding="utf-8") as file:
        for line in file:
            row = json.loads(line)
            if KEY in row:
                steps.append(row["iter"])
                values.append(row[KEY])
    return steps, values


def csv_loop(path: Path) -> Series:
    steps, values = [], []
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            steps.append(int(row["iter"]))
            values.append(float(row[KEY]))
    return steps, values


def tensorboard_loader(path: Path) -> Series:
    """The quickest of TensorBoard's Python loaders: it converts nothing to tensors."""
    steps, values = [], []
    for event in LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            if value.tag == KEY:
                steps.append(event.step)
                values.append(value.simple_value)
    return steps, values


def timed(read: Callable[[], Series], repeats: int) -> tuple[float, Series]:
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        series = read()
        seconds.append(time.process_time() - start)
    return min(seconds), series


def race(title: str, path: Path, peer_name: str, peer: Callable[[Path], Series]) -> float:
    our_seconds, our_series = timed(partial(ours, path), 3)
    peer_seconds, peer_series = timed(partial(peer, path), 2 if our_seconds < 1 else 1)
    if our_series != peer_series:
        raise SystemExit(f"{title}: the two readers disagree")
    cells = f"{our_seconds:.2f} s", peer_name, f"{peer_seconds:.2f} s"
    print(f"| {title} | {' | '.join(cells)} | {peer_seconds / our_seconds:.1f}x |", flush=True)
    return our_seconds


def memory(path: Path) -> str:
    tracemalloc.start()
    series = ours(path)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (
        f"Reading {len(series[0]):,} points from {path.stat().st_size / 1e6:.0f} MB of JSON lines "
        f"peaks at {peak / 1e6:.1f} MB, of which the result is {held / 1e6:.1f} MB."
    )


def main(directory: Path) -> None:
    print("| One series from | steptally | Peer | Peer's time | Speed-up |")
    print("|---|--:|---|--:|--:|")
    large = write(directory / "large.jsonl", Jsonl(), 1_000_000, 10)
    jsonl = race("JSON lines, 1,000,000 rows of 10 floats", large, "`json.loads` loop", json_loop)
    table = write(directory / "rows.csv", Csv(), 100_000, 10)
    race("CSV, 100,000 rows of 10 floats", table, "`csv.DictReader` loop", csv_loop)
    for rows, keys in ((100_000, 1), (50_000, 10)):
        path = write(directory / f"{keys}.tfevents", TensorBoard(), rows, keys)
        title = f"Events, {rows:,} of {keys} scalar{'s' * (keys > 1)}"
        race(title, path, "TensorBoard's Python loader", tensorboard_loader)

    small = write(directory / "small.jsonl", Jsonl(), 100_000, 10)
    few, many = (write(directory / f"{n}.tfevents", TensorBoard(), n, 1) for n in (30_000, 300_000))
    small_s, few_s, many_s = (timed(partial(ours, path), 3)[0] for path in (small, few, many))
    print(
        f"\nTen times the rows takes {jsonl / small_s:.1f} times as long in JSON lines, and "
        f"{many_s / few_s:.1f} times in event files.\n{memory(small)}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
