"""The call and the rate of ten floats on the twin. Arguments: a directory, and the scale."""

import asyncio
import sys
from pathlib import Path

import steptally
from benchmarks.harness import Bench
from benchmarks.pairs import compare_calls, compare_rates
from benchmarks.sections import calls, throughput


async def main(directory: Path, scale: float) -> str:
    if steptally.COMPILED:
        raise SystemExit("The compiled core is in use. Set STEPTALLY_PURE_PYTHON=1.")
    bench = Bench(directory, rounds=1, scale=scale)
    await compare_calls(bench, calls.TEN_FLOATS, calls.CALLS)
    await compare_rates(bench, throughput.THREE_FORMATS, throughput.RATES, throughput.CPU)
    return bench.results.to_json()


if __name__ == "__main__":
    print(asyncio.run(main(Path(sys.argv[1]), float(sys.argv[2]))))
