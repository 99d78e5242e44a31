"""The writer's bytes over the CSV's size. Arguments: a directory, keys, rows between and before."""

import csv
import sys
from pathlib import Path

import numpy as np

from benchmarks.processes import find_writer
from steptally import EventStorage


def main(directory: Path, keys: int, rows_between: int, rows_before: int) -> float:
    draw = np.random.default_rng(0).random
    with EventStorage(directory, sinks=["csv"], workers=0) as storage:
        writer = find_writer()
        before = writer.io_counters().write_chars
        storage.log_batch({"loss": draw(rows_before)})
        for key in range(keys):
            storage.log_batch({"loss": draw(rows_between)})
            storage.log({f"task{key}/return": 1.0})
            storage.flush_history()
    with (path := directory / "progress.csv").open(newline="") as file:
        if sum(name.startswith("task") for name in next(csv.reader(file))) != keys:
            raise SystemExit("A key has no column.")
    return (writer.io_counters().write_chars - before) / path.stat().st_size


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), *map(int, sys.argv[2:])))
