import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from integrations.pages import run_examples
from steptally import EventStorage, StorageClosedError
from steptally.integrations.logging import SteptallyHandler

from support import json_rows, logged


@pytest.fixture
def log():
    return logging.Logger("train")


def test_records_become_rows_at_the_roots_step(run, log):
    with EventStorage(run, start_iter=5) as storage:
        log.addHandler(SteptallyHandler(storage, logging.INFO))
        log.debug("below the level")
        log.info("%d%%", 50, extra={"iter": 1, "odd": {2: range(3)}})
        try:
            raise KeyError("k")
        except KeyError:
            log.exception("lone surrogate \udc80")
    first, second = logged(run / "logs")
    assert first == {
        "iter": 0,
        "_root_iter": 5,
        "level": "INFO",
        "logger": "train",
        "message": "50%",
        "extra": {"iter": 1, "odd": {"2": "range(0, 3)"}},
    }
    assert second["message"].startswith("lone surrogate \\udc80\nTraceback")


def test_a_record_loses_its_secrets(run, log):
    url = "postgres://me:made-up@db.invalid/x"
    extra = {"api_key": "made-up", "error": OSError(url), "tries": {url: (1, url)}, "lr": 0.1}
    with EventStorage(run) as storage:
        log.addHandler(SteptallyHandler(storage))
        try:
            raise ConnectionError(url)
        except ConnectionError:
            log.exception("no answer from %s", url, extra=extra)
    (row,) = logged(run / "logs")
    masked = url.replace("made-up", "***")
    assert row["message"].startswith(f"no answer from {masked}\nTraceback")
    assert row["message"].endswith(f"ConnectionError: {masked}")
    tries = {masked: [1, masked]}
    assert row["extra"] == {"api_key": "***", "error": masked, "tries": tries, "lr": 0.1}
    assert extra["api_key"] == "made-up"  # Other handlers get the record as it was.


@pytest.mark.parametrize("provenance", [True, False])
def test_the_programs_secrets_need_no_name_in_a_record_or_error(run, log, monkeypatch, provenance):
    secrets = [f"made-up-{provenance}-{number}1" for number in range(4)]
    monkeypatch.setattr("sys.argv", ["train.py", "judge.api_key", secrets[0]])
    monkeypatch.setenv("JUDGE_API_KEY", secrets[1])
    storage = EventStorage(run, config={"api_key": secrets[2]}, provenance=provenance)
    with pytest.raises(PermissionError), storage:
        storage.update_config({"db": f"postgres://me:{secrets[3]}@db.invalid/x"})
        log.addHandler(SteptallyHandler(storage))
        error = PermissionError(f"refused {' '.join(secrets)}")
        log.error("%s", error, exc_info=error, extra={"tries": {secrets[0]: error}})
        raise error
    (row,) = logged(run / "logs")
    assert row["message"] == "refused *** *** *** ***\nPermissionError: refused *** *** *** ***"
    assert row["extra"] == {"tries": {"***": "refused *** *** *** ***"}}
    stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert b"made-up-%r" % provenance not in stored


def test_an_extra_past_a_limit_costs_only_itself(run, log, warned):
    deep = []
    for _ in range(100):
        deep = [deep]
    with EventStorage(run) as storage:
        log.addHandler(SteptallyHandler(storage))
        log.error("kept", extra={"deep": deep})
    (row,) = logged(run / "logs")
    assert row["message"] == "kept" and "extra" not in row
    assert len(warned) == 1 and "'extra' was skipped" in warned[0]


def test_filters_and_formatters_apply_on_any_thread(run, log):
    with EventStorage(run) as storage, ThreadPoolExecutor(4) as pool:
        log.addHandler(handler := SteptallyHandler(storage, stream="text"))
        handler.addFilter(lambda record: record.msg % 2)
        handler.setFormatter(logging.Formatter("<%(message)s>"))
        list(pool.map(log.info, range(1000)))
    messages = [row["message"] for row in json_rows(run / "text")]
    assert sorted(messages) == sorted(f"<{n}>" for n in range(1, 1000, 2))


def test_records_after_the_close_warn_once(run, log, warned):
    with EventStorage(run) as storage:
        log.addHandler(SteptallyHandler(storage))
    log.error("late")
    log.error("later")
    assert len(warned) == 1 and "no longer" in warned[0]


def test_it_needs_an_open_storage(run):
    with pytest.raises(TypeError, match="EventStorage"):
        SteptallyHandler(run)
    with pytest.raises(StorageClosedError):
        SteptallyHandler(EventStorage(run))


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("logging.md")
