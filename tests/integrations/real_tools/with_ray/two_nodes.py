"""Shards and a collector on a cluster of two nodes. The logging actors run on the far one."""

import asyncio
import os
import pickle
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import ray
from integrations.pages import run_examples
from loopback import ray_cluster

from steptally import (
    EventStorage,
    QueueFullError,
    StorageBusyError,
    StorageClosedError,
    WriteError,
    open_run,
)
from steptally.integrations.ray import Collector
from steptally.integrations.ray._actor import Delivery
from steptally.storage.hosted import Stamps, pack_row

from support import counting, has_ended, json_rows, kill, logged, series, wait_until

NEVER = 3600


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_cluster({"num_cpus": 1}, {"num_cpus": 1, "resources": {"far": 100}}) as started:
        yield started


@ray.remote(num_cpus=0, resources={"far": 1})
class Worker:
    async def open_shard(self, run, shard, flush_period=NEVER):
        self.log = await EventStorage(run, shard=shard, flush_period=flush_period).aopen()

    async def use(self, handle):
        self.log = handle

    async def work(self, key, numbers, flush=True):
        for number in numbers:
            self.log.log({key: number})
            await self.log.drain()
        if flush:
            await self.log.flush()

    async def where(self):
        return os.getpid(), ray.get_runtime_context().get_node_id()

    async def leave(self):
        ray.actor.exit_actor()


def process_of(actor):
    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        if not has_ended(process):
            process.resume()


def values(run, key):
    return [value for _, value in series(run, key)]


def test_a_killed_actors_shard_is_continued_by_its_successor(run):
    victim, other, successor = (Worker.remote() for _ in range(3))
    assert ray.get(victim.where.remote())[1] != ray.get_runtime_context().get_node_id()
    ray.get([victim.open_shard.remote(run, 0), other.open_shard.remote(run, 1)])
    ray.get([victim.work.remote("a", range(100)), other.work.remote("b", range(100))])
    ray.get(victim.work.remote("a", range(100, 150), flush=False))
    process = process_of(victim)
    ray.kill(victim)
    wait_until(lambda: not process.is_running())

    ray.get(successor.open_shard.remote(run, 0))
    kept = len(series(run / "rank0", "a"))
    assert 100 <= kept <= 150
    ray.get([successor.work.remote("a", range(kept, 200)), other.work.remote("b", range(100, 200))])
    assert series(run / "rank0", "a") == series(run / "rank1", "b") == counting(200)
    assert open_run(run).shards == ["rank0", "rank1"]


@pytest.mark.parametrize("ending", ["handle dropped", "exit_actor", "kill -9"])
def test_these_endings_lose_nothing_of_a_shard(run, ending):
    worker = Worker.remote()
    ray.get(worker.open_shard.remote(run, 0))
    ray.get(worker.work.remote("a", range(100), flush=False))
    process = process_of(worker)
    if ending == "handle dropped":
        del worker
    elif ending == "exit_actor":
        worker.leave.remote()
    else:
        process.kill()
    wait_until(lambda: not process.is_running())
    EventStorage(run, shard=0).open().close()  # Waits for a writer that is still draining.
    assert series(run / "rank0", "a") == counting(100)


@pytest.mark.parametrize("ending", ["handle dropped", "exit_actor"])
def test_these_endings_lose_nothing_of_a_handle(run, ending):
    worker = Worker.remote()
    process = process_of(worker)
    with Collector(run) as collector:
        ray.get(worker.use.remote(collector.handle()))
        ray.get(worker.work.remote("a", range(100), flush=False))
        if ending == "handle dropped":
            del worker
        else:
            worker.leave.remote()
        wait_until(lambda: not process.is_running())
    assert series(run, "a") == counting(100)


@pytest.mark.parametrize(("count", "size"), [(100, 1), (30, 200_000)])
def test_a_close_waits_for_the_rows_of_other_processes(run, count, size):
    @ray.remote(num_cpus=0, resources={"far": 1})
    def play(handle):
        for number in range(count):
            handle.log({"a": number, "text": "x" * size})

    with Collector(run, flush_period=2) as collector:
        ray.get(play.remote(collector.handle()))
    assert series(run, "a") == counting(count)


