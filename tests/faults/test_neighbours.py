"""A fault in one sink, key or run stays there."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from steptally import EventStorage
from steptally.formats.file import Context
from steptally.rundir.run import RunDirectory
from steptally.sinks import Csv
from steptally.util.disk import Anchor

from support import (
    counting,
    csv_rows,
    json_rows,
    kill,
    read_if_there,
    series,
    wait_until,
    writer_of,
)
from support.user_sinks import Hangs, HangsWhenLoaded, Steps

BESIDE_THE_SCRIPT = """
from steptally.sinks import Sink

class Mine(Sink):
    def encode(self, rows):
        return b"row\\n" * len(rows)
"""


@pytest.mark.slow
def test_a_sink_beside_the_script_survives_restarts_reopening_and_edits(script, run, tmp_path):
    code = """
        import sys
        from pathlib import Path
        from mine import Mine
        from steptally import EventStorage

        with EventStorage("run", workers=1) as storage:
            side = storage.stream("side", sinks=["jsonl", "csv", "tensorboard", Mine("mine")])
            for _ in range(2):
                side.log({"n": side.iter})
                storage.flush_history()
                print("flushed", flush=True)
                sys.stdin.readline()
            Path("mine.py").write_text("no longer Python")
            side.log({"n": side.iter, "for_a_worker": "x" * (9 << 20)})
    """
    for _ in range(2):
        (tmp_path / "mine.py").write_text(BESIDE_THE_SCRIPT)
        program = script(code)
        program.read_line()
        kill(writer_of(program.pid))
        assert program.finish()[1] == ""
    assert series(run / "side", "n") == counting(6)
    assert (run / "side/mine").read_text() == "row\n" * 6


def test_a_class_redefined_in_a_notebook_runs_its_new_code(script, run):
    script("""
        from steptally import EventStorage
        from steptally.sinks import Sink

        for word in (b"old ", b"new"):
            class Mine(Sink):
                def encode(self, rows, word=word):
                    return word

            with EventStorage("run", sinks=[Mine("mine")], writer="thread") as storage:
                storage.log({"a": 1})
    """).finish()
    assert (run / "mine").read_text() == "old new"


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 9 << 20], ids=["in the writer", "in a worker"])
def test_a_sink_that_hangs_holds_up_no_other_file(tmp_path, own_writer, size):
    sick, well, blocker = tmp_path / "sick", tmp_path / "well", tmp_path / "blocker"
    blocker.touch()
    sinks = ["jsonl", Hangs("steps", blocker)]
    with EventStorage(sick, sinks=sinks, workers=1, stall_timeout=8) as storage:
        for n in range(2):
            storage.log({"text": "x" * size})
            wait_until(lambda n=n: read_if_there(sick / "history.json").count(b"\n") == n + 1)
        with EventStorage(well, workers=1) as other:
            other.log({"n": 0, "text": "x" * size})
        blocker.unlink()
    assert series(well, "n") == counting(1)
    assert (sick / "steps").read_text() == "0\n1\n"


def test_a_deadly_row_is_found_while_another_run_makes_progress(tmp_path, own_writer, warned):
    def chatter():
        while not stop.wait(0.001):
            other.log({"n": other.iter})
            other.flush_history()

    stop, thread = threading.Event(), threading.Thread(target=chatter)
    with EventStorage(tmp_path / "well") as other:
        thread.start()
        try:
            with EventStorage(tmp_path / "sick", sinks=["jsonl", Steps("steps")]) as storage:
                storage.log({"poison": "die"})
        finally:
            stop.set()
            thread.join()
    assert len(json_rows(tmp_path / "sick")) == 1
    assert series(tmp_path / "well", "n") == counting(other.iter)


def test_a_file_in_the_way_of_a_media_key_stops_no_row(run, warned):
    with EventStorage(run) as storage:
        (run / "weights").touch()
        storage.put_tensor("weights", [1])
        storage.log({"n": 0})
    assert series(run, "n") == counting(1)
    assert len(list(run.glob(".steptally/rejected/*.npy"))) == 1
    assert "weights is a file" in warned[0]


def test_a_streams_file_that_cannot_be_continued_is_kept_and_gets_a_neighbour(run, warned):
    for dialect in ("excel", "excel-tab"):
        with EventStorage(run) as storage:
            storage.stream("side", sinks=[Csv(dialect=dialect)]).log({"a": 1})
            mark = storage.checkpoint_sync()
    EventStorage(run, resume=mark).open().close()
    assert [row["iter"] for row in csv_rows(run / "side")] == ["0"]
    assert [r["iter"] for r in csv_rows(run / "side", "progress.1.csv", dialect="excel-tab")] == [
        "1"
    ]
    assert "progress.1.csv" in warned[0]


def test_a_file_cut_short_while_open_goes_on_without_a_hole(run, warned):
    with EventStorage(run, flush_period=0.01) as storage:
        storage.log({"n": 0})
        storage.flush_history()
        for name in ("history.json", "progress.csv"):
            (run / name).write_bytes(b"")
        storage.log({"n": 1})
        wait_until(lambda: storage.stats().written == 2)
    assert [row["n"] for row in json_rows(run)] == [int(row["n"]) for row in csv_rows(run)] == [1]
    assert any("cut, removed or changed" in text for text in warned)


@pytest.mark.slow
def test_slow_work_on_many_streams_is_no_stall(run, disk):
    with EventStorage(run, sinks=["jsonl"], stall_timeout=3) as storage:
        disk.set("slow", path="run.json", operations=["replace"])
        for n in range(150):
            storage.stream(f"s{n}").log({"n": n})
        storage.flush_history()
        disk.mend()
    assert [json_rows(run / f"s{n}")[0]["n"] for n in range(150)] == list(range(150))


def test_a_sink_that_hangs_when_it_is_loaded_again_holds_up_no_other_run(tmp_path, run):
    trigger, blocker = tmp_path / "trigger", tmp_path / "blocker"
    sink = HangsWhenLoaded("steps", trigger, blocker)
    # The second open makes the writer forget the sinks that it has loaded.
    with (
        EventStorage(tmp_path / "hung", None, 0.01, sinks=[sink]) as hung,
        EventStorage(run) as other,
    ):
        blocker.touch()
        trigger.touch()
        try:
            hung.log({"array": np.ones(300)})
            wait_until(lambda: not trigger.exists())
            other.log({"array": np.ones(300)})
            other.flush_history()
            assert len(json_rows(run)) == 1
        finally:
            blocker.unlink()
    assert (tmp_path / "hung/steps").read_text() == "0\n"


def test_the_outputs_of_one_stream_may_store_the_same_media_at_once(tmp_path):
    """Each output stores a batch's media before its rows, and does so on a thread of its own."""
    files = {f"image/step_{step}_00000000.png": bytes([step]) * 100_000 for step in range(200)}
    context = Context(pytest.fail, lambda: None, lambda: None, frozenset())
    with closing(Anchor.open(tmp_path)) as anchor:
        directory = RunDirectory(anchor, "run", None, 1, context)
        directory.open([], None)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(directory.store, [""] * 8, [files] * 8))
        directory.release()
    assert {f"image/{path.name}": path.read_bytes() for path in tmp_path.glob("image/*")} == files
