"""`alog`, with a device that finishes when the test says.

tests/integrations/real_tools has the real devices.
"""

import asyncio
import json
import math
import threading

import numpy as np
import pytest
import trio

from steptally import EventStorage, StorageClosedError, WriteError, read_stats

from support import PATIENCE_S, counting, json_rows, logged, series, wait_until


class Computing:
    """The part of JAX's interface that `alog` relies on."""

    shape = ()

    def __init__(self, result, is_ready=False):
        self.result = result
        self.ready = threading.Event()
        if is_ready:
            self.ready.set()

    def block_until_ready(self):
        assert threading.current_thread() is not threading.main_thread()
        assert self.ready.wait(PATIENCE_S)

    def item(self):
        self.block_until_ready()
        if isinstance(self.result, Exception):
            raise self.result
        return self.result


async def test_the_row_is_as_it_was_at_the_call(run):
    async with EventStorage(run, 5) as storage:
        episodes = storage.stream("episodes")
        episodes.put("lr", 0.1)
        episodes.observe("r", 2)
        loss, array = Computing(0.5), np.ones(2)
        row = {"nested": {"loss": [loss]}, "array": array}
        with episodes.scope("s"):
            logging = asyncio.create_task(episodes.alog(row))
        array[:] = row["late"] = 0
        storage.step()
        episodes.observe("r", 7)
        episodes.log({"other": 1})
        await asyncio.sleep(0)
        assert not logging.done()
        loss.ready.set()
        await logging
        assert episodes.iter == 2
    first, second = json_rows(run / "episodes")
    assert first.pop("_time") < second["_time"]
    assert (second["iter"], second["_root_iter"], second["r/mean"]) == (1, 6, 7)
    assert first == {
        "iter": 0,
        "_root_iter": 5,
        "lr": 0.1,
        "r/mean": 2,
        "r/min": 2,
        "r/max": 2,
        "r/count": 1,
        "s/nested": {"loss": [0.5]},
        "s/array": [1, 1],
    }


@pytest.mark.parametrize("step", [None, 3, 5, 9])
@pytest.mark.parametrize("wrap", [float, lambda n: Computing(n, is_ready=True)])
async def test_it_writes_what_log_writes(tmp_path, step, wrap):
    states = []
    for name in ("log", "alog"):
        async with EventStorage(tmp_path / name, 5) as storage:
            storage.put_scalars(lr=0.1, loss=9)
            storage.observe("r", 2)
            if name == "log":
                storage.log({"loss": 0.5}, step)
            else:
                await storage.alog({"loss": wrap(0.5)}, step)
            states.append((storage.iter, storage.get_last() | {"_time": 0}))
    assert states[0] == states[1]
    assert logged(tmp_path / "log") == logged(tmp_path / "alog")


async def test_rows_keep_their_order_whichever_device_is_first(run):
    async with EventStorage(run) as storage:
        values = [Computing(n) if n % 3 else n for n in range(1, 300)]
        logging = [storage.alog({"n": value}) for value in values]
        for value in reversed(values):
            if isinstance(value, Computing):
                value.ready.set()
        await asyncio.gather(*logging)
    assert read_stats(run, "n") == (list(range(299)), list(range(1, 300)))


@pytest.mark.parametrize("name", ["flush", "checkpoint", "aclose", "flush_sync", "checkpoint_sync"])
async def test_a_cancelled_one_is_still_written_and_waited_for(run, name):
    async with EventStorage(run) as storage:
        logging = asyncio.create_task(storage.alog({"loss": (loss := Computing(0.5))}))
        await asyncio.sleep(0)
        logging.cancel()
        call = getattr(storage, name)
        is_async = asyncio.iscoroutinefunction(call)
        waiting = asyncio.create_task(call() if is_async else asyncio.to_thread(call))
        assert not (await asyncio.wait([waiting], timeout=0.05))[0]
        loss.ready.set()
        mark = await waiting
        assert logged(run) == [{"iter": 0, "loss": 0.5}]
    if mark:
        EventStorage(run, resume=mark).open().close()
        assert len(logged(run)) == 1


