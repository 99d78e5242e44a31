"""The public reading interface. A `Run` holds no data: each call reads the files as they are."""

import os
from collections import UserList
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from steptally.formats.cursor import Cursor
from steptally.formats.jsonl.parser import JsonLines
from steptally.formats.records import Hints
from steptally.reading import frames, layer_runs
from steptally.reading.addresses import path_to_read
from steptally.reading.config import read_summary
from steptally.reading.folders import Location
from steptally.reading.follow import follow
from steptally.reading.pooling import Reduce, check_reduce, needed_for
from steptally.reading.reader import RunReader, open_reader, reader_at
from steptally.reading.search import find_runs
from steptally.reading.settings import config_differences, flat_config, told_apart
from steptally.reading.status import attempts_of, starts_of, status_of
from steptally.schema.wandb_record import run_of

if TYPE_CHECKING:
    from steptally.reading.columns import Table

StrPath = str | os.PathLike[str]

_RUN = "run"


class Run(frames.Tabular):
    """A run, or one of its streams or shards. Get one from `open_run`."""

    def __init__(self, reader: RunReader) -> None:
        self.path = reader.path
        self._read = reader.again

    def __repr__(self) -> str:
        return f"<Run {str(self.path)!r}>"

    @property
    def config(self) -> dict[str, Any]:
        """The configuration that the run was started with, and its updates; or an empty dict."""
        return self._read().config

    @property
    def summary(self) -> dict[str, Any]:
        """The run's final results. A key on which shards disagree is given as `shard/key`."""
        writers = self._read().writers
        from_rows = layer_runs.unsettled_summary(writers)
        return read_summary(writers) if from_rows is None else from_rows

    @property
    def status(self) -> str:
        """One of running, finished, failed, interrupted, killed and unknown; the shards' worst."""
        return status_of(self._read().writers).status

    @property
    def attempts(self) -> list[dict[str, Any]]:
        """For each open of the run, oldest first: what began it, and how it ended."""
        return attempts_of(self._read().writers)

    @property
    def alerts(self) -> list[dict[str, Any]]:
        """Its alerts, oldest first, each with time, step, level, title, text, kind and shard."""
        return self._read().alerts

    @property
    def streams(self) -> list[str]:
        """The names that `stream()` takes."""
        return list(self._read().streams())

    @property
    def shards(self) -> list[str]:
        """The names that `shard()` takes."""
        return self._read().shards

    def stream(self, name: str) -> "Run":
        """Return a stream, merged over the shards that have it."""
        return Run(self._read().stream(name))

    def shard(self, name: str) -> "Run":
        """Return what one shard wrote."""
        if name not in (reader := self._read()).shards:
            raise reader.unknown("shard", name, reader.shards)
        return Run(reader.only(name))

    def keys(self) -> list[str]:
        """Return the keys that have a value, in order of appearance; nested ones joined by "/"."""
        return self._read().metrics()

    def series(
        self, key: str, last_run: bool = False, *, reduce: Reduce | None = None
    ) -> tuple[list[Any], list[Any]]:
        """Return the steps and values of every point of `key`, in write order.

        With `last_run`, a point replaces the earlier ones at its step or later, in its own shard.
        With `reduce`, each step has one point, over its shards, rows and attempts, in step order.
        Raise KeyError if no row has a value for the key, and ValueError if it cannot be reduced.
        """
        _check_key(key)
        check_reduce(reduce)
        reader = self._read()
        if reduce:
            from steptally.reading.reduction import reduce_series  # It loads numpy.

            table, starts = reader.table(needed_for([key])), starts_of(reader.writers)
            steps, values = reduce_series(table, starts, key, reduce, last_run=last_run)
        else:
            steps, values = reader.series(key, last_run=last_run)
        if not steps:
            raise reader.unknown("key", key, reader.metrics())
        return steps, values

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield flat rows in write order, each with its step under `iter`.

        Shards are interleaved by time, and their rows have the shard's name under `_shard`.
        """
        return self._read().rows()

    def follow(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the rows so far, then each new one, without end. Works under asyncio and trio."""
        return follow((reader := self._read()).find_writers, reader.step_key)

    def _table(self, request: frames.Request) -> "Table":
        from steptally.reading import columns, reduction  # They load numpy.

        reader, keys = self._read(), request.columns
        if request.reduce:
            table = reader.table(None if keys is None else needed_for(keys))
            return reduction.reduce_table(table, starts_of(reader.writers), request.reduce)
        table = reader.table(None if keys is None else frozenset(keys))
        return columns.merge_steps(table) if request.merge else table


class Runs(UserList[Run], frames.Tabular):
    """A sequence of runs. Get one from `open_runs`.

    Its table is each run's, one below the other. `run` holds the run's path, and `config/...`
    each config entry that differs between the runs. An entry whose values have mixed types becomes
    text, so that 1, 1.0, true and "1" stay apart.
    """

    def _table(self, request: frames.Request) -> "Table":
        from steptally.reading.columns import stack  # It loads numpy.

        configs = dict(enumerate(map(flat_config, self)))
        settings = {
            f"config/{key}": told_apart([values.get(index) for index in configs])
            for key, values in config_differences(configs).items()
        }
        tables = [self._table_of(run, request) for run in self]
        for index, (run, table) in enumerate(zip(self, tables, strict=True)):
            labels = {name: table.constant(values[index]) for name, values in settings.items()}
            # Ray Tune logs its config in each row, where a schedule may change it: that one stays.
            logged = {f"{_RUN}_" if key == _RUN else key: c for key, c in table.columns.items()}
            table.columns = {_RUN: table.constant(str(run.path)), **labels, **logged}
        return stack(tables, labels=(_RUN, *settings))


def open_run(path: StrPath, step_key: str | None = None) -> Run:
    """Open a run directory or one log file, ours or another tool's, live or finished.

    `step_key` names the column to use as the step, in place of the one found by content.
    Raise ReadError if the path holds no run, or several.
    """
    return Run(open_reader(path_to_read(path), step_key))


def open_runs(path: StrPath, step_key: str | None = None) -> Runs:
    """Open every run at or below `path`, in the order of their names.

    Raise ReadError if there is none.
    """
    top = path_to_read(path)
    return Runs(open_run(found, step_key) for found in list(find_runs(top)) or [top])


def read_stats(dirname: StrPath | None, key: str) -> tuple[list[Any], list[Any]]:
    """Return the steps and values of `key`: two empty lists if there is no such run or key."""
    if dirname is None:
        return [], []
    _check_key(key)
    return reader_at(run_of(path_to_read(dirname))).series(key)


def read_lined_json(path: StrPath) -> Iterator[dict[str, Any]]:
    """Yield the rows of a JSON lines file as they were logged, nested values and NaN included."""
    log = Location(path_to_read(path)).as_file()
    with (cursor := Cursor(log.path, writer_open=log.writer_open)).opened():
        for block in JsonLines(cursor, Hints({}, None, None)).read(final=True):
            yield from block.rows


def _check_key(key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, not {type(key).__name__}")
