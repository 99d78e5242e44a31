"""Full, failing, slow and stalled disks."""

import asyncio
import resource
import shutil
import subprocess

import pytest

from steptally import EventStorage, WriteError
from steptally.storage.client import launch

from support import counting, csv_rows, has_ended, json_rows, series, wait_until, writer_of


def log_numbers(storage, count):
    for _ in range(count):
        storage.log({"n": storage.iter})


async def test_a_full_disk_loses_nothing_and_warns_once(run, disk, warned):
    async with EventStorage(run) as storage:
        log_numbers(storage, 10)
        await storage.flush()
        disk.set("fail", operations=["write"])
        log_numbers(storage, 1200)
        for _ in range(2):
            with pytest.raises(WriteError, match=r"run/.*No space left.*1,200 rows.*unwritten"):
                await storage.flush()
        assert storage.stats().written == 10
        disk.mend()
        await storage.flush()
        assert series(run, "n") == counting(1210)
    assert len(warned) == 1


def test_rows_are_retried_unasked_once_a_real_size_limit_is_lifted(run, own_writer, warned):
    with EventStorage(run, flush_period=0.01) as storage:
        writer = writer_of()
        limits = writer.rlimit(resource.RLIMIT_FSIZE)
        writer.rlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        log_numbers(storage, 1000)
        wait_until(lambda: warned)
        assert "File too large" in warned[0]
        writer.rlimit(resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: storage.stats().written == 1000)
        assert series(run, "n") == counting(1000)


def test_on_a_real_file_system_that_fills(script, tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m none small && exec "$@"', "-"]
    (tmp_path / "small").mkdir()
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], cwd=tmp_path).returncode:
        pytest.skip("no file system can be mounted here")
    code = """
        import contextlib, shutil
        from pathlib import Path
        from steptally import EventStorage, WriteError

        with EventStorage("small/run") as storage:
            storage.log({"n": 0})
            storage.flush_history()
            with contextlib.suppress(OSError):
                Path("small/ballast").write_bytes(bytes(2 << 20))
            for n in range(1, 3000):
                storage.log({"n": n, "late": 1})
            try:
                storage.flush_history()
            except WriteError as error:
                print(error)
            Path("small/ballast").unlink()
        shutil.copytree("small/run", "run")
    """
    out, _ = script(code, prefix=mount).finish()
    assert "No space left on device" in out
    assert series(tmp_path / "run", "n") == counting(3000)


@pytest.mark.parametrize("action", ["fail", "stall"])
def test_one_bad_file_holds_up_no_other(tmp_path, disk, action):
    sick, well = tmp_path / "sick", tmp_path / "well"
    with EventStorage(sick, flush_period=0.01) as storage, EventStorage(well) as other:
        disk.set(action, path="sick/progress.csv", operations=["write"])
        for _ in range(6000):  # More than the writer keeps encoded for one file.
            storage.stream("side").log({"n": storage.iter})
            storage.log({"n": storage.iter, "padding": "x" * 3000})
        log_numbers(other, 5)
        other.flush_history(durable=True)
        assert series(well, "n") == counting(5)
        for path in (sick / "history.json", sick / "side/history.json"):
            wait_until(lambda path=path: path.exists() and path.read_bytes().count(b"\n") == 6000)
        assert storage.stats().written == 0
        disk.mend()
    assert series(sick, "n") == series(sick / "side", "n") == counting(6000)


@pytest.mark.slow
def test_many_stalled_files_do_not_take_every_thread(tmp_path, disk):
    sick = EventStorage(tmp_path / "sick", flush_period=0.01)
    with sick as storage, EventStorage(tmp_path / "well") as other:
        disk.set("stall", path="/sick/s", operations=["mkdir"])
        for n in range(30):
            storage.stream(f"s{n}").log({"n": 0})
        wait_until(lambda: len(disk.calls()) >= 30)
        log_numbers(other, 1)
        other.flush_history()
        assert series(tmp_path / "well", "n") == counting(1)
        disk.mend()


async def test_the_loop_goes_on_while_the_disk_is_stalled(run, disk):
    async with EventStorage(run) as storage:
        disk.set("stall")
        log_numbers(storage, 1)
        flushing = asyncio.create_task(storage.flush())
        while not disk.calls():
            await asyncio.sleep(0.001)
        for _ in range(4000):
            storage.log({"n": storage.iter, "rollout": "x" * 4096})
            await asyncio.sleep(0)
        assert not flushing.done()
        disk.mend()
        await flushing
    assert series(run, "n") == counting(4001)


