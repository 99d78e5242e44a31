"""Many processes write one run of the wandb layer, each a shard."""

import pickle
import shutil

import pytest

from steptally import open_run, open_runs, read_stats
from steptally.integrations import wandb

from support import wait_until

pytestmark = [pytest.mark.usefixtures("wandb_here"), pytest.mark.slow]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_log_to_their_parents_run(script, method):
    _, err = script(f"""
        import multiprocessing
        from steptally.integrations import wandb

        def work(run, score):
            assert run.config.lr == 1 and run.summary["loss"] == 5
            run.log({{"score": score, "t": wandb.Table(["score"], [[score]])}})
            run.summary["who"] = score
            run.config.update({{"seed": score}}, allow_val_change=True)
            run.log_artifact(__file__, "code")
            run.save(__file__)

        if __name__ == "__main__":
            run = wandb.init(id="a", config={{"lr": 1}})
            wandb.define_metric("score", summary="max")
            wandb.log({{"loss": 5, "score": 0}})
            context = multiprocessing.get_context("{method}")
            for score in (2, 1):
                child = context.Process(target=work, args=[run, score])
                child.start()
                child.join()
                assert child.exitcode == 0
            assert dict(run.summary) == {{"loss": 5, "score": {{"max": 2}}, "who": 1}}
            assert run.use_artifact("code").version == "v1"
            wandb.log({{"loss": 4}})
    """).finish()
    (run,) = open_runs("runs")
    assert (run.shards, run.status, err) == (["process1"], "finished", "")
    assert run.series("score") == ([0, 1, 2], [0, 2, 1])
    assert run.series("loss") == ([0, 3], [5, 4])
    assert run.stream("t").series("score")[1] == [2, 1]
    assert run.summary == {"loss": 4, "score": {"max": 2}, "who": 1}
    assert run.config == {"lr": 1, "seed": 1} and len(list(run.path.glob("files/*/*.py"))) == 1

    with wandb.init(id="a", resume="must") as resumed:
        assert resumed.step == 4
    with wandb.init(resume_from="a?_step=1") as rewound:
        assert (rewound.step, rewound.summary["who"], rewound.use_artifact("code").version) == (
            2,
            2,
            "v0",
        )
    assert run.series("score")[1] == [0, 2] and run.stream("t").series("score")[1] == [2]


def test_a_pools_workers_are_killed_and_the_run_is_finished(script):
    script("""
        import multiprocessing
        from steptally.integrations import wandb

        def work(number):
            wandb.log({"number": number}, step=number)

        wandb.init()
        wandb.log({"number": 0})
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range(1, 9))
    """).finish()
    (run,) = open_runs("runs")
    wait_until(lambda: len(run.series("number")[0]) == 9)
    assert sorted(zip(*run.series("number"), strict=True)) == [(n, n) for n in range(9)]
    assert run.status == "finished"
    assert run.alerts == []


@pytest.mark.parametrize(
    "options",
    [
        "",
        "resume='allow'",
        "settings=wandb.Settings(mode='shared', x_primary=rank == 2, x_label=str(rank))",
    ],
)
def test_processes_that_start_together_with_one_id(script, options):
    code = f"""
        import sys
        from steptally.integrations import wandb

        rank = int(sys.argv[1])
        wandb.init(id="a", name=f"rank{{rank}}", config={{f"of{{rank}}": 1}}, {options})
        wandb.define_metric(f"loss{{rank}}", summary="min")
        wandb.log({{f"loss{{rank}}": rank}})
        print(flush=True)
        input()
    """
    ranks = [script(code, rank) for rank in range(3)]
    for action in ("read_line", "tell", "finish"):
        for rank in ranks:
            getattr(rank, action)()
    (run,) = open_runs("runs")
    assert (run.shards, run.status) == (["process1", "process2"], "finished")
    assert run.config == {"of0": 1, "of1": 1, "of2": 1}
    assert run.summary == {f"loss{rank}": {"min": rank} for rank in range(3)}
    if "shared" in options:
        assert [row.get("_shard") for row in run.rows() if "loss2" in row] == [None]


def test_a_shared_run_is_joined_after_its_end_too():
    for _ in range(2):
        with wandb.init(id="a", mode="shared") as run:
            wandb.log({"loss": 1})
    assert read_stats(run.dir, "loss")[0] == [0, 1]


def test_a_live_run_is_not_rewound_under_its_writer(warned):
    with wandb.init(id="a") as run:
        for _ in range(3):
            wandb.log({"loss": 1})
        wandb.init(resume_from="a?_step=0", reinit="create_new").finish()
    assert read_stats(run.dir, "loss")[0] == [0, 1, 2] and "rewinds nothing" in warned.pop()


def test_a_checkpoint_that_holds_a_run_changes_nothing_when_it_is_loaded(tmp_path):
    with wandb.init(name="a") as run:
        pickled = pickle.dumps(run)
        assert pickle.loads(pickled) is run
    loaded = pickle.loads(pickled)
    assert (loaded.name, open_run(run.dir).shards, wandb.run) == ("a", [], None)
    loaded.finish()
    shutil.rmtree(run.sync_dir)
    moved = pickle.loads(pickled)
    with pytest.raises(wandb.UsageError, match="is not there"):
        moved.log({"loss": 1})
    assert not (tmp_path / "runs/uncategorized/a").exists()


def test_workers_that_swap_shards_at_a_restart_repeat_no_step():
    joining = {"id": "a", "mode": "shared", "reinit": "create_new"}
    for roles in (["train", "rollout"], ["rollout", "train"]):
        with wandb.init(**joining) as run:
            workers = {role: wandb.init(**joining, settings={"x_primary": False}) for role in roles}
            for role in ("train", "train", "train", "rollout"):
                workers[role].log({role: 1})
            for worker in workers.values():
                worker.finish()
    assert open_run(run.dir).series("train", reduce="sum") == (list(range(6)), [1] * 6)
