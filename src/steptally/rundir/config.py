"""`config.json` is the config of a run's first rows. A resume with another puts that beside it."""

import json
import re
import zlib
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import orjson

from steptally.formats.file import SinkFile
from steptally.formats.jsonl.sink import name_nonfinite, parse_line, replay
from steptally.formats.spelling import flatten, restore_nonfinite
from steptally.rundir import replaced_folders
from steptally.schema.attempts import read_attempts
from steptally.schema.layout import CHANGES_FILE, CONFIG, CONFIG_STREAM, Row
from steptally.util.disk import HeldPath
from steptally.util.masking import MASK, mask_config

_MAX_CHANGES_SHOWN = 20
_MASKED = json.dumps(MASK)  # A stored value that was masked may have been anything.
_LATER_CONFIG = re.compile(r"config\.\d+\.json")


def save_config(directory: HeldPath, config: Row, warn: Callable[[str], None]) -> Row:
    """Store `config` unless it is there already, and return the run's own."""
    content, path = encode_config(config), directory / CONFIG
    if not path.exists():
        path.write_whole([content])
        return config
    if (stored := path.read_bytes()) == content:
        return config
    first = _decode(stored)
    if changes := _describe_changes(first, config):
        others = (directory / f"config.{number}.json" for number in count(1))
        other = next(new for new in others if not new.exists() or new.read_bytes() == content)
        other.write_whole([content])
        warn(f"The config differs from {path}, which is kept: {changes}. The new one is {other}.")
    return first


def describe_conflict(directory: HeldPath, config: Row) -> str:
    """Say how `config` differs from the run's, or "" if it is that or the last attempt's."""
    latest = next(filter(None, reversed(_checksums(directory))), None)
    if not (path := directory / CONFIG).exists() or config_checksum(config) == latest:
        return ""
    first, updates = _decode(path.read_bytes()), directory / CONFIG_STREAM / CHANGES_FILE
    updated = first | replay(updates.read_bytes().splitlines() if updates.exists() else ())
    return _describe_changes(updated, config) and _describe_changes(first, config)


def config_checksum(config: Row) -> int:
    """Each attempt notes this, which tells our `config.json` from, say, a saved model's."""
    return zlib.crc32(encode_config(config))


def retire_config(directory: HeldPath, new: Row, event_files: Iterable[SinkFile[Any]]) -> None:
    """Make way for `new` in a run that has no rows. TensorBoard would show the first hparams."""
    old = (directory / CONFIG).read_bytes()
    if old == encode_config(new) or zlib.crc32(old) not in _checksums(directory):
        return
    folders = (directory / folder for folder in replaced_folders())
    aside = next(folder for folder in folders if not (folder / CONFIG).exists())
    for events in event_files:
        events.path.move(aside / events.name_when_aside)
    (updates := directory / CONFIG_STREAM / CHANGES_FILE).move(aside / "updates.jsonl")
    updates.parent.sync()
    for name in [*filter(_LATER_CONFIG.fullmatch, directory.names()), CONFIG]:  # That one last.
        (directory / name).move(aside / name)


def _checksums(directory: HeldPath) -> list[int | None]:
    return [attempt.get("config") for attempt in read_attempts(directory).values()]


def _decode(content: bytes) -> Row:
    """Parse a stored config and mask it, since whatever wrote it may have left secrets."""
    config: Row = mask_config(restore_nonfinite(parse_line(content) or {}))
    return config


def encode_config(config: Row) -> bytes:
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    return orjson.dumps(name_nonfinite(config), option=options)


def _describe_changes(old: Row, new: Row) -> str:
    before, after = ({k: json.dumps(v) for k, v in flatten(side).items()} for side in (old, new))
    # Stored as a list or as text, an entry may have had its secret with no name beside it.
    with_secrets = [f"{key}/" for key, text in after.items() if MASK in text]
    for key, text in before.items():
        if text != after.get(key) and any(other.startswith(f"{key}/") for other in with_secrets):
            before[key] = "not shown"
    changes = [
        f"{key!r}: {before.get(key, 'not set')[:80]} -> {after.get(key, 'not set')[:80]}"
        for key in before | after
        if before.get(key) != after.get(key) and not (before.get(key) == _MASKED and key in after)
    ]
    hidden = len(changes) - _MAX_CHANGES_SHOWN
    return "; ".join(changes[:_MAX_CHANGES_SHOWN]) + (f"; and {hidden} more" if hidden > 0 else "")
