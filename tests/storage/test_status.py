"""What a run says of itself: how each attempt ended, what made it, and how far it got."""

import asyncio
import json
import math
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import anyio
import numpy as np
import psutil
import pytest

from steptally import EventStorage, WriteError, open_run
from steptally.reading.status import SILENCE_S, read_status
from steptally.schema.pulse import read_pulse

from support import (
    contents,
    counting,
    has_ended,
    kill,
    series,
    wait_until,
    writer_of,
    writer_paused,
)

HANGS = """
    import sys
    from steptally import EventStorage

    storage = EventStorage("run", flush_period=0.05, monitor=True).open()
    for step in range(5):
        storage.log({"loss": step})
    storage.flush_history()
    print("logged", flush=True)
    sys.stdin.readline()
"""
OPENS = "storage = EventStorage('run').open(); storage.log({'a': 1})"
SHAPES = {
    "with": "with EventStorage('run') as storage:\n    {}",
    "never closed": OPENS + "\n{}",
    "finally": OPENS + "\ntry:\n    {}\nfinally:\n    storage.close()",
}
ENDINGS = {
    "pass": ("finished", None),
    "raise MemoryError('out of memory')": ("failed", "MemoryError: out of memory"),
    "os.kill(os.getpid(), 2); time.sleep(60)": ("interrupted", "KeyboardInterrupt: "),
    "sys.exit(0)": ("finished", None),
    "raise SystemExit(3)": ("failed", "SystemExit: 3"),
}
EXIT_CODES = dict(zip(ENDINGS, (0, 1, -signal.SIGINT, 0, 3), strict=True))
IMPORTS = "import atexit, os, sys, threading, time\nfrom steptally import EventStorage\n"


def ending(run):
    opened = open_run(run)
    error = opened.attempts[-1]["error"]
    return opened.status, error and f"{error['type']}: {error['message']}"


def rewrite_pulse(run, **changes):
    pulse = replace(read_pulse(run), **changes)
    (run / ".steptally/pulse").write_bytes(pulse.to_bytes())


def git(directory, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout


# Endings.


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (SHAPES["with"], ("failed", "StopIteration: ")),
        (SHAPES["never closed"], ("failed", "StopIteration: ")),
        (OPENS + "\ntry:\n    {}\nexcept StopIteration:\n    storage.close()", ("finished", None)),
    ],
)
def test_running_out_of_data_is_a_failure_unless_it_is_handled(tmp_path, run, shape, expected):
    program = IMPORTS + shape.replace("{}", "next(iter([]))")
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert ending(run) == expected


def test_an_error_is_stored_without_its_secrets(run):
    command = ["upload", "--api-key", "made-up", "https://me:made-up@host.invalid"]
    with pytest.raises(subprocess.CalledProcessError), EventStorage(run):
        raise subprocess.CalledProcessError(1, command)
    assert not [path for path in run.rglob("*") if path.is_file() and b"made-" in path.read_bytes()]
    assert "['upload', '--api-key', '***', 'https://me:***@host.invalid']" in ending(run)[1]


