"""Hooks in other tools: `watch` on a PyTorch model, `monitor_gym`, and Lightning's stops."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from itertools import count
from typing import Any

from steptally.integrations.wandb._history import History
from steptally.integrations.wandb._media import Histogram, Video

_KINDS = {"gradients": ["gradients"], "parameters": ["parameters"], None: []}
_KINDS["all"] = ["gradients", "parameters"]

_wrappers: set[object] = set()  # So that a second `init` wraps nothing twice.

_LIGHTNING_LOGGERS = ("lightning.pytorch.loggers.wandb", "pytorch_lightning.loggers.wandb")
_LIGHTNING_STOPS = ("KeyboardInterrupt", "SIGTERMException")


class WatchCalls:
    """The calls of a `Run` that hook a model."""

    disabled: bool
    _history: History
    _hooks: dict[int, list[Any]]  # By each model's id.

    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        """Log histograms of the gradients, the parameters or all, at every `log_freq`th pass.

        Only backward passes count. The keys are `gradients/<name>` and `parameters/<name>`.
        """

        def put(histograms: dict[str, Any]) -> None:
            _ = self._history.shard.storage  # First: a fork's open may move the step.
            self._history.take_values(histograms, self._history.step)

        for number, model in enumerate(_listed(models), len(self._hooks) if idx is None else idx):
            if not (self.disabled or id(model) in self._hooks):
                prefix = f"graph_{number}" if number else ""
                self._hooks[id(model)] = list(_add_hooks(model, prefix, log, log_freq, put))

    def unwatch(self, models: Any = None) -> None:
        for key in list(self._hooks) if models is None else map(id, _listed(models)):
            for hook in self._hooks.pop(key, ()):
                hook.remove()


def _listed(models: Any) -> list[Any]:
    return list(models) if isinstance(models, list | tuple) else [models]


def _add_hooks(
    model: Any, prefix: str, log: str | None, every: int, put: Callable[[dict[str, Any]], None]
) -> Iterator[Any]:
    """Yield the hooks' handles. They are on the tensors, so a saved model does not hold them."""
    if log not in _KINDS:
        raise ValueError(f"log={log!r} is not one of gradients, parameters, all and None")
    if not hasattr(model, "named_parameters"):
        raise ValueError(f"watch() needs a PyTorch module, not {type(model).__name__}")

    def hook_for(name: str, parameter: Any) -> Callable[[Any], None]:
        passes = count(1)

        def hook(gradient: Any) -> None:
            if next(passes) % every == 0:
                tensors = {"gradients": gradient, "parameters": parameter}
                put({f"{kind}/{prefix}{name}": Histogram(tensors[kind]) for kind in _KINDS[log]})

        vars(hook)["__torch_unserializable__"] = True  # Or torch.save warns that it is left out.
        return hook

    for name, parameter in model.named_parameters() if log and every > 0 else ():
        if parameter.requires_grad:
            yield parameter.register_hook(hook_for(name, parameter))


def monitor_gym(unfinished: Mapping[Any, History]) -> None:
    """From now on, log each video that Gymnasium finishes to the newest of these runs.

    The file is copied, and logged under `videos` at the run's current step.
    """
    # Before version 1, a recorder writes the file. The old Gym counts only if it is loaded.
    for package in {"gymnasium"} | ({"gym"} & sys.modules.keys()):
        with suppress(ImportError):
            module = import_module(f"{package}.wrappers.monitoring.video_recorder")
            _wrap(module.VideoRecorder, "close", _path_of_recorder, unfinished)
    with suppress(ImportError, AttributeError):
        module = import_module("gymnasium.wrappers.rendering")
        _wrap(module.RecordVideo, "stop_recording", _path_of_wrapper, unfinished)


def _path_of_recorder(recorder: Any) -> str | None:
    is_writing = recorder.enabled and not recorder._closed and recorder.recorded_frames  # noqa: SLF001
    return str(recorder.path) if is_writing else None


def _path_of_wrapper(wrapper: Any) -> str | None:
    name = f"{wrapper._video_name}.mp4"  # noqa: SLF001
    return os.path.join(wrapper.video_folder, name) if wrapper.recorded_frames else None


def _wrap(
    owner: type, name: str, path_of: Callable[[Any], str | None], unfinished: Mapping[Any, History]
) -> None:
    original = getattr(owner, name)
    if original in _wrappers:
        return

    @functools.wraps(original)
    def finish_video(recorder: Any) -> None:
        path = None
        with suppress(AttributeError):  # It is half made, or of a version that differs.
            path = path_of(recorder)
        original(recorder)
        if path and unfinished and os.path.isfile(path):
            list(unfinished.values())[-1].log({"videos": Video(path)}, commit=False)

    _wrappers.add(finish_video)
    setattr(owner, name, finish_video)


def follow_lightning(unfinished: Mapping[Any, History]) -> None:
    """From now on, tell these runs why Lightning stops. Its `WandbLogger` does not pass that on.

    The exit code would mislead: it is 1 after a Ctrl-C, and 0 after a preemption.
    """
    for module in _LIGHTNING_LOGGERS:
        with suppress(KeyError, AttributeError):  # It is not loaded, or is a stub.
            _wrap_finalize(sys.modules[module].WandbLogger, unfinished)


def _wrap_finalize(owner: Any, unfinished: Mapping[Any, History]) -> None:
    if (original := owner.finalize) in _wrappers:
        return

    @functools.wraps(original)
    def finalize(logger: Any, status: str) -> None:
        kind = type(sys.exception())
        # A new exception, since the real one would keep the trainer's frames alive.
        reason = kind() if kind.__name__ in _LIGHTNING_STOPS else None
        for history in list(unfinished.values()):
            if storage := history.shard.opened:
                storage.expect_exit(reason)
        original(logger, status)

    _wrappers.add(finalize)
    owner.finalize = finalize
