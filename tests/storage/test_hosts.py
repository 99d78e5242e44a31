"""The event loops, processes and notebooks that a storage must work in."""

import os
import signal
import sys

import anyio
import pytest
from jupyter_client.manager import start_new_kernel

from steptally import EventStorage, open_run

from support import PATIENCE_S, counting, has_ended, json_rows, series, wait_until, writer_of

BACKENDS = [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]


@pytest.mark.parametrize(("backend", "options"), BACKENDS, ids=["asyncio", "uvloop", "trio"])
def test_every_wait_works_and_a_cancel_scope_loses_nothing(run, backend, options):
    async def train():
        with anyio.CancelScope() as scope:
            async with EventStorage(run, monitor=True) as storage:
                storage.log({"n": 0})
                await storage.flush()
                await storage.drain()
                assert (await storage.checkpoint())["iter"] == 1
                await storage.aput_artifact("file", "", lambda path: open(path, "w").close())
                storage.log({"n": 1})
                scope.cancel()
                await anyio.sleep_forever()
        assert series(run, "n") == counting(2)

    anyio.run(train, backend=backend, backend_options=options)


@pytest.mark.parametrize("writer", ["process", "thread"])
def test_the_loop_does_no_blocking_io_from_entry_to_exit(script, run, writer):
    code = """
        import asyncio, sys, threading
        import numpy as np
        from blockbuster import blockbuster_ctx
        from steptally import EventStorage

        def audit(event, arguments):
            is_io = event in ("open", "import", "subprocess.Popen") or event.startswith("os.")
            if watching and is_io and threading.current_thread() is threading.main_thread():
                seen.append((event, arguments[0]))

        async def main():
            global watching
            watching = True
            options = dict(config={"a": 1}, console=True, monitor=True, writer=sys.argv[2])
            async with EventStorage(sys.argv[1], **options) as storage:
                for n in range(20_000):
                    storage.log({"n": n, "x": np.float32(1)})
                storage.put("a", np.ones(3))
                storage.step(flush=True)
                storage.stream("side", sinks=["csv"]).log({"b": 1})
                with storage.scope("s"), storage.timer("t"):
                    storage.put_image("image", np.zeros((600, 600)))
                    storage.put_histogram("h", [1, 2])
                await storage.aput_artifact("file", ".txt", lambda path: open(path, "w").close())
                async with EventStorage("child"):
                    pass
                await storage.drain()
                await storage.flush()
                await storage.checkpoint()
                storage.get_last(), storage.stats()
            watching = False

        seen, watching = [], False
        sys.addaudithook(audit)
        with blockbuster_ctx():
            asyncio.run(main())
        assert not seen, seen
    """
    script(code, run, writer).finish()
    assert series(run, "n") == counting(20_000)


@pytest.mark.parametrize("pastime", ["sys.stdin.readline()", "sum(range(10**18))"])
def test_ticks_come_by_the_clock_even_if_the_caller_never_gives_up_the_gil(script, run, pastime):
    program = script(f"""
        import sys
        from steptally import EventStorage

        with EventStorage("run", flush_period=0.2) as storage:
            print("open", flush=True)
            storage.log({{"n": 0}})
            {pastime}
    """)
    program.read_line()
    wait_until(lambda: (run / "history.json").read_bytes().endswith(b"\n"))
    assert json_rows(run)[0]["n"] == 0
    assert program.process.poll() is None


def test_a_script_without_a_main_guard_runs_once_and_shadows_nothing(script, run, tmp_path):
    code = """
        from pathlib import Path
        from steptally import EventStorage

        print("ran")
        for name in ("csv", "asyncio", "anyio", "numpy", "sniffio"):
            Path(name + ".py").write_text("raise SystemExit('shadowed')")
        with EventStorage("run") as storage:
            for n in range(30_000):
                storage.log({"n": n, "text": "x" * 400})
    """
    assert script(code, env={"PYTHONPATH": str(tmp_path)}).finish() == ("ran\n", "")
    assert series(run, "n") == counting(30_000)


