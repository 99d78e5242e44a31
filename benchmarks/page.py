"""The figures that the manual shows: a selection beside the peers, and every loss."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.contenders import Steptally
from benchmarks.losses import render_losses
from benchmarks.peers import PEERS
from benchmarks.report import markdown_table
from benchmarks.results import OURS, PEER, RATIO, TWIN, Figure, Results, Table, format_number
from benchmarks.sections import (
    actors,
    aggregates,
    alerts,
    calls,
    compressed,
    flush,
    footprint,
    imports,
    index,
    loop,
    media,
    memory,
    mirror,
    queries,
    recovery,
    rivals,
    rollouts,
    tables,
    throughput,
    twin,
    viewer,
    wandb_layer,
)

NS, US, SECONDS, RATE = 1e-9, 1e-6, 1.0, None  # The unit of a table's samples.

_TEN, _REAL = calls.TEN_FLOATS.name, rollouts.REAL.name


@dataclass(frozen=True)
class Comparison:
    """One published line, from a row of a table of pairs."""

    what: str
    table: Table
    row: str
    unit_s: float | None = NS

    def cells(self, results: Results) -> list[str]:
        ratios = results.tables[self.table][self.row][RATIO]
        lead = Figure.of([ratio if self.table.higher_is_better else 1 / ratio for ratio in ratios])
        values = [results.median(self.table, self.row, side) for side in (OURS, PEER)]
        shown = [_duration(v * self.unit_s) if self.unit_s else format_number(v) for v in values]
        return [self.what, *shown, str(lead) if lead.value >= 1 else f"**{lead}**"]


_COMPARISONS = {
    "Time in the call": (
        Comparison("One float", calls.CALLS, calls.ONE_FLOAT.name),
        Comparison("Ten floats", calls.CALLS, _TEN),
        Comparison("Ten floats, 200,000 times without a pause", calls.CALLS, calls.SUSTAINED.name),
        Comparison("Ten floats, without the C extension", twin.CALLS, _TEN),
        Comparison("200 floats", calls.CALLS, calls.WIDE.name),
        Comparison("Nested keys", calls.CALLS, calls.NESTED.name),
        Comparison("Keys made by f-strings", calls.CALLS, calls.FORMATTED.name),
        Comparison("Each row of a `log_batch` of 4,096", calls.CALLS, calls.BATCH.name),
        Comparison("`observe` and `step`", aggregates.STEPS, aggregates.AND_A_STEP),
        Comparison("The wandb layer's `log`", wandb_layer.CALLS, _TEN),
        Comparison("`add_scalar`", media.SCALARS, media.FLOAT),
        Comparison("A rollout", rollouts.CALLS, _REAL),
        Comparison("A rollout, beside orjson with zstd", compressed.CALLS, _REAL),
        Comparison("Ten floats, beside a queue and a thread", rivals.CALLS, "queue and thread"),
        Comparison("Ten floats, beside trackio", rivals.CALLS, "trackio"),
        Comparison("Ten floats, beside tensorboardX", rivals.CALLS, "tensorboardX"),
        Comparison("An image, beside tensorboardX", rivals.PUT_IMAGE, "images"),
    ),
    "From the call to the file": (
        Comparison("Rows a second", throughput.RATES, _TEN, RATE),
        Comparison("Rows a second, beside trackio", rivals.RATES, "trackio", RATE),
        Comparison("Rollouts a second", rollouts.RATES, _REAL, RATE),
        Comparison("Compressed rollouts a second", compressed.RATES, _REAL, RATE),
        Comparison("CPU for a row", throughput.CPU, _TEN),
        Comparison("CPU for a row, JSONL alone", throughput.CPU, throughput.JSONL_ALONE.name),
        Comparison("CPU for a rollout", rollouts.CPU, _REAL),
        Comparison("A row and a flush, beside `to_thread`", flush.FLUSH, flush.ONE_ROW.name, US),
    ),
    "Reading, beside polars": (
        Comparison("A table of a million rows", tables.TABLES, tables.TO_POLARS, SECONDS),
        Comparison("CPU for one key of 100 runs, at first", index.FIRST, index.ONE_KEY, SECONDS),
        Comparison("The same, once indexed", index.INDEXED, index.ONE_KEY, SECONDS),
        Comparison("CPU for their `compare`, once indexed", index.INDEXED, index.COMPARE, SECONDS),
        Comparison("CPU for 10 million points, once indexed", index.INDEXED, index.LONG, SECONDS),
        Comparison("CPU to search 2 GB, beside DuckDB", queries.SEARCH, queries.TEXT, SECONDS),
        Comparison(
            "The viewer's first curve of 100 runs, beside TensorBoard",
            viewer.SOONER,
            viewer.ALL_CHOSEN,
            SECONDS,
        ),
    ),
}
_LOOP_COLUMNS = {
    "p99 of a call beside a busy thread, µs": (loop.BUSY, loop.CALL_P99),
    "Worst lag in a disk stall of 1 s, ms": (loop.STALLED, loop.WORST_LAG),
}


def render_page(results: Results) -> str:
    """Return the page's figures. Every section must have run."""
    parts = []
    for heading, comparisons in _COMPARISONS.items():
        rows = [line.cells(results) for line in comparisons]
        parts += [f"## {heading}", markdown_table(["Case", "steptally", "Peer", "Lead"], rows)]
    # Not every peer can take part in a simulated stall.
    loggers = [Steptally.name, *(peer.name for peer in PEERS)]
    rows = [
        [name, *(format_number(results.median(t, name, c)) for t, c in _LOOP_COLUMNS.values())]
        for name in loggers
        if all(name in results.tables[table] for table, _ in _LOOP_COLUMNS.values())
    ]
    parts += ["## The event loop", markdown_table(["Logger", *_LOOP_COLUMNS], rows)]
    parts += ["## Other costs", "\n".join(f"- {line}" for line in _other_costs(results))]
    return "\n\n".join([*parts, render_losses(results)])


