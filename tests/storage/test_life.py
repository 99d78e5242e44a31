"""Opening, reopening, nesting, flushing and closing."""

import asyncio
import contextvars
import math
import pickle
import threading

import psutil
import pytest

from steptally import (
    EventStorage,
    NoStorageError,
    ReadError,
    StorageBusyError,
    StorageClosedError,
    WriteError,
    get_event_storage,
    read_stats,
)
from steptally.sinks import Jsonl

from support import contents, counting, csv_rows, descendants, json_rows, logged, series, writer_of


@pytest.mark.parametrize("writer", ["process", "thread"])
def test_reopening_appends_and_continues_the_counter(run, writer):
    for _ in range(3):
        with EventStorage(run, writer=writer) as storage:
            for _ in range(10):
                storage.log({"n": storage.iter})
    assert series(run, "n") == counting(30)
    assert len(list(run.glob("events.out.tfevents.*"))) == 3


@pytest.mark.parametrize("sink", ["jsonl", "csv", "tensorboard", "mindspore"])
@pytest.mark.parametrize("keep_manifest", [True, False])
def test_each_format_alone_gives_the_highest_step(run, sink, keep_manifest):
    with EventStorage(run, sinks=[sink]) as storage:
        storage.log({"a": 1, "text": 'two\n"lines"'}, step=41)
        storage.log({"a": 1}, step=7)
    if not keep_manifest:
        (run / ".steptally/run.json").unlink()
    with EventStorage(run, sinks=[sink]) as storage:
        assert storage.iter == 42
    with EventStorage(run, start_iter=3) as storage:
        assert storage.iter == 3


def test_a_half_written_row_of_a_reopened_run_is_no_damage(run, warned):
    with EventStorage(run) as storage:
        storage.log({"n": 0})
    with EventStorage(run):
        with (run / "history.json").open("a") as file:
            file.write('{"iter":1,')
        assert (read_stats(run, "n"), warned) == (([0], [0]), [])


def test_a_run_that_logged_nothing_gets_one_header_later(run):
    EventStorage(run).open().close()
    with EventStorage(run) as storage:
        for n in range(3):
            storage.log({"n": n})
    assert series(run, "n") == counting(3)


async def test_explicit_open_and_close_from_different_tasks(run):
    storage = EventStorage(str(run))
    assert not storage.writable
    with pytest.raises(StorageClosedError, match="not open"):
        storage.log({"a": 1.0})
    await asyncio.create_task(storage.aopen())
    assert storage.writable
    assert storage.output_dir == run
    for n in range(6):
        storage.put("a", float(n))
        storage.log({"b": 1.0})
    await asyncio.gather(storage.aclose(), storage.aclose())
    storage.close()
    assert not storage.writable
    for call in (
        lambda: storage.log({"b": 1.0}),
        lambda: storage.log({"a": 1.0}),
        lambda: storage.put("a", 1.0),
        lambda: storage.observe("a", 1.0),
        lambda: storage.stream("s"),
        storage.step,
        storage.open,
        storage.checkpoint_sync,
    ):
        with pytest.raises(StorageClosedError, match="closed"):
            call()
    await storage.flush()
    assert series(run, "a") == counting(6)


async def test_a_cancelled_open_leaves_the_directory_free(run):
    storage = EventStorage(run)
    opening = asyncio.create_task(storage.aopen())
    await asyncio.sleep(0)
    opening.cancel()
    with pytest.raises(asyncio.CancelledError):
        await opening
    await storage.aclose()
    async with EventStorage(run) as second:
        assert second.writable


@pytest.mark.parametrize("error", [RuntimeError("mine"), SystemExit(3), KeyboardInterrupt()])
def test_an_exception_comes_out_unchanged_and_loses_nothing(run, error):
    async def train():
        try:
            async with EventStorage(run) as storage:
                for n in range(500):
                    storage.log({"n": n})
                raise error
        except BaseException as caught:
            return caught

    assert asyncio.run(train()) is error
    assert series(run, "n") == counting(500)


async def test_repeated_cancellation_loses_nothing(run):
    async def train():
        async with EventStorage(run) as storage:
            for n in range(500):
                storage.log({"n": n})
            ready.set()
            await asyncio.Event().wait()

    ready = asyncio.Event()
    task = asyncio.create_task(train())
    await ready.wait()
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()
    assert series(run, "n") == counting(500)


