"""The C against its twin: the same calls give the same records, errors and files."""

import csv
import gc
import itertools
import os
import random
import sys
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import pytest

import steptally
from steptally.core import records, twin
from steptally.formats.registry import encoder_for
from steptally.sinks import Csv, Jsonl, MindSpore, TensorBoard
from steptally.storage.values import recipes
from steptally.writer import decoding

from support import TESTS, random_rows, timeless_files
from support.cores import CORES, NoShortcuts, compiled, needs_compiled, open_streams, use_core


class Odd(csv.excel):
    delimiter, quotechar, lineterminator = ";", "'", "\n"


SINKS = [Jsonl(), Csv(), Csv(dialect=Odd, escape_formulas=False), TensorBoard(), MindSpore()]


def test_the_extension_is_loaded_and_newer_than_its_sources():
    if not os.environ.get("STEPTALLY_TEST_NEEDS_CORE") and compiled is None:
        pytest.skip("the extension is not built")
    assert bool(os.environ.get("STEPTALLY_PURE_PYTHON")) != steptally.COMPILED
    sources = (TESTS.parent / "src/steptally/core/c").iterdir()
    assert Path(compiled.__file__).stat().st_mtime >= max(path.stat().st_mtime for path in sources)


def random_call(chance):
    """Return a function that makes the same call on any stream."""
    row = random_rows.bad_row(chance) if chance.random() < 0.1 else random_rows.row(chance)
    step = chance.choice([chance.randrange(-3, 400), np.int32(chance.randrange(400)), 7.0, True])
    key, value = next(iter(row.items()), ("a", 1))
    columns, steps = random_rows.batch(chance)
    number = chance.choice([-0.0, 3, 2**53 + 1, 2**63, True, np.inf, np.nan, chance.random()])
    return chance.choice(
        [
            *[lambda stream: stream.appender.log(row)] * 6,
            lambda stream: stream.appender.log(row, step),
            lambda stream: stream.appender.log(row, step=step),
            lambda stream: stream.appender.log(values=row),
            lambda stream: stream.appender.log(row, root_step=step),
            lambda stream: stream.appender.log(row, 3, root_step=step),
            lambda stream: stream.appender.log_batch(columns, steps, root_step=step),
            *[lambda stream: stream.appender.put(key, value)] * 3,
            lambda stream: stream.appender.put_all(row),
            *[lambda stream: stream.appender.step()] * 2,
            lambda stream: stream.appender.observe("seen", 1.5),
            lambda stream: stream.appender.observe(key, number),
            lambda stream: stream.appender.put("seen/min", number),
            *[lambda stream: stream.appender.log_batch(columns, steps)] * 4,
            lambda stream: stream.appender.log_batch(columns, steps=steps),
            lambda stream: stream.put_media("note", recipes.text("note", "text"), None),
            lambda stream: stream.put_media("spread", recipes.histogram("", [1, 2, 2], 30), None),
        ]
    )


def random_observation(draw):
    def numbers(shape, sizes):
        dtype = draw.choice(["f8", "f4", "f2", "i8", "i1", "u8", "?", ">f8"])
        with np.errstate(all="ignore"):
            return (draw.choice(sizes, shape) * draw.random(shape)).astype(dtype)

    shape = [(), (), (), (0,), (1,), (7,), (3, 5), (33_000,)][
        draw.integers(8 - (draw.random() > 0.1))
    ]
    odd = [-0.0, 2.0**60, 1e308, np.inf, np.nan] if draw.random() < 0.002 else []
    values = numbers(shape, [-90, 3, 90, *odd])
    forms = [values, values.T, values[()], values.tolist()]
    weights = [(), (), (3,), (0.25,), (numbers(shape, [0, 0, 9, *odd, *[-9] * bool(odd)]),)]
    return forms[draw.integers(4)], *weights[draw.integers(5)]


