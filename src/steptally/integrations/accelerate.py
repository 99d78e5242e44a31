"""A tracker for Accelerate. Importing this module makes `log_with="steptally"` work."""

import os
from collections.abc import Mapping
from typing import Any

from steptally.integrations._earlier_runs import changed_keys
from steptally.integrations._hosts import SharedByCopies, calling_locals, needs
from steptally.integrations._lease import Lease, absolute, check_options, says_resume
from steptally.integrations._lenient import Lenient, as_config, as_key, as_scalar
from steptally.schema.layout import RESERVED_KEYS
from steptally.storage.hosted import EventStorage, as_file_name

with needs("accelerate", "accelerate>=1.16"):
    from accelerate import Accelerator, PartialState
    from accelerate.tracking import GeneralTracker, register_tracker_class

__all__ = ["SteptallyTracker"]


class SteptallyTracker(SharedByCopies, GeneralTracker):
    """Logs from the main process to `<logging_dir>/<run_name>`. `options` go to `EventStorage`.

    Each `log` is a row, at `step` or else at the storage's counter.
    """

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
        self._silent: EventStorage | None = None  # For the processes that write nothing.
        self._config = as_config(options.get("config"))
        self._may_follow = True

    @property
    def tracker(self) -> EventStorage:
        """The open storage. In other processes than the main one, it writes nothing."""
        # The script's steps are not followed after this: a rewind would close the caller's storage.
        return self._storage_for({}, None)

    def start(self) -> None:
        """End the runs of an earlier `init_trackers`: Accelerate would go on sending them rows."""
        call = calling_locals(Accelerator, "init_trackers")
        if (accelerator := call.get("self")) is None:
            return
        first_new = len(accelerator.trackers) - len(accelerator.log_with)
        earlier, new = accelerator.trackers[:first_new], accelerator.trackers[first_new:]
        others = [tracker for tracker in earlier if not isinstance(tracker, SteptallyTracker)]
        accelerator.trackers = others + new
        for tracker in earlier:
            if isinstance(tracker, SteptallyTracker):
                tracker.finish()
        if self in earlier:  # An instance in `log_with` serves each `init_trackers` in turn.
            self._options = self._options | {"resume": None}
            self._config = as_config(self._options.get("config"))
            self._lease, self._may_follow = None, True
        if self in new and call.get("config") is None:  # Then Accelerate leaves this call out.
            self.store_init_configuration({})

    def store_init_configuration(self, values: Any) -> None:
        if not PartialState().is_main_process:
            return
        self._config |= as_config(values)
        if self._lease:
            self._lease.storage.update_config(as_config(values))
        elif self._own_lease().has_run and not says_resume(self._options):
            self._lease = None  # Only the first row shows whether this run continues that one.
        else:
            _ = self._own_lease().storage  # A run that dies before its first row is then on record.

    def log(self, values: Mapping[str, Any], step: int | None = None, **ignored: Any) -> None:
        if PartialState().is_main_process:
            row = {key: as_scalar(value) for key, value in values.items()}
            self._lenient.log(self._storage_for(row, step), row, step)

    def log_images(
        self, values: Mapping[str, Any], step: int | None = None, **options: Any
    ) -> None:
        """Each value is an image or a batch, as `put_image` takes them."""
        storage = self._storage_for(values, step)
        layout = options.get("layout") or options.get("dataformats")  # TensorBoard's name for it.
        for key, images in values.items():
            with self._lenient.skipping(key):
                storage.put_image(as_key(key), images, step, layout=layout)

    def finish(self) -> None:
        if self._lease:
            self._lease.close()
        if silent := self._silent:
            self._silent = None
            silent.close()

    def _own_lease(self) -> Lease:
        # Not before now, since the config comes after `start`.
        options = self._options | {"config": self._config or None}
        self._lease = self._lease or Lease(self._directory, options)
        return self._lease

    def _storage_for(self, values: Mapping[str, Any], step: Any) -> EventStorage:
        if not PartialState().is_main_process:
            self._silent = self._silent or EventStorage(None).open()
            return self._silent
        lease, is_first, self._may_follow = self._own_lease(), self._may_follow, False
        if is_first and hasattr(step, "__index__"):
            self._follow(lease, {as_key(key) for key in values}, int(step))
        return lease.storage

    def _follow(self, lease: Lease, keys: set[str], step: int) -> None:
        """Accelerate has no step counter, so the script's first row must show where it starts."""
        nested = tuple(f"{key}/" for key in keys)

        def is_given(key: str) -> bool:
            return key in keys or key.startswith(nested)

        def is_same_call(row: Mapping[str, Any]) -> bool:
            return all(map(is_given, row.keys() - RESERVED_KEYS))

        past = lease.read_past(lambda row: any(map(is_given, row)))
        if not (steps := past.trainer_steps):
            return
        # A resumed script repeats a step that is not the run's first, or goes on after the last.
        fits = step > min(steps) and (step in steps or step > max(steps))
        changed = changed_keys(lease.directory, self._config)
        if not fits or (changed and not any("resum" in key.lower() for key in changed)):
            lease.begin(past)
        # A rare key, or only some of a row's keys, may come from an evaluation of a checkpoint.
        elif past.is_mostly_trainers and (
            past.status != "finished" or lease.read_past(is_same_call).trainer_steps
        ):
            lease.go_on(past, step)


register_tracker_class(SteptallyTracker)
