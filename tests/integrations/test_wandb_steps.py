"""Steps, commits, metrics and the summary of the wandb layer."""

import math
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from integrations.pages import rows_of
from steptally import get_event_storage, open_run, read_stats
from steptally.integrations import wandb

from support import Tensor, logged, wait_until

pytestmark = pytest.mark.usefixtures("wandb_here")

VALUES = st.dictionaries(st.sampled_from("abc"), st.sampled_from([0.5, 1.5, 2, "x"]), max_size=2)
AHEAD = st.none() | st.integers(-2, 2)
CALLS = st.lists(st.tuples(VALUES, AHEAD, st.sampled_from([None, True, False])), max_size=25)


class Model:
    """wandb's five rules, except that a late call is a row of its own."""

    def __init__(self):
        self.step, self.pending, self.rows, self.summary = 0, {}, [], {}

    def write(self):
        self.rows += [{"iter": self.step, **self.pending}] if self.pending else []
        self.pending = {}

    def log(self, data, step, commit):
        if step is not None and step < self.step:
            data = {f"late_{len(self.rows)}": len(data)}
            self.rows.append({"iter": step, **data})
        else:
            if step is not None and step > self.step:
                self.write()
                self.step = step
            self.pending |= data
            if commit or (commit is None and step is None):
                self.write()
                self.step += 1
        self.summary |= data
        return data


@settings(max_examples=80)
@given(CALLS)
def test_steps_and_commits_follow_the_model(calls):
    model = Model()
    with wandb.init() as run:
        for data, ahead, commit in calls:
            step = None if ahead is None else model.step + ahead
            wandb.log(reused := dict(model.log(data, step, commit)), step=step, commit=commit)
            reused.clear()
            assert (run.step, dict(run.summary)) == (model.step, model.summary)
    model.write()
    rows = rows_of(run.dir)
    for key in model.summary:
        expected = [(row["iter"], row[key]) for row in model.rows if key in row]
        assert [(row["iter"], row[key]) for row in rows if key in row] == expected
        assert list(zip(*read_stats(run.dir, key), strict=True)) == expected
    assert open_run(run.dir).summary == model.summary


def test_the_calls_of_one_step_read_as_one_row(warned):
    with wandb.init() as run:
        wandb.define_metric("*", step_metric="epoch", summary="max")
        for step in range(2):
            wandb.log({"loss": 9.0, "lr": 1}, step=step)
            wandb.log({"page": wandb.Html("<p>")}, step=step)
            wandb.log({"loss": step / 2, "epoch": 10 + step}, step=step)
        assert run.summary["loss"] == {"max": 0.5}
    frame = open_run(run.dir).to_pandas(columns=["loss", "lr", "epoch"])
    assert frame.to_numpy().tolist() == [[0, 0, 1, 10], [1, 0.5, 1, 11]] and not warned
    rows = rows_of(run.dir)
    assert all(row.pop("page") for row in rows) and rows == frame.to_dict("records")


def test_a_kill_loses_no_call_and_none_of_the_summary(script, tmp_path):
    script("""
        import os
        from steptally.integrations import wandb

        wandb.init(name="a", id="a", config={"optimiser": {"lr": 1}})
        wandb.define_metric("acc", summary="best", goal="maximize")
        wandb.log({"acc": 0.75, "lr": 1, "note": 1, "seen": wandb.Html("<p>")}, step=0)
        wandb.summary.update({"lr": "chosen", "note": "replaced", "best": {"at": []}})
        wandb.summary["best"]["at"].append(0)
        wandb.config.optimiser["lr"] = 2
        wandb.log({"acc": 0.5, "note": 2}, step=1000)
        wandb.log({"loss": 3}, commit=False)
        os.kill(os.getpid(), 9)
    """).finish(-9)
    killed = open_run(tmp_path / "runs/uncategorized/a")
    wait_until(lambda: read_stats(killed.path, "loss")[0])
    expected = {"acc": {"max": 0.75}, "lr": "chosen", "note": 2, "best": {"at": [0]}, "loss": 3}
    wait_until(lambda: killed.summary == expected and killed.config == {"optimiser": {"lr": 2}})
    assert killed.series("acc") == ([0, 1000], [0.75, 0.5])
    with wandb.init(id="a", resume="must") as run:
        assert (dict(run.summary), run.step) == (expected, 1001)
    assert killed.summary == expected


