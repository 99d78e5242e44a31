"""`sync_tensorboard`: what any SummaryWriter is given also goes to the run.

The classes' methods are wrapped, since a script has imported the class itself by then.
"""

import functools
import inspect
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from steptally import proto
from steptally.integrations._lenient import Lenient
from steptally.integrations.wandb._history import History
from steptally.integrations.wandb._storage import WandbStorage

_OURS = "steptally.integrations.tensorboard"
_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer", _OURS)


class Sync:
    def __init__(self, storage: WandbStorage, history: History, lenient: Lenient) -> None:
        self._storage, self._history, self._lenient = storage, history, lenient
        self._prefixes: dict[str, str] = {}
        self._wrapped: list[tuple[type, str, Any]] = []
        self._is_on = True
        for name in _MODULES:
            with suppress(ImportError):
                module = import_module(name)
                self._wrap(module.SummaryWriter, "add_scalar", self._copy_scalar)
                self._wrap(module.SummaryWriter, "add_scalars", self._copy_scalars)
                if name == _OURS:
                    self._wrap(module.SummaryWriter, "_put_recipe", self._copy_recipe)
                else:
                    # It makes another writer, which must not be taken for the first.
                    self._wrap(module.SummaryWriter, "add_hparams", lambda *_: None)
                    self._wrap(module.FileWriter, "add_summary", self._copy_summary)

    def stop(self) -> None:
        self._is_on = False
        for owner, name, wrapper in self._wrapped:
            if vars(owner)[name] is wrapper:  # Otherwise another wrapper still calls this one.
                setattr(owner, name, wrapper.__wrapped__)

    def _wrap(self, owner: type, name: str, copy: Callable[[str, Any, Any, int], None]) -> None:
        """`copy` gets the writer's prefix, the call's first two arguments, and the step."""
        original = getattr(owner, name)
        names = list(inspect.signature(original).parameters)[1:]

        @functools.wraps(original)
        def wrapper(writer: Any, *arguments: Any, **options: Any) -> Any:
            is_copied = self._is_on and self._storage.writable and not self._writes_here(writer)
            prefix = self._prefix(writer) if is_copied else ""
            returned = original(writer, *arguments, **options)
            if is_copied:
                given = dict(zip(names, arguments, strict=False)) | options
                step = self._history.whole(given.get("global_step")) or 0
                with self._lenient.skipping(name):
                    copy(prefix, given.get(names[0]), given.get(names[1]), step)
            return returned

        setattr(owner, name, wrapper)
        self._wrapped.append((owner, name, wrapper))

    def _writes_here(self, writer: Any) -> bool:
        """Our own writer, in the run's directory, makes a shard that readers take as the run's."""
        is_ours = _OURS in sys.modules and isinstance(writer, sys.modules[_OURS].SummaryWriter)
        here = os.path.realpath(self._storage.output_dir or "") if is_ours else None
        return is_ours and os.path.realpath(_given_directory(writer)) == here

    def _prefix(self, writer: Any) -> str:
        """Writers such as `train` and `val` share tags, so all but the first get a prefix."""
        if (given := _given_directory(writer)) not in self._prefixes:
            name = f"{os.path.basename(os.path.realpath(given))}/" if self._prefixes else ""
            self._prefixes[given] = f"{given}/" if name in self._prefixes.values() else name
        return self._prefixes[given]

    def _copy_scalar(self, prefix: str, tag: str, value: Any, step: int) -> None:
        self._history.log_apart({"global_step": step, f"{prefix}{tag}": value}, step)

    def _copy_scalars(self, prefix: str, main_tag: str, values: Any, step: int) -> None:
        for tag, value in values.items():
            self._copy_scalar(prefix, f"{main_tag}/{tag}", value, step)

    def _copy_recipe(self, prefix: str, key: str, recipe: Any, step: int) -> None:
        self._storage.put_media(prefix + key, recipe, step)

    def _copy_summary(self, prefix: str, summary: Any, unused: object, step: int) -> None:
        """Other kinds go to the run's event file, which has its own scalars and hparams."""
        if not any(map(_is_there, summary.value)):
            named = type(summary).FromString(summary.SerializeToString())
            for value in named.value:
                value.tag = prefix + value.tag
            event = proto.double(proto.WALL_TIME_FIELD, time.time())
            event += proto.integer(proto.STEP_FIELD, step)
            event += proto.message(proto.SUMMARY_FIELD, named.SerializeToString())
            self._storage.put_serialized("tensorboard", event)


def _given_directory(writer: Any) -> str:
    return str(writer.logdir if hasattr(writer, "logdir") else writer.get_logdir())


def _is_there(value: Any) -> bool:
    plugin = value.metadata.plugin_data.plugin_name
    return bool(value.HasField("simple_value")) or plugin in ("scalars", "hparams")
