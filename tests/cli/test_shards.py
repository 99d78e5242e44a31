"""`ls`, `compare` and `plot` never show one shard's value as the run's."""

import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest

from steptally import EventStorage
from steptally.analysis.summary import summarise
from steptally.reading.reader import open_reader


def aggregate(value, count):
    return {f"r/{name}": value for name in ("mean", "min", "max", "p50")} | {"r/count": count}


@pytest.fixture
def uneven(run):
    """rank0 is one step ahead."""
    for rank, steps in enumerate([4, 3]):
        with EventStorage(run, shard=f"rank{rank}") as storage:
            for step in range(steps):
                storage.count("n", 10)
                storage.log(
                    {"loss": 9 - step + 2 * rank, "host": f"\x1b[2J{rank}", "phase": "train"}
                    | aggregate(step + 4 * rank, 1 + 2 * rank)
                    | ({} if rank else {"lr": 0.5})
                )
    return run


def write_rows(run, *shards):
    for rank, rows in enumerate(shards):
        (folder := run / f"rank{rank}").mkdir(parents=True)
        (folder / "history.json").write_text("".join(json.dumps(row) + "\n" for row in rows))


def listed(cli, path):
    (listing,) = json.loads(cli("ls", path, "--json").out)
    return {entry["key"]: entry for entry in listing["keys"]}


def cells(text):
    return {row[0]: row[1:] for row in (re.split(r"\s\s+", x.strip()) for x in text.splitlines())}


def test_ls(cli, uneven):
    keys = listed(cli, uneven)
    assert {key: (entry["step"], entry["last"]) for key, entry in keys.items()}.items() >= {
        "loss": (2, 8),
        "r/mean": (2, 5),
        "r/p50": (2, None),
        "host": (2, None),
        "phase": (2, "train"),
        "lr": (3, 0.5),
        "n/total": (3, 70),
    }.items()
    assert keys["loss"]["ahead"] == {"step": 3, "last": 6, "shards": ["rank0"]}
    assert keys["r/p50"]["by_shard"]["rank1"] == {"count": 3, "step": 2, "last": 6}
    table = cells(cli("ls", uneven, "--all").out)
    assert table["loss"] == ["4", "2", "8", "2 shards; rank0 ahead at step 3 with 6"]
    assert table["lr"] == ["4", "3", "0.5", "rank0"]
    assert (table["r/p50"][2], table["host"][2]) == ("3 to 6 by shard", "differs by shard")


def test_an_export_keeps_its_shards(cli, uneven, tmp_path):
    cli("export", uneven, "--to", "csv", "-o", tmp_path / "all.csv")
    assert listed(cli, tmp_path / "all.csv") == listed(cli, uneven)
    assert "[2 shards]  last 8" in cli("plot", tmp_path / "all.csv", "-k", "loss").out


def test_compare(cli, uneven):
    metrics = json.loads(cli("compare", uneven, "--json").out)["metrics"]
    loss, median = (metrics[key]["runs"][str(uneven)] for key in ("loss", "r/p50"))
    assert [loss[name] for name in ("last", "last_step", "best", "best_step")] == [8, 2, 8, 2]
    assert (median["last"], median["best"], median["by_shard"]["rank0"]["best"]) == (None, None, 3)
    table = cells(cli("compare", uneven, uneven / "rank1", "-k", "r/p50").out)
    assert table["r/p50 (min or max)"][1:] == ["6", "2", "4 or 6", "0 or 2"]
    assert cli("compare", uneven, "-k", "r/p50").out.count("3 to 6 by shard") == 2


@pytest.mark.parametrize(
    ("arguments", "legends"),
    [
        ("-k loss", {"2 shards": "8", "only the shards ahead": "6"}),
        ("-k n/total", {"2 shards": "70"}),
        ("-k loss --by-shard --last-run", {"rank0": "6", "rank1": "9"}),
        ("-k r/p50", {"rank0": "3", "rank1": "6"}),
        ("-k lr", {"rank0": "0.5"}),
    ],
)
def test_plot(cli, uneven, arguments, legends):
    drawn = cli("plot", uneven, *arguments.split()).out
    assert dict(re.findall(r"\[(.*)\]  last (.*)", drawn)) == legends


@pytest.mark.parametrize(("steps", "last"), [(3, (1, 2)), (5, (4, 1))])
def test_a_slow_step_is_waited_for_and_a_shard_that_left_is_not(cli, run, steps, last):
    def rows(count, value):
        return [{"iter": step, "_time": 600.0 * step, "x": value} for step in range(count)]

    write_rows(run, rows(steps, 1), rows(2, 3))
    entry = listed(cli, run)["x"]
    assert (entry["step"], entry["last"]) == last
    assert entry["shards"] == (["rank0"] if steps == 5 else ["rank0", "rank1"])


