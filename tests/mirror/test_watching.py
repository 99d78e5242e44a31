"""Alerts of a mirrored run, and the guard, the viewer and the report on a URL."""

import base64
import gzip
import json
import re
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
from click.testing import CliRunner

from steptally import EventStorage, ReadError, WriteError, open_run
from steptally.analysis.catalog import Catalog
from steptally.cli import steptally
from steptally.cli.guard import CONFIRM_S, Guard
from steptally.reading.addresses import path_to_read
from steptally.reading.status import read_status
from steptally.web.answers import Answers, as_json
from steptally.web.report import make_report

from support import wait_until


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr("steptally.mirror.source.FRESH_S", 0.05)


@pytest.fixture
def impatient(monkeypatch):
    """Options for a writer that takes any wait for lasting trouble."""
    monkeypatch.setattr("steptally.alerts.waits.LASTING_S", 0)
    monkeypatch.setattr("steptally.writer.mirroring._STUCK_S", 1e9)
    monkeypatch.setattr("steptally.writer.mirroring._LOOK_S", 0.01)
    return lambda: monkeypatch.setattr("steptally.writer.mirroring._STUCK_S", 0)


def troubles(path):
    return [alert["text"] for alert in open_run(path).alerts if alert["kind"] == "trouble"]


@pytest.mark.parametrize("cause", ["does not answer", "AccessDenied"])
def test_lasting_trouble_raises_one_alert_which_reaches_the_bucket(
    run, s3, impatient, cause, warned
):
    with EventStorage(run, mirror=s3.url, mirror_period=0.05, writer="thread") as storage:
        storage.alert("Mine")
        storage.checkpoint_sync()
        if cause == "AccessDenied":
            s3.refusal = "403 Forbidden", cause
            wait_until(lambda: read_status(run).mirror["trouble"])
        else:
            s3.is_answering.clear()
        impatient()
        wait_until(lambda: troubles(run))
        s3.refusal = None
        s3.is_answering.set()
        storage.checkpoint_sync()
        (text,) = troubles(s3.url)
        assert cause in text
    assert [alert["title"] for alert in open_run(s3.url).alerts] == [
        "Mine",
        "The mirror takes no rows",
    ]


def test_a_lost_mirror_raises_an_alert(tmp_path, url, impatient, warned):
    first = EventStorage(tmp_path / "a", mirror=url, writer="thread").open()
    first.checkpoint_sync()
    EventStorage(tmp_path / "b", mirror=url, writer="thread").open().close()
    with pytest.raises(WriteError, match="taken over"):
        first.checkpoint_sync()
    impatient()
    (text,) = wait_until(lambda: troubles(tmp_path / "a"))
    assert "taken over" in text
    with pytest.raises(WriteError, match="taken over"):
        first.close()


@pytest.mark.slow
def test_a_kill_is_told_before_the_last_upload(script, s3):
    program = script(f"""
        import sys
        from steptally import EventStorage

        storage = EventStorage("run", mirror={s3.url!r}, stall_timeout=600).open()
        storage.checkpoint_sync()
        print("open", flush=True)
        sys.stdin.readline()
    """)
    program.read_line()
    s3.is_answering.clear()
    program.process.kill()
    assert "The run was killed" in program.process.stderr.readline()
    s3.is_answering.set()
    wait_until(lambda: [alert["kind"] for alert in open_run(s3.url).alerts] == ["killed"])


def test_the_guard_tells_of_a_machine_that_has_gone_and_of_no_other(run, url):
    told, now = [], time.time()

    def look_at(later_s):
        with patch("time.time", lambda: now + later_s):
            for extra_s in (0, CONFIRM_S):
                guard.look(later_s + extra_s)
            return read_status(path_to_read(f"{url}/a")).fault

    with EventStorage(run, mirror=f"{url}/a", mirror_period=3600, hung_after=1000) as storage:
        storage.log({"n": 0}, step=7)
        storage.checkpoint_sync()
        with patch("time.time", lambda: now + 3000):  # It begins between two uploads.
            guard = Guard(path_to_read(url), lambda at, alert: told.append((at.run, alert.title)))
        assert (look_at(3600), told) == (None, [])
        assert look_at(8000) == look_at(9000) == "killed"
        assert told == [(f"{url}/a", "The run has vanished")]


def test_the_guard_may_start_before_the_first_upload(run, tmp_path, script):
    url = (tmp_path / "bucket").as_uri()
    guard = script("from steptally.cli import main; main()", "guard", url, "--period", 0.05)
    assert "holds no run so far" in guard.process.stderr.readline()
    assert "guarding" in guard.process.stderr.readline()
    with EventStorage(run, mirror=f"{url}/a") as storage:
        storage.alert("Hello")
    assert "Hello" in guard.process.stderr.readline()