@pytest.mark.slow
@pytest.mark.parametrize("last_line", ENDINGS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_program_ends(script, run, shape, last_line):
    script(IMPORTS + SHAPES[shape].replace("{}", last_line)).finish(EXIT_CODES[last_line])
    assert ending(run) == ENDINGS[last_line]
    (attempt,) = open_run(run).attempts
    assert attempt["started"] < attempt["ended"] < time.time()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (f"def main():\n    {OPENS}\n    return 2\nsys.exit(main())", ("failed", "SystemExit: 2")),
        (f"{OPENS}\ntry: sys.exit(2)\nexcept SystemExit: pass", ("finished", None)),
        (f"{OPENS}\natexit.register(storage.close)\n[][0]", ("failed", "IndexError")),
        (f"try: 1 / 0\nexcept Exception:\n    {OPENS}\n    storage.close()", ("finished", None)),
        (f"{OPENS}\ntry: 1 / 0\nexcept Exception: pass\nstorage.close()", ("finished", None)),
        (f"{OPENS}\ntry: [][0]\nexcept Exception: storage.close()", ("failed", "IndexError")),
        (f"{OPENS}\ntry: next(iter(()))\nexcept Exception: storage.close()", ("finished", None)),
        (
            f"import code\n{OPENS}\ncode.InteractiveConsole().push('a_typo')\nsys.exit()",
            ("finished", None),
        ),
    ],
    ids=[
        *("sys.exit(main())", "a caught exit", "closed at exit", "opened in a retry"),
        *("a handled error", "closed for an error", "the data ran out", "a notebook's old error"),
    ],
)
def test_only_what_ended_it_counts(script, run, code, expected):
    script(IMPORTS + code).finish(None)
    status, error = ending(run)
    assert status == expected[0]
    assert error is None if expected[1] is None else error.startswith(expected[1])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_children_that_never_close(script, run, method):
    script(f"""
        import multiprocessing, sys, threading, time
        from steptally import EventStorage

        def child(shard):
            EventStorage("run", shard=shard).open().log({{"a": 1}})
            if shard == "threads":
                threading.Thread(target=time.sleep, args=(0.2,)).start()
            if shard != "well":
                sys.exit(3) if shard == "exits" else [][0]

        if __name__ == "__main__":
            multiprocessing.set_start_method({method!r})
            for shard in ("well", "raises", "exits", "threads"):
                process = multiprocessing.Process(target=child, args=[shard])
                process.start()
                process.join()
    """).finish()
    found = {attempt["shard"]: attempt["status"] for attempt in open_run(run).attempts}
    assert found == {"well": "finished", "raises": "failed", "exits": "failed", "threads": "failed"}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancellation_interrupts(run, backend):
    async def main():
        with anyio.CancelScope() as scope:
            async with EventStorage(run):
                scope.cancel()
                await anyio.sleep_forever()

    anyio.run(main, backend=backend)
    assert open_run(run).status == "interrupted"


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        ([asyncio.CancelledError(), KeyboardInterrupt()], ("interrupted", "CancelledError: ")),
        ([SystemExit(0), ExceptionGroup("", [OSError("x")])], ("failed", "OSError: x")),
        ([SystemExit(0)], ("finished", None)),
    ],
)
def test_a_group_is_as_bad_as_its_worst(run, inner, expected):
    with pytest.raises(BaseExceptionGroup), EventStorage(run):
        raise BaseExceptionGroup("several", inner)
    assert ending(run) == expected


def test_an_exit_does_not_bring_back_an_error_that_the_program_hid(run):
    with pytest.raises(SystemExit), EventStorage(run):
        try:
            raise OSError("private")
        except OSError:
            raise SystemExit(1) from None
    assert ending(run) == ("failed", "SystemExit: 1")
    assert "private" not in repr(contents(run)).replace(str(run), "")


@pytest.mark.parametrize("writer", ["process", "thread"])
def test_an_error_is_kept_with_its_traceback_however_it_prints(run, writer):
    class UnprintableError(Exception):
        def __str__(self):
            raise RuntimeError

    for error in (UnprintableError(), ValueError("\udc80" + "x" * 1_000_000)):
        with pytest.raises(type(error)), EventStorage(run, writer=writer):
            raise error
    first, second = (attempt["error"] for attempt in open_run(run).attempts)
    assert (first["type"], second["type"]) == ("UnprintableError", "ValueError")
    assert "    raise error\n" in first["traceback"]
    assert (run / ".steptally/attempts.jsonl").stat().st_size < 100_000


def test_an_error_in_a_streams_block_does_not_end_the_run(run):
    with EventStorage(run) as storage:
        with pytest.raises(OSError, match="x"), storage.stream("eval") as stream:
            stream.log({"a": 1})
            raise OSError("x")
        assert open_run(run).status == "running"
    assert open_run(run).status == open_run(run).stream("eval").status == "finished"
    assert open_run(run / "eval").status == open_run(run / "progress.csv").status == "finished"


