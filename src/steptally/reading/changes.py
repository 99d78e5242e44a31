"""What `storage.summary` and `update_config` have left in a run."""

from collections.abc import Mapping
from pathlib import Path

from steptally.formats.cursor import unreadable
from steptally.formats.jsonl.sink import replay
from steptally.reading.folders import Place
from steptally.reading.foreign.wandb_state import read_wandb_summary
from steptally.reading.status import run_directory
from steptally.schema.layout import CHANGES_FILE, SUMMARY_STREAM, Row
from steptally.util.json_text import lines_of


def read_changes(directory: Path, stream: str) -> Row:
    path = directory / stream / CHANGES_FILE
    try:
        with path.open("rb") as file:
            return replay(lines_of(file))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise unreadable(path, error) from error


def read_summary(writers: Mapping[str | None, Place]) -> Row:
    """Where shards disagree on a key, no one's value is the run's: each is under `shard/key`."""
    by_key: dict[str, dict[str | None, object]] = {}
    for shard, place in writers.items():
        for key, value in _summary_of(place).items():
            by_key.setdefault(key, {})[shard] = value
    summary: Row = {}
    for key, values in by_key.items():
        is_agreed = len(set(map(repr, values.values()))) == 1
        for shard, value in values.items():
            summary[key if is_agreed or shard is None else f"{shard}/{key}"] = value
    return summary


def _summary_of(place: Place) -> Row:
    if files := place.wandb_files():
        return read_wandb_summary(files)
    directory = run_directory(place)
    return read_changes(directory, SUMMARY_STREAM) if directory else {}
