"""One look at a folder of runs in a new process: CPU seconds, peak MB, and each run's extremes.

Arguments: a directory that is not used, the folder, and the way to look. Nobody pays for an import.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.processes import status_mb
from steptally.analysis.curves import thin
from steptally.analysis.panels import Plot
from steptally.analysis.selection import choose_parts, open_runs
from steptally.reading import segments  # noqa: F401

KEY = "metric_5"
PIXELS = 1000

Extremes = Iterator[list[float]]


def curves(folder: Path) -> Extremes:
    """Do what `steptally plot --key` does, up to the drawing."""
    parts, _ = choose_parts(open_runs([folder], None), [KEY], None)
    plot = Plot(parts, [], {}, "mean", smooth=0, log=False, last_run=False, by_shard=False)
    for curve in plot.panels([KEY])[KEY, None]:
        _, values = thin(curve.steps, curve.smoothed, PIXELS)
        yield [values.min(), values.max()]


def keys(folder: Path) -> Extremes:
    return ([len(run.metrics())] for run in open_runs([folder], None))


def with_polars(folder: Path, way: str) -> Extremes:
    values = polars.col(KEY)
    for run in sorted(folder.iterdir(), key=lambda run: int(run.name)):
        rows = polars.scan_ndjson(sorted(run.glob("history.json")) or [*run.glob("rank*/*.json")])
        if way == "polars all":
            every = polars.all()
            figures = {"count": every.count(), "last": every.last(), "max": every.max()}
            rows.select(figure.name.suffix(name) for name, figure in figures.items()).collect()
            continue
        rows = rows.select("iter", KEY)
        if way == "polars shards":
            rows = rows.group_by("iter").agg(values.mean())
        found = rows.collect()[KEY]  # polars is spared the thinning.
        yield [found.min(), found.max()]


def main(folder: Path, way: str) -> dict[str, object]:
    look = {"curves": curves, "keys": keys}.get(way)
    start = time.process_time()
    extremes = list(look(folder) if look else with_polars(folder, way))
    return {"cpu": time.process_time() - start, "peak_mb": status_mb("VmHWM"), "extremes": extremes}


if __name__ == "__main__":
    if sys.argv[3].startswith("polars"):
        import polars
    print(json.dumps(main(Path(sys.argv[2]), sys.argv[3])))
