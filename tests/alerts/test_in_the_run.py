"""Alerts with no URL: in the run, on stderr, and in `status`."""

import asyncio
import json
import math
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from steptally import EventStorage, StorageClosedError, open_run
from steptally.alerts import keys, waits
from steptally.reading.status import read_status
from steptally.schema.pulse import read_pulse
from steptally.storage.client import launch, run_client

from support import TESTS, wait_until

NAN, INF = math.nan, math.inf


def told(run):
    return [(alert["step"], alert["title"]) for alert in open_run(run).alerts]


def test_an_alert_is_a_row(run, capsys):
    with EventStorage(run, sinks="csv") as storage:
        storage.log({"loss": 1}, step=7)
        storage.stream("eval").alert("Reward collapsed", "api_key=made-up-secret", level="error")
        storage.flush_sync()
        (alert,) = open_run(run).alerts
        for wrong in [("",), (7,), ("title", None), ("title", "", "fatal")]:
            with pytest.raises((TypeError, ValueError), match=r"title|level"):
                storage.alert(*wrong)
    assert " ".join(alert) == "time step level title text kind shard"
    assert [*alert.values()][1:] == [7, "error", "Reward collapsed", "api_key=***", "user", None]
    line = f"steptally: error: {run}, step 7: Reward collapsed: api_key=***\n"
    assert capsys.readouterr().err == line
    assert read_status(run).last_alert["title"] == "Reward collapsed"
    with pytest.raises(StorageClosedError):
        storage.alert("late")
    with EventStorage(None) as nowhere:
        nowhere.alert("title")


@pytest.mark.parametrize("by", ["mark", "step"])
def test_a_resume_rewinds_the_programs_alerts_and_keeps_the_writers(run, by):
    with pytest.raises(OSError, match="x"), EventStorage(run) as storage:
        storage.alert("kept")
        storage.log({"loss": 1.0})
        mark = storage.checkpoint_sync()
        storage.log({"loss": NAN})
        storage.flush_sync()
        storage.alert("rewound")
        raise OSError("x")
    assert read_status(run).nonfinite_keys == ("loss",)
    with EventStorage(run, resume=mark if by == "mark" else 1) as storage:
        assert (read_status(run).fault, read_status(run).alerts) == (None, 0)
        storage.log_batch({"loss": [1.0, INF]})
    expected = ["kept", "loss became NaN", "The run failed", "loss became inf"]
    assert told(run) == [*zip([0, 1, 1, 2], expected, strict=True)]


def test_what_the_wandb_layer_once_stored_reads(tmp_path):
    path = shutil.copytree(TESTS / "fixtures/format-1-wandb", tmp_path / "run")
    with EventStorage(path, resume=True) as storage:
        stream = storage.stream("_alerts", ["jsonl"])
        stream.log({"level": "WARN", "title": "slow", "text": "disk"}, root_step=1)
        stream.log({"no alert": 1})
    assert [[*alert.values()][1:5] for alert in open_run(path).alerts] == [
        [1, "warning", "slow", "disk"]
    ]
    assert open_run(TESTS / "fixtures/format-1-record").alerts == []


def test_a_healthy_run_raises_none(run, capsys):
    with pytest.raises(KeyboardInterrupt), EventStorage(run) as storage:
        for step in range(300):
            masked = np.array([0.0, -INF if step else 0.0])
            late = None if step < 5 else NAN if step < 99 else 0.5
            storage.log({"late": late, "logp": masked, "list": [{"a": masked[1]}]}, step * 2048)
            storage.stream("rollouts").log({"unscored": NAN}, step=step // 10)
        raise KeyboardInterrupt
    assert (told(run), read_status(run).fault, capsys.readouterr().err) == ([], None, "")


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("with storage: answer_ctrl_c()", "interrupted"),
        ("with storage: sys.exit(130)", "interrupted"),
        ("storage.open(); sys.exit(130)", "interrupted"),
        ("with storage: sys.exit(1)", "failed"),
    ],
)
@pytest.mark.slow
def test_an_exit_that_answers_ctrl_c_is_no_failure(script, run, ending, status):
    code = f"""
        import sys
        from steptally import EventStorage

        def answer_ctrl_c():
            try:
                raise KeyboardInterrupt
            except KeyboardInterrupt:
                sys.exit(1)

        storage = EventStorage("run")
        {ending}
    """
    _, err = script(code).finish(None)
    assert open_run(run).status == status
    assert bool(told(run)) == bool(err) == (status == "failed")


@pytest.mark.parametrize("hung_after", [None, 5000])
def test_a_notebook_may_idle_unless_it_says_otherwise(run, monkeypatch, hung_after):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    with EventStorage(run, hung_after=hung_after) as storage:
        storage.log_batch({"loss": [2.0, 1.0]})
    assert read_pulse(run).hung_after == hung_after


