"""Times an open for each line of stdin, a directory. Argument: the source to import from."""

import sys
import time

if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    from steptally import EventStorage

    for line in sys.stdin:
        start = time.perf_counter()
        with EventStorage(line.strip(), config={"lr": 0.1}):
            elapsed = time.perf_counter() - start
        print(elapsed * 1000, flush=True)
