"""The health stream. The GPUs are a fake library's, behind NVIDIA's real Python package."""

import asyncio
import ctypes
import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trio
import uvloop

from steptally import EventStorage

from support import TESTS, json_rows, read_if_there, wait_until

LOOPS = {
    "asyncio": (lambda main: asyncio.run(main()), asyncio.sleep),
    "uvloop": (lambda main: uvloop.run(main()), asyncio.sleep),
    "trio": (trio.run, trio.sleep),
}
IDLE = """
    import asyncio, sys
    from steptally import EventStorage

    async def main():
        async with EventStorage("run", flush_period=0.03, monitor=True):
            await asyncio.to_thread(sys.stdin.readline)

    asyncio.run(main())
"""


def health(run):
    lines = read_if_there(run / "_health/history.json").split(b"\n")[:-1]
    return [json.loads(line) for line in lines]


def blocks(run, function):
    return [row for row in health(run) if f"in {function}" in row.get("blocked_at", "")]


def gpus(run):
    """Those of each tick."""
    ticks = [row for row in health(run) if "cpu_percent" in row]
    return [{key: row[key] for key in row if key.startswith("gpu/")} for row in ticks]


def build_driver(folder, *flags):
    if not shutil.which("gcc"):
        pytest.skip("there is no compiler")
    source, library = TESTS / "storage/fake_nvml.c", folder / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "FAKE_NVML_INIT": "0"}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("nvml"))


def test_an_old_driver_gives_the_memory_with_its_reserve(run, script, tmp_path):
    script(IDLE, env=build_driver(tmp_path, "-DOLD_DRIVER"))
    found = wait_until(lambda: next(filter(None, gpus(run)), None))
    assert found["gpu/0/memory_used_bytes"] == (4 << 30) + (1 << 29)


def test_the_total_memory_has_a_loaders_own_pages_and_shared_ones_once(run, script):
    program = script("""
        import os, sys
        from steptally import EventStorage

        shared = b"x" * (200 << 20)
        for loader in range(3):
            if os.fork() == 0:
                own = b"x" * (200 << 20) if loader == 0 and os.fork() == 0 else b""
                sys.stdin.read()
                os._exit(0)
        with EventStorage("run", flush_period=0.03, monitor=True):
            sys.stdin.read()
    """)

    def totals_mib():
        return [row.get("total_rss_bytes", 0) >> 20 for row in health(run)]

    wait_until(lambda: max(totals_mib(), default=0) > 400)
    program.finish()
    assert max(totals_mib()) < 590


def test_rows_have_the_cpu_and_memory_with_no_loop(run):
    with EventStorage(run, flush_period=0.03, monitor=True):
        wait_until(lambda: sum(range(10**6)) and any(row["cpu_percent"] for row in health(run)))
        assert 0.5 < health(run)[-1]["rss_bytes"] / psutil.Process().memory_info().rss < 2
    assert not any("loop_lag_s" in row or "blocked_at" in row for row in health(run))


async def test_rows_go_on_while_the_loop_hangs(run):
    async with EventStorage(run, flush_period=0.03, monitor=True):
        await asyncio.sleep(0.05)
        wait_until(lambda: sum(row["loop_lag_s"] > 0.3 for row in health(run)) >= 3)
    assert set(health(run)[-1]) >= {"pending_rows", "pending_bytes", "dropped"}
    assert json_rows(run) == []


