"""What can be logged, what is refused, and that a refusal costs no other row."""

import collections
import dataclasses
import datetime
import decimal
import enum
import math
import tempfile
import tracemalloc
import types
import weakref
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steptally
from steptally import EventStorage, read_lined_json

from support import Tensor, counting, csv_rows, json_rows, logged, series, series_by_format


@dataclasses.dataclass
class Point:
    x: int
    y: object


class Phase(enum.StrEnum):
    TRAIN = "train"


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def doubling(depth):
    value = [1.0]
    for _ in range(depth):
        value = [value, value]
    return value


def cycle():
    value = {}
    value["self"] = value
    return value


ACCEPTED = [
    (None, None),
    (True, True),
    (-(2**63), -(2**63)),
    (2**64 - 1, 2**64 - 1),
    ("é\u2028\n", "é\u2028\n"),
    (np.float16(0.5), 0.5),
    (np.float32(0.1), 0.10000000149011612),
    (np.float64(0.1), 0.1),
    (np.int32(3), 3),
    (np.longlong(3), 3),
    (np.bool_(True), True),
    (np.str_("a"), "a"),
    (np.array(2.5), 2.5),
    (np.arange(6).reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]]),
    (np.array([1.5], dtype=">f8"), [1.5]),
    (np.zeros((0, 3)), []),
    (np.array(["a"]), ["a"]),
    (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    (np.datetime64("2020-01-02"), "2020-01-02"),
    (Tensor(2.5), 2.5),
    (Tensor([1, 2]), [1, 2]),
    (PurePosixPath("a/b"), "a/b"),
    (Phase.TRAIN, "train"),
    (datetime.datetime(2020, 1, 2, 3), "2020-01-02T03:00:00"),
    (Point(1, (np.int8(2), np.ones(1))), {"x": 1, "y": [2, [1.0]]}),
    (collections.namedtuple("Pair", "a b")(1, 2), [1, 2]),
    (types.MappingProxyType({np.str_("iter"): {}}), {"iter": {}}),
    (nested(64), nested(64)),
    ({0: 0.5, -1: {np.uint8(2): 1}, "a": 2}, {"0": 0.5, "-1": {"2": 1}, "a": 2}),
    (collections.Counter([7, 7]), {"7": 2}),
    (pd.Series({"oak": 0.25, "elm": 0.75}), {"oak": 0.25, "elm": 0.75}),
    (pd.Series({"oak": 2**53 + 1}), {"oak": 2**53 + 1}),
    (pd.Series([3, 3, 1]).value_counts(), {"3": 2, "1": 1}),
    (pd.Series([True]).value_counts(), {"True": 1}),
    (pd.Series({("a", 0): "x", ("a", 1): "y"}), {"a/0": "x", "a/1": "y"}),
    (pd.Series([1, 2]), [1, 2]),
    (pd.Series([1, 2], index=[0, "0"]), [1, 2]),
    (pd.Series([1, 2], index=["a", "a"]), [1, 2]),
]

REFUSED = [
    object(),
    b"1234567",  # As long, packed, as the float that it replaces.
    bytearray(b"x"),
    [b"x"],
    {"inner": b"x"},
    Point(1, b"x"),
    {1.5: 2},
    {True: 2},
    {0: 1, "0": 2},
    {"0": 1, np.int8(0): 2},
    pd.Series({"a": 1j}),
    {1},
    1j,
    decimal.Decimal(1),
    np.complex64(1),
    np.bytes_(b"x"),
    np.timedelta64(1, "s"),
    np.array([object()]),
    2**64,
    [-(2**63) - 1],
    "\ud800",
    nested(65),
    cycle(),
    doubling(60),
    np.broadcast_to(0.0, (1 << 40,)),
    np.zeros((1 << 40, 0)),
]


@pytest.mark.parametrize("before", [1.0, np.float32(1), "text"])
def test_accepted_values_come_out_plain(run, before):
    with EventStorage(run) as storage:
        for value, _ in ACCEPTED:
            for _ in range(6):  # So that the short path has been set up for something else.
                storage.log({"v": before})
            storage.log({"v": value})
            storage.log({"v": value})
            storage.put("v", value)
            storage.step()
    rows = json_rows(run)
    for index, (_, expected) in enumerate(ACCEPTED):
        for row in rows[9 * index + 6 : 9 * index + 9]:
            assert repr(row["v"]) == repr(expected)