def test_a_slow_mount_gets_a_few_large_writes(run, disk):
    with EventStorage(run) as storage:
        disk.set("slow", operations=["open", "write"])
        log_numbers(storage, 5000)
        storage.flush_history()
        writes = [path for operation, path, _ in disk.calls() if operation == "write"]
        disk.mend()
    assert writes.count(str(run / "history.json")) <= 5
    assert series(run, "n") == counting(5000)


@pytest.mark.slow
@pytest.mark.parametrize("action", ["fail", "stall"])
def test_a_close_on_a_dead_disk_says_what_is_unwritten(run, disk, action):
    storage = EventStorage(run, stall_timeout=2).open()
    disk.set(action)
    log_numbers(storage, 7)
    with pytest.raises(WriteError, match=r"7 rows \(\d+ bytes\) are unwritten"):
        storage.close()
    storage.close()
    disk.mend()
    storage.flush_history()
    assert series(run, "n") == counting(7)
    with EventStorage(run) as again:
        assert again.iter == 7


@pytest.mark.slow
def test_a_writer_that_is_stopped_does_not_hang_a_flush(run, own_writer):
    with EventStorage(run, stall_timeout=2) as storage:
        (writer := writer_of()).suspend()
        try:
            log_numbers(storage, 1)
            with pytest.raises(WriteError, match="nothing has been written for"):
                storage.flush_history()
        finally:
            writer.resume()
    assert series(run, "n") == counting(1)


@pytest.mark.slow
def test_a_writer_that_is_slow_to_start_is_no_stall(run, own_writer, monkeypatch):
    monkeypatch.setattr(launch, "WRITER_CODE", f"import time; time.sleep(3); {launch.WRITER_CODE}")
    with EventStorage(run, stall_timeout=2) as storage:
        log_numbers(storage, 1)
    assert series(run, "n") == counting(1)


def test_a_failing_close_does_not_replace_the_users_exception(run, disk, warned):
    with pytest.raises(ZeroDivisionError), EventStorage(run) as storage:
        disk.set("fail")
        log_numbers(storage, 3)
        raise ZeroDivisionError
    assert "3 rows" in warned[-1]
    disk.mend()
    storage.flush_history()


@pytest.mark.slow
def test_an_orphaned_writer_gives_up_on_a_dead_disk(script, disk):
    program = script(f"""
        import sys
        from steptally import EventStorage
        from steptally.storage.client import launch

        launch.WRITER_CODE = {launch.WRITER_CODE!r}
        storage = EventStorage("run", flush_period=1000, stall_timeout=2).open()
        storage.log({{"n": 0}})
        print("logged", flush=True)
        sys.stdin.readline()
    """)
    program.read_line()
    writer = writer_of(program.pid)
    disk.set("stall")
    program.end()
    wait_until(lambda: has_ended(writer))
    assert disk.calls()


def test_after_a_failed_fsync_the_bytes_are_written_again(run, disk):
    with EventStorage(run, sinks=["jsonl"]) as storage:
        log_numbers(storage, 5)
        storage.flush_history(durable=True)
        synced = (run / "history.json").stat().st_size
        log_numbers(storage, 5)
        storage.flush_history()
        disk.set("fail", path="history.json", operations=["write", "fsync"], times=1)
        with pytest.raises(WriteError, match="may not survive a power loss"):
            storage.flush_history(durable=True)
        storage.flush_history(durable=True)
        unsynced = (run / "history.json").stat().st_size - synced
        assert [(name, size) for name, _, size in disk.calls()[:3]] == [
            ("fsync", 0),
            ("write", unsynced),
            ("fsync", 0),
        ]
    assert len(json_rows(run)) == 10


def test_only_a_durable_flush_syncs_and_it_covers_every_file(run, disk):
    with EventStorage(run) as storage:
        storage.stream("side").log({"a": 1})
        storage.put_image("image", [[0.0]])
        storage.put_artifact("file", ".txt", lambda path: open(path, "w").close())
        storage.step()
        storage.flush_history()
        disk.set("count", operations=["fsync"])
        storage.flush_history()
        assert disk.calls() == []
        storage.flush_history(durable=True)
        synced = {path for _, path, _ in disk.calls()}
        assert synced >= {str(p) for p in (run, *run.rglob("*")) if ".steptally" not in p.parts}


def test_a_failed_rewrite_leaves_the_old_csv_whole(run, disk):
    with EventStorage(run) as storage:
        log_numbers(storage, 3)
        storage.flush_history()
        disk.set("fail", path="(deleted)", operations=["write"])
        storage.log({"n": 3, "late": 1})
        with pytest.raises(WriteError):
            storage.flush_history()
        assert len(csv_rows(run)) == 3
        disk.mend()
    assert series(run, "n") == counting(4)
    assert not list(run.glob(".*.tmp"))
