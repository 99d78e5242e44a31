"""A tracker for Accelerate. Importing this module makes `log_with="steptally"` work."""

import os
from collections.abc import Mapping
from typing import Any

from steptally.integrations._copies import SharedByCopies
from steptally.integrations._extras import needs
from steptally.integrations._lease import Lease, absolute, check_options
from steptally.integrations._lenient import Lenient, as_config, as_file_name, as_key, as_scalar
from steptally.storage.event_storage import EventStorage

with needs("accelerate", "accelerate>=1.16"):
    from accelerate import PartialState
    from accelerate.tracking import GeneralTracker, register_tracker_class

__all__ = ["SteptallyTracker"]


class SteptallyTracker(SharedByCopies, GeneralTracker):
    """Logs from the main process to `<logging_dir>/<run_name>`. `options` go to `EventStorage`."""

    name = "steptally"
    requires_logging_directory = True

    def __init__(
        self, run_name: str, logging_dir: str | os.PathLike[str] = "runs", **options: Any
    ) -> None:
        super().__init__()
        self._directory = absolute(logging_dir) / as_file_name(run_name)
        self._options = check_options(options)
        self._lenient = Lenient()
        self._lease: Lease | None = None

    @property
    def tracker(self) -> EventStorage:
        """The open storage. In other processes than the main one, it writes nothing."""
        if not PartialState().is_main_process:
            return EventStorage(None).open()
        # Not before now, since the config comes after `start`.
        self._lease = self._lease or Lease(self._directory, self._options)
        return self._lease.storage

    def store_init_configuration(self, values: Any) -> None:
        is_late = self._lease is not None or "config" in self._options
        self._options = {"config": as_config(values)} | self._options
        storage = self.tracker  # A run that dies before its first row is then on record too.
        if is_late:
            storage.update_config(as_config(values))

    def log(self, values: Mapping[str, Any], step: int | None = None, **ignored: Any) -> None:
        if PartialState().is_main_process:
            row = {key: as_scalar(value) for key, value in values.items()}
            self._lenient.log(self.tracker, row, step)

    def log_images(
        self, values: Mapping[str, Any], step: int | None = None, **options: Any
    ) -> None:
        """Each value is an image or a batch, as `put_image` takes them."""
        storage = self.tracker
        for key, images in values.items():
            with self._lenient.skipping(key):
                storage.put_image(as_key(key), images, step, layout=options.get("dataformats"))

    def finish(self) -> None:
        if self._lease:
            self._lease.close()


register_tracker_class(SteptallyTracker)
