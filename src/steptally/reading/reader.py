"""One run as the rest of steptally reads it: its writers, their rows, and their indexed columns.

`Run` is the documented face of this. `analysis/` and the command use it directly.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steptally.formats.records import SHARD, by_time, column, suggest
from steptally.formats.steps import may_be_step
from steptally.reading import layer_runs
from steptally.reading.alerts import alerts_of
from steptally.reading.config import read_config
from steptally.reading.folders import Location, Writers, writers_in
from steptally.reading.follow import Begin
from steptally.reading.gaps import warn_of_gaps
from steptally.reading.index import LongValuesError, Look, Question, look_at
from steptally.reading.logfile import FileReader, LogFile, with_restarts
from steptally.reading.outlines import Keys, Outline, Range, extend_outlines
from steptally.reading.pooling import Shard
from steptally.reading.search import find_one_run
from steptally.schema.layout import HIDDEN_STREAMS, RESERVED_KEYS, STEP, TIME, Row
from steptally.schema.wandb_record import run_of

if TYPE_CHECKING:
    from steptally.reading.columns import Table

NOT_METRICS = RESERVED_KEYS | {SHARD}

_NO_KEYS: Keys = frozenset()
_quiet_reader = partial(FileReader, quiet=True)  # The index has told of the file's faults.


@dataclass(eq=False)
class RunReader:
    """Reads a run, or one of its streams. It looks for the files once; `again` looks anew."""

    path: Path
    find_writers: Callable[[], Writers]
    step_key: str | None = None
    # Unless final, the run is being watched, and an unfinished last record is waited for.
    final: bool = True
    _writers: Writers | None = None

    @property
    def writers(self) -> Writers:
        if self._writers is None:
            self._writers = self.find_writers()
        return self._writers

    def again(self) -> "RunReader":
        return replace(self, _writers=None)

    @property
    def shards(self) -> list[str]:
        return [name for name in self.writers if name is not None]

    @property
    def config(self) -> Row:
        first = next(filter(None, map(read_config, self.writers.values())), {})
        return first | layer_runs.config_updates(self.writers)

    @property
    def alerts(self) -> list[dict[str, Any]]:
        return alerts_of(self.writers)

    def stream(self, name: str) -> "RunReader":
        if name not in (streams := self.streams()):
            raise self.unknown("stream", name, streams)
        return streams[name]

    def streams(self) -> dict[str, "RunReader"]:
        """Return each stream, merged over the shards that have it."""

        def find(name: str) -> Writers:
            return _streams_of(self.find_writers()).get(name, {})

        return {
            name: RunReader(self.path / name, partial(find, name), self.step_key, self.final, own)
            for name, own in _streams_of(self.writers).items()
        }

    def only(self, shard: Shard) -> "RunReader":
        own = self.writers[shard]
        return RunReader(own.path, lambda: {None: replace(own)}, self.step_key, self.final)

    def files(self) -> list[Path]:
        return [log.path for location in self.writers.values() for log in location.logs()]

    def wandb_files(self) -> list[Path]:
        return self.writers[None].wandb_files() if None in self.writers else []

    def has_joined_rows(self) -> bool:
        return any(map(layer_runs.joined_keys, self.writers.values()))

    def unknown(self, kind: str, name: str, names: Iterable[str]) -> KeyError:
        return KeyError(f"{self.path} has no {kind} {name!r}. {suggest(name, list(names))}")

    def rows(
        self, advance: Callable[[int], None] = lambda count: None, begin: Begin = FileReader
    ) -> Iterator[Row]:
        """Read the files themselves. `advance` is told how many more bytes have been read."""
        shards = []
        for shard, location in self.writers.items():
            is_joined = layer_runs.joined_keys(location)
            lines = _lines(shard, location, None if is_joined else self.step_key, advance, begin)
            shards.append(self._joined(lines, location) if is_joined else lines)
        return by_time(shards)

    def metrics(self) -> list[str]:
        looks = [look for each in self.writers.values() for look in self._looks(each, _NO_KEYS)]
        return [key for key in _outlines(looks) if key not in NOT_METRICS]

    def outlines(self, *, with_reserved: bool = False) -> dict[Shard, dict[str, Outline]]:
        """Return an outline of each metric, for each shard that has rows."""
        found: dict[Shard, dict[str, Outline]] = {}
        for shard, location in self.writers.items():
            outlines = _outlines(self._looks(location, _NO_KEYS))
            by_shard = {shard: outlines} if outlines else {}
            if SHARD in outlines or self._needs_joining(location, outlines):
                from steptally.reading.segments import outlines_of  # It loads numpy.

                # Joining changes only the keys that repeat a step.
                kept = {} if SHARD in outlines or self.step_key else outlines
                keys = frozenset(key for key in kept if kept[key].needs_reducing) or None
                tables = replace(self, _writers={shard: location}).tables(keys)
                by_shard = {name: kept | outlines_of(table) for name, table in tables.items()}
            for name, own in by_shard.items():
                found[name] = {k: own[k] for k in own if with_reserved or k not in NOT_METRICS}
        return found

    def tables(
        self, keys: Keys, stepless_key: str | None = None, *, as_rows: bool = False
    ) -> dict[Shard, "Table"]:
        """Return the steps and those keys of each shard that has rows. Long values are digests.

        Only with `as_rows` are the keys of one row sure to be in one line, which may cost more.
        """
        from steptally.reading import columns  # It loads numpy.

        keys = None if keys is None else keys | {STEP, SHARD}
        found: dict[Shard, Table] = {}
        for shard, location in self.writers.items():
            looks = self._looks(location, keys, stepless_key=stepless_key)
            table = _stack(looks)
            outlines = {k: v for k, v in _outlines(looks).items() if keys is None or k in keys}
            if self._needs_joining(location, outlines) or (
                as_rows and layer_runs.joined_keys(location)
            ):
                # Other keys decide which line has a value, but not which points a key has.
                needed = None if as_rows or self.step_key else keys and keys | {TIME}
                lines = _stack(self._looks(location, needed)).rows()
                table = columns.from_rows(self._joined(lines, location, stepless_key), keys)
            # An export has its shards in a column.
            found |= columns.by_shard(table) if shard is None else {shard: table}
        return {shard: table for shard, table in found.items() if table.height}

    def table(self, keys: Keys) -> "Table":
        """Return the steps, the times and those keys' whole values, in the order of `rows`."""
        from steptally.reading import columns

        keys, tables = None if keys is None else keys | {STEP, TIME, SHARD}, []
        for shard, location in self.writers.items():
            table = None
            if not layer_runs.joined_keys(location):
                with suppress(LongValuesError):
                    table = _stack(self._looks(location, keys, whole_values=True))
            tables.append(table := table or self._read_table(location, keys, FileReader))
            if (steps := table.columns[STEP].values).dtype == "int32":  # A user gets a copy.
                table.columns[STEP] = columns.Column(steps.astype("int64"))
            if shard is not None and table.height:
                table.columns[SHARD] = table.constant(shard)
        return columns.interleave(tables)

    def series(self, key: str, *, last_run: bool = False) -> tuple[list[Any], list[Any]]:
        """Return the steps and whole values of a key, in the order of `rows`."""
        from steptally.reading import columns

        keys, tables = frozenset({key, STEP, *[TIME] * (len(self.writers) > 1)}), []
        for location in self.writers.values():
            looks = self._looks(location, keys, stepless_key=key)
            outlines = _outlines(looks)
            if key == STEP or key not in outlines:
                rows = self._as_logged(location, key, outlines, columns.VALUE)
                table, name = columns.from_rows(rows), columns.VALUE
            elif outlines[key].has_digests or self._needs_joining(location, {key: outlines[key]}):
                table, name = self._read_table(location, keys, _quiet_reader, key), key
            else:
                table, name = _stack(looks), key
            tables.append(columns.points_of(table, name, last_run=last_run))
        table = columns.interleave(tables)
        return table.columns[STEP].values.tolist(), table.column(columns.VALUE).values.tolist()

    def stubs(self, keys: Iterable[str], within: Range | None = None) -> Iterator[Row]:
        """Yield what the index has of those keys, in the order of `rows`. See `lookup.whole`.

        With `within`, only the rows in that range are given, and the others cost next to nothing.
        """
        from steptally.reading.lookup import is_in, stubs_of  # It loads numpy.

        shards: list[Iterable[Row]] = []
        for shard, location in self.writers.items():
            if layer_runs.joined_keys(location):  # The index has lines, and these are not its rows.
                shards.append(replace(self, _writers={shard: location}).rows())
            else:
                needed = frozenset({STEP, TIME, SHARD, *keys, *(within or ())[:1]})
                looks = self._looks(location, needed, is_streamed=not within)
                shards.append(chain(*(stubs_of(look, shard, within) for look in looks)))
        return filter(partial(is_in, within), by_time(shards)) if within else by_time(shards)

    def whole_values(self, digests: Iterable[tuple[str, bytes]]) -> dict[bytes, Any]:
        """Find the values that keys' digests stand for, without reading the other rows."""
        from steptally.reading.lookup import values_of

        wanted = set(digests)
        found: dict[bytes, Any] = {}
        for location in self.writers.values():
            if missing := {(key, digest) for key, digest in wanted if digest not in found}:
                for look in self._looks(location, frozenset(key for key, _ in missing)):
                    found |= values_of(look, missing)
        return found

    def _looks(
        self, location: Location, keys: Keys, stepless_key: str | None = None, **options: bool
    ) -> list[Look]:
        # Only once lines are joined is it known which have a step under another key.
        step_key = None if self.step_key and layer_runs.joined_keys(location) else self.step_key
        return [
            look_at(Question(log, step_key, keys, self.final, **options), stepless_key)
            for log in _checked_logs(location)
        ]

    def _needs_joining(self, location: Location, outlines: dict[str, Outline]) -> bool:
        """Joining lines changes nothing for a key that has one value a step."""
        repeats = any(outlines[key].needs_reducing for key in outlines.keys() - NOT_METRICS)
        return bool((repeats or self.step_key) and layer_runs.joined_keys(location))

    def _joined(
        self, lines: Iterator[Row], location: Location, stepless_key: str | None = None
    ) -> Iterator[Row]:
        rows = layer_runs.join_lines(lines, location)
        if self.step_key is None:
            return rows
        return layer_runs.by_step_key(rows, location, self.step_key, stepless_key, final=self.final)

    def _read_table(
        self, location: Location, keys: Keys, begin: Begin, stepless_key: str | None = None
    ) -> "Table":
        """Read the files themselves, for what the index does not hold."""
        from steptally.reading import columns

        if layer_runs.joined_keys(location):
            lines = _lines(None, location, None, lambda count: None, begin)
            return columns.from_rows(self._joined(lines, location, stepless_key), keys)
        tables = []
        for reader in (begin(log, self.step_key) for log in _checked_logs(location)):
            tables += [columns.from_block(b, keys) for b in reader.column_blocks(keys, final=True)]
            reader.steps.report(stepless_key, final=True)
        return columns.stack(tables)

    def _as_logged(
        self, location: Location, key: str, known: Iterable[str], under: str
    ) -> Iterator[Row]:
        """Read what flat rows do not have: a whole mapping, or the column that became the step."""
        is_mapping = any(name.startswith(f"{key}/") for name in known)
        if is_mapping or may_be_step(key) or key == self.step_key:
            for log in with_restarts(location.logs()):
                for block in _quiet_reader(log, self.step_key).blocks(final=True):
                    found = (block.steps, column(block.rows, TIME), column(block.rows, key))
                    for step, time, value in zip(*found, strict=True):
                        yield {STEP: step, TIME: time, under: value}


