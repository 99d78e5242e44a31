"""Making `import wandb`, the submodules that frameworks use and its metadata lead to this layer."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from steptally.as_wandb import STAND_IN, redirect_children
from steptally.integrations.wandb import _media, _table, errors
from steptally.integrations.wandb._artifact import Artifact
from steptally.integrations.wandb._config import Config
from steptally.integrations.wandb._hooks import monitor_gym
from steptally.integrations.wandb._run import Run, unfinished
from steptally.integrations.wandb._setup import Settings, generate_id
from steptally.integrations.wandb._table import Table


def _from_sb3(name: str) -> Any:
    """The callback's base class needs Stable-Baselines3, so it is loaded on use."""
    if name != "WandbCallback":
        raise AttributeError(f"steptally's wandb.integration.sb3 has no {name!r}")
    return import_module("steptally.integrations.wandb._sb3").WandbCallback


_MEDIA = (
    "Audio", "Classes", "Histogram", "Html", "Image", "Molecule", "Object3D", "Plotly", "Video",
)  # fmt: skip
_CHARTS = (
    "bar", "confusion_matrix", "histogram", "line", "line_series", "plot_table", "pr_curve",
    "roc_curve", "scatter",
)  # fmt: skip
_CONTENTS: dict[str, dict[str, object]] = {
    "data_types": {name: getattr(_media, name) for name in _MEDIA} | {"Table": Table},
    "gym": {"monitor": partial(monitor_gym, unfinished)},
    "integration": {},
    "integration.sb3": {"__getattr__": _from_sb3},
    "plot": {name: getattr(_table, name) for name in _CHARTS},
    "sdk": {"Artifact": Artifact, "Config": Config, "Settings": Settings},
    "sdk.lib": {"RunDisabled": type("RunDisabled", (), {})},  # Lightning tests for one.
    "sdk.lib.config_util": {"ConfigError": errors.ConfigError},
    "sdk.lib.runid": {"generate_id": generate_id},
    "sdk.wandb_config": {"Config": Config},
    "sdk.wandb_run": {"Run": Run},
    "tensorboard": {},  # The layer adds `patch`.
    "util": {"generate_id": generate_id},
    "wandb_run": {"Run": Run},
}

SUBMODULES: dict[str, ModuleType] = {"errors": errors}
for name, contents in _CONTENTS.items():
    module = SUBMODULES[name] = ModuleType(f"wandb.{name}")
    spec = ModuleSpec(module.__name__, None, is_package=True)
    vars(module).update(contents, __spec__=spec, __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(SUBMODULES[parent], child, module)


def alias(layer: ModuleType) -> None:
    """Make `layer` be wandb, in this process and in those that it starts from now on."""
    if sys.modules.get("wandb") not in (None, layer):
        raise errors.UsageError(
            "The real wandb is imported already, and the modules that hold it would go on using "
            "it. Nothing was changed; call wandb.install() first, before importing a framework."
        )
    sys.modules.update({f"wandb.{name}": module for name, module in SUBMODULES.items()})
    sys.modules["wandb"] = layer
    # The metadata is found on this path, and multiprocessing hands it to its children.
    if str(STAND_IN) not in sys.path:
        sys.path.insert(1, str(STAND_IN))  # Programs take the first entry for their own folder.
    redirect_children()
