"""Arrays in rows, which the C takes from the call to the file, against orjson and numpy."""

import math
import sys
import types

import numpy as np
import orjson
import pytest

from steptally import EventStorage, open_run
from steptally.core import records, twin
from steptally.sinks import Csv, Jsonl

from support import random_rows
from support.cores import CORES, NoShortcuts, compiled, needs_compiled, open_streams

ROUNDS_TWICE = 0x15AE43FD  # 7.038531e-26 is its neighbour, if it is read as a float64 first.


def line_from_c(row, queue=None):
    """Return the row's line without its stamps. No Python may help at either end."""
    queue = queue or random_rows.Queue(compiled)
    compiled.Appender(queue.queue, 0, 0, None, None).log(row)
    (rows,) = compiled.split(queue.take())
    return b"{" + rows.jsonl(None).split(b",", 2)[2]


def with_numpys_digits(array):
    return array.astype(str).astype(float) if array.dtype == "f4" else array


def expected_line(array):
    return Jsonl().encode([{"a": with_numpys_digits(array).tolist()}])


@needs_compiled
@pytest.mark.parametrize("shape", [(0,), (1,), (64,), (513,), (3, 1, 1), (2, 3, 130), (2000, 2)])
def test_arrays_are_written_as_their_lists_are(shape):
    draw = np.random.default_rng(0)
    scattered = draw.standard_normal(shape) * 10.0 ** draw.integers(-8, 20, shape)
    arrays = [np.full(shape, -1.2345678901234567e-300), scattered * draw.integers(0, 2, shape)]
    for code in "?bhiqBHIQefd":
        bits = draw.bytes(np.dtype(code).itemsize * scattered.size)
        arrays.append(np.frombuffer(bits, code).reshape(shape))
    arrays += [np.full(shape, np.iinfo(code).min, code) for code in "bhiq"]
    arrays.append(10 ** draw.integers(0, 19, shape) - draw.integers(0, 2, shape))
    for array in arrays:
        for view in (array, array.T, array[::-2], np.broadcast_to(array[..., :1], shape)):
            assert line_from_c({"a": view}) == expected_line(view)


@needs_compiled
@pytest.mark.parametrize("edge", [2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32, -(2**63)])
def test_an_int64_array_is_narrowed_only_if_every_value_fits(edge, monkeypatch):
    queue, (stream, _) = open_streams(compiled, monkeypatch)
    for place in range(70):
        ids = np.arange(-35, 35)
        ids[place] = edge
        stream.appender.log({"ids": ids.reshape(7, 10), "after": ids[:3]})
        expected = {"ids": ids.reshape(7, 10).tolist(), "after": ids[:3].tolist()}
        assert stream.last_row().items() >= expected.items()
        ((head, row),) = records.unpack(queue.take())
        assert row == expected
        assert (head.size < ids.nbytes) == (-(2**31) <= edge < 2**31)


@pytest.mark.parametrize("core", CORES)
def test_narrowed_arrays_count_in_full_against_the_limit(core):
    general, queue = NoShortcuts(), random_rows.Queue(core, cap=1 << 16)
    ids = np.arange(5000)
    core.Appender(queue.queue, 0, 0, None, general).log({"a": ids, "b": ids})
    assert (len(general.calls), queue.take()) == (1, b"")


@needs_compiled
def test_a_float32_gets_numpys_digits_at_every_exponent():
    draw = np.random.default_rng(0)
    edges = [0, 1, 2, 3, 2**22, 2**23 - 2, 2**23 - 1]
    scattered = draw.integers(0, 2**23, 200)
    mantissas = [*edges, *scattered, *scattered[:40] >> 12, *scattered[:40] >> 12 << 12]
    bits = (np.arange(255)[:, None] << 23 | mantissas).ravel().astype("u4")
    short = [f"{digits}e{power}" for power in range(-46, 36) for digits in (1, 5, 12, 125)]
    singles = np.concatenate([bits.view("f4"), -bits[::7].view("f4"), np.array(short, "f4")])
    assert line_from_c({"a": singles}) == expected_line(singles)
    assert compiled.widen_singles(singles.tobytes()) == twin.widen_singles(singles.tobytes())


@pytest.mark.parametrize("core", CORES)
def test_a_float32_reads_back_by_way_of_a_float64(core):
    singles = np.array([ROUNDS_TWICE, ROUNDS_TWICE | 1 << 31, ROUNDS_TWICE + 1], "u4").view("f4")
    singles = np.append(singles, np.float32([1 / 3, -0.0, np.inf]))
    with np.printoptions(legacy="1.13"):
        doubles = np.frombuffer(core.widen_singles(singles.tobytes()))
    assert doubles.astype("f4").tobytes() == singles.tobytes()
    assert doubles[[0, 3]].tolist() == [float(singles[0]), 0.33333334]


