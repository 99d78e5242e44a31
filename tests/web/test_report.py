"""What a report holds, and what it must not."""

import base64
import gzip
import json
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from steptally import EventStorage
from steptally.web.privacy import Privacy


def report(path, *options, status=0):
    output = path.parent / "out/report.html"
    command = [sys.executable, "-m", "steptally", "report", path, "-o", output, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    if status:
        assert not output.exists()
        return done.stderr
    packed = re.search(r'id="answers">([^<]*)', output.read_text())[1]
    return gzip.decompress(base64.b64decode(packed)).decode(), done.stderr


def test_it_has_no_host_command_line_or_absolute_path_unless_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--an-option-of-mine"])
    config = {"data": f"{tmp_path}/sets/math.json", "ray": {"hostname": "gpu-17.lab"}}
    name = f"runs/Dec31_{socket.gethostname()}"
    with suppress(OSError), EventStorage(tmp_path / name, config=config) as storage:
        storage.log({"/train/loss": 1, "/val/loss": 2, "node_ip": "10.1.2.3", "log": "on gpu-17"})
        storage.stream("rollouts").log({"text": f"I read {tmp_path}/notes.txt"})
        raise OSError(f"{tmp_path}/model.pt is gone")
    private = [str(tmp_path), __file__, "--an-option-of-mine", "gpu-17", "10.1.2.3", name[5:]]
    content, said = report(tmp_path / "runs")
    assert [text for text in private if text in content] == []
    assert all(text in content for text in ("math.json", "notes.txt", "/train/loss", "/val/loss"))
    assert "absolute paths are left out. Other hosts and URLs are kept" in said
    content, _ = report(tmp_path / "runs", "--provenance")
    assert [text for text in private if text not in content] == []


def answers(content, name):
    return [reply["answer"] for parts, reply in json.loads(content)["answers"] if parts[0] == name]


@pytest.mark.parametrize("options", [[], ["--provenance"]])
def test_secrets_are_masked_wherever_they_were_logged(run, options):
    secret = "hf_" + "Zq7" * 11
    said = f"GET https://search.internal/v1?api_key={secret} failed"
    tokens = ["I", "Ġused", "Ġhf", "_", *["Zq7"] * 11, "Ġand", "Ġfailed"]
    row = {"reward": 0, "task": secret, "tokens": tokens, "call": {"password": "Zq7"}}
    row |= {"chat": [{"role": "tool", "content": said}], "cut": f"{'so ' * 60}{secret}"}
    with EventStorage(run) as storage:
        storage.stream("rollouts").log(row | {"steps": [{"token": "kept"}]})
        storage.put_text("note", said)
        storage.summary["last"] = said
    content, notes = report(run, *options)
    assert "Zq7" not in content and "logged files are unchanged" in notes
    (shown,) = (answer["row"] for answer in answers(content, "row"))
    assert shown["chat"][0]["content"] == "GET https://search.internal/v1?api_key=*** failed"
    assert "".join(shown["tokens"]) == "I used *** and failed"
    assert len(shown["tokens"]) == len(tokens) and shown["tokens"][-2:] == [" and", " failed"]
    assert shown["steps"] == [{"token": "kept"}]


def test_secrets_that_only_a_name_or_a_neighbour_tells_are_masked(run):
    secret = "Zq7f9e8d7c6b5a4e3"
    row = {"reward": 0, "text": "a b", "cookie": f"sid={secret}; b=2", "api_keys": [secret]}
    row |= {"argv": ["curl", "--api-key", secret], "env": [{"name": "API_KEY", "value": secret}]}
    row |= {"logprobs": [{"token": piece} for piece in ("hf", "_", *["Zq7"] * 11)]}
    row |= {"said": ["a", " Bearer", " ", *["Zq7f"] * 8, " b", " c"], "hub": {"token": secret}}
    with EventStorage(run) as storage:
        storage.stream("rollouts").log(row)
        storage.log({"hf_token": secret})
    assert "Zq7" not in report(run)[0]


def test_a_masked_secret_cannot_be_read_from_ids_or_bytes(run):
    pieces = ["I", " used", " hf", "_", *["Zq7"] * 11, " today"]
    ids = list(range(71_001, 71_041))
    spelled = [
        {"token": piece, "logprob": -0.5, "bytes": list(piece.encode()), "id": 71_000}
        | {"top_logprobs": [{"token": piece, "logprob": -0.5}]}
        for piece in pieces
    ]
    spelled[0]["id"] = spelled[1]["id"] = spelled[-1]["id"] = 1
    kept = {"mask": [0, 1] * 20, "turn_ms": [90, 4100, 30, 800, 70], "scores": [99.5] * 40}
    hidden = {"responses": np.array([ids, ids]), "prompt": {"input_ids": ids[:6]}}
    hidden |= {"turns": [{"tokens": ids[:8]}], "logprobs": spelled}
    hidden |= {"top": [{piece: -0.1} for piece in pieces], "floats": np.array(ids, float)}
    hidden |= {"triples": [[-0.1, 71_001, piece] for piece in pieces], "padded": [*ids, None]}
    hidden |= {"vllm": [{"71001": {"decoded_token": piece}} for piece in pieces]}
    with EventStorage(run) as storage:
        storage.stream("rollouts").log({"reward": 0, "text": "".join(pieces)} | kept | hidden)
        storage.log({"loss": 1, "sequence": ids})
        storage.summary["best_sequence"] = ids
    content, notes = report(run)
    assert not re.search(r"Zq7|90, 113, 55|\b710\d\d\b", content)
    assert "such as token ids, are left out" in notes
    (shown,) = (answer["row"] for answer in answers(content, "row"))
    assert kept.items() <= shown.items()
    assert shown["responses"] == ["[40 integers are left out]"] * 2
    assert shown["logprobs"][0] == spelled[0] and shown["logprobs"][5]["logprob"] == -0.5


def test_what_is_no_secret_stays_as_it_was(tmp_path):
    lists = {"tools": ["/search", "/open", "/finish"], "to": ["https://a.io", "me@b.io"]}
    lists |= {"turn_tokens": [90, 400, 30, 80, 70, 55], "moves": [{"to": 99}] * 9}
    for name, lr in {"no_auth": 1, "with_auth": 2}.items():
        with EventStorage(tmp_path / "runs" / name, config={"lr": lr}, writer="thread") as storage:
            storage.stream("rollouts").log({"reward": 0} | lists)
    content, _ = report(tmp_path / "runs")
    assert all(lists.items() <= answer["row"].items() for answer in answers(content, "row"))
    assert answers(content, "row") and '"***"' not in content


def test_among_tied_rewards_the_sample_shows_the_task_at_fault(ties):
    samples = answers(report(ties, "--step", "25", "--step", "7")[0], "sample")
    by_step = {sample["place"]["step"]: sample["rows"] for sample in samples}
    assert {7, 25} <= by_step.keys()
    rows = [row["values"] for row in by_step[25]]
    assert [row["text"] for row in rows[:3]] == ["HTTP 429"] * 3
    assert (by_step[25][0]["group"]["count"], by_step[25][0]["group"]["mean"]) == (64, 0)
    assert [len({row[key] for row in rows}) for key in ("prompt_id", "task", "reward")] == [6, 4, 2]
    assert "no rollouts of step 99" in report(ties, "--step", "99")[1]


def test_the_sample_has_both_ends_of_distinct_rewards(run):
    with EventStorage(run) as storage:
        for number in range(40):
            row = {"prompt": f"p{number % 10}", "task": f"t{number % 2}", "reward": number}
            storage.stream("rollouts").log(row)
    (sample,) = answers(report(run)[0], "sample")
    assert {0, 39} <= {row["values"]["reward"] for row in sample["rows"]}


def test_an_aggregates_lesser_statistics_are_the_first_to_lose_their_curves(run):
    with EventStorage(run) as storage:
        for number in range(20):
            storage.observe(f"task{number}", 1.0)
        storage.count("tokens", 5)
        storage.stream("rollouts").log({"length": 3})
        storage.step()
    drawn = {key for answer in answers(report(run)[0], "curves") for key in answer}
    assert {"tokens/total", "length", *(f"task{number}/mean" for number in range(20))} <= drawn


def test_runs_far_apart_are_not_named_by_their_absolute_paths():
    paths, privacy = [Path("/home/me/runs"), Path("/scratch/lab/me/runs")], Privacy()
    privacy.learn_folders(paths, Path("/"))
    names = [privacy.hide(f"{path.relative_to('/')}/seed0") for path in paths]
    assert names == ["[folder2]/runs/seed0", "[folder1]/runs/seed0"]


def test_a_damaged_run_is_named_and_the_others_are_reported(tmp_path):
    for name in ("good", "bad"):
        with EventStorage(tmp_path / "runs" / name) as storage:
            storage.log({"loss": 77.25})
    (tmp_path / "runs/bad/.steptally/run.json").write_text('{"format": 99}')
    assert "does not exist" in report(tmp_path / "runs", tmp_path / "rnus", status=1)
    content, said = report(tmp_path / "runs")
    assert "77.25" in content and "bad is left out: bad has format version 99" in said


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ('File "/home/me/train.py", line 3', 'File "…/train.py", line 3'),
        ("--out=/data/a/b and C:\\Users\\me\\x.pt", "--out=…/b and …/x.pt"),
        pytest.param(*["data:image/jpeg;base64," + "/9j/4AA+" * 40] * 2, id="a picture"),
        ("file:///mnt/runs/a", "file://…/a"),
        *((text, text) for text in ("https://a.org/b/c", "1/2/3 and </b>", "runs/a/b", "a / b")),
    ],
)
def test_only_absolute_paths_lose_their_folders(text, hidden):
    assert Privacy().hide(text) == hidden


