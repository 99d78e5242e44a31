"""Inject this many faults: python -m simulation [--mirror] FAULTS [FIRST_SEED], in tests/."""

import os
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from simulation import mirrors, world

FAULTS_A_SEED = 25


def attempt(simulate, seed):
    try:
        return simulate(seed, FAULTS_A_SEED)
    except AssertionError:
        print(traceback.format_exc()[-6000:], flush=True)
        return Counter({"failed seeds": 1})


def main(simulate, faults, first_seed=0):
    seeds = range(first_seed, first_seed - faults // -FAULTS_A_SEED)
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        done = sum(pool.map(partial(attempt, simulate), seeds, chunksize=8), Counter())
    checks, failed = done.pop("promises checked", 0), done.pop("failed seeds", 0)
    print(dict(sorted(done.items())))
    print(f"{done.total():,} faults, {checks:,} checks; {failed} of {len(seeds):,} seeds failed")
    return bool(failed)


if __name__ == "__main__":
    numbers = [int(argument) for argument in sys.argv[1:] if argument != "--mirror"]
    sys.exit(main((mirrors if "--mirror" in sys.argv else world).simulate, *numbers))
