"""`reduce=` gives what numpy gives for the raw values of all shards together."""

import itertools
import math
import random
from collections import defaultdict
from fractions import Fraction

import numpy as np
import pytest

from steptally import EventStorage, SteptallyWarning, open_run
from steptally.reading.columns import Column, by_shard, from_rows
from steptally.reading.reduction import Reducer

NAN = math.nan
REDUCTIONS = ["auto", "mean", "sum", "min", "max"]


def write(path, *shards, **options):
    """Each shard is a list of steps with their rows."""
    for rank, rows in enumerate(shards):
        with EventStorage(path, shard=f"rank{rank}", **options) as storage:
            for step, row in rows:
                storage.log(row, step=step)
    return open_run(path)


def at_one_step(path, *rows):
    return write(path, *([(0, row)] for row in rows))


def statistics(values, weights=None):
    values = np.asarray(values, float)
    weights = np.ones(len(values)) if weights is None else np.asarray(weights)
    mean = np.average(values, weights=weights)
    return {
        "r/mean": mean,
        "r/min": values.min(),
        "r/max": values.max(),
        "r/count": weights.sum(),
        "r/std": np.sqrt(np.average((values - mean) ** 2, weights=weights)),
    }


def counter(total, rate=1.0):
    return {"n/total": total, "n/per_second": rate}


@pytest.mark.parametrize("seed", range(8))
def test_random_runs_against_the_raw_values(run, seed):
    random = np.random.default_rng(seed)
    sink = ["jsonl", "csv", "tensorboard", "jsonl"][seed % 4]
    observed, plain, shards = defaultdict(list), defaultdict(dict), []
    counted = []
    for rank in range(random.integers(1, 5)):
        rows = []
        for step in random.integers(0, 12, 20).tolist():  # With gaps, repeats and late rows.
            pairs = random.uniform(0.1, 9, (random.integers(1, 6), 2))
            observed[step] += pairs.tolist()
            plain[step].setdefault(rank, []).append(x := random.normal())
            rows.append((step, statistics(*pairs.T) | {"x": x}))
        total = 0
        for step in sorted(random.integers(0, 12, 4).tolist()):
            counted.append((step, int(random.integers(1, 99))))
            total += counted[-1][1]
            rows.append((step, counter(total)))
        shards.append(rows)
    read = write(run, *shards, sinks=[sink])
    table, steps = read.to_pandas(reduce="auto").set_index("iter"), sorted(observed)

    def check(key, reduce, steps, expected):
        close = pytest.approx(expected, rel=1e-5 if sink == "tensorboard" else 1e-11, abs=1e-6)
        assert read.series(key, reduce=reduce) == (steps, close)
        assert reduce != "auto" or table[key][steps].tolist() == close

    for key in statistics([0]):
        check(key, "auto", steps, [statistics(*np.array(observed[s]).T)[key] for s in steps])
    check("x", "auto", steps, [np.concatenate([*plain[s].values()]).mean() for s in steps])
    for reduce in REDUCTIONS[1:]:
        means = [list(map(np.mean, plain[s].values())) for s in steps]
        check("x", reduce, steps, list(map(getattr(np, reduce), means)))
    steps = sorted({step for step, _ in counted})
    check("n/total", "auto", steps, [sum(n for at, n in counted if at <= s) for s in steps])


def test_what_the_storage_aggregates_in_a_stream(run):
    for rank, values in enumerate([[1.0], [2.0, 3.0, 6.0]]):
        with EventStorage(run, shard=f"rank{rank}") as storage:
            stream = storage.stream("episodes")
            for value in values:
                stream.observe("r", value)
                stream.count("n", 2**53 + 1)
            stream.step()
    stream = open_run(run).stream("episodes")
    (line,) = stream.to_polars(reduce="auto").to_dicts()
    assert [line[f"r/{name}"] for name in ("mean", "min", "max", "count")] == [3, 1, 6, 4]
    assert line["n/total"] == 4 * (2**53 + 1)
    assert "_shard" not in line
    assert stream.series("r/mean", reduce="min") == ([0], [1])
    assert stream.shard("rank1").series("r/count", reduce="auto") == ([0], [3])
    assert stream.to_pandas(reduce="sum")["_time"][0] == max(stream.series("_time")[1])


