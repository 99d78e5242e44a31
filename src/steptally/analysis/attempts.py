"""What happened to a run besides its rows: how its attempts ended, and what a resume abandoned."""

import math
from collections import defaultdict

from steptally.analysis.curves import as_floats
from steptally.analysis.summary import Fields
from steptally.reading.folders import Location, Writers
from steptally.reading.pooling import Shard
from steptally.reading.reader import RunReader
from steptally.reading.status import attempts_of
from steptally.schema.layout import REWOUND, STEP, TIME
from steptally.util import source

_MAX_REWINDS = 8


def rewound(run: RunReader, stream: str = "") -> list[RunReader]:
    """Return a reader of the rows that each of the latest rewinds has set aside."""
    found: dict[str, Writers] = defaultdict(dict)
    for shard, location in run.writers.items():
        for number in source.listing(location.path / REWOUND).folders[-_MAX_REWINDS:]:
            if source.stat(path := location.path / REWOUND / number / stream).is_folder:
                found[number][shard] = Location(path)
    return [RunReader(run.path, writers.copy, run.step_key) for writers in found.values()]


def endings(run: RunReader) -> list[Fields]:
    """Return the last step of each attempt that has ended, unless that was the run's good end."""
    by_shard: dict[Shard, list[Fields]] = defaultdict(list)
    for attempt in attempts_of(run.writers):
        by_shard[attempt.get("shard")].append(attempt)
    if all(len(own) == 1 and _is_fine(own[0]) for own in by_shard.values()):
        return []
    found: dict[tuple[Shard, int], Fields] = {}
    for each in (run, *rewound(run)):
        for shard, table in each.tables(frozenset({TIME})).items():
            times = table.column(TIME).filled(table.height, 0, float)
            steps, own = as_floats(table.columns[STEP].values), by_shard[shard]
            starts = [attempt["started"] or 0 for attempt in own]
            for number, (start, end) in enumerate(
                zip(starts, [*starts[1:], math.inf], strict=False)
            ):
                logged = steps[(start <= times) & (times < end)]
                if len(logged) and not (end == math.inf and _is_fine(own[number])):
                    earlier = found.get((shard, number), own[number] | {"step": -math.inf})
                    found[shard, number] = earlier | {"step": max(earlier["step"], logged.max())}
    return list(found.values())


def _is_fine(attempt: Fields) -> bool:
    return attempt["status"] in ("running", "finished", "unknown")
