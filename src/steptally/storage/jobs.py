"""What a directory's record says of the ranks that have written it. Everything here blocks."""

from steptally.errors import StorageBusyError
from steptally.schema.attempts import Attempt, read_attempts
from steptally.schema.manifest import Readable
from steptally.schema.pulse import read_pulse
from steptally.storage.ranks import Rank


def refuse_late_rank(directory: Readable, own: Rank) -> None:
    """Refuse a directory that has the rows of another rank of this job, though it has let go."""
    other = last_logging_rank(directory)
    if other and other.shard != own.shard and other._replace(shard=own.shard) == own:
        raise StorageBusyError(
            f"{directory} is written by {other.shard} of this job, and this is {own.shard}. "
            'Nothing was changed; give each process its own subdirectory with shard="auto", or log '
            "on one rank only."
        )


def last_logging_rank(directory: Readable) -> Rank | None:
    logging, _ = _split_attempts(directory)
    match logging[-1].get("rank") if logging else None:
        case {"shard": str(shard), "job_size": int(size), "job": str() | None as job}:
            return Rank(shard, size, job)
    return None


def has_sat_out(directory: Readable) -> bool:
    """Say whether no row was logged here at the last open, as when the job had fewer ranks."""
    logging, idle = _split_attempts(directory)
    return bool(idle) or not logging


def _split_attempts(directory: Readable) -> tuple[list[Attempt], list[Attempt]]:
    """Return the attempts that began before the last row, and those that came after it."""
    attempts, pulse = list(read_attempts(directory).values()), read_pulse(directory)
    last_row_time = (pulse and pulse.last_row_time) or 0.0
    count = sum((attempt["started"] or 0.0) <= last_row_time for attempt in attempts)
    return attempts[:count], attempts[count:]
