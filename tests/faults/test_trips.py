"""Appends share a trip to a thread, and one that is stuck must hold up no other."""

import asyncio
import threading

import pytest

from steptally.writer import threads
from steptally.writer.threads import SharedTrips

from support import PATIENCE_S


async def test_the_calls_of_one_turn_keep_their_own_outcomes():
    trips = SharedTrips()
    calls = [trips.submit(int, text) for text in ("1", "one", "3")]
    first, second, third = await asyncio.gather(*calls, return_exceptions=True)
    assert (first, type(second), third) == (1, ValueError, 3)


@pytest.mark.parametrize("pause_s", [0, 0.005, 0.015, 0.1])
async def test_a_stuck_call_holds_up_none_however_soon_it_follows_another_trip(pause_s):
    trips, mended, stuck = SharedTrips(), threading.Event(), []
    try:
        for _ in range(3):
            await trips.submit(int)
            await asyncio.sleep(pause_s)
            before = trips.submit(str, "before")
            stuck.append(trips.submit(mended.wait))
            others = asyncio.gather(before, trips.submit(str, "after"))
            assert await asyncio.wait_for(others, PATIENCE_S) == ["before", "after"]
        assert not any(call.done() for call in stuck)
    finally:
        mended.set()
    assert await asyncio.gather(*stuck) == [True] * 3


async def test_a_slow_call_that_ends_as_its_trip_is_split_waits_for_no_later_one(monkeypatch):
    monkeypatch.setattr(threads, "_threads", type(threads._threads)())  # Splitting must start some.
    trips, was_split, mended = SharedTrips(), threading.Event(), threading.Event()
    slow = trips.submit(was_split.wait)
    later = [trips.submit(was_split.set), *(trips.submit(mended.wait) for _ in range(3))]
    try:
        assert await asyncio.wait_for(slow, PATIENCE_S)
    finally:
        mended.set()
    await asyncio.gather(*later)


async def test_a_stop_iteration_on_a_thread_ends_the_wait():
    with pytest.raises(RuntimeError, match="StopIteration"):
        await asyncio.wait_for(threads.in_thread(next, iter(())), 30)
