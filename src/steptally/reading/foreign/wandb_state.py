"""Replay a wandb run's records into its config, its metrics' axes, its summary and its ending."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from steptally.formats.cursor import Cursor
from steptally.formats.wandb.framing import Framing
from steptally.formats.wandb.history import ROW_KEYS, is_recent, read_row
from steptally.formats.wandb.messages import (
    CONFIG,
    EXIT,
    HISTORY,
    METRIC,
    REMOVE,
    RUN,
    SUMMARY,
    Item,
    KeyPath,
    Message,
    body_of,
    put,
    read_items,
    remove,
    skipping_faults,
)
from steptally.reading import cache
from steptally.schema.layout import STEP, TIME, Row
from steptally.schema.wandb_record import definition_of
from steptally.util import source
from steptally.util.masking import mask_config

_INTERNAL = "_wandb"
# Of a RunRecord.
_RUN_CONFIG = 4
_LABELS = {"project": 3, "group": 6, "job_type": 7, "name": 8}
_EXIT_CODE = 1  # Of a RunExitRecord.
_STATUSES = {0: "finished", 255: "interrupted"}
# Of a MetricRecord, and of its `_control` and `summary`.
_NAME, _GLOB, _STEP_METRIC, _METRIC_SUMMARY, _GOAL, _CONTROL = 1, 2, 4, 7, 8, 9
_OVERWRITE, _MAXIMISE = 1, 2
_STATISTICS = {"min": 1, "max": 2, "mean": 3, "best": 4, "last": 5, "none": 6, "first": 8}
# The exit record is among the last, and a status must not cost more in a long run.
_ENDING_BYTES = 1 << 20


def read_wandb_config(files: Sequence[Path]) -> Row:
    return deepcopy(_setup(files).config)


def read_wandb_labels(files: Sequence[Path]) -> Row:
    """Return those of the project, group, job type and name that the run was given."""
    return dict(_setup(files).labels)


def unwrap_config(config: Row) -> Row:
    """wandb's `config.yaml` has each value under `value`. Any other config stays as it is."""
    if _INTERNAL not in config and "wandb_version" not in config:
        return config
    values = {
        key: entry["value"] if isinstance(entry, dict) and "value" in entry else entry
        for key, entry in config.items()
        if key not in (_INTERNAL, "wandb_version")
    }
    return dict(mask_config(values))


def read_wandb_axes(files: Sequence[Path]) -> dict[str, str | None]:
    """Return the `step_metric` of each name or glob that `define_metric` was given."""
    axes = {name: ROW_KEYS.get(m.axis, m.axis) for name, m in _setup(files).metrics.items()}
    return {name: None if axis in ("", STEP) else axis for name, axis in axes.items()}


def read_wandb_summary(files: Sequence[Path]) -> Row:
    summary = _Summary(_setup(files).metrics)
    for path in files:
        _replay(Cursor(path), {HISTORY: summary.add_row, SUMMARY: summary.assign})
    return summary.result()


def read_wandb_ending(path: Path) -> tuple[str, int | None, Row]:
    """Return the status, the exit code, and the last row if it is near the file's end."""
    codes: list[int] = []
    histories: list[bytes] = []
    handlers: dict[int, Callable[[bytes], None]] = {
        EXIT: lambda body: codes.append(Message(body).integer(_EXIT_CODE)),
        HISTORY: histories.append,
    }
    _replay(cursor := Cursor(path, quiet=True), handlers, last_bytes=_ENDING_BYTES)
    row: Row = {}
    with skipping_faults(cursor, cursor.offset):
        row = read_row(histories[-1], path.parent) if histories else {}
    if codes:
        return _STATUSES.get(codes[-1], "failed"), codes[-1], row
    return "running" if is_recent(row.get(TIME)) else "unknown", None, row


def _replay(
    cursor: Cursor, handlers: dict[int, Callable[[bytes], None]], last_bytes: int | None = None
) -> None:
    """Give each record's message to the handler for its kind."""
    framing = Framing(cursor)
    with cursor.opened():
        if last_bytes and cursor.size > last_bytes:
            framing.skip_to(cursor.size - last_bytes)
        for payloads in framing.read():
            for offset, record in payloads:
                with skipping_faults(cursor, offset):
                    kind, body = body_of(record, handlers)
                    if kind:
                        handlers[kind](body)


@dataclass
class _Metric:
    axis: str = ""
    statistics: set[str] = field(default_factory=set)
    is_maximised: bool = False