def asker(path):
    answers = Answers(catalog := Catalog([path_to_read(path)], None))
    catalog.entries()
    return lambda name, **fields: json.loads(json.dumps(as_json(answers.ask(name, fields))))


def log_with_a_rewind(directory, url):
    with EventStorage(directory, mirror=url) as storage:
        storage.put_image("frames", np.zeros((2, 2), np.uint8))
        storage.log_batch({"loss": [4.0, 3.0, 9.0, 9.0]})
    return EventStorage(directory, mirror=url, resume=2)


def test_the_viewer_answers_for_a_live_url_as_for_its_directory(tmp_path, url, warned):
    with log_with_a_rewind(tmp_path / "runs/a", f"{url}/runs/a") as storage:
        storage.checkpoint_sync()
        ours, local = asker(f"{url}/runs"), asker(tmp_path / "runs")
        before = ours("runs", watch=["a"])["answer"]["watched"]["a"]
        storage.log({"loss": 2.0})
        storage.checkpoint_sync()
        wait_until(
            lambda: ours("runs", watch=["a"])["answer"]["watched"]["a"]["parts"] != before["parts"]
        )
        assert before["status"] == "running"
    wait_until(lambda: ours("table", run="a")["answer"]["status"] == "finished")
    (image,) = (tmp_path / "runs/a/frames").iterdir()
    questions = [
        ("curves", {"keys": ["loss"]}),
        ("file", {"item": f"frames/{image.name}"}),
        ("media", {"item": "frames"}),
        *((name, {}) for name in ("table", "run", "marks", "keys")),
    ] * 3
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda each: ours(each[0], run="a", **each[1]), questions))
    assert replies == [local(name, run="a", **fields) for name, fields in questions]
    assert all("answer" in reply for reply in replies)
    lines = {line["kind"]: line["y"] for line in replies[0]["answer"]["loss"]["lines"]}
    assert (lines["value"], lines["rewound"][-2:]) == ([4, 3, 2], [9, 9])
    assert "error" in ours("file", run="a", item="../../../../runs/a/frames/" + image.name)


def test_the_viewer_names_a_bucket_that_fails_and_goes_on_after_it(run, s3, warned):
    with EventStorage(run, mirror=f"{s3.url}/a") as storage:
        storage.log({"loss": 1.0})
    ask = asker(s3.url)
    s3.refusal = "403 Forbidden", "AccessDenied"
    wait_until(lambda: "AccessDenied" in ask("runs", watch=["a"]).get("error", ""))
    assert "AccessDenied" in json.dumps(ask("curves", run="a", keys=["loss"]))
    s3.refusal = None
    wait_until(lambda: not ask("runs", watch=["a"])["answer"]["watched"]["a"]["problem"])
    assert ask("table", run="a")["answer"]["status"] == "finished"
    assert ask("curves", run="a", keys=["loss"])["answer"]["loss"]["lines"][0]["y"] == [1]


def test_a_report_of_a_url_has_its_media_and_not_its_address(tmp_path, url):
    log_with_a_rewind(tmp_path / "a", f"{url}/runs/a").open().close()
    with warnings.catch_warnings():
        arguments = ["report", f"{url}/runs", "-o", str(page := tmp_path / "report.html")]
        assert CliRunner().invoke(steptally, arguments, catch_exceptions=False).exit_code == 0
    packed = re.search(r'id="answers">(.*?)<', page.read_text())[1]
    answers = gzip.decompress(base64.b64decode(packed)).decode()
    assert "image/png" in answers and '"rewound"' in answers and "bucket" not in answers


def test_a_report_says_which_curves_the_bucket_did_not_give(run, url, monkeypatch):
    with EventStorage(run, mirror=url) as storage:
        storage.log({"loss": 1.0})

    def refuse(*_):
        raise ReadError("The bucket is away.")

    monkeypatch.setattr("steptally.analysis.charts.run_charts", refuse)
    with warnings.catch_warnings():
        _, notes = make_report(Catalog([path_to_read(url)], None), (), (), 0, provenance=False)
    assert "Some curves are left out: The bucket is away." in notes


def test_a_checkpoint_brings_the_buckets_status_up_to_its_step(run, url):
    with EventStorage(run, mirror=url, mirror_period=3600) as storage:
        for step in range(3):
            storage.log({"n": step})
            storage.checkpoint_sync()
            wait_until(lambda step=step: read_status(path_to_read(url)).step == step)


def test_the_bucket_of_a_vanished_run_is_not_behind(run, url, monkeypatch):
    with EventStorage(run, mirror=url, mirror_period=3600) as storage:
        storage.log({"n": 0})
        storage.checkpoint_sync()
        monkeypatch.setattr("steptally.reading.status.SILENCE_S", -1e6)
        line = read_status(path_to_read(url))
    assert (line.status, line.mirror["seconds_behind"]) == ("killed", 0)