@pytest.mark.parametrize("restarts", [False, True], ids=["first writer", "restarted writer"])
@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_the_writer_says_that_its_trainer_was_killed(script, run, sent, restarts):
    program = script(HANGS)
    program.read_line()
    if restarts:
        kill(writer_of(program.pid))
        killed_at = time.time()
        wait_until(lambda: read_pulse(run).time > killed_at)
    writer = writer_of(program.pid)
    assert open_run(run).status == "running"
    program.process.send_signal(sent)
    wait_until(lambda: has_ended(writer))
    (attempt,) = open_run(run).attempts
    assert (attempt["status"], attempt["error"], read_status(run).step) == ("killed", None, 4)
    assert attempt["ended"] > attempt["started"]


def kill_both(program):
    writer = writer_of(program.pid)
    writer.suspend()
    kill(psutil.Process(program.pid))  # It stays a zombie.
    kill(writer)


def test_killing_both_shows_at_once_and_stays(script, run):
    program = script(HANGS)
    program.read_line()
    kill_both(program)
    before = contents(run)
    assert open_run(run).status == "killed"
    assert contents(run) == before
    program.process.wait()
    with EventStorage(run):
        assert [attempt["status"] for attempt in open_run(run).attempts] == ["killed", "running"]
    assert [attempt["ended"] is None for attempt in open_run(run).attempts] == [True, False]


def test_a_pid_that_is_used_again_is_not_the_trainer(script, run):
    program = script(HANGS)
    program.read_line()
    kill_both(program)
    machine, _, start = read_pulse(run).process
    rewrite_pulse(run, process=[machine, os.getpid(), start])
    assert open_run(run).status == "killed"


@pytest.mark.parametrize("where", ["another machine", "a copy"])
def test_from_elsewhere_the_pulses_age_decides(script, run, tmp_path, where):
    program = script(HANGS)
    program.read_line()
    if where == "a copy":  # Its trainer lives, and that says nothing of the copy.
        with writer_paused(program.pid):
            run = shutil.copytree(run, tmp_path / "copy")
    else:
        kill_both(program)
        rewrite_pulse(run, process=["another", *read_pulse(run).process[1:]])
    assert open_run(run).status == "running"
    rewrite_pulse(run, time=time.time() - SILENCE_S)
    assert open_run(run).status == "killed"


@pytest.mark.slow
def test_a_hung_run_is_running_and_its_last_row_grows_old(script, run):
    script(HANGS).read_line()
    last = wait_until(lambda: (rows := list(open_run(run).rows()))[4:] and rows[-1]["_time"])
    wait_until(lambda: read_pulse(run).time > last + 5)  # An idle beat, past many health rows.
    line = read_status(run)
    assert (line.status, line.step, line.last_row_time) == ("running", 4, last)
    assert max(row["_time"] for row in open_run(run).stream("_health").rows()) > last + 1


def test_a_sharded_run_has_its_shards_worst(run):
    with EventStorage(run, shard=0) as first:
        first.log({"a": 1}, step=7)
    with EventStorage(run, shard=1):
        assert open_run(run).status == "running"
        with pytest.raises(OSError, match="x"), EventStorage(run, shard=2) as third:
            third.log({"a": math.nan}, step=3)
            raise OSError("x")
        line = read_status(run)
    assert (line.status, line.shard, line.error["type"]) == ("failed", "rank2", "OSError")
    assert (line.step, line.nonfinite["step"]) == (7, 3)
    assert open_run(run).shard("rank0").status == "finished"


# A disk in trouble.