@pytest.mark.parametrize("sink", ["jsonl", "csv", "tensorboard", "mindspore"])
def test_observed_arrays_with_weights(run, sink):
    values, weights = np.random.default_rng(0).uniform(1, 2, (2, 3, 50))
    for rank in range(3):
        with EventStorage(run, shard=f"rank{rank}", sinks=[sink]) as storage:
            storage.observe("r", values[rank], weights[rank], std=True, quantiles=(1e-7, 0.999, 1))
            storage.step()
    with pytest.warns(SteptallyWarning):
        (line,) = open_run(run).to_polars(reduce="auto").drop("iter", "_time").to_dicts()
    assert line == pytest.approx(statistics(values.ravel(), weights.ravel()))


def test_std_survives_a_huge_mean(run):
    parts = [1e12 + np.array([0.0, 1.0]), 1e12 + np.array([2.0, 3.0, 4.0])]
    (std,) = at_one_step(run, *map(statistics, parts)).series("r/std", reduce="auto")[1]
    assert std == pytest.approx(math.sqrt(2), rel=1e-14)


@pytest.mark.parametrize("position", range(3))
def test_nan_shows_wherever_it_came(run, position):
    values = [1.0, 2.0]
    values.insert(position, NAN)
    read = at_one_step(run, *(statistics([value]) | {"x": value} for value in values))
    for reduce in REDUCTIONS:
        for key in ("x", "r/mean", "r/min", "r/max", "r/std"):
            assert math.isnan(read.series(key, reduce=reduce)[1][0])


def test_numbers_stay_exact(run):
    big = 2**62 + 1
    rows = [{"n": n, "lr": 0.1, "x": x} for n, x in [(big, 1e308), (big + 2, 1.5e308)] * 3]
    read = at_one_step(run, *rows)
    found = [read.series("n", reduce=reduce)[1][0] for reduce in REDUCTIONS]
    assert list(map(Fraction, found)) == [big + 1, big + 1, 6 * big + 6, big, big + 2]
    assert read.series("lr", reduce="auto")[1] == [0.1]
    assert read.series("x", reduce="auto")[1] == [pytest.approx(1.25e308)]


def test_totals_are_carried_forward_and_rates_are_not(run):
    read = write(
        run,
        [(0, counter(1)), (1, counter(2)), (2, counter(3, 9.0)), (2, counter(4, 5.0))],
        [(0, counter(10, 2.0)), (1, {"x": 0})],
    )
    assert read.series("n/total", reduce="auto") == ([0, 1, 2], [11, 12, 14])
    assert read.series("n/total", reduce="sum") == ([0, 1, 2], [11, 12, 14])
    with pytest.warns(SteptallyWarning, match="only its last counts"):
        assert read.series("n/per_second", reduce="auto") == ([0, 1, 2], [3, 1, 5])


def test_last_run_applies_to_each_shard_first(run):
    restarted = [(0, statistics([1])), (1, statistics([9])), (2, statistics([9]))]
    read = write(run, [*restarted, (1, statistics([2]))], [(1, statistics([4]))])
    assert read.series("r/mean", True, reduce="auto") == ([0, 1], [1, 3])
    assert read.series("r/mean", reduce="auto") == ([0, 1, 2], [1, 5, 9])
    assert read.series("r/mean", reduce="max") == ([0, 1, 2], [1, 5.5, 9])


