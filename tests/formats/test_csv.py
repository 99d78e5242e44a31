"""Late columns, dialects, text that must stay text, and other tools' files."""

import csv
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steptally import EventStorage, open_run, read_stats
from steptally.formats.csv.file import CsvFile
from steptally.formats.csv.syntax import Header
from steptally.formats.file import Context
from steptally.formats.registry import encoder_for
from steptally.formats.spelling import escape_formula, unescape_formula
from steptally.sinks import Csv, Jsonl
from steptally.util.disk import Anchor

from support import TESTS, csv_rows, json_rows, series


@pytest.mark.parametrize("flush_each", [True, False])
def test_late_keys_give_whole_series(run, flush_each):
    with EventStorage(run) as storage:
        for row in [{"a": 1}] * 5 + [{"b": 2}] * 5 + [{"eval": {"x": 3}}]:
            storage.log(row)
            if flush_each:
                storage.flush_history()
    assert list(csv_rows(run)[0]) == ["iter", "_time", "a", "b", "eval/x"]
    assert series(run, "a") == [(step, 1) for step in range(5)]
    assert series(run, "b") == [(step, 2) for step in range(5, 10)]
    assert series(run, "eval/x") == [(10, 3)]


def test_many_late_keys_in_a_batch_cost_one_rewrite(run, disk):
    with EventStorage(run, flush_period=1000) as storage:
        storage.log({"a": 1})
        storage.flush_history()
        disk.set("count", path="progress.csv", operations=["replace"])
        for n in range(50):
            storage.log({f"key{n}": n})
    assert len(disk.calls()) == 1


@pytest.mark.parametrize(
    ("waiting", "expected"),
    [
        ([["a", "c"], ["a", "d", "b"]], ["a", "b", "c", "d"]),
        ([["a", "c"], ["a", "_extra"], ["a", "d"]], ["a", "b", "c"]),
        ([["a", "\x001", "c"]], ["a", "b"]),
        ([[str(n) for n in range(2048)]], ["a", "b"]),
    ],
)
def test_one_rewrite_adds_the_columns_of_waiting_batches(waiting, expected):
    first, *later = [Header(tuple(columns), b"\n") for columns in (["a", "b"], *waiting)]
    assert list(encoder_for(Csv()).foresee(first, [None, *later]).columns) == expected


def test_keys_past_the_column_limit_share_one_cell(run):
    with EventStorage(run) as storage:
        storage.log({f"k{n}": n for n in range(2047)})
        storage.flush_history()
        storage.log({"k0": 1, "later": [2]})
    first, second = csv_rows(run)
    assert len(first) == 2049
    assert json.loads(first["_extra"]) == {"k2046": 2046}
    assert (second["k0"], json.loads(second["_extra"])) == ("1", {"later": [2]})


@pytest.mark.parametrize("escape", [True, False])
def test_formulas_stay_text(run, escape):
    texts = ["=1+1", "+1", "-1", "@a", "\t=1", " =1", "'=1"]
    with EventStorage(run, sinks=[Csv(escape_formulas=escape)]) as storage:
        for text in texts:
            storage.log({"=key": text, "number": -1})
    prefix = "'" * escape
    assert [row[prefix + "=key"] for row in csv_rows(run)] == [prefix + text for text in texts]
    assert csv_rows(run)[0]["number"] == "-1"
    assert open_run(run).series("=key")[1] == texts


@given(st.text(alphabet="'=+ \ta"))
def test_escaping_has_an_exact_inverse(text):
    assert unescape_formula(escape_formula(text)) == text


@pytest.mark.parametrize("dialect", ["excel-tab", "unix", csv.excel])
def test_dialects_and_names(run, dialect):
    for row in ({"a": 1.5, "yes": True}, {"text": 'x,\t"y"\r\nz'}, {"list": [1, None]}):
        with EventStorage(run, sinks=[Csv("my.csv", dialect), Jsonl("my.jsonl")]) as storage:
            storage.log(row)
    cells = [[*row.values()][2:] for row in csv_rows(run, "my.csv", dialect=dialect)]
    assert cells == [
        ["1.5", "True", "", ""],
        ["", "", 'x,\t"y"\r\nz', ""],
        ["", "", "", "[1,null]"],
    ]
    assert [row["iter"] for row in json_rows(run, "my.jsonl")] == [0, 1, 2]