def _other_costs(results: Results) -> Iterator[str]:
    def figure(table: Table, row: str, column: str = OURS) -> str:
        return format_number(results.median(table, row, column))

    yield (
        f"The import takes {figure(imports.IMPORTS, imports.IMPORT)} ms, and a process's first "
        f"open {figure(footprint.FIRST_OPEN, footprint.NEW_PROCESS)} ms."
    )
    idle = [
        figure(footprint.FOOTPRINT, row, footprint.VALUE)
        for row in (footprint.IDLE_MB, footprint.IDLE_CPU)
    ]
    busy_mb = format_number(max(results.column(memory.MEMORY, memory.WHOLE).values()))
    yield (
        f"An idle writer takes {idle[0]} MB and {idle[1]}% of a core. Ten million rows take it to "
        f"{busy_mb} MB at most."
    )
    yield (
        f"The actors of the CartPole example keep {figure(actors.ACTORS, actors.SPEED, RATIO)} of "
        f"their speed without logging, or {figure(actors.ACTORS, actors.ONE_CORE, RATIO)} if they "
        "also pay for the writer's CPU."
    )
    yield (
        "Without the C extension, a row takes "
        f"{_duration(results.median(throughput.CPU, _TEN, TWIN) * NS)} of CPU in all."
    )
    yield (
        f"A compressed rollout takes {figure(compressed.SIZES, compressed.PEER)} KB, and "
        f"{figure(compressed.SIZES, compressed.PEER, PEER)} KB with orjson and zstd."
    )
    mark_ms, kill_ms = (
        figure(recovery.REOPENING, row, recovery.LARGE)
        for row in (recovery.FROM_MARK, recovery.AFTER_KILL)
    )
    yield f"A million rows resume from a mark in {mark_ms} ms, and after a kill in {kill_ms} ms."
    yield (
        f"Over 300 uploads, a mirror sends {figure(mirror.UPLOADS, mirror.LONG, mirror.BYTES)} "
        f"times the run's size, and tensorboardX "
        f"{figure(mirror.UPLOADS, mirror.PEER_LONG, mirror.BYTES)} times."
    )
    kill_s, nan_s = (figure(alerts.DELAYS, r, alerts.SECONDS) for r in (alerts.KILL, alerts.NAN))
    yield (
        f"A `kill -9` reaches a webhook in {kill_s} s, and a NaN in {nan_s} s. Alerts multiply the "
        f"writer's CPU by {figure(alerts.COSTS, alerts.CPU, RATIO)}."
    )
    yield f"The index takes {figure(index.COSTS, index.SIZE, index.VALUE)} of the JSONL's size."
    whole_s = figure(viewer.WAITS, f"the whole screen with {viewer.ALL_CHOSEN}", viewer.VALUE)
    peak_mb = format_number(max(results.column(viewer.MEMORY, viewer.PEAK).values()))
    yield (
        f"The viewer draws a whole screen of 100 runs in {whole_s} s, or in "
        f"{figure(viewer.WAITS, 'their whole screen', viewer.VALUE)} s before they are indexed. "
        f"Its server takes up to {peak_mb} MB. A report of twelve runs has "
        f"{figure(viewer.COSTS, viewer.REPORT, viewer.VALUE)} MB."
    )


def _duration(seconds: float) -> str:
    units = {"s": SECONDS, "ms": 1e-3, "µs": US}
    name, size = next((unit for unit in units.items() if seconds >= unit[1]), ("ns", NS))
    return f"{format_number(seconds / size)} {name}"
