"""Frameworks look for wandb before they import it. Under `steptally as-wandb` they find it."""

import sys

import pytest

from steptally import open_runs

PROGRAMS = {
    "transformers": """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
        arguments = TrainingArguments("out", report_to="wandb", use_cpu=True)
        Trainer(model, arguments, eval_dataset=data).evaluate()
    """,
    "accelerate": """
        from accelerate import Accelerator

        accelerator = Accelerator(log_with="wandb", cpu=True)
        accelerator.init_trackers("p")
        accelerator.log({"eval/loss": 0.5})
        accelerator.end_training()
    """,
    "lightning": """
        from lightning.pytorch.loggers import WandbLogger

        WandbLogger(project="p").log_metrics({"eval/loss": 0.5})
    """,
}


@pytest.mark.parametrize("framework", PROGRAMS)
def test_an_unchanged_program_logs_to_a_run(script, tmp_path, framework):
    as_wandb = [sys.executable, "-m", "steptally", "as-wandb"]
    script(PROGRAMS[framework], prefix=as_wandb, env={"HF_HUB_OFFLINE": "1"}).finish()
    (run,) = open_runs(tmp_path)
    assert len(run.series("eval/loss")[1]) == 1
