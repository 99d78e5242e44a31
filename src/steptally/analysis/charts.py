"""The viewer's curves: which keys a run has, and the lines of each within a window.

All points are smoothed first and thinned last, so that a zoom changes no value and hides no spike.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from steptally.analysis import seeds
from steptally.analysis.attempts import rewound
from steptally.analysis.axes import against, by_run_step, points_of, step_metrics_of
from steptally.analysis.curves import Curve, Floats, as_floats, make_curve, thin, thin_band
from steptally.analysis.groups import Group
from steptally.analysis.keys import by_interest, details, fold, headlines
from steptally.analysis.media import looks_like_a_file
from steptally.analysis.selection import parts_of
from steptally.analysis.series import AHEAD, Reduced, Series, read_series
from steptally.analysis.splits import split_series
from steptally.analysis.summary import Fields
from steptally.errors import ReadError
from steptally.reading.outlines import Outline, extend_outlines
from steptally.reading.reader import NOT_METRICS, RunReader
from steptally.schema.layout import ROOT_STEP, TIME
from steptally.schema.wandb_record import definition_of

# The x axes, besides KEY followed by a key's label.
RUN_STEP, OWN_STEP, MINUTES, KEY = "step", "row", "time", "key:"

_LEADING_KEYS = 6
_POINTS_AT_ONCE = 2_000_000
_PIECES = 16
# Whoever holds whole series holds this, so that the memory is one answer's however many are asked.
_HOLDING_SERIES = threading.Lock()


@dataclass(frozen=True)
class View:
    x: str = RUN_STEP
    start: float = -math.inf
    end: float = math.inf
    slices: int = 400
    smooth: float = 0.0
    log_x: bool = False
    log_y: bool = False
    by_shard: bool = False
    split_by: str = ""


def outlines_of(part: RunReader) -> dict[str, Outline]:
    merged: dict[str, Outline] = {}
    for own in part.outlines(with_reserved=True).values():
        extend_outlines(merged, own)
    return merged


def describe_keys(part: RunReader) -> Fields:
    """Sort a part's keys by kind. Of the numbers, details such as a mean's minimum come last."""
    outlines = outlines_of(part)
    keys = [key for key in outlines if key not in NOT_METRICS]
    folds, minor, metrics = fold(keys), details(keys), step_metrics_of(part)
    binned = set(folds.histograms.values())
    keys = [key for key in keys if key.rpartition("/")[0] not in binned]
    numbers = sorted((key for key in keys if outlines[key].is_numeric), key=minor.__contains__)
    major = [key for key in numbers if key not in minor]
    varying = [key for key in major if outlines[key].varies]
    others = [key for key in keys if not outlines[key].is_numeric]
    # The index has only the digest of a long path. A stream's long values are its rollouts.
    long = [(key, outlines[key].last) for key in others if type(outlines[key].last) is bytes]
    lasts = {} if ROOT_STEP in outlines else part.whole_values(long)
    files = [k for k in others if looks_like_a_file(lasts.get(own := outlines[k].last, own))]
    axes = {key: definition_of(key, metrics) for key in (numbers if metrics else ())}
    return {
        "shards": len(part.writers),
        "numbers": numbers,
        "leading": by_interest(varying or major)[:_LEADING_KEYS],
        "headlines": (first := headlines(major)),
        "score": first.get("reward") or next((k for k in major if "score" in k.lower()), ""),
        "axis": OWN_STEP if _is_within_a_step(outlines) else RUN_STEP,
        "axes": {key: f"{KEY}{axis}" for key, axis in axes.items() if axis in outlines},
        "histograms": sorted(binned),
        "files": files,
        "texts": [key for key in others if key not in files],
        "labels": [key for key in others if not outlines[key].has_digests and key not in files],
    }


def run_charts(run: RunReader, stream: str, keys: Sequence[str], view: View) -> dict[str, Fields]:
    """Return the lines and notes of each of the keys. One without numbers has no lines."""
    part = run.stream(stream) if stream else run
    charts: dict[str, Fields] = {key: {"lines": [], "notes": []} for key in keys}
    outlines = outlines_of(part)
    most = max((own.count for key, own in outlines.items() if key in charts), default=1)
    count_steps = _clock_for(view, stream, outlines)
    size = max(1, _POINTS_AT_ONCE // most)
    branches = rewound(run, stream) if view.x in (RUN_STEP, OWN_STEP) and not view.split_by else []
    with _HOLDING_SERIES:
        for batch in (keys[at : at + size] for at in range(0, len(keys), size)):
            found, axis = _read(run, count_steps(part), batch, view)
            for key in list(found):
                charts[key] = _chart(found.pop(key), axis, view)
            for branch in branches:
                for key, reduced in _read(run, count_steps(branch), batch, view)[0].items():
                    for label, series in reduced.lines.items():
                        curve = make_curve(label, 0, series, 0, log=view.log_y)
                        charts[key]["lines"] += _line(label, "rewound", curve, curve.raw, view)
    return charts


def group_chart(groups: list[Group], stream: str, key: str, stat: str, view: View) -> Fields:
    notes: list[str] = []
    lines: list[Fields] = []
    for index, group in enumerate(groups):
        runs = []
        for run in group.runs:
            try:
                part = run.streams().get(stream) if stream else run
                if part:  # The index is built without the lock.
                    runs.append((run, _clock_for(view, stream, outlines_of(part))(part)))
            except ReadError as error:  # One run must not hide the others.
                notes.append(str(error))
        with _HOLDING_SERIES:
            read = {str(r.path): _read(r, p, [key], view)[0] for r, p in runs}
            by_run = {name: found[key] for name, found in read.items() if found}
            notes += [note for reduced in by_run.values() for note in reduced.notes]
            tracks = seeds.as_tracks(by_run, key, notes)
            curve = seeds.group_curve(
                group, key, tracks, index, notes, stat=stat, weight=view.smooth, log=view.log_y
            )
            own = [*_band(curve, view), *_line(curve.legend, "value", curve, curve.smoothed, view)]
        lines += [line | {"group": index} for line in own]
    return {"lines": lines, "notes": notes}


def read_axis(run: RunReader, part: RunReader, x: str) -> Reduced | None:
    """Return the x of each step. `part` has the rows to be placed, and counts those steps."""
    if x == MINUTES:
        stamps = [outlines_of(each).get(TIME) for each in (run, part)]
        first = min((own.lowest[0] for own in stamps if own and own.lowest), default=0)
        if times := read_series(part, [TIME]).get(TIME):
            steps, seconds = points_of(times)
            return Reduced(None, {"": (steps, (seconds - first) / 60)})
        return None
    label = x.removeprefix(KEY)
    # A stream's name may hold a colon, and so may a key.
    named = [each for each in parts_of(run) if label.startswith(each.label(""))][-1]
    key = label.removeprefix(named.label(""))
    holder = part if named.run.path == part.path else by_run_step(named.run)
    return read_series(holder, [key]).get(key)


def _clock_for(
    view: View, stream: str, outlines: dict[str, Outline]
) -> Callable[[RunReader], RunReader]:
    """Return what makes a part count the run's steps, unless its own serve this view better."""
    has_its_axis = view.x == MINUTES or view.x.startswith(KEY + (stream and f"{stream}:"))
    is_own = view.x == OWN_STEP or (has_its_axis and _is_within_a_step(outlines))
    return by_run_step if ROOT_STEP in outlines and not (is_own or view.split_by) else lambda p: p


