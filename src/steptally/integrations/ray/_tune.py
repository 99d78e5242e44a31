"""Ray Tune's three default loggers. Tune leaves out its own for each subclass that it is given.

Tune copies each trial's local directory to storage now and then, and once more before
`on_experiment_end`. Every copy follows a call of `get_state`, which therefore flushes.

The files have Tune's layout, so no `iter` or `_time` is added. One writer process serves all
trials. The driver waits for it only at those copies, and when a trial starts or ends.
"""

import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from steptally.errors import WriteError
from steptally.formats.events.tensorboard import TensorBoard
from steptally.formats.sink import Sink
from steptally.integrations import _media
from steptally.integrations._hosts import needs
from steptally.integrations._layouts import RECORD, TUNE_STEP, TuneCsv, TuneJsonl
from steptally.integrations._lease import OutletLease
from steptally.integrations._lenient import Lenient, as_config, as_key
from steptally.schema.layout import PRIVATE_DIR
from steptally.storage.hosted import HostedStorage, replace_file
from steptally.util.masking import MASK, mask_text
from steptally.util.notices import warn

with needs("ray", "ray[tune]"):
    from ray import cloudpickle
    from ray.tune import logger as theirs
    from ray.tune.search.variant_generator import format_vars
    from ray.tune.utils import flatten_dict

Result = dict[str, Any]

_NOT_CHARTED = frozenset({"config", "pid", "timestamp", "time_total_s", "training_iteration"})
_IMAGE_AXES = {3: "CHW", 4: "NCHW"}
_VIDEO_FPS = 20  # Tune's own.


