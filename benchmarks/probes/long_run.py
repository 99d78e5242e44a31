"""Memory over a long run. Arguments: a directory, "fixed" or "new" keys, and the rows in a tenth.

It prints the peak megabytes of the caller, and of the writer with its workers, in each tenth. It
loads none of the harness, whose libraries would make any growth look smaller.
"""

import json
import struct
import sys
from functools import partial
from pathlib import Path

import psutil

from benchmarks.processes import descendants, resident_mb
from steptally import EventStorage

_BURST = 10_000  # A flush after each keeps the backlog level, so that only a leak shows.


def main(directory: Path, has_new_keys: bool, tenth_rows: int) -> list[tuple[float, float]]:
    # New keys widen a CSV to its limit of 2,048 columns: ten million such rows are over 20 GB.
    sinks = ("jsonl", "tensorboard") if has_new_keys else ("jsonl", "csv", "tensorboard")
    peaks, rows = [], 0
    with EventStorage(directory, sinks=sinks) as storage:
        for _ in range(10):
            samples, writers = [], descendants()  # Finding them costs more than a burst.
            for _ in range(tenth_rows // _BURST):
                for step in range(rows, rows + _BURST):
                    key = f"return_{step}" if has_new_keys else "return"
                    storage.log({"loss": 1 / (step + 1), "action": step % 2, key: 1.0})
                rows += _BURST
                samples.append(_sample(writers))
                storage.flush_history()
                samples.append(_sample(writers))
            callers_mb, writers_mb = zip(*samples, strict=True)
            peaks.append((max(callers_mb), max(writers_mb)))
    _check_counts(directory, sinks, rows)
    return peaks


def _sample(writers: list[psutil.Process]) -> tuple[float, float]:
    return resident_mb([psutil.Process()]), resident_mb(writers)


def _check_counts(directory: Path, sinks: tuple[str, ...], rows: int) -> None:
    """Only counted: parsing them all would take longer than the run."""
    (events,) = directory.glob("events.out.tfevents.*")
    # An event file and a CSV each start with a header.
    counts = [_count_lines(directory / "history.json"), _count_events(events) - 1]
    if "csv" in sinks:
        counts.append(_count_lines(directory / "progress.csv") - 1)
    if set(counts) != {rows}:
        raise SystemExit(f"The files hold {counts} rows, not the {rows:,} logged.")


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(partial(file.read, 1 << 20), b""))


def _count_events(path: Path) -> int:
    count = 0
    with path.open("rb") as file:
        while head := file.read(12):
            file.read(struct.unpack_from("<Q", head)[0] + 4)
            count += 1
    return count


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), sys.argv[2] == "new", int(sys.argv[3]))))