@needs_compiled
@pytest.mark.parametrize(
    ("seed", "options"), [(0, {}), (1, {}), (2, {"std": True, "quantiles": (0, 0.3, 0.99)})]
)
def test_the_same_observations_give_the_same_bits(seed, options, monkeypatch):
    def rows_of(core):
        draw, (_, (stream, _)) = np.random.default_rng(seed), open_streams(core, monkeypatch)
        for count in [1500, *[6] * 200]:
            for _ in range(count):
                try:
                    stream.appender.observe("seen", *random_observation(draw), **options)
                except (TypeError, ValueError) as error:
                    yield repr(error)
            stream.appender.log({})
            yield repr(stream.last_row() | {"_time": 0})

    assert list(rows_of(compiled)) == list(rows_of(twin))


@needs_compiled
@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8"])
@pytest.mark.parametrize("options", [{}, {"std": True, "quantiles": [0.01, 0.5, 0.9]}])
def test_long_masked_arrays_give_the_same_bits(dtype, options, monkeypatch):
    def rows_of(core):
        draw, (_, (stream, _)) = np.random.default_rng(0), open_streams(core, monkeypatch)
        for count in (1, 5, 40):
            for size in draw.integers(1, 6000, count):
                values = draw.normal(0, 50, size).astype(dtype)
                mask = [draw.random(size) > 0.3] * (size % 2)
                stream.appender.observe("seen", values, *mask, **options)
                stream.appender.observe("seen", values[0], **options)
            stream.appender.step()
            yield repr(stream.last_row() | {"_time": 0})

    assert list(rows_of(compiled)) == list(rows_of(twin))


@needs_compiled
def test_the_c_ends_a_step_of_plain_observations_itself():
    general, values = NoShortcuts(), np.arange(9.0)
    appender = compiled.Appender(random_rows.Queue(compiled).queue, 0, 0, None, general)
    for end in (appender.step, partial(appender.log, {"a": 1}), partial(appender.log, {}, 7)):
        appender.observe("masked", values, values > 3)
        for number in range(2000):
            appender.observe("single", number)
        end()
    assert (general.calls, appender.iter, appender.pending) == ([], 7, {})


def play(core, seed, monkeypatch):
    """Return the records of 300 random calls, and all that could be seen after each call."""
    chance, seen = random.Random(seed), []
    queue, streams = open_streams(core, monkeypatch)
    for _ in range(300):
        stream, call = chance.choice(streams), random_call(chance)
        prefix = chance.choice(["", "", "", "eval/", "é" * 600 + "/"])
        stream.appender.get_prefix = (lambda prefix=prefix: prefix) if seed % 2 else None
        try:
            call(stream)
        except (TypeError, ValueError) as error:
            seen.append(repr(error))
        pending = {key: value for key, value in stream.appender.pending.items() if key}
        last = (stream.last_row() or {}) | {"_time": None}
        seen.append(repr((stream.appender.iter, pending, last, queue.queue.accepted()[1])))
    return queue.take(), seen


def rows_in(data):
    found = records.unpack(data)
    return [repr((head.stream, head.stamps() | {"_time": 0}, row)) for head, row in found]


@needs_compiled
@pytest.mark.parametrize("seed", range(12))
def test_random_calls_give_the_same_rows_and_errors(seed, monkeypatch):
    (ours, we_saw), (theirs, they_saw) = (play(c, seed, monkeypatch) for c in (compiled, twin))
    assert we_saw == they_saw
    assert rows_in(ours) == rows_in(theirs)
    assert len(rows_in(ours)) > 100


