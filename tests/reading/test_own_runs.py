"""What EventStorage wrote reads back: every format, streams, shards, rewinds."""

import csv
import itertools
import json
import math
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steptally import EventStorage, ReadError, open_run, read_stats
from steptally.formats.spelling import flatten
from steptally.sinks import Csv, Jsonl

FORMATS = ["jsonl", "csv", "tensorboard", "mindspore"]
each_format = pytest.mark.parametrize("sink", FORMATS)

texts = st.text(max_size=8) | st.sampled_from(
    ["123", "1,5", "nan", "True", "None", "=1+1", "'=x", "[1, 2]", 'a"\r\n,b', "step", " "]
)
keys = texts.filter(lambda key: key not in ("", "iter") and not key.startswith("_"))
numbers = st.integers(-(2**63), 2**63 - 1) | st.floats()
scalars = numbers | st.booleans() | texts.filter(lambda text: text not in ("[]", "{}"))
values = scalars | st.lists(numbers, max_size=3) | st.fixed_dictionaries({"x": scalars})


def logs_of(value):
    rows = st.dictionaries(keys, value, min_size=1, max_size=4)
    return st.lists(st.tuples(st.integers(0, 2**40), rows), min_size=1, max_size=6)


class Odd(csv.excel):
    delimiter = " "
    quotechar = "'"
    lineterminator = "\n"


@pytest.fixture
def fresh(tmp_path):
    """A new directory for each example."""
    return (tmp_path / str(number) for number in itertools.count()).__next__


def check_round_trip(directory, sinks, log, files):
    with EventStorage(directory, sinks=sinks) as storage:
        for step, row in log:
            storage.log(row, step=step)
    flat = [(step, flatten(row)) for step, row in log]
    for pattern in files:
        run = open_run(next(directory.glob(pattern)))
        assert len(list(run.rows())) == len(log)
        assert set(run.keys()) == {key for _, row in flat for key in row}
        for key in run.keys():  # noqa: SIM118
            points = [(step, row[key]) for step, row in flat if key in row]
            # As text, NaN equals NaN, and 1 differs from 1.0 and True.
            assert repr(list(zip(*run.series(key), strict=True))) == repr(points)


@settings(max_examples=40)
@given(logs_of(values))
def test_text_formats_round_trip(fresh, log):
    sinks = [
        "jsonl",
        "csv",
        Csv("odd.csv", Odd),
        Csv("raw.tsv", "excel-tab", escape_formulas=False),
    ]
    check_round_trip(fresh(), sinks, log, ["history.json", "progress.csv", "odd.csv", "raw.tsv"])


@settings(max_examples=25)
@given(logs_of(st.floats(width=32)))
def test_event_formats_round_trip(fresh, log):
    check_round_trip(fresh(), FORMATS[2:], log, ["*tfevents*", "*summary*"])


def test_a_dialect_that_quotes_everything(run):
    log = [(0, {"a": 1.5, "b": "=x"}), (1, {"a": 2, "c": True})]
    check_round_trip(run, [Csv(dialect="unix")], log, ["progress.csv"])


def test_keys_past_the_last_column(run):
    with EventStorage(run, sinks=["csv"]) as storage:
        storage.log({f"k{index}": index for index in range(2100)} | {"late": math.inf})
    assert len(open_run(run).keys()) == 2101
    assert read_stats(run, "late") == ([0], [math.inf])


def test_nothing_is_sampled(run):
    with EventStorage(run, sinks=FORMATS) as storage:
        for step in range(50_000):
            storage.log({"x": step})
    for path in run.glob("[!.]*"):
        assert open_run(path).series("x") == (list(range(50_000)),) * 2


@each_format
@pytest.mark.parametrize("keep_manifest", [True, False])
def test_streams_shards_and_sessions(run, sink, keep_manifest):
    for shard, value in [("rank0", 1), ("rank1", 2), ("rank0", 3)]:
        with EventStorage(run, sinks=[sink], shard=shard) as storage:
            storage.log({"loss": value})
            storage.stream("episodes").log({"return": 10 * value})
    for private in [] if keep_manifest else list(run.rglob(".steptally")):
        shutil.rmtree(private)
    whole = open_run(run)
    assert (whole.shards, whole.streams, whole.keys()) == (
        ["rank0", "rank1"],
        ["episodes"],
        ["loss"],
    )
    assert whole.series("loss") == read_stats(run, "loss") == ([0, 0, 1], [1, 2, 3])
    assert whole.series("loss", last_run=True) == ([0, 0, 1], [1, 2, 3])
    assert [row["_shard"] for row in whole.rows()] == ["rank0", "rank1", "rank0"]
    assert whole.shard("rank1").series("loss") == ([0], [2])
    assert whole.stream("episodes").series("return")[1] == [10, 20, 30]


