"""A figure counts only if the files hold every row. None of steptally's code reads them here."""

import csv
import json
import sqlite3
import struct
import sys
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
from tensorboardX.proto.event_pb2 import Event

from benchmarks.workloads import Row

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class MissingRowsError(Exception):
    pass


@dataclass
class Logged:
    """What the files must hold."""

    rows: int = 0
    values: int = 0
    last_row: Row = field(default_factory=dict)

    def add(self, rows: list[Row]) -> None:
        self.rows += len(rows)
        self.last_row = _flatten(rows[-1])
        # A workload's rows are all of one width. Text in a row is left out of an event file.
        self.values += len(rows) * sum(type(value) is not str for value in self.last_row.values())


def _flatten(row: Row, prefix: str = "") -> Row:
    flat: Row = {}
    for key, value in row.items():
        flat |= _flatten(value, f"{prefix}{key}/") if type(value) is dict else {prefix + key: value}
    return flat


def check_files(directory: Path, formats: tuple[str, ...], logged: Logged) -> None:
    checkers = {
        "jsonl": _check_jsonl,
        "jsonl.zst": partial(_check_jsonl, name="history.json.zst"),
        "csv": _check_csv,
        "tensorboard": _check_events,
        "sqlite": _check_sqlite,
    }
    for name in formats:
        checkers[name](directory, logged)


def _check_jsonl(directory: Path, logged: Logged, name: str = "history.json") -> None:
    data = (path := directory / name).read_bytes()
    lines = (zstd.decompress(data) if path.suffix == ".zst" else data).splitlines()
    steps = [int(line[len(b'{"iter":') : line.index(b",")]) for line in lines]
    _check_steps(path, steps, logged)
    _check_last_row(path, _flatten(json.loads(lines[-1])), logged)


def _check_csv(directory: Path, logged: Logged) -> None:
    path = directory / "progress.csv"
    header, *lines = path.read_text().splitlines()
    _check_steps(path, [int(line[: line.index(",")]) for line in lines], logged)
    row = next(csv.DictReader([header, lines[-1]]))
    _check_last_row(path, row | json.loads(row.get("_extra") or "{}"), logged)


def _check_events(directory: Path, logged: Logged) -> None:
    (path,) = directory.glob("events.out.tfevents.*")
    content, offset, steps, values = path.read_bytes(), 0, set(), 0
    while offset < len(content):
        (size,) = struct.unpack_from("<Q", content, offset)
        event = Event.FromString(content[offset + 12 : offset + 12 + size])
        offset += size + 16
        if count := len(event.summary.value):
            steps.add(event.step)
            values += count
    _check_steps(path, sorted(steps), logged)
    if values != logged.values:
        raise MissingRowsError(f"{path} holds {values:,} values, not {logged.values:,}")


def _check_sqlite(directory: Path, logged: Logged) -> None:
    path = directory / "trackio.db"
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute(
            "SELECT step, timestamp, metrics FROM metrics ORDER BY id"
        ).fetchall()
    _check_steps(path, [step for step, _, _ in rows], logged)
    _, timestamp, metrics = rows[-1]
    stamp = {"_time": datetime.fromisoformat(timestamp).timestamp()}
    _check_last_row(path, json.loads(metrics) | stamp, logged)


def _check_steps(path: Path, steps: list[int], logged: Logged) -> None:
    if steps != list(range(logged.rows)):
        raise MissingRowsError(
            f"{path} holds {len(steps):,} rows, not each of the {logged.rows:,} logged once"
        )


def _check_last_row(path: Path, found: Row, logged: Logged) -> None:
    for key, value in logged.last_row.items():
        if isinstance(value, np.ndarray) and value.dtype == np.uint8:
            is_there = (path.parent / found[key]).is_file()  # An image's cell is its path.
        elif isinstance(value, str | list):
            is_there = found[key] == value
        else:
            is_there = np.allclose(np.asarray(found[key], float), value, rtol=1e-6, atol=0)
        if not is_there or not float(found["_time"]):
            raise MissingRowsError(f"{path}: the last row's {key!r} is not what was logged")
