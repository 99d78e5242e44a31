"""What the page is told is true: it equals the command line's, and hides nothing."""

import json
import math
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steptally import EventStorage, open_run
from steptally.analysis import charts
from steptally.analysis.catalog import Catalog
from steptally.analysis.curves import make_curve, smooth
from steptally.analysis.groups import group_runs
from steptally.analysis.panels import Plot
from steptally.analysis.selection import choose_parts, open_runs
from steptally.web.answers import Answers, as_json


@pytest.fixture
def asker(warned):
    def open_folder(*paths, step_key=None):
        answers = Answers(catalog := Catalog(paths, step_key))
        catalog.entries()

        def ask(name, **fields):
            reply = json.loads(json.dumps(as_json(answers.ask(name, fields)), allow_nan=False))
            return reply.get("answer", reply)

        return ask

    with warnings.catch_warnings():
        yield open_folder


def lines(ask, run, key, kind="value", **view):
    chart = ask("curves", run=run, keys=[key], **view)[key]
    return [line for line in chart["lines"] if line["kind"] == kind]


def plotted(top, key, *, by=(), smooth=0, step_key=None, split_by=None):
    runs = open_runs([top], step_key)
    parts, groups = choose_parts(runs, [key], None)[0], group_runs(runs, by)[0]
    plot = Plot(parts, groups, {}, "mean", smooth, False, False, False, split_by)
    (curves,) = plot.panels([key]).values()
    return curves


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "steptally", *arguments, "--json"])


def test_curves_equal_those_of_plot(asker, sweep):
    ask, runs = asker(sweep), sorted(path.name for path in sweep.iterdir())
    for key in ("loss", "reward/mean", "eval/accuracy"):
        for run, curve in zip(runs, plotted(sweep, key, smooth=0.6), strict=True):
            (line,) = lines(ask, run, key, smooth=0.6)
            assert (line["x"], line["y"]) == (curve.steps.tolist(), curve.smoothed.tolist())
    (curve,) = plotted(sweep / runs[0], "rollouts:reward", step_key="_root_iter")
    (line,) = lines(ask, runs[0], "reward", stream="rollouts")
    assert (line["x"], line["y"]) == (list(range(60)), curve.raw.tolist())
    split = lines(ask, runs[0], "reward", stream="rollouts", split_by="task")
    curves = plotted(sweep / runs[0], "rollouts:reward", split_by="task")
    assert [line["y"] for line in split] == [curve.raw.tolist() for curve in curves]
    found = ask("groups", runs=runs, by=["lr"], keys=["loss"], smooth=0.5)["loss"]["lines"]
    curves = plotted(sweep, "loss", by=["lr"], smooth=0.5)
    assert [line["y"] for line in found[1::2]] == [curve.smoothed.tolist() for curve in curves]
    assert [line["high"] for line in found[::2]] == [curve.band[1].tolist() for curve in curves]


def test_the_table_and_the_rows_equal_the_commands(asker, sweep):
    ask, compared = asker(sweep), json.loads(command("compare", sweep))["metrics"]
    for path in sweep.iterdir():
        values = ask("table", run=path.name)["values"]
        assert list(values)[:2] == ["loss", "reward/mean"]
        for key, own in values.items():
            assert own.items() >= compared[key]["runs"][str(path)].items()
    run, where = "lr1e-06-seed0", ["--where", "_root_iter=35", "--where", "*~error 503"]
    printed = command("rows", sweep / run, "--stream", "rollouts", *where, "--sort", "prompt_id")
    page = ask("rows", run=run, stream="rollouts", step=35, search="error 503", sort="prompt_id")
    rows = [ask("row", run=run, stream="rollouts", item=row["id"])["row"] for row in page["rows"]]
    assert rows == list(map(json.loads, printed.splitlines())) != []
    assert page["total"] == len(rows)


def test_one_prompt_over_training_and_groups(asker, sweep):
    ask, part = asker(sweep), {"run": "lr3e-06-seed0", "stream": "rollouts"}
    logged = list(open_run(sweep / part["run"]).stream("rollouts").rows())
    page = ask("rows", **part, step=3, group="prompt_id", sort="reward")
    for row in page["rows"]:
        same = (3, row["values"]["prompt_id"])
        own = [r["reward"] for r in logged if (r["_root_iter"], r["prompt_id"]) == same]
        assert (row["group"]["count"], row["group"]["mean"]) == (len(own), np.mean(own))
    first = ask("row", **part, item=page["rows"][0]["id"])
    pages = [
        ask("rows", **part, same=["prompt_id", first["tags"]["prompt_id"]], start=start)["rows"]
        for start in range(0, 250, 50)
    ]
    steps = [r["_root_iter"] for r in logged if r["prompt_id"] == first["row"]["prompt_id"]]
    assert [row["step"] for rows in pages for row in rows] == steps
    assert ask("rows", **part, all_steps=True)["total"] is None  # The rest were not read.
    assert ask("rows", **part, all_steps=True, sort="reward")["total"] == len(logged)
    assert "no key 'rewrd'" in ask("rows", **part, where=["rewrd<1"])["error"]


