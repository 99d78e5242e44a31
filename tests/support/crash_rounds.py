"""Seeded crash rounds. By themselves, in tests/: python -m support.crash_rounds ROUNDS [FIRST_SEED]

In each round a real program logs numbered rows while its processes are killed and its disk fails.
Then the run is opened again, and every format must hold each promised row once, in order.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from steptally import EventStorage

from support import (
    Script,
    counting,
    csv_rows,
    descendants,
    has_ended,
    json_rows,
    kill,
    series,
    series_by_format,
    wait_until,
    writer_of,
)
from support.faulty_disk import FaultyDisk

PROGRAM = """
    import json, mmap, os, random, resource, select, sys
    import numpy as np
    from steptally import EventStorage, WriteError
    from steptally.storage.client import launch

    seed, launch.WRITER_CODE = int(sys.argv[1]), sys.argv[2]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    chance = random.Random(seed)
    with open("counts", "r+b") as file:
        counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    options = dict(flush_period=chance.choice([0.002, 0.05, 1]), workers=chance.choice([1, 2]))
    padding = "x" * chance.choice([0, 0, 2000])
    storage = EventStorage("run", **options).open()
    print("open", flush=True)
    n = 0
    while not select.select([sys.stdin], [], [], 0.001)[0]:
        for _ in range(chance.choice([1, 10, 200]) if n < 6000 else 0):
            storage.stream("side").log({"n": n})
            storage.log({"n": n, "text": f'"{n}",\\n{padding}', f"late{n // 400}": 1})
            n = counts[0] = n + 1
        try:
            if os.path.exists("overload"):
                for _ in range(50):
                    array = np.zeros(12_000, ">f8")  # Python encodes it, so workers start.
                    storage.stream("bulk", ["csv"]).log({"n": counts[3], "array": array})
                    counts[3] += 1
                storage.flush_history()
            elif (roll := chance.random()) < 0.05:
                storage.put_image("image", [[0.0, 1.0]])
            elif roll < 0.15:
                storage.flush_history(durable=roll < 0.07)
                counts[1], counts[2] = n, counts[2] + 1
            elif roll < 0.17:
                with open("mark.next", "w") as file:
                    json.dump(storage.checkpoint_sync(), file)
                os.replace("mark.next", "mark")
        except WriteError:
            pass
    storage.close()
"""

ENDINGS = ("close", "close", "sigterm", "sigkill", "sigsegv", "everything")


def run_round(seed, folder):
    """Run one round in an empty folder. Return what was done in it."""
    chance = random.Random(seed)
    run, disk, done = folder / "run", FaultyDisk(folder / "disk"), Counter()
    (folder / "counts").write_bytes(bytes(32))
    program = Script(folder / "program.py", PROGRAM, seed, disk.writer_code())
    try:
        program.read_line()
        for _ in range(chance.randrange(4)):
            time.sleep(chance.random() * 0.25)
            done[harm(chance, program, disk, folder)] += 1
        time.sleep(chance.random() * 0.1)
        ending = chance.choice(ENDINGS)
        done[f"end by {ending}"] += 1
        end(chance, ending, program, disk, run)
    finally:
        disk.mend()
        program.end()
    accepted, flushed, _, bulk = read_counts(folder)
    check(folder, accepted, flushed if ending == "everything" else accepted, ending != "everything")
    done["rows"] += 2 * accepted + bulk
    return done


def read_counts(folder):
    """Rows accepted, rows flushed, flushes, and bulk rows accepted."""
    return memoryview((folder / "counts").read_bytes()).cast("q").tolist()


def harm(chance, program, disk, folder):
    victim = chance.choice(["writer", "worker", "failing call", "deadly call"])
    if victim == "writer":
        kill(writer_of(program.pid))
        return "writer killed"
    if victim == "worker":
        disk.mend()
        (folder / "overload").touch()  # Workers start only when the writer falls behind.
        worker = wait_until(lambda: descendants("worker", program.pid))[0]
        time.sleep(chance.random() * 0.4)
        kill(worker)
        (folder / "overload").unlink()
        return "worker killed"
    action = "fail" if victim == "failing call" else "die"
    disk.set(
        action, skip=chance.randrange(12), times=chance.choice([1, 5]) if action == "fail" else 1
    )
    return f"{victim} armed"


def end(chance, ending, program, disk, run):
    if ending == "everything":
        os.kill(program.pid, signal.SIGSTOP)  # Or it would start a writer that escapes the kill.
        ours = descendants("", program.pid)
        for process in ours:
            kill(process)
        program.end()
        return
    # With the caller gone, a writer's death would be the death of both: see it alive first.
    disk.mend()
    if ending == "close":
        program.tell()
        program.finish()
        return
    flushes = read_counts(run.parent)[2]
    wait_until(lambda: read_counts(run.parent)[2] > flushes + 1)
    time.sleep(chance.random() * 0.05)
    ours = descendants("", program.pid)
    os.killpg(program.pid, getattr(signal, ending.upper()))
    program.process.wait()
    wait_until(lambda: all(map(has_ended, ours)))


def check(folder, accepted, promised, must_agree):
    run = folder / "run"
    with warnings.catch_warnings():
        warnings.simplefilter("error" if must_agree else "ignore")
        EventStorage(run).open().close()
    for directory in (run, run / "side"):
        found = series_by_format(directory, "n")
        for points in found.values():
            assert points == counting(len(points))
            assert promised <= len(points) <= accepted + 1
        assert not must_agree or len({len(points) for points in found.values()}) == 1
    bulk = [int(row["n"]) for row in csv_rows(run / "bulk")]
    assert bulk == list(range(len(bulk)))
    assert not must_agree or len(bulk) >= read_counts(folder)[3]
    assert all((run / row["image"]).exists() for row in json_rows(run) if "image" in row)

    if (folder / "mark").exists():
        mark = json.loads((folder / "mark").read_text())
        EventStorage(run, resume=mark).open().close()
        assert series(run, "n") == series(run / "side", "n") == counting(mark["iter"])


def attempt(seed):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return run_round(seed, Path(folder))
        except Exception:
            print(f"seed {seed}: {traceback.format_exc()[-1500:]}", flush=True)
            return Counter(failed=1)


def main(rounds, first_seed=0):
    with ProcessPoolExecutor(2 * os.cpu_count()) as pool:  # A round mostly waits.
        done = sum(pool.map(attempt, range(first_seed, first_seed + rounds)), Counter())
    failed = done.pop("failed", 0)
    print(dict(sorted(done.items())))
    print(f"{rounds - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
