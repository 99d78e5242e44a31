"""`trace=True`: each timer's block as a row of the stream `_trace`."""

import threading
import time
from collections.abc import Callable

from steptally.errors import QueueFullError, StorageClosedError
from steptally.schema.layout import Row
from steptally.storage.overload import Overload
from steptally.util.background import current_task


class Spans:
    def __init__(self, log: Callable[[Row], None], overload: Overload) -> None:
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
