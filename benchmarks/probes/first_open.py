"""First open, second open and idling. Arguments: a directory, and the seconds to idle."""

import json
import sys
import time
from pathlib import Path

from benchmarks.processes import ChildrenCpu, find_writer


def main(directory: Path, idle_s: float) -> dict[str, float]:
    from steptally import EventStorage

    if "numpy" in sys.modules:
        raise SystemExit("Importing steptally loaded numpy.")
    imported = time.perf_counter()
    first = EventStorage(directory / "first").open()
    opened = time.perf_counter()
    first.log({"loss": 1.0})
    first.close()
    writer = find_writer()

    with EventStorage(directory / "second") as second:
        if find_writer() != writer:
            raise SystemExit("A later open started a process.")
        second.log({"loss": 1.0})
        second.flush_history()
        children = ChildrenCpu()
        cpu_start = time.process_time()
        time.sleep(idle_s)
        cpu_s = time.process_time() - cpu_start + children.lap()
        return {
            "first_open_ms": (opened - imported) * 1000,
            "idle_cpu_percent": cpu_s / idle_s * 100,
            "idle_writer_mb": writer.memory_info().rss / 1e6,
        }


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), float(sys.argv[2]))))
