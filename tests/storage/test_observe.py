"""`observe` of arrays, with its options, and the row that aggregates join. numpy is the judge."""

import itertools
import json
import math
import sys
import threading
import tracemalloc
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steptally import EventStorage, QueueFullError, open_run

from support import Tensor, json_rows, logged, series

QUANTILES = (0, 0.01, 0.25, 0.5, 0.9, 0.999, 1)
NAMES = ("p0", "p1", "p25", "p50", "p90", "p99.9", "p100")


@pytest.fixture
def storage():
    with EventStorage(None) as opened:
        yield opened


def end_step(storage, key="r"):
    """Return the key's statistics by their short names."""
    storage.log({"end": 1})
    row = storage.get_last()
    return {name.removeprefix(f"{key}/"): row[name] for name in row if name.startswith(f"{key}/")}


def truth(values, weights):
    values, weights = np.array(values, float), np.array(weights, float)
    values, weights = values[weights > 0], weights[weights > 0]
    mean = np.average(values, weights=weights)
    return {
        "mean": pytest.approx(mean, abs=1e-9),
        "min": values.min(),
        "max": values.max(),
        "count": pytest.approx(weights.sum()),
        "std": pytest.approx(np.average((values - mean) ** 2, weights=weights) ** 0.5, abs=1e-9),
        **dict(zip(NAMES, np.quantile(values, QUANTILES), strict=True)),
    }


@st.composite
def an_observation(draw):
    value = st.floats(-1000, 1000) | st.integers(-1000, 1000) | st.booleans()
    weight = st.sampled_from([0, 1, 2, 0.5, True, False, 0.0])
    if draw(st.booleans()):
        return draw(value), draw(weight)
    values = draw(st.lists(value, max_size=8))
    each = st.lists(weight, min_size=len(values), max_size=len(values))
    form = st.sampled_from([list, tuple, np.array, deque, pd.Series])
    return draw(form)(values), draw(weight | each.map(draw(form)))


@settings(max_examples=150)
@given(
    steps=st.lists(st.lists(an_observation(), max_size=5), max_size=4),
    window=st.sampled_from([None, 1, 3, 10]),
    is_plain=st.booleans(),
)
def test_any_observations_give_what_numpy_gives(steps, window, is_plain):
    options = {} if is_plain else {"std": True, "quantiles": QUANTILES}
    with EventStorage(None) as storage:
        kept = []
        for observations in steps:
            new = []
            for value, weight in observations:
                storage.observe("r", value, weight, window=window, **options)
                pairs = np.broadcast(np.array(value, float), np.array(weight, float))
                new += [pair for pair in pairs if pair[1]]
            kept = (kept + new)[-window:] if window else new
            expected = truth(*zip(*kept, strict=True)) if new else {}
            assert end_step(storage) == dict(list(expected.items())[: 4 if is_plain else None])


@pytest.mark.parametrize("count", [1, 511, 512, 513, 514, 2000])
@pytest.mark.parametrize("kind", [float, int, bool, np.float32, np.int8, np.bool_])
def test_single_numbers_in_any_count(storage, count, kind):
    values = [kind(n % 7) for n in range(count)]
    with storage.scope("s"):
        for value in values:
            storage.observe("r", value)
            storage.observe("r", value, 2)
            storage.observe("r", value, weight=0.5)
    found = end_step(storage, "s/r")
    assert found == dict(list(truth(values, [3.5] * count).items())[:4])
    assert type(found["max"]) is (float if kind in (float, np.float32) else int)


