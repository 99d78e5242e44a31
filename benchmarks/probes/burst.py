"""The megabytes that a burst adds to all processes. Arguments: a directory, a contender, rows."""

import asyncio
import json
import sys
from pathlib import Path

import psutil

from benchmarks.checks import check_files
from benchmarks.contenders import Steptally
from benchmarks.peers import PEERS
from benchmarks.processes import descendants, resident_mb, settle
from benchmarks.workloads import TEN_FLOATS


async def main(directory: Path, name: str, burst_rows: int) -> float:
    (kind,) = [kind for kind in (Steptally, *PEERS) if kind.name == name]
    rows = TEN_FLOATS.make(burst_rows)
    contender = kind(directory, TEN_FLOATS, list(rows[0]))
    before_mb = _all_mb()
    await contender.open()
    await contender.time_burst(rows)
    with_backlog_mb = _all_mb()
    await contender.flush()
    settle()
    added_mb = max(with_backlog_mb, _all_mb()) - before_mb
    await contender.finish()
    check_files(directory, contender.formats, contender.logged)
    await contender.close()
    return added_mb


def _all_mb() -> float:
    return resident_mb([psutil.Process(), *descendants()])


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])))))
