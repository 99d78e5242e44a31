"""A key's series for each value of another key, such as the reward of each task."""

from collections import defaultdict

from steptally.analysis.groups import group_of, label_of, order_of
from steptally.analysis.series import Reduced, Series, step_notes
from steptally.formats.records import SHARD
from steptally.reading.pooling import Shard, is_number, needed_for, related_keys
from steptally.reading.reader import RunReader
from steptally.reading.status import starts_of
from steptally.schema.layout import ROOT_STEP, STEP

_Lines = dict[Shard, list[int]]

_MAX_CURVES = 12
_MAX_LABEL_CHARS = 40


def split_series(run: RunReader, key: str, by: str) -> Reduced | None:
    """Return a line for each value of `by`, with a point for each of the run's steps.

    Return None if the key has no numbers, or if no row that has the key has `by`.
    """
    import numpy as np  # Only now, so that the other commands start without it.

    from steptally.reading.columns import Column, take, typed
    from steptally.reading.reduction import Reducer

    tables = run.tables(needed_for([key]) | {by, ROOT_STEP}, as_rows=True)
    groups: dict[tuple[bool, object], _Lines] = defaultdict(lambda: defaultdict(list))
    for shard, table in tables.items():
        values = [shard] * table.height if by == SHARD else table.column(by).as_list(table.height)
        related = np.concatenate([table.column(name).indexes() for name in related_keys(key)])
        for line in np.flatnonzero(np.bincount(related)).tolist():
            groups[group_of(values[line])][shard].append(line)
        # A stream counts its own rows, and each is one of many samples of the run's step.
        if not run.step_key:
            steps, roots = table.columns[STEP].values.astype(object), table.column(ROOT_STEP)
            steps[roots.indexes()] = roots.values
            table.columns[STEP] = Column(typed(steps.tolist()))
    if all(value is None for _, value in groups):
        return None

    largest = sorted(groups, key=lambda group: -sum(map(len, groups[group].values())))[:_MAX_CURVES]
    texts = run.whole_values((by, value) for _, value in largest if type(value) is bytes)
    starts = starts_of(run.writers)
    lines: dict[str, Series] = {}
    is_stale = False
    for group in sorted(largest, key=lambda group: order_of(group[1])):
        own = {shard: take(tables[shard], np.array(at)) for shard, at in groups[group].items()}
        points = Reducer(own, starts).points(key)
        is_stale |= points.ends_in_earlier_attempt
        if any(map(is_number, values := points.values.tolist())):
            value = texts.get(group[1]) if type(group[1]) is bytes else group[1]
            name = f"{by} not set" if value is None else f"{by}={label_of(value)}"
            name = name if len(name) <= _MAX_LABEL_CHARS else f"{name[:_MAX_LABEL_CHARS]}..."
            name += f" ({len(lines) + 1})" * (name in lines)
            lines[name] = points.steps.tolist(), values
    notes = step_notes(run, is_stale=is_stale, goes_back=False)
    if len(groups) > len(largest):
        count = f"{len(groups):,} values of {by}"
        notes += (f"{run.path} has {count}; the {len(largest)} with most rows show.",)
    return Reduced(None, lines, notes) if lines else None
