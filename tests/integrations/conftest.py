import os

import pytest

from steptally.integrations import wandb


@pytest.fixture
def wandb_here(tmp_path, monkeypatch):
    """The wandb layer writes below `tmp_path`, whatever the environment says."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if "WANDB_" in name]:
        monkeypatch.delenv(name)
    yield
    wandb.teardown()
