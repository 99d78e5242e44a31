"""Unchanged RL programs under `steptally as-wandb`. The real wandb is not installed."""

import json
import signal
import sys

import pytest

from steptally import open_run, open_runs

AS_WANDB = [sys.executable, "-m", "steptally", "as-wandb"]
LOCAL = {
    "WANDB_MODE": "offline",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

GRPO = """
    import json, os, signal, sys
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    is_resumed = sys.argv[1] == "resumed"
    words = ["<pad>", "<end>", *"abcdefghijklmn"]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    shape = GPT2Config(
        vocab_size=len(words), n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1
    )

    def length(prompts, completions, trainer_state, **others):
        with open(f"{sys.argv[1]}.jsonl", "a") as truth:
            for prompt, text in zip(prompts, completions):
                print(json.dumps([trainer_state.global_step + 1, prompt, text]), file=truth)
        return [float(len(text)) for text in completions]

    class Kill(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 4 and not is_resumed:
                os.kill(os.getpid(), signal.SIGKILL)

    arguments = GRPOConfig(
        "out", report_to="wandb", log_completions=True, max_steps=4, save_steps=2, logging_steps=1,
        per_device_train_batch_size=4, num_generations=2, max_completion_length=6, use_cpu=True,
        bf16=False, gradient_checkpointing=False,
    )
    GRPOTrainer(
        GPT2LMHeadModel(shape), length, args=arguments, processing_class=tokenizer,
        train_dataset=Dataset.from_dict({"prompt": words[2:]}), callbacks=[Kill],
    ).train(resume_from_checkpoint=is_resumed)
"""


@pytest.fixture
def ran(script):
    def run(code, *arguments, status=0, **environment):
        return script(code, *arguments, prefix=AS_WANDB, env=LOCAL | environment).finish(status)

    return run


def test_trl_killed_and_resumed_stores_each_completion_once(ran, tmp_path):
    def generated(attempt):
        return list(map(json.loads, (tmp_path / f"{attempt}.jsonl").read_text().splitlines()))

    ran(GRPO, "killed", status=-signal.SIGKILL, WANDB_RUN_ID="grpo", WANDB_RESUME="allow")
    ran(GRPO, "resumed", WANDB_RUN_ID="grpo", WANDB_RESUME="allow")

    (run,) = open_runs(tmp_path / "runs")
    expected = [row for row in generated("killed") if row[0] <= 2] + generated("resumed")
    rows = list(run.stream("completions").rows())
    assert [[row["step"], row["prompt"], row["completion"]] for row in rows] == expected
    assert [row[0] for row in expected] == sorted([1, 2, 3, 4] * 4)
    trainer_steps = dict(zip(*run.series("train/global_step"), strict=True))
    assert [trainer_steps[step] for step in run.series("train/reward")[0]] == [1, 2, 3, 4]
    for row in rows:
        last_before = max(step for step in trainer_steps if step <= row["_root_iter"])
        assert trainer_steps[last_before] == row["step"]


def test_sb3s_wandb_callback(ran, tmp_path):
    out, _ = ran("""
        import wandb
        from stable_baselines3 import PPO
        from wandb.integration.sb3 import WandbCallback

        run = wandb.init(project="sb3", name="ppo", config={"env": "CartPole-v1"},
                         sync_tensorboard=True, monitor_gym=True, save_code=True)
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=32, n_epochs=1, seed=0,
                    tensorboard_log=f"boards/{run.id}")
        model.learn(96, WandbCallback(gradient_save_freq=1, model_save_path=f"models/{run.id}"))
        print(run.dir)
        run.finish()
        assert PPO.load(f"{run.dir}/model.zip").num_timesteps == 96
    """)
    run = open_run(tmp_path / "runs/sb3/ppo")
    (board,) = (tmp_path / "boards").glob("*/PPO_1")
    for key in ("rollout/ep_rew_mean", "train/loss"):
        (steps, values), theirs = run.series(key), open_run(board).series(key)
        assert steps and (steps, values) == (theirs[0], pytest.approx(theirs[1]))
    assert (run.config["env"], run.config["algo"], run.config["n_steps"]) == (
        "CartPole-v1",
        "PPO",
        32,
    )
    assert (tmp_path / out.strip()).is_relative_to(run.path) and run.status == "finished"


def test_lightnings_wandb_logger_under_ddp_spawn(ran, tmp_path):
    ran("""
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning.pytorch.loggers import WandbLogger

        class Model(BoringModel):
            def on_train_batch_end(self, outputs, batch, index):
                self.log("index", float(index + 10 * self.global_rank))

        if __name__ == "__main__":
            logger = WandbLogger(project="p", name="spawn", save_dir="runs")
            logger.experiment.config["lr"] = 0.1
            lightning.Trainer(
                logger=logger, strategy="ddp_spawn", accelerator="cpu", devices=2, max_steps=3,
                log_every_n_steps=1, limit_val_batches=0, enable_checkpointing=False,
            ).fit(Model())
            logger.log_metrics({"late": 1})
    """)
    (run,) = open_runs(tmp_path / "runs")
    assert run.series("index") == ([0, 1, 2], [0, 1, 2])
    assert run.series("late") == ([3], [1])
    assert (run.config, run.status) == ({"lr": 0.1}, "finished")