@pytest.mark.parametrize("writer", ["process", "thread"])
def test_exit_without_close_is_quiet_and_complete(script, run, writer):
    program = script(f"""
        import atexit, sys
        from steptally import EventStorage

        atexit.register(lambda: storage.log({{"n": 500}}) or storage.put("n", 501))
        storage = EventStorage("run", flush_period=1000, writer={writer!r}).open()
        for n in range(500):
            storage.log({{"n": n}})
        print("logged", flush=True)
        sys.stdin.readline()
    """)
    program.read_line()
    ours = [writer_of(program.pid)] if writer == "process" else []
    assert program.finish() == ("", "")
    assert all(map(has_ended, ours))
    assert series(run, "n") == counting(502)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_daemonic_child_that_never_closes(script, run, method):
    code = f"""
        import multiprocessing
        from steptally import EventStorage

        def work():
            storage = EventStorage("run", flush_period=1000).open()
            storage.log({{"n": 0}})
            storage.put("n", 1)

        if __name__ == "__main__":
            child = multiprocessing.get_context({method!r}).Process(target=work, daemon=True)
            child.start()
            child.join()
            raise SystemExit(child.exitcode)
    """
    assert script(code).finish() == ("", "")
    assert series(run, "n") == counting(2)


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["process", "thread"])
def test_a_forked_child_is_refused_and_can_open_a_shard(script, run, writer):
    code = f"""
        import os, sys
        from steptally import EventStorage, StorageClosedError

        with EventStorage("run", flush_period=1000, writer={writer!r}) as storage:
            for n in range(3):
                storage.log({{"n": float(n)}})
            storage.put("n", 3.0)
            for rank in (1, 2):
                if (child := os.fork()) == 0:
                    calls = (storage.flush_history, lambda: storage.put("n", 9.0))
                    for call in (*calls, lambda: storage.log({{"n": 9.0}})):
                        try:
                            call()
                        except StorageClosedError as error:
                            print("shard=" in str(error), flush=True)
                    with EventStorage("./run", shard=rank, writer={writer!r}) as own:
                        own.log({{"n": rank}})
                    sys.exit()
                assert os.waitpid(child, 0)[1] == 0
    """
    assert script(code, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"}).finish() == (
        "True\n" * 6,
        "",
    )
    assert series(run, "n") == counting(4)
    assert [series(run / f"rank{rank}", "n") for rank in (1, 2)] == [[(0, 1)], [(0, 2)]]


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [True, False])
def test_four_processes_on_one_new_folder(script, run, sharded):
    code = """
        import sys
        from steptally import EventStorage, StorageBusyError

        print("ready", flush=True)
        sys.stdin.readline()
        try:
            with EventStorage("run", shard=sys.argv[1] or None) as storage:
                storage.log({"n": 0})
                print("won", flush=True)
                sys.stdin.readline()
        except StorageBusyError:
            print("refused", flush=True)
    """
    programs = [script(code, f"s{n}" if sharded else "") for n in range(4)]
    for step in ("read_line", "tell"):
        for program in programs:
            getattr(program, step)()
    outcomes = sorted(program.read_line() for program in programs)
    for program in programs:
        program.finish()
    assert outcomes == (["won"] * 4 if sharded else ["refused"] * 3 + ["won"])
    for directory in [run / f"s{n}" for n in range(4)] if sharded else [run]:
        assert series(directory, "n") == counting(1)


def test_ctrl_c_sent_to_the_group(script, run):
    program = script(
        """
        import asyncio
        from steptally import EventStorage

        async def main():
            async with EventStorage("run", flush_period=1000) as storage:
                for n in range(500):
                    storage.log({"n": n})
                print("logged", flush=True)
                await asyncio.sleep(1000)

        asyncio.run(main())
    """,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    program.read_line()
    os.killpg(program.pid, signal.SIGINT)
    _, err = program.finish(-signal.SIGINT)
    assert err.splitlines()[-1] == "KeyboardInterrupt"
    assert series(run, "n") == counting(500)


@pytest.mark.parametrize(
    "obstacle",
    [
        "sys.executable = '/no/such/python'",
        "sys.executable = '/bin/false'",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))",
    ],
)
def test_a_thread_takes_over_where_no_process_can_start(script, run, obstacle):
    _, err = script(f"""
        import resource, sys
        from steptally import EventStorage

        {obstacle}
        with EventStorage("run") as storage:
            storage.log({{"n": 0}})
    """).finish()
    assert err.count("rows are written by a thread") == 1
    assert series(run, "n") == counting(1)


def test_the_paths_for_other_systems_and_processors(script, run):
    code = """
        import os, platform
        del os.memfd_create
        platform.machine = lambda: "arm64"
        from steptally import EventStorage

        with EventStorage("run") as storage:
            for n in range(10_000):
                storage.log({"n": float(n)})
    """
    assert script(code).finish() == ("", "")
    assert series(run, "n") == counting(10_000)


def test_in_a_jupyter_kernel(run, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    cells = [
        "from steptally import EventStorage, get_event_storage",
        "async with EventStorage('run') as s:\n    s.log({'n': 0})\n    await s.flush()",
        "with EventStorage('run') as s:\n    s.log({'n': 1})\n    s.flush_history()",
        "s = await EventStorage('run').aopen()",
        "get_event_storage().log({'n': 2})",
        "a_typo",
        "await s.aclose()",
    ]
    manager, client = start_new_kernel(cwd=tmp_path)
    try:
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=PATIENCE_S, stop_on_error=False)[
                "content"
            ]
            assert (reply["status"] == "ok") == (cell != "a_typo"), reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert series(run, "n") == counting(3)
    assert [attempt["status"] for attempt in open_run(run).attempts] == ["finished"] * 3
