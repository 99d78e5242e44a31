"""Where a batch is encoded: on the loop, on a thread, or in the pool."""

from collections.abc import Sequence
from typing import Any

import anyio

from steptally.core import COMPILED
from steptally.core.consumer import Batch
from steptally.writer.encoding import Encoded, Job
from steptally.writer.output import Output
from steptally.writer.pool import HUGE_BYTES, Pool, encode_on_a_thread

_QUICK_BYTES = 128 << 10  # Of records that Python must encode.


def _needs_little_gil(job: Job, batch: Batch) -> bool:
    """Arrays are likely to be in a stream that was made for them, and there the C spells them."""
    is_arrays = batch.unusual_bytes - batch.array_bytes < _QUICK_BYTES <= batch.array_bytes
    return COMPILED and is_arrays and bool(job.streams_of_jsonl_alone())


class Encoders:
    """With `distrusts_sinks`, writers have been dying, so only workers encode."""

    def __init__(self, pool: Pool, workers: int, *, distrusts_sinks: bool) -> None:
        self._pool = pool
        self._workers = workers
        self._distrusts_sinks = distrusts_sinks
        self._turn = anyio.Lock(fast_acquire=True)

    def is_quick(self, batch: Batch, outputs: list[Output]) -> bool:
        """Say whether to encode it on the loop: handing it over would cost about as much."""
        size = batch.unusual_bytes
        for output in outputs:
            if output.is_custom:
                return False
            size = size if output.is_native else batch.size
        return size < _QUICK_BYTES and not self._distrusts_sinks

    async def encode(
        self, job: Job, batch: Batch, pieces: Sequence[Any], *, is_behind: bool, is_custom: bool
    ) -> Encoded:
        size = batch.size
        if self._distrusts_sinks and job.rows:
            return await self._pool.encode(job, pieces, max(self._workers, 1))
        if size < HUGE_BYTES and _needs_little_gil(job, batch):
            return await encode_on_a_thread(job, pieces)
        # While the writer keeps up, workers would only take cores and memory from the training. A
        # huge batch is worth waiting for one, since the writer would keep the memory.
        if self._workers and (size >= HUGE_BYTES or (is_behind and size >= _QUICK_BYTES)):
            self._pool.grow_to(self._workers)
            if self._pool.is_ready or size >= HUGE_BYTES:
                return await self._pool.encode(job, pieces, self._workers)
        if is_custom:  # It may hang, and must then keep no turn.
            return await encode_on_a_thread(job, pieces)
        async with self._turn:
            return await encode_on_a_thread(job, pieces)
