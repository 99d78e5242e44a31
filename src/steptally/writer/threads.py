"""Threads for the writer's blocking calls.

The standard executors would let a few stalled files take every thread, and they refuse work in
`atexit`, which is when a writer on a thread does its last.
"""

import asyncio
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

from steptally.background import fulfil

P = ParamSpec("P")
T = TypeVar("T")

_USUAL_THREADS = 8
_STUCK_S = 0.02
_IDLE_S = 60


class GrowingExecutor(Executor):
    """Keeps a few threads, and adds one whenever all of them are stuck."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0
        self._last_start = 0.0

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._unfinished += 1
            short = self._unfinished > self._threads
        self._calls.put((future, partial(fn, *args, **kwargs)))
        if short and self._threads < _USUAL_THREADS:
            self._grow()
        elif short:
            asyncio.get_running_loop().call_later(_STUCK_S, self._grow_if_stuck, future)
        return future

    def _grow_if_stuck(self, future: Future[Any]) -> None:
        if future.running() or future.done():
            return
        if time.monotonic() - self._last_start >= _STUCK_S:
            self._grow()
        asyncio.get_running_loop().call_later(_STUCK_S, self._grow_if_stuck, future)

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
        """Run one call, or return False once this thread has retired."""
        try:
            future, call = self._calls.get(timeout=timeout_s)
        except queue.Empty:
            with self._lock:
                needed = timeout_s > 0 and self._unfinished >= self._threads
                self._threads -= not needed
            return needed
        self._last_start = time.monotonic()
        if future.set_running_or_notify_cancel():
            fulfil(future, call)
        with self._lock:
            self._unfinished -= 1
        return True


executor = GrowingExecutor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=executor.reset)


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await asyncio.wrap_future(executor.submit(function, *args, **kwargs))