@pytest.mark.parametrize("seed", range(5))
def test_late_rows_count_at_their_own_steps(cli, run, seed):
    draw = random.Random(seed)
    steps = [[*draw.choices(range(20), k=30), 20, 3] for _ in range(3)]
    shards = [[{"iter": step, "x": draw.random()} for step in own] for own in steps]
    write_rows(run, *shards)
    values = {at: [r["x"] for own in shards for r in own if r["iter"] == at] for at in range(21)}
    means = {step: sum(found) / len(found) for step, found in values.items() if found}
    result = json.loads(cli("compare", run, "--json").out)["metrics"]["x"]["runs"][str(run)]
    assert result["best_step"] == max(means, key=means.get)
    assert [result["best"], result["last"]] == pytest.approx([max(means.values()), means[20]])
    assert listed(cli, run)["x"]["count"] == len(means)


@pytest.mark.slow
def test_a_summary_does_not_hold_the_rows(run):
    text = "x" * 4000
    steps = [step ^ 1 for step in range(6000)]  # Every other row is late.
    write_rows(run, *([{"iter": step, "text": text} for step in steps] for _ in range(2)))
    tracemalloc.start()
    try:
        summary = summarise(open_reader(run)).keys["text"]
        assert (summary.count, summary.last) == (6000, text)
        assert tracemalloc.get_traced_memory()[1] < 6000 * len(text)
    finally:
        tracemalloc.stop()


def test_shards_whose_steps_differ_get_a_curve_each_and_no_best(cli, run):
    write_rows(
        run, *[[{"iter": 9 * n + rank, "return": 10 * rank} for n in range(9)] for rank in (0, 1)]
    )
    assert re.findall(r"\[(.*)\]  last (.*)", cli("plot", run).out) == [
        ("rank0", "0"),
        ("rank1", "10"),
    ]
    assert "0 to 10 by shard" in cli("compare", run).out


@pytest.fixture
def sampled(run):
    """Each rank logs three rollouts and three minibatches in each of two steps."""
    for rank in range(2):
        with EventStorage(run, shard=rank, writer="thread") as storage:
            for rewards in ([0, 0, rank], [1, rank, 0]):
                for reward in rewards:
                    storage.stream("rollouts").log({"reward": reward, "tokens": [rank]})
                    storage.stream("minibatches").log({"loss": reward, "phase": "train"})
                storage.log({"lr": 1})
    return run


def test_the_shards_rollouts_are_averaged_by_the_runs_step(cli, sampled):
    def ends(*options):
        printed = cli("compare", sampled, "--json", "-k", "reward", "-k", "loss", *options)
        metrics = json.loads(printed.out)["metrics"]
        found = [
            metrics[key]["runs"][str(sampled)] for key in ("rollouts:reward", "minibatches:loss")
        ]
        return [(each["last_step"], each["last"]) for each in found], "averaged" in printed.err

    assert ends() == ([(1, 0.5), (5, 0)], True)
    assert ends("--step-key", "iter") == ([(5, 0), (5, 0)], False)
    assert re.search(r"rollouts:reward +2 +1 +0.5 ", cli("ls", sampled).out)
    assert "last 0.5" in cli("plot", sampled, "-k", "reward").out
    assert cli("plot", sampled, "-k", "lr").err == ""


def test_runs_with_and_without_shards_share_an_axis(cli, sampled, tmp_path):
    for name, steps in {"alone": 2, "died early": 1}.items():
        with EventStorage(tmp_path / name, writer="thread") as storage:
            for _ in range(steps):
                for reward in (0, 0, 0, 1):
                    storage.stream("rollouts").log({"reward": reward, "tokens": [1]})
                storage.log({"lr": 1})
    report = json.loads(cli("compare", tmp_path, "--json", "-k", "reward").out)
    found = report["metrics"]["rollouts:reward"]["runs"]
    assert {Path(name).name: (own["last_step"], own["last"]) for name, own in found.items()} == {
        "alone": (1, 0.25),
        "died early": (0, 0.25),
        sampled.name: (1, 0.5),
    }


def test_a_curve_is_split_by_shard(cli, sampled):
    legend = cli("plot", sampled, "-k", "reward", "--split-by", "_shard").out
    assert re.findall(r"_shard=(\w+)\] +last (\S+)", legend) == [
        ("rank0", "0.333333"),
        ("rank1", "0.666667"),
    ]