def _read(
    run: RunReader, part: RunReader, keys: Sequence[str], view: View
) -> tuple[dict[str, Reduced], Reduced | None]:
    """Return the keys' series on the view's x axis, and that axis unless it is a step."""
    if view.split_by:
        found = {key: own for key in keys if (own := split_series(part, key, view.split_by))}
    else:
        found = read_series(part, keys, by_shard=view.by_shard)
    if view.x in (RUN_STEP, OWN_STEP) or not found:
        return found, None
    if (axis := read_axis(run, part, view.x)) is None:
        note = f"{run.path} has no {view.x.removeprefix(KEY)} to draw against."
        return dict.fromkeys(found, Reduced(None, {}, (note,))), None
    return {key: against(own, axis, merge=view.x != MINUTES) for key, own in found.items()}, axis


def _chart(reduced: Reduced, axis: Reduced | None, view: View) -> Fields:
    lines, notes = [], list(reduced.notes)
    for label, series in reduced.lines.items():
        curve = make_curve(label, 0, series, view.smooth, log=view.log_y)
        lines += _line(label, "raw", curve, curve.raw, view) if view.smooth else []
        lines += _line(label, "ahead" if label == AHEAD else "value", curve, curve.smoothed, view)
        if view.log_x and len(curve.steps) and max(curve.steps[0], view.start) <= 0:
            notes.append("not drawn: the points whose x is not above zero.")
        if curve.not_drawn:
            lost = _not_finite(label, series)
            lines += _line(label, "nan", lost, lost.raw, view)
            if others := curve.not_drawn - len(lost.steps):
                reason = "are not above zero" if view.log_y else "have no value on this axis"
                notes.append(f"not drawn: {others:,} point(s) that {reason}.")
    if axis:
        steps, places = points_of(axis)
        order = places.argsort(kind="stable")
        for line in lines:
            line["steps"] = steps[order[places[order].searchsorted(line["x"])]]
    return {"lines": lines, "notes": notes}