def test_an_ending_a_rewind_and_a_nan_are_shown(asker, sweep):
    ask = asker(sweep)
    marks = [m for m in ask("marks", run="lr1e-06-seed0")["marks"] if m["kind"] == "ending"]
    assert [(mark["x"], mark["title"]) for mark in marks] == [(26, "failed")]
    assert lines(ask, "lr1e-06-seed0", "loss", "rewound")[0]["x"] == list(range(20, 27))
    assert lines(ask, "lr3e-06-seed1", "loss", "nan")[0]["x"] == list(range(52, 60))
    (alert,) = ask("marks", run="lr3e-06-seed1")["marks"]
    assert (alert["kind"], alert["x"], alert["title"]) == ("alert", 52, "loss became NaN")
    assert ask("marks", run="lr1e-06-seed1") == {"marks": [], "dropped": 0}
    chart = ask("curves", run="lr1e-06-seed1", keys=["loss"], log_x=True)["loss"]
    assert chart["lines"][0]["x"][0] == 1 and "x is not above zero" in chart["notes"][0]


@pytest.mark.slow
def test_a_spike_in_ten_million_points_shows_at_every_zoom():
    count, spike = 10_000_000, 7_654_321
    values = np.random.default_rng(0).random(count)
    values[spike] = 50
    curve = make_curve("", 0, (np.arange(count), values), 0.99, log=False)
    for width in (count, 10**6, 54_321, 1000, 3):
        for log_x in (False, True):
            view = charts.View(start=spike - width / 3, end=spike + width, slices=64, log_x=log_x)
            (raw,) = charts._line("", "", curve, curve.raw, view)
            (mean,) = charts._line("", "", curve, curve.smoothed, view)
            assert raw["x"][raw["y"].argmax()] == spike and len(raw["x"]) < 400
            assert (mean["y"] == curve.smoothed[mean["x"].astype(int)]).all()


@pytest.mark.parametrize("weight", [0.3, 0.99, 0.9999])
def test_smoothing_is_the_plain_moving_average(weight):
    values, total, count, plain = np.random.default_rng(0).lognormal(0, 5, 40_000), 0, 0, []
    for value in values:
        total, count = total * weight + value, count * weight + 1
        plain.append(total / count)
    assert smooth(values, weight) == pytest.approx(plain, rel=1e-9)


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.integers(1, 3000), st.booleans(), st.booleans())
def test_any_window_keeps_its_extremes_and_its_ends(seed, count, is_whole, log_x):
    random = np.random.default_rng(seed)
    xs = random.integers(1, 9, count).cumsum() - random.integers(0, 20)
    xs = xs if is_whole else xs * 10.0 ** random.integers(-9, 9)
    start, end = np.sort(random.uniform(xs[0] - abs(xs[0]), 1.2 * abs(xs[-1]), 2))
    curve = make_curve("", 0, (xs, random.normal(size=count)), 0, log=False)
    found = charts._line("", "", curve, curve.raw, charts.View("", start, end, 32, log_x=log_x))
    inside = (start <= xs) & (xs <= end) & ((xs > 0) | (not log_x))
    if inside.any():
        (line,) = found
        assert (np.diff(line["x"]) > 0).all() and len(line["x"]) < 200
        assert {curve.raw[inside].min(), curve.raw[inside].max()} <= set(line["y"])
        assert {xs[inside][0], xs[inside][-1]} <= set(line["x"])


def test_smoothing_does_not_change_with_the_zoom(asker, run):
    with EventStorage(run) as storage:
        storage.log_batch({"loss": np.random.default_rng(0).random(50_000)})
    ask, (curve,) = asker(run), plotted(run, "loss", smooth=0.95)
    for window in ({}, {"start": 20_000, "end": 30_000}, {"start": 25_000, "end": 25_010}):
        (line,) = lines(ask, "run", "loss", smooth=0.95, **window)
        assert line["y"] == curve.smoothed[np.array(line["x"], int)].tolist()


