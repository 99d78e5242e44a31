"""Each way in docs/guides/switching.md gives the wandb layer to Ray's workers."""

import os
import subprocess
import sys
import tempfile

import pytest
from loopback import ray_cluster, require_isolation

from steptally import open_run

AS_WANDB = [sys.executable, "-m", "steptally", "as-wandb"]
HOOK = {"worker_process_setup_hook": "steptally.integrations.wandb.install"}
DRIVER = """
import ray, wandb

@ray.remote
class Trainer:
    def fit(self):
        with wandb.init(project="p", name="actor"):
            wandb.log({{"loss": 0.5}})

@ray.remote
def evaluate():
    from wandb.sdk.lib.runid import generate_id
    with wandb.init(project="p", name="task", id=generate_id()):
        wandb.log({{"loss": 0.5}})

ray.init(**{options!r})
ray.get(Trainer.remote().fit.remote())
ray.get(evaluate.remote())
"""


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """Runs the unchanged driver, and checks what its workers logged."""
    require_isolation()
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))

    def run(**options):
        subprocess.run(
            [*AS_WANDB, sys.executable, "-c", DRIVER.format(options=options)], check=True
        )
        for name in ("actor", "task"):
            assert open_run(tmp_path / "p" / name).series("loss") == ([0], [0.5])

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        monkeypatch.setenv("RAY_TMPDIR", root)
        yield run


def test_the_program_starts_the_cluster(drive):
    drive(address="local", num_cpus=2, include_dashboard=False)


def test_the_node_is_started_as_wandb(drive):
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
    start += ["--num-cpus=2", "--include-dashboard=false", "--port=6390"]
    options = {"env": os.environ | {"PYTHONUNBUFFERED": "1"}, "stdout": subprocess.PIPE}
    with subprocess.Popen([*AS_WANDB, *start], **options) as node:
        try:
            assert any(b"Ray runtime started" in line for line in node.stdout)
            drive(address="127.0.0.1:6390")
        finally:
            node.terminate()
            node.communicate()


def test_the_cluster_is_running_already(drive):
    with ray_cluster({"num_cpus": 2}) as cluster:
        drive(address=cluster.address, runtime_env=HOOK)
