"""The targets. Each judges medians of one run, and is left out if its section did not run."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import peers
from benchmarks.contenders import Nothing, Steptally
from benchmarks.results import RATIO, Results
from benchmarks.sections import (
    actors,
    aggregates,
    answers,
    calls,
    flush,
    footprint,
    growth,
    imports,
    loop,
    media,
    memory,
    recovery,
    rollouts,
    status,
    survey,
    tables,
    throughput,
    wandb_layer,
    watch,
)
from benchmarks.workloads import IMAGES

# The bound on a row's median ratio: a floor if higher is better in its table, or else a ceiling.
BOUNDS = {
    calls.CALLS: {
        calls.ONE_FLOAT.name: 8,
        calls.TEN_FLOATS.name: 8,
        calls.ONE_UNBUFFERED.name: 10,
        calls.TEN_UNBUFFERED.name: 10,
        calls.WIDE.name: 5,
        calls.NUMPY_SCALARS.name: 5,
        calls.NESTED.name: 5,
        calls.SCOPED.name: 5,
        calls.SPARSE.name: 3,
        calls.FORMATTED.name: 3,
        calls.WITH_TEXT.name: 3,
        calls.PUTS.name: 3,
        calls.BATCH.name: 50,
    },
    aggregates.NUMBERS: {aggregates.ONE_FLOAT: 5},
    aggregates.ARRAYS: {aggregates.FLOAT64: 2, aggregates.FLOAT32: 2},
    aggregates.TIMERS: {aggregates.IN_A_TASK: 2},
    media.SCALARS: {media.FLOAT: 1},
    media.VIDEOS: {media.SMALL: 2, media.LARGE: 2},
    wandb_layer.CALLS: dict.fromkeys(wandb_layer.USUAL, 1),
    throughput.CPU: {throughput.THREE_FORMATS.name: 1, throughput.JSONL_ALONE.name: 0.7},
    throughput.RATES: {throughput.THREE_FORMATS.name: 1.3},
    rollouts.CALLS: {case.name: 3 for case in rollouts.CASES},
    rollouts.RATES: {case.name: 0.8 for case in rollouts.CASES},
    rollouts.CPU: {},
    flush.PAIRED: {flush.ONE_ROW.name: 6},
    tables.SERIES: {tables.ONE_SERIES: 1},
    tables.TABLES: {tables.TO_POLARS: 2, tables.TO_PANDAS: 2},
    imports.IMPORTS: {imports.IMPORT: 0.5},
    status.STATUS: {status.RUNS: 1.1},
    status.OPENS: {status.LATER_OPEN: 1.1},
}
_SUBJECTS = {
    calls.CALLS: "The call, times cheaper than orjson",
    aggregates.NUMBERS: "`observe`, times cheaper than an orjson row",
    aggregates.ARRAYS: "`observe` of 4,096 values, over numpy's sum, min and max",
    aggregates.TIMERS: "A traced `timer`, over an untraced one",
    media.SCALARS: "`add_scalar`, over an orjson row",
    media.VIDEOS: "`put_video` of 100 frames, over a copy of the array",
    wandb_layer.CALLS: "`wandb.log`, times cheaper than orjson",
    throughput.CPU: "CPU for a row, over orjson's",
    throughput.RATES: "Rows a second, over orjson's",
    rollouts.CALLS: "Logging a rollout, times cheaper than orjson",
    rollouts.RATES: "Rollouts a second, over orjson's",
    flush.PAIRED: "One row and a flush, over a `to_thread` write",
    tables.SERIES: "Reading, CPU over polars'",
    tables.TABLES: "Reading, time over polars'",
    imports.IMPORTS: f"Time, over that at {imports.RELEASE}",
    status.STATUS: "`status` of 100,000 rows a run, over 1,000",
    status.OPENS: f"An open, over one at {imports.RELEASE}",
}

_OURS = Steptally.name
_ABOUT_TEN = 12
_FLAT = 1.1
_SAME_TIME = 1.5  # For a few fsyncs, whose times vary that much.
_WRITER_BOUND_MB = 50  # The 48 MiB of docs/promises.md, with nothing for the batches in hand.


@dataclass(frozen=True)
class Verdict:
    what: str
    measured: float
    bound: float
    is_ceiling: bool = False
    unit: str = "x"

    @property
    def is_met(self) -> bool:
        return self.measured <= self.bound if self.is_ceiling else self.measured >= self.bound


def judge(results: Results) -> Iterator[Verdict]:
    yield from _ratios(results)
    for table, verdicts in (
        (memory.MEMORY, _memory),
        (aggregates.MEMORY, _quantiles),
        (tables.MEMORY, _tables),
        (answers.SORTING, _answers),
        (watch.WATCH, _watch),
        (loop.BUSY, _busy),
        (loop.STALLED, _stalled),
        (survey.POOL, _media),
        (actors.ACTORS, _actors),
        (footprint.FOOTPRINT, _footprint),
        (growth.GROWTH, _growth),
        (recovery.REOPENING, _recovery),
    ):
        if table in results.tables:
            yield from verdicts(results)


def _ratios(results: Results) -> Iterator[Verdict]:
    for table, bounds in BOUNDS.items():
        if results.has(table, RATIO):
            for row, bound in bounds.items():
                ratio = results.median(table, row, RATIO)
                what = f"{_SUBJECTS[table]}: {row}"
                yield Verdict(what, ratio, bound, is_ceiling=not table.higher_is_better)


def _memory(results: Results) -> Iterator[Verdict]:
    first, whole = (results.column(memory.MEMORY, span) for span in (memory.FIRST, memory.WHOLE))
    for row in first:
        what = f"Memory, 10 million rows over 1 million: {row}"
        yield Verdict(what, whole[row] / first[row], _FLAT, True)


def _quantiles(results: Results) -> Iterator[Verdict]:
    peak_mb = max(results.column(aggregates.MEMORY, aggregates.PEAK).values())
    yield Verdict("Ten million values with quantiles: peak memory", peak_mb, 10, True, " MB")


def _tables(results: Results) -> Iterator[Verdict]:
    multiples = results.column(tables.MEMORY, tables.MULTIPLE)
    for way in (tables.TO_POLARS, tables.TO_PANDAS):
        yield Verdict(f"Reading, peak memory over the table's: {way}", multiples[way], 3, True)


def _answers(results: Results) -> Iterator[Verdict]:
    peaks = results.column(answers.SORTING, answers.PEAK)
    ratio = peaks[answers.LARGE] / peaks[answers.SMALL]
    yield Verdict("`rows --sort -n 10`: peak memory for ten times the rows", ratio, _FLAT, True)


def _watch(results: Results) -> Iterator[Verdict]:
    (percent,) = results.column(watch.WATCH, watch.CPU).values()
    yield Verdict("`watch` of 30 idle runs: share of a core", percent, 2, True, "%")


def _busy(results: Results) -> Iterator[Verdict]:
    p99, peer = results.column(loop.BUSY, loop.CALL_P99), peers.OrjsonPerRow.name
    yield Verdict(f"Beside a busy thread: p99 below {peer}", p99[peer] / p99[_OURS], 50)


def _stalled(results: Results) -> Iterator[Verdict]:
    lag = results.column(loop.STALLED, loop.WORST_LAG)
    excess_ms = lag[_OURS] - lag[Nothing.name]
    yield Verdict("Stalled disk: worst lag over no logging", excess_ms, 5, True, " ms")


def _media(results: Results) -> Iterator[Verdict]:
    costs, peer = results.column(survey.BURSTS, IMAGES.name), peers.TensorboardX.name
    yield Verdict(f"`put_image()`: cheaper than {peer}", costs[peer] / costs[_OURS], 20)
    gains = results.column(survey.POOL, "gain")
    yield Verdict("The pool over `workers=0`: images", gains[IMAGES.name], 1.4)
    worst = min(gains, key=gains.__getitem__)
    yield Verdict(f"The pool over `workers=0`: its worst work ({worst})", gains[worst], 0.9)


def _actors(results: Results) -> Iterator[Verdict]:
    speeds = results.column(actors.ACTORS, actors.SPEED)
    share = 100 * speeds[_OURS] / speeds[Nothing.name]
    yield Verdict("Actors that log every step: speed kept", share, 85, unit="%")


def _footprint(results: Results) -> Iterator[Verdict]:
    by_label = results.column(footprint.FOOTPRINT, "value")
    figures = {key: by_label[label] for key, label in footprint.LABELS.items()}
    first_open = figures["first_open_ms"] / figures["baseline_ms"]
    yield Verdict("First open: time over starting Python with its imports", first_open, 1.5, True)
    for key, bound in (
        ("numpy_imports", 0),
        ("later_processes", 0),
        ("idle_writer_mb", 50),
        ("idle_cpu_percent", 1),
    ):
        yield Verdict(footprint.LABELS[key], figures[key], bound, True, "")


def _growth(results: Results) -> Iterator[Verdict]:
    small, large = (results.column(growth.GROWTH, size) for size in (growth.SMALL, growth.LARGE))
    for what, row in (
        ("rows", growth.ROWS),
        ("keys", growth.KEYS),
        ("open storages", growth.STORAGES),
    ):
        yield Verdict(f"Ten times the {what}: time", large[row] / small[row], _ABOUT_TEN, True)


def _recovery(results: Results) -> Iterator[Verdict]:
    small, large = (results.column(recovery.REOPENING, n) for n in (recovery.SMALL, recovery.LARGE))
    for row, bound in ((recovery.FROM_MARK, _SAME_TIME), (recovery.AFTER_KILL, _ABOUT_TEN)):
        yield Verdict(f"Opening ten times the rows: {row}", large[row] / small[row], bound, True)
    multiples = results.column(recovery.WRITTEN, recovery.MULTIPLE)
    yield Verdict("Late keys: bytes written over the CSV's size", max(multiples.values()), 10, True)
    for row, added_mb in results.column(recovery.MEMORY, recovery.ADDED).items():
        yield Verdict(f"The writer's added memory: {row}", added_mb, _WRITER_BOUND_MB, True, " MB")
