"""A run written by each format version opens, whole, in this one. Never regenerate a fixture."""

import json
import math
import shutil

import numpy as np
import pytest

from steptally import EventStorage, open_run
from steptally.reading.status import read_status
from steptally.schema.layout import FORMAT_VERSION

from support import TESTS, json_rows, series


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return shutil.copytree(TESTS / f"fixtures/format-{request.param}", tmp_path / "stored")


def test_it_reads_whole(stored):
    run = open_run(stored / "run")
    assert repr(run.series("loss")) == repr(([0, 1, 2, 3], [1.0, math.nan, 0.25, 0.125]))
    assert run.series("note")[1] == ['=a, "b"'] * 4
    assert run.series("late") == ([4], [1])
    assert run.series("text") == ([3], ["hello"])
    assert run.series("histogram/counts") == ([3], [[2]])
    assert np.load(stored / "run" / run.series("tensor")[1][0]).tolist() == [1, 2]
    assert run.stream("episodes").series("return") == ([0, 1, 2, 3], [0, 10, 20, 30])
    assert run.shard("rank1").series("of_shard") == ([0], [2])
    assert run.config == {"lr": 0.5, "model": {"depth": 2}}
    assert open_run(stored / "run/.steptally/rewound/0001").series("loss") == ([4], [9.0])


@pytest.mark.parametrize("pattern", ["history.json", "progress.csv", "*tfevents*", "*_MS"])
def test_each_format_reads_alone(stored, pattern):
    first = min((stored / "run").glob(pattern))
    assert open_run(first).series("eval/acc") == ([0, 1, 2, 3], [0, 0.25, 0.5, 0.75])


@pytest.mark.parametrize(("resume", "step", "frames"), [(None, 5, 4), (3, 3, 3), ("mark", 2, 2)])
def test_it_is_continued_and_rewound(stored, resume, step, frames):
    resume = json.loads((stored / "mark.json").read_text()) if resume == "mark" else resume
    with EventStorage(stored / "run", resume=resume) as storage:
        assert (storage.iter, storage.stream("episodes").iter) == (step, frames)
        storage.count("frames", 5)
    kept = [(n, 5 * n + 5) for n in range(frames)]
    assert series(stored / "run", "frames/total") == [*kept, (step, 5 * frames + 5)]


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_a_run_without_a_record_gains_one(stored):
    run = open_run(stored / "run")
    assert (run.status, run.attempts, run.summary) == ("unknown", [], {})
    EventStorage(stored / "run").open().close()
    assert [attempt["status"] for attempt in run.attempts] == ["finished"]
    assert (run.status, run.shard("rank1").status) == ("unknown", "unknown")


@pytest.mark.parametrize("stored", [2], indirect=True)
@pytest.mark.parametrize(("resume", "kept"), [(None, 4), (3, 3), ("mark", 2)])
def test_compressed_lines_are_read_rewound_and_continued(stored, resume, kept):
    resume = json.loads((stored / "mark.json").read_text()) if resume == "mark" else resume
    packed = open_run(stored / "run/history.json.zst")
    assert packed.series("eval/acc") == ([0, 1, 2, 3], [0, 0.25, 0.5, 0.75])
    with EventStorage(stored / "run", resume=resume) as storage:
        storage.stream("episodes", sinks=["jsonl.zst"]).log({"return": -1})
    rows = json_rows(stored / "run/episodes", "history.json.zst")
    assert [row["return"] for row in rows] == [*range(0, 10 * kept, 10), -1]


def test_a_record_reads_whole_and_is_continued(tmp_path):
    path = shutil.copytree(TESTS / "fixtures/format-1-record", tmp_path / "run")
    run, line = open_run(path), read_status(path)
    endings = [
        (each["status"], each["error"] and each["error"]["message"]) for each in run.attempts
    ]
    assert endings == [("failed", "out of memory"), ("killed", None), ("failed", "3")]
    assert (run.attempts[0]["host"], run.attempts[0]["argv"]) == ("node1", ["-c", "raise"])
    assert (line.step, line.nonfinite["key"], line.nonfinite["step"]) == (3, "loss", 1)
    assert (run.config, run.streams) == ({"lr": 0.5, "parameters": 1000}, [])
    with EventStorage(path) as storage:
        assert storage.summary == run.summary == {"accuracy": 0.5, "worst": math.inf}
    assert (run.status, read_status(path).nonfinite) == ("finished", line.nonfinite)
    EventStorage(path, config={"lr": 1}, resume=0).open().close()
    assert (run.config, run.summary) == ({"lr": 1}, {})


@pytest.fixture
def released(tmp_path):
    """What commit fc89883 wrote of a loop that ends its steps with `log(step=)`."""
    return shutil.copytree(TESTS / "fixtures/format-1-fc89883", tmp_path / "released")


def test_the_last_release_reads_whole(released):
    run, steps = open_run(released / "run"), list(range(6))
    assert series(released / "run", "loss") == [(step, 1 / 2**step) for step in steps]
    assert run.series("reward/mean") == (steps, [0, 0.5, 1, 2, 3, 4])
    assert run.stream("rollouts").series("of_step") == (steps, steps)
    assert run.stream("_trace").series("key")[1] == ["update"] * 6
    assert (released / run.series("model")[1][0]).read_text() == "weights"
    assert (released / "run" / run.series("image")[1][0]).is_file()
    assert (run.status, run.summary, run.config["parameters"]) == ("finished", {"best": 5}, 1000)
    assert open_run(released / "job").series("loss", reduce="sum") == (steps[:4], [3] * 4)


@pytest.mark.parametrize(
    ("resume", "step", "late"),
    [(None, 6, [0.75]), (3, 3, []), ("plain", 3, []), ("with alog", 4, [0.75])],
)
def test_the_last_release_is_resumed(released, resume, step, late):
    resume = json.loads((released / "marks.json").read_text()).get(resume, resume)
    config = {"lr": 0.5, "hf_token": "made-up-value", "pool_token": "cls"}  # It masked both.
    with EventStorage(released / "run", config=config, resume=resume) as storage:
        storage.stream("rollouts", sinks=["jsonl"]).log({"text": "new"})
        storage.count("frames", 5)
        storage.log({}, step=step)
    run = open_run(released / "run")
    assert series(run.path, "frames/total") == [(n, 5 * n + 5) for n in range(step + 1)]
    assert [row["late"] for row in run.rows() if "late" in row] == late
    assert json_rows(run.path / "rollouts")[-1]["_root_iter"] == step
    assert run.summary == {"best": 5 if resume is None else 1}
    assert (run.path / "model/step_1.txt").read_text() == "weights"


def test_the_last_releases_job_is_resumed_with_fewer_ranks(released):
    EventStorage(released / "job", shard="auto", resume=2).open().close()
    assert open_run(released / "job").series("loss", reduce="sum") == ([0, 1], [3, 3])