def test_threads_lose_no_row_and_misplace_none():
    def work(name):
        for step in range(3000):
            run.log({name: step}, step=step)

    run, interval = wandb.init(), sys.getswitchinterval()
    threads = [threading.Thread(target=work, args=[name]) for name in "abc"]
    sys.setswitchinterval(1e-6)
    try:
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
    finally:
        sys.setswitchinterval(interval)
    run.finish()
    for name in "abc":
        steps, values = read_stats(run.dir, name)
        assert steps == values and sorted(steps) == list(range(3000))


def test_keys_and_values():
    with wandb.init() as run:
        for _ in range(2):
            scores = np.array([1.0, 2.0])
            data = {"iter": 7, "eval": {"a": {"b": Tensor(0.5)}, 3: np.float32(2)}, "s": scores}
            wandb.log(data, commit=False)
            scores[:] = 0
            wandb.log({"one": np.array([4])})
        assert run.summary["iter"] == 7 and run.summary["eval"] == {"a": {"b": 0.5}, "3": 2}
        with pytest.raises(TypeError):
            wandb.log([("a", 1)], step=50)
        assert run.step == 2
    row = {"iter_": 7, "eval.a.b": 0.5, "eval.3": 2, "s": [1, 2], "one": 4}
    assert rows_of(run.dir) == [{"iter": 0} | row, {"iter": 1} | row]


def test_a_bad_value_warns_once_and_costs_no_other(warned):
    loop = {"x": 1}
    loop["again"] = loop
    with wandb.init() as run:
        wandb.log({"good": 0, "huge": 1})
        for step in range(1, 4):
            wandb.log({"good": step, "huge": 2**80}, step=step)
        for step in range(4, 6):
            wandb.log({"good": step, "odd": {1}, "loop": loop}, step=step)
        wandb.log({"other": 1}, step=math.nan)
        wandb.log({"config": OmegaConf.create({"unset": "???", "lr": 1})})
    assert read_stats(run.dir, "config.lr") == ([5], [1])
    assert read_stats(run.dir, "good") == (list(range(6)), list(range(6)))
    assert read_stats(run.dir, "odd")[1] == ["{1}"] * 2
    assert read_stats(run.dir, "other") == ([5], [1])
    subjects = [text.split()[0].strip("'") for text in warned]
    assert subjects == ["huge", "odd", "loop.again", "nan", "config.unset"]


def test_the_summary():
    with wandb.init() as run:
        wandb.log({"loss": 9.0})  # It counts, though its metric is defined later.
        wandb.define_metric("loss", summary="min")
        wandb.define_metric("loss", summary="max,mean,first,last")
        wandb.define_metric("eval/*", summary="max")
        wandb.define_metric("eval/noise", summary="none")
        for loss, score in ((1.0, math.nan), (2.0, 0.75), (4.0, 0.5)):
            wandb.log({"loss": loss, "eval/score": score, "eval/noise": 1, "eval/n": score})
        assert run.summary["eval/n"] == {"max": 0.75}
        run.summary["eval/n"] = 5
        assert run.summary.get("eval/n") == 5 and "eval/noise" not in run.summary
        wandb.log({"eval/n": 0.25, "lr": 1, "gone": 1})
        wandb.summary.lr = Tensor(3)
        wandb.summary.update({"test": {"acc": 0.5}})
        del run.summary["gone"]
    expected = {
        "loss": {"min": 1, "max": 9, "mean": 4, "first": 9, "last": 4},
        "eval/score": {"max": 0.75},
        "eval/n": {"max": 0.25},
        "lr": 3,
        "test": {"acc": 0.5},
    }
    assert open_run(run.dir).summary == run.summary._as_dict() == expected