async def test_a_mark_is_of_its_own_instant_while_rows_are_on_their_way(run):
    async with EventStorage(run) as storage:
        early, later = Computing(math.nan), Computing(9)
        storage.count("n")
        logging = [storage.alog({"loss": early}), storage.stream("s").alog({"a": np.ones(1)})]
        marking = asyncio.create_task(storage.checkpoint())
        await asyncio.sleep(0)
        storage.count("n")
        logging.append(storage.alog({"loss": later}))
        storage.log({"loss": 9})
        early.ready.set()
        mark = json.loads(json.dumps(await marking, allow_nan=False))
        later.ready.set()
        await asyncio.gather(*logging)
    kept = [row for row in json_rows(run) if not row["iter"]], json_rows(run / "s")
    with EventStorage(run, resume=mark) as storage:  # It does not open the stream.
        assert storage.iter == 1
        next_mark = storage.checkpoint_sync()
    for resume in (next_mark, mark):
        with EventStorage(run, resume=resume) as storage:
            assert storage.stream("s").iter == 1
        assert (json_rows(run), json_rows(run / "s")) == kept


async def test_a_bad_row_costs_no_pending_value(run, warned):
    async with EventStorage(run) as storage:
        storage.put("lr", 0.1)
        for bad in ({"culprit": object(), "a": Computing(1)}, [1]):
            with pytest.raises(TypeError, match=r"culprit|mapping"):
                await storage.alog(bad)
        assert storage.iter == 0
        with pytest.raises(TypeError, match=r"culprit.*out of memory"):
            await storage.alog({"culprit": Computing(RuntimeError("out of memory"), True)})
        unheard = Computing(RuntimeError("deleted"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(storage.alog({"unheard": unheard}), 0.01)
        unheard.ready.set()
        await storage.alog({"loss": Computing(0.5, True)})
    assert logged(run) == [{"iter": 0, "lr": 0.1}, {"iter": 2, "loss": 0.5}]
    assert len(warned) == 1
    assert "unheard" in warned[0]
    with pytest.raises(StorageClosedError):
        await storage.alog({"loss": 1})


@pytest.mark.slow
async def test_a_device_that_hangs_bounds_the_flush_and_the_close(run, warned):
    storage = await EventStorage(run, stall_timeout=2).aopen()
    storage.log({"before": 1})
    logging = storage.alog({"loss": (loss := Computing(0.5))})
    flushing = asyncio.create_task(storage.flush())
    await asyncio.sleep(0)
    await storage.aclose()
    with pytest.raises(WriteError, match="for a device"):
        await flushing
    loss.ready.set()
    with pytest.raises(StorageClosedError):
        await logging
    assert logged(run) == [{"iter": 0, "before": 1}]
    assert "1 row(s) are unwritten" in wait_until(lambda: warned)[0]


def test_each_thread_gets_a_step_of_its_own(run):
    async def train():
        for _ in range(300):
            storage.log({"n": 1})
            await storage.alog({"n": Computing(1, is_ready=True)})

    with EventStorage(run) as storage:
        threads = [threading.Thread(target=asyncio.run, args=[train()]) for _ in range(3)]
        for thread in threads:
            thread.start()
        trio.run(train)
        for thread in threads:
            thread.join()
    assert sorted(read_stats(run, "n")[0]) == list(range(2400))


def test_the_exit_waits_for_the_device(script, run):
    script("""
        import time
        from steptally import EventStorage

        class Slow:
            block_until_ready = None

            def item(self):
                time.sleep(0.3)
                return 0.5

        EventStorage("run").open().alog({"loss": Slow()}).close()
    """).finish()
    assert logged(run) == [{"iter": 0, "loss": 0.5}]


async def test_no_later_call_overtakes_it(run):
    async with EventStorage(run) as storage:
        storage.count("frames", 1)
        logging = storage.alog({"n": (slow := Computing(0))})
        storage.count("frames", 1)
        storage.log({"n": 1})
        storage.log_batch({"n": np.array([2, 3])})
        slow.ready.set()
        await logging
    assert series(run, "n") == counting(4)
    async with EventStorage(run) as storage:
        storage.count("frames", 1)
    assert series(run, "frames/total") == [(0, 1), (1, 2), (4, 3)]


KILLED_WHILE_WAITING = """
    import os, signal, threading
    from steptally import EventStorage

    class Hung:
        shape = ()
        block_until_ready = item = threading.Event().wait

    storage = EventStorage("run").open()
    waiting = storage.alog({"n": Hung()})
    storage.log({"n": 1})
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_loses_no_row_that_waits_behind_it(script, run):
    script(KILLED_WHILE_WAITING).finish(status=-9)
    EventStorage(run).open().close()  # It waits for the writer.
    assert series(run, "n") == [(1, 1)]
