"""What a run logged under a key that is no number: files, texts and histograms, step by step."""

import mimetypes
import os
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from steptally.analysis.axes import clock_of
from steptally.analysis.curves import Floats, as_floats
from steptally.analysis.selection import QueryError
from steptally.analysis.summary import Fields
from steptally.formats.records import SHARD
from steptally.reading.columns import Table
from steptally.reading.pooling import Shard
from steptally.reading.reader import RunReader
from steptally.schema.layout import STEP, TIME, Row
from steptally.util import source

MAX_FILE_BYTES = 32 << 20

_TYPES = mimetypes.MimeTypes()  # Without the system's own lists, which differ.
_TYPES.add_type("image/webp", ".webp")
_TYPES.add_type("audio/ogg", ".ogg")
_MAX_PATH_CHARS = 2048
_MAX_ROWS_OF_A_STEP = 16
_MAX_HISTOGRAMS, _BINS = 120, 60
_HISTOGRAM_PARTS = ("counts", "edges", "min", "max", "nan", "posinf", "neginf")


class Steps:
    """The rows of a part that have a key, by the run's step."""

    def __init__(self, part: RunReader, key: str = STEP, companions: Sequence[str] = ()) -> None:
        self._part = part
        self.clock = clock_of(part)
        tables = part.tables(frozenset({key, self.clock, *companions}))
        self._shards: list[tuple[Shard, Table, Any, Floats]] = []
        for shard, table in tables.items():
            lines = table.column(key).indexes()
            steps = as_floats(table.columns[self.clock].values[lines])
            self._shards.append((shard, table, lines, steps))
        self.all = np.unique(np.concatenate([[], *(steps for *_, steps in self._shards)]))
        if not len(self.all):
            raise QueryError(f"{part.path} has no rows{'' if key == STEP else f' with {key}'}.")

    def around(self, step: float | None) -> Fields:
        """Return the step that is nearest, or else the last; and those beside it."""
        at = len(self.all) - 1 if step is None else int(abs(self.all - step).argmin())
        last = len(self.all) - 1
        places = {"first": 0, "previous": at - 1, "step": at, "next": at + 1, "last": last}
        return {name: self.all.item(place) for name, place in places.items() if 0 <= place <= last}

    def count(self, step: float) -> int:
        return sum(int((at == step).sum()) for *_, at in self._shards)

    def rows(self, steps: Sequence[float], most: int) -> list[list[Row]]:
        """Return the last rows of each step, with their whole values."""
        found: list[list[Row]] = [[] for _ in steps]
        for own, step in zip(found, steps, strict=True):
            for shard, table, lines, at in self._shards:
                own += [_row(table, line) | {SHARD: shard} for line in lines[at == step][-most:]]
            del own[most:]
        rows = [row for own in found for row in own]
        digests = [(k, value) for row in rows for k, value in row.items() if type(value) is bytes]
        values = self._part.whole_values(digests)
        for row in rows:
            row |= {key: values.get(value) for key, value in row.items() if type(value) is bytes}
        return found


def media_at(part: RunReader, key: str, step: float | None) -> Fields:
    steps = Steps(part, key, [f"{key}/caption", TIME])
    place = steps.around(step)
    (rows,) = steps.rows([place["step"]], _MAX_ROWS_OF_A_STEP)
    items = [
        {"value": row[key], "caption": row.get(f"{key}/caption"), "shard": row[SHARD]}
        | {"files": files_in(part, row), "time": row.get(TIME)}
        for row in rows
    ]
    return {"place": place, "items": items, "total": steps.count(place["step"])}


def histograms(part: RunReader, name: str, step: float | None) -> Fields:
    """Return one step's histograms, and an even sample of all steps' as shares of one grid."""
    steps = Steps(part, f"{name}/counts", [f"{name}/{each}" for each in _HISTOGRAM_PARTS])
    place = steps.around(step)
    sample = np.unique(np.linspace(0, len(steps.all) - 1, _MAX_HISTOGRAMS).round().astype(int))
    chosen: list[Fields]
    columns: list[list[Fields]]
    *columns, chosen = (
        [{each: row.get(f"{name}/{each}") for each in _HISTOGRAM_PARTS} for row in rows]
        for rows in steps.rows([*steps.all[sample], place["step"]], _MAX_ROWS_OF_A_STEP)
    )
    try:
        ends = [float(row["edges"][at]) for rows in columns for row in rows for at in (0, -1)]
        edges = np.linspace(min(ends), max(ends), _BINS + 1)
        below = [
            np.sum([np.interp(edges, r["edges"], np.cumsum([0, *r["counts"]])) for r in rows], 0)
            for rows in columns
        ]
    except (TypeError, ValueError, IndexError):
        raise QueryError(f"the counts and edges of {name} do not make a histogram.") from None
    counts = np.diff(below)
    shares = (counts / counts.sum(axis=1, keepdims=True).clip(1e-300)).T.round(4)
    over_time = {"steps": steps.all[sample], "edges": edges, "shares": shares}
    shown = {"place": place, "items": chosen, "total": steps.count(place["step"])}
    return shown | over_time | {"count": len(steps.all)}


def looks_like_a_file(value: Any) -> bool:
    return isinstance(value, str) and len(value) < _MAX_PATH_CHARS and bool(_type_of(value))


def files_in(part: RunReader, row: Row) -> dict[str, str]:
    """For each of a row's texts that names a file which can be shown: its path in the part."""
    found: dict[str, str] = {}
    for key, value in row.items():
        for text in filter(looks_like_a_file, value if isinstance(value, list) else [value]):
            # An artifact's path begins where its trainer ran, and a table's at the run's top.
            path, name = PurePath(text), text
            if text.endswith(f"/{key}/{path.name}"):
                name = f"{key}/{path.name}"
            elif path.parent.name == part.path.name != key:
                name = path.name
            if _inside(part, row.get(SHARD), name):
                found[text] = name
    return found


def read_file(run: RunReader, stream: str, shard: Shard, name: str) -> Fields:
    path = _inside(run.stream(stream) if stream else run, shard, name)
    # A stream or a shard may itself be a link that leads out of the run.
    if path is None or not path.is_relative_to(os.path.realpath(run.path)):
        raise QueryError(f"{name} is not a file of this run that can be shown.")
    if (size := source.stat(path).size) > MAX_FILE_BYTES:
        raise QueryError(f"{name} has {size >> 20} MiB, and {MAX_FILE_BYTES >> 20} can be shown.")
    return {"type": _type_of(name), "content": source.read_bytes(path, MAX_FILE_BYTES)}


def _inside(part: RunReader, shard: Shard, name: str) -> Path | None:
    """Whatever a row names, and wherever links lead, only the run's own media may be read."""
    if (location := part.writers.get(shard)) is None or location.is_file or "\0" in name:
        return None
    top = Path(os.path.realpath(location.path))
    path = Path(os.path.realpath(top / name))
    is_inside = path.is_relative_to(top) and "/." not in f"/{path.relative_to(top).as_posix()}"
    return path if is_inside and _type_of(path.name) and source.stat(path).is_file else None


def _type_of(name: str) -> str | None:
    kind = _TYPES.types_map[True].get(os.path.splitext(name)[1].lower(), "")
    return kind if kind.startswith(("image/", "video/", "audio/", "text/html")) else None


def _row(table: Table, line: int) -> Row:
    parts = {key: column.between(line, line + 1).values for key, column in table.columns.items()}
    return {key: values.item(0) for key, values in parts.items() if len(values)}