def test_a_grown_line_is_sent_as_its_new_points_and_a_rewound_one_whole(asker, run):
    draw = np.random.default_rng(0).random
    with EventStorage(run) as storage:
        storage.log_batch({"loss": draw(20_000)})
        storage.flush_sync()
        (old,) = lines(ask := asker(run), "run", "loss")
        storage.log_batch({"loss": draw(100)})
    (new,), (whole,) = (lines(ask, "run", "loss", have=have) for have in ([old["tag"]], []))
    assert new["after"] == old["tag"] and len(new["y"]) < len(whole["y"]) / 6
    assert old["y"][: old["settled"]] + new["y"] == whole["y"]
    with EventStorage(run, resume=100) as storage:
        storage.log_batch({"loss": draw(20_000)})
    assert lines(ask, "run", "loss", have=[old["tag"]])[0]["after"] is None


def test_a_lagging_shard_is_a_line_of_its_own(asker, run):
    for shard, count in enumerate((5, 3)):
        with EventStorage(run, shard=shard) as storage:
            storage.log_batch({"loss": np.full(count, shard + 1.0)})
    ask = asker(run)
    (both,), (ahead,) = (lines(ask, "run", "loss", kind) for kind in ("value", "ahead"))
    assert (both["y"], ahead["x"], ahead["y"]) == ([1.5] * 3, [3, 4], [1, 1])
    assert ask("table", run="run")["values"]["loss"]["ahead"]["step"] == 4


def test_dropped_rows_are_counted(asker, run):
    with EventStorage(run, max_pending_bytes=1 << 16, on_full="drop") as storage:
        while not storage.stats().dropped:
            storage.log({"text": "x" * 20_000})
        dropped = storage.stats().dropped
    assert asker(run)("marks", run="run")["dropped"] == dropped


