import numpy as np
import pytest
import torch
from accelerate import Accelerator, PartialState
from integrations.pages import board, hparams, run_examples

from steptally import get_event_storage, open_run, read_stats
from steptally.integrations.accelerate import SteptallyTracker

from support import logged


def test_by_name_with_a_config_and_a_resume(tmp_path):
    for first in (0, 2):
        accelerator = Accelerator(log_with="steptally", project_dir=tmp_path)
        config = {"lr": 0.5, "hub_token": "made-up"}
        accelerator.init_trackers("run", config, {"steptally": {"resume": first}})
        for step in range(first, 4):
            accelerator.log({"loss": torch.tensor(first), "iter": step, "odd": {1}}, step=step)
        accelerator.end_training()
    run = open_run(tmp_path / "run")
    assert run.series("loss") == ([0, 1, 2, 3], [0, 0, 2, 2]) and run.status == "finished"
    assert run.config == hparams(run.path) == {"lr": 0.5, "hub_token": "***"}


def test_an_instance_its_images_and_its_storage(tmp_path, run, warned):
    accelerator = Accelerator(log_with=SteptallyTracker("run", tmp_path, config={"a": 1}))
    accelerator.init_trackers("unused", {"b": 2})
    accelerator.log({"loss": 1.0})
    images = {"bad": "text", "seen": np.zeros((2, 5, 6, 3), np.uint8)}
    accelerator.get_tracker("steptally").log_images(images, step=4)
    accelerator.get_tracker("steptally", unwrap=True).log({"loss": 2.0})
    accelerator.end_training()
    assert read_stats(run, "loss") == ([0, 1], [1, 2]) and open_run(run).config == {"a": 1, "b": 2}
    assert [(image.step, image.width) for image in board(run).Images("seen")] == [(4, 12)]
    assert len(warned) == 1 and "'bad'" in warned[0]


def train(top, steps, value, **config):
    accelerator = Accelerator(log_with="steptally", project_dir=top)
    accelerator.init_trackers("run", config or None)
    for step in steps:
        accelerator.log({"train": {"loss": value}}, step=step)
    accelerator.end_training()


@pytest.mark.parametrize("changes", [{}, {"resume_from_checkpoint": "step_2"}])
def test_a_script_that_resumes_has_each_step_once(tmp_path, run, warned, changes):
    train(tmp_path, range(4), 0, lr=0.1)
    train(tmp_path, range(2, 5), 1, lr=0.1, **changes)
    assert read_stats(run, "train/loss") == ([0, 1, 2, 3, 4], [0, 0, 1, 1, 1])
    assert len(warned) == len(changes)


@pytest.mark.parametrize(
    ("steps", "config"), [([0, 2], {}), ([3, 6], {}), ([2, 4], {"lr": 0.5}), ([None], {"lr": 0.5})]
)
def test_another_experiment_leaves_the_first_alone(tmp_path, run, warned, steps, config):
    train(tmp_path, [0, 2, 4], 0, lr=0.1)
    train(tmp_path, steps, 1, **config)
    assert read_stats(run, "train/loss") == ([0, 2, 4], [0, 0, 0])
    assert read_stats(tmp_path / "run-2", "train/loss")[1] == [1] * len(steps)
    assert open_run(tmp_path / "run-2").config == config and len(warned) == 1


@pytest.mark.parametrize("key", ["accuracy", "new"])
def test_a_later_evaluation_of_a_checkpoint_rewinds_nothing(tmp_path, run, key):
    training, evaluation = (SteptallyTracker("run", tmp_path) for _ in range(2))
    for step in range(9):
        training.log({"loss": 0} | ({} if step % 3 else {"accuracy": 0}), step)
    training.finish()
    evaluation.log({key: 1}, step=3)
    evaluation.finish()
    assert read_stats(run, "loss")[0] == list(range(9))
    assert logged(run)[-1] == {"iter": 3, key: 1}


def test_some_keys_of_a_usual_row_rewind_nothing(tmp_path, run):
    training, evaluation = (SteptallyTracker("run", tmp_path) for _ in range(2))
    for step in range(9):
        training.log({"loss": 0, "accuracy": 0}, step)
    training.finish()
    evaluation.log({"accuracy": 1}, step=3)
    evaluation.finish()
    assert read_stats(run, "loss")[0] == list(range(9))


