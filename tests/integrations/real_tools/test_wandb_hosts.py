"""The wandb layer under real frameworks, and under scripts in the shapes of well-known ones."""

import pytest
from integrations.pages import board, shown

from steptally import open_run, open_runs, read_stats

INSTALL = "from steptally.integrations import wandb; wandb.install()"


@pytest.fixture
def ran(script, tmp_path):
    def run(code, **environment):
        out, err = script(code, env={"HF_HUB_OFFLINE": "1", **environment}).finish()
        (directory,) = (tmp_path / "runs").glob("*/*/wandb.json")
        return open_run(directory.parent), out, err

    return run


def test_transformers(ran):
    run, out, err = ran(
        f"""
        {INSTALL}
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        data = [{{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}}] * 8
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
        arguments = TrainingArguments(
            "out", max_steps=6, logging_steps=2, report_to="wandb", run_name="a/b", use_cpu=True,
            hub_token="made-up",
        )
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
        trainer.evaluate(data)
        print([row["loss"] for row in trainer.state.log_history if "loss" in row])
        """,
        WANDB_LOG_MODEL="end",
        WANDB_WATCH="all",
    )
    assert str(run.series("train/loss")[1]) == out.splitlines()[-1]
    assert [row["train/global_step"] for row in run.rows() if "train/loss" in row] == [2, 4, 6]
    assert (run.status, run.path.parent.name, run.config["n_embd"]) == (
        "finished",
        "huggingface",
        8,
    )
    assert run.config["model/num_parameters"] > 0 and "made-up" not in str(run.config)
    assert {"train_runtime", "eval/loss"} <= set(run.summary)
    assert "SteptallyWarning" not in err
    assert len(list(run.path.glob("artifacts/model-*/v1/model.safetensors"))) == 1


def test_transformers_repeats_no_step_after_its_checkpoint(ran):
    run, _, _ = ran(
        f"""
        {INSTALL}
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        data = [{{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}}] * 8
        for checkpoint in (None, "out/checkpoint-2"):
            model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
            arguments = TrainingArguments(
                "out", max_steps=4, logging_steps=1, save_steps=2, report_to="wandb", use_cpu=True
            )
            Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=checkpoint)
            wandb.finish()
        """,
        WANDB_RUN_ID="a",
        WANDB_RESUME="allow",
    )
    assert [row["train/global_step"] for row in run.rows() if "train/loss" in row] == [1, 2, 3, 4]
    assert (run.series("train/loss")[0], run.config["n_embd"]) == ([0, 1, 2, 3], 8)


def test_watch(ran):
    run, _, err = ran(f"""
        {INSTALL}
        import torch

        wandb.init()
        wandb.watch(model := torch.nn.Linear(2, 1), log="all", log_freq=2)
        for step in range(6):
            if step == 4:
                torch.save(model, "whole.pt")
                wandb.unwatch(model)
            model(torch.full([2], 3.0)).backward()
            wandb.log({{"loss": 1}})
    """)
    assert run.series("gradients/weight/max") == ([1, 3], [3, 3]) and "Warning" not in err
    assert run.series("parameters/bias/max")[0] == [1, 3]


def test_accelerate(ran):
    run, _, err = ran(f"""
        {INSTALL}
        import numpy as np
        from accelerate import Accelerator

        accelerator = Accelerator(log_with="wandb")
        accelerator.init_trackers("p", {{"lr": 0.1}}, {{"wandb": {{"name": "n"}}}})
        accelerator.log({{"loss": 0.5}}, step=3)
        tracker = accelerator.get_tracker("wandb")
        tracker.log_images({{"seen": [np.zeros((5, 5, 3))]}}, step=3)
        tracker.log_table("t", ["a"], [[1]], step=3)
        accelerator.end_training()
    """)
    assert (run.series("loss"), run.config, run.streams) == (([3], [0.5]), {"lr": 0.1}, ["t"])
    assert run.series("seen/0")[0] == [3] and "SteptallyWarning" not in err


