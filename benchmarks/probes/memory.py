"""The memory that logging adds. Arguments: a directory, a contender, bursts, and rows a burst.

It prints the megabytes of all its processes after each burst, over what it held before the open.
"""

import asyncio
import json
import sys
from pathlib import Path

import psutil

from benchmarks.checks import check_files
from benchmarks.contenders import Steptally
from benchmarks.peers import PEERS
from benchmarks.processes import resident_mb, settle
from benchmarks.workloads import TEN_FLOATS


async def main(directory: Path, name: str, bursts: int, burst_rows: int) -> list[float]:
    (kind,) = [kind for kind in (Steptally, *PEERS) if kind.name == name]
    rows, process, added_mb = TEN_FLOATS.make(burst_rows), psutil.Process(), []
    contender = kind(directory, TEN_FLOATS, list(rows[0]))
    before_mb = resident_mb(process)
    await contender.open()
    for _ in range(bursts):
        await contender.time_burst(rows)
        with_backlog_mb = resident_mb(process)
        await contender.flush()
        settle()
        added_mb.append(max(with_backlog_mb, resident_mb(process)) - before_mb)
    await contender.finish()
    check_files(directory, contender.formats, contender.logged)
    await contender.close()
    return added_mb


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])))))