@pytest.mark.parametrize("name", ["attempts.jsonl", "pulse"])
def test_a_record_that_cannot_be_written_costs_no_row(run, disk, name):
    disk.set("fail", path=f"/{name}", operations=["write"])
    with EventStorage(run) as storage:
        storage.log({"a": 0})
        storage.flush_history(durable=True)
    assert series(run, "a") == counting(1)
    assert open_run(run).status == "finished"


def test_a_stalled_pulse_holds_up_no_flush(run, disk):
    with EventStorage(run) as storage:
        disk.set("stall", path="/pulse")
        storage.log({"a": 0})
        wait_until(disk.calls)
        storage.log({"a": 1})
        storage.flush_history(durable=True)
        disk.mend()
    assert (open_run(run).status, read_status(run).step) == ("finished", 1)


def test_a_run_has_not_finished_until_its_rows_are_written(run, disk):
    storage = EventStorage(run).open()
    disk.set("fail", path="history.json", operations=["write"])
    storage.log({"a": 0})
    with pytest.raises(WriteError):
        storage.close()
    wait_until(lambda: open_run(run).status == "failed")
    assert "No space left" in ending(run)[1]
    disk.mend()
    storage.flush_history()
    wait_until(lambda: ending(run) == ("finished", None))


def test_a_torn_line_costs_only_itself(run):
    for _ in range(2):
        with pytest.raises(OSError, match="x"), EventStorage(run):
            raise OSError("x")
        with (run / ".steptally/attempts.jsonl").open("ab") as file:
            file.write(b'[]\n7\n{"id": "x", "status": "finished", "error": 1}\n{"id": "to')
    assert [attempt["error"]["type"] for attempt in open_run(run).attempts] == ["OSError"] * 2


def test_the_record_follows_its_directory(run, tmp_path, warned):
    with EventStorage(run) as storage:
        moved = run.rename(tmp_path / "moved")
        with pytest.raises(OSError, match="x"), EventStorage(run):
            raise OSError("x")
        with EventStorage(tmp_path / "deleted") as other:
            with writer_paused():
                shutil.rmtree(tmp_path / "deleted")
            other.log({"a": 1})
        storage.log({"a": 1})
    for path, status in ((moved, "finished"), (run, "failed"), (tmp_path / "deleted", "finished")):
        assert [attempt["status"] for attempt in open_run(path).attempts] == [status]


# What made it.

SHORT = "from steptally import EventStorage\nEventStorage('run', {}).open().close()"


def test_even_a_short_run_has_its_commit(script, run, tmp_path):
    (tmp_path / "model.py").write_text("")
    for command in (["init"], ["add", "model.py"], ["commit", "-m", "first"]):
        git(tmp_path, *command)
    arguments, secret = ["--lr", "0.1", "--api-key", "hunter2"], {"IN_THE_ENVIRONMENT": "hunter2"}
    program = script(SHORT.format(""), *arguments, env=secret)
    program.finish()
    (tmp_path / "model.py").write_text("changed")
    script(SHORT.format("")).finish()
    clean, dirty = open_run(run).attempts
    assert " ".join(clean) == "status started ended error host pid argv python git_commit git_dirty"
    assert (clean["host"], clean["pid"]) == (socket.gethostname(), program.pid)
    assert (clean["argv"][1:4], clean["python"]) == (arguments[:3], platform.python_version())
    assert clean["git_commit"] == dirty["git_commit"] == git(tmp_path, "rev-parse", "HEAD").strip()
    assert (clean["git_dirty"], dirty["git_dirty"]) == (False, True)
    assert "hunter2" not in repr(contents(run))


