"""The program around a storage: it forks, lacks a stderr, opens many runs, or is a container."""

import os
import re
import shutil
import signal
import subprocess
import textwrap

import psutil
import pytest

from steptally import EventStorage, open_run

from support import TESTS, counting, has_ended, kill, series, wait_until, writer_of

# Another thread forks each time that steptally has just made a descriptor which no child may keep.
FORKS_AT_THE_WORST_TIMES = """
    import os, socket, sys, threading, warnings
    from steptally import EventStorage

    warnings.simplefilter("ignore", DeprecationWarning)
    until_the_test_ends = int(sys.argv[2])

    def fork():
        if os.fork() == 0:
            os.read(until_the_test_ends, 1)
            os._exit(0)

    def then_fork(make):
        def made(*arguments, **options):
            result = make(*arguments, **options)
            if not arguments or str(arguments[0]).endswith(".lock"):
                forker = threading.Thread(target=fork)
                forker.start()
                forker.join(0.05)  # The fork may be made to wait for this thread.
            return result

        return made

    os.pipe, os.open, socket.socketpair = map(then_fork, (os.pipe, os.open, socket.socketpair))
    storage = EventStorage("run", writer=sys.argv[1], stall_timeout=20).open()
    while True:
        storage.log({"n": storage.iter})
        storage.flush_history()
        print("flushed", flush=True)
        sys.stdin.readline()
"""


@pytest.fixture
def forking(script):
    read_end, write_end = os.pipe()
    yield lambda writer: script(FORKS_AT_THE_WORST_TIMES, writer, read_end, pass_fds=[read_end])
    os.close(write_end)
    os.close(read_end)


@pytest.mark.slow
def test_forks_hang_no_open_or_restart_and_hide_no_death(forking, run):
    program = forking("process")
    for _ in range(2):
        program.read_line()
        kill(writer_of(program.pid))
        program.tell()
    program.read_line()
    writer = writer_of(program.pid)
    program.process.kill()
    wait_until(lambda: has_ended(writer))
    assert series(run, "n") == counting(3)


@pytest.mark.parametrize("writer", ["process", "thread"])
def test_forks_keep_no_lock(forking, run, writer):
    program = forking(writer)
    program.read_line()
    children = psutil.Process(program.pid).children()
    program.process.kill()
    program.process.wait()
    with EventStorage(run, stall_timeout=20) as storage:
        assert storage.iter == 1
    assert not all(map(has_ended, children))


def test_a_stalled_open_holds_up_one_fork_at_most(script):
    out, _ = script("""
        import os
        from steptally.util import descriptors

        descriptors._PATIENCE_S = 0.01
        with descriptors.no_fork():
            if os.fork() == 0:
                with descriptors.no_fork():
                    os._exit(7)
            descriptors._PATIENCE_S = 1000
            if os.fork() == 0:
                os._exit(7)
        print([os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)])
    """).finish()
    assert out == "[7, 7]\n"


@pytest.mark.parametrize("writer", ["process", "thread"])
@pytest.mark.parametrize(
    ("closed", "when"), [("012", "start"), ("2", "start"), ("01", "import"), ("12", "open")]
)
def test_closed_standard_descriptors_get_nothing_of_ours(script, run, writer, closed, when):
    code = """
        import ctypes, os, sys
        from contextlib import suppress
        import psutil

        writer, closed, when = sys.argv[1], [*map(int, sys.argv[2])], sys.argv[3]

        def close_after(moment):
            for fd in closed if moment == when else ():
                os.close(fd)

        from steptally import EventStorage

        close_after("import")
        with EventStorage("run", writer=writer, stall_timeout=20) as storage:
            storage.flush_history()
            close_after("open")
            for child in psutil.Process().children():
                child.kill()
            for n in range(3):
                storage.log({"n": n, f"late{n}": 1})
                storage.stream("side").log({"n": n})
                storage.flush_history()
                for fd in closed:
                    assert ctypes.CDLL(None).write(fd, b"noise", 5) == -1
                    with suppress(FileNotFoundError):
                        assert os.readlink(f"/proc/self/fd/{fd}") == os.devnull
    """
    redirections = " ".join(f"{fd}>&-" for fd in closed) if when == "start" else ""
    prefix = ["sh", "-c", f'exec "$@" {redirections}', "sh"]
    script(code, writer, closed, when, prefix=prefix).finish()
    assert series(run, "n") == series(run / "side", "n") == counting(3)


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["process", "thread"])
def test_closed_runs_leave_no_memory(script, writer):
    code = """
        import gc, shutil, sys
        import psutil
        from steptally import EventStorage

        row = {f"layer{index}/grad_norm": 1.0 for index in range(10_000)}
        for count in range(1, 121):
            with EventStorage("run", writer=sys.argv[1], provenance=False) as storage:
                storage.log(row)
            shutil.rmtree("run")
            gc.collect()  # Or a varying number of closed runs would wait for Python's collection.
            if count in (20, 120):
                ours = [psutil.Process(), *psutil.Process().children()]
                print(sum(process.memory_info().rss for process in ours) >> 20)
    """
    one_heap = {"MALLOC_ARENA_MAX": "1"}  # Or glibc keeps one for each thread that has had a turn.
    before_mib, after_mib = map(int, script(code, writer, env=one_heap).finish()[0].split())
    assert after_mib - before_mib < 25  # Keeping these hundred runs would take about 150 MiB.


TRAINERS = {
    "plain": """
        with EventStorage("run", flush_period=1000) as storage:
            train(storage)
            while True:
                time.sleep(0.01)
    """,
    "never closed": """
        train(EventStorage("run", flush_period=1000).open())
        while True:
            time.sleep(0.01)
    """,
    "asyncio": """
        async def main():
            async with EventStorage("run", flush_period=1000) as storage:
                train(storage)
                await asyncio.sleep(1000)

        asyncio.run(main())
    """,
}
TRAINING = """
import asyncio, time
from steptally import EventStorage

def train(storage):
    for n in range(1000):
        storage.log({"n": n})
    print("logged", flush=True)
"""


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("init", [[], ["sh", "-c", '"$@"; exit', "sh"]], ids=["itself", "a shell"])
def test_the_manuals_lines_close_a_containers_run_on_sigterm(script, run, trainer, init):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("a pid namespace is not allowed here")
    manual = (TESTS.parent / "docs/reference/guarantees.md").read_text()
    lines = re.search(r"```python\n(import signal\n.*?)```", manual, re.S)[1]
    program = script(lines + TRAINING + textwrap.dedent(TRAINERS[trainer]), prefix=container + init)
    program.read_line()
    (first,) = psutil.Process(program.pid).children()
    (first.children()[0] if init else first).send_signal(signal.SIGTERM)
    program.finish(status=None)
    assert series(run, "n") == counting(1000)
    assert open_run(run).status == "interrupted"
