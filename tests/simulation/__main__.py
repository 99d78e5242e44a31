"""Inject at least this many faults: python -m simulation FAULTS [FIRST_SEED], in tests/."""

import os
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from simulation.world import simulate

FAULTS_A_SEED = 25


def attempt(seed):
    try:
        return simulate(seed, FAULTS_A_SEED)
    except AssertionError:
        print(traceback.format_exc()[-6000:], flush=True)
        return Counter({"failed seeds": 1})


def main(faults, first_seed=0):
    seeds = range(first_seed, first_seed - faults // -FAULTS_A_SEED)
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        done = sum(pool.map(attempt, seeds, chunksize=8), Counter())
    checks, failed = done.pop("promises checked", 0), done.pop("failed seeds", 0)
    print(dict(sorted(done.items())))
    print(f"{done.total():,} faults, {checks:,} checks; {failed} of {len(seeds):,} seeds failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
