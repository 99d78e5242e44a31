"""The cells of `ls` and `compare`. In a sharded run they also say whose a value is."""

from collections.abc import Iterable

from steptally.analysis.series import name_shards
from steptally.analysis.summary import Fields, range_by_shard
from steptally.cli.output import format_value
from steptally.reading.pooling import is_number


def cell(described: Fields, name: str) -> str:
    """Show a value or, where the shards have none together, what they have."""
    if described[name] is not None:
        return format_value(described[name])
    if not (ends := range_by_shard(described, name)):
        return "-"
    if not all(map(is_number, ends)):
        return "differs by shard"
    return f"{' to '.join(map(format_value, ends))} by shard"


def histogram_range(ends: Iterable[Fields | None]) -> str:
    """Show the range of a histogram's last values, from its minimum and its maximum."""
    return " to ".join(cell(end, "last") if end else "?" for end in ends)


def source_header(all_described: Iterable[Fields]) -> list[str]:
    return ["last is from"] if any("shards" in fields for fields in all_described) else []


def source(described: Fields) -> list[str]:
    """Say whose the last value is, and who has gone further: a cell, if the run has shards."""
    if "shards" not in described:
        return []
    text = name_shards(described["shards"], described["shard_count"])
    if ahead := described["ahead"]:
        who = name_shards(ahead["shards"], described["shard_count"])
        value = "" if ahead["last"] is None else f" with {format_value(ahead['last'])}"
        text += f"; {who} ahead at step {format_value(ahead['step'])}{value}"
    return [text]
