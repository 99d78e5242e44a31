"""Which rank of a job this process is. Every launcher that steptally knows is in this file."""

import os
import re
import sys
from typing import NamedTuple

# The variables with the rank, the number of ranks and the job's id. A launcher may run inside a
# later one, as torchrun or mpirun does in a Slurm job, so the first that is set counts.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "SLURM_JOB_ID"),
    ("PMI_RANK", "PMI_SIZE", "SLURM_JOB_ID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_JOB_ID"),
)
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)
_NUMBERED_SHARD = r"rank(0|[1-9][0-9]*)"
_SHARD_ON_A_NODE = r"node[0-9]+-rank[0-9]+-of([0-9]+)"


class Rank(NamedTuple):
    shard: str  # What `shard="auto"` gives it.
    job_size: int | None
    job: str | None = None

    def has_place_for(self, shard: str) -> bool:
        """Say whether that shard may be of this job. One that is no rank's always may."""
        if self.job_size is None:
            return True
        if on_a_node := re.fullmatch(_SHARD_ON_A_NODE, shard):
            return int(on_a_node[1]) == self.job_size
        return (number_of(shard) or 0) < self.job_size


def number_of(shard: str) -> int | None:
    return int(found[1]) if (found := re.fullmatch(_NUMBERED_SHARD, shard)) else None


def is_a_later_ranks(shard: str | None) -> bool:
    """Say whether it is the shard of a rank other than the first, which a job may do without."""
    return shard is not None and bool(number_of(shard) or re.fullmatch(_SHARD_ON_A_NODE, shard))


def find_rank() -> Rank | None:
    """Return None if no launcher has started this process. Raise ValueError for a bad variable."""
    names = next((each for each in _LAUNCHERS if _is_set(each[0])), None)
    rank = None
    if names:
        rank = Rank(f"rank{_number(names[0])}", _size(names[1]), os.environ.get(names[2]))
    if rank and names == _LAUNCHERS[0]:
        return rank
    # Lightning and torch.multiprocessing start further ranks from inside one task of a scheduler.
    inner = _lightnings_rank() or _process_groups_rank()
    if inner is None or rank is None:
        return inner or rank
    has_more_ranks = (inner.job_size or 0) > (rank.job_size or 1)
    return inner if has_more_ranks or rank.shard == "rank0" != inner.shard else rank


def is_daemon() -> bool:
    """Say whether its parent ends this process with a signal, as a pool does with its workers."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and module.current_process().daemon)


def is_first_on_machine() -> bool:
    """Say whether no launcher has given another process of this machine a lower rank."""
    return next((os.environ[name] for name in _LOCAL_RANKS if _is_set(name)), "0") == "0"


def _lightnings_rank() -> Rank | None:
    """Lightning gives the rank on the node, and need not say how many ranks a node has."""
    if not (_is_set("LOCAL_RANK") and (size := _size("WORLD_SIZE"))):
        return None
    node = _number("NODE_RANK") if _is_set("NODE_RANK") else 0
    local, node_size = _number("LOCAL_RANK"), _size("LOCAL_WORLD_SIZE")
    if node and node_size is None:
        return Rank(f"node{node}-rank{local}-of{size}", size)
    return Rank(f"rank{node * (node_size or 0) + local}", size)


def _process_groups_rank() -> Rank | None:
    torch = sys.modules.get("torch.distributed")
    if torch is None or not getattr(torch, "is_initialized", bool)():
        return None
    return Rank(f"rank{torch.get_rank()}", torch.get_world_size())


def _is_set(variable: str) -> bool:
    """Scripts use -1 for a process that is not part of a job."""
    return os.environ.get(variable, "") not in ("", "-1")


def _number(variable: str) -> int:
    if not (text := os.environ[variable]).isdecimal():
        raise ValueError(f'shard="auto" needs a number in {variable}, not {text!r}')
    return int(text)


def _size(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return (int(text) or None) if text.isdecimal() else None