def test_the_twins_shortcut_does_what_the_general_way_does(monkeypatch):
    values = [*random_rows.FLOATS, *random_rows.INTEGERS, *random_rows.TEXTS, None, True]
    values += [*random_rows.ODD, *random_rows.BAD_VALUES]
    keys = [*random_rows.KEYS, *random_rows.BAD_KEYS, "é" * 1024, random_rows.Name("sub")]
    steps = [9000, -3, 9000, None, True, 7.0, -(2**63) + 1, 2**63 - 1, 2**63 - 2, None, None]
    calls = [({"a": value}, None) for value in values] + [({key: 1.5}, None) for key in keys]
    calls += [({}, step) for step in steps]

    def outcomes(log_of):
        queue, streams = open_streams(twin, monkeypatch)
        for (row, step), stream in itertools.product(calls, streams):
            try:
                log_of(stream)(row, step)
            except (TypeError, ValueError) as error:
                yield repr(error)
            yield stream.appender.iter, stream.open_step, repr(stream.last_row() | {"_time": 0})
        yield rows_in(queue.take())

    assert list(outcomes(lambda one: one.appender.log)) == list(outcomes(lambda one: one.log))


def test_the_twin_takes_flat_rows_itself():
    general = NoShortcuts()
    appender = twin.Appender(random_rows.Queue(twin).queue, 0, 0, None, general)
    for step in (None, 7):
        appender.log({"a": 0.5, "b": -1, "c": True, "d": None, "e": "é" * 70_000}, step)
    assert (general.calls, appender.iter, appender.next_step) == ([], 7, 8)


@pytest.mark.parametrize("meddling", ["log", "log beside", "put", "set iter", "close", "interrupt"])
def test_a_call_at_any_bytecode_of_the_twins_shortcut_comes_before_or_after(meddling, monkeypatch):
    def outcome(instant):
        """Meddle before that bytecode of a `log`, or after the call if it has fewer."""

        def meddle():
            match meddling:
                case "log":
                    stream.appender.log({"other": 2})
                case "log beside":
                    side.appender.log({"other": 2})
                case "put":
                    stream.appender.put("other", 2)
                case "set iter":
                    stream.move_to(50)
                case "close":
                    queue.queue.refuse("closed")
                case "interrupt":
                    raise KeyboardInterrupt

        def trace(frame, event, _):
            nonlocal instant
            frame.f_trace_opcodes = True
            if event == "opcode" and (instant := instant - 1) == 0:
                meddle()
            return trace

        queue, (stream, side) = open_streams(twin, monkeypatch)
        stream.appender.log({"begins": "a block"})
        earlier = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Some versions look at it in `settrace`.
        with suppress(KeyboardInterrupt, steptally.StorageClosedError):
            try:
                gc.disable()  # A finalizer's bytecodes would be counted, and swallow an interrupt.
                sys.settrace(trace)
                stream.appender.log({"own": 1})
            finally:
                sys.settrace(earlier)
                gc.enable()
            if instant > 0:
                meddle()
        state = stream.appender.iter, stream.appender.pending, stream.last_row() | {"_time": 0}
        return instant > 0, repr((rows_in(queue.take()), state))

    seen = list(itertools.takewhile(lambda one: not one[0], map(outcome, itertools.count(1))))
    assert {state for _, state in seen} == {seen[0][1], outcome(10**6)[1]}
    assert len(seen) > 100


@needs_compiled
@pytest.mark.parametrize("packer", [compiled, twin], ids=["packed by C", "packed by the twin"])
@pytest.mark.parametrize("seed", range(12))
def test_random_records_give_the_same_bytes(packer, seed, monkeypatch):
    data, _ = play(packer, seed, monkeypatch)
    for limit in (1, 5000, 1 << 30):
        assert compiled.measure(data[: limit + 40], limit) == twin.measure(
            data[: limit + 40], limit
        )
    use_core(compiled, monkeypatch)
    parsed = decoding.decode(data)
    use_core(twin, monkeypatch)
    for number, plain in decoding.decode(data).items():
        assert any(not isinstance(part, list) for part in parsed[number].segments)
        assert repr(parsed[number].rows) == repr(plain.rows)
        assert parsed[number].digest() == plain.digest()
        for sink in SINKS:
            expected = encoder_for(sink).encode(plain.rows, None)
            assert encoder_for(sink).encode_natively(parsed[number].segments, None) == expected