def test_a_resumed_summary_goes_on_and_is_never_stale():
    with wandb.init(id="a") as run:
        wandb.define_metric("acc", summary="max")
        wandb.log({"acc": 0.9, "loss": np.float32(0.1), "lr": 1, "list": np.float32([0.1, 2])})
        run.summary["lr"] = "chosen"
    with wandb.init(id="a", resume="must") as run:
        wandb.define_metric("acc", summary="max")
        get_event_storage().flush_history()
        assert open_run(run.dir).summary == dict(run.summary)
        del run.summary["list"]
        assert dict(run.summary) == {"acc": {"max": 0.9}, "loss": np.float32(0.1), "lr": "chosen"}
        wandb.log({"acc": 0.5, "loss": 1.0})
    assert open_run(run.dir).summary == {"acc": {"max": 0.9}, "loss": 1.0, "lr": "chosen"}


def test_a_resume_keeps_the_statistics_that_it_does_not_define_again():
    with wandb.init(id="a"):
        wandb.define_metric("acc", summary="max,mean")
        for acc in (0.25, 1.0):
            wandb.log({"acc": acc})
    with wandb.init(id="a", resume="must") as run:
        run.summary["test"] = 1
    assert open_run(run.dir).summary == {"acc": {"max": 1, "mean": 0.625}, "test": 1}
    with wandb.init(id="a", resume="must"):
        wandb.log({"acc": 0.25})
    assert open_run(run.dir).summary["acc"] == {"max": 1, "mean": 0.5}


@pytest.mark.skipif(sys.platform != "linux", reason="it counts bytes in /proc")
@pytest.mark.parametrize("is_defined_from_the_start", [True, False])
def test_a_resume_does_not_read_the_history_for_each_key(is_defined_from_the_start):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    row = {f"eval/task{number}": number / 7 for number in range(100)}
    with wandb.init(id="a") as run:
        wandb.define_metric("eval/*", summary="max" if is_defined_from_the_start else None)
        for _ in range(1000):
            wandb.log(row)
    before = bytes_read()
    with wandb.init(id="a", resume="must"):
        wandb.define_metric("eval/*", summary="max")
        wandb.log(dict.fromkeys(row, 0.0))
    assert bytes_read() - before < 4 * Path(run.sync_dir, "history.json").stat().st_size
    assert open_run(run.dir).summary["eval/task7"] == {"max": 1}


@pytest.mark.parametrize(
    ("goal", "best"),
    [("maximize", {"max": 3}), ("minimize", {"min": 1}), (None, {"min": 1, "max": 3})],
)
def test_the_best_value(goal, best):
    with wandb.init() as run:
        wandb.define_metric("a", summary="best", goal=goal)
        for value in (1, 3, 2):
            wandb.log({"a": value})
    assert open_run(run.dir).summary == {"a": best}


def test_changes_inside_the_summary_and_the_config():
    given = {"model": {"name": "a", "layers": [1]}}
    with wandb.init(config=given) as run:
        del given["model"]["name"]
        held, run.summary["best"] = run.config.model, {"acc": 0.1, "gone": 1}
        best = run.summary["best"]
        run.summary.best.acc = 0.9
        best.setdefault("runs", []).append({"id": 1})
        best["runs"][0]["id"] = 2
        del best["gone"]
        wandb.log({"loss": 1})
        held["layers"].append(2)
        assert (run.summary["_step"], run.summary["_runtime"] > 0) == (0, True)
        assert yaml.safe_dump([dict(run.config), pickle.loads(pickle.dumps(best))])
    assert open_run(run.dir).summary == {"best": {"acc": 0.9, "runs": [{"id": 2}]}, "loss": 1}
    assert open_run(run.dir).config == {"model": {"name": "a", "layers": [1, 2]}}


