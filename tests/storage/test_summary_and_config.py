"""Final results, changes to the config, and which config is the run's."""

import json
import math
from dataclasses import dataclass

import numpy as np
import pytest

from steptally import EventStorage, StorageClosedError, open_run

from support import events, has_ended, logged, wait_until, writer_of
from support.user_sinks import Steps


@pytest.mark.parametrize("sinks", [(), "tensorboard", ("jsonl", "csv")], ids=str)
def test_a_summary_is_there_after_a_flush_and_a_reopen(run, sinks):
    expected = {"acc": 0.5, "by_class": {"oak": [1, 2]}, "worst": math.inf, "iter_": None}
    with EventStorage(run, sinks=sinks) as storage, storage.scope("not a prefix"):
        counts = np.array([1, 2])
        storage.summary.update(acc=np.float32(0.5), by_class={"oak": counts}, gone=1)
        storage.stream("eval").summary.update({"worst": math.inf, "iter_": None})
        counts[0] = 9
        storage.summary["by_class"]["oak"].clear()
        del storage.summary["gone"]
        storage.flush_history()
        assert storage.summary == open_run(run).summary == expected
        assert (storage.iter, storage.get_last(), open_run(run).keys()) == (0, None, [])
    with EventStorage(run, sinks=sinks) as storage:
        assert storage.summary == expected
        storage.summary["acc"] += 0.25
    assert open_run(run).summary == expected | {"acc": 0.75}
    assert open_run(run).streams == []


@pytest.mark.parametrize("writes", [True, False])
def test_a_refused_change_changes_nothing(run, writes):
    with EventStorage(run if writes else None) as storage:
        storage.summary["a"] = 1
        storage.update_config({"a": 1})
        with pytest.raises(TypeError, match="model"):
            storage.summary.update(a=2, model=object())
        with pytest.raises(KeyError):
            del storage.summary["b"]
        with pytest.raises(TypeError, match="config must be a mapping"):
            storage.update_config([1])
    with pytest.raises(StorageClosedError):
        storage.summary["a"] = 3
    with pytest.raises(StorageClosedError):
        storage.update_config({"a": 3})
    assert storage.summary == {"a": 1}
    assert not writes or open_run(run).summary == open_run(run).config == {"a": 1}


def test_both_outlive_a_killed_trainer(script, run):
    program = script("""
        import os, sys
        from steptally import EventStorage

        storage = EventStorage("run", flush_period=600).open()
        storage.summary["acc"] = 0.5
        storage.update_config({"lr": 0.1})
        print(flush=True), sys.stdin.readline()
        os.kill(os.getpid(), 9)
    """)
    program.process.stdout.readline()
    writer = writer_of(program.pid)
    program.tell()
    wait_until(lambda: has_ended(writer))
    assert (open_run(run).summary, open_run(run).config) == ({"acc": 0.5}, {"lr": 0.1})


@pytest.mark.parametrize("by_mark", [False, True])
def test_a_resume_rewinds_both(run, by_mark):
    @dataclass
    class Found:
        parameters: int

    with EventStorage(run, config={"lr": 0.1, "depth": 2}) as storage:
        storage.update_config(Found(1000))
        storage.summary["best"] = 1
        storage.log({"a": 1})
        mark = storage.checkpoint_sync()
        storage.update_config({"lr": 0.01})
        storage.summary["best"] = 2
    assert open_run(run).config == {"lr": 0.01, "depth": 2, "parameters": 1000}
    with EventStorage(run, resume=mark if by_mark else 1) as storage:
        assert storage.summary == open_run(run).summary == {"best": 1}
    assert open_run(run).config == {"lr": 0.1, "depth": 2, "parameters": 1000}


def test_no_shards_value_passes_for_the_runs(run):
    for rank in range(2):
        with EventStorage(run, shard=rank) as storage:
            storage.summary.update({"same": math.nan, "acc": rank, f"only{rank}": 1})
    summary = open_run(run).summary
    assert math.isnan(summary.pop("same"))
    assert summary == {"rank0/acc": 0, "rank1/acc": 1, "only0": 1, "only1": 1}
    assert open_run(run).shard("rank1").summary["acc"] == 1


@pytest.mark.parametrize("how", ["resume=0", "an early mark", "a late start", "no row was logged"])
def test_a_config_with_no_rows_left_gives_way(run, how, warned):
    with EventStorage(
        run, 100 * (how == "a late start"), config={"lr": 1}, monitor=True
    ) as storage:
        storage.update_config({"lr": 2, "old": True})
        resume = {"resume=0": 0, "an early mark": storage.checkpoint_sync(), "a late start": 100}
        if how in resume:
            storage.log({"a": 1})
            storage.stream("episodes").log({"b": 1})
    for _ in range(2):
        with EventStorage(run, config={"lr": 3}, resume=resume.pop(how, None)) as storage:
            storage.update_config({"new": True})
            storage.log({"a": 3})
    assert open_run(run).config == {"lr": 3, "new": True}
    assert [row["a"] for row in logged(run)] == [3, 3]
    assert [path.name for path in run.glob("config*")] == ["config.json"]
    assert json.loads((run / ".steptally/replaced/0001/config.json").read_text()) == {"lr": 1}
    assert open_run(min(run.glob("*tfevents*")).rename(run.parent / "a.tfevents.1")).config == {
        "lr": 3
    }
    assert events(run)
    assert warned == []


@pytest.mark.parametrize("kept", ["a row", "a stream's row", "a summary", "a custom sink's row"])
def test_a_config_stays_while_anything_came_of_it(run, kept, warned):
    sinks = [Steps("steps.txt")] if "custom" in kept else ["jsonl"]
    with EventStorage(run, config={"lr": 1}, sinks=sinks) as storage:
        if kept == "a summary":
            storage.summary["acc"] = 1
        else:
            (storage.stream("side") if "stream" in kept else storage).log({"a": 1})
    (run / ".steptally/run.json").write_text(
        json.dumps(json.loads((run / ".steptally/run.json").read_text()) | {"closed": None})
    )
    with pytest.raises(ValueError, match="another config"):
        EventStorage(run, config={"lr": 3}, sinks=sinks).open()
    EventStorage(run, config={"lr": 3}, sinks=sinks, resume=True).open().close()
    assert open_run(run).config == {"lr": 1}
    assert "The config differs" in warned[0]


def test_another_tools_config_is_never_replaced(run, warned):
    run.mkdir()
    (run / "config.json").write_text(models := '{\n  "hidden_size": 8\n}\n')
    for lr in (1, 2):
        EventStorage(run, config={"lr": lr}, resume=0).open().close()
    assert (run / "config.json").read_text() == models
