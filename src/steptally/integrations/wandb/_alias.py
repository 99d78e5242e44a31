"""Making `import wandb`, its submodules and its package metadata all lead to this layer."""

import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from steptally.integrations.wandb.errors import UsageError


class _Installed(metadata.Distribution):
    """Accelerate and Lightning look for a package's metadata before they import it."""

    def __init__(self, version: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: wandb\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(path)

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[metadata.Distribution]:
        return [self] if getattr(context, "name", None) == "wandb" else []


def alias(layer: ModuleType, submodules: Mapping[str, ModuleType]) -> None:
    if (present := sys.modules.get("wandb")) is layer:
        return
    if present is not None:
        raise UsageError(
            "The real wandb is imported already, and the modules that hold it would go on using "
            "it. Nothing was changed; call wandb.install() first, before importing a framework."
        )
    sys.modules.update({f"wandb.{name}": module for name, module in submodules.items()})
    sys.modules["wandb"] = layer
    sys.meta_path.insert(0, _Installed(layer.__version__))
