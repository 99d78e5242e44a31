"""The import, and the first open. Arguments: a directory, and the folder that holds the package.

Run it by its path. It imports nothing beforehand, since steptally would get that for free.
"""

import sys
from time import perf_counter


def main(directory: str, source: str) -> list[float]:
    sys.path.insert(0, source)
    start = perf_counter()
    from steptally import EventStorage

    imported = perf_counter()
    storage = EventStorage(directory).open()
    opened = perf_counter()
    storage.close()
    if not str(sys.modules["steptally"].__file__).startswith(source):
        raise SystemExit(f"steptally was not imported from {source}.")
    return [(imported - start) * 1000, (opened - start) * 1000]


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
