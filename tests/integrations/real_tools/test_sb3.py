import numpy as np
import pytest
import torch
from integrations.pages import board, hparams, run_examples, shown
from matplotlib.figure import Figure
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import logger as sb3
from stable_baselines3.common.callbacks import CheckpointCallback

from steptally import open_run, read_stats
from steptally.integrations.sb3 import SteptallyOutputFormat

from support import csv_rows, json_rows, logged

CHARTS_ONLY = ("stdout", "log", "json", "csv")


def test_it_logs_what_sb3s_own_format_does(run, tmp_path):
    theirs = sb3.JSONOutputFormat(str(tmp_path / "progress.json"))
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=32, n_epochs=1, seed=0)
    model.set_logger(sb3.Logger(None, [ours := SteptallyOutputFormat(run), theirs]))
    model.learn(64)
    ours.close()
    model.learn(32, reset_num_timesteps=False)
    model.save(tmp_path / "model")
    model.logger.close()

    rows = logged(run)
    assert [row.pop("iter") for row in rows] == [32, 64, 96]
    assert rows == [pytest.approx(row, rel=0) for row in json_rows(tmp_path, "progress.json")]
    counts, panels, compared = shown(run)
    assert (counts["train/loss"], compared["metrics"]["train/loss"]["goal"]) == ([2], "min")
    assert "train/entropy_loss" in panels and not [p for p in panels if p.startswith("time/")]


def small(algorithm):
    options = {"n_steps": 32, "n_epochs": 1} if algorithm is PPO else {"buffer_size": 200}
    return algorithm("MlpPolicy", "CartPole-v1", batch_size=32, seed=0, **options)


@pytest.mark.parametrize("same_logger", [False, True])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_loaded_model_goes_on_from_its_own_step(run, tmp_path, algorithm, same_logger):
    first = small(algorithm)
    first.set_logger(sb3.Logger(None, [SteptallyOutputFormat(run)]))
    first.learn(160, CheckpointCallback(64, tmp_path), log_interval=1)
    first.logger.close()
    kept = [row for row in logged(run) if row["iter"] <= 64]

    theirs = sb3.JSONOutputFormat(str(tmp_path / "progress.json"))
    ours = first.logger.output_formats[0] if same_logger else SteptallyOutputFormat(run)
    model = algorithm.load(tmp_path / "rl_model_64_steps.zip", first.get_env())
    model.set_logger(sb3.Logger(None, [ours, theirs]))
    model.learn(96, reset_num_timesteps=False, log_interval=1)
    model.logger.close()

    later = [row["time/total_timesteps"] for row in json_rows(tmp_path, "progress.json")]
    assert kept and later and logged(run)[: len(kept)] == kept
    assert [row["iter"] for row in logged(run)[len(kept) :]] == later


def test_a_new_model_leaves_an_earlier_run_alone(run, tmp_path, warned):
    for total in (64, 32):
        (model := small(PPO)).set_logger(sb3.Logger(None, [SteptallyOutputFormat(run)]))
        model.learn(total).logger.close()
    assert [row["iter"] for row in logged(run)] == [32, 64]
    assert [row["iter"] for row in logged(tmp_path / "run-2")] == [32] and len(warned) == 1


def test_every_kind_of_value(run, warned):
    logger = sb3.Logger(None, [SteptallyOutputFormat(run)])
    for step in (1, 2):
        logger.record("one", np.array([0.5]))
        logger.record("many", np.arange(2))
        logger.record("iter", range(2))
        logger.record("hidden", 1, exclude="steptally")
        logger.record("nowhere", 1, exclude=(*CHARTS_ONLY, "tensorboard"))
        for key, value in {
            "spread": torch.randn(9),
            "note": "hello",
            "image": sb3.Image(torch.rand(4, 5, 3), "HWC"),
            "figure": sb3.Figure(Figure((1, 1)), close=True),
            "hparams": sb3.HParam({"gamma": 0.5}, {"one": 0}),
            "video": sb3.Video(torch.rand(1, 2, 3, 4, 4), fps=1),
            "flat": sb3.Image(torch.rand(4), "HWC"),
        }.items():
            logger.record(key, value, exclude=CHARTS_ONLY)
        logger.dump(step)
    logger.close()

    assert logged(run)[-1] == {"iter": 2, "one": 0.5, "many": [0, 1], "iter_": "range(0, 2)"}
    tags = board(run).Tags()
    assert (tags["histograms"], tags["images"]) == (
        ["spread", "many"],
        ["image", "figure", "video"],
    )
    assert hparams(run) == open_run(run).config == {"gamma": 0.5}
    assert [text.split("'")[1] for text in warned] == ["flat", "iter_"]


def test_tensorboard_gets_what_sb3s_own_format_gives_it(run, tmp_path):
    formats = [SteptallyOutputFormat(run), sb3.TensorBoardOutputFormat(str(tmp_path / "theirs"))]
    logger = sb3.Logger(None, formats)
    values = {"number": 0.5, "array": np.arange(3.0), "tensor": torch.ones(2), "text": "hello"}
    for key, value in values.items():
        logger.record(key, value)
        logger.record(f"not {key}", value, exclude="tensorboard")
    logger.dump(7)
    logger.close()

    ours, theirs = board(run), board(tmp_path / "theirs")
    assert ours.Tags() == theirs.Tags()
    (mine,), (original,) = ours.Histograms("array"), theirs.Histograms("array")
    for total in ("min", "max", "num", "sum", "sum_squares"):
        assert getattr(mine.histogram_value, total) == getattr(original.histogram_value, total)
    assert len(mine.histogram_value.bucket) == 30
    kept = {"number": 0.5, "array": [0, 1, 2], "tensor": [1, 1], "text": "hello"}
    assert logged(run) == [{"iter": 7} | kept | {f"not {key}": kept[key] for key in kept}]
    assert csv_rows(run)[0]["not number"] == "0.5"


def test_resume_rewinds_when_the_format_is_made(run):
    training, evaluation = (SteptallyOutputFormat(run, resume=0) for _ in range(2))
    training.write({"a": 1}, {}, 1)
    evaluation.write({"b": 1}, {}, 1)
    evaluation.close()
    assert read_stats(run, "a") == ([1], [1])


def test_a_logger_that_was_never_closed_does_not_block_the_next(run):
    for step in (1, 2):
        (writer := SteptallyOutputFormat(run)).write({"a": step}, {}, step)
    writer.close()
    assert read_stats(run, "a") == ([1, 2], [1, 2])


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("sb3.md")
