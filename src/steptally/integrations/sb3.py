"""An output format for the logger of Stable-Baselines3."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from steptally.integrations import _media
from steptally.integrations._hosts import SharedByCopies, calling_locals, needs
from steptally.integrations._lease import Lease
from steptally.integrations._lenient import Lenient, as_config, as_key, as_scalar
from steptally.storage.hosted import (
    HostedStorage,
    Recipe,
    as_numpy,
    element_count,
    is_numeric,
    recipes,
)

with needs("sb3", "stable-baselines3"):
    import numpy as np
    import torch
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.logger import Figure, HParam, Image, KVWriter, Video

__all__ = ["SteptallyOutputFormat"]

_TEXT_FORMATS = {"json", "csv"}
_ONLY_FOR_CHARTS = (Image, Video, Figure, HParam)

Exclusions = Mapping[str, tuple[str, ...] | None]


class SteptallyOutputFormat(SharedByCopies, KVWriter):
    """Logs each dump as one row in `folder`. `options` go to `EventStorage`.

    - Numbers, text and arrays are values of the row. TensorBoard gets an array as a histogram.
    - A value that excludes "tensorboard" is in the row, but not in the event files.
    - An array or text that excludes "json" and "csv" is a histogram or text in a row of its own.
    - A value that excludes "steptally", or all of those three formats, is left out.
    - `Image`, `Figure` and `Video` are media. A video needs Pillow.
    - `HParam` goes to the run's config and to TensorBoard's hparams table.

    `learn` never closes its logger. Without `close`, rows are written within a tick, and at exit.
    """

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        self._lease = Lease(folder, options)
        self._lenient = Lenient()
        self._last_step = 0
        self._learn_began_ns: int | None = None  # It tells one call of `learn` from the next.

    def write(self, key_values: Mapping[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        model = calling_locals(BaseAlgorithm, "learn").get("self")
        if model is not None and model.start_time != self._learn_began_ns:
            self._follow(model)
        self._lease.use(lambda storage: self._write(storage, key_values, key_excluded, step))

    def close(self) -> None:
        """Write everything and release the directory. Logging again opens it again."""
        self._lease.close()

    def _follow(self, model: Any) -> None:
        is_first, self._learn_began_ns = self._learn_began_ns is None, model.start_time
        start = model._num_timesteps_at_start  # noqa: SLF001
        # A loop of short `learn` calls must not cost a new run, or a reading of this one, for each.
        if is_first or 0 < start < self._last_step:
            self._lease.follow(lambda row: "time/total_timesteps" in row, start + 1 if start else 0)

    def _write(
        self, storage: HostedStorage, values: Mapping[str, Any], exclusions: Exclusions, step: int
    ) -> None:
        step, row = self._lenient.step(step, storage), {}
        self._last_step = step
        charts: dict[str, Recipe | None] = {}  # Where TensorBoard does not get the row's own value.
        for name, value in values.items():
            excluded = set(exclusions.get(name) or ())
            is_charted = "tensorboard" not in excluded
            is_tabled = not (excluded >= _TEXT_FORMATS or isinstance(value, _ONLY_FOR_CHARTS))
            if "steptally" in excluded or not (is_charted or is_tabled):
                continue
            key, value, recipe = as_key(name), as_scalar(value), None
            with self._lenient.skipping(name):
                if isinstance(value, HParam):
                    _media.put_hparams(storage, value.hparam_dict)
                    storage.update_config(as_config(value.hparam_dict))
                elif is_charted and (recipe := _recipe(storage, key, value)) and not is_tabled:
                    storage.put_media(key, recipe, step)
            if is_tabled or not (recipe or isinstance(value, _ONLY_FOR_CHARTS)):
                row[name] = value
                if recipe or not is_charted:
                    charts[key] = recipe
        if row:
            write = partial(storage.log_split, charts) if charts else None
            self._lenient.log(storage, row, step, write=write)


def _recipe(storage: HostedStorage, key: str, value: Any) -> Recipe | None:
    """Return what SB3's own TensorBoard format makes of a value, unless that is a scalar."""
    if isinstance(value, Image):
        return _media.image(key, value.image, value.dataformats)
    if isinstance(value, Video):
        return _media.video(key, value.frames, "NTCHW", value.fps)
    if isinstance(value, Figure):
        return _media.figure(key, value.figure, value.close)
    if isinstance(value, str):
        return _media.text(storage, key, value)
    if isinstance(value, np.ndarray | torch.Tensor) and element_count(value) > 1:
        array = as_numpy(value)
        return recipes.histogram(key, array, 30) if is_numeric(array) else None
    return None
