"""Where a batch is encoded: on the loop, on a thread, or in a pool of worker processes.

- A small batch is encoded on the loop, since handing it over would cost as much as encoding it.
- Long rows of text or arrays go to several threads at once, since the C releases the GIL.
- Work for Python, such as media, goes to one thread, and to the pool once the writer is behind.
- A huge batch always goes to the pool, since a worker's memory goes back to the system.

The pool is not `anyio.to_process`, which moves data through the event loop 64 KB at a time and
cannot say whether a worker is ready. Here a thread moves each batch in a few calls, without
the GIL.
"""

import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import anyio
from anyio.abc import TaskGroup

from steptally.core.consumer import Batch
from steptally.formats.sink import is_custom
from steptally.writer.encoding import Encoded, Job, encode, join, load_encoder
from steptally.writer.output import Output
from steptally.writer.threads import in_thread
from steptally.writer.worker import receive_encoded, receive_frame, send_frame

_WORKER_CODE = "from steptally.writer.worker import main; main()  # steptally worker"
_SOCKET_BUFFER_BYTES = 2 << 20
_QUICK_BYTES = 128 << 10  # Of records that Python must encode.
_QUICK_BATCH_BYTES = 1 << 20
_QUICK_COMPRESSED_BYTES = 16 << 10
_HUGE_BYTES = 8 << 20
_TRIES = 3
_HUGE_TRIES = 2  # Each takes long, and the rows behind it wait.
_IDLE_S = 30.0
_STUCK_S = 5.0
_RETRY_START_S = 1.0


async def _encode_on_a_thread(job: Job, pieces: Sequence[Any]) -> Encoded:
    with suppress(MemoryError):
        return await in_thread(encode, job, pieces)
    return await in_thread(encode, replace(job, distrust="all"), pieces)


class Worker:
    """The writer's end of one worker process. Its methods block."""

    def __init__(self) -> None:
        self._connection, theirs = socket.socketpair()
        with theirs:
            for end in (self._connection, theirs):  # Fewer switches between the two processes.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_CODE, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
            )
        try:
            receive_frame(self._connection)
        except OSError:
            self.end()
            raise
        self.last_used = time.monotonic()

    def encode(self, job: Job, pieces: Sequence[Any]) -> Encoded | None:
        self.last_used = time.monotonic()
        send_frame(self._connection, [pickle.dumps(job)])
        send_frame(self._connection, pieces)
        encoded = receive_encoded(self._connection)
        self.last_used = time.monotonic()
        return encoded

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


