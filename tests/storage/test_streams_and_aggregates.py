"""Streams, and the means, totals and timers that join a row."""

import asyncio
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from steptally import EventStorage, StorageClosedError, get_event_storage

from support import counting, json_rows, logged, series


def test_a_stream_has_its_own_counter_and_closes_with_its_root(run):
    with EventStorage(run, 100) as storage:
        episodes = storage.stream("episodes")
        assert episodes is storage.stream("episodes")
        assert episodes.stream("eval") is storage.stream("episodes/eval")
        assert not (run / "episodes").exists()
        with episodes:
            assert get_event_storage() is episodes
            episodes.log({"r": 1})
        storage.step()
        episodes.put("r", 2)
        storage.stream("rollouts", sinks=["jsonl"]).log({"obs": np.ones(2)})
        with pytest.raises(ValueError, match="already writes"):
            storage.stream("rollouts", sinks=["csv"])
    with pytest.raises(StorageClosedError):
        episodes.log({"r": 3})
    assert logged(episodes.output_dir) == [
        {"iter": 0, "_root_iter": 100, "r": 1},
        {"iter": 1, "_root_iter": 101, "r": 2},
    ]
    assert sorted(path.name for path in (run / "rollouts").iterdir()) == [
        ".steptally",
        "history.json",
    ]
    with EventStorage(run) as storage:
        assert storage.stream("episodes").iter == 2


@pytest.mark.parametrize(
    "name",
    [
        "..",
        "../out",
        "/abs",
        "a/../../b",
        "a//b",
        "",
        "a\\b",
        "a\x00",
        ".steptally",
        "x" * 256,
        3,
        "history.json",
        "config.json",
        "notes.txt",
        "rank1",
    ],
)
def test_no_name_leaves_the_run_or_takes_anothers_place(run, name):
    EventStorage(run, shard=1).open().close()
    (run / "notes.txt").touch()
    with EventStorage(run) as storage:
        for call in (
            lambda: storage.stream(name),
            lambda: storage.put_image(name, [[0.0]]),
            lambda: storage.put_tensor(name, [0.0]),
            lambda: storage.put_artifact(name, ".txt", pytest.fail),
        ):
            with pytest.raises((TypeError, ValueError), match=r"stream|key"):
                call()
    assert json_rows(run) == []
    assert list(run.parent.iterdir()) == [run]


def test_aggregates_join_the_row_that_ends_the_step_and_reset(run):
    with EventStorage(run) as storage:
        storage.observe("r", 1.0)
        storage.observe("r", np.float32(4), weight=2)
        storage.observe("r", 100, weight=0)
        storage.log({"late": 1}, step=-1)
        storage.log({"a": 1})
        storage.log({"a": 2})
        with storage.scope("eval"):
            storage.observe("won", True)
    assert logged(run) == [
        {"iter": -1, "late": 1},
        {"iter": 0, "r/mean": 3.0, "r/min": 1.0, "r/max": 4.0, "r/count": 3, "a": 1},
        {"iter": 1, "a": 2},
        {"iter": 2} | {f"eval/won/{name}": 1 for name in ("mean", "min", "max", "count")},
    ]


def test_a_nan_shows_wherever_it_came():
    with EventStorage(None) as storage:
        for values in ([math.nan, 1.0], [1.0, math.nan, 2.0]):
            for value in values:
                storage.observe("r", value)
            storage.step()
            assert all(math.isnan(storage.get_last()[f"r/{n}"]) for n in ("mean", "min", "max"))


@pytest.mark.parametrize("clean", [True, False])
def test_totals_go_on_after_reopening(run, clean):
    for _ in range(3):
        start = time.perf_counter()
        with EventStorage(run) as storage:
            storage.count('fr"ames', 5)
            storage.count('fr"ames')
        assert json_rows(run)[-1]['fr"ames/per_second'] >= 6 / (time.perf_counter() - start)
        if not clean:
            (run / "history.json").touch()
    assert series(run, 'fr"ames/total') == [(0, 6), (1, 12), (2, 18)]


@pytest.mark.parametrize("value", ["1", None, ["1"], np.array(["a", "b"]), object()])
def test_aggregates_refuse_what_is_not_a_number(value):
    with EventStorage(None) as storage:
        for call in (storage.observe, storage.count, lambda k, v: storage.observe(k, 1, v)):
            with pytest.raises(TypeError, match="culprit"):
                call("culprit", value)
        for call in (
            lambda: storage.observe("culprit", 1, -1),
            lambda: storage.count("culprit", math.nan),
        ):
            with pytest.raises(ValueError, match="culprit"):
                call()
        storage.step()
        assert storage.get_last() is None


async def test_one_timer_in_every_form_and_many_tasks(run):
    async with EventStorage(run) as storage:
        timer = storage.timer("t")

        @timer
        async def decorated(seconds):
            await asyncio.sleep(seconds)
            return seconds

        async def block():
            async with timer:
                await asyncio.sleep(0.02)

        assert (await asyncio.gather(decorated(0.05), *(block() for _ in range(200))))[0] == 0.05
        timer(time.sleep)(0.02)
        with pytest.raises(KeyError), timer:
            time.sleep(0.02)
            raise KeyError
    (row,) = json_rows(run)
    assert row["t/count"] == 203
    assert row["t/min"] >= 0.019
    assert row["t/max"] >= 0.049


def test_hundreds_of_threads_lose_no_observation(run):
    def work(name):
        ready.wait()
        with storage.scope(f"group{name % 2}"):
            for n in range(100):
                storage.observe("v", float(n))
                storage.count("calls")
                if n % 25 == 0:
                    storage.step()
        storage.stream(f"s{name % 10}").log({"one": 1})

    ready = threading.Barrier(200)
    with EventStorage(run) as storage, ThreadPoolExecutor(200) as pool:
        list(pool.map(work, range(200)))
    rows = json_rows(run)
    for group in ("group0", "group1"):
        mine = [row for row in rows if f"{group}/v/count" in row]
        assert sum(row[f"{group}/v/count"] for row in mine) == 10_000
        total = sum(row[f"{group}/v/mean"] * row[f"{group}/v/count"] for row in mine)
        assert total == pytest.approx(100 * sum(range(100)))
        assert max(row.get(f"{group}/calls/total", 0) for row in rows) == 10_000
    for name in range(10):
        assert series(run / f"s{name}", "one") == [(step, 1) for step, _ in counting(20)]