def test_a_row_gets_the_axis_that_it_lacks(tmp_path):
    with wandb.init() as run:
        epoch = wandb.define_metric("epoch")
        wandb.define_metric("*", step_metric=epoch)
        wandb.define_metric("val/*", step_metric="round", step_sync=False)
        wandb.define_metric("wall", step_metric="_runtime")
        for data in ({"a": 1}, {"epoch": 4}, {"a": 2}, {"val/a": 3}, {"_own": 4}, {"wall": 5}):
            wandb.log(data)
        wandb.log({"a": 6}, step=1)
        wandb.log({"epoch": 1}, step=0)
        wandb.log({"a": 7})
        with pytest.raises(ValueError, match="glob"):
            wandb.define_metric("*/loss")
    assert [row.get("epoch") for row in logged(tmp_path / run.sync_dir)] == [
        *(None, 4, 4, None, None, None),
        *(None, 1, 4),
    ]


@pytest.mark.slow
def test_plot_draws_a_metric_against_its_axis(tmp_path):
    def plot(*options):
        command = [sys.executable, "-m", "steptally", "plot", "runs", "--key", "loss", *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    with wandb.init(name="tokens", config={"lr": 1}):
        wandb.define_metric("loss", step_metric="tokens")
        for step in range(1, 4):
            wandb.log({"tokens": step * 100_000, "loss": 1 / step})
        wandb.log({"loss": 0.9}, step=1)  # It is placed by the row that its step has.
    with wandb.init(name="plain", config={"lr": 2}):
        wandb.define_metric("loss", step_metric="never logged")
        wandb.log({"loss": 1.0})

    plain, against = plot().split("loss against tokens\n")
    assert "plain" in plain and "tokens" not in plain
    assert "300,000" in against and "not drawn" not in against
    assert "against" not in plot("--step-key", "iter")
    assert "300,000" in plot("--group-by", "lr").split("loss against tokens\n")[1]
    plot("-o", "a.svg")
    assert "<!-- tokens -->" in (tmp_path / "a.svg").read_text()


def test_a_key_that_is_no_text_costs_no_value(tmp_path):
    with wandb.init() as run:
        wandb.log({"a": 1, 3: 2})
    assert logged(tmp_path / run.sync_dir) == [{"iter": 0, "a": 1, "3": 2}]


def test_a_step_that_is_not_whole_replaces_no_value(warned):
    with wandb.init() as run:
        for value, step in enumerate([0, 0.5, 1.0, math.nan, np.arange(2), np.int64(2)]):
            wandb.log({"a": value}, step=step)
    points = sorted(zip(*read_stats(run.dir, "a"), strict=True))
    assert points == [(0, 0), (0, 1), (1, 2), (1, 3), (1, 4), (2, 5)] and len(warned) == 1


def test_an_assignment_outlasts_the_open_row():
    with wandb.init() as run:
        wandb.log({"score": 0.5, "loss": 1}, step=3)
        run.summary["score"] = 0.9
        wandb.log({"more": 2}, step=3)
    assert open_run(run.dir).summary == {"score": 0.9, "loss": 1, "more": 2}
    assert [read_stats(run.dir, key) for key in ("score", "more")] == [([3], [0.5]), ([3], [2])]


@pytest.mark.parametrize("first", [1, 2])
def test_a_repeated_step_never_mixes_with_the_earlier_attempts_row(first):
    attempts = [(9, range(3)), (1, range(first, 4))]
    for value, steps in attempts:
        with wandb.init(id="a", resume="allow") as run:
            for step in steps:
                wandb.log({"loss": value}, step=step)
                wandb.log({"acc": value}, step=step)
    expected = [{"iter": step, "loss": v, "acc": v} for v, steps in attempts for step in steps]
    assert rows_of(run.dir) == expected
    latest = ([0, 1, 2, 3], [9] * first + [1] * (4 - first))
    assert open_run(run.dir).series("acc", last_run=True) == latest


def test_late_rows_at_one_step_replace_no_value():
    with wandb.init() as run:
        wandb.log({"loss": 1}, step=5)
        for reward, step in enumerate([5, 3, 3, 5]):
            wandb.log({"reward": reward}, step=step)
    assert read_stats(run.dir, "reward") == ([5, 3, 3], [3, 1, 2])
    assert [row["reward"] for row in rows_of(run.dir)] == [3, 1, 2]
