"""The cases in which another tool is ahead by more than the noise."""

from collections.abc import Iterator

from benchmarks.contenders import Steptally
from benchmarks.peers import PEERS
from benchmarks.results import RATIO, Figure, Results, Table, format_number
from benchmarks.sections import (
    aggregates,
    calls,
    compressed,
    flush,
    index,
    loop,
    media,
    queries,
    rivals,
    rollouts,
    tables,
    throughput,
    wandb_layer,
)

Losses = dict[str, Figure]  # How many times worse steptally is, in each case.

_PAIRED = {
    calls.CALLS: "Time in `log`",
    rivals.CALLS: "Time in `log`, beside another logger",
    aggregates.NUMBERS: "Time in `observe`",
    aggregates.STEPS: "Time in `observe` and `step`",
    aggregates.ARRAYS: "`observe` of 4,096 values, beside numpy's sum, min and max",
    throughput.CLOSED: "Time to the end of the close",
    wandb_layer.CALLS: "Time in the wandb layer's `log`",
    media.SCALARS: "Time in `add_scalar`",
    throughput.RATES: "Time until rows are in the files",
    rivals.RATES: "Time until rows are in the files, beside another logger",
    throughput.CPU: "CPU for a row",
    rollouts.CALLS: "Time in `log` for a rollout",
    rollouts.RATES: "Time until rollouts are in the file",
    rollouts.CPU: "CPU for a rollout",
    compressed.RATES: "Time until compressed rollouts are in the file",
    compressed.CPU: "CPU for a compressed rollout",
    flush.FLUSH: "A row and a flush, beside each peer",
    flush.SHORT_RUN: "Opening a run, logging 100 rows and closing it",
    tables.TABLES: "Reading a million rows as a table, beside polars",
    index.INDEXED: "CPU of indexed reading, beside polars",
    queries.SEARCH: "CPU of a search, beside DuckDB",
    index.FIRST: "CPU of the first read, which builds the index, beside polars",
}
_UNPAIRED = {
    (loop.QUIET, loop.CALL_P50): "The median call in a quiet loop, beside another logger",
    (loop.BUSY, loop.CALL_P99): "p99 of a call with a busy thread, beside another logger",
    (loop.STALLED, loop.WORST_LAG): "The loop's lag in a disk stall, beside another logger",
}
_DRIFT = 2  # How much the machine's speed may differ between two trials that are not paired.


def render_losses(results: Results) -> str:
    lines = []
    for what, losses in _find_losses(results):
        cases = [f"{name} ({format_number(figure.value)})" for name, figure in losses.items()]
        lines.append(f"- {what}: {'; '.join(cases)}.")
    lead = "These cases cost steptally more than the peer, by the factor in brackets."
    return "\n\n".join(["## Losses", lead, "\n".join(lines)]) if lines else ""


def _find_losses(results: Results) -> Iterator[tuple[str, Losses]]:
    for table, what in _PAIRED.items():
        if results.has(table, RATIO) and (losses := dict(_paired(results, table))):
            yield what, losses
    for (table, column), what in _UNPAIRED.items():
        if table in results.tables and (losses := dict(_unpaired(results, table, column))):
            yield what, losses


def _paired(results: Results, table: Table) -> Iterator[tuple[str, Figure]]:
    """A loss is one in three pairs of four, at least."""
    for row, cells in results.tables[table].items():
        ratios = [1 / ratio if table.higher_is_better else ratio for ratio in cells[RATIO]]
        figure = Figure.of(ratios)
        if figure.quartiles and figure.quartiles[0] > 1:
            yield row, figure


def _unpaired(results: Results, table: Table, column: str) -> Iterator[tuple[str, Figure]]:
    """A loss is one in every round, by more than drift explains."""
    rows = results.tables[table]
    for name in (peer.name for peer in PEERS if peer.name in rows):
        rounds = zip(rows[Steptally.name][column], rows[name][column], strict=True)
        ratios = [ours / theirs for ours, theirs in rounds]
        if min(ratios) > _DRIFT:
            yield name, Figure.of(ratios)