class _Setup:
    """The config, the labels and the definitions of metrics. Finding them decodes no row."""

    def __init__(self) -> None:
        self.config: Row = {}
        self.labels: Row = {}
        self.metrics: dict[str, _Metric] = {}

    def start(self, body: bytes) -> None:
        record = Message(body)
        self.update_config(record.data(_RUN_CONFIG))
        self.labels |= {name: text for name, n in _LABELS.items() if (text := record.text(n))}

    def update_config(self, body: bytes) -> None:
        for path, value in read_items(body):
            put(self.config, path, value)
        for path, _ in read_items(body, REMOVE):
            remove(self.config, path)

    def define_metric(self, body: bytes) -> None:
        record = Message(body)
        name = record.text(_NAME) or record.text(_GLOB)
        if name not in self.metrics or Message(record.data(_CONTROL)).integer(_OVERWRITE):
            self.metrics[name] = _Metric()
        metric, asked = self.metrics[name], Message(record.data(_METRIC_SUMMARY))
        metric.axis = record.text(_STEP_METRIC) or metric.axis
        metric.statistics |= {name for name, number in _STATISTICS.items() if asked.integer(number)}
        metric.is_maximised |= record.integer(_GOAL) == _MAXIMISE


def _setup(files: Sequence[Path]) -> _Setup:
    return _recall_setup(tuple(files), tuple(map(source.stat, files)))


@lru_cache(maxsize=256)  # A plot asks for the axis of each key.
def _recall_setup(files: tuple[Path, ...], stats: object) -> _Setup:
    return cache.remember("wandb", files, partial(_read_setup, files))


def _read_setup(files: Sequence[Path]) -> _Setup:
    setup = _Setup()
    handlers: dict[int, Callable[[bytes], None]] = {
        RUN: setup.start,
        CONFIG: setup.update_config,
        METRIC: setup.define_metric,
    }
    for path in files:
        _replay(Cursor(path), handlers)
    setup.config.pop(_INTERNAL, None)
    setup.config = mask_config(setup.config)  # Before it goes into the cache.
    return setup


class _Tally:
    """A key's numbers so far. A NaN spoils the mean, and is no extreme."""

    def __init__(self) -> None:
        self._count, self._total = 0, 0.0
        self._numbers = dict.fromkeys(("min", "max", "first", "last"), math.nan)

    def add(self, number: float) -> None:
        numbers = self._numbers
        for name, choose in (("min", min), ("max", max)):
            numbers[name] = number if math.isnan(numbers[name]) else choose(numbers[name], number)
        numbers["first"], numbers["last"] = numbers["first"] if self._count else number, number
        self._count, self._total = self._count + 1, self._total + number

    def statistics(self, metric: _Metric) -> Row:
        best = self._numbers["max" if metric.is_maximised else "min"]
        known = self._numbers | {"mean": self._total / self._count, "best": best}
        return {name: value for name, value in known.items() if name in metric.statistics}


class _Summary:
    """Each key's last value or statistics, unless the program has assigned another since.

    The client's own statistics are passed over. They start again at each resume, and an older
    client writes none until it exits.
    """

    def __init__(self, metrics: dict[str, _Metric]) -> None:
        self._values: Row = {}
        self._tallies: dict[KeyPath, _Tally] = defaultdict(_Tally)
        self._metrics = {name: metric for name, metric in metrics.items() if metric.statistics}

    def add_row(self, body: bytes) -> None:
        for path, value in _leaves(read_items(body)):
            if (metric := self._metric(path)) and "none" in metric.statistics:
                continue
            if metric and type(value) in (int, float):
                self._tallies[path].add(value)
                value = self._tallies[path].statistics(metric)
            put(self._values, path, value)

    def assign(self, body: bytes) -> None:
        for path, value in read_items(body):
            is_statistics = isinstance(value, dict) and value.keys() <= _STATISTICS.keys()
            if not (is_statistics and self._metric(path)):
                put(self._values, path, value)
        for path, _ in read_items(body, REMOVE):
            remove(self._values, path)
            self._tallies.pop(path, None)

    def result(self) -> Row:
        return {key: value for key, value in self._values.items() if key != _INTERNAL}

    def _metric(self, path: KeyPath) -> _Metric | None:
        return definition_of(".".join(path), self._metrics) if self._metrics else None


def _leaves(items: list[Item]) -> Iterator[tuple[KeyPath, Any]]:
    for path, value in items:
        if isinstance(value, dict) and value and "_type" not in value:
            yield from _leaves([((*path, key), inner) for key, inner in value.items()])
        else:
            yield path, value
