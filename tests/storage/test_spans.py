"""`trace=True`: what a timer leaves in the stream `_trace`."""

import asyncio
import threading
import time

import pytest
import trio

from steptally import EventStorage, open_run

from support import json_rows


def test_a_span_has_its_key_time_task_and_step(run):
    async def work():
        with storage.scope("s"), storage.timer("outer"), storage.stream("eval").timer("inner"):
            pass

    async def named():
        await asyncio.create_task(work(), name="rollout")

    started = time.time()
    with EventStorage(run, 7, trace=True) as storage:
        asyncio.run(named())
        storage.step()
        trio.run(work)
        thread = threading.Thread(target=storage.timer("plain")(int), name="loader")
        thread.start()
        thread.join()
        with pytest.raises(KeyError), storage.timer("failed"):
            raise KeyError
    spans = json_rows(run / "_trace")
    assert [(s["key"], s["task"].rpartition(".")[2], s["_root_iter"]) for s in spans] == [
        *[("eval:inner", "rollout", 7), ("s/outer", "rollout", 7)],
        *[("eval:inner", "work", 8), ("s/outer", "work", 8)],
        *[("plain", "loader", 8), ("failed", "MainThread", 8)],
    ]
    inner, outer = spans[:2]
    assert inner["task_id"] == outer["task_id"]
    assert started - 1 < outer["start"] <= inner["start"] < time.time() + 1
    assert inner["duration"] < outer["duration"] == json_rows(run)[0]["s/outer/mean"]
    assert sorted(path.name for path in (run / "_trace").iterdir()) == [
        ".steptally",
        "history.json",
    ]


def test_spans_are_off_by_default_and_rewound_with_the_run(run):
    for options in ({}, {"trace": True}, {"trace": True, "resume": 3}):
        with EventStorage(run, **options) as storage:
            for _ in range(2):
                storage.timer("t")(int)()
                storage.step()
        assert open_run(run).streams == ["_trace"] * len(options.keys() & {"trace"})
    assert [span["_root_iter"] for span in json_rows(run / "_trace")] == [2, 3, 4]


def test_a_full_queue_costs_the_span_and_not_the_block(run, disk):
    with EventStorage(run, trace=True, max_pending_bytes=1 << 16, on_full="raise") as storage:
        disk.set("stall", operations=["write"])
        for _ in range(1000):
            storage.timer("t")(int)()
        dropped = storage.stats().dropped
        disk.mend()
    assert 0 < dropped == 1000 - len(json_rows(run / "_trace"))
    assert json_rows(run)[0]["t/count"] == 1000
