"""What every contender offers, and steptally in its variants."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, perf_counter_ns
from typing import Any, ClassVar

import numpy as np

from benchmarks.checks import Logged
from benchmarks.workloads import SCOPE, Row, Workload
from steptally import EventStorage


class Contender(ABC):
    """`log(row)` records the next step, the time and the values, and leaves the row unchanged."""

    name: ClassVar[str]
    formats: tuple[str, ...] = ("jsonl",)
    is_awaited: ClassVar[bool] = False
    has_processes: ClassVar[bool] = False
    log: Callable[[Row], Any]

    def __init__(self, directory: Path, workload: Workload) -> None:
        self.directory = directory
        self.workload = workload
        self.step = 0
        self.logged = Logged()

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def flush(self) -> None:
        """Hand the rows so far to the operating system. Nobody fsyncs."""

    async def finish(self) -> None:
        """The final flush. The files are checked straight after it."""
        await self.flush()

    @abstractmethod
    async def close(self) -> None: ...

    async def time_burst(self, rows: list[Row]) -> float:
        """Log the rows back to back, and return the seconds taken."""
        self.logged.add(rows)
        log, start = self.log, perf_counter()
        if self.is_awaited:
            for row in rows:
                await log(row)
        else:
            for row in rows:
                log(row)
        return perf_counter() - start

    async def time_calls(self, rows: list[Row]) -> list[float]:
        """Return each call's microseconds, which include one reading of the clock."""
        self.logged.add(rows)
        log, is_awaited, times_ns = self.log, self.is_awaited, []
        for row in rows:
            start = perf_counter_ns()
            if is_awaited:
                await log(row)
            else:
                log(row)
            times_ns.append(perf_counter_ns() - start)
        return [time_ns / 1000 for time_ns in times_ns]


class Nothing(Contender):
    name = "no logging"
    formats = ()

    def log(self, row: Row) -> None: ...
    async def open(self) -> None: ...
    async def flush(self) -> None: ...
    async def close(self) -> None: ...


class Steptally(Contender):
    name = "steptally"
    formats = ("jsonl", "csv", "tensorboard")
    has_processes = True
    workers: ClassVar[int | None] = None

    async def open(self) -> None:
        if self.workload.kind == "rollouts":
            self.formats = ("jsonl",)  # As the manual advises for rollouts.
        self.storage = EventStorage(self.directory, sinks=self.formats, workers=self.workers)
        await self.storage.aopen()
        self.log = self._log_image if self.workload.kind == "images" else self.storage.log

    def _log_image(self, row: Row) -> None:
        self.storage.put_image("frame", row["frame"])
        self.storage.step()

    async def flush(self) -> None:
        await self.storage.flush(durable=False)

    async def close(self) -> None:
        await self.storage.aclose()


class SteptallyJsonl(Steptally):
    name = "steptally, JSONL alone"
    formats = ("jsonl",)


class SteptallyNoPool(Steptally):
    name = "steptally, workers=0"
    workers = 0


class SteptallyScoped(Steptally):
    name = "steptally, in a scope"

    async def time_burst(self, rows: list[Row]) -> float:
        with self.storage.scope(SCOPE):
            self.log = self.storage.log
            elapsed = await super().time_burst(rows)
        self.logged.last_row = {f"{SCOPE}/{key}": value for key, value in rows[-1].items()}
        return elapsed


class SteptallyBatch(Steptally):
    name = "steptally, log_batch()"

    async def time_burst(self, rows: list[Row]) -> float:
        self.logged.add(rows)
        columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        start = perf_counter()
        self.storage.log_batch(columns)
        return perf_counter() - start


class SteptallyPuts(Steptally):
    name = "steptally, put()s and step()"

    async def time_burst(self, rows: list[Row]) -> float:
        self.logged.add(rows)
        # Written out, as in a training loop. Walking a dict would cost more than the calls do.
        k0, k1, k2, k3, k4, k5, k6, k7, k8, k9 = rows[0]
        values = [tuple(row.values()) for row in rows]
        put, step, start = self.storage.put, self.storage.step, perf_counter()
        for v0, v1, v2, v3, v4, v5, v6, v7, v8, v9 in values:
            put(k0, v0)
            put(k1, v1)
            put(k2, v2)
            put(k3, v3)
            put(k4, v4)
            put(k5, v5)
            put(k6, v6)
            put(k7, v7)
            put(k8, v8)
            put(k9, v9)
            step()
        return perf_counter() - start
