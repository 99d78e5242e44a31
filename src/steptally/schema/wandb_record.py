"""What the wandb layer and the readers both know of a run that the layer has written.

`wandb.json` has the run's id, its labels and its metrics' definitions. What a rewind must undo is
in the notes of each shard instead, under the prefixes below.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from steptally.util import source
from steptally.util.json_text import loads

RECORD = "wandb.json"
FILES = "files"  # The script's own folder, `run.dir`.
ARTIFACTS = "artifacts"
# In the record: the event files that `sync_tensorboard` has copied, as paths from the run.
SYNCED = "synced"

JOINED = "joined:"  # With a key that a call has added to a step whose first line was written.
SINCE = "since:"  # With a key: the time of its last assignment, before which no row counts.
OPENED = "opened:"  # With the time at which a process opened the shard, which ends any open row.
TABLE_STEP = "table step"  # The highest step with a table, which may have no row in the root.
SETTLED = "settled"  # Whether the stored summary has all that the rows give.

Definition = TypeVar("Definition")


def read_record(directory: Path) -> dict[str, Any]:
    """Return an empty dict if there is none."""
    try:
        record = loads(source.read_bytes(directory / RECORD))
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def run_of(path: Path) -> Path:
    """Return the run's directory if `path` is its `run.dir`, and otherwise `path`."""
    is_inside = path.name == FILES and source.stat(path.parent / RECORD).is_file
    return path.parent if is_inside else path


def definition_of(key: str, definitions: Mapping[str, Definition]) -> Definition | None:
    """The key's own name wins, and then the longest glob. No glob takes a key such as `_x`."""
    if key in definitions or key.startswith("_"):
        return definitions.get(key)
    globs = [name for name in definitions if name.endswith("*") and key.startswith(name[:-1])]
    return definitions[max(globs, key=len)] if globs else None
