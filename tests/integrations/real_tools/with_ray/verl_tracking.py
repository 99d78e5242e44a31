"""verl's own loggers, in a Ray worker as verl runs them, on the wandb layer."""

import subprocess
import sys
import tempfile

from loopback import require_isolation

from steptally import open_run

DRIVER = """
import ray

@ray.remote
class TaskRunner:
    def run(self):
        from verl.utils.tracking import Tracking, ValidationGenerationsLogger

        config = {"trainer": {"total_epochs": 1}, "actor": {"lr": 1e-6}}
        tracking = Tracking("verl", "grpo", ["console", "wandb"], config)
        generations = ValidationGenerationsLogger("verl", "grpo")
        for step in range(5):
            if step % 2 == 0:
                generations.log(["wandb"], [("1+1", f"answer {step}", step / 4)], step)
                tracking.log({"val/score": step / 4}, step)
            if step:
                tracking.log({"actor/loss": 1 / step}, step)
        tracking.finish()

ray.init(address="local", num_cpus=1, include_dashboard=False)
ray.get(TaskRunner.remote().run.remote())
"""


def test_metrics_and_each_validation_sample_are_stored_once(tmp_path, monkeypatch):
    require_isolation()
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    # Not pytest's folder: the path of a socket in it would be too long.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        monkeypatch.setenv("RAY_TMPDIR", root)
        as_wandb = [sys.executable, "-m", "steptally", "as-wandb"]
        subprocess.run([*as_wandb, sys.executable, "-c", DRIVER], check=True)

    run = open_run(tmp_path / "verl" / "grpo")
    assert run.series("actor/loss") == ([1, 2, 3, 4], [1, 1 / 2, 1 / 3, 1 / 4])
    assert run.series("val/score") == ([0, 2, 4], [0, 0.5, 1])
    samples = [(row["_root_iter"], row["output_1"]) for row in run.stream("val/generations").rows()]
    assert samples == [(step, f"answer {step}") for step in (0, 2, 4)]
    assert (run.config["actor"], run.status) == ({"lr": 1e-6}, "finished")
