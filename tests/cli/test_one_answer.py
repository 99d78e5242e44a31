"""The API and each command give one answer, whatever the shards, repeated steps and attempts."""

import json
import random
from contextlib import ExitStack
from statistics import fmean

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from steptally import EventStorage, open_run
from steptally.analysis.live import WatchedPoints
from steptally.cli import image_plot
from steptally.integrations import wandb
from steptally.reading.pooling import needed_for

# How the values that count at a step are pooled, of all shards and rows.
POOLS = {"loss": fmean, "length/max": max, "r/mean": fmean, "r/count": len}


def write(run, shards, attempts, rows_a_step, after_each_step):
    """Return the values that count at each step: those of the last attempt that was there."""
    chance, counting = random.Random(0), {}
    for steps in attempts:
        own = {}
        with ExitStack() as stack:
            options = {"config": {"algo": "a"}, "sinks": ["jsonl"]}
            storages = [stack.enter_context(EventStorage(run, shard=s, **options)) for s in shards]
            for step in steps:
                for storage in storages:
                    for _ in range(chance.randint(1, rows_a_step)):
                        own.setdefault(step, []).append(value := chance.random())
                        row = dict.fromkeys(["loss", "length/max", "r/mean", "r/min"], value)
                        storage.log(row | {"r/max": value, "r/count": 1}, step=step)
                    storage.flush_history()
                after_each_step()
        counting |= own
    return dict(sorted(counting.items()))


@pytest.mark.parametrize("shards", [[None], ["rank0", "rank1"]], ids=["alone", "shards"])
@pytest.mark.parametrize(
    ("attempts", "rows_a_step"),
    [([range(4)], 1), ([[0, 1, 3, 1, 2]], 3), ([range(4), range(1, 3), range(2, 6)], 3)],
    ids=["plain", "repeats", "attempts"],
)
def test_one_answer(cli, run, monkeypatch, shards, attempts, rows_a_step):
    watched = WatchedPoints(run, tuple(POOLS), None)
    counting = write(run, shards, attempts, rows_a_step, watched.update)
    steps, panels = list(counting), {}
    monkeypatch.setattr(image_plot, "save", lambda drawn, *_, **__: panels.update(drawn))
    (listing,) = json.loads(cli("ls", run, "--json").out)
    report = json.loads(cli("compare", run, "--all", "--group-by", "algo", "--json").out)

    for key, pool in POOLS.items():
        values = [pool(counting[step]) for step in steps]
        series = (steps, pytest.approx(values))
        assert open_run(run).series(key, reduce="auto") == series
        for columns in (None, [key]):
            table = open_run(run).to_pandas(reduce="auto", columns=columns)
            assert (table["iter"].tolist(), table[key].tolist()) == series
        for options in ([], ["--group-by", "algo"]):
            cli("plot", run, "-k", key, "-o", "unused.png", *options)
            (curve,) = panels.pop(key)
            assert (curve.steps.tolist(), curve.raw.tolist()) == series
        (line,) = watched.series[key].lines.values()
        assert tuple(map(list, line)) == series

        last = pytest.approx(values[-1])
        (entry,) = (entry for entry in listing["keys"] if entry["key"] == key)
        assert (entry["count"], entry["step"], entry["last"]) == (len(steps), steps[-1], last)
        result, best = report["metrics"][key]["runs"][str(run)], min if key == "loss" else max
        assert (result["last"], result["best"]) == (last, pytest.approx(best(values)))
        assert result["best_step"] == steps[values.index(best(values))]
        assert report["groups"][0]["metrics"][key]["value"] == last
        assert cli("compare", run, "--table", "-k", key).out.split()[-1] == f"{values[-1]:.6g}"


def test_steps_that_the_latest_attempt_has_not_reached_are_pointed_out(cli, run):
    write(run, [None], [range(4), [1]], 1, lambda: None)
    for command in ("ls", "compare", "plot"):
        assert cli(command, run).err.count("are an earlier attempt's") == 1


def test_watch_shows_each_shard_where_they_have_no_value_together(run):
    for rank in range(2):
        with EventStorage(run, shard=rank) as storage:
            storage.observe("r", [rank], quantiles=(0.5,))
            storage.step()
    (watched := WatchedPoints(run, ("r/p50",), None)).update()
    lines = {name: tuple(map(list, line)) for name, line in watched.series["r/p50"].lines.items()}
    assert lines == {"rank0": ([0], [0]), "rank1": ([0], [1])}


def test_a_key_holds_none_of_the_other_keys_of_its_prefix():
    assert needed_for(["layers/7"]) == {"iter", "_time", "_shard", "layers/7"}


def test_another_tools_restart_is_known_by_its_new_file_or_else_pointed_out(cli, tmp_path):
    (tmp_path / "events").mkdir()
    for start, losses in enumerate([{0: 9, 1: 1}, {1: 5}], start=1):
        with (tmp_path / f"events/events.out.tfevents.{start}").open("wb") as file:
            for step, loss in losses.items():
                summary = Summary(value=[Summary.Value(tag="loss", simple_value=loss)])
                event = Event(step=step, wall_time=100.0 * start + step, summary=summary)
                RecordWriter(file).write(event.SerializeToString())
    assert open_run(tmp_path / "events").series("loss", reduce="auto") == ([0, 1], [9, 5])
    printed = cli("compare", tmp_path / "events", "--table")
    assert (printed.out.split()[-1], printed.err) == ("5", "")

    (tmp_path / "a.csv").write_text("step,loss\n0,9\n1,1\n0,8\n1,5\n")
    printed = cli("compare", tmp_path / "a.csv", "--table")
    assert printed.out.split()[-1] == "3" and "steps go back" in printed.err


def test_a_value_that_the_wandb_layer_replaced_is_gone_in_watch_too(tmp_path):
    with wandb.init(dir=tmp_path):
        wandb.log({"x": 1.0}, step=0)
        wandb.log({"x": 3.0}, step=0)
    run = open_run(tmp_path)
    (watched := WatchedPoints(run.path, ("x",), None)).update()
    assert watched.series["x"].whole == run.series("x", reduce="auto") == ([0], [3.0])


def test_a_shard_that_has_gone_on_without_a_key_is_not_waited_for(cli, run):
    logs = {"a": {0: "loss", 1: "other", 2: "other"}, "b": {1: "loss", 2: "loss", 5: "loss"}}
    for shard, keys in logs.items():
        with EventStorage(run, shard=shard) as storage:
            for step, key in keys.items():
                storage.log({key: step}, step=step)
    (listing,) = json.loads(cli("ls", run, "--json").out)
    assert {line["key"]: line["last"] for line in listing["keys"]} == {"loss": 5, "other": 2}