class _TrialLogger(theirs.LoggerCallback):
    """One file in each trial's directory. A trial's callbacks share one storage."""

    _sink: Sink

    def __init__(self) -> None:
        self._leases: dict[Any, OutletLease] = {}
        self._lenient = Lenient(warns_of_text=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_leases": {}}

    def log_trial_start(self, trial: Any) -> None:
        if trial in self._leases:  # After a pause or a retry.
            return
        trial.init_local_path()
        self._leases[trial] = OutletLease(trial.local_path)
        self._outlet(trial)

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        if lease := self._leases.pop(trial, None):
            _warn_on_failure(lease.close)

    def get_state(self) -> None:
        for lease in self._leases.values():
            _warn_on_failure(lease.flush)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        for trial in list(self._leases):  # Ctrl-C or a stopper leaves trials without an end.
            self.log_trial_end(trial)

    def _outlet(self, trial: Any) -> HostedStorage:
        if trial not in self._leases:
            self.log_trial_start(trial)
        return self._leases[trial].outlet("", self._sink)


class _ResultLogger(_TrialLogger):
    """A file that Tune reads back, with a record for each result."""

    _may_repeat: frozenset[str] = frozenset()  # The ids of trials with no result since their start.

    def log_trial_start(self, trial: Any) -> None:
        trial.init_local_path()
        # A local file is never older than the stored copy, and must not be replaced by it.
        if trial not in self._leases and not Path(trial.local_path, self._sink.name).exists():
            _fetch(trial, self._sink.name)
        super().log_trial_start(trial)
        if not _takes_over_another(trial):
            self._may_repeat |= {trial.trial_id}

    def _log_record(self, trial: Any, record: Result) -> None:
        outlet, step = self._outlet(trial), record.get(TUNE_STEP)
        if trial.trial_id in self._may_repeat and isinstance(step, int):
            self._may_repeat -= {trial.trial_id}
            _warn_on_failure(lambda: self._rewind(trial, step))
            outlet = self._outlet(trial)
        self._lenient.log(outlet, record, step, under=RECORD)

    def _rewind(self, trial: Any, step: int) -> None:
        """Set aside the last results, from `step` on, which the trial is about to report again."""
        lease, path = self._leases[trial], Path(trial.local_path, self._sink.name)
        lease.flush()
        if not path.exists():
            return
        with path.open("rb") as file:
            spans = list(self._sink.scan(file))
        repeated = takewhile(lambda span: (span.step or 0) >= step, reversed(spans))
        if size := sum(span.size for span in repeated):
            lease.close()  # The writer must not have the file while it is cut.
            aside = path.parent / PRIVATE_DIR / f"replaced-{uuid.uuid4().hex[:8]}"
            aside.mkdir()
            shutil.copy(path, aside)
            os.truncate(path, sum(span.size for span in spans) - size)


class CSVLoggerCallback(_ResultLogger, theirs.CSVLoggerCallback):
    """Writes `progress.csv`. A key that comes late gets a column.

    Nested keys are joined by `/`, and `config` is left out. An integer past 64 bits is text.
    """

    _sink = TuneCsv("progress.csv")

    def log_trial_result(self, iteration: int, trial: Any, result: Result) -> None:
        self._log_record(trial, _flatten(_masked(result), {"config"}))


class JsonLoggerCallback(_ResultLogger, theirs.JsonLoggerCallback):
    """Writes `result.json`, `params.json` and `params.pkl`."""

    _sink = TuneJsonl("result.json")

    def log_trial_start(self, trial: Any) -> None:
        super().log_trial_start(trial)
        self.update_config(trial, trial.config)  # A scheduler may have changed it.

    def log_trial_result(self, iteration: int, trial: Any, result: Result) -> None:
        self._log_record(trial, _masked(result))

    def update_config(self, trial: Any, config: Result) -> None:
        text = json.dumps(as_config(config), indent=2, sort_keys=True)
        replace_file(Path(trial.local_path, "params.json"), text.encode())
        # Programs rebuild a trial from this one, so it keeps its secrets, as Tune's state does.
        replace_file(Path(trial.local_path, "params.pkl"), cloudpickle.dumps(config))


class TBXLoggerCallback(_TrialLogger, theirs.TBXLoggerCallback):
    """Writes TensorBoard event files, with tags under `ray/tune/`.

    An array with five axes is a video, as it is for Tune. An iteration that a restored trial
    repeats is in the files twice, and TensorBoard shows the later one.
    """

    _sink = TensorBoard()

    def log_trial_start(self, trial: Any) -> None:
        is_first_start = trial not in self._leases
        super().log_trial_start(trial)
        if is_first_start:
            with self._lenient.skipping("hparams"):
                _media.put_hparams(self._outlet(trial), trial.evaluated_params)

    def log_trial_result(self, iteration: int, trial: Any, result: Result) -> None:
        outlet, scalars = self._outlet(trial), {}
        counted = result.get("timesteps_total") or result.get("training_iteration", 0)
        step = self._lenient.step(counted, outlet)
        for key, value in _flatten(result, _NOT_CHARTED).items():
            tag = as_key(re.sub(r"[^-/\w.]", "_", f"ray/tune/{key}"))  # As tensorboardX spells it.
            with self._lenient.skipping(key):
                if isinstance(value, int | float | np.integer | np.floating):
                    if not math.isnan(value):
                        scalars[tag] = float(value)
                elif isinstance(value, np.ndarray | list):
                    _put_array(outlet, tag, value, step)
        self._lenient.log(outlet, scalars, step)


def tune_callbacks() -> list[Any]:
    """Return all three callbacks, for `RunConfig(callbacks=...)`."""
    return [CSVLoggerCallback(), JsonLoggerCallback(), TBXLoggerCallback()]


def _fetch(trial: Any, name: str) -> None:
    """Download the trial's stored file, which Tune will overwrite with the local one.

    Any failure is raised, since going on would destroy the stored rows.
    """
    files, stored = trial.storage.storage_filesystem, f"{trial.storage.trial_fs_path}/{name}"
    if not files.get_file_info(stored).is_file:
        return
    draft = Path(trial.local_path, PRIVATE_DIR, f"fetched-{name}")
    draft.parent.mkdir(parents=True, exist_ok=True)
    with files.open_input_stream(stored) as source, draft.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    draft.replace(Path(trial.local_path, name))


def _takes_over_another(trial: Any) -> bool:
    """Population based training gives a trial another's checkpoint, and with it its iteration."""
    checkpoint = trial.checkpoint
    return bool(checkpoint) and Path(checkpoint.path).parent != Path(trial.storage.trial_fs_path)


def _masked(result: Result) -> Result:
    """Each result repeats the trial's settings, secrets and all."""
    settings = {key: result[key] for key in ("config", "experiment_tag") if key in result}
    masked = as_config(settings)
    if isinstance(tag := settings.get("experiment_tag"), str):
        # The tag has values without their punctuation, so a URL's password is not recognised there.
        for value in _values_with_secrets(settings.get("config"), masked.get("config")):
            tag = re.sub(f"{re.escape(format_vars({('',): value}))}(?=,|$)", f"={MASK}", tag)
        masked["experiment_tag"] = mask_text(tag)
    return result | masked


def _values_with_secrets(given: Any, masked: Any) -> Iterator[Any]:
    if isinstance(given, dict) and isinstance(masked, dict):
        for key, value in given.items():
            yield from _values_with_secrets(value, masked.get(key))
    elif MASK in str(masked):
        yield given


def _flatten(result: Result, left_out: set[str] | frozenset[str]) -> Result:
    flat: Result = flatten_dict({k: v for k, v in result.items() if k not in left_out})
    return flat


def _put_array(outlet: HostedStorage, tag: str, array: Any, step: int) -> None:
    dimensions = getattr(array, "ndim", 1)
    if dimensions in _IMAGE_AXES:
        outlet.put_media(tag, _media.image(tag, array, _IMAGE_AXES[dimensions]), step)
    elif dimensions == 5:
        outlet.put_media(tag, _media.video(tag, array, "NTCHW", _VIDEO_FPS), step)
    elif not dimensions or len(array):
        outlet.put_histogram(tag, array, step)


def _warn_on_failure(wait_for_files: Callable[[], None]) -> None:
    """One trial's files must not end every trial. Its rows stay queued, and are retried."""
    try:
        wait_for_files()
    except WriteError as error:
        warn(str(error))
