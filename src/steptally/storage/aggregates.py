"""Running means, totals and timers, which join the row that ends the step."""

import functools
import inspect
import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# Per task, so that one timer can be entered by many at once.
_started: ContextVar[tuple[tuple["Timer", float], ...]] = ContextVar("steptally_timers", default=())


class Aggregates:
    def __init__(self, totals: dict[str, float]) -> None:
        self.totals = dict(totals)  # As last written.
        self._running = dict(totals)
        self._lock = threading.RLock()  # Reentrant: a signal handler may end the step.
        self._observed: dict[str, list[float]] = {}
        self._counted: dict[str, float] = {}
        self._reported_at: dict[str, float] = {}
        self._last_report = time.perf_counter()

    def observe(self, key: str, value: float, weight: float) -> None:
        with self._lock:
            if (sums := self._observed.get(key)) is None:
                self._observed[key] = [value * weight, weight, value, value]
                return
            sums[0] += value * weight
            sums[1] += weight
            if value < sums[2] or value != value:
                sums[2] = value
            if value > sums[3] or value != value:
                sums[3] = value

    def count(self, key: str, n: float) -> None:
        with self._lock:
            total = self._running.get(key, 0) + n
            if not -(2**63) <= total < 2**63 and (isinstance(total, int) or not math.isfinite(n)):
                raise ValueError(f"{key!r}: adding {n!r} would take its total out of range")
            self._running[key] = total
            self._counted[key] = self._counted.get(key, 0) + n

    def take(self) -> dict[str, float]:
        """Return the values for this step's row, and start afresh."""
        row: dict[str, float] = {}
        with self._lock:
            observed, self._observed = self._observed, {}
            counted, self._counted = self._counted, {}
            for key, (weighted_sum, weight, lowest, highest) in observed.items():
                row[f"{key}/mean"] = weighted_sum / weight
                row[f"{key}/min"], row[f"{key}/max"], row[f"{key}/count"] = lowest, highest, weight
            now = time.perf_counter()
            for key, added in counted.items():
                elapsed = now - self._reported_at.get(key, self._last_report)
                row[f"{key}/total"] = self.totals[key] = self._running[key]
                row[f"{key}/per_second"] = added / max(elapsed, 1e-9)
                self._reported_at[key] = now
            self._last_report = now
        return row


class Timer:
    """Observes seconds: in a `with` or `async with` block, or as a decorator."""

    def __init__(self, observe: Callable[[float], None]) -> None:
        self._observe = observe
        self._last_start = 0.0

    def __enter__(self) -> Self:
        self._last_start = time.perf_counter()
        _started.set((*_started.get(), (self, self._last_start)))
        return self

    def __exit__(self, *exception: object) -> None:
        now, start, running = time.perf_counter(), self._last_start, _started.get()
        for index in reversed(range(len(running))):
            if running[index][0] is self:
                start = running[index][1]
                _started.set(running[:index] + running[index + 1 :])
                break
        self._observe(now - start)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()

    def __call__(self, function: Function) -> Function:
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
