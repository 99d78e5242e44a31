"""One read in a new process: seconds, CPU seconds, added MB and the result's MB.

Arguments: a directory that is not used, the run, and the way to read it.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas  # noqa: F401  Nobody pays for an import.
import polars

from benchmarks.processes import status_mb
from steptally import open_run

KEY = "metric_5"
WAYS = {
    "polars": lambda run: polars.read_ndjson(run / "history.json"),
    "series": lambda run: open_run(run).series(KEY),
    "to_polars": lambda run: open_run(run).to_polars(),
    "to_pandas": lambda run: open_run(run).to_pandas(),
}


def main(run: Path, way: str) -> dict[str, float]:
    before_mb, start, cpu_start = status_mb("VmRSS"), time.perf_counter(), time.process_time()
    result = WAYS[way](run)
    figures = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu_start}
    figures["added_mb"] = status_mb("VmHWM") - before_mb
    values = np.array(result[1] if way == "series" else result[KEY])
    figures["table_mb"] = 8 * np.prod(getattr(result, "shape", 0)) / 1e6
    return figures | {"checksum": int(values.view(np.uint64).sum())}


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[2]), sys.argv[3])))
