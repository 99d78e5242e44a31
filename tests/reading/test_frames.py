"""`merge=`, `columns=` and `open_runs`, judged by pandas on the rows that were logged."""

import json
import math
import random

import pandas as pd
import polars
import pytest
from click.testing import CliRunner

from steptally import EventStorage, ReadError, open_run, open_runs
from steptally.cli import steptally


def write(path, rows, **options):
    with EventStorage(path, sinks=["jsonl"], **options) as storage:
        for step, row in rows:
            storage.log(row, step=step)
    return path


@pytest.mark.parametrize("seed", range(12))
def test_a_steps_rows_are_merged_only_if_none_conflict(tmp_path, seed):
    draw = random.Random(seed)
    rows = [
        (draw.randrange(9), {key: draw.randrange(2) for key in draw.sample("abc", 2)})
        for _ in range(7)
    ]
    run = open_run(write(tmp_path / "run", rows))
    logged = pd.DataFrame([{"iter": step, **row} for step, row in rows])
    keys = sorted(set(logged) - {"iter"})
    logged = logged[["iter", *keys]]
    pd.testing.assert_frame_equal(run.to_pandas(merge=False, columns=keys), logged)
    assert run.to_polars(merge=False).height == len(rows)

    lines = []
    for step in sorted({step for step, _ in rows}):
        own = [row for at, row in rows if at == step]
        merged = {key: value for row in own for key, value in row.items()}
        agree = all(row.items() <= merged.items() for row in own)
        are_parts = agree and len(set(map(frozenset, own))) == len(own)
        lines += [{"iter": step, **row} for row in ([merged] if are_parts else own)]
    expected = pd.DataFrame(lines)[["iter", *keys]]
    pd.testing.assert_frame_equal(run.to_pandas(columns=iter(keys)), expected, check_dtype=False)


def test_a_repeated_nan_is_no_conflict_and_equal_records_stay_apart(tmp_path):
    rows = [(0, {"same": math.nan, "list": [math.nan], key: 1}) for key in ("train", "val")]
    run = open_run(write(tmp_path / "run", [*rows, *[(1, {"reward": 1.0})] * 3], shard="rank0"))
    assert run.to_pandas()["iter"].tolist() == [0, 1, 1, 1]
    assert run.to_polars(columns=["list", "same"]).columns == ["iter", "_shard", "list", "same"]


def test_wrong_arguments(tmp_path):
    write(tmp_path / "run", [(0, {"loss": 1})])
    for source in (open_run(tmp_path), open_runs(tmp_path)):
        with pytest.raises(KeyError, match="Did you mean 'loss'"):
            source.to_pandas(columns=["los"])
        with pytest.raises(TypeError, match="list of keys"):
            source.to_polars(columns="loss")
        with pytest.raises(ValueError, match="choose one"):
            source.to_pandas(merge=False, reduce="auto")
    (tmp_path / "empty").mkdir()
    for name in ("empty", "absent"):
        with pytest.raises(ReadError, match=name):
            open_runs(tmp_path / name)


def test_one_table_of_several_runs(tmp_path):
    shared = {"env": "pong", "clip": math.nan}
    write(tmp_path / "s2", [(0, {"a": 1, "run": 7})], config={**shared, "opt": {"lr": 0}})
    write(tmp_path / "s10", [(0, {"b": 2}), (1, {"a": 3})], config={**shared, "opt": {"lr": 0.5}})
    for rank in range(2):
        write(tmp_path / "x/ranks", [(5, {"a": 4 + 2 * rank})], shard=f"r{rank}", config=shared)
    write(tmp_path / "y", [], config=shared)
    runs = open_runs(tmp_path)
    assert [run.path.name for run in runs] == ["s2", "s10", "ranks", "y"]
    s2, s10, ranks, _ = (str(run.path) for run in runs)
    table = runs.to_polars(reduce="auto", columns=["a", "b", "run_"])
    assert table.columns == ["run", "config/opt/lr", "iter", "a", "b", "run_"]
    assert table.rows() == [
        (s2, 0.0, 0, 1, None, 7),
        (s10, 0.5, 0, None, 2, None),
        (s10, 0.5, 1, 3, None, None),
        (ranks, None, 5, 5, None, None),
    ]
    assert runs.to_pandas()["_shard"].dropna().tolist() == ["r0", "r1"]
    assert list(runs[1:2].to_pandas(columns=["a"])) == ["run", "iter", "a"]
    assert runs[:0].to_polars().shape == (0, 2)


@pytest.mark.parametrize("settings", [[1, 1.0], [1, True], [1, "1"], [1, 1.0, True, "1", None]])
def test_settings_that_only_look_alike_stay_apart(tmp_path, settings):
    for index, setting in enumerate(settings * 2):
        write(tmp_path / str(index), [(0, {"a": 1}), (0, {"a": 2})], config={"x": setting})
    table = open_runs(tmp_path).to_pandas()
    assert table.groupby("config/x", dropna=False).size().tolist() == [4] * len(settings)
    column = open_runs(tmp_path).to_polars(merge=False)["config/x"].drop_nulls()
    assert set(column) == {json.dumps(setting) for setting in settings if setting is not None}


def test_messages_and_arrays_stay_lists_in_polars_and_parquet(run, tmp_path):
    user, call = {"role": "user", "content": "Hi"}, {"name": "go", "n": 1}
    rows = [
        {"chat": [], "ids": [], "grid": [[]], "logprobs": [0, -0.5], "odd": [1]},
        {"chat": [user, {"role": "assistant", "calls": [call]}], "ids": [2**62], "odd": ["a"]},
        {"grid": [[1, 2], [3, None]], "logprobs": [-math.inf], "top": [{}], "mask": [True]},
        {"chat": [{"role": "user", "content": [{"text": "Hi"}]}], "odd": [2**53 + 1, 0.5]},
    ]
    with EventStorage(run, sinks=["jsonl"]) as storage:
        for row in rows:
            storage.log(row)
    expected = {
        "chat": [
            [],
            [user | {"calls": None}, {"role": "assistant", "content": None, "calls": [call]}],
            None,
            [{"role": "user", "content": '[{"text": "Hi"}]', "calls": None}],
        ],
        "ids": [[], [2**62], None, None],
        "grid": [[[]], None, [[1, 2], [3, None]], None],
        "logprobs": [[0.0, -0.5], None, [-math.inf], None],
        "odd": [["1"], ["a"], None, [str(2**53 + 1), "0.5"]],
        "top": [None, None, ["{}"], None],
        "mask": [None, None, [True], None],
    }
    output = tmp_path / "out.parquet"
    CliRunner().invoke(steptally, ["export", str(run), "--to", "parquet", "-o", str(output)])
    for table in (open_run(run).to_polars(), polars.read_parquet(output)):
        assert table.drop("iter", "_time").to_dict(as_series=False) == expected