@pytest.mark.parametrize(
    "form",
    [
        np.array,
        np.asfortranarray,
        np.matrix,
        Tensor,
        pd.DataFrame,
        lambda rows: np.array(rows, ">f2"),
        lambda rows: np.array(rows, object),
        lambda rows: np.array(rows).repeat(2, axis=1)[:, ::2],
        lambda rows: [Tensor(row) for row in rows],
        lambda rows: deque([rows[0], [rows[1][0], Tensor(rows[1][1])], np.array(rows[2])]),
        lambda rows: np.array(rows, np.longdouble),
    ],
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_mask_hides_even_nan(storage, form):
    values = [[1.0, math.nan], [5.0, 3.0], [math.inf, 3.0]]
    storage.observe("r", form(values), np.isfinite(values))
    storage.observe("r", form(values), form([[1, 0], [1, 1], [0, 1]]))
    storage.observe("r", np.ma.masked_invalid(values))
    storage.observe("r", list(np.ma.masked_invalid(values)))
    storage.observe("r", form(values), np.ma.array(np.ones((3, 2)), mask=~np.isfinite(values)))
    assert end_step(storage) == {"mean": 3.0, "min": 1.0, "max": 5.0, "count": 20}


def test_narrow_types_do_not_overflow_or_round(storage):
    for values in (np.full(70_000, 60_000, "f2"), np.full(300, 255, "u1"), np.full(4, 2**62)):
        storage.observe("r", values, np.full(values.shape, 200, "u1"))
        storage.observe("r", values, 200)
        first = values[0].item()
        assert end_step(storage) == {
            "mean": first,
            "min": first,
            "max": first,
            "count": 400 * len(values),
        }


def test_values_are_taken_at_the_call(storage):
    values = np.array([1.0, 3.0])
    storage.observe("r", values, quantiles=[0.5])
    storage.observe("w", values, window=5)
    values[:] = 0
    assert end_step(storage)["p50"] == storage.get_last()["w/mean"] == 2.0


def test_without_any_weight_a_key_writes_nothing(run):
    with EventStorage(run) as storage:
        storage.observe("r", 1.0, window=3)
        storage.step()
        storage.observe("r", [], window=3)
        storage.observe("r", [math.nan], [False], window=3)
        storage.observe("r", np.ones(3), 0, window=3)
        storage.step()
    assert [row["iter"] for row in json_rows(run)] == [0]


@pytest.mark.parametrize("count", [3, 30_000])
def test_nan_shows_in_every_statistic_but_the_count(storage, count):
    for values in ([1.0] * count, [math.nan, math.inf], 2.0):
        storage.observe("r", values, std=True, quantiles=(0, 0.5))
    found = end_step(storage)
    assert found.pop("count") == count + 3
    assert [math.isnan(value) for value in found.values()] == [True] * 6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("repeats", [1, 10_000])
def test_infinities_spoil_only_the_quantiles_that_they_touch(storage, repeats):
    storage.observe("r", [-math.inf, 1, 2, 3, math.inf] * repeats, quantiles=(0, 0.5, 0.99))
    found = end_step(storage)
    assert (found["p0"], found["p50"], found["p99"]) == (-math.inf, 2, math.inf)


def test_std_is_stable_when_the_mean_is_far_larger(storage):
    values = 1e12 + np.random.default_rng(0).normal(0, 0.01, 5000)
    for value in values[:2000].tolist():
        storage.observe("r", value, std=True)
    storage.observe("r", values[2000:], std=True)
    assert end_step(storage)["std"] == pytest.approx((values - 1e12).std(), rel=1e-9)


SHAPES = {
    "latencies": lambda random, n: random.lognormal(0, 3, n),
    "both signs": lambda random, n: random.normal(size=n),
    "0 or 1": lambda random, n: random.integers(0, 2, n),
    "near 1": lambda random, n: random.normal(1, 1e-4, n),
    "a gap at the median": lambda random, n: np.resize([-1.001, 1, -1, 1.001], n),
    "zeros": lambda random, n: random.choice([0.0, -0.0, 1.0], n),
    "tiny": lambda random, n: random.random(n) * 1e-300,
    "every size": lambda random, n: random.choice([-1, 1], n) * 10 ** random.uniform(-300, 300, n),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("count", [10_000, 10_001, 200_000])
def test_quantiles_are_exact_and_then_within_a_hundredth(storage, shape, count):
    values = SHAPES[shape](np.random.default_rng(count), count)
    for part in np.array_split(values, 23):
        storage.observe("r", part, quantiles=QUANTILES)
    found = end_step(storage)
    error = 0 if count <= 10_000 or shape == "0 or 1" else 0.01
    expected = pytest.approx(np.quantile(values, QUANTILES).tolist(), rel=error, abs=0)
    assert [found[name] for name in NAMES] == expected


def test_millions_of_values_take_little_memory(storage):
    values = np.random.default_rng(0).lognormal(size=(1500, 2000)).astype("f4").T
    mask = values > 0.1
    tracemalloc.start()
    storage.observe("r", values, mask, std=True, quantiles=QUANTILES)
    found = end_step(storage)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["count"] == mask.sum()
    assert peak < 5e6


def test_quantiles_however_they_are_given(storage):
    for wanted in ([0.9, 0.3], np.array([0.3, 0.9], "f4"), iter([0.3, 0.9, 0.3])):
        storage.observe("r", 1, quantiles=wanted)
    assert list(end_step(storage))[4:] == ["p30", "p90"]
    storage.observe("r", 1, quantiles=0.07)
    assert list(end_step(storage))[4:] == ["p7"]


def test_a_long_window(storage):
    for part in np.array_split(np.arange(100_000), 70):
        storage.observe("r", part, window=30_000)
    assert end_step(storage) == {"mean": 84_999.5, "min": 70_000, "max": 99_999, "count": 30_000}


def test_a_window_can_change_between_steps(storage):
    means = []
    for value, window in [(1, 3), (2, 3), (6, 3), (4, 2), (8, 9), (7, None), (1, 9)]:
        storage.observe("r", value, window=window)
        means.append(end_step(storage)["mean"])
    assert means == [1, 1.5, 3, 5, 6, 7, 1]


BAD = [
    (ValueError, ([1, 2], [1, 1, 1]), {}),
    (ValueError, (np.ones((2, 2)), np.ones(2)), {}),
    (ValueError, ([1, 2], [1]), {}),
    (ValueError, ([1, 2], [1, -1]), {}),
    (ValueError, ([1, 2], [1, math.nan]), {}),
    (ValueError, ([1, 2], math.inf), {}),
    (TypeError, (1, [1, 1]), {}),
    (TypeError, ([1, 2], ["a", "b"]), {}),
    (TypeError, ("12",), {}),
    (TypeError, ([1, "2"],), {}),
    (TypeError, ([1, None],), {}),
    (TypeError, ([[1], [2, 3]],), {}),
    (TypeError, ({"a": 1},), {}),
    (TypeError, ({1, 2},), {}),
    (TypeError, (np.ones(2, complex),), {}),
    (TypeError, (np.ones(2, "m8[s]"),), {}),
    (ValueError, (1.0,), {"quantiles": (0.5, 99)}),
    (ValueError, (1.0,), {"quantiles": (math.nan,)}),
    (ValueError, (1.0,), {"quantiles": np.linspace(0, 1, 5000)}),
    (TypeError, (1.0,), {"quantiles": "0.5"}),
    (TypeError, (1.0,), {"quantiles": True}),
    (TypeError, (1.0,), {"quantiles": [[0.5]]}),
    (TypeError, (1.0,), {"std": "yes"}),
    (ValueError, (1.0,), {"window": 0}),
    (ValueError, (1.0,), {"window": 10**9}),
    (ValueError, (1.0,), {"window": 2.5}),
]


@pytest.mark.parametrize(("error", "arguments", "options"), BAD)
@pytest.mark.parametrize("earlier", [{}, {"std": True, "quantiles": [0.5], "window": 9}])
def test_bad_input_names_the_key_and_costs_nothing(storage, error, arguments, options, earlier):
    storage.observe("culprit", 4.0, **earlier)
    with pytest.raises(error, match="culprit"):
        storage.observe("culprit", *arguments, **earlier | options)
    if options:
        with pytest.raises(error, match="culprit"):
            storage.timer("culprit", **options)
    found = end_step(storage, "culprit")
    assert (found["mean"], found["count"]) == (4, 1)


@pytest.mark.parametrize("other", [{"std": True}, {"quantiles": [0.5]}, {"window": 2}])
def test_a_key_keeps_its_options_for_a_step(storage, other):
    for first, second in [({}, other), (other, {})]:
        storage.observe("culprit", 1.0, **first)
        with pytest.raises(ValueError, match=r"'culprit' has .* in this step"):
            storage.observe("culprit", 9.0, **second)
        with pytest.raises(ValueError, match=r"'culprit' has .* in this step"):
            storage.timer("culprit", **second)
        assert end_step(storage, "culprit")["max"] == 1


def test_a_timer_takes_the_options_and_never_hides_its_blocks_error(storage):
    for _ in range(3):
        with storage.timer("r", std=True, quantiles=[0.5], window=2):
            pass
    found = end_step(storage)
    assert list(found) == ["mean", "min", "max", "count", "std", "p50"]
    assert found["count"] == 2
    with pytest.raises(KeyError), storage.timer("r"):
        storage.observe("r", 1.0, std=True)
        raise KeyError


def test_plain_observations_need_no_numpy(script):
    out, _ = script("""
        import sys
        from steptally import EventStorage

        with EventStorage(None, trace=True) as storage:
            for n in range(2000):
                with storage.timer("t"):
                    storage.observe("r", n, 2.0)
        print("numpy" in sys.modules)
    """).finish()
    assert out == "False\n"


def test_threads_lose_no_value_while_steps_end(run):
    def work(_):
        ready.wait()
        for n in range(20_000):
            storage.observe("plain", 1.0)
            if n % 100 == 0:
                storage.observe("more", [1.0, 1.0], quantiles=[0.5])
                storage.log({"n": n}, step=storage.iter + n % 200)

    ready = threading.Barrier(4)
    with EventStorage(run) as storage, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sum(count for _, count in series(run, "plain/count")) == 80_000
    assert sum(count for _, count in series(run, "more/count")) == 1600


def test_no_value_is_lost_between_the_core_and_python(run):
    """The core begins keys and ends steps with no lock, while other threads are in Python."""

    def work(kind):
        ready.wait()
        for n in range(1500):
            storage.observe("r", [1.0] if kind == 0 else 1.0)
            if kind == 1 and n % 9 == 0:
                storage.count("frames")
            if kind == 2 and n % 500 < 100:
                storage.observe("more", np.ones(3000), std=True)
            if kind > 1 and n % 2:
                storage.step()

    ready, interval = threading.Barrier(4), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with EventStorage(run) as storage, ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert sum(count for _, count in series(run, "r/count")) == 6000
    assert sum(count for _, count in series(run, "more/count")) == 900_000
    assert series(run, "frames/total")[-1][1] == 167


@pytest.mark.parametrize("options", [None, {}, {"std": True}])
def test_a_step_that_ends_at_any_instant_of_an_observation_loses_nothing(run, options):
    def profile(frame, event, _):
        if event in ("call", "c_return") and next(events) == instant:
            storage.step()
            storage.observe("r", 1.0)

    with EventStorage(run) as storage:
        for instant in range(200):
            events = itertools.count()
            storage.observe("r", 1.0)
            sys.setprofile(profile)
            try:
                if options is None:
                    storage.count("frames")
                else:
                    storage.observe("more" if options else "r", [1.0], **options)
            finally:
                sys.setprofile(None)
            storage.observe("r", 1.0, int(next(events) <= instant))
            storage.step()
    assert sum(count for _, count in series(run, "r/count")) == (600 if options == {} else 400)
    assert sum(count for _, count in series(run, "more/count")) == (200 if options else 0)


def test_aggregates_join_a_row_at_the_counter_or_past_it(run):
    def means():
        return [
            (row["iter"], row.get("r/mean"), row.get("lr"), row.get("n")) for row in logged(run)
        ]

    with EventStorage(run) as storage:
        for n, step in enumerate([2048, 4096, 4096, 7, 5000]):
            storage.observe("r", n)
            storage.count("frames")
            if n:
                storage.put("lr", n)
            storage.log({"n": n}, step=step)
    assert means() == [
        (2048, 0, None, 0),
        (2048, None, 1, None),
        (4096, 1, None, 1),
        (4096, None, 2, None),
        (4096, 2, None, 2),
        (7, None, None, 3),
        (4096, None, 4, None),
        (5000, 3.5, None, 4),
    ]
    assert series(run, "frames/total") == [(2048, 1), (4096, 2), (4096, 3), (5000, 5)]


def test_aggregates_too_large_for_their_row_keep_its_step(run, warned):
    with EventStorage(run, sinks=["jsonl"], max_pending_bytes=1 << 17) as storage:
        storage.put("lr", 1)
        for n in range(20):
            storage.observe(f"{n:01000}", n)
        storage.log({"text": "x" * 60_000}, step=9)
    assert [row["iter"] for row in json_rows(run)] == [0] + [9] * 81


def test_a_refused_row_leaves_them_for_the_next(run, disk):
    with EventStorage(run, sinks=["jsonl"], max_pending_bytes=1 << 16, on_full="raise") as storage:
        disk.set("stall", operations=["write"])
        storage.log({"text": "x" * 40_000})
        storage.observe("r", 1.0)
        with pytest.raises(QueueFullError):
            storage.log({"text": "x" * 40_000}, step=5)
        storage.observe("r", 3.0)
        storage.log({}, step=6)
        disk.mend()
    assert logged(run)[1:] == [{"iter": 6, "r/mean": 2, "r/min": 1, "r/max": 3, "r/count": 2}]


def test_a_mark_in_the_middle_of_large_observations_is_small_and_exact(tmp_path):
    values = np.random.default_rng(0).normal(size=(9, 4096))
    with EventStorage(tmp_path) as storage:
        for part in values[:-1]:
            storage.observe("x", part, std=True)
        mark = storage.checkpoint_sync()
        storage.observe("x", values[-1], std=True)
    uninterrupted = open_run(tmp_path).series("x/std")
    with EventStorage(tmp_path, resume=mark) as storage:
        storage.observe("x", values[-1], std=True)
    assert open_run(tmp_path).series("x/std") == uninterrupted
    assert uninterrupted[1] == [pytest.approx(values.std())]
    assert len(json.dumps(mark)) < 2000
