"""The headline figures as one picture."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import Nothing, Steptally
from benchmarks.results import RATIO, TWIN_RATIO, Results, Table, format_number
from benchmarks.sections import calls, loop, rivals, rollouts, throughput

_TITLES = {
    calls.CALLS: "The call: times cheaper than buffered orjson",
    rivals.CALLS: "The call: times cheaper than other loggers",
    throughput.CPU: "CPU of all processes over orjson's (lower is better)",
    throughput.RATES: "Rows a second over orjson's",
    rollouts.RATES: "Rollouts a second over orjson's (JSONL alone)",
    loop.BUSY: "p99 of a call beside a busy thread, µs",
    loop.STALLED: "Worst loop lag in a 1 s disk stall, ms",
}
_RANKED_BY = {loop.BUSY: loop.CALL_P99, loop.STALLED: loop.WORST_LAG}
_OUR_COLOUR, _PEER_COLOUR = "#0b6bcb", "#8a939e"
_OUR_TEXT = {"color": _OUR_COLOUR, "fontweight": "bold"}
_CORE = {"label": "steptally, with quartiles", "marker": "o", "color": _OUR_COLOUR}
_TWIN = {"label": "without the C extension", "marker": "o", "color": _PEER_COLOUR, "mfc": "none"}
_LEGEND = {"loc": "outside upper right", "ncols": 2, "frameon": False, "fontsize": 9}


def draw(results: Results, path: Path) -> None:
    """Draw the panels whose sections ran, if any did."""
    compared = [table for table in _TITLES if results.has(table, RATIO)]
    ranked = [table for table in _RANKED_BY if table in results.tables]
    if not (tables := compared + ranked):
        return
    heights = [len(results.tables[table]) + 1 for table in tables]
    figure = Figure(
        figsize=(9, 0.22 * sum(heights) + 0.6 * len(tables) + 0.8), layout="constrained"
    )
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)
    for table, axes in zip(tables, panels.flat, strict=True):
        axes.set_xscale("log")
        if table in compared:
            _draw_ratios(axes, results, table)
        else:
            _draw_ranking(axes, results.column(table, _RANKED_BY[table]))
        axes.set_title(_TITLES[table], loc="left", fontsize=11, fontweight="bold")
        _tidy(axes)
    if compared:
        figure.legend(*panels[0, 0].get_legend_handles_labels(), **_LEGEND)
    note = "Log scales. steptally writes JSONL, CSV and TensorBoard files; a peer writes one."
    figure.supxlabel(note, fontsize=9, color="#555555")
    figure.savefig(path, dpi=130)


def _draw_ratios(axes: Axes, results: Results, table: Table) -> None:
    ratios, twins = results.column(table, RATIO), results.column(table, TWIN_RATIO)
    rows = list(ratios)
    axes.set_yticks(range(len(rows)), [row.replace("`", "") for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.axvline(1, color="#333333", linewidth=0.8)
    for figures, style in ((ratios, _CORE), (twins, _TWIN)):
        if figures:
            places = [rows.index(row) for row in figures]
            axes.plot(list(figures.values()), places, linestyle="", **style)
    for place, row in enumerate(rows):
        quartiles = results.figure(table, row).quartiles or (ratios[row],) * 2
        axes.plot(quartiles, (place, place), color=_OUR_COLOUR)
        # In the margin, where no mark can hide it.
        margin = {"xy": (1.01, place), "xycoords": ("axes fraction", "data"), "va": "center"}
        axes.annotate(f"{format_number(ratios[row])}x", **margin, **_OUR_TEXT)
    shown = [1, *ratios.values(), *twins.values()]
    axes.set_xlim(min(shown) / 2, max(shown) * 2)


def _draw_ranking(axes: Axes, figures: dict[str, float]) -> None:
    # Dots, because on a log scale the length of a bar means nothing.
    del figures[Nothing.name]
    names = sorted(figures, key=figures.__getitem__, reverse=True)
    axes.set_yticks(range(len(names)), names)
    for place, (name, label) in enumerate(zip(names, axes.get_yticklabels(), strict=True)):
        is_ours, value = name.startswith(Steptally.name), figures[name]
        style = _OUR_TEXT if is_ours else {"color": "#333333"}
        axes.plot(value, place, "o", color=_OUR_COLOUR if is_ours else _PEER_COLOUR, markersize=8)
        offset = {"xytext": (8, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(format_number(value), (value, place), **offset, **style)
        label.set(**style)
    axes.set_xlim(min(figures.values()) / 2, max(figures.values()) * 6)


def _tidy(axes: Axes) -> None:
    axes.xaxis.set_major_formatter(lambda value, _: format_number(value))
    axes.tick_params(which="both", length=0, labelsize=9.5)
    axes.tick_params(which="minor", labelbottom=False)
    axes.grid(axis="x", color="#e6e6e6")
    axes.spines[:].set_visible(False)
