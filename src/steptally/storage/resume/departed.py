"""Resuming with fewer ranks: the first rank rewinds the shards of those that are gone."""

from pathlib import Path

from steptally.errors import SteptallyError
from steptally.schema.attempts import read_attempts
from steptally.schema.manifest import read_manifest
from steptally.storage.attempt import AttemptTracker
from steptally.storage.client.claim import last_logging_rank
from steptally.storage.client.errands import ask_mirror
from steptally.storage.open_run import OpenRun
from steptally.storage.resume.marks import next_step_of
from steptally.storage.settings import Settings
from steptally.util.notices import warn


def rewind_departed(settings: Settings, own_shard: Path) -> None:
    """On the first rank, rewind the shards that no rank of this job has. Blocks."""
    step = next_step_of(settings.mark) if settings.mark else settings.resume_step
    rank = settings.rank
    if step is None or rank is None or not settings.shard == rank.shard == "rank0":
        return
    if url := settings.mirror_of(own_shard):  # Their machines are gone too.
        url = url.rpartition("/")[0]
        gone = [name for name in ask_mirror("folders", url) if not rank.has_place_for(name)]
        if gone:
            ask_mirror("fetch", url, own_shard.parent, gone)
    for shard in sorted(own_shard.parent.iterdir()):
        try:
            if not rank.has_place_for(shard.name) and _needs_opening(shard, step):
                rewind_idle(settings._replace(shard=shard.name), shard, step)
        except (SteptallyError, ValueError, OSError) as error:
            warn(f"{shard} belongs to no rank of this job, and was not rewound to {step}: {error}")


def rewind_idle(settings: Settings, directory: Path, step: int) -> None:
    """Open a directory only to rewind it. Its rows may well end before that step."""
    quiet = settings._replace(
        config=None, console=False, monitor=False, trace=False, provenance=False, mark=None
    )._replace(resume_step=step, rank=None, notify=())
    run = OpenRun(quiet, directory, AttemptTracker(), None, lambda: None, is_departed=True)
    run.start_closing()
    run.closed.result()


def _needs_opening(shard: Path, step: int) -> bool:
    """Say whether the shard may have rows from `step` on, or has ended badly.

    One that ended badly needs a new attempt, or the run would keep its status for good.
    """
    if (manifest := read_manifest(shard)) is None:
        return False
    if (writer := last_logging_rank(shard)) and writer.shard != shard.name:
        return False  # Its number is not a rank's, but an actor's, for example.
    highest = (manifest.closed or {}).get("highest_step")
    statuses = [attempt["status"] for attempt in read_attempts(shard).values()]
    return highest is None or highest + 1 >= step or statuses[-1:] not in ([], ["finished"])
