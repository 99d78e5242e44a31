"""A callback for the `Trainer` of Hugging Face Transformers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steptally.integrations._hosts import SharedByCopies, needs
from steptally.integrations._lease import Lease, absolute, check_options, says_resume
from steptally.integrations._lenient import Lenient, as_config
from steptally.storage.hosted import as_file_name, as_text

with needs("transformers", "transformers[torch]"):
    from transformers import TrainerCallback

__all__ = ["SteptallyCallback"]


class SteptallyCallback(SharedByCopies, TrainerCallback):
    """Logs from the main process, by default to `<args.output_dir>/steptally`.

    `options` go to `EventStorage`.

    The key `eval_x` becomes `eval/x`, `test_x` becomes `test/x`, and any other `x` becomes
    `train/x`. The files are complete when `train` returns, and when a later `evaluate` or `log`
    does. A `resume=` rewinds when a `Trainer` gets the callback.
    """

    def __init__(self, output_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._output_dir = None if output_dir is None else absolute(output_dir)
        self._options = check_options(options)
        self._lenient = Lenient()
        self._lease: Lease | None = None
        self._directory: Path | None = None  # What the lease was asked for.
        self._is_training = False
        self._trials = 0
        self._rewound: set[Path] = set()

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero and says_resume(self._options):
            self._lease_for(args, state)  # It rewinds.

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_training = True
        self._trials += bool(state.is_hyper_param_search)
        if not state.is_world_process_zero:
            return
        self._directory = None  # The arguments may have changed since the last training.
        # The checkpoint's own step was logged before it was saved.
        step = state.global_step + 1 if state.global_step else 0
        self._lease_for(args, state).follow(_is_trained, step)

    def on_log(
        self,
        args: Any,
        state: Any,
        control: Any,
        logs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not (state.is_world_process_zero and logs):
            return
        row = {_chart_name(key): value for key, value in logs.items()}
        lease = self._lease_for(args, state)
        if not (self._is_training or state.global_step):  # A baseline is no part of an earlier run.
            lease.follow(_is_trained, 0)
        lease.use(lambda storage: self._lenient.log(storage, row, state.global_step))
        if not self._is_training:  # `evaluate()` and `log()` have no hook that ends them.
            lease.close()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_training = False
        if self._lease:
            self._lease.close()

    def _lease_for(self, args: Any, state: Any) -> Lease:
        # Not `args.output_dir` itself: a model saved there has a config.json too.
        directory = self._output_dir or Path(args.output_dir, "steptally").absolute()
        if state.is_hyper_param_search:
            directory /= as_file_name(state.trial_name or f"trial{self._trials - 1}")
        if self._lease is None or self._directory != directory:
            if self._lease:
                self._lease.close()  # A pruned trial gets no `on_train_end`.
            options = {"config": as_config(args.to_dict())} | self._options
            if says_resume(options) and directory in self._rewound:
                options["resume"] = True
            self._lease, self._directory = Lease(directory, options), directory
            self._rewound.add(directory)
        return self._lease


def _is_trained(row: Mapping[str, Any]) -> bool:
    """An evaluation at step 0 may be the next training's own baseline."""
    return bool(row["iter"] > 0)


def _chart_name(key: object) -> str:
    """Return the name that Transformers gives the key in TensorBoard."""
    stage, _, rest = (text := as_text(key)).partition("_")
    return f"{stage}/{rest}" if rest and stage in ("eval", "test") else f"train/{text}"
