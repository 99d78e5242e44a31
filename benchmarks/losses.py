"""The cases in which another tool is ahead by more than the noise."""

from collections.abc import Iterator

from benchmarks.contenders import Steptally
from benchmarks.peers import PEERS
from benchmarks.results import RATIO, Figure, Results, Table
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
    throughput,
    wandb_layer,
)

Losses = dict[str, Figure]  # How many times worse steptally is, in each case.

_PAIRED = {
    calls.CALLS: "The call",
    rivals.CALLS: "The call, beside",
    aggregates.NUMBERS: "`observe`",
    aggregates.STEPS: "`observe` and its row",
    aggregates.ARRAYS: "`observe` of 4,096, beside numpy's sum, min and max",
    throughput.CLOSED: "Time through the close",
    wandb_layer.CALLS: "`wandb.log`",
    media.SCALARS: "`add_scalar`",
    throughput.RATES: "Time to the files",
    rivals.RATES: "Time to the files, beside",
    throughput.CPU: "CPU",
    rollouts.CALLS: "A rollout's call",
    rollouts.RATES: "A rollout's time to the file",
    rollouts.CPU: "A rollout's CPU",
    compressed.RATES: "A compressed rollout's time to the file",
    compressed.CPU: "A compressed rollout's CPU",
    flush.FLUSH: "A row and a flush, beside",
    flush.SHORT_RUN: "Open, 100 rows and close",
    index.INDEXED: "Indexed reading, CPU beside polars",
    queries.SEARCH: "A search, CPU beside DuckDB",
    index.FIRST: "The first look, CPU beside polars",
}
_UNPAIRED = {
    (loop.QUIET, loop.CALL_P50): "The median call in a quiet loop, beside",
    (loop.BUSY, loop.CALL_P99): "p99 with a busy thread, beside",
    (loop.STALLED, loop.WORST_LAG): "Loop lag in a disk stall, beside",
}
_DRIFT = 2  # How much the machine's speed may differ between two trials that are not paired.


def find_losses(results: Results) -> Iterator[tuple[str, Losses]]:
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
