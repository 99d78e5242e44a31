"""`wandb.json`, in which the wandb layer keeps a run's id, its labels and its metrics' x axes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import orjson

RECORD = "wandb.json"

Definition = TypeVar("Definition")


def read_record(directory: Path) -> dict[str, Any]:
    """Return an empty dict if there is none."""
    try:
        record = orjson.loads((directory / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def definition_of(key: str, definitions: Mapping[str, Definition]) -> Definition | None:
    """The key's own name wins, and then the longest glob. No glob takes a key such as `_x`."""
    if key in definitions or key.startswith("_"):
        return definitions.get(key)
    globs = [name for name in definitions if name.endswith("*") and key.startswith(name[:-1])]
    return definitions[max(globs, key=len)] if globs else None
