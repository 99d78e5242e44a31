"""Threads for the writer's blocking calls.

The standard executors would let a few stalled files take every thread, and they refuse work in
`atexit`, which is when a writer on a thread does its last.
"""

import asyncio
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_USUAL_THREADS = 8
_STUCK_S = 0.02
_IDLE_S = 60


class _Threads:
    """Keeps a few threads, and adds one whenever all of them are stuck."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._given = self._begun = self._unfinished = 0
        self._last_start = 0.0

    def start(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._given += 1
            self._unfinished += 1
            is_short, number = self._unfinished > self._threads, self._given
        self._jobs.put(job)
        if is_short and self._threads < _USUAL_THREADS:
            self._grow()
        elif is_short:
            asyncio.get_running_loop().call_later(_STUCK_S, self._grow_if_stuck, number)

    def _grow_if_stuck(self, number: int) -> None:
        if self._begun < number:
            if time.monotonic() - self._last_start >= _STUCK_S:
                self._grow()
            asyncio.get_running_loop().call_later(_STUCK_S, self._grow_if_stuck, number)

    def _grow(self) -> None:
        with self._lock:
            self._threads += 1
        try:
            threading.Thread(target=self._work, name="steptally-disk", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting, so do the work here.
            while self._take_one(0):
                pass

    def _work(self) -> None:
        while self._take_one(_IDLE_S):
            pass

    def _take_one(self, timeout_s: float) -> bool:
        """Run one job, or return False once this thread has retired."""
        try:
            job = self._jobs.get(timeout=timeout_s)
        except queue.Empty:
            with self._lock:
                needed = timeout_s > 0 and self._unfinished >= self._threads
                self._threads -= not needed
            return needed
        self._begun += 1
        self._last_start = time.monotonic()
        job()
        with self._lock:
            self._unfinished -= 1
        return True


_threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.reset)


class _Trip:
    """Calls that go to a thread together, and whose results come back together."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._calls: deque[tuple[asyncio.Future[Any], Callable[[], Any]]] = deque()
        self._results: deque[tuple[asyncio.Future[Any], Callable[[Any], None], Any]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    def add(
        self, call: Callable[[], T], future: asyncio.Future[T] | None = None
    ) -> asyncio.Future[T]:
        future = future or self.loop.create_future()
        self._calls.append((future, call))
        return future

    def leave(self) -> None:
        if len(self._calls) > 1:
            self._timer = self.loop.call_later(_STUCK_S, self._split_up)
        _threads.start(self._make_calls)  # Last, or the thread would wake only to wait for the GIL.

    def _make_calls(self) -> None:
        for future, call in _drain(self._calls):
            try:
                if not future.cancelled():
                    self._results.append((future, future.set_result, call()))
            except BaseException as error:
                self._results.append((future, future.set_exception, error))
        with suppress(RuntimeError):  # The loop has ended.
            self.loop.call_soon_threadsafe(self._hand_back)

    def _hand_back(self) -> None:
        if self._timer:
            self._timer.cancel()
        for future, settle, outcome in _drain(self._results):
            if not future.cancelled():
                settle(outcome)

    def _split_up(self) -> None:
        """One call is slow, and must hold up neither those before it nor those after."""
        self._hand_back()
        for future, call in _drain(self._calls):
            alone = _Trip()
            alone.add(call, future)
            alone.leave()


def _drain(items: deque[T]) -> Iterator[T]:
    with suppress(IndexError):
        while True:
            yield items.popleft()


class SharedTrips(Executor):
    """For calls that cost less than a trip: those of one turn of the loop share one."""

    def __init__(self) -> None:
        self._boarding: _Trip | None = None

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Return an asyncio future, which `run_in_executor` passes on as it is."""
        if self._boarding is None:
            self._boarding = _Trip()
            self._boarding.loop.call_soon(self._leave, self._boarding)
        return self._boarding.add(partial(fn, *args, **kwargs))

    def _leave(self, trip: _Trip) -> None:
        self._boarding = None
        trip.leave()


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    trip = _Trip()
    future = trip.add(partial(function, *args, **kwargs))
    trip.leave()
    return await future
