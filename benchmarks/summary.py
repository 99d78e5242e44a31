"""The part of the results that the manual holds: targets, aims, other figures and losses."""

from collections.abc import Iterator

from benchmarks.losses import find_losses
from benchmarks.report import markdown_table
from benchmarks.results import OURS, RATIO, TWIN_RATIO, Figure, Results, format_number
from benchmarks.sections import actors, calls, flush, rivals, throughput, viewer
from benchmarks.targets import AIMS, TARGETS, Target


def summarize(results: Results) -> str:
    rows = [_target_row(target, results) for target in TARGETS if target.figures(results)]
    losses = [f"- {what}: {_cases(figures)}." for what, figures in find_losses(results)]
    others = [f"- {line}." for line in (*_aims(results), *_other_figures(results))]
    parts = []
    if rows:
        parts += ["## Targets", markdown_table(["What", "Target", "Measured"], rows)]
    if others:
        parts += ["## Aims and other figures", "\n".join(others)]
    if losses:
        lead = "steptally's cost, as a multiple of buffered orjson's or of the peer named:"
        parts += ["## Losses", lead, "\n".join(losses)]
    return "\n\n".join([*parts, *results.omissions])


def _target_row(target: Target, results: Results) -> list[str]:
    figures, cells = target.figures(results), []
    for name, figure in figures.items():
        text = f"{name} {figure}" if len(figures) > 1 else str(figure)
        cells.append(text if target.is_met(figure) else f"**{text}, missed**")
    sign = "≥" if target.is_floor else "≤"
    return [target.what, sign + format_number(target.bound), "; ".join(cells)]


def _aims(results: Results) -> Iterator[str]:
    for aim in AIMS:
        for figure in aim.figures(results).values():
            gap = aim.bound / figure.value if aim.is_floor else figure.value / aim.bound
            distance = f"a factor of {format_number(gap)} away" if gap > 1 else "reached"
            yield f"Aim: {aim.what}, {format_number(aim.bound)}. At {figure}, it is {distance}"


def _other_figures(results: Results) -> Iterator[str]:
    row = calls.TEN_FLOATS.name
    if results.has(calls.CALLS, RATIO):
        call_ns = format_number(results.median(calls.CALLS, row, OURS))
        burst = calls.SUSTAINED.name
        ratio = results.figure(calls.CALLS, burst)
        yield f"`log()` takes {call_ns} ns. Over {burst} it is {ratio} times cheaper"
    if results.has(flush.FLUSH, RATIO):
        flush_us = format_number(results.median(flush.FLUSH, flush.ONE_ROW.name, OURS))
        yield f"A row and a flush take {flush_us} µs"
    for table, what in (
        (rivals.CALLS, "`log()`, times cheaper than"),
        (rivals.RATES, "Rows a second, over"),
    ):
        if table in results.tables:
            figures = {name: results.figure(table, name) for name in results.tables[table]}
            yield f"{what}: {_cases(figures)}"
    if actors.ACTORS in results.tables:
        kept = results.figure(actors.ACTORS, actors.ONE_CORE)
        yield f"Charged the writer's CPU too, the actors keep {kept}"
    if viewer.WAITS in results.tables:
        waits = results.tables[viewer.WAITS]
        figures = {row: results.figure(viewer.WAITS, row, viewer.VALUE) for row in waits}
        yield f"The viewer, in seconds from the command: {_cases(figures)}"
    if results.has(calls.CALLS, TWIN_RATIO):
        call = Figure.of([1 / ratio for ratio in results.tables[calls.CALLS][row][TWIN_RATIO]])
        cpu, rate = (results.figure(t, row, TWIN_RATIO) for t in (throughput.CPU, throughput.RATES))
        yield f"The Python twin, over orjson: the call {call}; CPU {cpu}; rows a second {rate}"


def _cases(figures: dict[str, Figure]) -> str:
    return "; ".join(f"{name} {figure}" for name, figure in figures.items())