def test_a_stderr_that_takes_nothing_holds_no_flush(run, monkeypatch):
    is_read, lines = threading.Event(), []
    stuck = SimpleNamespace(write=lambda line: (is_read.wait(), lines.append(line)), flush=int)
    monkeypatch.setattr(run_client, "_STDERR_WAIT_S", 0.01)
    monkeypatch.setattr(sys, "stderr", stuck)
    with EventStorage(run) as storage:
        storage.alert("Hello")
        storage.flush_sync()
    is_read.set()
    assert "Hello" in wait_until(lambda: lines)[0]


def test_a_row_of_the_programs_own_in_the_stream_harms_no_writer(run):
    with EventStorage(run) as storage:
        row = {"level": "info", "title": "Mine", "text": "", "kind": ["not", "a", "name"]}
        storage.stream("_alerts", ["jsonl"]).log(row)
    assert told(run) == [(0, "Mine")]


@pytest.mark.slow
def test_a_run_that_logs_only_to_streams_hangs(run):
    with EventStorage(run, hung_after=0.1, flush_period=0.05) as storage:
        storage.stream("train").log({"loss": 1})
        wait_until(lambda: read_status(run).is_hung)
    assert [alert["kind"] for alert in open_run(run).alerts] == ["hung"]


@pytest.mark.slow
def test_a_first_evaluation_is_no_hang_and_a_deadlock_is(script, run):
    program = script("""
        import subprocess, sys
        from steptally import EventStorage
        from steptally.storage.client import launch

        sooner = "import steptally.writer.alerts as a, steptally.alerts.waits as w; "
        sooner += "w.LEAST_HANG_S = a._LOOK_S = 0.5; w._LONGEST_STEPS = 0; w._BUSY_CORES = 0.03; "
        launch.WRITER_CODE = sooner + launch.WRITER_CODE
        with EventStorage("run", flush_period=0.05) as storage:
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as evaluation:
                storage.log_batch({"loss": [3, 2]})
                sys.stdin.readline()
                evaluation.kill()
            storage.log({"loss": 1})
            sys.stdin.readline()
    """)
    wait_until(lambda: read_status(run).hung_after == waits.LEAST_BUSY_HANG_S)
    assert told(run) == []
    program.tell()
    wait_until(lambda: read_status(run).is_hung)
    program.finish()
    assert [(alert["step"], alert["kind"]) for alert in open_run(run).alerts] == [(2, "hung")]


@pytest.mark.slow
def test_a_program_that_is_stopped_without_its_writer_is_not_hung(script, run):
    program = script("""
        import signal, sys
        from steptally import EventStorage

        with EventStorage("run", hung_after=3) as storage:
            storage.log({"loss": 1})
            signal.raise_signal(signal.SIGSTOP)
            sys.stdin.readline()
    """)
    wait_until(lambda: read_status(run).hung_after)
    time.sleep(5)
    assert told(run) == []
    program.process.send_signal(signal.SIGCONT)
    wait_until(lambda: read_status(run).is_hung)
    program.finish()


def test_one_cause_is_one_alert(run, capsys):
    with EventStorage(run) as storage:
        storage.log_batch({f"key{n}": [1.0, *[NAN] * 5000] for n in range(100)})
        storage.flush_sync()
    (alert,) = open_run(run).alerts
    assert alert["title"] == "key0 became NaN" and "key5 and 94 more" in alert["text"]
    assert capsys.readouterr().err.count("steptally:") == 1


def test_each_key_is_followed_by_itself(run):
    with EventStorage(run) as storage:
        for step in range(600):
            loss = INF if step == 150 else NAN if step >= 400 else 1.0
            storage.log({"never": NAN, "loss": loss, "norm": NAN if step > 200 else 1})
            if step % 50 == 0:
                storage.flush_sync(durable=False)
    expected = ["never stays NaN", "loss became inf", "norm became NaN", "loss stays NaN"]
    assert told(run) == [*zip([0, 150, 201, 400], expected, strict=True)]
    with EventStorage(run) as storage:  # Nothing is told twice, and a key may mend.
        storage.log_batch({"never": [NAN] * 200, "norm": [1] * 200})
    assert (len(told(run)), read_status(run).nonfinite_keys) == (4, ("loss", "never"))


def test_a_harmless_nan_does_not_hide_the_loss(run):
    with EventStorage(run) as storage:
        storage.log({"loss": 1.0, "explained": NAN})
        storage.log({"loss": NAN, "explained": 0.5})
    assert read_status(run).nonfinite["key"] == "loss"


