"""One query of a stream of rollouts in a new process: CPU seconds, peak MB, and the rows' steps.

Arguments: a directory that is not used, the stream, and the way. Nobody pays for an import.
"""

import heapq
import json
import sys
import time
from pathlib import Path

import orjson

from benchmarks.processes import status_mb
from steptally.analysis.rows import Query, find_rows
from steptally.reading import lookup  # noqa: F401
from steptally.reading.reader import open_reader

STEP, TEXT = 1, "final answer is unknown"
QUERIES = {
    "step": Query(where=[f"_root_iter={STEP}"]),
    "lowest": Query(sort="reward", limit=10),
    "text": Query(where=[f"messages~{TEXT}"]),
}


def scan(path: Path) -> dict[str, list[int]]:
    with path.open("rb", buffering=1 << 20) as file:
        rows = [(row["reward"], row["iter"], row["_root_iter"]) for row in map(orjson.loads, file)]
    return {
        "step": [number for _, number, step in rows if step == STEP],
        "lowest": [number for _, number, _ in heapq.nsmallest(10, rows)],
    }


def with_duckdb(path: Path) -> list[int]:
    """It is told the columns, so that it neither samples the file nor converts the arrays."""
    options = {"threads": 1, "autoinstall_known_extensions": False}
    rows = "read_ndjson($path, columns = {iter: 'BIGINT', messages: 'VARCHAR'})"
    query = f"SELECT iter FROM {rows} WHERE contains(lower(messages), $text)"
    found = duckdb.connect(config=options).execute(query, {"path": str(path), "text": TEXT})
    return [number for (number,) in found.fetchall()]


def main(stream: Path, way: str) -> dict[str, object]:
    start = time.process_time()
    if way in QUERIES:
        found = [row["iter"] for row in find_rows(open_reader(stream), QUERIES[way], [])]
    else:
        found = {"scan": scan, "duckdb": with_duckdb}[way](stream / "history.json")
    return {"cpu": time.process_time() - start, "peak_mb": status_mb("VmHWM"), "found": found}


if __name__ == "__main__":
    if sys.argv[3] == "duckdb":
        import duckdb
    print(json.dumps(main(Path(sys.argv[2]), sys.argv[3])))
