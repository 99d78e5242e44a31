"""`config.json` keeps a run's first config; a different one goes beside it."""

import json
from collections.abc import Callable
from itertools import count

import orjson

from steptally.layout import CONFIG
from steptally.rundir.disk import HeldPath
from steptally.sinks.base import Row
from steptally.sinks.cells import flatten, restore_nonfinite
from steptally.sinks.jsonl import name_nonfinite, parse_line

_MAX_CHANGES_SHOWN = 20


def save_config(directory: HeldPath, config: Row, warn: Callable[[str], None]) -> Row:
    """Store `config` unless it is there already, and return the run's own."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    content = orjson.dumps(name_nonfinite(config), option=options)
    path = directory / CONFIG
    if not path.exists():
        path.write_whole([content])
        return config
    first = restore_nonfinite(parse_line(path.read_bytes()) or {})
    if changes := _describe_changes(first, config):
        others = (directory / f"config.{number}.json" for number in count(1))
        other = next(new for new in others if not new.exists() or new.read_bytes() == content)
        other.write_whole([content])
        warn(f"The config differs from {path}, which is kept: {changes}. The new one is {other}.")
    return first


def _describe_changes(old: Row, new: Row) -> str:
    before, after = ({k: json.dumps(v) for k, v in flatten(side).items()} for side in (old, new))
    changes = [
        f"{key!r}: {before.get(key, 'not set')[:80]} -> {after.get(key, 'not set')[:80]}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    hidden = len(changes) - _MAX_CHANGES_SHOWN
    return "; ".join(changes[:_MAX_CHANGES_SHOWN]) + (f"; and {hidden} more" if hidden > 0 else "")
