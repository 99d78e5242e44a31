"""The public reading interface. A `Run` holds no data: each call reads the files as they are."""

import heapq
import os
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steptally.formats.jsonl.parser import JsonLines
from steptally.formats.records import SHARD, Points, after_restarts, by_time, seconds, suggest
from steptally.reading import frames, layer_runs, reduction
from steptally.reading.changes import read_summary
from steptally.reading.config import read_config
from steptally.reading.folders import Place
from steptally.reading.follow import Begin, Writers, follow, poll
from steptally.reading.gaps import warn_of_gaps
from steptally.reading.logfile import FileReader, LogFile, with_restarts
from steptally.reading.reduction import Reduce, Reducer, Starts, check_reduce
from steptally.reading.search import find_one_run
from steptally.reading.status import attempts_of, starts_of, status_of
from steptally.schema.layout import HIDDEN_STREAMS, RESERVED_KEYS, STEP, TIME, Row
from steptally.schema.paths import user_path
from steptally.schema.wandb_record import run_of

if TYPE_CHECKING:
    from steptally.reading.columns import Table

StrPath = str | os.PathLike[str]
NOT_METRICS = RESERVED_KEYS | {SHARD}


class Run(frames.Tabular):
    """A run, or one of its streams or shards. Get one from `open_run`."""

    def __init__(
        self, path: Path, find_writers: Callable[[], Writers], step_key: str | None
    ) -> None:
        self.path = path
        self._find_writers = find_writers
        self._step_key = step_key

    def __repr__(self) -> str:
        return f"<Run {str(self.path)!r}>"

    @property
    def config(self) -> dict[str, Any]:
        """The configuration that the run was started with, and its updates; or an empty dict."""
        writers = self._find_writers()
        first = next(filter(None, map(read_config, writers.values())), {})
        return first | layer_runs.config_updates(writers)

    @property
    def summary(self) -> dict[str, Any]:
        """The run's final results. A key on which shards disagree is given as `shard/key`."""
        writers = self._find_writers()
        from_rows = layer_runs.unsettled_summary(writers)
        return read_summary(writers) if from_rows is None else from_rows

    @property
    def status(self) -> str:
        """One of running, finished, failed, interrupted, killed and unknown; the shards' worst."""
        return status_of(self._find_writers()).status

    @property
    def attempts(self) -> list[dict[str, Any]]:
        """For each open of the run, oldest first: what began it, and how it ended."""
        return attempts_of(self._find_writers())

    @property
    def streams(self) -> list[str]:
        """The names that `stream()` takes."""
        return list(self._streams())

    @property
    def shards(self) -> list[str]:
        """The names that `shard()` takes."""
        return [name for name in self._find_writers() if name is not None]

    def stream(self, name: str) -> "Run":
        """Return a stream, merged over the shards that have it."""
        if name not in (names := self.streams):
            raise self._unknown("stream", name, names)

        def find_writers() -> Writers:
            found = {shard: p.streams().get(name) for shard, p in self._find_writers().items()}
            return {shard: place for shard, place in found.items() if place}

        return Run(self.path / name, find_writers, self._step_key)

    def shard(self, name: str) -> "Run":
        """Return what one shard wrote."""
        if name not in (names := self.shards):
            raise self._unknown("shard", name, names)
        return self._only(self._find_writers()[name])

    def keys(self) -> list[str]:
        """Return the keys that have a value, in order of appearance; nested ones joined by "/"."""
        keys: Row = {}
        for row in self.rows():
            if not row.keys() <= keys.keys():
                keys |= {key: None for key, value in row.items() if value is not None}
        return [key for key in keys if key not in NOT_METRICS]

    def series(
        self, key: str, last_run: bool = False, *, reduce: Reduce | None = None
    ) -> tuple[list[Any], list[Any]]:
        """Return the steps and values of every point of `key`, in write order.

        With `last_run`, a point replaces the earlier ones at its step or later, in its own shard.
        With `reduce`, each step has one point, over its shards, rows and attempts, in step order.
        Raise KeyError if no row has a value for the key, and ValueError if it cannot be reduced.
        """
        steps, values = self._series(key, last_run, reduce)
        if not steps:
            raise self._unknown("key", key, self.keys())
        return steps, values

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield flat rows in write order, each with its step under `iter`.

        Shards are interleaved by time, and their rows have the shard's name under `_shard`.
        """
        return self._rows()

    def follow(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the rows so far, then each new one, without end. Works under asyncio and trio."""
        return follow(self._find_writers, self._step_key)

    # `analysis` and the command use the next methods, as far as `_series`.

    def _only(self, place: Place) -> "Run":
        return Run(place.path, lambda: {None: place}, self._step_key)

    def _streams(self) -> dict[str, "Run"]:
        """Every stream, where it is now: `stream()` looks for it anew at each call."""
        found: dict[str, Writers] = {}
        for shard, place in self._find_writers().items():
            for name, stream in place.streams().items():
                found.setdefault(name, {})[shard] = stream
        names = sorted(found.keys() - set(HIDDEN_STREAMS))
        return {name: Run(self.path / name, found[name].copy, self._step_key) for name in names}

    def _files(self) -> list[Path]:
        return [log.path for place in self._find_writers().values() for log in place.logs()]

    def _joined_keys(self) -> set[str]:
        return set().union(*map(layer_runs.joined_keys, self._find_writers().values()))

    def _starts(self) -> Starts:
        return starts_of(self._find_writers())

    def _poll(self, begin: Begin) -> Iterator[list[Row] | None]:
        return poll(self._find_writers, self._step_key, begin)

    def _rows(
        self, advance: Callable[[int], None] = lambda count: None, begin: Begin = FileReader
    ) -> Iterator[Row]:
        """`advance` is told how many more bytes of the files have been read."""
        writers = self._find_writers().items()
        return by_time([self._rows_of(shard, place, advance, begin) for shard, place in writers])

    def _rows_of(
        self,
        shard: str | None,
        place: Place,
        advance: Callable[[int], None] = lambda count: None,
        begin: Begin = FileReader,
        key: str | None = None,
    ) -> Iterator[Row]:
        """If only one `key` is wanted, the rows without it need no step."""

        def lines(step_key: str | None) -> Iterator[Row]:
            for log in _checked_logs(place):
                reader, reported = begin(log, step_key), 0
                for batch in reader.batches(final=True):
                    advance(reader.cursor.offset - reported)
                    reported = reader.cursor.offset
                    for row in batch.flat_rows():
                        if shard is not None:
                            row[SHARD] = shard
                        yield row

        if self._step_key is None:
            return layer_runs.join_lines(lines(None), place)
        if not layer_runs.joined_keys(place):
            return lines(self._step_key)
        rows = layer_runs.join_lines(lines(None), place)
        return layer_runs.by_step_key(rows, place, self._step_key, key)

    def _table(self, request: frames.Request) -> "Table":
        from steptally.reading import columns  # It loads numpy.

        if request.reduce:
            rows = self.rows()
            if request.columns is not None:
                needed = reduction.needed_for(request.columns)
                rows = (reduction.only(row, needed) for row in rows)
            return columns.reduce_rows(rows, Reducer(request.reduce, self._starts()))
        keys = None if request.columns is None else frozenset({STEP, TIME, SHARD, *request.columns})
        shards = []
        for shard, place in self._find_writers().items():
            if layer_runs.joined_keys(place):
                shards.append(columns.from_rows(self._rows_of(shard, place), keys))
                continue
            readers = (FileReader(log, self._step_key) for log in _checked_logs(place))
            blocks = (block for reader in readers for block in reader.blocks(keys, final=True))
            shards.append(table := columns.stack(columns.from_block(b, keys) for b in blocks))
            if shard is not None and table.height:
                table.columns[SHARD] = table.constant(shard)
        table = columns.interleave(shards)
        return columns.merge_steps(table) if request.merge else table

    def _series(
        self, key: str, last_run: bool, reduce: Reduce | None = None
    ) -> tuple[list[Any], list[Any]]:
        if not isinstance(key, str):
            raise TypeError(f"a key is a str, not {type(key).__name__}")
        check_reduce(reduce)
        if reduce:
            reducer = Reducer(reduce, self._starts())
            return reduction.reduce_series(self.rows(), key, reducer, last_run=last_run)
        places = list(self._find_writers().values())
        each = [self._points(place, key, with_times=len(places) > 1) for place in places]
        each = [_last_run(points) if last_run else points for points in each if points.steps]
        if len(each) == 1:
            return each[0].steps, each[0].values
        merged = list(heapq.merge(*(zip(*p, strict=True) for p in each), key=lambda p: p[2]))
        return [point[0] for point in merged], [point[1] for point in merged]

    def _points(self, place: Place, key: str, *, with_times: bool) -> Points:
        if (joined := layer_runs.joined_keys(place)) and self._step_key:
            rows = self._rows_of(None, place, key=key)
            found = [
                (r[STEP], r[key], seconds(r.get(TIME))) for r in rows if r.get(key) is not None
            ]
            return Points(*([point[part] for point in found] for part in range(3)))
        points, is_joined = Points([], [], []), key in joined
        with_times |= is_joined
        for log in _checked_logs(place):
            for more in FileReader(log, self._step_key, key=key).points(key, with_times=with_times):
                points.steps.extend(more.steps)
                points.values.extend(more.values)
                if with_times:
                    points.times.extend(map(seconds, more.times))
        if is_joined:
            points = layer_runs.last_of_each_step(points, place)
        if dict in map(type, points.values):
            # A mapping's values belong to the keys below it, as in CSV. It is given whole only
            # where the key has nothing else, as with a histogram.
            is_leaf = [type(value) is not dict or not value for value in points.values]
            if any(is_leaf):
                return Points(*(list(compress(part, is_leaf)) for part in points))
        return points

    def _unknown(self, kind: str, name: str, names: list[str]) -> KeyError:
        return KeyError(f"{self.path} has no {kind} {name!r}. {suggest(name, names)}")


