"""A run that was killed and resumed equals one that never was, times and rates aside."""

import os
import re
import subprocess
import sys

import pytest

from steptally import open_run

from support import TESTS, counting, csv_rows, events, json_rows, series, without_kill_alerts

SEEDS = int(os.environ.get("STEPTALLY_TEST_PROGRAMS", 24))
BY_THE_CLOCK = re.compile(r"_time|start|duration|task(_id)?|.*/per_second|seconds/(mean|min|max)")
CHECKSUM = re.compile(r"_[0-9a-f]{8}(?=\.png)")  # It is made of the time, too.


def timeless(row):
    kept = {key: value for key, value in row.items() if not BY_THE_CLOCK.fullmatch(key)}
    return CHECKSUM.sub("", repr({key: value for key, value in kept.items() if value != ""}))


def history(run):
    """All that is in the run's files, and what the reader makes of those that it alone reads."""
    found = {}
    for path in run.rglob("*"):
        name, folder = str(path.relative_to(run)), path.parent
        if path.is_dir() or ".steptally" in name.split("/") or ".steptally-journal" in name:
            continue
        if path.name in ("history.json", "history.json.zst"):
            content = [*map(timeless, json_rows(folder, path.name))]
        elif path.name == "progress.csv":
            content = [timeless(dict(sorted(row.items()))) for row in csv_rows(folder)]
        elif "tfevents" in path.name:
            name = str(folder.relative_to(run) / "events")
            content = [
                (event.step, value)
                for event in events(folder)
                for value in event.summary.value
                if not BY_THE_CLOCK.fullmatch(value.tag) and "hparams" not in value.tag
            ]
        elif CHECKSUM.search(name):
            name = CHECKSUM.sub("", name)
            content = sorted([*found.get(name, ()), path.read_bytes()])
        else:
            content = path.read_bytes()
        if content:
            found[name] = content
    read = open_run(run)
    return found | {"summary": read.summary, "config": read.config}


@pytest.mark.slow
@pytest.mark.parametrize("by", ["mark", "step"])
@pytest.mark.parametrize("first", range(0, SEEDS, 12))
def test_any_program_killed_anywhere(tmp_path, by, first):
    seeds = range(first, first + 12)
    command = [
        sys.executable,
        TESTS / "support/random_programs.py",
        by,
        str(first),
        str(seeds.stop),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert without_kill_alerts((done.returncode, done.stderr)) == (0, "")
    assert int(done.stdout) >= len(seeds), "too few of the kills came before the end"
    for seed in seeds:
        whole, resumed = (history(tmp_path / f"{seed}/{name}/run") for name in ("whole", "resumed"))
        assert sorted(resumed) == sorted(whole), seed
        for name in whole:
            assert resumed[name] == whole[name], (seed, name)


GRPO = """
    import json, os, signal, sys
    from pathlib import Path
    from steptally import EventStorage

    by, fatal_step = sys.argv[1], int(sys.argv[2])
    saved = Path("checkpoint.json")
    first, resume = json.loads(saved.read_text()) if saved.exists() else (0, 0)
    with EventStorage("run", config={"lr": 1e-6}, resume=resume) as storage:
        for step in range(first, 12):
            for sample in range(4):
                reward = (step * 7 + sample * 3) % 5
                storage.stream("rollouts").log({"step": step, "text": f"answer {sample}"})
                storage.observe("reward", reward, window=10)
                storage.count("tokens", 100 + sample)
            if step == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            storage.log({"loss": step}, step=step)
            if step % 3 == 2:
                mark = storage.checkpoint_sync()
                saved.write_text(json.dumps([step + 1, mark if by == "mark" else step + 1]))
"""


@pytest.mark.parametrize("by", ["mark", "step"])
def test_a_grpo_loop_that_is_killed_twice(script, run, tmp_path, by):
    script(GRPO, by, -1).finish()
    whole = history(run.rename(tmp_path / "whole"))
    (tmp_path / "checkpoint.json").unlink()
    for fatal_step, status in [(5, -9), (10, -9), (-1, 0)]:
        assert without_kill_alerts(script(GRPO, by, fatal_step).finish(status)) == ("", "")
    assert history(run) == whole
    assert series(run, "loss") == counting(12)
    assert series(run, "tokens/total") == [(step, 406 * (step + 1)) for step in range(12)]
    filed = [(row["_root_iter"], row["step"]) for row in json_rows(run / "rollouts")]
    assert filed == [pair for pair in counting(12) for _ in range(4)]
