"""Resuming with fewer ranks: the first rank rewinds the shards of those that are gone."""

import re
from pathlib import Path

from steptally.attempts import read_attempts
from steptally.errors import SteptallyError
from steptally.layout import MAX_STEP
from steptally.manifest import read_manifest
from steptally.notices import warn
from steptally.storage.attempt import Attempt
from steptally.storage.run import OpenRun
from steptally.storage.settings import Settings

_RANK = re.compile(r"rank(0|[1-9][0-9]*)")


def rewind_departed(settings: Settings, own_shard: Path) -> None:
    """It blocks. No rank of this job has these shards, so it waits for none."""
    step = _first_abandoned_step(settings)
    if step is None or settings.ranks is None or settings.shard != "rank0":
        return
    quiet = settings._replace(
        config=None, console=False, monitor=False, trace=False, provenance=False
    )
    for shard in sorted(own_shard.parent.glob("rank*")):
        rank = _RANK.fullmatch(shard.name)
        try:
            if rank and int(rank[1]) >= settings.ranks and _needs_opening(shard, step):
                its_settings = quiet._replace(shard=shard.name, mark=None, resume_step=step)
                run = OpenRun(its_settings, shard, Attempt(), None, lambda: None)
                run.start_closing()
                run.closed.result()
        except (SteptallyError, ValueError, OSError) as error:
            warn(f"{shard} belongs to no rank of this job, and was not rewound to {step}: {error}")


def _needs_opening(shard: Path, step: int) -> bool:
    """A shard that left before an earlier checkpoint need not be opened at each resume.

    One that ended badly is, or the run would keep its status for good.
    """
    if (manifest := read_manifest(shard)) is None:
        return False
    highest = (manifest.closed or {}).get("highest_step")
    statuses = [attempt["status"] for attempt in read_attempts(shard).values()]
    return highest is None or highest + 1 >= step or statuses[-1:] not in ([], ["finished"])


def _first_abandoned_step(settings: Settings) -> int | None:
    if (mark := settings.mark) is None:
        return settings.resume_step
    highest = mark["highest"].get("")  # After `log(step=n)`, the counter is at that row.
    step: int = mark["iter"] if highest is None else max(mark["iter"], highest + 1)
    return min(step, MAX_STEP)
