"""The caller, the writer, a worker, or all of them, die."""

import os
import signal

import numpy as np
import pytest

from steptally import EventStorage, StorageBusyError, WriteError
from steptally.storage.client import launch

from support import (
    counting,
    csv_rows,
    descendants,
    has_ended,
    json_rows,
    kill,
    series,
    wait_until,
    writer_of,
)
from support.user_sinks import Steps

LOGS_THEN_WAITS = """
    import ctypes, os, resource, sys
    from steptally import EventStorage

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    storage = EventStorage("run", flush_period=1000, workers=2).open()
    forks = {"python": os.fork, "c": ctypes.PyDLL(None).fork}
    if sys.argv[1] in forks and forks[sys.argv[1]]() == 0:
        sys.stdin.read()
        os._exit(0)
    for n in range(20_000):
        storage.log({"n": n, "padding": "x" * 100})
    storage.stream("side").log({"n": 0})
    print("logged", flush=True)
    if sys.argv[1] == "segfault":
        sys.stdin.readline()
        ctypes.string_at(0)
    while True:
        pass
"""


@pytest.mark.parametrize(
    ("how", "send", "number"),
    [
        ("alone", os.kill, signal.SIGTERM),
        ("alone", os.killpg, signal.SIGTERM),
        ("alone", os.killpg, signal.SIGKILL),
        ("python", os.kill, signal.SIGKILL),
        ("c", os.kill, signal.SIGKILL),
        ("segfault", None, signal.SIGSEGV),
        ("everyone", os.kill, signal.SIGTERM),
    ],
)
def test_the_caller_dies(script, run, how, send, number):
    program = script(LOGS_THEN_WAITS, how)
    program.read_line()
    ours = [writer_of(program.pid), *descendants("worker", program.pid)]
    for process in ours if how == "everyone" else ():
        process.send_signal(number)
    send(program.pid, number) if send else program.tell()
    assert program.process.wait() == -number
    wait_until(lambda: all(map(has_ended, ours)))
    assert series(run, "n") == counting(20_000)
    assert series(run / "side", "n") == counting(1)
    if how == "python":  # The child is still alive, and must not hold the directory.
        EventStorage(run).open().close()


@pytest.mark.slow
def test_an_open_waits_for_the_writer_that_is_still_draining(script, run):
    program = script(LOGS_THEN_WAITS, "alone")
    program.read_line()
    writer = writer_of(program.pid)
    writer.suspend()
    try:
        program.end()
        with pytest.raises(StorageBusyError, match="still being written"):
            EventStorage(run, stall_timeout=2).open()
    finally:
        writer.resume()
    with EventStorage(run) as storage:
        assert storage.iter == 20_000


@pytest.mark.slow
def test_the_writer_dies_again_and_again(run, own_writer):
    with EventStorage(run, flush_period=0.001) as storage:
        for round_number in range(12):
            for _ in range(500):
                storage.log({"n": storage.iter, f"late{round_number}": 1})
                storage.stream("side").log({"n": storage.iter - 1})
            kill(writer_of())
            storage.flush_history()
    assert series(run, "n") == series(run / "side", "n") == counting(6000)
    assert len(list(run.glob("*tfevents*"))) == 1


def test_close_copes_with_a_dead_writer_and_the_directory_stays_claimed(run, own_writer):
    with EventStorage(run, flush_period=1000) as storage:
        storage.log({"n": 0})
        storage.put("n", 1)
        kill(writer_of())
        with pytest.raises(StorageBusyError):
            EventStorage(run).open()
    assert series(run, "n") == counting(2)


@pytest.mark.slow
def test_restarts_are_bounded_and_a_later_flush_tries_again(run, own_writer, monkeypatch, warned):
    says_hello_and_dies = (
        "import os, sys; from steptally.core.protocol import *; "
        "os.write(int(sys.argv[1]), pack_message(STARTED, 0, 0, None)); sys.exit('no luck')"
    )
    with EventStorage(run, flush_period=1000) as storage:
        writer_of().suspend()  # Or its first look at the queue may come after the row.
        storage.log({"n": 0})
        with monkeypatch.context() as patch:
            patch.setattr(launch, "WRITER_CODE", says_hello_and_dies)
            kill(writer_of())
            with pytest.raises(WriteError, match=r"keeps dying.*no luck.*1 rows.*unwritten"):
                storage.flush_history()
    assert series(run, "n") == counting(1)


@pytest.mark.slow
def test_workers_die(run, own_writer):
    killed, padding = 0, np.zeros(8000, ">f8")  # Python encodes it, so workers start.
    with EventStorage(run, workers=2) as storage:
        while killed < 4:
            for _ in range(60):
                storage.log({"n": storage.iter, "padding": padding})
            for worker in descendants("worker"):
                kill(worker)
                killed += 1
            storage.flush_history()
    assert series(run, "n") == counting(storage.iter)


@pytest.mark.slow
@pytest.mark.parametrize("poison", ["raise", "die"])
def test_a_row_that_breaks_an_encoder_is_set_aside(run, own_writer, warned, poison):
    with EventStorage(run, sinks=["jsonl", "csv", "tensorboard", Steps("steps")]) as storage:
        for n in range(4):
            storage.log({"n": n, "poison": poison if n == 2 else None})
    assert series(run, "n") == counting(4)
    assert (run / "steps").read_text().split() == ["0", "1", "3"]
    (aside,) = (run / ".steptally/rejected").iterdir()
    assert [row["n"] for row in json_rows(aside.parent, aside.name)] == [2]
    (warning,) = warned
    assert "Steps('steps') could not encode 1 row(s), the first at step 2" in warning


@pytest.mark.parametrize("name", ["history.json", "progress.csv"])
@pytest.mark.parametrize("tail", [b'3,17,"half\nof a', b'{"iter":3,"_ti', b"\0" * 300, b"3,17.5,3"])
def test_a_torn_tail_is_moved_aside_before_appending(run, warned, name, tail):
    tail = tail.replace(b"\n", b"") if name == "history.json" else tail
    with EventStorage(run) as storage:
        for n in range(3):
            storage.log({"n": n})
    for path in (run / name, *run.glob("*tfevents*")):
        with path.open("ab") as file:
            file.write(tail if path.name == name else b"\x20\0\0")
    with EventStorage(run) as storage:
        storage.log({"n": 3})
    assert series(run, "n") == counting(4)
    assert [path.read_bytes() for path in (run / ".steptally/torn").iterdir()] == [tail]
    assert len(warned) == 1
    assert name in warned[0]


def test_a_torn_header_is_written_anew(run, warned):
    EventStorage(run).open().close()
    (run / "progress.csv").write_bytes(b"iter,_ti")
    with EventStorage(run) as storage:
        storage.log({"n": 0})
    assert list(csv_rows(run)[0]) == ["iter", "_time", "n"]


@pytest.mark.parametrize("error", ["MemoryError", "OSError"])
def test_a_writer_on_a_thread_that_crashes_is_replaced(script, run, error):
    code = f"""
        from steptally import EventStorage
        from steptally.writer import task

        def fail_once(*_):
            task.encode = encode
            raise {error}("planted")

        encode = task.encode
        with EventStorage("run", writer="thread") as storage:
            for n in range(6):
                if n % 2:
                    task.encode = fail_once
                storage.log({{"n": n}})
                storage.flush_history(durable=n > 2)
    """
    _, errors = script(code).finish()
    assert errors.count(f"{error}: planted") >= 3
    assert series(run, "n") == counting(6)
