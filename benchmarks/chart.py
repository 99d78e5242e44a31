"""The headline figures as one picture."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import Steptally, SteptallyJsonl
from benchmarks.peers import PEERS, ThreeFormats
from benchmarks.results import Results, format_number
from benchmarks.sections import calls, loop, throughput
from benchmarks.workloads import TEN_FLOATS

_PANELS = (
    ("Cost of a call, µs", calls.BURSTS, TEN_FLOATS.name),
    ("Rows per second, to the files", throughput.RATES, TEN_FLOATS.name),
    ("p99 of a call beside a busy thread, µs", loop.BUSY, loop.CALL_P99),
    ("Worst loop lag in a 1 s disk stall, ms", loop.STALLED, loop.WORST_LAG),
)
_SHOWN = {kind.name for kind in (Steptally, SteptallyJsonl, *PEERS, ThreeFormats)}
_OUR_COLOUR, _PEER_COLOUR = "#0b6bcb", "#8a939e"


def draw(results: Results, path: Path) -> bool:
    """Draw the panels whose sections ran, and say whether there were any."""
    if not (panels := [panel for panel in _PANELS if panel[1] in results.tables]):
        return False
    columns, rows = min(len(panels), 2), (len(panels) + 1) // 2
    figure = Figure(figsize=(6 * columns, 3.5 * rows + 0.4), layout="constrained")
    figure.get_layout_engine().set(hspace=0.08, wspace=0.04)
    for number, (title, table, column) in enumerate(panels, 1):
        figures = {k: v for k, v in results.column(table, column).items() if k in _SHOWN}
        _draw_panel(figure.add_subplot(rows, columns, number), figures, table.higher_is_better)
        figure.axes[-1].set_title(title, loc="left", fontsize=11, fontweight="bold")
    figure.supxlabel(
        "Ten floats a row; best at the top; log scales. "
        "steptally writes JSONL, CSV and TensorBoard files unless marked; a peer writes one.",
        fontsize=9,
        color="#555555",
    )
    figure.savefig(path, dpi=130)
    return True


def _draw_panel(axes: Axes, figures: dict[str, float], higher_is_better: bool) -> None:
    # Dots, because on a log scale the length of a bar means nothing.
    names = sorted(figures, key=figures.__getitem__, reverse=not higher_is_better)
    axes.set_yticks(range(len(names)), names)
    for place, (name, label) in enumerate(zip(names, axes.get_yticklabels(), strict=True)):
        is_ours, value = name.startswith(Steptally.name), figures[name]
        style = {"color": _OUR_COLOUR, "fontweight": "bold"} if is_ours else {"color": "#333333"}
        axes.plot(value, place, "o", color=_OUR_COLOUR if is_ours else _PEER_COLOUR, markersize=8)
        offset = {"xytext": (8, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(format_number(value), (value, place), **offset, **style)
        label.set(**style)
    axes.set_xscale("log")
    axes.set_xlim(min(figures.values()) / 2, max(figures.values()) * 6)
    axes.xaxis.set_major_formatter(lambda value, _: format_number(value))
    axes.tick_params(which="both", length=0, labelsize=9.5)
    axes.tick_params(which="minor", labelbottom=False)
    axes.grid(axis="x", color="#e6e6e6")
    axes.spines[:].set_visible(False)
