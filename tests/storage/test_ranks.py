"""Resuming a job of several real processes, with as many ranks, fewer or more."""

import pytest

from steptally import EventStorage, open_run

from support import contents, series

# The recipe of docs/resuming.md. Every rank is killed after its last step.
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
            if step in (4, 6):  # The checkpoints.
                storage.iter = step + 1
        storage.flush_history()
        os.kill(os.getpid(), signal.SIGKILL)
"""


def attempt(script, ranks, first, end):
    environments = [{"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
    for rank in [script(RANK, first, end, env=env) for env in environments]:
        assert rank.finish(status=-9) == ("", "")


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
def alone(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "1")


@pytest.mark.parametrize("step_given", [False, True])
def test_the_first_ranks_mark_says_how_far(run, alone, step_given):
    mark = fill(run, [0, 1, 10], step_given)
    EventStorage(run, shard="auto", resume=mark).open().close()
    assert open_run(run).series("n", reduce="sum") == ([0, 1, 2], [0, 3, 6])


def test_nothing_else_is_rewound(run, alone, warned):
    fill(run, [0, 1, "evaluator", "rank01"])
    (run / "rank7").mkdir()
    before = [contents(run / name) for name in ("evaluator", "rank01", "rank7")]
    EventStorage(run, shard="auto").open().close()
    EventStorage(run, shard=0, resume=0).open().close()
    with EventStorage(run, shard=1), EventStorage(run, shard="auto", resume=0):
        assert len(series(run / "rank1", "n")) == 5
    assert [contents(run / name) for name in ("evaluator", "rank01", "rank7")] == before
    (warning,) = warned
    assert "rank1 belongs to no rank of this job" in warning


def test_a_departed_ranks_failure_is_not_the_resumed_runs(run, alone):
    with pytest.raises(MemoryError), EventStorage(run, shard=1) as storage:
        storage.log({"n": 0}, step=90)
        raise MemoryError
    with EventStorage(run, shard="auto", resume=100):
        assert open_run(run).status == "running"
    assert open_run(run).status == "finished"
