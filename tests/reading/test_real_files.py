"""Files that the real tools wrote give the values that those tools logged."""

import json
import math
from contextlib import nullcontext
from pathlib import Path

import pytest

from steptally.errors import SteptallyWarning
from steptally.reading import open_run, read_stats

GOLDEN = Path(__file__).parents[1] / "fixtures" / "golden"
PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "public"


def number(value):
    return float(value) if value in ("NaN", "Infinity", "-Infinity") else value


def check(run, expected_file, tolerance=0.0, prefix="", without=()):
    expected = json.loads(expected_file.read_text())
    keys = run.keys()
    for key in expected.keys() - set(without):
        steps, values = run.series(prefix + key)
        assert prefix + key in keys
        assert steps == [step for step, _ in expected[key]]
        true_values = [number(value) for _, value in expected[key]]
        if not isinstance(true_values[0], str):
            true_values = pytest.approx(true_values, rel=tolerance, abs=0, nan_ok=True)
        assert values == true_values


@pytest.mark.parametrize(
    "name",
    [
        *("tensorboard", "tensorboard_torch", "mindspore", "ray_tune", "drytorch"),
        *("sjc", "sjc/test_4", "detectron2", "lightning", "sb3", "hf_trainer"),
    ],
)
def test_golden_folder(name):
    check(open_run(GOLDEN / name), GOLDEN / name / "expected.json")


def test_the_other_files_of_a_golden_folder():
    ray, sb3 = GOLDEN / "ray_tune", GOLDEN / "sb3"
    check(open_run(ray / "progress.csv"), ray / "expected.json", without=["late"])
    events = open_run(next(ray.glob("events*")))
    check(events, ray / "expected.json", 1e-6, "ray/tune/", without=["phase", "eval/acc"])
    check(open_run(sb3 / "progress.csv"), sb3 / "expected.json", 1e-6)
    check(open_run(sb3 / "monitor.csv"), sb3 / "expected_monitor.json")
    check(open_run(sb3).stream("monitor"), sb3 / "expected_monitor.json")


def test_text_in_an_event_file():
    assert open_run(GOLDEN / "tensorboard").series("note/text_summary") == ([1], ["héllo"])


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("ray_tune", {"lr": 0.01, "model": {"depth": 2}}),
        ("lightning", {"lr": 0.1}),
        ("tensorboard", {"lr": 0.01, "opt": "sgd", "amp": True}),
        ("sjc", {}),
    ],
)
def test_config(name, config):
    assert open_run(GOLDEN / name).config == config


def test_read_stats_is_sjc_compatible(tmp_path):
    assert read_stats(GOLDEN / "sjc", "view") == ([3], ["view/step_3_a_red_car.txt"])
    assert read_stats(str(GOLDEN / "sjc"), "count") == ([0, 1, 3, 4], [0, 1, 3, 4])
    for no_run in (None, tmp_path, tmp_path / "absent"):
        assert read_stats(no_run, "loss") == ([], [])
    assert read_stats(GOLDEN / "sjc", "absent") == ([], [])


def test_a_nested_storage_is_neither_stream_nor_shard():
    run = open_run(GOLDEN / "sjc")
    assert (run.streams, run.shards) == ([], [])


@pytest.mark.parametrize(
    "description", sorted(PUBLIC.rglob("*.expected.json")), ids=lambda path: path.name
)
def test_public_file(description):
    run = open_run(str(description).removesuffix(".expected.json"))
    for key, expected in json.loads(description.read_text())["series"].items():
        is_damaged = "nul_tail" in description.name
        with pytest.warns(SteptallyWarning, match="line 49") if is_damaged else nullcontext():
            steps, values = run.series(key)
        assert len(steps) == len(values) == expected["n"]
        for index, end in ((0, "first"), (-1, "last")):
            true_point = list(map(number, expected[end]))
            assert [steps[index], values[index]] == pytest.approx(true_point, 1e-12, nan_ok=True)
        assert sum(filter(math.isfinite, values)) == pytest.approx(expected["sum"], rel=1e-9)
