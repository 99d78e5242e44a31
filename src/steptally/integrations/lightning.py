"""A logger for Lightning's `Trainer` and `Fabric`."""

import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from steptally.integrations._hosts import SharedByCopies, needs
from steptally.integrations._lease import Lease, absolute, check_options, says_resume
from steptally.integrations._lenient import Lenient, as_config
from steptally.integrations._media import HPARAMS_FILE, as_yaml, put_hparams
from steptally.storage.hosted import EventStorage, replace_file

with needs("lightning", "lightning"):
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers import CSVLogger, Logger
    from lightning.pytorch.utilities import rank_zero_only

__all__ = ["SteptallyLogger"]


class SteptallyLogger(SharedByCopies, Logger):
    """Logs to `<save_dir>/<name>/version_<n>` from rank 0. `options` go to `EventStorage`.

    The files are complete when `fit`, `validate` or `test` returns, and later rows are kept too.

    With no `version`, a resumed training is a new version, as with Lightning's own loggers. A `fit`
    from step 0 in a version that holds a training logs to a sibling, such as `version_0-2`, which
    `log_dir` then names. Lightning still puts its checkpoints in `version_0`.
    """

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._save_dir = absolute(save_dir)
        self._name = name or ""
        self._version = version
        self._options = check_options(options)
        self._lenient = Lenient()
        self._hparams: dict[str, Any] = {}
        self._has_new_hparams = False
        self._made = time.time()
        self._is_in_stage = False  # In this process, and not only in those that it has spawned.
        self._owns_run = False  # Until then, the directory may hold an earlier experiment.
        if says_resume(options) and _is_rank_zero():
            _ = self._lease  # It rewinds here, and so not in each stage's own processes.

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int | str:
        if self._version is None:
            names = [path.name for path in Path(self.root_dir).glob("version_*")]
            taken = [int(found[1]) for n in names if (found := re.fullmatch(r"version_(\d+)", n))]
            self._version = max(taken, default=-1) + 1
        return self._version

    @property
    def save_dir(self) -> str:
        return str(self._save_dir)

    @property
    def root_dir(self) -> str:
        return str(self._save_dir / self._name)

    @property
    def log_dir(self) -> str:
        return str(self._lease.directory) if _is_rank_zero() else self._version_dir()

    @property
    def experiment(self) -> EventStorage:
        """The open storage, for media and streams. On other ranks, one that writes nothing."""
        caller = sys._getframe(1)  # noqa: SLF001
        # Lightning asks before each stage, only to start its loggers. That leads to the `Trainer`.
        if caller.f_code.co_name == "_call_setup_hook":
            self._prepare_stage(caller.f_locals["trainer"])
            return EventStorage(None)
        return self._lease.storage if _is_rank_zero() else _nowhere()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if _is_rank_zero():
            self._send_hparams()
            self._lease.use(lambda storage: self._lenient.log(storage, metrics, step))

    def log_hyperparams(
        self, params: Mapping[str, Any] | Namespace | None = None, *args: Any, **kwargs: Any
    ) -> None:
        # This opens no storage: the process that calls it may be about to fork the real rank 0.
        if not _is_rank_zero():
            return
        with self._lenient.skipping("hparams"):
            self._hparams |= as_config(params)
            self._has_new_hparams, self._lease.hparams = bool(self._hparams), self._hparams
        # An earlier run's file must stay, if this run turns out to need a directory of its own.
        if not (self._lease.directory / HPARAMS_FILE).exists():
            self._save_hparams()

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Store no graph. This leads to the `Trainer` even if a subclass replaces `experiment`."""
        with suppress(AttributeError, RuntimeError):  # The model has no trainer.
            _FollowTraining.join(model.trainer)

    def follow_trainer(self, trainer: Any) -> None:
        """Set aside the rows after the trainer's checkpoint, or leave an earlier run alone."""
        # Rows count batches that stepped. `global_step` counts each of several optimizers.
        is_automatic = trainer.lightning_module.automatic_optimization
        step = trainer.global_step if is_automatic else trainer.fit_loop.total_batch_idx + 1
        if not _is_rank_zero():
            return
        if trainer.ckpt_path or not step:
            self._lease.follow(_is_trained, step)
        self._owns_run, self._has_new_hparams = True, bool(self._hparams)

    def follow_evaluation(self, trainer: Any) -> None:
        """Put a trained model's results in its run, and a baseline in no earlier experiment's."""
        if not _is_rank_zero():
            return
        if trainer.testing or trainer.global_step or trainer.ckpt_path:
            self._lease.find_trained(_is_trained)
        else:
            self._lease.follow(lambda row: _is_trained(row) and row["_time"] < self._made, 0)
            self._owns_run = True

    def save(self) -> None:
        """Do nothing: Lightning calls this after every row, and the writer needs no prompting."""

    def finalize(self, status: str) -> None:
        """Write everything and release the directory. Logging again opens it again."""
        if _is_rank_zero():
            self._send_hparams()
            # Lightning's `Tuner` ends with success while it handles an exception of its own.
            has_failed = status == "failed" and self._is_in_stage
            self._is_in_stage = self._has_new_hparams = False
            if has_failed or status == "success":
                self._lease.close_by(sys.exception() if has_failed else None)
            else:
                self._lease.close()

    def _prepare_stage(self, trainer: Any) -> None:
        _FollowTraining.join(trainer)
        self._is_in_stage = True
        # An earlier run stays closed until it is known to be this one, or the stage fails.
        if _is_rank_zero() and (self._owns_run or not self._lease.has_run):
            self._owns_run = True
            _ = self._lease.storage

    def _send_hparams(self) -> None:
        if self._has_new_hparams and (self._owns_run or not self._is_in_stage):
            self._has_new_hparams = False
            self._lease.use(lambda storage: put_hparams(storage, self._hparams))
            self._save_hparams()

    def _save_hparams(self) -> None:
        (directory := self._lease.directory).mkdir(parents=True, exist_ok=True)
        replace_file(directory / HPARAMS_FILE, as_yaml(self._hparams))

    def _version_dir(self) -> str:
        folder = self.version if isinstance(self.version, str) else f"version_{self.version}"
        return os.path.join(self.root_dir, folder)

    @cached_property
    def _lease(self) -> Lease:
        return Lease(self._version_dir(), self._options)


class _FollowTraining(Callback):
    @classmethod
    def join(cls, trainer: Any) -> None:
        if not any(isinstance(callback, cls) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, cls())  # First: the others may log.

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for logger in _own_loggers(trainer):
            logger.follow_trainer(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            for logger in _own_loggers(trainer):
                logger.follow_evaluation(trainer)

    on_test_start = on_validation_start


def _own_loggers(trainer: Any) -> list[SteptallyLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, SteptallyLogger)]


def _is_trained(row: Mapping[str, Any]) -> bool:
    """Lightning adds the epoch to a row unless the model has chosen the row's step.

    A validation at step 0 may be the next training's own baseline.
    """
    return "epoch" in row and row["iter"] > 0


# `Trainer.log_dir`, where LightningCLI saves its config, is a version's folder only for such a one.
CSVLogger.register(SteptallyLogger)


@cache
def _nowhere() -> EventStorage:
    return EventStorage(None).open()


def _is_rank_zero() -> bool:
    return bool(rank_zero_only.rank == 0)
