"""Turn wandb's history into rows, with the keys that the wandb layer would have given them."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steptally.formats.cursor import LIVE_SECONDS, Cursor
from steptally.formats.records import SHARD, Hints, Parser, RawRows
from steptally.formats.wandb.framing import Framing
from steptally.formats.wandb.messages import HISTORY, body_of, put, read_items, skipping_faults
from steptally.schema.layout import RESERVED_KEYS, STEP, TIME, Row
from steptally.schema.wandb_record import FILES

ROW_KEYS = {key: f"{key}_" for key in (*RESERVED_KEYS, SHARD)} | {"_step": STEP, "_timestamp": TIME}
# What wandb notes about a media file, and the file itself can tell. These are no metrics.
_FILE_FACTS = frozenset(
    {"_type", "path", "filenames", "sha256", "size", "format", "count", "width", "height"}
    | {"ncols", "nrows", "log_mode", "artifact_path", "_latest_artifact_path"}
)


class WandbHistory(Parser):
    def __init__(self, cursor: Cursor, hints: Hints) -> None:
        super().__init__(cursor, hints)
        self._framing = Framing(cursor)
        self._last_time: object = None

    def skip_to(self, offset: int) -> bool:
        return self._framing.skip_to(offset)

    def read(self, *, final: bool) -> Iterator[RawRows]:
        cursor = self._cursor
        media = cursor.path.parent / FILES
        for payloads in self._framing.read():
            rows, places = [], []
            for offset, record in payloads:
                with skipping_faults(cursor, offset):
                    if body := body_of(record, (HISTORY,))[1]:
                        rows.append(read_row(body, media))
                        self._last_time = rows[-1].get(TIME)
                        places.append(offset)
            yield RawRows(rows, places, "byte")
        # wandb writes whole blocks, so a live file nearly always ends within a record.
        torn_at = self._framing.torn_at
        if final and torn_at is not None and not cursor.stale and not is_recent(self._last_time):
            cursor.warn_of_tail(f"byte {torn_at}")


def is_recent(logged: object) -> bool:
    """The last row's own time tells, since a copy of a dead run has a new file time."""
    return isinstance(logged, int | float) and abs(time.time() - logged) < LIVE_SECONDS


def read_row(body: bytes, media: Path) -> Row:
    # Newer clients write each leaf of a mapping as an item, and older ones the whole mapping.
    tree: Row = {}
    for path, value in read_items(body):
        if len(path) == 1:
            tree[path[0]] = value
        else:
            put(tree, path, value)
    logged = dict(_leaves(tree, "", media)) if dict in map(type, tree.values()) else tree
    # Newer clients shuffle the keys of each row.
    return {ROW_KEYS.get(key, key): logged[key] for key in sorted(logged)}


def _leaves(tree: Row, prefix: str, media: Path) -> Iterator[tuple[str, Any]]:
    """Join nested keys by a dot. Media become their files' paths, with any captions beside them."""
    for name, value in tree.items():
        key = prefix + name
        match value:
            case {"_type": "histogram", "values": list(counts), "bins": [low, *_, high] as edges}:
                yield key, {"edges": edges, "counts": counts, "min": low, "max": high}
            case {"_type": str(), "path": str(path)}:
                yield key, str(media / path)
                yield from _leaves(_notes(value), f"{key}/", media)
            case {"_type": str(), "filenames": list(paths)}:
                yield key, [str(media / str(path)) for path in paths]
                yield from _leaves(_notes(value), f"{key}/", media)
            case dict() if value:
                yield from _leaves(value, f"{key}.", media)
            case _:
                yield key, value


def _notes(reference: Row) -> Row:
    return {name: note for name, note in reference.items() if name not in _FILE_FACTS}
