"""Find a run's config and summary: ours, or what another tool left beside its log."""

import json
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from steptally.errors import ReadError
from steptally.formats.cursor import Cursor, read_head, unreadable
from steptally.formats.events.parser import Events, is_event_file_name
from steptally.formats.jsonl.parser import is_too_deep
from steptally.formats.jsonl.sink import replay
from steptally.formats.spelling import restore_nonfinite
from steptally.formats.text import Lines, decode
from steptally.reading import cache
from steptally.reading.folders import Location, Writers
from steptally.reading.foreign.wandb_state import (
    read_wandb_config,
    read_wandb_summary,
    unwrap_config,
)
from steptally.reading.logfile import FileReader, LogFile
from steptally.reading.status import run_directory
from steptally.schema.layout import CHANGES_FILE, CONFIG, CONFIG_STREAM, SUMMARY_STREAM, Row
from steptally.util import source

_NAMES = (CONFIG, "params.json", "hparams.yaml", "args.yaml", "config.yaml", "params.yaml")


def read_config(location: Location) -> Row:
    return _first_config(location) | read_changes(location.directory, CONFIG_STREAM)


def read_changes(directory: Path, stream: str) -> Row:
    return replay(change_lines(directory, stream))


def change_lines(directory: Path, stream: str) -> Iterator[bytes]:
    """Yield the lines of one of the hidden streams, in which a run keeps a mapping."""
    cursor = Cursor(directory / stream / CHANGES_FILE)
    if source.stat(cursor.path).is_file:
        with cursor.opened():
            for block in (lines := Lines(cursor, is_json=True)).blocks():
                yield from block.splitlines()
            yield lines.tail


def read_summary(writers: Writers) -> Row:
    """Where shards disagree on a key, no one's value is the run's: each is under `shard/key`."""
    by_key: dict[str, dict[str | None, object]] = {}
    for shard, location in writers.items():
        for key, value in _summary_of(location).items():
            by_key.setdefault(key, {})[shard] = value
    summary: Row = {}
    for key, values in by_key.items():
        is_agreed = len(set(map(repr, values.values()))) == 1
        for shard, value in values.items():
            summary[key if is_agreed or shard is None else f"{shard}/{key}"] = value
    return summary


def _summary_of(location: Location) -> Row:
    if files := location.wandb_files():
        return read_wandb_summary(files)
    directory = run_directory(location)
    return read_changes(directory, SUMMARY_STREAM) if directory else {}


def _first_config(location: Location) -> Row:
    if files := location.wandb_files():
        return read_wandb_config(files)
    directory = location.directory
    for name in _NAMES:
        if source.stat(directory / name).is_file:
            return _load(directory / name)
    if source.stat(directory / "meta.yaml").is_file and source.stat(directory / "params").is_folder:
        return _mlflow_params(directory / "params")
    hparams: Row = {}
    # Rows that cannot be read are no reason to refuse one of our runs' config.
    for log in location.folder.known_logs if location.folder.manifest else location.logs():
        if is_event_file_name(log.path.name):
            hparams |= cache.remember("hparams", [log.path], partial(_read_hparams, log))
    return hparams


def _read_hparams(log: LogFile) -> Row:
    reader = FileReader(log, quiet=True)
    deque(reader.column_blocks(frozenset(), final=True), 0)
    return reader.parser.schema.summaries.hparams if isinstance(reader.parser, Events) else {}


def _load(path: Path) -> Row:
    try:
        data = source.read_bytes(path)
        if path.suffix == ".json":
            config = json.loads(data)  # orjson would round a seed of more than 64 bits.
        else:
            from steptally.reading.foreign.yaml_values import parse_yaml  # Most runs have no YAML.

            config = parse_yaml(decode(data, path))
        if not isinstance(config, dict) or is_too_deep(config):
            raise ValueError("it is not a mapping, or is nested too deeply")
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise ReadError(
            f"{path} is not a config: {error}. The metrics can still be read."
        ) from None
    return restore_nonfinite(unwrap_config(config) if path.suffix == ".yaml" else config)


def _mlflow_params(top: Path) -> Row:
    paths = sorted(source.files_below(top))
    return {p.relative_to(top).as_posix(): decode(read_head(p, 1 << 16), p) for p in paths}