def open_run(path: StrPath, step_key: str | None = None) -> Run:
    """Open a run directory or one log file, ours or another tool's, live or finished.

    `step_key` names the column to use as the step, in place of the one found by content.
    Raise ReadError if the path holds no run, or several.
    """
    return _run_at(find_one_run(run_of(user_path(path))), step_key)


def read_stats(dirname: StrPath | None, key: str) -> tuple[list[Any], list[Any]]:
    """Return the steps and values of `key`: two empty lists if there is no such run or key."""
    if dirname is None:
        return [], []
    return _run_at(run_of(user_path(dirname)), None)._series(key, last_run=False)


def read_lined_json(path: StrPath) -> Iterator[dict[str, Any]]:
    """Yield the rows of a JSON lines file as they were logged, nested values and NaN included."""
    cursor = FileReader(Place(user_path(path)).as_file()).cursor
    with cursor.opened():
        for records in JsonLines(cursor).read(final=True):
            yield from records.rows


def _run_at(path: Path, step_key: str | None) -> Run:
    place = Place(path.absolute())  # The program may change its directory while it holds the run.

    def find_writers() -> Writers:
        writers: Writers = {None: place}
        writers.update(place.shards().items())
        return writers

    return Run(path, find_writers, step_key)


def _checked_logs(place: Place) -> list[LogFile]:
    logs = place.logs()
    warn_of_gaps(place, logs)
    return with_restarts(logs)


def _last_run(points: Points) -> Points:
    kept = after_restarts(points.steps)
    return Points(*([part[index] for index in kept] if part else [] for part in points))