@pytest.mark.slow
@needs_compiled
def test_a_whole_run_has_the_same_files(script, tmp_path):
    code = """
        import random, sys
        import steptally
        from support import random_rows

        chance = random.Random(0)
        with steptally.EventStorage(sys.argv[1], flush_period=0.002) as storage:
            for step in range(1500):
                storage.log(random_rows.row(chance) | {f"{step}a": step, f"{step}b": None})
        print(steptally.COMPILED)
    """
    for name, pure in (("C", ""), ("twin", "1")):
        out, _ = script(code, name, env={"STEPTALLY_PURE_PYTHON": pure}).finish()
        assert out == f"{not pure}\n"
    assert timeless_files(tmp_path / "C") == timeless_files(tmp_path / "twin")
    assert b"_extra" in (tmp_path / "C/progress.csv").read_bytes()


@needs_compiled
def test_the_c_takes_plain_rows_itself():
    general, scalars = NoShortcuts(), [np.dtype(code).type(1) for code in random_rows.NUMPY]
    for scalar in scalars:
        compiled.learn_scalar(scalar, scalar.dtype.kind)
    appender = compiled.Appender(random_rows.Queue(compiled).queue, 0, 0, None, general)
    values = [0.5, -1, True, None, "é", {"a": {"b": 1.0}}, [1, (2,)], [0.5] * 99, *scalars]
    for appender.get_prefix in (None, lambda: "scope/"):
        for value in values:
            appender.log({"key": value})
            appender.log({"key": value}, step=np.int64(0))
            appender.put("key", value)
            appender.step()
            appender.put_all({"key": value})
            appender.log({"other": value})
            appender.step()
    assert (general.calls, appender.iter, appender.pending) == ([], 8 * len(values), {})
    columns = {code: np.ones((3, 2), code)[:, 1] for code in random_rows.NUMPY}
    for steps in (None, 0, np.arange(3)):
        appender.log_batch(columns, steps=steps)
    assert (general.calls, appender.iter) == ([], 8 * len(values) + 3)


@pytest.mark.slow
@needs_compiled
@pytest.mark.parametrize("steps", [None, 9, np.arange(60_000)[::-1]], ids=["none", "one", "each"])
def test_a_batch_of_many_records(steps, monkeypatch):
    def rows_from(core):
        queue, (stream, _) = open_streams(core, monkeypatch)
        stream.appender.log_batch(
            {"f": np.arange(60_000, dtype="f4"), "b": np.ones(60_000, "?")}, steps
        )
        rows = [(head.step, row) for head, row in records.unpack(queue.take())]
        return rows, stream.appender.iter, queue.queue.accepted()[1]

    assert rows_from(compiled) == rows_from(twin)


@needs_compiled
def test_floats_have_the_digits_that_orjson_gives_them(monkeypatch):
    draw = np.random.default_rng(0)
    edges = np.array([2.0**n for n in range(-20, 56)] + [float(f"1e{n}") for n in range(-6, 18)])
    scattered = draw.random(100_000) * 10.0 ** draw.integers(-6, 18, 100_000)
    short = draw.integers(1, 10**6, 100_000) / 10.0 ** draw.integers(0, 12, 100_000)
    ties = draw.integers(2**48, 2**53, 100_000) / 2.0 ** draw.integers(0, 12, 100_000)
    near = (edges.view("i8")[:, None] + np.arange(-20, 21)).ravel().view("f8")
    exponents = np.arange(2047)[:, None] << 52
    extremes = (exponents | [0, 1, 2, 3, 2**52 - 1]).ravel().view("f8")
    tens = [float(f"{digit}e{n}") for n in range(-323, 308) for digit in (1, 5, 9)]
    anything = draw.integers(0, 2047 << 52, 100_000) >> draw.choice([0, 0, 0, 12, 50], 100_000)
    rare = np.concatenate([extremes, tens, anything.view("f8"), ties * 2**20])
    floats = np.concatenate([near, -near, scattered, scattered.astype("f4"), short, ties, -rare])
    queue, (stream, _) = open_streams(compiled, monkeypatch)
    stream.appender.log_batch({"x": floats})
    (rows,) = compiled.split(queue.take())
    written = [line.rpartition(b":")[2][:-1] for line in rows.jsonl(None).splitlines()]
    assert written == orjson.dumps(floats.tolist())[1:-1].split(b",")


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("count", [3, 63, 64, 65, 200])
def test_the_last_put_of_a_key_wins_and_keeps_its_place(core, count, monkeypatch):
    queue, (stream, _) = open_streams(core, monkeypatch)
    puts = [(f"key{n % count}", float(n)) for n in range(count + 2)]
    for key, value in puts:
        stream.appender.put(key, value)
    stream.appender.step()
    assert [list(row.items()) for _, row in records.unpack(queue.take())] == [
        list(dict(puts).items())
    ]