@pytest.mark.slow
def test_twelve_large_runs_stay_under_8_mb_with_their_spikes(tmp_path):
    for seed in range(12):
        random = np.random.default_rng(seed)
        with EventStorage(tmp_path / f"runs/{seed}", sinks=["jsonl"]) as storage:
            storage.stream("rollouts").log({"text": random.bytes(100_000).hex(" "), "reward": 0})
            storage.put_image("noise", random.integers(0, 256, (200, 200, 3), np.uint8))
            columns = {f"key{n}": random.random(2000) for n in range(30)}
            columns["key0"][1234] = 77.25
            storage.log_batch(columns)
    content, said = report(tmp_path / "runs", "--smooth", "0.9")
    assert (tmp_path / "out/report.html").stat().st_size < 8e6
    assert len(re.findall(r"\b77\.25\b", content)) >= 24  # In each run's table, and in its curve.
    assert "have no curve" in said and said.count("had no room") == 2
    assert all(note in said for note in json.loads(content)["notes"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--key", "los"], "no numbers were logged under 'los'"),
        (["--group-by", "x"], "no run's config"),
        (["--split-by", "task"], "no stream has 'task'"),
    ],
)
def test_a_wrong_option_is_named(run, options, cause):
    with EventStorage(run) as storage:
        storage.log({"loss": 1})
    assert cause in report(run, *options, status=1)