@pytest.mark.parametrize("sent_first", ["root", "stream", "neither"])
@pytest.mark.parametrize("gives_steps", [False, True])
def test_a_streams_rows_get_the_step_that_the_run_had_at_their_call(run, sent_first, gives_steps):
    worker = Worker.remote()
    with Collector(run) as collector:
        root, local = collector.handle(), collector.handle("local")
        ray.get(worker.use.remote(collector.handle("far")))
        for step in range(4):
            local.log({"a": step})
            ray.get(worker.work.remote("a", [step], flush=sent_first == "stream"))
            root.log({"loss": 0.5}, step=step if gives_steps else None)
            if sent_first == "root":
                root.flush_sync()
        local.log({"a": 1}, root_step=1)
        with pytest.raises(ValueError, match="pass step="):
            root.log({"a": 1}, root_step=1)
    for name, steps in (("far", [0, 1, 2, 3]), ("local", [0, 1, 2, 3, 1])):
        assert [row["_root_iter"] for row in json_rows(run / name)] == steps


def test_the_drivers_exception_is_the_runs_ending(run):
    class DivergedError(Exception):
        def __init__(self, key, step):  # Pickle cannot make it again.
            super().__init__(f"{key} at {step}")

    with pytest.raises(DivergedError), Collector(run):
        raise DivergedError("loss", 7)
    with pytest.raises(KeyboardInterrupt), Collector(run):
        raise KeyboardInterrupt
    try:
        raise DivergedError("loss", 7)
    except DivergedError:
        Collector(run).close()
    attempts = open_run(run).attempts
    assert [attempt["status"] for attempt in attempts] == ["failed", "interrupted", "finished"]
    error = attempts[0]["error"]
    assert (error["type"], error["message"]) == ("DivergedError", "loss at 7")
    assert 'raise DivergedError("loss", 7)' in error["traceback"]


@pytest.mark.parametrize(("last_line", "status"), [("", "finished"), ("1 / 0", "failed")])
def test_a_driver_that_exits_without_closing_loses_nothing(run, cluster, script, last_line, status):
    code = f"""
        import sys, ray
        from steptally.integrations.ray import Collector
        ray.init(address=sys.argv[1])
        handle = Collector(sys.argv[2], flush_period=3).handle()
        handle.log(dict(a=0))
        ray.get(ray.remote(lambda handle: handle.log(dict(b=0))).remote(handle))
        {last_line}
    """
    script(code, cluster.address, run).finish(int(status == "failed"))
    assert values(run, "a") == values(run, "b") == [0]
    assert open_run(run).status == status


def test_rows_left_at_rays_shutdown_are_reported(run, cluster, script):
    code = """
        import sys, ray
        from steptally.integrations.ray import Collector
        ray.init(address=sys.argv[1])
        Collector(sys.argv[2], flush_period=3600).handle().log({"a": 0})
        ray.shutdown()
    """
    _, error = script(code, cluster.address, run).finish()
    assert "Ray has been shut down in this process. 1 unconfirmed rows" in error


@pytest.mark.parametrize("dies", [False, True])
def test_rows_that_are_written_but_unconfirmed_are_not_doubled(run, warned, dies):
    with Collector(run, flush_period=NEVER) as collector:
        handles = [collector.handle(), collector.handle("side")]
        (obstacle := run / ".steptally" / "collector.tmp").mkdir()
        for handle in handles:
            handle.log({"a": 0})
            with pytest.raises(WriteError, match="1 unconfirmed rows here stay queued"):
                handle.flush_sync()
        assert series(run, "a") == series(run / "side", "a") == counting(1)
        for handle in handles:
            handle.log({"a": 1})
        if dies:
            kill(process_of(collector._actor))
        obstacle.rmdir()
    assert series(run, "a") == series(run / "side", "a") == counting(2)


def test_a_collector_keeps_what_a_killed_actor_had_flushed(run):
    victim, other = Worker.remote(), Worker.remote()
    with Collector(run, flush_period=NEVER, config={"lr": 0.1}) as collector:
        ray.get([worker.use.remote(collector.handle()) for worker in (victim, other)])
        ray.get([victim.work.remote("a", range(100)), other.work.remote("b", range(100))])
        assert values(run, "a") == values(run, "b") == list(range(100))
        ray.get(victim.work.remote("a", range(100, 150), flush=False))
        ray.kill(victim)
        ray.get(other.work.remote("b", range(100, 200)))
    assert (values(run, "a"), values(run, "b")) == (list(range(100)), list(range(200)))
    assert [row["iter"] for row in json_rows(run)] == list(range(300))
    assert open_run(run).config == {"lr": 0.1}


