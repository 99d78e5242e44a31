"""The series that `plot` draws for a key of a run, each named for the shards that it covers."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from steptally.cli.shards import Progress, is_ahead, is_sharded, name_shards, shard_name
from steptally.layout import STEP
from steptally.reading import Run
from steptally.reading.records import Row, after_restarts
from steptally.reading.reduction import Point, Shard, reduce_key, shard_of

Series = tuple[list[Any], list[Any]]


def named_series(
    name: str, run: Run, key: str, *, last_run: bool, by_shard: bool
) -> Iterator[tuple[str, Series]]:
    if _has_shards(run):
        found = _of_shards(run, key, last_run=last_run, by_shard=by_shard)
        named = {f"{name} [{label}]": series for label, series in found.items()}
    else:
        named = {name: run._series(key, last_run)}
    for label, (steps, values) in named.items():
        if any(isinstance(value, int | float) for value in values):
            yield label, (steps, values)


@lru_cache(maxsize=1024)  # Asked for each key, and it reads the start of a file.
def _has_shards(run: Run) -> bool:
    return is_sharded(run, next(run.rows(), {}))


def _of_shards(run: Run, key: str, *, last_run: bool, by_shard: bool) -> dict[str, Series]:
    progress = Progress(last_run=last_run)
    own: dict[Shard, Series] = {shard: ([], []) for shard in run.shards}

    def note_points(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if row.get(key) is not None:
                steps, values = own.setdefault(shard_of(row), ([], []))
                steps.append(row[STEP])
                values.append(row[key])
            yield row

    points = reduce_key(note_points(progress.watch(run.rows())), key, "auto", last_run=last_run)
    shards = [shard for shard, (steps, _) in own.items() if steps]
    if by_shard or len(shards) < 2 or any(point.refusal for point in points):
        return {shard_name(s): _last_run(own[s]) if last_run else own[s] for s in shards}
    awaited = progress.awaited(shards)
    label = name_shards(list(map(shard_name, shards)), len(progress.shards))
    return {
        label: _as_series([point for point in points if not is_ahead(point, awaited)]),
        "only the shards ahead": _as_series(
            [point for point in points if is_ahead(point, awaited)]
        ),
    }


def _last_run(series: Series) -> Series:
    steps, values = series
    kept = after_restarts(steps)
    return [steps[index] for index in kept], [values[index] for index in kept]


def _as_series(points: list[Point]) -> Series:
    return [point.step for point in points], [point.value for point in points]
