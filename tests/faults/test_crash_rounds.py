"""A short run of the crash rounds, and a fault at each disk operation in turn.

These use real processes. `make test-crashes` takes every operation, and `make test-slow` a few.
"""

import json
import os
import shutil
from contextlib import suppress

import pytest

from steptally import EventStorage, WriteError
from steptally.storage.client import launch

from support import counting, json_rows, series, series_by_format
from support.crash_rounds import run_round

EVERY = 1 if os.environ.get("STEPTALLY_TEST_EVERY_OPERATION") else 61


@pytest.mark.parametrize("seed", range(4))
def test_a_crash_round(tmp_path, seed):
    assert run_round(seed, tmp_path)["rows"] > 0


def prepare(run):
    """Leave steps 0 to 7 in a root and a stream, and return a mark made after step 3."""
    with EventStorage(run) as storage:
        for n in range(8):
            storage.stream("side").log({"n": n})
            storage.log({"n": n})
            if n == 3:
                mark = storage.checkpoint_sync()
        storage.put_image("image", [[0.0]], step=7)
        storage.log({"late": 1}, step=0)
    return mark


def retrying(call):
    with suppress(WriteError):
        return call()
    return call()


def resume_and_go_on(run, resume):
    """Use every kind of disk operation: a rewind, a CSV rewrite, media, a new stream, a close."""
    storage = retrying(lambda: EventStorage(run, resume=resume, config={"a": 1}).open())
    for n in (4, 5):
        storage.put_image("image", [[1.0]])
        storage.stream("side").log({"n": n})
        storage.stream("new", sinks=["jsonl"]).log({"n": n})
        storage.log({"n": n, f"late{n}": 1})
        retrying(storage.checkpoint_sync)
    with suppress(WriteError):
        storage.close()
    storage.flush_history()


def check(run, disk):
    disk.mend()
    EventStorage(run).open().close()
    assert series(run, "n") == series(run / "side", "n") == counting(6)
    assert [row["n"] for row in json_rows(run / "new")] == [4, 5]
    images = [run / row["image"] for row in json_rows(run) if "image" in row]
    assert sorted(images) == sorted((run / "image").glob("*.png"))
    assert len(images) == 2
    aside = json_rows(run / ".steptally/rewound/0001")
    assert [row["n"] for row in aside if "n" in row] == [4, 5, 6, 7]


def each_operation(tmp_path, disk, by_mark):
    """Yield a fresh copy of a run, what to resume from, and the operations to let pass."""
    template, run = tmp_path / "template", tmp_path / "run"
    mark = prepare(template)
    resume = mark if by_mark else 4
    shutil.copytree(template, run)
    disk.set("count")
    resume_and_go_on(run, resume)
    for skip in range(by_mark, len(disk.calls()), EVERY):
        shutil.rmtree(run)
        shutil.copytree(template, run)
        print("operations that pass:", skip)
        yield run, resume, skip


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("action", ["fail", "die"])
@pytest.mark.parametrize("by_mark", [True, False])
def test_each_operation_fails_or_kills_the_writer(tmp_path, disk, action, by_mark):
    for run, resume, skip in each_operation(tmp_path, disk, by_mark):
        disk.set(action, skip=skip, times=1)
        resume_and_go_on(run, resume)
        check(run, disk)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("by_mark", [True, False])
def test_both_die_at_each_operation_of_a_rewind(tmp_path, disk, script, by_mark):
    code = """
        import json, sys
        from steptally import EventStorage
        from steptally.storage.client import launch

        launch.WRITER_CODE = sys.argv[2]
        EventStorage("run", resume=json.loads(sys.argv[1])).open()
    """
    for run, resume, skip in each_operation(tmp_path, disk, by_mark):
        disk.set("die_with_caller", skip=skip, times=1)
        program = script(code, json.dumps(resume), launch.WRITER_CODE)
        program.finish(status=None)
        disk.mend()
        EventStorage(run).open().close()
        # The rewind has happened in every file, or in none.
        assert series(run, "n") == series(run / "side", "n")
        assert series(run, "n") in (counting(4), counting(8))
        resume_and_go_on(run, resume)
        check(run, disk)
        assert len(series_by_format(run, "late")["csv"]) == (not by_mark)
        if program.process.returncode == 0:
            break
