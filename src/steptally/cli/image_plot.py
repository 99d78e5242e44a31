"""Draw curves to a PNG or SVG file, a panel for each key."""

import math
from pathlib import Path
from typing import Any

from steptally.cli.curves import Curve, thin
from steptally.cli.output import printable
from steptally.reading.frames import require

_BUCKETS = 1500
_PANEL_INCHES = (6.4, 3.6)
_LINE_STYLES = ("-", "--", ":", "-.")
_SETTINGS = {
    # A key such as "$loss$" is text, not a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def save(panels: dict[str, list[Curve]], path: Path, *, log: bool) -> None:
    matplotlib = require("matplotlib", "Plotting to a file")
    from matplotlib.figure import Figure

    columns = 1 if len(panels) == 1 else 2 if len(panels) <= 6 else 3
    rows = math.ceil(len(panels) / columns)
    with matplotlib.rc_context(_SETTINGS):
        size = (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows)
        figure = Figure(figsize=size, dpi=150, layout="constrained")
        for index, (title, curves) in enumerate(panels.items(), start=1):
            _draw(figure.add_subplot(rows, columns, index), title, curves, log=log)
        figure.savefig(path, format=path.suffix[1:].lower())


def _draw(axes: Any, title: str, curves: list[Curve], *, log: bool) -> None:
    from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator

    lines = []
    for curve in curves:
        colour = f"C{curve.colour_index % 10}"
        if curve.smoothed is not curve.raw:
            axes.plot(*thin(curve.steps, curve.raw, _BUCKETS), color=colour, alpha=0.2, lw=0.8)
        lines += axes.plot(
            *thin(curve.steps, curve.smoothed, _BUCKETS),
            color=colour,
            linestyle=_LINE_STYLES[curve.colour_index // 10 % len(_LINE_STYLES)],
            linewidth=1.4,
            marker="." if len(curve.steps) < 30 else "",
        )
    if log and any(len(curve.steps) for curve in curves):
        axes.set_yscale("log")
        # The default labels are formulas, which are turned off.
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        sparse = LogFormatter()  # It knows which minor ticks have room for a label.
        axes.yaxis.set_minor_formatter(sparse)
        sparse.set_locs()
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda at, _: sparse(at) and f"{at:g}"))
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    axes.set_title(printable(title), loc="left", fontweight="bold")
    axes.set_xlabel("step")
    legend = axes.legend(lines, ["-"] * len(lines), fontsize="small", frameon=False, loc="best")
    # Set afterwards, since matplotlib may hide a label that starts with an underscore.
    for text, curve in zip(legend.get_texts(), curves, strict=True):
        text.set_text(printable(curve.legend))