class Pool:
    """The worker processes, shared by every run. They start on demand and end when idle."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._workers: set[Worker] = set()
        self._idle: list[Worker] = []
        self._starting = 0
        self._no_start_before = 0.0
        self._changed = anyio.Event()

    @property
    def is_ready(self) -> bool:
        return bool(self._workers)

    def grow_to(self, size: int) -> None:
        if time.monotonic() >= self._no_start_before:
            # One that is stuck in a run's encoder must not be missed by the other runs.
            since = time.monotonic() - _STUCK_S
            usable = sum(w.last_used > since or w in self._idle for w in self._workers)
            for _ in range(size - usable - self._starting):
                self._starting += 1
                self._tasks.start_soon(self._host_worker)

    async def encode(self, job: Job, pieces: Sequence[Any], size: int) -> Encoded:
        """Encode in a worker. A batch that keeps killing workers is halved down to its cause."""
        tries = _HUGE_TRIES if sum(map(len, pieces)) >= _HUGE_BYTES else _TRIES
        for _ in range(tries if len(job.part) in (1, job.rows) else 1):
            if (worker := await self._take(size)) is None:
                return await _encode_on_a_thread(job, pieces)
            try:
                encoded = await in_thread(worker.encode, job, pieces)
            except OSError:
                await self._retire(worker)
            except anyio.get_cancelled_exc_class():
                self._tasks.start_soon(self._retire, worker)
                raise
            else:
                self._offer(worker)
                return encoded or await _encode_on_a_thread(job, pieces)
        if len(job.part) > 1:
            half = len(job.part) // 2
            first = await self.encode(replace(job, part=job.part[:half]), pieces, size)
            states = {key: chunk.state for key, chunk in first.chunks.items() if chunk.state}
            rest = replace(job, part=job.part[half:], states=job.states | states)
            return join(job, first, await self.encode(rest, pieces, size))
        if job.distrust is None and any(
            is_custom(load_encoder(s).sink) for s in job.sinks.values()
        ):
            return await self.encode(replace(job, distrust="custom"), pieces, size)
        return await in_thread(encode, replace(job, distrust="all"), pieces)

    def end(self) -> None:
        for worker in self._workers:
            worker.end()

    async def _take(self, size: int) -> Worker | None:
        """Return a live, idle worker, or None if none can be started."""
        while True:
            self.grow_to(size)
            if self._idle:
                if not (worker := self._idle.pop()).has_ended():
                    return worker
                await self._retire(worker)
            elif self._workers or self._starting:
                with anyio.move_on_after(_STUCK_S / 5):
                    await self._changed.wait()
            else:
                return None

    async def _host_worker(self) -> None:
        try:
            worker = await in_thread(Worker)
        except OSError:
            self._no_start_before = time.monotonic() + _RETRY_START_S
            return
        finally:
            self._starting -= 1
            self._announce()
        self._workers.add(worker)
        self._offer(worker)
        while worker in self._workers:
            await anyio.sleep(_IDLE_S / 2)
            if worker in self._idle and time.monotonic() - worker.last_used > _IDLE_S:
                self._idle.remove(worker)
                await self._retire(worker)

    def _offer(self, worker: Worker) -> None:
        self._idle.append(worker)
        self._announce()

    async def _retire(self, worker: Worker) -> None:
        self._workers.discard(worker)
        self._announce()
        await in_thread(worker.end)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()


def _python_bytes(batch: Batch, outputs: list[Output]) -> int:
    return batch.unusual_bytes if all(output.is_native for output in outputs) else batch.size


def _has_custom(outputs: list[Output]) -> bool:
    return any(map(attrgetter("is_custom"), outputs))


class Dispatcher:
    """Chooses where each batch of one run is encoded.

    `distrusts_sinks` means that writers have been dying, so that only workers encode.
    """

    def __init__(self, pool: Pool, workers: int, *, distrusts_sinks: bool) -> None:
        self._pool = pool
        self._workers = workers
        self._distrusts_sinks = distrusts_sinks
        self._one_at_a_time = anyio.Lock(fast_acquire=True)

    def is_quick(self, batch: Batch, outputs: list[Output]) -> bool:
        """Say whether to encode it on the loop: handing it over would cost about as much."""
        if self._distrusts_sinks or _has_custom(outputs) or batch.size >= _QUICK_BATCH_BYTES:
            return False
        if batch.size >= _QUICK_COMPRESSED_BYTES and any(each.compresses for each in outputs):
            return False
        return batch.size < _QUICK_BYTES or _python_bytes(batch, outputs) < _QUICK_BYTES

    async def encode(
        self,
        job: Job,
        pieces: Sequence[Any],
        batch: Batch,
        outputs: list[Output],
        *,
        is_behind: bool,
    ) -> Encoded:
        if self._distrusts_sinks and job.rows:
            return await self._pool.encode(job, pieces, max(self._workers, 1))
        needs_gil = _python_bytes(batch, outputs) >= _QUICK_BYTES
        # While the writer keeps up, workers would only take cores and memory from the training. A
        # huge batch is worth waiting for one, since the writer would keep the memory.
        is_huge = batch.size >= _HUGE_BYTES
        if self._workers and (is_huge or (is_behind and needs_gil)):
            self._pool.grow_to(self._workers)
            if self._pool.is_ready or is_huge:
                return await self._pool.encode(job, pieces, self._workers)
        may_hang = _has_custom(outputs)  # Such a job must not hold the lock.
        if may_hang or not (needs_gil or is_huge):
            return await _encode_on_a_thread(job, pieces)
        async with self._one_at_a_time:
            return await _encode_on_a_thread(job, pieces)
