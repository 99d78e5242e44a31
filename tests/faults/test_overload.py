"""More rows than the disk takes."""

import asyncio
import os
import threading

import psutil
import pytest

from steptally import EventStorage, QueueFullError, WriteError

from support import counting, descendants, json_rows, series, wait_until, writer_of

CAP = 1 << 20
PADDING = "x" * 1000


def test_raise_refuses_the_row_and_keeps_the_pending_values(run, disk):
    with EventStorage(run, on_full="raise", max_pending_bytes=CAP) as storage:
        disk.set("stall")
        with pytest.raises(QueueFullError, match=r"max_pending_bytes=1,048,576.*drain"):
            while True:
                storage.put("n", storage.iter)
                storage.log({"padding": PADDING})
        accepted = storage.iter
        assert 0.8 * CAP < storage.stats().pending_bytes <= CAP
        disk.mend()
        storage.flush_history()
    assert series(run, "n") == counting(accepted + 1)


def test_drop_counts_reports_and_keeps_the_steps(run, disk, warned):
    with EventStorage(run, on_full="drop", max_pending_bytes=CAP) as storage:
        disk.set("stall")
        for n in range(5000):
            storage.log({"n": n, "padding": PADDING})
        stats = storage.stats()
        assert stats.accepted + stats.dropped == storage.iter == 5000
        wait_until(lambda: warned)
        disk.mend()
        storage.flush_history()
        storage.log({"n": 5000})
    assert series(run, "n") == [*counting(stats.accepted), (5000, 5000)]
    assert len(warned) == 2
    assert f"{stats.dropped:,} rows were dropped" in warned[1]


def test_wait_blocks_warns_once_and_loses_nothing(run, disk, warned):
    def produce():
        for n in range(5000):
            storage.log({"n": n, "padding": PADDING})

    with EventStorage(run, max_pending_bytes=CAP) as storage:
        disk.set("stall")
        thread = threading.Thread(target=produce)
        thread.start()
        wait_until(lambda: warned)
        assert storage.iter < 1100
        disk.mend()
        thread.join()
    assert series(run, "n") == counting(5000)
    assert len(warned) == 1


def test_wait_raises_when_the_writer_is_failing(run, disk):
    with EventStorage(run, max_pending_bytes=CAP) as storage:
        disk.set("fail")
        with pytest.raises(WriteError, match=r"not logged.*No space") as caught:
            while True:
                storage.log({"n": storage.iter, "padding": PADDING})
        assert isinstance(caught.value, QueueFullError)
        disk.mend()
    assert series(run, "n") == counting(storage.iter)


async def test_drain_keeps_the_queue_from_filling(run, disk):
    async def produce():
        for _ in range(5000):
            storage.log({"n": storage.iter, "padding": PADDING})
            await storage.drain()

    async with EventStorage(run, on_full="raise", max_pending_bytes=CAP) as storage:
        disk.set("stall")
        producing = asyncio.create_task(produce())
        while not disk.calls():
            await asyncio.sleep(0.001)
        assert not producing.done()
        disk.mend()
        await producing
    assert series(run, "n") == counting(5000)


def test_rows_near_the_cap_follow_one_another(run, warned):
    with EventStorage(run, sinks=["jsonl"], max_pending_bytes=CAP) as storage:
        for size in (CAP - 100, 10, CAP - 100, CAP // 2, CAP - 100):
            storage.log({"text": "x" * size})
    assert len(json_rows(run)) == 5


def own_memory(process):
    """Resident bytes that are not the shared queue's."""
    status = dict(line.split(":") for line in open(f"/proc/{process.pid}/status"))  # noqa: SIM115
    return int(status["RssAnon"].split()[0]) << 10


def queue_memory(storage):
    return os.fstat(storage._open_run._client.memory.fd).st_blocks * 512


def test_memory_stays_capped_while_a_gigabyte_is_offered(run, disk):
    cap, text = 160 << 20, "x" * 100_000
    with EventStorage(run, on_full="drop", max_pending_bytes=cap, workers=0) as storage:
        processes = [psutil.Process(), writer_of()]
        before = sum(map(own_memory, processes))
        disk.set("stall", path="progress.csv")
        for _ in range(10_000):
            storage.log({"text": text})
        accepted = storage.stats().accepted
        wait_until(lambda: (run / "history.json").stat().st_size > accepted * len(text))
        assert queue_memory(storage) < cap + (5 << 20)
        # Batches in hand and freed memory level off near 60 MiB; the backlog would be the cap.
        assert sum(map(own_memory, processes)) - before < 96 << 20
        assert descendants("worker") == []
        disk.mend()
        storage.flush_history()
        assert queue_memory(storage) < cap // 8 + (2 << 20)


@pytest.mark.parametrize("sizes", [(9, 9, 9), (0.9, 15.9, 15.9)])
def test_an_empty_queue_is_never_full(run, sizes):
    with EventStorage(run, sinks=["jsonl"], max_pending_bytes=16 << 20, on_full="raise") as storage:
        for size in sizes:
            storage.log({"text": "x" * int(size * 2**20)})
            storage.flush_history()
    assert len(json_rows(run)) == 3


def test_a_close_keeps_pending_values_far_past_the_cap(run):
    with EventStorage(run, sinks=["jsonl"], max_pending_bytes=CAP, on_full="drop") as storage:
        for n in range(16):
            storage.stream(f"s{n}").put("text", "x" * (CAP // 2))
    assert [len(json_rows(run / f"s{n}")) for n in range(16)] == [1] * 16
