"""`sync_tensorboard`: what any SummaryWriter is given goes to the run.

The classes' methods are wrapped, since a script has imported the class itself by then. Another
tool's writer also writes its own files, which the run's record lists so that readers do not find
the run twice. Ours writes none.

A scalar becomes a row at its `global_step`, which is also a key of the row, and `run.step` follows
it. `add_scalars` gives `main_tag/tag`. Other tools' other kinds go to the run's event file only.
The sync ends at `finish`: to read what a writer got after that, open its folder by its own path.
"""

import functools
import inspect
import os
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from steptally.formats.events import proto
from steptally.integrations import tensorboard
from steptally.integrations._file_writer import Action
from steptally.integrations.wandb._history import History
from steptally.integrations.wandb._setup import update_record
from steptally.schema.wandb_record import FILES, RECORD, SYNCED

_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_EVENT_FILES = "events.out.tfevents.*"


class Sync:
    """Wraps the writers' methods from when it is made until `stop`."""

    def __init__(self, history: History) -> None:
        self._history, self._lenient = history, history.lenient
        self._shard = shard = history.shard
        self._prefixes: dict[str, str] = {}
        self._own_directories = {str(shard.directory), os.path.join(shard.directory or "", FILES)}
        self._wrapped: list[tuple[type, str, Any]] = []
        self._is_on = True
        ours = tensorboard.SummaryWriter
        self._wrap(ours, "add_scalar", self._copy_scalar)
        self._wrap(ours, "add_scalars", self._copy_scalars)
        self._wrap(ours, "_add", self._add, names=("action", "tag", "step"))
        self._wrap(ours, "flush", lambda *_: shard.flush())
        for name in _MODULES:
            with suppress(ImportError):
                module = import_module(name)
                self._wrap(module.SummaryWriter, "add_scalar", self._copy_scalar)
                self._wrap(module.SummaryWriter, "add_scalars", self._copy_scalars)
                # It makes another writer, which must not be taken for the first.
                self._wrap(module.SummaryWriter, "add_hparams", lambda *_: None)
                self._wrap(module.FileWriter, "add_summary", self._copy_summary)
                self._record_files_of(module.FileWriter)

    def stop(self) -> None:
        self._is_on = False
        for owner, name, wrapper in self._wrapped:
            if vars(owner)[name] is wrapper:  # Otherwise another wrapper still calls this one.
                setattr(owner, name, wrapper.__wrapped__)

    def _wrap(
        self,
        owner: type,
        name: str,
        copy: Callable[[str, Any, Any, int], None],
        names: tuple[str, ...] = (),
    ) -> None:
        """`copy` gets the writer's prefix, two of the call's arguments, and the step.

        Unless `names` says otherwise, those are the first two, and `global_step`.
        """
        original = getattr(owner, name)
        parameters = list(inspect.signature(original).parameters)[1:]
        names = names or (*[*parameters, "", ""][:2], "global_step")

        @functools.wraps(original)
        def wrapper(writer: Any, *arguments: Any, **options: Any) -> Any:
            storage = self._shard.opened
            if not self._is_on or (storage and not storage.writable):
                return original(writer, *arguments, **options)
            prefix, returned = self._prefix(writer), None
            if owner is not tensorboard.SummaryWriter:
                returned = original(writer, *arguments, **options)
            given = dict(zip(parameters, arguments, strict=False)) | options
            first, second, step = map(given.get, names)
            with self._lenient.skipping(name):
                copy(prefix, first, second, self._history.whole(step) or 0)
            return returned

        setattr(owner, name, wrapper)
        self._wrapped.append((owner, name, wrapper))

    def _record_files_of(self, file_writer: Any) -> None:
        """A file that was begun before the sync has rows that the run lacks, and is not listed."""
        original = file_writer.__init__

        @functools.wraps(original)
        def wrapper(writer: Any, *arguments: Any, **options: Any) -> None:
            folder = Path(str(next(iter(arguments or options.values()))))
            earlier = set(folder.glob(_EVENT_FILES))
            original(writer, *arguments, **options)
            if self._is_on and (run := self._shard.directory):
                new = set(folder.glob(_EVENT_FILES)) - earlier
                with self._lenient.skipping(RECORD):
                    paths = [os.path.relpath(path.resolve(), run.resolve()) for path in new]
                    update_record(run, {SYNCED: paths}, {})

        file_writer.__init__ = wrapper
        self._wrapped.append((file_writer, "__init__", wrapper))

    def _prefix(self, writer: Any) -> str:
        """Writers such as `train` and `val` share tags, so all but the first get a prefix."""
        if (given := _given_directory(writer)) in self._own_directories:
            return ""
        if given not in self._prefixes:
            name = f"{os.path.basename(os.path.realpath(given))}/" if self._prefixes else ""
            self._prefixes[given] = f"{given}/" if name in self._prefixes.values() else name
        return self._prefixes[given]

    def _copy_scalar(self, prefix: str, tag: str, value: Any, step: int) -> None:
        self._history.log_apart({"global_step": step, f"{prefix}{tag}": value}, step)

    def _copy_scalars(self, prefix: str, main_tag: str, values: Any, step: int) -> None:
        for tag, value in values.items():
            self._copy_scalar(prefix, f"{main_tag}/{tag}", value, step)

    def _add(self, prefix: str, action: Action, tag: str, step: int) -> None:
        storage = self._shard.storage
        with self._lenient.skipping(tag), storage.scope(prefix) if prefix else nullcontext():
            action(storage, step)

    def _copy_summary(self, prefix: str, summary: Any, unused: object, step: int) -> None:
        """Other kinds go to the run's event file, which has its own scalars and hparams."""
        if not any(map(_is_there, summary.value)):
            named = type(summary).FromString(summary.SerializeToString())
            for value in named.value:
                value.tag = prefix + value.tag
            event = proto.double(proto.WALL_TIME_FIELD, time.time())
            event += proto.integer(proto.STEP_FIELD, step)
            event += proto.message(proto.SUMMARY_FIELD, named.SerializeToString())
            self._shard.storage.put_serialized("tensorboard", event)


def _given_directory(writer: Any) -> str:
    return str(writer.logdir if hasattr(writer, "logdir") else writer.get_logdir())


def _is_there(value: Any) -> bool:
    plugin = value.metadata.plugin_data.plugin_name
    return bool(value.HasField("simple_value")) or plugin in ("scalars", "hparams")
