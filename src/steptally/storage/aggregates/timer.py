"""`EventStorage.timer`."""

import functools
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# Per task, so that one timer can be entered by many at once.
_started: ContextVar[tuple[tuple["Timer", float], ...]] = ContextVar("steptally_timers", default=())


class Timer:
    """Observes seconds: in a `with` or `async with` block, or as a decorator."""

    def __init__(self, observe: Callable[[float, float], None]) -> None:
        """`observe` takes a block's start, by `time.perf_counter`, and its seconds."""
        self._observe = observe
        self._last_start = 0.0

    def __enter__(self) -> Self:
        self._last_start = time.perf_counter()
        _started.set((*_started.get(), (self, self._last_start)))
        return self

    def __exit__(self, kind: object = None, *details: object) -> None:
        now, start, running = time.perf_counter(), self._last_start, _started.get()
        for index in reversed(range(len(running))):
            if running[index][0] is self:
                start = running[index][1]
                _started.set(running[:index] + running[index + 1 :])
                break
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
