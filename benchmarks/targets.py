"""The bounds that a change must keep. A line is left out if its section did not run."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.contenders import Nothing, Steptally
from benchmarks.pairs import Case
from benchmarks.peers import OrjsonPerRow
from benchmarks.report import markdown_table
from benchmarks.results import RATIO, TWIN, TWIN_RATIO, Figure, Results, Table, format_number
from benchmarks.sections import (
    actors,
    aggregates,
    alerts,
    answers,
    calls,
    compressed,
    flush,
    footprint,
    growth,
    imports,
    index,
    loop,
    media,
    memory,
    mirror,
    pool,
    queries,
    recovery,
    rivals,
    rollouts,
    status,
    tables,
    throughput,
    twin,
    viewer,
    wandb_layer,
    watch,
)
from benchmarks.workloads import CHATS, IMAGES, ROLLOUTS

Measure = Callable[[Results, Table], Figure]

_ABOUT_TEN = 12
_FLAT = 1.1
_SAME_TIME = 1.5  # For a few fsyncs, whose times vary that much.
_WRITER_BOUND_MB = 50  # The manual's 48 MiB, with nothing for the batches in hand.


@dataclass(frozen=True)
class Target:
    what: str
    table: Table
    bound: float
    cases: dict[str, Measure]  # A single case's name is not shown.
    is_floor: bool = False

    def is_met(self, figure: Figure) -> bool:
        return figure.value >= self.bound if self.is_floor else figure.value <= self.bound

    def figures(self, results: Results) -> dict[str, Figure]:
        # The twin alone makes tables too, but without the core's ratios.
        if self.table not in results.tables or results.columns(self.table) == [TWIN, TWIN_RATIO]:
            return {}
        return {name: measure(results, self.table) for name, measure in self.cases.items()}


def _paired(what: str, table: Table, bound: float, *rows: str | Case) -> Target:
    names = [row.name if isinstance(row, Case) else row for row in rows]
    cases = {name: _cell(name, RATIO) for name in names}
    return Target(what, table, bound, cases, is_floor=table.higher_is_better)


def _single(what: str, table: Table, bound: float, measure: Measure) -> Target:
    return Target(what, table, bound, {"": measure})


def _cell(row: str, column: str) -> Measure:
    return lambda results, table: results.figure(table, row, column)


def _worst(column: str) -> Measure:
    return lambda results, table: Figure(max(results.column(table, column).values()))


def _by_round(
    first: tuple[str, str],
    second: tuple[str, str],
    combine: Callable[[float, float], float] = operator.truediv,
) -> Measure:
    """Combine the samples of two cells, each given by its row and column."""

    def measure(results: Results, table: Table) -> Figure:
        samples = [results.tables[table][row][column] for row, column in (first, second)]
        return Figure.of(list(map(combine, *samples)))

    return measure


def _tenfold(row: str, small: str, large: str) -> Measure:
    return _by_round((row, large), (row, small))


def _memory_growth(results: Results, table: Table) -> Figure:
    first, whole = (results.column(table, span) for span in (memory.FIRST, memory.WHOLE))
    return Figure(max(whole[row] / first[row] for row in first))


_call = partial(_paired, "`log()`, times cheaper", calls.CALLS)
_OURS = Steptally.name
_READERS = (tables.TO_POLARS, tables.TO_PANDAS)

_LOGGING = (
    _call(8, calls.ONE_FLOAT, calls.TEN_FLOATS),
    _call(10, calls.ONE_UNBUFFERED, calls.TEN_UNBUFFERED),
    _call(5, calls.WIDE, calls.NUMPY_SCALARS, calls.NESTED, calls.SCOPED),
    _call(3, calls.SPARSE, calls.FORMATTED, calls.WITH_TEXT, calls.PUTS),
    _paired("`log_batch` of 4,096 rows, times cheaper", calls.CALLS, 50, calls.BATCH),
    _paired("The twin's `log()`, over orjson's", twin.CALLS, 5, calls.TEN_FLOATS),
    _paired("CPU for a row, over orjson's", throughput.CPU, 1, throughput.THREE_FORMATS),
    _paired("The same, 3 of 10 below 1e-4", throughput.CPU, 1, throughput.SMALL_FLOATS),
    _paired("The same, JSONL alone", throughput.CPU, 0.7, throughput.JSONL_ALONE),
    _paired("Rows a second, over orjson's", throughput.RATES, 1.3, throughput.THREE_FORMATS),
    _paired("A real rollout's call, times cheaper", rollouts.CALLS, 10, rollouts.REAL),
    _paired("Real rollouts a second, over orjson's", rollouts.RATES, 1.2, rollouts.REAL),
    _paired("CPU for a real rollout, over orjson's", rollouts.CPU, 1.4, rollouts.REAL),
    _paired("A rollout's call, times cheaper", rollouts.CALLS, 3, ROLLOUTS.name, CHATS.name),
    _paired("Rollouts a second, over orjson's", rollouts.RATES, 0.8, ROLLOUTS.name, CHATS.name),
    _paired(
        "Changing keys with the close, time over orjson's",
        throughput.CLOSED,
        3,
        throughput.CHANGING,
    ),
    _paired("A row and a flush, over a `to_thread` write", flush.FLUSH, 6, flush.ONE_ROW),
    _paired("`observe` of a float, times cheaper", aggregates.NUMBERS, 5, aggregates.ONE_FLOAT),
    _paired(
        "`observe` of 4,096, over numpy's sum, min and max",
        aggregates.ARRAYS,
        2,
        aggregates.FLOAT64,
        aggregates.FLOAT32,
    ),
    _paired("The same, with a mask", aggregates.ARRAYS, 1, *aggregates.MASKED),
    _paired("The same, with `std` and quantiles", aggregates.ARRAYS, 5, *aggregates.DETAILED),
    _paired(
        "`observe` and its row, over a mean logged with orjson",
        aggregates.STEPS,
        3,
        aggregates.AND_A_STEP,
        aggregates.AND_A_LOG,
    ),
    _paired("A traced `timer`, over an untraced", aggregates.TIMERS, 2, aggregates.IN_A_TASK),
    _paired("`wandb.log`, times cheaper", wandb_layer.CALLS, 1, *wandb_layer.USUAL),
    _paired("`add_scalar`, over orjson", media.SCALARS, 1, media.FLOAT),
    _paired("`put_video` of 100 frames, over a copy", media.VIDEOS, 2, media.SMALL, media.LARGE),
    _paired("`put_image`, times cheaper than tensorboardX", rivals.PUT_IMAGE, 20, IMAGES.name),
    _paired("Images a second, over `workers=0`", pool.GAINS, 1.4, IMAGES.name),
    _paired("The same, array rollouts", pool.GAINS, 0.9, ROLLOUTS.name),
)
_LOOP = (
    _paired("Speed that logging actors keep", actors.ACTORS, 0.85, actors.SPEED),
    Target(
        "p99 beside a busy thread, times below unbuffered orjson",
        loop.BUSY,
        50,
        {"": _by_round((OrjsonPerRow.name, loop.CALL_P99), (_OURS, loop.CALL_P99))},
        is_floor=True,
    ),
    _single(
        "Loop lag added in a 1 s disk stall, ms",
        loop.STALLED,
        5,
        _by_round((_OURS, loop.WORST_LAG), (Nothing.name, loop.WORST_LAG), operator.sub),
    ),
)
_OPENING = (
    _paired(f"The import, over {imports.RELEASE}'s", imports.IMPORTS, 0.5, imports.IMPORT),
    _paired(f"A later open, over {imports.RELEASE}'s", status.OPENS, 1.1, status.LATER_OPEN),
    _paired(
        "The first open, over starting Python with its imports",
        footprint.FIRST_OPEN,
        1.5,
        footprint.NEW_PROCESS,
    ),
    _single(
        "Resuming 1,000,000 rows, over 100,000",
        recovery.REOPENING,
        _SAME_TIME,
        _tenfold(recovery.FROM_MARK, recovery.SMALL, recovery.LARGE),
    ),
    _single(
        "The same, after a kill",
        recovery.REOPENING,
        _ABOUT_TEN,
        _tenfold(recovery.AFTER_KILL, recovery.SMALL, recovery.LARGE),
    ),
    _single(
        "Resuming by step: CPU, over reading the rows",
        recovery.BY_STEP,
        2,
        _worst(recovery.OVER_READING),
    ),
)
_FOOTPRINT = (
    Target(
        "Time for ten times the",
        growth.GROWTH,
        _ABOUT_TEN,
        {
            name: _tenfold(row, growth.SMALL, growth.LARGE)
            for name, row in (
                ("rows", growth.ROWS),
                ("keys", growth.KEYS),
                ("runs", growth.STORAGES),
            )
        },
    ),
    _single(
        "Late keys: bytes written, over the CSV's", recovery.WRITTEN, 10, _worst(recovery.MULTIPLE)
    ),
    _single("Memory at 10 million rows, over 1 million", memory.MEMORY, _FLAT, _memory_growth),
    _single(
        "The writer's growth in a backlog, MB",
        recovery.MEMORY,
        _WRITER_BOUND_MB,
        _worst(recovery.ADDED),
    ),
    _single(
        "A rebuilt `wandb.Table`: rows stored, over its 1,000 logs",
        wandb_layer.REBUILT,
        1,
        _cell(wandb_layer.MANY, wandb_layer.STORED),
    ),
    _single(
        "The same: memory, over that of 100 logs",
        wandb_layer.REBUILT,
        _ABOUT_TEN,
        _by_round((wandb_layer.MANY, wandb_layer.PEAK), (wandb_layer.FEW, wandb_layer.PEAK)),
    ),
    _single("Quantiles of 10 million values, MB", aggregates.MEMORY, 10, _worst(aggregates.PEAK)),
    _single(
        "The writer's memory after 1,000 closed runs, over 10",
        footprint.CLOSED_RUNS,
        1.5,
        _by_round((footprint.WRITER, footprint.MANY), (footprint.WRITER, footprint.FEW)),
    ),
    _single("Idle writer, MB", footprint.FOOTPRINT, 50, _cell(footprint.IDLE_MB, footprint.VALUE)),
    _single(
        "Idle CPU, % of a core", footprint.FOOTPRINT, 1, _cell(footprint.IDLE_CPU, footprint.VALUE)
    ),
)
_READING = (
    _paired("One series of a million rows, CPU over polars'", tables.SERIES, 1, tables.ONE_SERIES),
    _paired("Their table, time over polars'", tables.TABLES, 2, *_READERS),
    Target(
        "Peak memory, over that table's",
        tables.MEMORY,
        3,
        {way: _cell(way, tables.MULTIPLE) for way in _READERS},
    ),
    _paired("Indexed, times less CPU than polars", index.INDEXED, 50, index.ONE_KEY),
    _paired("The same, as whole commands", index.INDEXED, 20, index.LS, index.COMPARE),
    _paired("The same, for one long series", index.INDEXED, 100, index.LONG),
    _single("Its peak memory, MB", index.COSTS, 300, _cell(index.PEAK, index.VALUE)),
    _single(
        "100 rows more, CPU over that series' first look",
        index.COSTS,
        0.01,
        _cell(index.GROWTH_SHARE, index.VALUE),
    ),
    _paired("The first look, CPU over polars'", index.FIRST, 2, index.ONE_KEY),
    _single("The index, over the JSON lines", index.COSTS, 1 / 3, _cell(index.SIZE, index.VALUE)),
    _paired("`steptally --help`, share of fc89883's time", index.HELP, 0.5, index.START),
    _paired(
        "Finding rollouts, times less CPU than a scan",
        queries.LOOKUPS,
        50,
        queries.ONE_STEP,
        queries.LOWEST,
    ),
    _paired("A text search, CPU over DuckDB's", queries.SEARCH, 1, queries.TEXT),
    _single(
        "Its memory, for ten times the rollouts",
        queries.MEMORY,
        _FLAT,
        _by_round((queries.LARGE, queries.PEAK), (queries.SMALL, queries.PEAK)),
    ),
    _single(
        "`rows --sort`, memory for ten times the rows",
        answers.SORTING,
        _FLAT,
        _by_round((answers.LARGE, answers.PEAK), (answers.SMALL, answers.PEAK)),
    ),
    _paired("`status` of 200 runs: 100,000 rows over 1,000", status.STATUS, 1.1, status.RUNS),
    _single("`watch` of 30 idle runs, % of a core", watch.WATCH, 2, _worst(watch.CPU)),
)
_COMPRESSED = (
    Target(
        f"A compressed rollout, times smaller than {compressed.RELEASE}'s",
        compressed.SIZES,
        3.5,
        {"": _cell(compressed.RELEASED, RATIO)},
        is_floor=True,
    ),
    _paired("Its call, times cheaper than orjson and zstd", compressed.CALLS, 30, compressed.CASE),
    _paired("Its rows a second, over theirs", compressed.RATES, 1, compressed.CASE),
)
_VIEWER = (
    _paired(
        "The viewer's first curves, times sooner than TensorBoard",
        viewer.SOONER,
        10,
        *viewer.FIRST_CURVES,
    ),
    _paired("Its first screen, for ten times the input", viewer.TENFOLD, 2, *viewer.INPUTS),
    _single("Its server's peak memory, MB", viewer.MEMORY, 500, _worst(viewer.PEAK)),
    _single(
        "An open page on 30 idle runs, % of a core",
        viewer.COSTS,
        2,
        _cell(viewer.IDLE, viewer.VALUE),
    ),
    _single("A report of twelve runs, MB", viewer.COSTS, 8, _cell(viewer.REPORT, viewer.VALUE)),
)
_ALERTS = (
    _single("A kill -9 reaches a webhook, s", alerts.DELAYS, 5, _cell(alerts.KILL, alerts.SECONDS)),
    _single("A NaN reaches a webhook, s", alerts.DELAYS, 4, _cell(alerts.NAN, alerts.SECONDS)),
    _paired("With alerts, over without", alerts.COSTS, 1.03, alerts.CALL, alerts.CPU),
)
_MIRROR = (
    _paired("With a mirror, over without", mirror.UNCHANGED, _FLAT, mirror.CALL, mirror.LAG),
    Target(
        "Bytes uploaded, over the run's size",
        mirror.UPLOADS,
        3,
        {row: _cell(row, mirror.BYTES) for row in (mirror.SHORT, mirror.LONG)},
    ),
    _single(
        "Objects, for ten times the uploads",
        mirror.UPLOADS,
        2,
        _by_round((mirror.LONG, mirror.OBJECTS), (mirror.SHORT, mirror.OBJECTS)),
    ),
    _single("An idle mirror's requests a period", mirror.IDLE, 2, _worst(mirror.REQUESTS)),
    _paired("A checkpoint, for 100 times the run", mirror.CHECKPOINTS, _SAME_TIME, mirror.MEDIA),
    _paired("A restore's rate, over a plain download's", mirror.RESTORES, 0.5, mirror.ROWS),
)
TARGETS = (
    *_LOGGING,
    *_COMPRESSED,
    *_LOOP,
    *_OPENING,
    *_FOOTPRINT,
    *_READING,
    *_VIEWER,
    *_MIRROR,
    *_ALERTS,
)


def render_targets(results: Results) -> str:
    rows = [_row(target, results) for target in TARGETS if target.figures(results)]
    return f"## Targets\n\n{markdown_table(['What', 'Target', 'Measured'], rows)}" if rows else ""


def _row(target: Target, results: Results) -> list[str]:
    figures, cells = target.figures(results), []
    for name, figure in figures.items():
        text = f"{name} {figure}" if len(figures) > 1 else str(figure)
        cells.append(text if target.is_met(figure) else f"**{text}, missed**")
    sign = "≥" if target.is_floor else "≤"
    return [target.what, sign + format_number(target.bound), "; ".join(cells)]
