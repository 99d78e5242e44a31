"""`rows --sort -n 10` in a new process. Arguments: a directory that is not used, the run, a key."""

import io
import json
import sys
import time
from contextlib import redirect_stdout, suppress

from benchmarks.processes import status_mb
from steptally import cli


def main(run: str, key: str) -> dict[str, object]:
    sys.argv = ["steptally", "rows", run, "--sort", key, "-n", "10", "--json"]
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        cli.main()
    steps = [json.loads(line)["iter"] for line in printed.getvalue().splitlines()]
    return {"steps": steps, "peak_mb": status_mb("VmHWM"), "cpu": time.process_time()}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[2:])))