@each_format
def test_rewound_rows_are_apart_and_readable(run, sink):
    for resume, value in [(None, 1), (2, 2)]:
        with EventStorage(run, sinks=[sink], resume=resume) as storage:
            while storage.iter < 4:
                storage.stream("episodes").log({"y": value})
                storage.log({"x": value})
    assert open_run(run).series("x") == ([0, 1, 2, 3], [1, 1, 2, 2])
    aside = open_run(run / ".steptally" / "rewound" / "0001")
    assert aside.series("x") == aside.stream("episodes").series("y") == ([2, 3], [1, 1])


def test_renamed_files_with_and_without_the_manifest(run):
    with EventStorage(run, sinks=[Csv("a.tsv", "excel-tab"), Jsonl("b.log")]) as storage:
        storage.log({"x": "123"})
    assert read_stats(run, "x") == ([0], ["123"])
    shutil.rmtree(run / ".steptally")
    assert read_stats(run, "x") == ([0], ["123"])


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("progress.csv", "loss,training_iteration\n0.5,1\n0.25,2\n"),
        ("history.json", '{"loss": 0.5, "step": 1}\n{"loss": 0.25, "step": 2}\n'),
    ],
)
def test_a_continued_file_keeps_its_old_steps(run, name, old):
    run.mkdir()
    (run / name).write_text(old)
    with EventStorage(run) as storage:
        storage.log({"loss": 0.125})
    assert read_stats(run, "loss") == ([1, 2, 3], [0.5, 0.25, 0.125])


@pytest.mark.parametrize("first", ["csv", "tensorboard"])
def test_a_format_turned_on_late(run, first):
    for sinks in ([first], ["jsonl", first]):
        with EventStorage(run, sinks=sinks) as storage:
            storage.log({"x": 1})
    assert read_stats(run, "x")[0] == [0, 1]


ALL = ["jsonl", "csv", "tensorboard"]


def write_sessions(run, sessions, rows=2):
    for sinks in sessions:
        with EventStorage(run, sinks=sinks) as storage:
            for _ in range(rows):
                storage.log({"x": storage.iter})


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 8000])
@pytest.mark.parametrize(
    "sessions",
    [
        [ALL, ["csv"]],
        [ALL, ["tensorboard"]],
        [ALL, ["csv"], ALL],
        [ALL, ["mindspore"], ALL],
        [["jsonl"], [Jsonl("other.jsonl")], ["jsonl"]],
        [["csv"], ["tensorboard"]],
        [["tensorboard"], ["mindspore"]],
        [["tensorboard"], ["csv"], ["jsonl"]],
    ],
)
def test_rows_that_only_another_format_has_are_pointed_out(run, warned, sessions, rows):
    write_sessions(run, sessions, rows)
    steps = set(read_stats(run, "x")[0])
    assert {row["iter"] for row in open_run(run).rows()} == steps
    first, second = warned
    assert first == second and "lacks some of the run's rows" in first
    for name in first.removesuffix(".").rpartition(": ")[2].split(", "):
        steps |= set(open_run(run / name).series("x")[0])
    assert steps == set(range(rows * len(sessions)))


@pytest.mark.parametrize("rows", [2, 8000])
@pytest.mark.parametrize(
    "sessions",
    [
        [FORMATS] * 3,
        [ALL, ["jsonl"], ALL],
        [["csv"], ALL],
        [FORMATS[2:]] * 2,
        [["jsonl"], [Jsonl("other.jsonl")]],
    ],
)
def test_no_warning_when_every_row_is_given(run, warned, sessions, rows):
    write_sessions(run, sessions, rows)
    assert read_stats(run, "x")[0] == list(range(rows * len(sessions)))
    assert warned == []