@pytest.mark.parametrize("before", [1.0, np.float32(1), 1])
@pytest.mark.parametrize("writes", [True, False])
def test_refused_values_name_their_key_and_cost_no_other_row(run, before, writes):
    with EventStorage(run if writes else None) as storage:
        for value in REFUSED:
            for _ in range(6):
                storage.log({"n": type(before)(storage.iter), "culprit": before})
            with pytest.raises((TypeError, ValueError), match="culprit"):
                storage.log({"n": before, "culprit": value})
            storage.put("n", storage.iter)
            for call in (storage.put, lambda k, v: storage.put_scalars(n=-1, **{k: v})):
                with pytest.raises((TypeError, ValueError), match="culprit"):
                    call("culprit", value)
            with pytest.raises((TypeError, ValueError), match="culprit"):
                storage.log({"culprit": value})
            storage.step()
        assert storage.stats().accepted == 7 * len(REFUSED)
    if writes:
        assert series(run, "n") == counting(7 * len(REFUSED))


@pytest.mark.parametrize(
    "key",
    ["iter", "_time", "_root_iter", "_nonfinite", "_extra", "", "k" * 1025, 1, None, "\ud800"],
)
def test_refused_keys(run, key):
    with EventStorage(run) as storage:
        for n in range(6):
            storage.log({"loss": float(n)})
        for call in (lambda: storage.log({key: 1.0}), lambda: storage.put(key, 1.0)):
            with pytest.raises((TypeError, ValueError), match="key"):
                call()
    assert series(run, "loss") == counting(6)


@pytest.mark.parametrize("values", [1.0, "loss", [("a", 1)], None])
def test_log_needs_a_mapping(values):
    with EventStorage(None) as storage, pytest.raises(TypeError, match="mapping"):
        storage.log(values)


def test_values_by_class_get_a_series_each(run):
    with EventStorage(run) as storage:
        storage.log({"hit": {0: 0.25}, "recall": pd.Series({"oak": 0.5})})
        storage.log_batch({"hit": [{0: 0.75}]})
        storage.observe("one", pd.Series({"oak": 2.0}))
    assert series(run, "hit/0") == [(0, 0.25), (1, 0.75)]
    assert series(run, "recall/oak") == [(0, 0.5)]
    assert series(run, "one/mean") == [(2, 2.0)]


def test_a_defaultdict_is_left_unchanged(run):
    values = collections.defaultdict(float, b=1.0)
    with EventStorage(run) as storage:
        for _ in range(6):
            storage.log({"a": 1.0})
        storage.log(values)
    assert values == {"b": 1.0}
    assert logged(run)[-1] == {"iter": 6, "b": 1.0}


