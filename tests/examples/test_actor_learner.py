"""The example, really killed twice and resumed, beside a run of it that was left alone."""

import csv
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from steptally import open_run, read_stats

EXAMPLE = Path(__file__).parents[2] / "examples" / "actor_learner.py"
ACTORS = 16
UPDATES = 30
RETURN = "actor/return/mean"


def command(directory, updates, *options):
    return [sys.executable, EXAMPLE, directory, "--updates", str(updates), *options]


def finish(directory, updates):
    result = subprocess.run(command(directory, updates), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return result.stdout


def kill_after(directory, update):
    """Kill a run that never checkpoints, once it has written rows past `update`."""
    endless = command(directory, 10**6, "--checkpoint-every", str(10**6))
    with subprocess.Popen(endless, stdout=subprocess.DEVNULL) as process:
        try:
            while max(read_stats(directory, RETURN)[0], default=-1) <= update:
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("undisturbed")
    finish(directory, UPDATES)
    return directory


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("resumed")
    kill_after(directory, update=0)
    assert not (directory / "checkpoint.json").exists()
    finish(directory, 5)
    kill_after(directory, update=5)
    assert "Resuming at update 5." in finish(directory, UPDATES)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stream", "key", "count"), [("", RETURN, UPDATES), ("episodes", "return", UPDATES * ACTORS)]
)
def test_each_axis_is_as_if_never_killed(resumed, undisturbed, stream, key, count):
    steps, values = read_stats(resumed / stream, key)
    assert steps == list(range(count))
    assert values == read_stats(undisturbed / stream, key)[1]
    with (resumed / stream / "progress.csv").open(newline="") as file:
        assert [int(row["iter"]) for row in csv.DictReader(file) if row[key]] == steps
    events = EventAccumulator(str(resumed / stream)).Reload()
    assert [event.step for event in events.Scalars(key)] == steps


@pytest.mark.slow
def test_totals_media_and_rollouts_resume(resumed):
    returns = read_stats(resumed / "episodes", "return")[1]
    assert read_stats(resumed, "actor/env_steps/total")[1][-1] == sum(returns)
    events = EventAccumulator(str(resumed), {"images": 0, "histograms": 0}).Reload()
    assert [event.step for event in events.Images("best_episode")] == [0, 10, 20]
    assert [event.step for event in events.Histograms("pole_angle")] == [0, 10, 20]
    assert [row["_root_iter"] for row in open_run(resumed / "rollouts").rows()] == [0, 10, 20]


def test_it_learns(resumed):
    returns = read_stats(resumed, RETURN)[1]
    assert sum(returns[-3:]) > 3 * sum(returns[:3])


def test_a_finished_run_is_left_as_it_is(resumed):
    def contents():
        return {path: path.read_bytes() for path in resumed.rglob("*") if path.is_file()}

    before = contents()
    output = finish(resumed, UPDATES)
    assert "has finished" in output
    assert f"tensorboard --logdir {resumed}" in output
    assert contents() == before
