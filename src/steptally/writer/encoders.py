"""Where a batch is encoded: on the loop, on a thread, or in the pool."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import anyio

from steptally.core.consumer import Batch
from steptally.writer.encoding import Encoded, Job
from steptally.writer.output import Output
from steptally.writer.pool import HUGE_BYTES, Pool, encode_on_a_thread

_QUICK_BYTES = 128 << 10  # Of records that Python must encode.
_QUICK_BATCH_BYTES = 1 << 20


def _python_bytes(batch: Batch, outputs: list[Output]) -> int:
    return batch.unusual_bytes if all(output.is_native for output in outputs) else batch.size


def _has_custom(outputs: list[Output]) -> bool:
    return any(map(attrgetter("is_custom"), outputs))


class Encoders:
    """With `distrusts_sinks`, writers have been dying, so only workers encode."""

    def __init__(self, pool: Pool, workers: int, *, distrusts_sinks: bool) -> None:
        self._pool = pool
        self._workers = workers
        self._distrusts_sinks = distrusts_sinks
        self._turn = anyio.Lock(fast_acquire=True)
        self._spells_arrays = True  # Whether the C wrote most of the last ones, without the GIL.

    def is_quick(self, batch: Batch, outputs: list[Output]) -> bool:
        """Say whether to encode it on the loop: handing it over would cost about as much."""
        if self._distrusts_sinks or _has_custom(outputs) or batch.size >= _QUICK_BATCH_BYTES:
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
        encoded = await self._encode(job, pieces, batch, outputs, is_behind)
        if batch.array_bytes >= _QUICK_BYTES:
            self._spells_arrays = encoded.listed_bytes < _QUICK_BYTES
        return encoded

    async def _encode(
        self, job: Job, pieces: Sequence[Any], batch: Batch, outputs: list[Output], is_behind: bool
    ) -> Encoded:
        if self._distrusts_sinks and job.rows:
            return await self._pool.encode(job, pieces, max(self._workers, 1))
        arrays = batch.array_bytes if self._spells_arrays else 0
        needs_gil = _python_bytes(batch, outputs) - arrays >= _QUICK_BYTES
        # While the writer keeps up, workers would only take cores and memory from the training. A
        # huge batch is worth waiting for one, since the writer would keep the memory.
        is_huge = batch.size >= HUGE_BYTES
        if self._workers and (is_huge or (is_behind and needs_gil)):
            self._pool.grow_to(self._workers)
            if self._pool.is_ready or is_huge:
                return await self._pool.encode(job, pieces, self._workers)
        may_hang = _has_custom(outputs)  # It must then keep no turn.
        if may_hang or not (needs_gil or is_huge):
            return await encode_on_a_thread(job, pieces)
        async with self._turn:
            return await encode_on_a_thread(job, pieces)
