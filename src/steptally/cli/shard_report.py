"""What `ls` and `compare` say of a key in a sharded run, besides its reduced value."""

from collections.abc import Callable, Iterable
from typing import Any

from steptally.cli.output import format_value
from steptally.cli.shards import name_shards, shard_name
from steptally.cli.summary import KeySummary, ShardedSummary
from steptally.reading.pooling import OPERATIONS

Fields = dict[str, Any]


def describe(summary: KeySummary, fields: Callable[[KeySummary], Fields]) -> Fields:
    """Return the key's fields for JSON. In a sharded run there are more, and each shard's own."""
    if not isinstance(summary, ShardedSummary):
        return fields(summary)
    ahead = None
    if point := summary.ahead:
        shards = list(map(shard_name, point.shards))
        ahead = {"step": point.step, "last": point.value, "shards": shards}
    return fields(summary) | {
        "shards": summary.shards,
        "shard_count": summary.shard_count,
        "ahead": ahead,
        "repeats_steps": summary.has_lost_values,
        "by_shard": {name: fields(own) for name, own in summary.by_shard.items()},
    }


def cell(described: Fields, name: str) -> str:
    """Show a value or, where the shards have none together, what they have."""
    if described[name] is not None:
        return format_value(described[name])
    by_shard = described.get("by_shard", {})
    # The last value of a shard that stopped earlier belongs to another part of the run.
    shards = described["shards"] if name == "last" else by_shard
    own = [by_shard[shard][name] for shard in shards if by_shard[shard][name] is not None]
    if not own:
        return "-"
    if not all(isinstance(value, int | float) for value in own):
        return "differs by shard"
    low, high = (format_value(OPERATIONS[end](own)) for end in ("min", "max"))
    return f"{low} to {high} by shard"


def source_header(all_described: Iterable[Fields]) -> list[str]:
    return ["last is from"] if any("shards" in fields for fields in all_described) else []


def source(described: Fields) -> list[str]:
    """Say whose the last value is, and who has gone further: a cell, if the run has shards."""
    if "shards" not in described:
        return []
    text = name_shards(described["shards"], described["shard_count"])
    if described["repeats_steps"]:
        text += ", by each one's last row of a step"
    if ahead := described["ahead"]:
        who = name_shards(ahead["shards"], described["shard_count"])
        value = "" if ahead["last"] is None else f" with {format_value(ahead['last'])}"
        text += f"; {who} ahead at step {format_value(ahead['step'])}{value}"
    return [text]