@pytest.mark.parametrize("option", ["layout", "dataformats"])
def test_an_ambiguous_batch_of_images_takes_a_layout(tmp_path, run, option):
    tracker = SteptallyTracker("run", tmp_path)
    tracker.log_images({"seen": np.zeros((2, 3, 5, 3), np.uint8)}, 0, **{option: "NHWC"})
    tracker.finish()
    assert [(image.height, image.width) for image in board(run).Images("seen")] == [(3, 10)]


def test_a_storage_that_the_script_holds_stays_open(tmp_path, run):
    train(tmp_path, range(4), 0)
    storage = (tracker := SteptallyTracker("run", tmp_path)).tracker
    tracker.log({"train/loss": 1}, step=2)
    storage.log({"note": 1}, step=2)
    tracker.finish()
    assert read_stats(run, "note") == ([2], [1])


@pytest.mark.parametrize("ends", [True, False])
@pytest.mark.parametrize("by_name", [True, False])
def test_each_init_trackers_has_its_own_run(tmp_path, warned, by_name, ends):
    tracker = "steptally" if by_name else SteptallyTracker("fold", tmp_path)
    accelerator = Accelerator(log_with=tracker, project_dir=tmp_path)
    names = ["a", "b", "c"] if by_name else ["fold", "fold-2", "fold-3"]
    for fold, name in enumerate(names):
        accelerator.init_trackers(name, {"fold": fold})
        accelerator.log({"accuracy": fold}, step=0)
        accelerator.get_tracker("steptally", unwrap=True).summary["best"] = fold
        if ends:
            accelerator.end_training()
    accelerator.end_training()
    for fold, name in enumerate(names):
        run = open_run(tmp_path / name)
        assert (run.config, run.summary) == ({"fold": fold}, {"best": fold})
        assert (run.series("accuracy"), run.status) == (([0], [fold]), "finished")


def test_other_processes_write_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(PartialState, "is_main_process", False)
    tracker = SteptallyTracker("run", tmp_path)
    tracker.store_init_configuration({"lr": 1})
    tracker.log({"loss": 1.0})
    tracker.tracker.log({"loss": 1.0})
    assert tracker.tracker is get_event_storage()
    tracker.finish()
    assert list(tmp_path.iterdir()) == []


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("accelerate.md")


@pytest.mark.parametrize("config", [None, {"lr": 0.1}])
def test_a_failure_before_the_first_row_raises_an_alert(script, run, config):
    script(f"""
        from accelerate import Accelerator
        import steptally.integrations.accelerate

        Accelerator(log_with="steptally", project_dir=".").init_trackers("run", {config})
        raise MemoryError("the first batch")
    """).finish(1)
    (alert,) = open_run(run).alerts
    assert alert["text"].startswith("MemoryError: the first batch")


@pytest.mark.parametrize("first", [None, {"seed": 0}])
def test_a_late_config_leaves_the_earlier_runs_alone(tmp_path, warned, first):
    for lr in (1, 1, 2):
        accelerator = Accelerator(log_with="steptally", project_dir=tmp_path)
        accelerator.init_trackers("run", first)
        accelerator.get_tracker("steptally").store_init_configuration({"lr": lr})
        accelerator.log({"loss": 1.0}, step=0)
        accelerator.end_training()
    configs = [open_run(tmp_path / name).config for name in ("run", "run-2", "run-3")]
    assert configs == [{**(first or {}), "lr": lr} for lr in (1, 1, 2)]


def test_a_second_init_trackers_does_not_bring_back_a_run_that_was_moved(tmp_path, run):
    accelerator = Accelerator(log_with="steptally", project_dir=tmp_path)
    accelerator.init_trackers("run")
    accelerator.end_training()
    run.rename(tmp_path / "archived")
    accelerator.init_trackers("next")
    accelerator.end_training()
    assert not run.exists()


def test_a_new_run_opens_in_a_folder_that_is_there_already(tmp_path, run):
    run.mkdir()
    accelerator = Accelerator(log_with="steptally", project_dir=tmp_path)
    accelerator.init_trackers("run")
    assert open_run(run).status == "running"
    accelerator.end_training()