def test_a_collector_that_is_killed_midway_loses_and_doubles_nothing(run):
    workers = {"a": Worker.remote(), "b": Worker.remote()}
    with Collector(run, flush_period=0.01) as collector:
        ray.get(workers["a"].use.remote(collector.handle(max_pending_bytes=1 << 16)))
        ray.get(workers["b"].use.remote(collector.handle("side", max_pending_bytes=1 << 16)))
        working = [worker.work.remote(key, range(30_000)) for key, worker in workers.items()]
        history = run / "history.json"
        for size in (100_000, 500_000):
            process = process_of(collector._actor)
            wait_until(lambda size=size: history.stat().st_size > size)
            kill(process)
        ray.get(working)
    assert series(run, "a") == series(run / "side", "b") == counting(30_000)


def test_a_batch_that_is_sent_again_is_written_once(run):
    rows = [pack_row({"a": n}, None, Stamps(time.time()), 1 << 20) for n in range(6)]
    with Collector(run) as collector:
        actor = collector._actor
        for delivery in [Delivery("s", None, 0, rows[:2])] * 2 + [Delivery("s", None, 0, rows[:4])]:
            assert ray.get(actor.receive.remote(delivery)) is None
        kill(process_of(actor))
        assert ray.get(actor.receive.remote(Delivery("s", None, 2, rows[2:]))) is None
    assert series(run, "a") == counting(6)


def test_rows_are_sent_on_the_tick_as_they_were_at_the_call(run):
    with Collector(run, flush_period=0.05) as collector:
        handle, pixels = collector.handle(), np.arange(2)
        before = time.time()
        handle.log({"a": np.float32(0.5), "more": {"pixels": pixels}}, step=7)
        after = time.time()
        pixels += 1
        with pytest.raises(TypeError, match="'bad'"):
            handle.log({"bad": object()})
        with pytest.raises(ValueError, match="reserved"):
            handle.log({"iter": 1})
        wait_until(lambda: handle.stats().written)
        assert logged(run) == [{"iter": 7, "a": 0.5, "more": {"pixels": [0, 1]}}]
        assert before <= json_rows(run)[0]["_time"] <= after
        handle.log({"a": 1})
    assert len(json_rows(run)) == 2  # The close flushed this process's handle.
    with pytest.raises(StorageClosedError):
        handle.log({"a": 2})


def test_a_handle_is_bounded_while_the_collector_stalls(run, warned):
    cap, row = 1 << 16, {"text": "x" * 1000}
    with Collector(run) as collector:
        # For the handles alone: on a busy machine the collector's own open takes longer.
        collector._settings = collector._settings._replace(stall_timeout=0.2)
        dropping, raising, waiting = (
            collector.handle(max_pending_bytes=cap, on_full=on_full)
            for on_full in ("drop", "raise", "wait")
        )
        with frozen(process_of(collector._actor)):
            for _ in range(200):
                dropping.log(row)
            for handle, error in ((raising, QueueFullError), (waiting, WriteError)):
                with pytest.raises(error, match="not logged"):
                    for _ in range(200):
                        handle.log(row)
            with pytest.raises(WriteError, match="stay queued"):
                asyncio.run(waiting.flush())
            counts = [handle.stats() for handle in (dropping, raising, waiting)]
        wait_until(lambda: not any(h.stats().pending_bytes for h in (dropping, raising, waiting)))
    assert all(0 < count.pending_bytes <= cap for count in counts)
    assert counts[0].accepted + counts[0].dropped == 200
    assert len(json_rows(run)) == sum(count.accepted for count in counts)


def test_a_handle_says_when_its_collector_is_gone(run):
    worker = Worker.remote()
    with Collector(run, flush_period=NEVER) as collector:
        ray.get(worker.use.remote(collector.handle()))
    with pytest.raises(WriteError, match="3 unconfirmed rows"):
        ray.get(worker.work.remote("a", range(3)))
    with pytest.raises(StorageClosedError, match="closed"):
        ray.get(worker.work.remote("a", range(3)))


def test_collectors_share_a_run_as_shards(run):
    with Collector(run, shard=0) as first, Collector(run, shard=1) as second:
        first.handle().log({"a": 0})
        second.handle().log({"a": 1})
    assert open_run(run).series("a") == ([0, 0], [0, 1])


def test_bad_arguments_are_refused_at_once(run):
    with Collector(run) as collector:
        with pytest.raises(StorageBusyError):
            Collector(run)
        for stream in ("../outside", "history.json"):
            with pytest.raises(ValueError, match="the stream"):
                collector.handle(stream)
        with pytest.raises(TypeError, match="handle"):
            pickle.dumps(collector)
    with pytest.raises(ValueError, match="flush_period"):
        Collector(run, flush_period=0)


def test_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("ray-cluster.md")
    for name in ("shared", "collected"):
        assert len(open_run(tmp_path / "runs" / name).series("reward")[0]) == 200
