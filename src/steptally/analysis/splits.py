"""A key's series for each value of another key, such as the reward of each task."""

from collections import defaultdict

from steptally.analysis.groups import group_of, label_of, order_of
from steptally.analysis.series import (
    Reduced,
    Series,
    ends_in_earlier_attempt,
    shard_rows,
    step_notes,
)
from steptally.reading.reader import RunReader
from steptally.reading.reduction import Reducer, is_number, needed_for, part_for, rows_for
from steptally.reading.status import starts_of
from steptally.schema.layout import ROOT_STEP, STEP, Row

_MAX_CURVES = 12
_MAX_LABEL_CHARS = 40


def split_series(run: RunReader, key: str, by: str) -> Reduced | None:
    """Return a line for each value of `by`, with a point for each of the run's steps.

    Return None if the key has no numbers, or if no row that has the key has `by`.
    """
    groups: dict[tuple[bool, object], list[Row]] = defaultdict(list)
    for shard, table in run.tables(needed_for([key]) | {by, ROOT_STEP}, as_rows=True).items():
        for row in shard_rows(shard, table):
            if part := part_for(row, key):
                # A stream counts its own rows, and each is one of many samples of the run's step.
                part[STEP] = row[STEP] if run.step_key else row.get(ROOT_STEP, row[STEP])
                groups[group_of(row.get(by))].append(part)
    if all(value is None for _, value in groups):
        return None

    largest = sorted(groups, key=lambda group: -len(groups[group]))[:_MAX_CURVES]
    texts = run.whole_values((by, value) for _, value in largest if type(value) is bytes)
    starts = starts_of(run.writers)
    lines: dict[str, Series] = {}
    is_stale = False
    for group in sorted(largest, key=lambda group: order_of(group[1])):
        points = Reducer("auto", starts).key(rows_for(groups[group], key, last_run=False), key)
        is_stale |= ends_in_earlier_attempt(points)
        if any(is_number(point.value) for point in points):
            value = texts.get(group[1]) if type(group[1]) is bytes else group[1]
            name = f"{by} not set" if value is None else f"{by}={label_of(value)}"
            name = name if len(name) <= _MAX_LABEL_CHARS else f"{name[:_MAX_LABEL_CHARS]}..."
            name += f" ({len(lines) + 1})" * (name in lines)
            lines[name] = [point.step for point in points], [point.value for point in points]
    notes = step_notes(run, is_stale=is_stale, goes_back=False)
    if len(groups) > len(largest):
        count = f"{len(groups):,} values of {by}"
        notes += (f"{run.path} has {count}; the {len(largest)} with most rows show.",)
    return Reduced(None, lines, notes) if lines else None