async def test_a_block_just_before_the_close_keeps_its_length(run):
    async with EventStorage(run, flush_period=60, monitor=True):
        time.sleep(0.5)
        await asyncio.sleep(0.05)
    assert max(row["loop_lag_s"] for row in health(run)) > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_each_block_has_its_stack_and_its_step_once(run, loop):
    start, sleep = LOOPS[loop]

    def load_batch(storage):
        wait_until(lambda: storage.iter in [row["_root_iter"] for row in blocks(run, "load_batch")])
        count = len(health(run))
        wait_until(lambda: len(health(run)) > count + 2)

    async def main():
        async with EventStorage(run, flush_period=0.03, monitor=True) as storage:
            for step in range(9):
                if step in (0, 3, 4):
                    load_batch(storage)
                storage.log({"loss": 1.0})
                for _ in range(3):  # trio runs what is ready in any order.
                    await sleep(0.001)

    with ThreadPoolExecutor(1) as pool:  # Not the main thread, whose stack would be the wrong one.
        pool.submit(start, main).result()
    found = blocks(run, "load_batch")
    assert [row["_root_iter"] for row in found] == [0, 3, 4]
    assert all(row["loop_lag_s"] > 0.1 for row in found)
    stack = found[0]["blocked_at"]
    assert stack.index("in main") < stack.index("in load_batch") and f'"{__file__}"' in stack


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_never_runs_after_the_open(run, loop):
    async def main():
        with EventStorage(run, 7, flush_period=0.03, monitor=True):
            wait_until(lambda: blocks(run, "main"))

    LOOPS[loop][0](main)
    assert [row["_root_iter"] for row in blocks(run, "main")] == [7]


async def test_a_block_that_holds_the_gil_is_caught_as_it_ends(run):
    def hold_the_gil():
        ctypes.PyDLL(None).usleep(200_000)

    async with EventStorage(run, flush_period=0.03, monitor=True) as storage:
        while not blocks(run, "hold_the_gil"):  # Another thread may get the GIL first.
            hold_the_gil()
            storage.step()
            await asyncio.sleep(0.1)
    assert blocks(run, "hold_the_gil")[0]["loop_lag_s"] > 0.1


@pytest.mark.parametrize("loop", LOOPS)
def test_an_idle_loop_is_not_blamed_for_another_thread(run, loop):
    start, sleep = LOOPS[loop]

    def hold_the_gil():
        time.sleep(0.05)
        ctypes.PyDLL(None).usleep(200_000)

    async def main():
        async with EventStorage(run, flush_period=0.03, monitor=True):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(hold_the_gil)
                await sleep(0.4)

    start(main)
    assert blocks(run, "hold_the_gil") == blocks(run, "select") == blocks(run, "get_events") == []


def test_each_gpu_gives_what_it_can_and_a_hung_driver_costs_only_the_gpus(run, script, driver):
    program = script(IDLE, env=driver)
    assert wait_until(lambda: next(filter(None, gpus(run)), None)) == {
        "gpu/0/percent": 87,
        "gpu/0/memory_used_bytes": 4 << 30,
        "gpu/0/memory_total_bytes": 80 << 30,
        "gpu/1/memory_used_bytes": 8 << 30,
        "gpu/1/memory_total_bytes": 80 << 30,
    }
    (run.parent / "hang").touch()
    wait_until(lambda: not any(gpus(run)[-5:]))
    wait_until(lambda: health(run)[-1]["loop_lag_s"] < 0.1)
    assert program.finish() == ("", "")  # The close does not wait for the driver.


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no package", "no library", "no driver", "mismatch"])
def test_without_a_working_driver_the_rest_is_there(run, script, driver, fault):
    if fault == "no library" and shutil.which("nvidia-smi"):
        pytest.skip("this machine has the library")
    code = (
        IDLE.replace("    asyncio.run(main())", "")
        + f"""
    import threading
    if {fault == "no package"}:
        sys.modules["pynvml"] = None
    asyncio.run(main())
    [thread.join() for thread in threading.enumerate() if thread.name == "steptally-gpus"]
    """
    )
    status = {"no driver": "9", "mismatch": "18"}.get(fault)
    program = script(code, env=status and driver | {"FAKE_NVML_INIT": status})
    wait_until(lambda: len(gpus(run)) > 2)
    _, err = program.finish()
    assert not any(gpus(run))
    assert "version mismatch" in err if fault == "mismatch" else err == ""
