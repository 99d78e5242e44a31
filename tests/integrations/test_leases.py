"""Where an adapter's rows go when its directory holds a run already."""

import pytest

from steptally import EventStorage, open_run, read_stats
from steptally.errors import ResumeError
from steptally.integrations._lease import Lease

from support.user_sinks import Steps


def train(directory, steps, *, resumes=False, **options):
    lease = Lease(directory, options)
    past = lease.read_past(lambda row: "loss" in row)
    if resumes:
        lease.go_on(past, steps[0])
    else:
        lease.begin(past)
    for step in steps:
        lease.storage.stream("samples").log({"at": step})
        lease.storage.log({"loss": float(resumes)}, step)
    lease.close()
    return lease.directory.name


def test_another_config_gets_a_directory_and_finds_it_again(run, warned):
    names = []
    for lr in (1, 2, 3, 2, 1):
        lease = Lease(run, {"config": {"lr": lr}})
        lease.storage.log({"lr": lr})
        lease.close()
        names.append(lease.directory.name)
    assert names == ["run", "run-2", "run-3", "run-2", "run"]
    assert read_stats(run.with_name("run-2"), "lr") == ([0, 1], [2, 2])
    assert len(warned) == 2 and "run-2, since" in warned[0] and "(lr)" in warned[0]


def test_a_resume_goes_to_the_run_with_the_closest_config(run, warned):
    for lr in (1, 2, 3):
        train(run, [0, 1, 2], config={"lr": lr, "steps": 3})
    assert train(run, [2, 3], resumes=True, config={"lr": 2, "steps": 4}) == "run-2"
    assert read_stats(run.with_name("run-2"), "loss") == ([0, 1, 2, 3], [0, 0, 1, 1])
    assert open_run(run.with_name("run-2")).stream("samples").series("at")[1] == [0, 1, 2, 3]
    for other in (run, run.with_name("run-3")):
        assert read_stats(other, "loss") == ([0, 1, 2], [0, 0, 0])


def test_a_users_own_numbered_run_is_left_alone(run, warned):
    train(run, [0, 1])
    train(own := run.with_name("run-2"), [0, 1])
    assert train(run, [1], resumes=True) == "run"
    assert train(run, [0]) == "run-3"
    assert read_stats(own, "loss") == ([0, 1], [0, 0])


def test_the_ranks_of_a_job_move_to_one_directory(run, warned):
    names = [train(run, [0], config={"lr": lr}, shard=rank) for lr in (1, 2) for rank in (0, 1)]
    assert names == ["run", "run", "run-2", "run-2"]


def test_sparse_rows_or_none_are_no_gap(run):
    for steps in ([70], [500]):
        train(run, steps, resumes=True)
    assert read_stats(run, "loss")[0] == [70, 500]


@pytest.mark.parametrize(("resume", "steps"), [(True, [0, 1, 2, 1]), (0, [1])])
@pytest.mark.parametrize("resumes", [False, True])
def test_the_users_resume_overrides_the_trainers(run, resume, steps, resumes):
    train(run, [0, 1, 2])
    train(run, [1], resumes=resumes, resume=resume)
    assert [row["iter"] for row in open_run(run).rows()] == steps


def test_a_resume_of_the_users_that_is_unclear_is_refused(run):
    with EventStorage(run) as storage:
        storage.stream("samples").log({"a": 1}, step=9)
    with pytest.raises(ResumeError, match="samples"):
        Lease(run, {"resume": 5})
    assert list(run.parent.iterdir()) == [run]


def test_a_sink_that_cannot_be_rewound_does_not_stop_a_trainer(run, warned):
    for steps, resumes in (([0, 1, 2], False), ([1], True)):
        train(run, steps, resumes=resumes, sinks=["jsonl", Steps("steps.txt")])
    assert [row["iter"] for row in open_run(run).rows()] == [0, 1, 2, 1]
    assert len(warned) == 1 and "scan()" in warned[0]


def resume(directory, step, **options):
    lease = Lease(directory, options)
    lease.follow(lambda row: "loss" in row, step)
    lease.close()
    return lease.directory.name


@pytest.mark.parametrize(("step", "name"), [(2, "run-2"), (4, "run-2"), (8, "run")])
def test_a_resume_passes_over_a_run_that_ended_before_its_checkpoint(run, warned, step, name):
    train(run, range(10))
    train(run, range(2))
    assert resume(run, step) == name


def test_a_run_that_may_have_lost_rows_or_has_a_closer_config_is_not_passed_over(run, warned):
    train(run, range(10), config={"lr": 1})
    train(run, range(2), config={"lr": 2})
    assert resume(run, 8, config={"lr": 2}) == "run-2"
    crashed = Lease(run, {"config": {"lr": 1}})
    crashed.follow(lambda row: "loss" in row, 0)
    crashed.close_by(MemoryError())
    assert open_run(crashed.directory).status == "failed"
    assert resume(run, 8, config={"lr": 1}) == "run-3"
    assert read_stats(run, "loss")[0] == list(range(10))


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt(), MemoryError()])
def test_a_false_start_does_not_take_a_crashed_runs_resume(run, warned, ending):
    for steps, error in ((range(6), MemoryError()), ((), ending)):
        lease = Lease(run, {})
        lease.follow(lambda row: "loss" in row, 0)
        for step in steps:
            lease.storage.log({"loss": 1.0}, step)
        lease.close_by(error)
    assert (lease.directory.name, resume(run, 4)) == ("run-2", "run")


def test_a_rank_that_ran_no_baseline_resumes_with_the_others(run, warned):
    for rank in (0, 1):
        train(run, range(6), shard=rank)
    assert resume(run, 0, shard=0) == "run-2"
    assert [resume(run, 4, shard=rank) for rank in (0, 1)] == ["run", "run"]