@pytest.mark.parametrize("key", ["r/p0", "r/p50", "r/p99.9", "r/p100"])
def test_quantiles_are_refused(run, key):
    read = at_one_step(run, *(statistics([n]) | {key: n, "plain/p50": n} for n in (1, 2)))
    with pytest.raises(ValueError, match=r"is a quantile.*shard\(name\)"):
        read.series(key, reduce="auto")
    assert read.series(key, reduce="max") == ([0], [2])
    assert read.shard("rank0").series(key, reduce="auto") == ([0], [1])
    with pytest.warns(SteptallyWarning, match=key) as caught:
        table = read.to_pandas(reduce="auto")
    assert [warning.filename for warning in caught] == [__file__]
    assert key not in table
    assert table["plain/p50"][0] == 1.5


def test_a_statistic_of_some_shards_is_not_that_of_all(run):
    without_std = statistics([5, 9])
    del without_std["r/std"]
    read = at_one_step(run, statistics([1, 2]) | {"r/p50": 1.5}, without_std)
    for key in ("r/std", "r/p50"):
        with pytest.raises(ValueError, match="only some"):
            read.series(key, reduce="auto")


def test_a_key_that_means_two_things_is_refused(run):
    with pytest.raises(ValueError, match="mean in one row and a plain value in another"):
        at_one_step(run, statistics([1]), {"r/mean": 2}).series("r/mean", reduce="auto")


def test_a_users_own_extremes_are_known_by_name(run):
    expected = dict.fromkeys(["len/max", "max_len", "len_max", "len.max", "a/max_len"], 150)
    expected |= dict.fromkeys(["len/min", "min_len", "len_min", "len.min"], 50)
    expected |= dict.fromkeys(["mean_max_q", "max_len_frac", "tokens_per_min", "softmax"], 100)
    read = at_one_step(run, dict.fromkeys(expected, 50), dict.fromkeys(expected, 150))
    assert {key: read.series(key, reduce="auto")[1][0] for key in expected} == expected
    assert read.to_polars(reduce="auto").drop("iter", "_time").to_dicts() == [expected]


def test_of_a_steps_texts_the_last_counts_and_it_is_said(run):
    read = write(run, [(0, {"text": text, "x": x}) for text, x in [("a", 1), ("b", 2)]])
    with pytest.warns(SteptallyWarning, match="several values of 'text'"):
        assert read.series("text", reduce="auto") == ([0], ["b"])
    with pytest.warns(SteptallyWarning, match="differ in 'text', whose"):
        assert read.to_polars(reduce="auto").select("text", "x").rows() == [("b", 1.5)]


@pytest.mark.parametrize("sink", ["jsonl", "csv"])
def test_histograms(run, sink):
    for rank, values in enumerate([[1, 2, NAN], [1, 2, NAN], [NAN], [-3, 7]]):
        with EventStorage(run, shard=f"rank{rank}", sinks=[sink]) as storage:
            storage.put_histogram("h", np.array(values))
    with pytest.warns(SteptallyWarning, match="'h/edges', 'h/counts'"):
        (line,) = open_run(run).to_polars(reduce="auto").to_dicts()
    assert [line[f"h/{name}"] for name in ("min", "max", "sum", "nan")] == [-3, 7, 10, 3]


@pytest.mark.parametrize("histogram_is_last", [False, True])
def test_a_histogram_and_an_aggregate_of_one_key_share_their_extremes(
    run, warned, histogram_is_last
):
    with EventStorage(run) as storage:
        storage.observe("r", [1.0, 9.0])
        if histogram_is_last:
            storage.step()
        storage.put_histogram("r", np.array([0.0, 2.0]), step=0)
    found = [open_run(run).series(f"r/{name}", reduce="auto") for name in ("min", "mean", "max")]
    assert found == [([0], [0]), ([0], [5]), ([0], [9])]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_text_lists_and_none(run, reduce):
    first = {"same": "a", "list": [1], "one": "b", "gap": None, "text": "c", "mixed": 1}
    read = at_one_step(run, first, {"same": "a", "list": [1], "gap": 2, "text": "d", "mixed": "1"})
    with pytest.warns(SteptallyWarning, match="'text', 'mixed'"):
        (line,) = read.to_polars(reduce=reduce).drop("_time").to_dicts()
    assert line == {"iter": 0, "same": "a", "list": [1], "one": "b", "gap": 2}
    with pytest.raises(ValueError, match="not all numbers"):
        read.series("text", reduce=reduce)


