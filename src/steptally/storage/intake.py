"""Where a storage's records go: into the queue, nowhere, or back at the caller with a reason."""

from collections.abc import Callable, Sequence
from time import time
from typing import Any, Literal

from steptally.channel import records
from steptally.channel.memory import STORES_REORDER
from steptally.channel.producer import Counter, Producer, Segment
from steptally.errors import StorageClosedError
from steptally.layout import MAX_ROW_BYTES

OnFull = Literal["wait", "drop", "raise"]
Policy = OnFull | Literal["skip", "past_cap"]

_WAKE_BYTES = 1 << 20
_JOIN_BYTES = 64 << 10


class Intake:
    """Accepts records and keeps none: for `output_dir=None`, or a storage that is not open."""

    def __init__(self, max_pending_bytes: int = MAX_ROW_BYTES, refusal: str | None = None) -> None:
        self.max_row_bytes = min(max_pending_bytes, MAX_ROW_BYTES)
        self.refusal = refusal
        self.accepted = 0
        self.inline_queue: Producer | None = None  # Set if `INLINE_APPEND` is right for it.
        # Like `Producer.append`. False only means "use `commit`".
        self.append: Callable[[bytes, Counter, int, int], bool] = self._append

    def check_open(self) -> None:
        if self.refusal is not None:
            raise StorageClosedError(self.refusal)

    def refuse(self, reason: str) -> None:
        self.refusal = reason

    def _append(self, record: bytes, counter: Counter, seen: int, then: int) -> bool:
        if self.refusal is not None or len(record) > self.max_row_bytes or counter.iter != seen:
            return False
        counter.iter, counter.last_record = then, record
        self.accepted += 1
        return True

    def commit(
        self,
        body: Sequence[Any],
        keepsake: bytes,
        counter: Counter,
        root_counter: Counter,
        step: int | None,
        advance: int,
        policy: Policy | None = None,
        at_time: float | None = None,
    ) -> None:
        """Accept a record at `step`, or else at the counter, and move the counter on."""
        self.check_open()
        now = time() if at_time is None else at_time
        at = counter.iter if step is None else step
        counter.iter = (counter.iter if counter.iter > at else at) + advance
        counter.last_record = keepsake + records.pack_ending(at, now, root_counter.iter)
        self.accepted += 1


class QueueIntake(Intake):
    """`when_full` waits and returns True to try again, returns False to drop, or raises."""

    def __init__(
        self,
        queue: Producer,
        max_pending_bytes: int,
        wake: Callable[[], None],
        when_full: Callable[[Policy | None], bool],
    ) -> None:
        super().__init__(max_pending_bytes)
        self.append = queue.append
        self.inline_queue = None if STORES_REORDER else queue
        self._queue = queue
        self._wake = wake
        self._when_full = when_full
        self._wake_bytes = min(_WAKE_BYTES, max_pending_bytes // 4)
        self._woken_at = 0

    def refuse(self, reason: str) -> None:
        super().refuse(reason)
        self._queue.close()

    def commit(
        self,
        body: Sequence[Any],
        keepsake: bytes,
        counter: Counter,
        root_counter: Counter,
        step: int | None,
        advance: int,
        policy: Policy | None = None,
        at_time: float | None = None,
    ) -> None:
        queue, now = self._queue, time() if at_time is None else at_time
        size = records.size_of(body) + records.MAX_ENDING_BYTES
        whole = records.join(body) if size <= _JOIN_BYTES or len(body) == 1 else None
        draft: Segment | None = None
        try:
            while True:
                self.check_open()
                written = queue.written()[1]
                seen = counter.iter
                at = seen if step is None else step
                then = max(seen, at) + advance
                ending = records.pack_ending(at, now, root_counter.iter)
                if draft is not None:
                    if queue.link(draft, ending, counter, seen, then, keepsake + ending):
                        if size > self._wake_bytes:
                            queue.leave_large_segment()  # So that writing it frees its room.
                        break
                elif whole is not None and queue.fits(size):
                    if queue.append(whole + ending, counter, seen, then):
                        return
                else:
                    is_empty = written == queue.accepted()[1]
                    draft = queue.draft(body, size, past_cap=is_empty or policy == "past_cap")
                    if not (draft or queue.leave_large_segment() or self._when_full(policy)):
                        counter.iter = (counter.iter if counter.iter > at else at) + advance
                        return
        except ValueError:
            self.check_open()  # Another thread has closed the storage, and its memory with it.
            raise
        finally:
            if draft is not None:
                queue.discard(draft)
        accepted = queue.accepted()[1]
        if accepted - max(self._woken_at, written) >= self._wake_bytes:
            self._woken_at = accepted
            self._wake()