def _not_finite(label: str, series: Series) -> Curve:
    xs = as_floats(np.asarray(series[0])[np.isnan(as_floats(series[1]))])
    xs = xs[~np.isnan(xs)]
    return Curve(label, 0, xs, np.zeros(len(xs)), np.zeros(len(xs)), 0)


def _line(label: str, kind: str, curve: Curve, values: Floats, view: View) -> list[Fields]:
    """Its first `settled` points stay as they are while the series grows."""
    thinned = [thin(curve.steps[part], values[part], n) for part, n in _pieces(curve.steps, view)]
    if not thinned:
        return []
    x, y = map(np.concatenate, zip(*thinned, strict=True))
    return [{"label": label, "kind": kind, "x": x, "y": y, "settled": len(x) - len(thinned[-1][0])}]


def _band(curve: Curve, view: View) -> list[Fields]:
    pieces = _pieces(curve.steps, view) if curve.band else ()
    lows, highs = curve.band or (curve.raw, curve.raw)
    thinned = [thin_band(curve.steps[part], (lows[part], highs[part]), n) for part, n in pieces]
    if not thinned:
        return []
    x, low, high = map(np.concatenate, zip(*thinned, strict=True))
    return [{"label": curve.legend, "kind": "band", "x": x, "y": low, "high": high, "settled": 0}]


def _pieces(xs: Floats, view: View) -> Iterator[tuple[slice, int]]:
    """Cut the window at round numbers, which stay as the series grows. Give each piece's slices.

    The point just outside each end is a piece too, so that the line runs to the window's edge.
    """
    if not len(xs):
        return

    def indexes(edges: Floats) -> list[int]:
        inside = edges.clip(xs[0], xs[-1])  # In the steps' own type, or all would be converted.
        found = xs.searchsorted(inside if xs.dtype == float else np.ceil(inside).astype(xs.dtype))
        return list(np.where(edges > xs[-1], len(xs), found))

    lowest = max(view.start, math.ulp(0) if view.log_x else -math.inf)
    first, end = indexes(np.array([lowest, math.nextafter(view.end, math.inf)]))
    cuts = [first, end]
    if end - first > 1 and xs[first] < xs[end - 1]:
        low, high = (math.log2(x) if view.log_x else float(x) for x in xs[[first, end - 1]])
        width = 2.0 ** math.ceil(math.log2(max(high - low, 1e-300) / _PIECES))
        edges = (low // width + np.arange(1, _PIECES + 1)) * width
        cuts += indexes(np.exp2(edges[edges <= high]) if view.log_x else edges[edges <= high])
    before = first - 1 if first and not (view.log_x and xs[first - 1] <= 0) else first
    cuts = sorted({before, *np.clip(cuts, first, end), min(end + 1, len(xs))})
    yield from ((slice(*pair), max(1, view.slices // _PIECES)) for pair in pairwise(cuts))


def _is_within_a_step(outlines: dict[str, Outline]) -> bool:
    """By the run's steps, such a stream would be a single point."""
    return ROOT_STEP in outlines and not outlines[ROOT_STEP].varies