def test_other_axes(asker, run):
    with EventStorage(run) as storage:
        for step in range(6):
            storage.stream("eval").log({"acc": step})
            storage.log({"loss": step, "epoch": step // 2} if step < 5 else {"loss": 9})
    ask = asker(run)
    chart = ask("curves", run="run", keys=["loss"], x="key:epoch")["loss"]
    assert [(line["x"], line["y"]) for line in chart["lines"]] == [([0, 1, 2], [0.5, 2.5, 4])]
    assert chart["notes"] == ["not drawn: 1 point(s) that have no value on this axis."]
    assert lines(ask, "run", "acc", stream="eval", x="key:loss")[0]["x"] == [0, 1, 2, 3, 4, 9]
    times = open_run(run).series("_time")[1]
    (line,) = lines(ask, "run", "loss", x="time")
    assert line["x"] == [(time - times[0]) / 60 for time in times]
    assert (
        "no nothing" in ask("curves", run="run", keys=["loss"], x="key:nothing")["loss"]["notes"][0]
    )


def test_numbers_that_a_browser_would_spoil_come_as_text(asker, run):
    with EventStorage(run) as storage:
        storage.log({"id": 2**60 + 1, "logprobs": [-math.inf, 0.5], "loss": math.nan})
    (row,) = (ask := asker(run))("rows", run="run")["rows"]
    whole = ask("row", run="run", item=row["id"])["row"]
    assert (whole["id"], whole["logprobs"], whole["loss"]) == (str(2**60 + 1), ["-inf", 0.5], "nan")


def test_media_and_histograms_by_step(asker, run):
    with EventStorage(run) as storage:
        for step in (0, 10):
            storage.iter = step
            storage.put_histogram("weights", [step, step + 1, step + 1, math.nan], bins=2)
            storage.put_text("note", f"at {step} " * 30)
            storage.put_artifact("page", ".html", lambda path: open(path, "w").close())
    ask = asker(run)
    keys = ask("keys", run="run")
    assert (keys["numbers"], keys["histograms"], keys["texts"]) == ([], ["weights"], ["note"])
    assert ask("media", run="run", item="note", step=2)["items"][0]["value"] == "at 0 " * 30
    assert [*ask("media", run="run", item="page")["items"][0]["files"].values()] == [
        "page/step_10.html"
    ]
    found = ask("histogram", run="run", item="weights", step=9)
    assert (found["items"][0]["counts"], found["items"][0]["nan"]) == ([1, 2], 1)
    assert np.sum(found["shares"], axis=0) == pytest.approx([1, 1], abs=1e-3)


def test_the_timeline_has_every_span_and_the_stall(asker, sweep, stalled):
    found = asker(sweep)("timeline", run=stalled, step=44, count=2)
    trace = open_run(sweep / stalled).stream("_trace")
    keys = sorted(span["key"] for lane in found["lanes"] for span in lane["spans"])
    assert keys == sorted(row["key"] for row in trace.rows() if row["_root_iter"] in (44, 45))
    assert any(stall["stack"].endswith("in save_checkpoint") for stall in found["stalls"])


def test_other_tools_logs_damage_and_a_deleted_run(asker, tmp_path):
    for name in ("lightning", "damaged", "gone"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.csv").write_text("step,loss\n0,2\n5,1\n")
    (tmp_path / "damaged/history.json").write_text(
        '{"iter":0,"loss":3}\n{oops\n{"iter":2,"loss":1}\n'
    )
    ask = asker(tmp_path)
    shutil.rmtree(tmp_path / "gone")
    assert lines(ask, "lightning", "loss")[0]["x"] == [0, 5]
    assert ask("keys", run="gone")["error"] == "gone is no longer there."
    answers = Answers(catalog := Catalog([tmp_path], None))
    assert list(catalog.entries()) == ["damaged", "lightning"]
    (note,) = answers.ask("keys", {"run": "damaged"})["notes"]
    assert note.startswith("damaged/history.json") and "line 2" in note


def test_a_damaged_run_does_not_hide_its_group(asker, tmp_path):
    for name in "abc":
        with EventStorage(tmp_path / name, config={"lr": 1}) as storage:
            storage.log({"loss": ord(name)})
    (tmp_path / "c/.steptally/run.json").write_text('{"format": 99}')
    chart = asker(tmp_path)("groups", runs=[*"abc"], by=["lr"], keys=["loss"])["loss"]
    assert [line["y"] for line in chart["lines"] if line["kind"] == "value"] == [[97.5]]
    assert any(note.startswith("c has format version 99") for note in chart["notes"])


def test_a_stream_within_one_step_keeps_its_points_on_its_own_axes(asker, run):
    with EventStorage(run) as storage:
        for update in range(4):
            storage.stream("learner").log({"loss": update, "frames": 100 * update})
    for ask, name, stream in (
        (asker(run), "run", "learner"),
        (asker(run / "learner"), "learner", ""),
    ):
        frames = "key:learner:frames" if stream else "key:frames"
        (line,) = lines(ask, name, "loss", stream=stream, x=frames)
        assert (line["x"], line["y"]) == ([0, 100, 200, 300], [0, 1, 2, 3])
        assert lines(ask, name, "loss", stream=stream, x="time")[0]["y"] == [0, 1, 2, 3]


def test_a_streams_folder_has_the_same_steps_in_its_curves_as_in_its_rows(asker, sweep):
    ask = asker(sweep / "lr3e-06-seed0/rollouts")
    (line,) = lines(ask, "rollouts", "reward")
    rewards = [row["values"]["reward"] for row in ask("rows", run="rollouts", step=35)["rows"]]
    assert (line["x"], line["y"][35]) == (list(range(60)), pytest.approx(np.mean(rewards)))


def test_the_table_has_a_foreign_logs_step_and_tells_long_settings_apart(asker, tmp_path):
    for name in "ab":
        with EventStorage(tmp_path / name, config={"system": "Be brief. " * 50 + name}):
            pass
    (tmp_path / "c").mkdir()
    (tmp_path / "c/metrics.csv").write_text("step,loss,acc\n0,2,0\n5,1,\n")
    a, b, c = (asker(tmp_path)("table", run=name) for name in "abc")
    assert a["config"] != b["config"] and (a["step"], c["step"]) == (None, 5)


def test_media_say_how_many_rows_a_step_has_and_when_each_was_logged(asker, run):
    with EventStorage(run) as storage:
        for number in range(20):
            storage.stream("samples").log({"text": f"sample {number}", "text/caption": "a caption"})
    found = (ask := asker(run))("media", run="run", stream="samples", item="text")
    times = open_run(run).stream("samples").series("_time")[1]
    assert (found["total"], [item["time"] for item in found["items"]]) == (20, times[-16:])
    assert ask("rows", run="run", stream="samples")["rows"][0]["gists"] == ["sample 0"]


def test_a_filter_prefers_the_rows_own_step_to_the_runs(run, asker):
    with EventStorage(run) as storage:
        for turn in range(3):
            storage.stream("rollouts").log({"step": turn})
    page = asker(run)("rows", run="run", stream="rollouts", where=["step>0", "row<2"])
    assert [row["values"]["step"] for row in page["rows"]] == [1]
