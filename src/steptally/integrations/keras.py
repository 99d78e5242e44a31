"""A callback for Keras 3, on any of its backends.

Keras ends batches on a pool of threads, so that training need not wait for the device's numbers.
They may finish in any order. Only the hooks that begin a batch or end an epoch come in order.
"""

import os
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

from steptally.integrations._hosts import SharedByCopies, needs
from steptally.integrations._lease import Lease
from steptally.integrations._lenient import Lenient

with needs("keras", "keras>=3.16"):
    from keras.callbacks import Callback

__all__ = ["SteptallyCallback"]

Logs = Mapping[str, Any] | None


class SteptallyCallback(SharedByCopies, Callback):
    """Logs each batch and each epoch, at the count of batches. `options` go to `EventStorage`.

    With `steps_per_execution`, a group of batches is one row. The rows of `fit` also have `epoch`,
    which counts from 0. `evaluate` logs at the run's last step. The files are complete when `fit`
    or `evaluate` returns.
    """

    async_safe = True  # Without it, Keras would run every callback's batch hooks synchronously.

    def __init__(self, output_dir: str | os.PathLike[str], **options: Any) -> None:
        super().__init__()
        self._lease = Lease(output_dir, options)
        self._lenient = Lenient()
        self._is_fitting = False
        self._epoch: int | None = None  # None until a fit's first epoch.
        self._step_before_epoch = self._step = 0
        self._lock = threading.Lock()  # For the next two.
        self._begun: deque[int] = deque()
        self._ended: dict[int, Logs] = {}

    def on_train_begin(self, logs: Logs = None) -> None:
        self._is_fitting, self._epoch = True, None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        with self._lock:
            if self._epoch is None:  # Only now has `BackupAndRestore` said where the fit starts.
                self._step = self._follow(epoch)
            self._epoch, self._step_before_epoch = epoch, self._step
            self._begun.clear()
            self._ended.clear()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._begun.append(batch)  # No lock: training must not wait for a thread that logs.

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        with self._lock:
            self._ended[batch] = logs
            # With `steps_per_execution`, a group's two hooks name its first and its last batch.
            while self._ended and (len(self._begun) < 2 or min(self._ended) < self._begun[1]):
                self._begun.popleft()
                self._log_batch(oldest := min(self._ended), self._ended.pop(oldest))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._log({**(logs or {}), "epoch": epoch}, self._step)

    def on_train_end(self, logs: Logs = None) -> None:
        self._is_fitting = False
        self._lease.close()

    def on_test_end(self, logs: Logs = None) -> None:
        if not self._is_fitting:  # A fit's validation comes with its epoch.
            if self._is_untrained():  # A baseline must not pass for an earlier run's result.
                self._lease.follow(_is_of_a_fit, 0)
            else:
                self._lease.find_trained(_is_of_a_fit)
            self._log(_under("eval", logs), self._last_step())
            self._lease.close()

    def _follow(self, epoch: int) -> int:
        """Return the count of batches that the model has behind it."""
        self._lease.close_for_all()
        if epoch:
            expected = epoch * (self.params.get("steps") or 0)
            self._lease.find_resumed(_is_of_a_fit, expected)
            past = self._lease.read_past(lambda row: row.get("epoch") == epoch - 1)
            self._lease.go_on(past, max(past.trainer_steps, default=expected) + 1)
        elif self._is_untrained():
            self._lease.follow(_is_of_a_fit, 0)
        elif self._repeats_first_epoch():
            self._lease.follow(_is_of_a_fit, 1)
        return self._last_step()

    def _is_untrained(self) -> bool:
        return not int(getattr(getattr(self.model, "optimizer", None), "iterations", 0))

    def _repeats_first_epoch(self) -> bool:
        """`BackupAndRestore` marks the model for good, so the run must also lack an epoch's end."""
        is_restored = getattr(self.model, "_initial_epoch", None) == 0
        return is_restored and not self._lease.read_past(lambda row: "loss" in row).trainer_steps

    def _last_step(self) -> int:
        """The run must have just been opened, which puts its counter after its last row."""
        return max(self._lease.storage.iter - 1, 0)

    def _log_batch(self, batch: int, logs: Logs) -> None:
        # The last group of an epoch may be short, and Keras reports it as whole.
        self._step = self._step_before_epoch + min(batch + 1, self.params.get("steps") or batch + 1)
        self._log(_under("batch", logs) | {"epoch": self._epoch}, self._step)

    def _log(self, row: Mapping[str, Any], step: int) -> None:
        self._lease.use(lambda storage: self._lenient.log(storage, row, step))


def _is_of_a_fit(row: Mapping[str, Any]) -> bool:
    return "epoch" in row


def _under(prefix: str, logs: Logs) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in (logs or {}).items()}
