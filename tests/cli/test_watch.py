"""`steptally watch`, in a real terminal."""

import random
import re
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from steptally import EventStorage
from steptally.analysis.live import WatchedPoints
from steptally.analysis.series import read_series
from steptally.reading.reader import open_reader

from support import kill, writer_of
from support.terminal import Terminal

BRAILLE = "[\u2801-\u28ff]"


def shows(*patterns):
    return lambda text: all(re.search(pattern, text, re.M) for pattern in patterns)


@pytest.mark.slow
def test_it_follows_new_runs_rows_rewinds_and_removals(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    with Terminal("watch", "runs", "-k", "loss", cwd=tmp_path) as terminal:
        terminal.wait_for(shows("waiting for a run in runs"))
        with EventStorage(runs / "a", flush_period=0.05) as storage:
            storage.log({"lose": 1})
            terminal.wait_for(shows(r"runs/a +running", "no numbers under 'loss'.*mean 'lose'"))
            storage.log_batch({"loss": np.arange(1.0, 100)})
            terminal.wait_for(shows(r"running +99 ", "^loss$", BRAILLE, "a  last 99"))
            with pytest.raises(KeyError), EventStorage(runs / "deep/b") as other:
                other.stream("eval").log({"loss": 0.25})
                raise KeyError("\x1b]0;title\x07[red]")
            terminal.wait_for(shows(r"deep/b +failed.*KeyError", "^eval:loss$", "b  last 0.25"))
        EventStorage(runs / "a", resume=42).open().close()
        terminal.wait_for(shows(r"runs/a +finished", "a  last 41"))
        shutil.rmtree(runs / "deep")
        terminal.wait_for(lambda text: "eval:loss" not in text and "failed" not in text)
        assert terminal.interrupt() == 0
    assert b"\x1b]" not in terminal.output
    assert b"\x1b[?1049l" in terminal.output[-40:]  # The shell has its screen back.


@pytest.mark.slow
def test_it_fills_the_terminal_at_any_size(tmp_path):
    for number in range(12):
        with EventStorage(tmp_path / f"run{number}") as storage:
            storage.log_batch({"a": np.arange(9) * number, "b": np.ones(9)})
    with Terminal("watch", ".", "-k", "[ab]", cwd=tmp_path) as terminal:
        terminal.wait_for(shows("^a$", "^b$", r"\Arun +status", "no room for 3 more runs"))
        terminal.resize(160, 60)
        terminal.wait_for(shows("^run0 ", "^run11 ", "└[─┬]{150}", r"curves of 6 runs.*quits\Z"))
        terminal.resize(5, 2)
        terminal.wait_for(lambda _: terminal.output.count(b"\x1b[H") >= 5)
        terminal.resize(70, 16)
        terminal.wait_for(shows("^a$", "1 more keys", r"\Arun +status"))
        assert terminal.interrupt() == 0


@pytest.mark.slow
def test_it_sees_both_processes_killed_and_goes_on_past_a_damaged_run(script, tmp_path):
    (tmp_path / "runs/damaged/.steptally").mkdir(parents=True)
    (tmp_path / "runs/damaged/.steptally/run.json").write_text("{")
    trainer = script("""
        from steptally import EventStorage

        storage = EventStorage("runs/live").open()
        storage.log({"loss": 0.5})
        storage.flush_history()
        print(flush=True)
        input()
    """)
    trainer.read_line()
    with Terminal("watch", "runs", "-k", "loss", cwd=tmp_path, columns=200) as terminal:
        terminal.wait_for(shows("live +running +0", "damaged +unknown", "live  last 0.5"))
        writer = writer_of(trainer.pid)
        psutil.Process(trainer.pid).suspend()
        kill(writer)
        trainer.end()
        terminal.wait_for(shows("live +killed"))


def test_a_long_path_gives_way_and_a_problem_leaves_with_its_run(tmp_path):
    with EventStorage(tmp_path / "runs" / ("long_" * 20) / "seed=1") as storage:
        storage.log({"loss": 0.5}, step=12_345)
    (tmp_path / "runs/bad/.steptally").mkdir(parents=True)
    (tmp_path / "runs/bad/.steptally/run.json").write_text("{")
    with Terminal("watch", "runs", "-k", "loss", cwd=tmp_path, columns=80) as terminal:
        terminal.wait_for(shows(r"^….*_/seed=1 +finished +12,345 .* ago", r"^/.*\Z"))
        shutil.rmtree(tmp_path / "runs/bad")
        terminal.wait_for(shows(r"^Ctrl-C quits\Z"))
        terminal.process.terminate()
        terminal.wait_for(lambda _: b"\x1b[?1049l" in terminal.output)


def test_without_a_terminal_it_names_the_other_commands(tmp_path):
    command = [sys.executable, "-m", "steptally", "watch", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search("`steptally status` or `steptally tail -f`", done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("sink", ["jsonl", "jsonl.zst", "csv", "tensorboard"])
def test_only_what_is_new_is_read(run, sink):
    points, process = WatchedPoints(run, ("n",), None), psutil.Process()
    with EventStorage(run, sinks=[sink]) as storage:
        storage.log_batch({"n": np.arange(100_000.0)})
        storage.flush_history()
        assert points.update()
        assert not points.update()
        storage.log({"n": 100_000.0})
        storage.flush_history()
        before = process.io_counters().read_chars
        assert points.update()
        assert process.io_counters().read_chars - before < 500_000  # Of over 3 MB.
    assert [list(part) for part in points.series["n"].whole] == [list(range(100_001))] * 2


def test_points_that_another_tool_purged_are_not_drawn(tmp_path):
    def point(step, value):
        return Event(step=step, summary=Summary(value=[Summary.Value(tag="x", simple_value=value)]))

    restart = Event(step=1, session_log=SessionLog(status=SessionLog.START))
    with (tmp_path / "events.out.tfevents.1").open("wb") as file:
        for event in (point(0, 1), point(1, 2), point(2, 3), restart, point(1, 4)):
            RecordWriter(file).write(event.SerializeToString())
    points = WatchedPoints(tmp_path, ("x",), None)
    points.update()
    assert [list(part) for part in points.series["x"].whole] == [[0, 1], [1, 4]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_shards_are_reduced_as_their_rows_come(run, seed):
    chance = random.Random(seed)
    keys = ("r/mean", "frames/total", "loss")
    points = WatchedPoints(run, keys, None)
    with EventStorage(run, shard=0) as first, EventStorage(run, shard=1) as second:
        for _ in range(25):
            storage = chance.choice([first, second])
            for _ in range(chance.randrange(1, 4)):
                storage.observe("r", chance.random(), chance.randrange(1, 9))
                storage.count("frames", chance.randrange(9))
                storage.log({"loss": chance.random()}, storage.iter + chance.randrange(1, 3))
            storage.flush_history()
            points.update()
            for key in keys:
                np.testing.assert_equal(
                    points.series[key], read_series(open_reader(run), [key])[key]
                )
