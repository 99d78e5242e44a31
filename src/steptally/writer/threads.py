"""How the writer's tasks wait: for blocking calls on threads, and for each other.

The standard executors would let a few stalled files take every thread, and they refuse work in
`atexit`, which is when a writer on a thread does its last.
"""

import asyncio
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_Call = tuple[asyncio.Future[Any], Callable[[], Any]]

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

    @property
    def are_idle(self) -> bool:
        return not self._unfinished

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


def wait_until_idle(timeout_s: float) -> bool:
    """Block, and say whether all calls have ended."""
    deadline = time.monotonic() + timeout_s
    while not _threads.are_idle:
        if time.monotonic() > deadline:
            return False
        time.sleep(_STUCK_S)
    return True


class _Trip:
    """Calls that go to a thread together, and whose results come back together."""

    def __init__(self, loop: asyncio.AbstractEventLoop, calls: Iterable[_Call]) -> None:
        self._loop = loop
        self._calls = deque(calls)
        self._results: deque[tuple[asyncio.Future[Any], Callable[[Any], None], Any]] = deque()
        self.is_back = False
        _threads.start(self._make_calls)  # Last, or the thread would wake only to wait for the GIL.

    def split_up(self) -> None:
        """Give each remaining call its own trip, so that a slow one holds up no other."""
        while call := self._next_call():
            _Trip(self._loop, [call])
        self._hand_back()  # Last: the slow one may have ended meanwhile, and the next be stuck.

    def _next_call(self) -> _Call | None:
        try:
            return self._calls.popleft() if self._calls else None
        except IndexError:  # The loop and the thread both take them.
            return None

    def _make_calls(self) -> None:
        while call := self._next_call():
            future, function = call
            try:
                if not future.cancelled():
                    self._results.append((future, future.set_result, function()))
            except StopIteration as error:  # A future refuses it, and would never be done.
                failure = RuntimeError("a call on a thread raised StopIteration")
                failure.__cause__ = error
                self._results.append((future, future.set_exception, failure))
            except BaseException as error:
                self._results.append((future, future.set_exception, error))
        self.is_back = True
        with suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(self._hand_back)

    def _hand_back(self) -> None:
        while self._results:
            future, settle, outcome = self._results.popleft()
            if not future.cancelled():
                settle(outcome)


class SharedTrips(Executor):
    """Runs quick calls. Those of one iteration of the loop share one round trip to a thread.

    Most of a flush's time goes to waking threads, so the outputs' appends travel together. A trip
    that is still away after 10 to 20 ms is split up, so that a stalled file holds up no other.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._unsent: list[_Call] = []
        self._is_scheduled = False
        self._watched: list[_Trip] = []

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Return an asyncio future, which `run_in_executor` passes on as it is."""
        future: asyncio.Future[T] = asyncio.Future(loop=self._loop)
        self._unsent.append((future, partial(fn, *args, **kwargs)))
        self.send_soon()
        return future

    def send_soon(self) -> None:
        """Send the calls to a thread once the tasks that have been woken so far have run."""
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._send)

    def _send(self) -> None:
        calls, self._unsent, self._is_scheduled = self._unsent, [], False
        if calls:
            if not self._watched:  # One timer does for all.
                self._loop.call_later(_STUCK_S / 2, self._watch, 0)
            self._watched.append(_Trip(self._loop, calls))

    def _watch(self, overdue: int) -> None:
        """Split up the first `overdue` trips, which were already under way at the last check."""
        for trip in self._watched[:overdue]:
            trip.split_up()
        self._watched = [trip for trip in self._watched[overdue:] if not trip.is_back]
        if self._watched:
            self._loop.call_later(_STUCK_S / 2, self._watch, len(self._watched))


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    _Trip(loop, [(future, partial(function, *args, **kwargs))])
    return await future


class Waker:
    """Wakes one task, at half the cost of an `asyncio.Event`. A flush wakes several.

    A wake while the task is busy is lost, so the task looks for work before each wait.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_awaited(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.Future(loop=self._loop)
        return self._waiter

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
