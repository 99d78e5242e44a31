"""verl's file log and rollout files, written as its `FileLogger` and `_write_generations` do."""

import gzip
import json
import resource
import subprocess
import sys

import orjson
import pytest

from steptally import SteptallyWarning, open_run, open_runs
from steptally.reading.follow import poll
from steptally.reading.reader import open_reader

from support import zstd


def write_log(path, rows=((0, {"val/acc": 0.25}), (1, {"actor/loss": 0.5}))):
    path.write_bytes(b"".join(orjson.dumps({"step": s, "data": d}) + b"\n" for s, d in rows))
    return path


def write_rollouts(folder, steps, prompt="1+1?"):
    folder.mkdir(exist_ok=True)
    for step in steps:
        row = {"input": prompt, "output": "2", "gts": ["2"], "score": 0.0, "step": step}
        lines = (json.dumps(row | {"score": score}, ensure_ascii=False) for score in (0.0, 1.0))
        (folder / f"{step}.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


def test_the_log_has_no_prefix(tmp_path):
    rows = [(0, {}), (5, {"actor/loss": 0.5, "step": 9, "iter": 8, "data": 7})]
    run = open_run(write_log(tmp_path / "grpo.jsonl", rows))
    assert list(run.rows()) == [
        {"iter": 0},
        {"iter": 5, "actor/loss": 0.5, "step_": 9, "iter_": 8, "data": 7},
    ]
    assert run.series("actor/loss") == ([5], [0.5])
    assert run.to_pandas(columns=["actor/loss"])["actor/loss"].tolist()[1] == 0.5


def test_another_log_keeps_its_data_key(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"step": 1, "data": {"time": 2}, "time": 3}\n')
    assert list(open_run(tmp_path).rows()) == [{"iter": 1, "data/time": 2, "time": 3}]


@pytest.mark.parametrize("prompt", ["1+1?", "一" * 50_000], ids=["short", "long"])
@pytest.mark.parametrize("steps", [[7], [0, 2, 10, 100]])
def test_rollouts_are_one_log_in_step_order(tmp_path, steps, prompt):
    (write_rollouts(tmp_path, steps, prompt) / "101.jsonl").touch()  # It is about to be written.
    (run,) = open_runs(tmp_path)
    assert run.series("score") == (sorted(steps * 2), [0.0, 1.0] * len(steps))
    assert (set(run.series("input")[1]), run.streams) == ({prompt}, [])


def pack(path, suffix=".gz"):
    content = (gzip if suffix == ".gz" else zstd).compress(path.read_bytes())
    path.with_name(path.name + suffix).write_bytes(content)
    return path


@pytest.mark.parametrize("steps", [[2], [2, 9, 10, 100]])
def test_packed_steps_are_joined_with_plain_ones_and_count_once(tmp_path, steps):
    pack(write_log(tmp_path / "a.jsonl")).unlink()
    folder = write_rollouts(tmp_path / "rollouts", steps)
    pack(folder / "2.jsonl").unlink()
    if steps[1:]:
        pack(folder / "9.jsonl")
        pack(folder / "100.jsonl", ".zst").unlink()
    (run,) = open_runs(tmp_path)
    assert run.stream("rollouts").series("score") == (sorted(steps * 2), [0.0, 1.0] * len(steps))


def test_files_that_are_named_for_seeds_stay_apart(tmp_path):
    for seed in range(3):
        (tmp_path / f"{seed}.jsonl").write_text(f'{{"step": 1, "loss": {seed}}}\n')
    assert [run.series("loss")[1] for run in open_runs(tmp_path)] == [[0], [1], [2]]


def test_rollouts_beside_one_log_are_its_streams(tmp_path):
    write_log(tmp_path / "a.jsonl")
    write_rollouts(tmp_path / "rollouts", [1, 2])
    write_rollouts(tmp_path / "validation", [0])
    (run,) = open_runs(tmp_path)
    assert (run.keys(), run.streams) == (["val/acc", "actor/loss"], ["rollouts", "validation"])
    assert run.stream("rollouts").series("score")[0] == [1, 1, 2, 2]
    write_log(tmp_path / "b.jsonl")  # Now nothing says whose they are.
    names = {run.path.name for run in open_runs(tmp_path)}
    assert names == {"a.jsonl", "b.jsonl", "rollouts", "validation"}


def test_a_log_that_was_saved_again_keeps_its_rollouts(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"data": {"loss": 0.5}, "step": 1.0}\n', "utf-8-sig")
    write_rollouts(tmp_path / "rollouts", [1])
    run = open_run(tmp_path)
    assert (run.series("loss"), run.streams) == (([1], [0.5]), ["rollouts"])


def test_a_torn_step_costs_only_its_tail(tmp_path):
    torn = write_rollouts(tmp_path, [1, 2, 3]) / "2.jsonl"
    torn.write_bytes(torn.read_bytes()[:-9])
    with pytest.warns(SteptallyWarning, match=r"2\.jsonl, line 2"):
        assert open_run(tmp_path).series("score")[0] == [1, 1, 2, 3, 3]


def test_a_new_step_is_followed(tmp_path):
    polls = poll(open_reader(write_rollouts(tmp_path, [9])).find_writers, None)
    for step in (9, 10, 11):
        assert [row["iter"] for rows in iter(polls.__next__, None) for row in rows] == [step] * 2
        write_rollouts(tmp_path, [step + 1])


def test_many_steps_need_few_descriptors(tmp_path):
    write_rollouts(tmp_path, range(2000))
    done = subprocess.run(
        [sys.executable, "-m", "steptally", "rows", tmp_path, "--where", "score=1", "--json"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)),
        capture_output=True,
        check=True,
    )
    assert [json.loads(line)["iter"] for line in done.stdout.splitlines()] == list(range(2000))