def test_lightning(ran):
    run, _, _ = ran(f"""
        {INSTALL}
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning.pytorch.loggers import WandbLogger

        class Model(BoringModel):
            def training_step(self, batch, index):
                self.log("index", float(index))
                return super().training_step(batch, index)

        logger = WandbLogger(project="p", save_dir="runs")
        logger.log_hyperparams({{"lr": 0.1}})
        lightning.Trainer(logger=logger, max_steps=3, log_every_n_steps=1).fit(Model())
    """)
    assert (run.series("index")[1], run.config, run.status) == ([0, 1, 2], {"lr": 0.1}, "finished")


def test_a_script_like_nanogpt(ran):
    """No steps, 0-d tensors, a key named `iter`, and no `finish`."""
    run, _, err = ran(f"""
        {INSTALL}
        import torch
        import wandb

        wandb.init(project="owt", name="gpt2", config={{"block_size": 8}})
        weight = torch.ones(2, requires_grad=True)
        for number in range(0, 30, 10):
            losses = (weight * number).bfloat16()
            wandb.log({{"iter": number, "val/loss": losses.mean(), "lr": 6e-4}})
    """)
    assert run.series("val/loss") == run.series("iter_") == ([0, 1, 2], [0, 10, 20])
    assert (run.status, run.summary["val/loss"]) == ("finished", 20) and "Warning" not in err


@pytest.mark.parametrize("package", ["torch.utils.tensorboard", "tensorboardX"])
def test_a_script_like_cleanrl(ran, tmp_path, package):
    """The class is imported first, and all metrics go through it."""
    run, _, err = ran(f"""
        import numpy as np, torch
        from {package} import SummaryWriter
        from steptally.integrations import wandb

        wandb.init(project="rl", entity=None, sync_tensorboard=True, config={{"seed": 1}},
                   name="CartPole-v1__ppo", monitor_gym=True, save_code=True)
        writer = SummaryWriter("boards/ppo")
        writer.add_hparams({{"seed": 1}}, {{"charts/return": 0}})
        writer.add_text("hyperparameters", "|seed|1|")
        for step in (128, 256):
            for reward in (0.1, step):  # Two environments end an episode at one step.
                writer.add_scalar("charts/return", np.array([reward]), step)
            writer.add_scalar(tag="losses/value", scalar_value=torch.tensor(0.5), global_step=step)
            writer.add_scalars("q", {{"low": 1, "high": 2}}, step)
            writer.add_histogram("actions", np.arange(4), step)
        with SummaryWriter("boards/eval") as other:
            other.add_scalar("charts/return", 7, 128)
        writer.close()
    """)
    assert run.series("charts/return") == ([128, 128, 256, 256], [0.1, 128, 0.1, 256])
    assert run.series("losses/value") == ([128, 256], [0.5, 0.5])
    assert (run.series("q/high")[1], run.series("eval/charts/return")) == ([2, 2], ([128], [7]))
    events = board(run.path)
    assert [point.step for point in events.CompressedHistograms("actions")] == [128, 256]
    assert len(events.Scalars("losses/value")) == 2 and events.Tensors(
        "hyperparameters/text_summary"
    )
    assert shown(run.path)[1] == ["charts/return"] and "SteptallyWarning" not in err
    assert read_stats(tmp_path / "boards/ppo", "losses/value")[0] == [128, 256]


@pytest.mark.parametrize("package", ["torch.utils.tensorboard", "tensorboardX"])
def test_a_synced_writers_folder_is_no_second_run(ran, tmp_path, package):
    ran(f"""
        from {package} import SummaryWriter
        from steptally.integrations import wandb

        early = SummaryWriter("runs/early")
        early.add_scalar("loss", 2, 0)
        early.close()
        wandb.init(project="rl", name="ppo", sync_tensorboard=True)
        for folder in ("runs/ppo", "runs/early"):
            with SummaryWriter(folder) as writer:
                writer.add_scalar("loss", 1, 1)
    """)
    moved = (tmp_path / "runs").rename(tmp_path / "moved")
    assert [run.path for run in open_runs(moved)] == [moved / "early", moved / "rl/ppo"]
    assert open_run(moved / "ppo").series("loss") == ([1], [1])
    (moved / "early").rename(tmp_path / "early")
    assert open_run(moved).path == moved / "rl/ppo"
