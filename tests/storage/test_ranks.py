"""Finding a job's ranks, and resuming it with as many, fewer or more."""

import os
import re

import pytest

from steptally import EventStorage, StorageBusyError, open_run

from support import contents, series, without_kill_alerts

# Resuming by step, as in docs/guides/several-gpus.md. Every rank is killed after its last step.
RANK = """
    import os, signal, sys
    from steptally import EventStorage

    first, end = map(int, sys.argv[1:])
    with EventStorage("run", shard="auto", resume=first) as storage:
        for step in range(first, end):
            storage.observe("reward", [first] * (1 + int(os.environ["RANK"])))
            storage.count("tokens", 10)
            storage.stream("episodes").log({"attempt": first})
            storage.log({"attempt": first}, step=step)
        storage.flush_sync()
        os.kill(os.getpid(), signal.SIGKILL)
"""


def attempt(script, ranks, first, end):
    environments = [{"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
    for rank in [script(RANK, first, end, env=env) for env in environments]:
        assert without_kill_alerts(rank.finish(status=-9)) == ("", "")


@pytest.mark.slow
def test_fewer_ranks_and_then_more_leave_one_history(script, run):
    attempt(script, 4, 0, 8)
    attempt(script, 2, 5, 9)
    attempt(script, 3, 7, 10)
    attempts, ranks = [0] * 5 + [5] * 2 + [7] * 3, [4] * 5 + [2] * 2 + [3] * 3
    found, steps = open_run(run), list(range(10))
    assert found.series("reward/mean", reduce="auto") == (steps, attempts)
    assert found.series("reward/count", reduce="auto")[1] == [n * (n + 1) / 2 for n in ranks]
    assert found.series("tokens/total", reduce="auto")[1] == [
        10 * sum(ranks[: step + 1]) for step in steps
    ]
    for rank in range(4):
        expected = [(step, attempts[step]) for step in steps if rank < ranks[step]]
        assert series(run / f"rank{rank}", "attempt") == expected
        episodes = series(run / f"rank{rank}/episodes", "attempt")
        assert episodes == list(enumerate(value for _, value in expected))


def fill(run, shards, step_given=False):
    """Return the first shard's mark after step 2."""
    for shard in reversed(shards):
        with EventStorage(run, shard=shard) as storage:
            for step in range(5):
                storage.log({"n": step}, step if step_given else None)
                if step == 2:
                    mark = storage.checkpoint_sync()
    return mark


@pytest.fixture
def be(monkeypatch):
    """Makes this process one of a job, with these variables and no others of a launcher."""

    def set_variables(**variables):
        for name in os.environ.copy():
            if re.search("RANK|SIZE$|^SLURM|^TORCHELASTIC|^PMI", name):
                monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    set_variables()
    return set_variables


@pytest.mark.parametrize(
    ("variables", "shard"),
    [
        ({}, "rank0"),
        ({"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "SLURM_PROCID": 1}, "rank5"),
        ({"SLURM_PROCID": 3, "SLURM_NTASKS": 4}, "rank3"),
        ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4, "SLURM_PROCID": 0}, "rank2"),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "LOCAL_RANK": 2, "WORLD_SIZE": 4}, "rank2"),
        ({"SLURM_PROCID": 6, "SLURM_NTASKS": 8, "LOCAL_RANK": 2, "WORLD_SIZE": 8}, "rank6"),
        ({"RANK": -1, "LOCAL_RANK": -1, "WORLD_SIZE": 1}, "rank0"),
        ({"MV2_COMM_WORLD_RANK": 2}, "rank2"),
        ({"PMI_RANK": 6, "PMI_SIZE": 8}, "rank6"),
        ({"LOCAL_RANK": 1, "NODE_RANK": 0, "WORLD_SIZE": 2}, "rank1"),
        ({"LOCAL_RANK": 1, "WORLD_SIZE": 2, "SLURM_PROCID": 0, "SLURM_NTASKS": 1}, "rank1"),
        ({"LOCAL_RANK": 1, "NODE_RANK": 1, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}, "rank5"),
        ({"LOCAL_RANK": 1, "NODE_RANK": 1, "WORLD_SIZE": 8}, "node1-rank1-of8"),
    ],
)
def test_each_launchers_rank_is_found(run, be, variables, shard):
    be(**variables)
    with EventStorage(run, shard="auto") as storage:
        assert storage.output_dir == run / shard


@pytest.mark.parametrize(
    ("rank", "size"), [("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
)
@pytest.mark.parametrize("resume", [None, True, 0])
def test_a_late_rank_without_a_shard_is_refused(run, be, rank, size, resume):
    be(**{rank: 0, size: 2})
    fill(run, [None])
    before = contents(run)
    be(**{rank: 1, size: 2})
    with pytest.raises(StorageBusyError, match=r'rank0 of this job.*shard="auto"'):
        EventStorage(run, resume=resume).open()
    assert contents(run) == before


def test_any_one_rank_may_be_the_one_that_logs(run, be):
    be(RANK=3, WORLD_SIZE=4)
    fill(run, [None, None])
    be()
    fill(run, [None])
    assert len(series(run, "n")) == 15


@pytest.mark.parametrize("step_given", [False, True])
@pytest.mark.parametrize("shard", ["auto", 0])
def test_the_first_ranks_mark_says_how_far(run, be, step_given, shard):
    for rank in (10, 1, 0):
        be(SLURM_PROCID=rank, SLURM_NTASKS=11)
        mark = fill(run, [rank], step_given)
    be(SLURM_PROCID=0, SLURM_NTASKS=1)
    EventStorage(run, shard=shard, resume=mark).open().close()
    assert open_run(run).series("n", reduce="sum") == ([0, 1, 2], [0, 3, 6])


def test_a_shard_does_not_take_anothers_mark(run):
    mark = fill(run, [0])
    with pytest.raises(ValueError, match="from the shard rank0"):
        EventStorage(run, shard=1, resume=mark).open()
    assert not (run / "rank1").exists()


def test_the_numbered_shards_of_one_ranks_actors_are_not_departed(run, be):
    be(SLURM_PROCID=0, SLURM_NTASKS=1)
    fill(run, [0, 1, 2])
    EventStorage(run, shard=0, resume=2).open().close()
    assert [len(series(run / f"rank{n}", "n")) for n in range(3)] == [2, 5, 5]


def test_nothing_else_is_rewound(run, be, warned):
    fill(run, [0, 1, "evaluator", "rank01"])
    (run / "rank7").mkdir()
    before = [contents(run / name) for name in ("evaluator", "rank01", "rank7")]
    EventStorage(run, shard=0, resume=0).open().close()
    be(SLURM_PROCID=0, SLURM_NTASKS=1)
    EventStorage(run, shard="auto").open().close()
    be()
    with EventStorage(run, shard=1), EventStorage(run, shard="auto", resume=0):
        assert len(series(run / "rank1", "n")) == 5
    assert [contents(run / name) for name in ("evaluator", "rank01", "rank7")] == before
    (warning,) = warned
    assert "rank1 belongs to no rank of this job" in warning


def test_a_departed_ranks_failure_is_not_the_resumed_runs(run, be):
    with pytest.raises(MemoryError), EventStorage(run, shard=1) as storage:
        storage.log({"n": 0}, step=0)
        raise MemoryError
    with EventStorage(run, shard="auto", resume=1):
        assert open_run(run).status == "running"
    assert open_run(run).status == "finished"