@pytest.mark.parametrize("call", ["log", "put_all", "log with pending values"])
@pytest.mark.parametrize("core", CORES)
def test_a_dict_that_changes_while_it_is_read(core, call, monkeypatch):
    class Meddler:
        def item(self):
            values.clear()
            values.update({f"new{n}": n for n in range(100)})
            return 2.0

    queue, (stream, _) = open_streams(core, monkeypatch)
    values = {"a": 1.0, "nested": {"b": Meddler(), "c": [3.0]}, "d": 4.0}
    if call == "log with pending values":
        stream.appender.put("a", 0.0)
    getattr(stream.appender, call.split()[0])(values)
    stream.appender.step()
    expected = {"a": 1.0, "nested": {"b": 2.0, "c": [3.0]}, "d": 4.0}
    assert [row for _, row in records.unpack(queue.take())] == [expected]


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", [dict, Counter, partial(defaultdict, float)])
def test_a_finalizer_may_resize_a_dict_while_it_is_read(core, is_nested, kind, monkeypatch):
    def resize(phase, _):
        if phase == "start":
            values[f"late{len(values)}"] = 1.0

    queue, (stream, _) = open_streams(core, monkeypatch)
    values = kind({f"key{n}": 1.0 for n in range(5000)})  # More than Python keeps spare tuples.
    early = set(values)
    gc.callbacks.append(resize)
    try:
        stream.appender.log({"inner": values} if is_nested else values)
    finally:
        gc.callbacks.remove(resize)
    ((_, row),) = records.unpack(queue.take())
    assert set(row["inner"] if is_nested else row) >= early


@pytest.mark.parametrize("core", CORES)
def test_finalizers_that_log_and_change_the_row_at_every_allocation(core, monkeypatch):
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            if is_armed:
                logged.append(len(logged))
                stream.appender.log({"finalizer": logged[-1], "padding": "x" * (len(logged) % 900)})
                inner[f"key{len(logged) % 5}"] = [1.0]
                inner.pop(f"key{len(logged) % 7}", None)

    queue, (stream, _) = open_streams(core, monkeypatch)
    logged, inner, is_armed, thresholds = [], {}, True, gc.get_threshold()
    try:
        for n in range(2000):
            gc.set_threshold(1 + n % 40)
            Garbage()
            stream.appender.put("put", {"n": n, "inner": inner})
            with pytest.raises(ValueError) if n % 9 == 0 else nullcontext():
                text = "\ud800" if n % 9 == 0 else "fine"
                stream.appender.log({"inner": inner, **({text: 1.0} if n % 2 else {"text": text})})
            stream.appender.step()
    finally:
        is_armed = False
        gc.set_threshold(*thresholds)
    found = list(records.unpack(queue.take()))
    assert sorted(row["finalizer"] for _, row in found if "finalizer" in row) == logged != []
    assert [row["put"]["n"] for _, row in found if "put" in row] == list(range(2000))
    steps = [head.step for head, _ in found]
    assert steps == sorted(set(steps))