def test_a_dialect_cannot_change_or_lose_values(run):
    class Unquoted(csv.excel):
        quoting = csv.QUOTE_NONE

    for dialect in (Unquoted, "no such"):
        with pytest.raises(ValueError, match="dialect"):
            Csv(dialect=dialect)
    with EventStorage(run) as storage:
        storage.log({"a": 1})
    with pytest.raises(ValueError, match="cannot be continued"):
        EventStorage(run, sinks=[Csv(dialect="excel-tab")]).open()


cells = st.none() | st.integers(-9, 9) | st.floats() | st.booleans() | st.text('a",\r\n')
rows = st.lists(st.dictionaries(st.sampled_from(["a", "b", 'c"\n', "d"]), cells), min_size=1)


@given(rows, rows, st.sampled_from(["excel", "excel-tab"]))
def test_a_rewrite_gives_the_file_that_one_batch_would(tmp_path_factory, early, late, dialect):
    sink = Csv(dialect=dialect)
    syntax = sink.csv_syntax
    early, late = ([{"iter": 0, **row} for row in part] for part in (early, late))
    old, (_, table) = sink.encode(early), syntax.encode(syntax.empty_header, early)
    body, wider = syntax.encode(table, late)
    if wider != table:
        folder = tmp_path_factory.mktemp("widened")
        (folder / "file").write_bytes(old)
        log = CsvFile(
            Anchor(folder, None).top / "file", sink, Context(print, int, int, frozenset())
        )
        log.begin()
        old = b"".join(log.rewritten(wider))
    assert old + body == sink.encode(early + late)


def test_sjcs_directory_is_continued(run):
    shutil.copytree(TESTS / "fixtures/golden/sjc", run)
    before = (run / "history.json").read_bytes()
    with EventStorage(run) as storage:
        storage.log({"loss": 0.125})
    assert (run / "history.json").read_bytes().startswith(before)
    assert read_stats(run, "loss") == ([0, 1, 3, 4, 5], [0.333, 0.25, 0.167, 0.143, 0.125])


def test_rays_directory_is_continued(run):
    shutil.copytree(TESTS / "fixtures/golden/ray_tune", run)
    before = csv_rows(run)
    with EventStorage(run, sinks=["csv"]) as storage:
        storage.log({"loss": 0.125})
    *old, new = csv_rows(run)
    assert old == [row | {"iter": "", "_time": ""} for row in before]
    assert (new["iter"], new["loss"]) == ("6", "0.125")
    assert open_run(run / "progress.csv").series("loss")[0] == [1, 2, 3, 4, 5, 6]


def test_a_whole_last_line_without_a_line_end_is_kept(run):
    run.mkdir()
    (run / "history.json").write_text('{"iter": 0, "a": 1}')
    (run / "progress.csv").write_text("\ufeffiter,a\n0,1")
    with EventStorage(run) as storage:
        storage.log({"a": 2})
    assert [row["a"] for row in json_rows(run)] == [1, 2]
    assert (run / "progress.csv").read_bytes().startswith("\ufeffiter,a,_time\n0,1,\n1,2,".encode())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("history.json", b'{\n "loss": [1]\n}'),
        ("history.json", b"[1, 2]"),
        ("progress.csv", b"step;loss\n1;2\n"),
        ("progress.csv", "step,loss\n".encode("utf-16")),
        ("progress.csv", b'step,size\n1,5"\n2,6\n'),
        ("progress.csv", b"step,loss\n1,2,3\n"),
    ],
)
def test_a_file_that_appending_would_spoil_is_refused_and_kept(run, name, content):
    run.mkdir()
    (run / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} cannot be continued"):
        EventStorage(run).open()
    assert (run / name).read_bytes() == content
