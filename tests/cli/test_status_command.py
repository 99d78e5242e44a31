"""`steptally status`, through its real entry point."""

import json
import math
import os
import pty
import shutil
import subprocess
import sys

import pytest

from steptally import EventStorage

from support import TESTS

COMMAND = [sys.executable, "-m", "steptally", "status"]
HOSTILE = "[red]\x1b[2J\nnext"


def status(*arguments, code=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def by_name(folder, *options, code=0):
    lines = json.loads(status(folder, "--json", *options, code=code).stdout)
    return {os.path.relpath(line["path"], folder): line for line in lines}


@pytest.fixture
def runs(tmp_path):
    with EventStorage(tmp_path / "done") as storage:
        storage.log({"loss": 1}, step=12_345)
        storage.summary["acc"] = 1
    with pytest.raises(MemoryError), EventStorage(tmp_path / "oom") as storage:
        storage.log({HOSTILE: math.nan}, step=7)
        raise MemoryError(HOSTILE + " and more" * 100)
    shutil.copytree(TESTS / "fixtures/format-1/run", tmp_path / "old")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/metrics.csv").write_text("step,loss\n0,1\n")
    with EventStorage(tmp_path / "live"):
        yield tmp_path


def test_a_line_a_run(runs):
    header, _, *lines = (" ".join(line.split()) for line in status(runs).stdout.splitlines())
    assert header == "run status step steps/s last step last row non-finite error or alert"
    done, live, old, oom, other = (line.removeprefix(f"{runs}/") for line in lines)
    assert (live, old, other) == ("live running", "old unknown", "other unknown")
    assert done.startswith("done finished 12,345 ") and done.endswith(" ago")
    assert r"[red]\x1b[2J\nnext at 7 MemoryError: [red]\x1b[2J\nnext and more" in oom


@pytest.mark.slow
def test_json_and_only(runs):
    found = by_name(runs, "--only", "failed", "--only", "running")
    assert list(found) == ["live", "oom"]
    oom = found["oom"]
    assert (oom["status"], oom["step"], oom["nonfinite"]["key"]) == ("failed", 7, HOSTILE)
    assert oom["seconds_since_last_row"] > 0
    assert "raise MemoryError" in oom["error"]["traceback"]
    assert by_name(runs, "--only", "killed") == {}
    assert "is not one of" in status(runs, "--only", "dead", code=2).stderr
    assert "does not exist" in status(runs / "nothing", code=1).stderr


def test_no_row_is_read(runs):
    expected = by_name(runs / "done")["."]
    for log in ("history.json", "progress.csv"):
        (runs / "done" / log).write_text("")
    assert by_name(runs / "done")["."]["step"] == expected["step"] == 12_345


@pytest.mark.parametrize(
    ("damaged", "expected"),
    [
        (["pulse"], "finished"),
        (["attempts.jsonl"], "finished"),
        (["pulse", "attempts.jsonl"], "unknown"),
        (["run.json"], "unknown"),
    ],
    ids=str,
)
def test_damage_costs_only_that_line(runs, damaged, expected):
    for name in damaged:
        path = runs / "done/.steptally" / name
        path.write_bytes(path.read_bytes().replace(b'"', b"\xff", 3).replace(b"fin", b"\0"))
    found = by_name(runs, code=int("run.json" in damaged))
    assert (found["done"]["status"], found["oom"]["status"]) == (expected, "failed")


def test_in_a_narrow_terminal_a_run_keeps_to_its_line(runs):
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": "80", "TERM": "xterm"}
    subprocess.run([*COMMAND, "."], cwd=runs, stdout=theirs, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert len(shown.splitlines()) == 2 + 5
    assert "MemoryError" in shown and "12,345" in shown and "\x1b[2J" not in shown
