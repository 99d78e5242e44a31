import numpy as np
import torch
from accelerate import Accelerator, PartialState
from adapters.pages import board, hparams, run_examples

from steptally import open_run, read_stats
from steptally.integrations.accelerate import SteptallyTracker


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


def test_other_processes_write_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(PartialState, "is_main_process", False)
    tracker = SteptallyTracker("run", tmp_path)
    tracker.store_init_configuration({"lr": 1})
    tracker.log({"loss": 1.0})
    tracker.tracker.log({"loss": 1.0})
    tracker.finish()
    assert list(tmp_path.iterdir()) == []


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("accelerate.md")
