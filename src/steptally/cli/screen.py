"""What `watch` draws, and when. While nothing changes, it does next to nothing."""

import signal
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from steptally.analysis.curves import Curve, make_curve
from steptally.analysis.live import WatchedPoints, WatchedRuns
from steptally.cli import terminal_plot
from steptally.cli.output import printable
from steptally.cli.status import status_table
from steptally.formats.records import suggest
from steptally.reading.status import RunStatus

_TICK_S = 0.2  # For resizes.
_POLL_S = 1.0
_BUSY_SHARE = 0.2  # Of a core, at most, while rows are coming.
_AGES_S = 10.0  # How often "last step" moves on when nothing else does.
_MAX_CURVES = 6  # One colour each.
_TABLE_HEAD = 2
_PANEL_FRAME = 4  # A title, two lines of axis, and a legend.
_MIN_CHART = 4


class Screen:
    """Polls the runs, and redraws the table and the charts when they or the terminal change."""

    def __init__(
        self,
        console: Console,
        path: Path,
        patterns: tuple[str, ...],
        step_key: str | None,
        smooth: float,
        *,
        log: bool,
    ) -> None:
        self._console = console
        self._path = path
        self._patterns = patterns
        self._step_key = step_key
        self._smooth = smooth
        self._log = log
        self._runs = WatchedRuns(path)
        self._statuses: list[RunStatus] = []
        self._points: dict[Path, WatchedPoints] = {}
        self._warnings: dict[Path, str] = {}  # The last one from each run's files.
        self._drawn: list[Path] = []
        self._charts, self._hidden_keys = SegmentLines([]), 0
        self._charts_size: tuple[int, int] | None = None  # None once they are out of date.

    def show(self) -> None:
        live = Live(console=self._console, screen=True, auto_refresh=False)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # To give the screen back.
        with warnings.catch_warnings(), suppress(KeyboardInterrupt), live:
            warnings.simplefilter("ignore")  # Nothing may be printed over the screen.
            live.update(_line(f"Reading {self._path} ..."), refresh=True)
            poll_at, ages_at, size = 0.0, 0.0, None
            while True:
                now, start = time.monotonic(), time.process_time()
                has_news = now >= poll_at and self._poll()
                if has_news or now >= ages_at or size != self._console.size:
                    size, ages_at = self._console.size, now + _AGES_S
                    live.update(self._render(*size), refresh=True)
                if now >= poll_at:
                    poll_at = now + max(_POLL_S, (time.process_time() - start) / _BUSY_SHARE)
                time.sleep(_TICK_S)

    def _poll(self) -> bool:
        """Say whether there is anything new to show."""
        before, drawn_before = self._news(), self._drawn
        self._statuses, self._drawn, has_new_rows = self._runs.statuses(), [], False
        known, self._points = self._points, {}
        for run in _most_telling_first(self._statuses) if self._patterns else ():
            if len(self._drawn) < _MAX_CURVES:
                points = known.get(run.path) or WatchedPoints(
                    run.path, self._patterns, self._step_key
                )
                self._points[run.path] = points
                with warnings.catch_warnings(record=True, action="always") as caught:
                    has_new_rows |= points.update()
                if caught:
                    self._warnings[run.path] = str(caught[-1].message)
                self._drawn += [run.path] if points.series else []
        if has_new_rows or self._drawn != drawn_before:
            self._charts_size = None
        return self._charts_size is None or self._news() != before

    def _news(self) -> object:
        """An idle run's rate sinks, as its age grows, and neither is worth a redraw of its own."""
        return self._problems(), [replace(run, steps_per_second=None) for run in self._statuses]

    def _problems(self) -> list[str]:
        found = (p.problem or self._warnings.get(path) for path, p in self._points.items())
        return list(filter(None, found))

    def _render(self, width: int, height: int) -> RenderableType:
        room = height - 1 - _TABLE_HEAD
        most_runs = max(room // 3 if self._drawn else room, 1)
        shown = {run.path for run in _most_telling_first(self._statuses)[:most_runs]}
        lines = [run for run in self._statuses if run.path in shown]
        table = status_table(lines, time.time(), width)
        if (size := (width, max(room - len(shown), 0))) != self._charts_size:
            (self._charts, self._hidden_keys), self._charts_size = self._draw(*size), size
        hidden = {"runs": len(self._statuses) - len(shown), "keys": self._hidden_keys}
        return Group(table, self._charts, self._footer(hidden))

    def _draw(self, width: int, room: int) -> tuple[SegmentLines, int]:
        """Fill that many lines with panels. Also return how many were left out."""
        panels = self._panels()
        count = min(len(panels), room // (_PANEL_FRAME + _MIN_CHART))
        lines: list[Text] = []
        for title, curves in islice(panels.items(), count):
            levels = room // count - _PANEL_FRAME
            render = partial(terminal_plot.render, self._console, curves, width, log=self._log)
            chart, legends = render(levels)
            if len(legends := _packed(legends, width)[: 1 + levels - _MIN_CHART]) > 1:
                chart, _ = render(levels + 1 - len(legends))
            lines += [_line(title, "bold"), *chart, *legends]
        options = self._console.options.update(width=width, height=room, no_wrap=True)
        drawn = self._console.render_lines(Group(*lines), options)
        return SegmentLines(drawn, new_lines=True), len(panels) - count

    def _panels(self) -> dict[str, list[Curve]]:
        panels: dict[str, list[Curve]] = {}
        suffix = f" (smoothed {self._smooth:g})" if self._smooth else ""
        colours: dict[str, int] = {}
        for path in sorted(self._drawn):
            run = str(path.relative_to(self._path) if path != self._path else path)
            for label, reduced in self._points[path].series.items():
                for name, line in reduced.named(run).items():
                    colour = colours.setdefault(name, len(colours))
                    curve = make_curve(name, colour, line, self._smooth, log=self._log)
                    panels.setdefault(label + suffix, []).append(curve)
        return panels

    def _footer(self, hidden: dict[str, int]) -> Text:
        notes = [f"no room for {count} more {what}" for what, count in hidden.items() if count]
        if not self._statuses:
            notes.append(f"waiting for a run in {self._path}")
        elif not self._patterns:
            notes.append("--key adds curves")
        elif len(self._points) < len(self._statuses):
            notes.append(f"curves of {len(self._drawn)} runs, the running and latest first")
        for pattern in self._patterns if self._statuses else ():
            if not any(points.has(pattern) for points in self._points.values()):
                labels = {label: None for p in self._points.values() for label in p.labels()}
                notes.append(f"no numbers under {pattern!r} yet. {suggest(pattern, list(labels))}")
        return _line("; ".join([*notes, *self._problems(), "Ctrl-C quits"]), "dim")


def _most_telling_first(statuses: list[RunStatus]) -> list[RunStatus]:
    """Running ones keep their order, or they would take turns."""
    running = [run for run in statuses if run.status == "running"]
    ended = [run for run in statuses if run.status != "running"]
    return running + sorted(ended, key=lambda run: -(run.last_row_time or 0))


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def _packed(legends: list[Text], width: int) -> list[Text]:
    lines: list[Text] = []
    for legend in legends:
        if lines and lines[-1].cell_len + 3 + legend.cell_len <= width:
            lines[-1].append("   ").append(legend)
        else:
            lines.append(legend)
    return lines