def reader_at(path: Path, step_key: str | None = None) -> RunReader:
    """`path` is a run, as `find_runs` gives it."""
    # The program may change its directory while it holds the run.
    return RunReader(path, partial(writers_in, path.absolute()), step_key)


def open_reader(path: Path, step_key: str | None = None) -> RunReader:
    """Raise ReadError if the path holds no run, or several."""
    return reader_at(find_one_run(run_of(path)), step_key)


def _streams_of(writers: Writers) -> dict[str, Writers]:
    found: dict[str, Writers] = {}
    for shard, location in writers.items():
        for name, stream in location.streams().items():
            found.setdefault(name, {})[shard] = stream
    return {name: found[name] for name in sorted(found.keys() - set(HIDDEN_STREAMS))}


def _checked_logs(location: Location) -> list[LogFile]:
    logs = location.logs()
    warn_of_gaps(location, logs)
    return with_restarts(logs)


def _lines(
    shard: Shard,
    location: Location,
    step_key: str | None,
    advance: Callable[[int], None],
    begin: Begin,
) -> Iterator[Row]:
    for log in _checked_logs(location):
        reader, reported = begin(log, step_key), 0
        for block in reader.blocks(final=True):
            advance(reader.cursor.offset - reported)
            reported = reader.cursor.offset
            for row in block.flat_rows():
                if shard is not None:
                    row[SHARD] = shard
                yield row


def _outlines(looks: list[Look]) -> dict[str, Outline]:
    if len(looks) == 1:
        return looks[0].outlines
    outlines: dict[str, Outline] = {}
    for look in looks:
        extend_outlines(outlines, look.outlines)
    return outlines


def _stack(looks: list[Look]) -> "Table":
    from steptally.reading.columns import stack

    table, steps = stack(look.table for look in looks if look.table), _outlines(looks).get(STEP)
    return replace(table, is_known_to_rise=bool(steps and not steps.needs_reducing))