def test_missing_rows_are_pointed_out_without_the_manifest(run, warned):
    write_sessions(run, [ALL, ["csv"], ALL])
    shutil.rmtree(run / ".steptally")
    read_stats(run, "x")
    assert len(warned) == 1 and warned[0].endswith(": progress.csv.")


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 8000])
@pytest.mark.parametrize("middle", [[ALL], [["csv"]], [["tensorboard"]], [["jsonl"], ["csv"]]])
def test_a_manifest_that_does_not_say_which_files_are_whole(run, warned, middle, rows):
    write_sessions(run, [ALL, *middle], rows)
    path = run / ".steptally" / "run.json"
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "whole"})
    )
    for more_sessions in ([], [ALL])[: 1 if middle[1:] else 2]:
        write_sessions(run, more_sessions, rows)
        warned.clear()
        read_stats(run, "x")
        assert len(warned) == (middle != [ALL])


def test_times_that_a_spreadsheet_rounded_are_the_same_rows(run, warned):
    write_sessions(run, [ALL])
    table = (run / "progress.csv").read_text()
    (run / "progress.csv").write_text(re.sub(r"\d+\.\d+", lambda m: f"{float(m[0]):.15g}", table))
    assert (read_stats(run, "x")[0], warned) == ([0, 1], [])


def test_a_live_session_without_the_best_format_is_pointed_out(run, warned):
    write_sessions(run, [ALL])
    with EventStorage(run, sinks=["csv"]) as storage:
        storage.log({"x": 2})
        storage.flush_history()
        read_stats(run, "x")
    assert len(warned) == 1 and "progress.csv" in warned[0]


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        ("Train.csv", '"Model","Source","Epoch","iter"\n"A","Train",1,50\n', "A/Train/iter"),
        ("result.json", '{"iter": 50, "training_iteration": 1}\n', "iter_"),
        ("progress.csv", "iter,training_iteration\n50,1\n", "iter_"),
    ],
)
def test_a_metric_named_iter_is_not_the_step(tmp_path, name, text, key):
    (tmp_path / name).write_text(text)
    assert open_run(tmp_path / name).series(key) == ([1], [50])


def test_nested_storages_and_artifacts_are_not_part_of_the_run(run):
    with EventStorage(run, config={"lr": math.inf, "clip": {"at": [-math.inf, None]}}) as storage:
        storage.put_artifact("table", ".csv", lambda path: shutil.copy(__file__, path))
        with EventStorage("test") as nested:
            nested.log({"x": 1})
        storage.log({"x": 2})
    whole = open_run(run)
    assert (whole.series("x"), whole.streams, whole.shards) == (([0], [2]), [], [])
    assert whole.config == {"lr": math.inf, "clip": {"at": [-math.inf, None]}}
    assert open_run(run / "test_0").series("x") == ([0], [1])


def test_last_run_and_tables(run):
    with EventStorage(run) as storage:
        for step, row in [(0, {"a": 1}), (1, {"a": 2}), (2, {"a": 3}), (1, {"a": 4.5, "b": "x"})]:
            storage.log(row, step=step)
        storage.log({"b": [1]}, step=0)
    whole = open_run(run)
    assert whole.series("a") == ([0, 1, 2, 1], [1, 2, 3, 4.5])
    assert whole.series("a", last_run=True) == ([0, 1], [1, 4.5])
    assert whole.to_pandas()["iter"].tolist() == [0, 1, 1, 2]
    assert whole.to_polars().select("a", "b").rows() == [
        (1, "[1]"),
        (2, None),
        (4.5, "x"),
        (3, None),
    ]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ReadError, match="does not exist"):
        open_run(tmp_path / "absent")
    with pytest.raises(ReadError, match="holds no run"):
        open_run(tmp_path)
    for name in "ab":
        with EventStorage(tmp_path / name) as storage:
            storage.log({"loss": 1})
    (tmp_path / "summary.csv").write_text("iter,_time,loss\n0,1.5,1\n")
    with pytest.raises(ReadError, match=r"several runs \(a, b\)"):
        open_run(tmp_path)
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        open_run(tmp_path / "a").series("los")
    with pytest.raises(KeyError, match="no stream"):
        open_run(tmp_path / "a").stream("../b")


def test_drytorch_files_under_a_manifest_or_without_a_header(run):
    with EventStorage(run, sinks=["jsonl"]) as storage:
        for model in ("A", "B"):
            storage.stream(model).log({})
    for path in list(run.rglob("history.json")):
        path.unlink()
    (run / "A" / "Train.csv").write_text('"Model","Source","Epoch","Loss"\n"A","Train",1,0.5\n')
    (run / "B" / "Train.csv").write_text('"B","Train",1,0.25\n')
    assert open_run(run).keys() == ["A/Train/Loss", "B/Train/Loss"]
    assert read_stats(run, "B/Train/Loss") == ([1], [0.25])
