"""What a curve is drawn against: the run's step, a stream's own, the time, or another key."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from steptally.analysis.curves import Floats, as_floats
from steptally.analysis.series import Reduced, Series
from steptally.reading.columns import Table
from steptally.reading.foreign.wandb_state import read_wandb_axes
from steptally.reading.outlines import Keys, Outline
from steptally.reading.pooling import Shard
from steptally.reading.reader import RunReader
from steptally.schema.layout import ROOT_STEP, STEP
from steptally.schema.wandb_record import read_record


class _ByRootStep(RunReader):
    """Reads a stream as `step_key="_root_iter"` would, without a second index of it."""

    def tables(self, keys: Keys, *others: Any, **options: Any) -> dict[Shard, Table]:
        tables = super().tables(keys and keys | {ROOT_STEP}, *others, **options)
        for table in tables.values():
            table.columns[STEP], table.is_known_to_rise = table.columns[ROOT_STEP], False
        return tables

    def outlines(self, *, with_reserved: bool = False) -> dict[Shard, dict[str, Outline]]:
        """The index's outlines count the stream's own steps, so no summary may rest on them."""
        return {
            shard: {key: replace(outline, needs_reducing=True) for key, outline in own.items()}
            for shard, own in super().outlines(with_reserved=with_reserved).items()
        }


def clock_of(part: RunReader) -> str:
    """Return the key under which all of a part's rows have the run's step."""
    shards = part.outlines(with_reserved=True).values()
    is_known = all(ROOT_STEP in own and own[ROOT_STEP].count == own[STEP].count for own in shards)
    return ROOT_STEP if shards and is_known and not part.step_key else STEP


def by_run_step(part: RunReader) -> RunReader:
    is_stream = clock_of(part) == ROOT_STEP
    return _ByRootStep(*(getattr(part, f.name) for f in fields(part))) if is_stream else part


def step_metrics_of(run: RunReader) -> dict[str, str | None]:
    """Return the x axes that wandb's `define_metric` gave keys, unless one was asked for."""
    if run.step_key:
        return {}
    files = run.wandb_files()
    return read_wandb_axes(files) if files else read_record(run.path).get("step_metrics", {})


def points_of(reduced: Reduced) -> tuple[Floats, Floats]:
    """Return the points of all its lines, in step order."""
    lines = reduced.lines.values()
    steps, values = (np.concatenate([as_floats(line[at]) for line in lines]) for at in (0, 1))
    order = steps.argsort(kind="stable")
    return steps[order], values[order]


def against(reduced: Reduced, axis: Reduced, *, merge: bool = True) -> Reduced:
    """Put each point at the axis's value of its step. Points at one place become their mean."""
    axis_steps, places = points_of(axis)

    def move(series: Series) -> Series:
        steps, values = map(as_floats, series)
        found = axis_steps.searchsorted(steps, "right") - 1
        xs = np.where(axis_steps[found] == steps, places[found], np.nan)
        order = xs.argsort(kind="stable")  # A point with no place is NaN, and counts as not drawn.
        xs, values = xs[order], values[order]
        if not (merge and len(xs)):
            return xs, values
        starts = np.flatnonzero(np.append(True, xs[1:] != xs[:-1]))
        return xs[starts], np.add.reduceat(values, starts) / np.diff(starts, append=len(xs))

    lines = {label: move(line) for label, line in reduced.lines.items()}
    return reduced._replace(whole=reduced.whole and move(reduced.whole), lines=lines)
