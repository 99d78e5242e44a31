"""An output format for the logger of Stable-Baselines3."""

import os
from collections.abc import Mapping
from typing import Any

from steptally.integrations import _media
from steptally.integrations._copies import SharedByCopies
from steptally.integrations._extras import needs
from steptally.integrations._lease import Lease
from steptally.integrations._lenient import Lenient, as_key, as_scalar
from steptally.integrations._storage import HostedStorage
from steptally.storage.values import as_text

with needs("sb3", "stable-baselines3"):
    from stable_baselines3.common.logger import Figure, HParam, Image, KVWriter, Video

__all__ = ["SteptallyOutputFormat"]

_TEXT_FORMATS = {"json", "csv"}

Exclusions = Mapping[str, tuple[str, ...] | None]


class SteptallyOutputFormat(SharedByCopies, KVWriter):
    """Logs each dump as one row in `folder`. `options` go to `EventStorage`."""

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        self._lease = Lease(folder, options)
        self._lenient = Lenient()

    def write(self, key_values: Mapping[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        self._lease.use(lambda storage: self._write(storage, key_values, key_excluded, step))

    def close(self) -> None:
        """Write everything and release the directory. Logging again opens it again."""
        self._lease.close()

    def _write(
        self, storage: HostedStorage, values: Mapping[str, Any], exclusions: Exclusions, step: int
    ) -> None:
        step, row = self._lenient.step(step, storage), {}
        for key, value in values.items():
            excluded = set(exclusions.get(key) or ())
            for_charts_only = excluded >= _TEXT_FORMATS
            if "steptally" in excluded or (for_charts_only and "tensorboard" in excluded):
                continue
            value = as_scalar(value)
            with self._lenient.skipping(key):
                if not self._put_media(storage, key, value, step, for_charts_only):
                    row[key] = value
        if row:
            self._lenient.log(storage, row, step)

    def _put_media(
        self, storage: HostedStorage, key: str, value: Any, step: int, for_charts_only: bool
    ) -> bool:
        """Log what does not belong in the row, and say whether this value was such."""
        if isinstance(value, Image):
            _media.put_image(storage, key, value.image, value.dataformats, step)
        elif isinstance(value, Figure):
            _media.put_figure(storage, key, value.figure, value.close, step)
        elif isinstance(value, HParam):
            _media.put_hparams(storage, value.hparam_dict)
        elif isinstance(value, Video):
            self._lenient.skip(key, "steptally does not write videos")
        elif for_charts_only and isinstance(value, str):
            storage.put_text(as_key(key), as_text(value), step)
        elif for_charts_only and getattr(value, "ndim", 0) > 0:
            storage.put_histogram(as_key(key), value, step)
        else:
            return False
        return True
