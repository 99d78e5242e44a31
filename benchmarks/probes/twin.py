"""One round of `calls` and `throughput` on the twin. Arguments: a directory, and the scale."""

import asyncio
import sys
from pathlib import Path

import steptally
from benchmarks.harness import Bench
from benchmarks.sections import calls, throughput


async def main(directory: Path, scale: float) -> str:
    if steptally.COMPILED:
        raise SystemExit("The compiled core is in use. Set STEPTALLY_PURE_PYTHON=1.")
    bench = Bench(directory, rounds=1, scale=scale)
    await calls.run(bench)
    await throughput.run(bench)
    return bench.results.to_json()


if __name__ == "__main__":
    print(asyncio.run(main(Path(sys.argv[1]), float(sys.argv[2]))))