def test_an_unsharded_run_and_bad_arguments(run):
    with EventStorage(run) as storage:
        for step, value in [(1, 1), (0, 2), (1, 3)]:
            storage.log({"x": value} | statistics([value]), step=step)
    read = open_run(run)
    assert read.series("x", reduce="sum") == ([0, 1], [2, 2])
    assert read.series("r/mean", reduce="auto") == ([0, 1], [2, 2])
    with pytest.raises(KeyError, match="Did you mean"):
        read.series("r/maen", reduce="auto")
    for reduce in ("median", "", False, ["sum"]):
        with pytest.raises(ValueError, match="'auto', 'mean'"):
            read.series("x", reduce=reduce)
        with pytest.raises(ValueError, match="'auto', 'mean'"):
            read.to_pandas(reduce=reduce)


def test_one_file_with_a_shard_column_and_a_row_for_each_value(tmp_path):
    lines = [
        f'{{"iter": 0, "_shard": {rank}, "{key}": {value}}}\n'
        for key in statistics([0])
        for rank, values in enumerate([[1], [2, 3, 6]])
        for value in [statistics(values)[key]]
    ]
    (tmp_path / "all.jsonl").write_text("".join(lines))
    assert open_run(tmp_path).series("r/mean", reduce="auto") == ([0], [3])


def test_a_window_that_is_written_twice_at_a_step_counts_once(run):
    for rank in range(2):
        with EventStorage(run, shard=rank) as storage:
            for value in (0.0, 10.0):
                storage.observe("r", value + rank, window=10, std=True)
                storage.log({}, step=0)
    read = open_run(run)
    found = [read.series(f"r/{name}", reduce="auto")[1] for name in ("mean", "count", "std")]
    assert found == [[5.5], [4], [pytest.approx(np.std([0, 1, 10, 11]))]]


@pytest.mark.parametrize("seed", range(30))
def test_numpy_gives_what_the_plain_pools_give(seed):
    """A column of objects is pooled in Python."""
    chance = random.Random(seed)
    rare = [NAN, math.inf, -math.inf, 1e308] * (seed % 2)
    rows = [
        {"iter": chance.randrange(12), "_shard": chance.choice("abc")}
        | dict.fromkeys(["x", "r/mean", "r/min", "r/max"], chance.choice([0.1, 0.5, -3.25, *rare]))
        | {"r/count": chance.choice([1, 2, 7] * 9 + [0, -1]), "n": chance.randrange(-2, 4)}
        | {"r/std": chance.choice([0.0, 0.3, 1e-200, *rare])}
        | {"large": 2**53 // chance.choice([1, 9]) + 1, "c/total": number, "c/per_second": 0.25}
        for number in range(chance.randrange(1, 80))
    ]
    unboxed, boxed = from_rows(rows), from_rows(rows)
    for key in rows[0].keys() - {"iter"}:
        boxed.columns[key] = Column(boxed.columns[key].values.astype(object))
    reducers = [Reducer(by_shard(table), {}) for table in (unboxed, boxed)]
    for key, reduce in itertools.product(rows[0].keys() - {"_shard"}, REDUCTIONS):
        quick, plain = (reducer.points(key, reduce) for reducer in reducers)
        assert quick.refusals == plain.refusals
        # From Python 3.12 on, `sum` corrects its rounding.
        assert quick.values.tolist() == [
            pytest.approx(value, rel=1e-13, abs=1e-13, nan_ok=True)
            if type(value) is float
            else value
            for value in plain.values.tolist()
        ]