async def test_flush_is_a_barrier_that_leaves_the_pending_row(run):
    async with EventStorage(run, flush_period=math.inf) as storage:
        for n in range(20):
            storage.log({"n": n})
            storage.stream("side").log({"n": n})
            storage.put("open", 1)
            await storage.flush(durable=n % 2)
            assert series(run, "n") == series(run / "side", "n") == counting(n + 1)
            assert len(series(run, "open")) == n


async def test_flush_ends_while_others_log_and_survives_cancellation(run):
    def chatter():
        while not stop.wait(0.0001):
            storage.log({"noise": 1.0})

    stop = threading.Event()
    async with EventStorage(run) as storage:
        thread = threading.Thread(target=chatter)
        thread.start()
        abandoned = asyncio.create_task(storage.flush())
        await asyncio.sleep(0)
        abandoned.cancel()
        for _ in range(5):
            accepted = storage.stats().accepted
            await storage.flush()
            assert storage.stats().written >= accepted
        stop.set()
        thread.join()
    assert len(json_rows(run)) == storage.stats().accepted


async def test_step_with_flush_waits_only_off_the_loop(run):
    async with EventStorage(run, flush_period=math.inf) as storage:
        storage.put("n", 0)
        await asyncio.to_thread(storage.step, flush=True)
        assert storage.stats().written == 1
        writer = writer_of()
        writer.suspend()
        try:
            storage.put("n", 1)
            storage.step(flush=True)
        finally:
            writer.resume()
        while storage.stats().written < 2:
            await asyncio.sleep(0.001)


async def test_without_a_directory_nothing_is_written_or_started(tmp_path, monkeypatch, own_writer):
    monkeypatch.chdir(tmp_path)
    async with EventStorage(None, config={"a": 1}, monitor=True) as storage:
        storage.log({"a": 1})
        storage.stream("s").log({"b": [2]})
        storage.put_image("image", [[0.5]])
        assert storage.put_artifact("key", ".txt", pytest.fail) is None
        async with EventStorage("child") as child:
            assert not child.writable
        await storage.flush()
        await storage.drain()
        mark = await storage.checkpoint()
        assert (storage.writable, storage.output_dir, storage.get_last()["a"]) == (False, None, 1)
    async with EventStorage(None, resume=mark) as storage:
        assert (storage.iter, storage.stream("s").iter) == (1, 1)
    assert list(tmp_path.iterdir()) == descendants("writer") == []


async def test_the_current_storage_is_per_task(tmp_path):
    async def trial(name):
        async with EventStorage(tmp_path / name) as storage:
            await both_open.wait()
            assert get_event_storage() is storage
            with pytest.raises(NoStorageError, match="2 storages"):
                contextvars.Context().run(get_event_storage)
            await both_open.wait()

    both_open = asyncio.Barrier(2)
    await asyncio.gather(trial("a"), trial("b"))
    with pytest.raises(NoStorageError):
        get_event_storage()


def test_a_bare_name_nests_and_other_paths_do_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with EventStorage("outer", 4) as outer:
        with EventStorage("test") as inner:
            assert get_event_storage() is inner
            assert contextvars.Context().run(get_event_storage) is outer
            inner.log({"psnr": 20})
        assert get_event_storage() is outer
        with EventStorage("./near"), EventStorage("apart", nested=False):
            pass
    assert logged(tmp_path / "outer") == [{"iter": 4, "test": "outer/test_4"}]
    assert read_stats("outer/test_4", "psnr") == ([0], [20])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["apart", "near", "outer"]


def test_a_script_written_for_sjc(script, tmp_path):
    out, _ = script("""
        from pathlib import Path
        from steptally import EventStorage, get_event_storage, read_lined_json, read_stats

        def render(i):
            metric = get_event_storage()
            metric.put_artifact("view", ".txt", lambda fn: Path(fn).write_text(f"frame {i}"))

        with EventStorage("./") as metric:
            for i in range(3):
                metric.put_scalars(loss=1 / (i + 3), lr=1e-4)
                render(i)
                metric.step()
            metric.flush_history()
            print([open(name).read() for name in read_stats(metric.output_dir, "view")[1]])
            metric.put("done", True)
        print(read_stats(".", "lr"), list(read_lined_json("history.json"))[-1]["done"])
    """).finish()
    assert out.splitlines() == [
        "['frame 0', 'frame 1', 'frame 2']",
        "([0, 1, 2], [0.0001, 0.0001, 0.0001]) True",
    ]