@needs_compiled
@pytest.mark.parametrize("items", [[0.1, -math.inf], [-(2**63), 7], [True, False]])
@pytest.mark.parametrize("last", [0.5, 1, True, None, "text"])
def test_a_long_list_keeps_the_type_of_each_item(items, last):
    row = {"a": [*items * 50, last], "b": np.arange(3)}
    assert line_from_c(row) == Jsonl().encode([row | {"b": [0, 1, 2]}])


@needs_compiled
def test_the_c_names_what_is_not_finite():
    grid = np.array([[0.5, -np.inf], [np.nan, np.inf]])
    for dtype in ("f2", "f4", "f8"):
        row = {'a"/b': [1, {"c": grid.astype(dtype)}], "nan": math.nan, "a": grid[0]}
        listed = row | {'a"/b': [1, {"c": grid.tolist()}], "a": grid[0].tolist()}
        assert line_from_c(row) == Jsonl().encode([listed])


@needs_compiled
def test_a_path_that_two_values_share_is_named_once(monkeypatch):
    queue, (stream, _) = open_streams(compiled, monkeypatch)
    stream.appender.log({"a/0": math.nan, "a": np.array([np.inf])})
    (rows,) = compiled.split(queue.take())
    line = rows.jsonl(lambda row: Jsonl().encode([row]))
    assert line.endswith(b'"_nonfinite":{"a/0":"inf"}}\n')


@needs_compiled
def test_other_arrays_are_left_to_python(monkeypatch):
    odd = [np.ones((2, 0)), np.ones(2, ">f4")]
    for array in (*odd, np.ones(2, "M8[s]"), np.ma.ones(2), np.ones(1 << 18), np.ones((1,) * 17)):
        general = NoShortcuts()
        compiled.Appender(random_rows.Queue(compiled).queue, 0, 0, None, general).log({"a": array})
        assert len(general.calls) == 1
    queue, (stream, _) = open_streams(compiled, monkeypatch)
    for array in (*odd, np.ones(1 << 18), np.ones((1,) * 32)):
        stream.appender.log({"a": array})
    assert [type(run) is bytes for run in compiled.split(queue.take())] == [True, True, False]


@pytest.mark.parametrize("core", CORES)
def test_an_array_is_copied_at_the_call(core, monkeypatch):
    queue, (stream, _) = open_streams(core, monkeypatch)
    array, items = np.arange(3), list(range(100))
    stream.appender.put("put", items)
    stream.appender.step()
    stream.appender.log({"array": array, "items": items})
    array[0] = items[0] = 9
    expected = {"array": [0, 1, 2], "items": list(range(100))}
    assert stream.last_row().items() >= expected.items()
    assert [row for _, row in records.unpack(queue.take())] == [
        {"put": expected["items"]},
        expected,
    ]


@needs_compiled
def test_a_row_with_tensors_goes_back_to_the_shortcut(monkeypatch):
    class Tensor:
        def __init__(self, values):
            self.numpy, self.item, self.shape = lambda: values, values.item, values.shape
            self.detach = self.cpu = lambda: self

    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor))
    queue, (_, stream) = open_streams(compiled, monkeypatch)
    monkeypatch.setattr(stream, "log_at", None)
    for options in ({}, {"step": 9}, {"root_step": 3}):
        stream.appender.log({"ids": Tensor(np.arange(2)), "loss": Tensor(np.ones(1))}, **options)
    found = [(head.step, head.root_step, row) for head, row in records.unpack(queue.take())]
    row = {"ids": [0, 1], "loss": 1.0}
    assert found == [(5, 0, row), (9, 0, row), (9, 3, row)]


@pytest.mark.parametrize(
    "sink", [Jsonl(), Csv(), Csv(dialect="unix")], ids=["jsonl", "csv", "unix"]
)
def test_every_text_format_reads_back_a_float32s_digits(sink, run):
    with EventStorage(run, sinks=[sink]) as storage:
        storage.log({"a": np.float32([0.1, 1e-7]), "b": np.float32([0.1, -np.inf])})
    (row,) = open_run(run).rows()
    assert (row["a"], row["b"]) == ([0.1, 1e-7], [0.1, -math.inf])
    assert orjson.dumps(row["a"]) in (run / sink.name).read_bytes()
