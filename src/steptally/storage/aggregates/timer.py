"""`EventStorage.timer`, and the spans that timers log with `trace=True`."""

import functools
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from steptally.errors import QueueFullError, StorageClosedError
from steptally.schema.layout import Row
from steptally.util.background import current_task

if TYPE_CHECKING:
    from steptally.storage.backlog import Overload

Function = TypeVar("Function", bound=Callable[..., Any])


class _Block:
    """One use of a timer, linked to the block around it. Its `timer` is None once it has ended."""

    __slots__ = ("outer", "start", "timer")
    outer: "_Block | None"
    start: float
    timer: "Timer | None"


# Per task, so that one timer can be entered by many at once. A new task inherits its maker's
# blocks, so those are shared and not copied, and each drops out of the chain when it ends.
_innermost: ContextVar[_Block | None] = ContextVar("steptally_timers", default=None)


def _first_running(block: _Block | None) -> _Block | None:
    while block and block.timer is None:
        block = block.outer
    return block


class Timer:
    """Observes seconds: in a `with` or `async with` block, or as a decorator."""

    def __init__(self, observe: Callable[[float, float], None]) -> None:
        """`observe` takes a block's start, by `time.perf_counter`, and its seconds."""
        self._observe = observe
        self._last_start = 0.0

    def __enter__(self) -> Self:
        block = _Block()
        block.timer, block.outer = self, _first_running(_innermost.get())
        block.start = self._last_start = time.perf_counter()
        _innermost.set(block)
        return self

    def __exit__(self, kind: object = None, *details: object) -> None:
        now, start, block = time.perf_counter(), self._last_start, _innermost.get()
        while block and block.timer is not self:
            block = block.outer
        if block:
            start, block.timer, block.outer = block.start, None, _first_running(block.outer)
            _innermost.set(_first_running(_innermost.get()))
        try:
            self._observe(start, now - start)
        except ValueError:
            if kind is None:  # Or it would replace the block's own error.
                raise

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__(*exception)

    def __call__(self, function: Function) -> Function:
        import inspect  # Slow to import, so not before it is needed.

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a timer cannot decorate a generator; use it as a `with` block inside")

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def timed_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        return cast(Function, timed_async if inspect.iscoroutinefunction(function) else timed)


class Spans:
    """Logs each timed block as a row of the stream `_trace`."""

    def __init__(self, log: Callable[[Row], None], overload: "Overload") -> None:
        self._log = log
        self._overload = overload
        # One reading of the wall clock, which can jump: spans that nest must be seen to.
        self._clock_offset_s = time.time() - time.perf_counter()

    def add(self, key: str, start: float, seconds: float) -> None:
        """`start` is a reading of `time.perf_counter`."""
        name, owner = current_task() or ((thread := threading.current_thread()).name, thread)
        try:
            self._log(
                {
                    "key": key,
                    "start": start + self._clock_offset_s,
                    "duration": seconds,
                    "task": name,
                    "task_id": id(owner),
                }
            )
        except (QueueFullError, StorageClosedError):  # The block itself has succeeded.
            self._overload.dropped += 1