def test_a_second_storage_is_refused_at_once(run):
    with EventStorage(run) as first:
        first.stream("side").log({"a": 1})
        first.flush_history()
        with pytest.raises(StorageBusyError, match="shard="):
            EventStorage(run).open()
        with pytest.raises(StorageBusyError):
            EventStorage(run / "side").open()
        first.log({"n": 0})
    assert series(run, "n") == counting(1)


@pytest.mark.parametrize(
    ("shard", "env", "name"),
    [
        (1, {}, "rank1"),
        ("gpu", {}, "gpu"),
        ("auto", {"RANK": "3", "SLURM_PROCID": "4"}, "rank3"),
        ("auto", {"SLURM_PROCID": "4"}, "rank4"),
        ("auto", {}, "rank0"),
    ],
)
def test_shard_names(run, monkeypatch, shard, env, name):
    for variable in ("RANK", "SLURM_PROCID"):
        monkeypatch.setenv(variable, env.get(variable, ""))
    with EventStorage(run, shard=shard) as storage:
        assert storage.output_dir == run / name
    assert [path.name for path in run.iterdir()] == [name]


def test_a_newer_format_is_refused_untouched(run):
    (run / ".steptally").mkdir(parents=True)
    (run / ".steptally/run.json").write_text('{"format": 3}')
    (run / "history.json").write_text('{"torn')
    before = contents(run)
    with pytest.raises(ReadError, match="format version 3"):
        EventStorage(run).open()
    assert contents(run) == before


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("output_dir", bad) for bad in (3, "", "a\0b", "hdfs://bucket/run", "s3://a:b@c")],
        *[("mirror", bad) for bad in ("b/k", "s3://", "gs://b/../k", "file://k", "az://c?sig=1")],
        ("mirror_period", 0),
        *[("flush_period", bad) for bad in (0, -1, math.nan, "1", None)],
        *[("sinks", bad) for bad in (["yaml"], [object()], ["jsonl", Jsonl()], [Jsonl], None)],
        *[("shard", bad) for bad in ("..", "a/b", "/abs", "", -1, 1.5, ".steptally")],
        *[("resume", bad) for bad in ("8", {}, {"steptally": 1}, 1.5)],
        *[("max_pending_bytes", bad) for bad in (0, 1000, 1 << 60, None)],
        ("start_iter", 1.5),
        ("config", [1]),
        ("nested", "no"),
        ("on_full", "block"),
        ("workers", -1),
        ("writer", "fork"),
        ("console", [1]),
        ("total_steps", -1),
        ("monitor", "yes"),
        ("stall_timeout", 0),
    ],
)
def test_a_bad_option_is_named_by_the_constructor(option, value):
    with pytest.raises((TypeError, ValueError), match=option.removesuffix("s")):
        EventStorage(**{option: value})


def test_an_unusable_directory_is_named_and_can_be_tried_again(run):
    run.write_text("a file")
    storage = EventStorage(run / "below")
    with pytest.raises(WriteError, match=r"below.*Not a directory"):
        storage.open()
    run.unlink()
    (run / "below/progress.csv").mkdir(parents=True)
    with pytest.raises(ValueError, match=r"progress\.csv is a directory"):
        storage.open()
    (run / "below/progress.csv").rmdir()
    with storage:
        storage.log({"a": 1})
    assert len(csv_rows(run / "below")) == 1


def test_a_storage_refuses_to_be_pickled():
    with pytest.raises(TypeError, match="shard="):
        pickle.dumps(EventStorage(None))


def test_many_storages_share_one_writer_and_leave_nothing_open(tmp_path, own_writer):
    EventStorage(tmp_path / "first").open().close()
    processes = [psutil.Process(), writer_of()]
    before = [process.num_fds() for process in processes]
    storages = [EventStorage(tmp_path / str(n)).open() for n in range(60)]
    assert descendants("writer") == processes[1:]
    for n, storage in enumerate(storages):
        storage.log({"n": n})
        storage.close()
    assert all(series(tmp_path / str(n), "n") == [(0, n)] for n in range(60))
    assert all(p.num_fds() <= count for p, count in zip(processes, before, strict=True))
