"""`log_batch` gives the rows of that many `log` calls, all or none."""

import math
import sys
import tempfile
import threading
import types
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from steptally import EventStorage, QueueFullError, StorageClosedError

from support import Tensor, counting, csv_rows, events, json_rows, logged, series

NUMERIC = ["?", "i1", "i2", "i4", "i8", "q", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
CAP = 1 << 16


def unaligned(array):
    packed = np.zeros(len(array), [("before", "u1"), ("value", array.dtype)])
    packed["value"] = array
    return packed["value"]


LAYOUTS = {
    "plain": lambda array: array,
    "strided": lambda array: np.repeat(array, 3)[::3],
    "reversed": lambda array: array[::-1],
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "unaligned": unaligned,
    "2-D": lambda array: np.stack([array, array[::-1]], axis=1),
    "transposed": lambda array: np.stack([array, array[::-1]]).T,
    "one wide": lambda array: array[:, None],
    "masked": lambda array: np.ma.array(array, mask=np.arange(len(array)) % 2),
    "list": list,
    "tensor": Tensor,
    "2-D tensor": lambda array: Tensor(np.stack([array, array], axis=1)),
}


def log_in_a_loop(storage, columns, steps=None):
    columns = {k: v.values if isinstance(v, Tensor) else v for k, v in columns.items()}
    steps = steps.values if isinstance(steps, Tensor) else steps
    for index in range(len(next(iter(columns.values())))):
        row = {key: column[index] for key, column in columns.items()}
        storage.log(row, steps[index] if np.ndim(steps) else steps)


def timeless(row):
    return row and {k: v for k, v in row.items() if not k.endswith(("_time", "per_second"))}


def state(storage):
    """As text, in which NaN equals NaN, and 1 differs from 1.0 and from True."""
    return repr((storage.iter, timeless(storage.get_last()), storage.stats().accepted))


def files(directory):
    return {
        "jsonl": [repr(timeless(row)) for row in json_rows(directory)],
        "csv": [list(timeless(row).items()) for row in csv_rows(directory)],
        "events": [
            (event.step, value.SerializeToString())
            for event in events(directory)
            for value in event.summary.value
            if not value.tag.endswith("per_second")
        ],
    }


def outcome(directory, log, batches, start=0, scope=None, in_stream=False):
    states = []
    with EventStorage(directory, start, flush_period=1000) as root:
        storage = root.stream("side") if in_stream else root
        for pending, columns, steps in batches:
            with storage.scope(scope) if scope else nullcontext():
                for method, key in pending:
                    getattr(storage, method)(key, 3)
                log(storage, columns, steps)
            states.append(state(storage))
    return {"states": states, **files(storage.output_dir)}


def assert_like_a_loop(batches, **options):
    with tempfile.TemporaryDirectory() as name:
        batched = outcome(Path(name, "batched"), EventStorage.log_batch, batches, **options)
        assert batched == outcome(Path(name, "looped"), log_in_a_loop, batches, **options)


def columns_of(length):
    def lists(items):
        return st.lists(items, min_size=length, max_size=length)

    integers, text = st.integers(-(2**63), 2**64 - 1), st.text(max_size=4)
    mixed = st.none() | st.booleans() | integers | st.floats() | text
    return st.one_of(
        st.builds(
            lambda array, layout: LAYOUTS[layout](array),
            arrays(st.sampled_from(NUMERIC), length),
            st.sampled_from(list(LAYOUTS)),
        ),
        arrays(st.sampled_from(NUMERIC), length),
        lists(st.floats()),
        lists(integers | st.floats()),
        lists(mixed),
        lists(text).map(np.array),
        lists(st.lists(mixed, max_size=2) | st.fixed_dictionaries({"inner": mixed})),
    )


@st.composite
def a_batch(draw):
    length = draw(st.integers(1, 6))
    keys = st.sampled_from(["a", "b", "c/d", 'é,"'])
    columns = draw(st.dictionaries(keys, columns_of(length), min_size=1))
    step = st.integers(-3, 20)
    each = st.lists(step, min_size=length, max_size=length)
    steps = draw(st.none() | step | each | each.map(np.array))
    calls = [("put", "a"), ("put", "lr"), ("observe", "reward"), ("count", "frames")]
    return draw(st.lists(st.sampled_from(calls), max_size=3)), columns, steps


@settings(max_examples=40)
@given(
    batches=st.lists(a_batch(), min_size=1, max_size=4),
    start=st.sampled_from([0, 7]),
    scope=st.sampled_from([None, "eval"]),
    in_stream=st.booleans(),
)
def test_any_batches_give_what_a_loop_gives(batches, start, scope, in_stream):
    assert_like_a_loop(batches, start=start, scope=scope, in_stream=in_stream)


def extremes(dtype):
    if dtype == "?":
        return np.array([True, False, True])
    if np.dtype(dtype).kind != "f":
        return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    limits = np.finfo(dtype)
    odd = [math.nan, math.inf, -math.inf, -0.0, limits.max, limits.smallest_subnormal]
    return np.array([0.1, *odd, 1.0], dtype)


def test_every_dtype_in_every_layout_gives_what_a_loop_gives():
    assert_like_a_loop(
        [
            ([], {"a": layout(extremes(dtype)), "b": extremes(dtype)}, None)
            for dtype in NUMERIC
            for layout in LAYOUTS.values()
        ]
    )


def test_other_columns_give_what_a_loop_gives():
    columns = [
        np.array(["a", 'é,"\n']),
        np.array(["2020-01-02", "2021-03-04"], "datetime64[D]"),
        np.array([1, "a"], object),
        np.zeros((2, 0)),
        np.arange(8.0).reshape(2, 2, 2),
        [2**53 + 1, 0.5],
        [-1, 2**64 - 1],
        [True, 1],
        [None, None],
        [Tensor(1.5), Tensor([1, 2])],
        [np.ones(1), np.ones(3)],
        ["x" * 100_000, ""],
    ]
    assert_like_a_loop([([], {"a": column}, None) for column in columns])


@pytest.mark.parametrize(
    "steps",
    [
        None,
        2,
        5,
        np.int64(8),
        np.array(8),
        8.0,
        [2, 5, 9],
        [9, 2, 5],
        [5, 5, 5],
        np.array([4, 3, -2], "i1"),
        np.array([6, 0, 7, 0, 8], ">u8")[::2],
        np.array([6.0, 7.0, 8.0]),
        Tensor([6, 7, 8]),
    ],
    ids=lambda steps: type(steps).__name__,
)
def test_steps_treat_the_counter_and_the_pending_row_as_a_loop_does(steps):
    pending = [("put", "a"), ("put", "lr"), ("observe", "reward"), ("count", "frames")]
    columns = {"a": np.arange(3.0)}
    assert_like_a_loop([(pending, columns, steps), ([], columns, None)], start=5)


def test_the_first_row_takes_the_pending_values_and_each_advances(run):
    with EventStorage(run, 10) as storage:
        storage.put_scalars(lr=0.5, loss=9)
        storage.log_batch(types.MappingProxyType({"loss": np.array([1.0, 2.0]), "n": [3, None]}))
        assert (storage.iter, storage.stats().accepted) == (12, 2)
        storage.flush_history()
        assert storage.stats().written == 2
    assert logged(run) == [
        {"iter": 10, "lr": 0.5, "loss": 1.0, "n": 3},
        {"iter": 11, "loss": 2.0, "n": None},
    ]


GOOD = np.arange(3.0)
REFUSED = {
    "unequal lengths": (
        {"long": GOOD, "short": [1, 2]},
        None,
        ValueError,
        "long.*short|short.*long",
    ),
    "one empty column": ({"long": GOOD, "short": []}, None, ValueError, "long.*short|short.*long"),
    "not a mapping": ([GOOD], None, TypeError, "mapping"),
    **{
        f"a column of {name}": ({"a": GOOD, "culprit": column}, None, TypeError, "culprit")
        for name, column in {
            "a float": 1.0,
            "None": None,
            "a str": "abc",
            "bytes": b"abc",
            "a numpy scalar": np.float32(1),
            "no dimensions": np.array(1.0),
            "a scalar tensor": Tensor(1.0),
        }.items()
    },
    **{
        f"the key {key!r:.9}": ({"a": GOOD, key: GOOD}, None, (TypeError, ValueError), "key")
        for key in ["iter", "_time", "", "k" * 1025, None, "\ud800"]
    },
    **{
        name: ({"a": GOOD, "culprit": column}, steps, (TypeError, ValueError), "culprit")
        for name, column, steps in [
            ("an object", [1.0, 2.0, object()], None),
            ("an object, at steps ahead", [1.0, 2.0, object()], [7, 8, 9]),
            ("a huge integer", [1, 2, 2**64], None),
            ("broken text", ["a", "b", "\ud800"], None),
            ("nested bytes", [{}, {}, {"inner": b"x"}], None),
            ("complex numbers", GOOD.astype(complex), None),
            ("an array of bytes", GOOD.astype("S"), None),
            ("time spans", np.arange(3).astype("timedelta64[s]"), None),
        ]
    },
    **{
        f"the steps {steps!r}": ({"a": GOOD}, steps, (TypeError, ValueError), "step")
        for steps in [
            "789",
            7.5,
            True,
            2**63 - 1,
            [7, 8],
            [7, 8, 9, 10],
            [7, 8, 9.5],
            [7, 8, True],
            [7, 8, 2**63 - 1],
            np.array([7, 8, math.nan]),
            np.array([7, 8, 2**63 - 1]),
            np.array([7, 8, -(2**63)]),
            np.array([7, 8, 2**64 - 1], "u8"),
            np.array([True, False, True]),
            [[7, 7], [8, 8], [9, 9]],
        ]
    },
}


@pytest.mark.parametrize("writes", [True, False])
def test_a_bad_batch_names_its_cause_and_changes_nothing(run, writes):
    with EventStorage(run if writes else None) as storage:
        storage.log_batch({"a": GOOD, "culprit": GOOD})
        storage.put("lr", 0.5)
        storage.observe("reward", 1.0)
        before = state(storage)
        for name, (columns, steps, error, cause) in REFUSED.items():
            print(ascii(name))
            with pytest.raises(error, match=cause):
                storage.log_batch(columns, steps)
            assert state(storage) == before
        storage.observe("reward", 3.0)
        storage.step()
        assert storage.get_last().items() >= {"iter": 3, "lr": 0.5, "reward/mean": 2.0}.items()
    assert not writes or [row["iter"] for row in json_rows(run)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("columns", "steps"),
    [
        ({}, None),
        ({}, 9),
        ({"a": []}, None),
        ({"a": np.zeros(0), "b": np.zeros((0, 3))}, 9),
        ({"a": Tensor([])}, []),
    ],
)
def test_an_empty_batch_logs_nothing(run, columns, steps):
    with EventStorage(run) as storage:
        storage.put("lr", 0.5)
        storage.log_batch(columns, steps)
        assert (storage.iter, storage.get_last(), storage.stats().accepted) == (0, None, 0)
        storage.log({"n": 0})
    assert logged(run) == [{"iter": 0, "lr": 0.5, "n": 0}]


def test_a_batch_needs_an_open_storage(run):
    storage = EventStorage(run)
    with pytest.raises(StorageClosedError):
        storage.log_batch({"n": GOOD})
    with storage:
        storage.log_batch({"n": GOOD})
    with pytest.raises(StorageClosedError):
        storage.log_batch({"n": GOOD})
    assert series(run, "n") == counting(3)


@pytest.mark.parametrize(
    ("cap", "column"),
    [
        (CAP, np.arange(10_000.0)),
        (CAP, ["x" * 1000] * 100),
        (CAP, np.zeros((10, 1000))),
        (256 << 20, np.broadcast_to(0.1, (17 << 20,))),
        (256 << 20, np.broadcast_to(0.1, (1 << 40,))),
    ],
    ids=["numbers", "text", "2-D", "136 MiB", "8 TiB"],
)
def test_a_batch_past_the_limit_of_a_row_is_refused(run, cap, column):
    with EventStorage(run, max_pending_bytes=cap) as storage:
        storage.put("lr", 0.5)
        with pytest.raises(ValueError, match="max_pending_bytes"):
            storage.log_batch({"a": column})
        storage.log({"n": 0})
    assert logged(run) == [{"iter": 0, "lr": 0.5, "n": 0}]


def log_hundred(storage, text):
    steps = np.arange(storage.iter, storage.iter + 100)
    storage.log_batch({"n": steps} | ({"text": [text] * 100} if text else {}))


with_and_without_text = pytest.mark.parametrize("text", ["", "x" * 70], ids=["numbers", "text"])


@with_and_without_text
def test_raise_takes_no_row_of_a_batch_that_does_not_fit(run, disk, text):
    with EventStorage(run, on_full="raise", max_pending_bytes=CAP) as storage:
        disk.set("stall")
        with pytest.raises(QueueFullError):
            while True:
                before = state(storage)
                storage.observe("reward", 1.0)
                log_hundred(storage, text)
        assert state(storage) == before
        disk.mend()
        storage.flush_history()
        storage.observe("reward", 3.0)
        log_hundred(storage, text)
    assert series(run, "n") == counting(storage.iter)
    assert series(run, "reward/mean")[-1] == (storage.iter - 100, 2.0)


@with_and_without_text
def test_drop_counts_every_row_of_a_batch_and_advances(run, disk, text):
    with EventStorage(run, on_full="drop", max_pending_bytes=CAP) as storage:
        disk.set("stall")
        while not storage.stats().dropped:
            log_hundred(storage, text)
        kept = storage.stats().accepted
        assert (kept % 100, storage.stats().dropped, storage.iter) == (0, 100, kept + 100)
        disk.mend()
        storage.flush_history()
        storage.log({"n": 0})
    assert series(run, "n") == [*counting(kept), (kept + 100, 0)]


@with_and_without_text
def test_wait_loses_no_row_of_a_batch(run, warned, text):
    with EventStorage(run, max_pending_bytes=CAP) as storage:
        for _ in range(100):
            log_hundred(storage, text)
    assert series(run, "n") == counting(10_000)


def test_the_columns_are_copied_at_the_call(run):
    array, wide, tensor, steps = np.ones(2), np.ones((2, 2)), Tensor([1, 1]), np.arange(2)
    items = [[1], [1]]
    with EventStorage(run, flush_period=1000) as storage:
        storage.log_batch({"array": array, "tensor": tensor}, steps)
        storage.log_batch({"wide": wide, "items": items}, steps)
        array[:] = wide[:] = tensor.values[:] = steps[:] = items[1][0] = 9
        assert timeless(storage.get_last()) == {"iter": 1, "wide": [1, 1], "items": [1]}
        storage.log_batch({"array": array})
        array[:] = 0
        assert timeless(storage.get_last()) == {"iter": 2, "array": 9}
    assert logged(run) == [
        *[{"iter": step, "array": 1, "tensor": 1} for step in (0, 1)],
        *[{"iter": step, "wide": [1, 1], "items": [1]} for step in (0, 1)],
        *[{"iter": step, "array": 9} for step in (1, 2)],
    ]


@pytest.mark.slow
def test_a_large_batch_arrives_whole_and_in_order(run):
    with EventStorage(run, sinks=["jsonl"]) as storage:
        storage.log({"n": 0})
        storage.log_batch({"n": np.arange(1, 200_001)})
        storage.log({"n": 200_001})
    assert [(row["iter"], row["n"]) for row in json_rows(run)] == counting(200_002)
    assert storage.stats().written == 200_002


@pytest.mark.slow
def test_a_large_batch_outlives_a_writer_that_dies_in_it(run, disk):
    with EventStorage(run) as storage:
        disk.set("die", path="history.json", operations=["write"], skip=1, times=1)
        storage.log_batch({"n": np.arange(200_000.0)})
        storage.flush_history()
        storage.log({"n": 200_000})  # A second write, even if the batch took only one.
        storage.flush_history()
        assert len(disk.calls()) > 2
    assert series(run, "n") == counting(200_001)
    assert storage.stats().written == 200_001


def test_batches_from_several_threads_do_not_interleave(run):
    def work(name):
        start.wait()
        for first in range(0, 2000, 50):
            numbers = np.arange(first, first + 50)
            label = [f"thread{name}"] * 50 if name % 2 else np.full(50, name)
            storage.log_batch({"thread": label, "n": numbers})

    start = threading.Barrier(4)
    threads = [threading.Thread(target=work, args=(name,)) for name in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with EventStorage(run, sinks=["jsonl"]) as storage:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    finally:
        sys.setswitchinterval(interval)
    rows = json_rows(run)
    assert [row["iter"] for row in rows] == list(range(8000))
    for first in range(0, 8000, 50):
        assert len({row["thread"] for row in rows[first : first + 50]}) == 1
    for label in (0, "thread1", 2, "thread3"):
        assert [row["n"] for row in rows if row["thread"] == label] == list(range(2000))


@pytest.mark.parametrize("make", [partial(pd.Series, dtype="Int64"), pl.Series, pa.array])
def test_a_column_with_nulls_keeps_its_integers(run, make):
    with EventStorage(run) as storage:
        storage.log_batch({"n": make([2**53 + 1, None, 3])})
    assert [row["n"] for row in json_rows(run)] == [2**53 + 1, None, 3]


@pytest.mark.parametrize(
    "odd", [np.datetime64("2020"), np.timedelta64(1, "s"), pa.py_buffer(bytes(8))]
)
def test_a_buffer_that_is_no_column_is_refused(odd):
    with EventStorage(None) as storage, pytest.raises(TypeError, match="'odd' must be an array"):
        storage.log_batch({"fine": np.zeros(8), "odd": odd})


def test_a_masked_step_is_refused():
    with EventStorage(None) as storage, pytest.raises(TypeError, match="each of steps"):
        storage.log_batch({"a": [1, 2]}, np.ma.masked_equal([1, 2], 2))