@pytest.mark.parametrize("seed", range(6))
def test_no_cut_into_batches_changes_a_keys_track(run, monkeypatch, seed):
    """Rows with media are not parsed by the C, so this mixes its tracks with Python's."""
    chance, watches, note = random.Random(seed), set(), keys.KeyWatch.note
    monkeypatch.setattr(keys.KeyWatch, "note", lambda w, *rest: watches.add(w) or note(w, *rest))
    logged, step = {name: [] for name in "abcdefgh"}, 0
    with EventStorage(run, writer="thread", sinks=()) as storage:
        for _ in range(200):
            step += chance.randrange(2)
            values = [[1, 0.5, NAN, -INF, None, True, "nan"], [NAN, NAN, None], [1] * 30 + [INF]]
            names = chance.sample([*logged], 3)
            row = {name: chance.choice(values[ord(name) % 3]) for name in names}
            storage.log({"in": row}, step=step)
            for name, value in row.items():
                if type(value) in (int, float):
                    logged[name].append((step, math.isfinite(value)))
            if chance.random() < 0.1:
                storage.flush_sync(False) if chance.random() < 0.5 else storage.put_text("t", "x")
    tracks = watches.pop()._streams[""].tracks
    for name, points in logged.items():
        finite = [index for index, (_, is_finite) in enumerate(points) if is_finite]
        turned = [at for at, is_finite in points[finite[0] :] if not is_finite] if finite else []
        streak = [at for at, _ in points[finite[-1] + 1 if finite else 0 :]]
        track = tracks.get(f"in/{name}", keys.FINITE)
        assert [seen[0] for seen in filter(None, [track.turned])] == turned[:1]
        assert [seen[0] for seen in filter(None, [track.streak])] == streak[:1]
        assert (track.was_finite, track.streak_steps) == (bool(finite), len(set(streak)))


def status(*arguments):
    command = [sys.executable, "-m", "steptally", "status", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_a_learner_hangs_while_its_actors_log(run):
    with (
        EventStorage(run, shard="learner", hung_after=0.1, flush_period=1000) as learner,
        EventStorage(run, shard="actor") as actor,
    ):
        learner.log({"loss": 1})
        learner.flush_sync()

        def act():
            actor.log({"return": 1})
            learner.stream("episodes").log({"return": 1})
            return read_status(run).is_hung

        wait_until(act)
        done = status(run, "--check", "--json")
        (line,) = json.loads(done.stdout)
        assert (done.returncode, done.stderr) == (1, f"steptally: error: {run}: hung\n")
        assert line["last_step_time"] == next(open_run(run).shard("learner").rows())["_time"]
        shown = status(run)
        assert shown.returncode == 0 and "running, hung" in shown.stdout
        assert "No new step for" in shown.stdout
    assert [(alert["shard"], alert["kind"]) for alert in open_run(run).alerts] == [
        ("learner", "hung")
    ]
    assert status(run, "--check").returncode == 0


@pytest.mark.slow
async def test_a_hang_has_the_stack_of_a_blocked_loop(run):
    def stuck_in_here(thread):
        thread.start()
        thread.join()

    def take_a_last_step():
        wait_until(lambda: "stuck_in_here" in str([*open_run(run).stream("_health").rows()]))
        storage.log({"loss": 1})
        wait_until(lambda: told(run))

    async with EventStorage(run, hung_after=0.1, flush_period=0.05, monitor=True) as storage:
        while "_health" not in open_run(run).streams:
            await asyncio.sleep(0.01)
        await storage.flush()
        stuck_in_here(threading.Thread(target=take_a_last_step))
    assert "stuck_in_here" in open_run(run).alerts[0]["text"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fail", "stall"])
def test_a_disk_in_lasting_trouble(run, disk, monkeypatch, fault):
    sooner = "from steptally.writer import alerts as a; from steptally.alerts import waits as w; "
    sooner += "w.LASTING_S = a._STALL_S = 0.2; a._LOOK_S = 0.05; "
    # On a busy machine, even encoding the row may take that long.
    sooner += "note = a.Alerts.note_trouble; a.Alerts.note_trouble = "
    sooner += "lambda s, *rest: s._status.pulse.step is None or note(s, *rest); "
    monkeypatch.setattr(launch, "WRITER_CODE", sooner + launch.WRITER_CODE)
    with EventStorage(run, flush_period=0.05) as storage:
        disk.set(fault, path="history.json", operations=["write"])
        storage.log({"a": 1})
        wait_until(lambda: told(run))
        disk.mend()
    assert told(run) == [(0, "Rows cannot be written")]


@pytest.mark.slow
def test_rows_that_keep_being_dropped(run, monkeypatch, warned):
    def overload():
        for _ in range(100):
            storage.log({"padding": "x" * 30_000})
        return told(run)

    monkeypatch.setattr(waits, "LASTING_S", 0)
    monkeypatch.setattr("steptally.writer.alerts._LOOK_S", 0.5)
    options = {"on_full": "drop", "max_pending_bytes": 1 << 16, "sinks": ()}
    with EventStorage(run, writer="thread", **options) as storage:
        assert wait_until(overload)[0][1] == "Rows are being dropped"