@pytest.mark.slow
@pytest.mark.parametrize("git_is", ["missing", "hanging", "not to be asked"])
def test_git_is_not_needed(script, run, tmp_path, git_is):
    (tmp_path / "bin").mkdir()
    asked = tmp_path / "asked"
    if git_is != "missing":
        waits = f"while [ -e {asked} ]; do /bin/sleep 0.05; done"
        (tmp_path / "bin/git").write_text(f"#!/bin/sh\n: > {asked}\n{waits}\n")
        (tmp_path / "bin/git").chmod(0o755)
    option = f"provenance={git_is != 'not to be asked'}"
    script(SHORT.format(option), env={"PATH": str(tmp_path / "bin")}).finish()
    was_asked = asked.exists()
    asked.unlink(missing_ok=True)
    (attempt,) = open_run(run).attempts
    assert (attempt["status"], attempt.get("git_commit")) == ("finished", None)
    assert was_asked == (git_is == "hanging")
    if git_is == "not to be asked":
        assert " ".join(attempt) == "status started ended error"
        assert sys.version.split()[0] not in (run / ".steptally/attempts.jsonl").read_text()


# How far it got.


def nonfinite(run):
    found = read_status(run).nonfinite
    return found and (found["stream"], found["key"], found["step"])


@pytest.mark.parametrize("sinks", [(), "tensorboard", ("jsonl", "csv")], ids=str)
@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"ok": 1e308, "too": 1e308, "loss": math.nan, "next": math.inf}, "loss"),
        ({"note": "nan", "eval": {"none": None, "acc": -math.inf}}, "eval/acc"),
        ({"scores": [1.0, math.nan]}, "scores/1"),
        ({"grid": np.array([[1, 2], [np.inf, 4]], np.float32)}, "grid/1/0"),
        ({"half": np.float16("inf")}, "half"),
    ],
)
def test_the_first_key_that_went_non_finite(run, sinks, row, key):
    with EventStorage(run, sinks=sinks) as storage:
        storage.log({"loss": 1.0, "note": None})
        storage.put_histogram("counted apart", [math.nan])
        storage.summary["not a row"] = math.nan
        storage.log(row)
        storage.log({"later": math.nan})
    assert nonfinite(run) == (None, key, 1)


def test_it_outlasts_a_reopen_but_not_a_rewind(run):
    with EventStorage(run) as storage:
        storage.log_batch({"loss": np.ones(3)})
        mark = storage.checkpoint_sync()
        storage.log_batch({"loss": np.array([1, np.nan, np.inf, 1])})
    for resume, step, found in (
        (None, 6, (None, "loss", 4)),
        (5, 4, (None, "loss", 4)),
        (mark, 2, None),
    ):
        with EventStorage(run, resume=resume):
            assert (read_status(run).step, nonfinite(run)) == (step, found)
    with EventStorage(run) as storage:
        storage.stream("episodes").log({"return": math.inf}, step=100)
    assert nonfinite(run) == ("episodes", "return", 100)
    EventStorage(run, resume=3).open().close()
    assert nonfinite(run) is None


def test_the_rate_is_recent_and_falls_to_zero(tmp_path):
    def rate_after(name, points):
        with EventStorage(tmp_path / name) as storage:
            for age_s, step in points:
                storage._own_stream.log_at(now - age_s, {"a": 1}, step)
                storage.flush_history()
        return read_status(tmp_path / name).steps_per_second

    now = time.time() + 60  # However long this test takes.
    slowed = [(300, 0), (200, 10**6), *((age, 10**6 + 2 * (100 - age)) for age in range(90, 0, -5))]
    assert rate_after("slowed", slowed) == pytest.approx(2)
    assert rate_after("slow", [(1300, 0), (700, 1), (100, 2)]) == pytest.approx(1 / 600)
    assert rate_after("stopped", [(1001, 0), (1000, 50)]) == 0
    assert rate_after("one row", [(0, 5)]) is None


def test_flushes_do_not_write_the_pulse(run, disk):
    with EventStorage(run) as storage:
        disk.set("count", path="/pulse", operations=["write"])
        started = time.monotonic()
        for step in range(200):
            storage.log({"a": step})
            storage.flush_history()
        assert len(disk.calls()) <= time.monotonic() - started + 1
    assert json.loads((run / ".steptally/pulse").read_text().splitlines()[0])["step"] == 199
