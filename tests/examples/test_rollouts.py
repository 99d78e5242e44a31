"""The rollout example, and the commands that it suggests."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

from steptally import open_run

from support import TESTS


@pytest.mark.slow
def test_its_numbers_agree_with_its_rollouts_and_its_trace(tmp_path):
    def call(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    for command in call(TESTS.parent / "examples/rollouts.py").splitlines()[1:]:
        call("-m", *shlex.split(command, comments=True))
    run = open_run(tmp_path / "runs/rollouts")
    rewards = np.reshape(run.stream("rollouts").series("reward")[1], (10, 20))
    assert run.series("reward/mean") == (list(range(10)), pytest.approx(rewards.mean(axis=1)))
    seconds = [s["duration"] for s in run.stream("_trace").rows() if s["key"] == "rollout_seconds"]
    latencies = np.quantile(np.reshape(seconds, (10, 20)), 0.99, axis=1)
    assert run.series("rollout_seconds/p99")[1] == latencies.tolist()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == 600
    assert len({span["tid"] for span in spans}) <= 8