@pytest.mark.parametrize("in_stream", [False, True])
def test_rows_that_repeat_come_out_like_the_first(run, in_stream):
    row = {"f": 0.1, "i": -(2**63), "b": True, "f32": np.float32(0.1), "u8": np.uint8(200)}
    variants = [row, row | {"i": 2**64 - 1}, row | {"f": 1}, row | {"b": "text"}, row | {"b": 1}]
    with EventStorage(run, 5) as root:
        storage = root.stream("side") if in_stream else root
        for variant in variants:
            for _ in range(70):
                storage.log(variant)
                storage.put_scalars(**variant)
                storage.step()
            assert storage.get_last().items() >= variant.items()
    rows = logged(storage.output_dir)
    for index, found in enumerate(rows):
        stamps = {"iter": index, "_root_iter": 5} if in_stream else {"iter": index + 5}
        plain = {k: getattr(v, "item", lambda v=v: v)() for k, v in variants[index // 140].items()}
        assert repr(found) == repr(stamps | plain)
    assert len(rows) == 700


def test_nothing_is_rounded(run):
    values = [2**24 + 1, 2**53 + 1, 1e-12, 0.1 + 0.2, 5e-324, 1.7976931348623157e308]
    with EventStorage(run) as storage:
        for value in values:
            storage.log({"v": value})
    assert [row["v"] for row in json_rows(run)] == values
    assert [type(v)(row["v"]) for v, row in zip(values, csv_rows(run), strict=True)] == values
    assert series_by_format(run, "v")["events"][-1] == (5, math.inf)


def test_nonfinite_values_come_back_from_strict_json(run):
    values = [1.0, math.nan, math.inf, -math.inf, 2.0]
    with EventStorage(run) as storage:
        for value in values:
            storage.log({"v": value})
        storage.log({"deep": {"list": [None, math.nan], "array": np.array([-np.inf])}})
    assert json_rows(run)[1]["_nonfinite"] == {"v": "nan"}
    *scalars, deep = read_lined_json(run / "history.json")
    assert repr([row["v"] for row in scalars]) == repr(values)
    assert repr(deep["deep"]) == "{'list': [None, nan], 'array': [-inf]}"
    assert [row["v"] for row in csv_rows(run)] == ["1.0", "NaN", "inf", "-inf", "2.0", ""]
    assert repr([value for _, value in series_by_format(run, "v")["events"]]) == repr(values)


def test_the_value_is_taken_at_the_call_and_the_object_released(run):
    tensor, array, items = Tensor([1.0]), np.ones(2), [[1]]
    references = [weakref.ref(tensor), weakref.ref(array)]
    with EventStorage(run) as storage:
        storage.log({"tensor": tensor, "array": array, "items": items})
        storage.put_scalars(tensor=tensor, array=array, items=items)
        tensor.values[0] = array[0] = items[0][0] = 9
        del tensor, array
        assert [reference() for reference in references] == [None, None]
    values = {"tensor": 1.0, "array": [1.0, 1.0], "items": [[1]]}
    assert logged(run) == [{"iter": 0, **values}, {"iter": 1, **values}]


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, -1])
def test_a_big_array_goes_straight_into_the_queue(run, stride):
    if stride != 1 and not steptally.COMPILED:
        pytest.skip("the twin copies an array that is not contiguous")
    array = np.arange(50 * 2**17, dtype=np.float64)[::stride]
    with EventStorage(run, sinks=["jsonl"]) as storage:
        tracemalloc.start()
        storage.log({"row": array[: 1 << 19]})
        storage.put_tensor("whole", array)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert storage.get_last()["row"] == "<float64 array of shape (524288,)>"
    assert peak < 1 << 20
    row, whole = json_rows(run)
    assert row["row"] == array[: 1 << 19].tolist()
    assert np.array_equal(np.load(run / whole["whole"]), array)


def test_values_too_large_together_are_written_apart(run, warned):
    text = "x" * 40_000
    with EventStorage(run, max_pending_bytes=1 << 16) as storage:
        storage.put_scalars(a=text, b=text)
        with pytest.raises(ValueError, match=r"'d'.*65,536 bytes"):
            storage.log({"c": text, "d": text})
        storage.log({"c": text})
        assert storage.iter == 1
    assert logged(run) == [{"iter": 0, key: text} for key in "abc"]


keys = st.text(min_size=1, max_size=5).filter(lambda key: key != "iter")
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text()
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=6
)


@settings(max_examples=40)
@given(st.lists(st.dictionaries(keys, values, max_size=4), max_size=8))
def test_any_plain_rows_come_back_as_they_went(rows):
    with tempfile.TemporaryDirectory() as name:
        with EventStorage(name) as storage:
            for row in rows:
                storage.log(row)
        assert len(json_rows(Path(name))) == len(csv_rows(Path(name))) == len(rows)
        for row, back in zip(rows, read_lined_json(Path(name, "history.json")), strict=True):
            assert repr({key: back[key] for key in row}) == repr(row)


def test_arrays_have_the_same_text_with_or_without_other_sinks(tmp_path):
    draw = np.random.default_rng(0)
    values = draw.normal(size=(40, 50)) * 10.0 ** draw.integers(-30, 30, (40, 50))
    with np.errstate(all="ignore"):
        arrays = [values.astype(dtype) for dtype in ("f8", ">f4", "f2", "i1", "u8", "?")]
    arrays += [values.T, np.zeros((2, 0)), np.array([-0.0, 1e16, 1e-5, 5e-324]), values * np.nan]
    texts = []
    for sinks in (["jsonl"], ["jsonl", "csv"]):
        with EventStorage(tmp_path / str(len(sinks)), sinks=sinks) as storage:
            for array in arrays:
                storage.log({"odd": np.ones(3, "u1"), "a": [array]})
        lines = (storage.output_dir / "history.json").read_text().splitlines()
        texts.append([line.partition('"odd"')[2] for line in lines])
    assert texts[0] == texts[1]
    assert all(texts[0])
