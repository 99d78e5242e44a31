"""Tune's loggers, called as Tune calls them. No cluster is started."""

import json

from ray.tune.search.variant_generator import format_vars

from steptally.integrations.ray import tune_callbacks


class Trial:
    trial_id, checkpoint = "only", None

    def __init__(self, path, config):
        self.local_path, self.config, self.evaluated_params = str(path), config, config

    def init_local_path(self):
        pass


def test_only_the_file_that_restores_a_trial_has_its_secrets(tmp_path):
    url = "postgres://me:made-up@db.invalid/x"
    trial = Trial(tmp_path, {"db": url, "lr": 1, "wandb": {"key": "made-up"}})
    tag = "0_" + format_vars({("db",): url, ("lr",): 1, ("wandb", "key"): "made-up"})
    result = {"loss": 0.5, "training_iteration": 1, "config": trial.config, "experiment_tag": tag}
    for name in ("progress.csv", "result.json"):
        (tmp_path / name).touch()  # Or they would be fetched from the experiment's storage.
    for callback in tune_callbacks():
        callback.log_trial_result(1, trial, result)
        callback.log_trial_end(trial)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files if b"made-up" in path.read_bytes()] == ["params.pkl"]
    stored = json.loads((tmp_path / "result.json").read_text())
    assert stored["experiment_tag"] == "0_db=***,lr=1,key=***"
