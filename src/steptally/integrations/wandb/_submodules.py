"""The submodules of wandb that frameworks import from."""

from importlib.machinery import ModuleSpec
from types import ModuleType

from steptally.integrations.wandb import _media, _server, errors
from steptally.integrations.wandb._config import Config
from steptally.integrations.wandb._places import generate_id
from steptally.integrations.wandb._run import Run
from steptally.integrations.wandb._table import Table

_CONTENTS: dict[str, dict[str, object]] = {
    "data_types": {name: getattr(_media, name) for name in _media.__all__} | {"Table": Table},
    "gym": {"monitor": _server.inert_call("gym.monitor")},
    "plot": {name: _server.inert_call(f"plot.{name}") for name in _server.CHARTS},
    "sdk": {"Config": Config},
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
