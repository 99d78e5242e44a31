"""The writer's peak growth in MB. Arguments: a directory, columns, keys in a row, and rows.

The queue's pages are shared memory, and left out.
"""

import sys
import time
from pathlib import Path

from benchmarks.processes import find_writer
from steptally import EventStorage


def main(directory: Path, columns: int, keys: int, rows: int) -> float:
    def private_mb() -> float:
        memory = writer.memory_info()
        return (memory.rss - memory.shared) / 1e6

    with EventStorage(directory, workers=0) as storage:
        writer = find_writer()
        peak_mb = before_mb = private_mb()
        writer.suspend()  # So that it finds the whole backlog at once.
        storage.log({f"key{index}": 1 / 3 for index in range(columns)})
        row = {f"key{index}": 1 / 3 for index in range(keys)}
        for _ in range(rows):
            storage.log(row)
        writer.resume()
        while storage.stats().pending_bytes:
            peak_mb = max(peak_mb, private_mb())
            time.sleep(0.0005)
    return peak_mb - before_mb


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), *map(int, sys.argv[2:])))
