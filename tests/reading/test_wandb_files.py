"""Runs that wandb's own client wrote read whole, also when they are resumed, damaged or live."""

import json
import math
import os
import random
import shutil
import struct
import time
import warnings
import zlib
from pathlib import Path

import pytest
from click.testing import CliRunner

from steptally import EventStorage, ReadError, open_run, open_runs
from steptally.analysis.axes import step_metrics_of
from steptally.analysis.live import WatchedPoints, WatchedRuns
from steptally.cli import steptally
from steptally.formats.cursor import Cursor
from steptally.formats.events import proto
from steptally.formats.wandb.framing import Framing
from steptally.reading.follow import poll
from steptally.reading.logfile import FileReader, LogFile, near_end
from steptally.reading.reader import open_reader
from steptally.schema.wandb_record import definition_of

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "wandb"
NEW, OLD = FIXTURES / "0.32.0", FIXTURES / "0.15.12"
WHOLE = [*FIXTURES.glob("*/*-whole"), *FIXTURES.glob("*/*-typed")]
HEADER, BLOCK = b":W&B\xe1\xbe\x00", 32768

each_client = pytest.mark.parametrize("folder", WHOLE, ids=lambda p: p.parent.name + p.name[-6:])


def chunk(kind, data):
    return struct.pack("<IHB", zlib.crc32(bytes([kind]) + data), len(data), kind) + data


def framed(records):
    """Return a file's bytes, and the offset at which each record ends."""
    data, ends = bytearray(HEADER), []
    for record in records:
        is_first = True
        while is_first or record:
            if (room := BLOCK - len(data) % BLOCK - 7) < 0:
                data += bytes(room + 7)
                continue
            piece, record = record[:room], record[room:]
            data += chunk((2 if record else 1) if is_first else (3 if record else 4), piece)
            is_first = False
        ends.append(len(data))
    return bytes(data), ends


def item(key, text):
    return proto.message(1, proto.text(1, key), proto.text(16, text))


def history(**values):
    return proto.message(2, *(item(key, json.dumps(value)) for key, value in values.items()))


def write_run(folder, *records):
    folder.mkdir(parents=True)
    path = folder / f"run-{folder.name.rpartition('-')[2]}.wandb"
    path.write_bytes(framed(records)[0])
    return path


def steps_and_warnings(path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        return [row["iter"] for row in open_run(path).rows()], [str(w.message) for w in caught]


def command(*arguments):
    result = CliRunner().invoke(steptally, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def mixed():
    """Rows of many sizes, so that chunks and padding fall everywhere in the blocks."""
    rng = random.Random(0)
    sizes = [rng.choice([70_000] + [rng.randrange(400)] * 80) for _ in range(400)]
    return framed(history(_step=step, text="x" * size) for step, size in enumerate(sizes))


@each_client
def test_the_history_is_whole(folder):
    rows = list(open_run(folder).rows())
    assert all(row.pop("_time") > 1e9 and row.pop("_runtime") < 60 for row in rows)
    assert list(rows[0]) == ["iter", "hidden", "loss", "opt.deep.n", "opt.lr"]
    assert math.isnan(rows[6].pop("nan"))
    table = json.loads(Path(rows[8].pop("samples")).read_text())
    assert table["data"] == [["a", 1], ["b", 2]]
    for picture in (rows[8].pop("picture"), *rows[8].pop("pictures")):
        assert Path(picture).read_bytes().startswith(b"\x89PNG")
    assert rows == [
        *(
            {"iter": n, "loss": 1 / 2**n, "opt.lr": n / 8, "opt.deep.n": -n, "hidden": 1}
            for n in range(4)
        ),
        {"iter": 10, "epoch": 1, "eval/acc": 0.75, "step": 77, "iter_": 5, "ok": True}
        | {"note": "naïve 日本", "nothing": None},
        {"iter": 11, "epoch": 1, "eval/acc": 0.5, "list": [1, 2.5], "big": 2**62 + 1}
        | {"zero": 0, "off": False},
        {"iter": 12, "inf": math.inf, "ninf": -math.inf, "word": "NaN", "0.0": 0.0, "e": ""},
        {"iter": 13, "long": "0123456789" * 7000},
        {"iter": 14, "weights/edges": [0, 0.5, 1], "weights/counts": [1, 2], "weights/min": 0}
        | {"weights/max": 1, "picture/caption": "dark", "pictures/captions": ["a"]},
        {"iter": 15, "long": "short", "gone": 1, "replaced": 1, "overtaken": 1},
        {"iter": 16, "overtaken": 3},
    ]


@each_client
def test_the_config_and_summary_are_what_the_client_showed(folder):
    run, shown = open_run(folder), json.loads((folder / "expected.json").read_text())
    assert run.config == shown["config"] | {"api_key": "***"}
    # The newer client shows no None, and forgets `epoch` once another key is set beside it.
    expected = shown["summary"] | {"nothing": None, "best": {"epoch": 1, "acc": 0.75}}
    summary = run.summary
    if folder.parent == OLD:  # It records no `del`, and loses these two from its own summary.
        assert summary.pop("gone") and summary.pop("pictures") and summary.pop("opt")
    assert math.isnan(summary.pop("nan"))
    assert summary.pop("_runtime") < 60  # It goes on until the exit.
    assert summary == {k: v for k, v in expected.items() if k not in ("nan", "_runtime", "_wandb")}
    axes = step_metrics_of(open_reader(run.path))
    assert [definition_of(key, axes) for key in ("eval/acc", "loss")] == ["epoch", None]


def test_a_killed_run_of_an_older_client_has_its_statistics(tmp_path):
    data = next(OLD.glob("*-whole/*.wandb")).read_bytes()
    (tmp_path / "run-a.wandb").write_bytes(data[:BLOCK])
    run = open_run(tmp_path)
    assert run.summary["loss"] == {"min": 0.125, "mean": 0.46875, "last": 0.125}
    assert (run.summary["eval/acc"], "hidden" in run.summary) == ({"max": 0.75}, False)
    assert run.status == "unknown"


@pytest.mark.parametrize("top", [NEW, OLD], ids=["new", "old"])
def test_each_folder_of_a_resumed_run_opens_all_of_it(top, tmp_path):
    first, second = sorted(top.glob("*-resumed"))
    (tmp_path / "latest-run").symlink_to(second)
    for path in (first, second, tmp_path / "latest-run", tmp_path):
        run = open_run(path)
        assert run.series("loss") == ([0, 1, 2, 3, 4], [10, 9, 8, 7, 6])
        assert (run.config, run.status) == ({"lr": 0.3, "seed": 2}, "finished")
        assert [run.summary[key] for key in ("loss", "code0", "code1")] == [{"max": 10}, 0, 1]
    alone = open_run(first / "run-resumed.wandb")
    assert (alone.series("loss")[0], alone.config["lr"], alone.status) == ([0, 1, 2], 0.1, "failed")
    assert len(json.loads(command("compare", first, second, "--json"))["runs"]) == 1


def test_an_offline_resume_without_steps_keeps_every_row():
    assert open_run(next(NEW.glob("*-stepless"))).series("loss") == ([0, 1, 0], [9, 8, 7])


def test_one_id_in_two_projects_is_two_runs(tmp_path):
    for step, project in enumerate("aba"):
        start = proto.message(17, proto.text(3, project))
        write_run(tmp_path / f"run-20240101_00000{step}-x", start, history(_step=step, loss=1))
    assert [run.series("loss")[0] for run in open_runs(tmp_path)] == [[0, 2], [1]]


def test_a_folder_of_many_has_each_run_once(tmp_path):
    top = shutil.copytree(NEW, tmp_path / "wandb")
    whole = next(top.glob("*-whole"))
    (top / "latest-run").symlink_to(whole.name)
    (top / "debug.log").write_text("2024-01-01 INFO started\n")
    (whole / "files/wandb-summary.json").write_text('{"loss": 0.125, "_step": 16}')
    (whole / "logs").mkdir()
    (whole / "logs/debug-internal.log").write_text('{"level": "INFO", "step": 1}\n')
    lines = json.loads(command("status", top, "--json"))
    assert [(line["path"].rpartition("-")[2], line["status"], line["step"]) for line in lines] == [
        ("whole", "finished", 16),
        ("typed", "finished", 16),
        ("resumed", "finished", 4),
        ("stepless", "finished", 0),
        ("raised", "failed", 0),
        ("interrupted", "interrupted", 0),
    ]
    for path in (top / "latest-run", whole / "files"):
        run = open_run(path)
        assert (run.series("loss")[0], run.config["seed"], run.streams) == ([0, 1, 2, 3], 1, [])


def test_files_that_were_copied_out_of_their_folders_are_runs(tmp_path):
    for name in ("raised", "interrupted"):
        shutil.copy(next(NEW.glob(f"*/run-{name}.wandb")), tmp_path)
    assert [run.config["seed"] for run in open_runs(tmp_path)] == [4, 3]
    with EventStorage(tmp_path / "ours") as storage:
        storage.log({"loss": 1})
    assert len(open_runs(tmp_path)) == 3
    renamed = (tmp_path / "run-raised.wandb").rename(tmp_path / "raised.bin")
    assert (open_run(renamed).series("loss"), open_run(renamed).status) == (([0], [2]), "failed")


def test_a_summary_alone_is_no_run(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/wandb-summary.json").write_text('{"loss": 0.25, "_step": 999}')
    with pytest.raises(ReadError, match=r"has wandb's summary, but not the \.wandb file"):
        open_run(tmp_path)
    (tmp_path / "run-a.wandb").write_bytes(HEADER)
    assert list(open_run(tmp_path).rows()) == []


def test_a_config_file_loses_its_wrappers(tmp_path):
    (tmp_path / "wandb-history.jsonl").write_text('{"_step": 0, "loss": 1}\n')
    config = "wandb_version: 1\n_wandb:\n  value: {}\nlr:\n  desc: null\n  value: 0.5\n"
    (tmp_path / "config.yaml").write_text(config)
    assert open_run(tmp_path).config == {"lr": 0.5}


def test_the_commands_read_it(tmp_path):
    whole = next(NEW.glob("*-whole"))
    assert "weights (histogram)" in command("ls", NEW)
    assert "overtaken=3" in command("tail", whole, "-n", 1)
    assert json.loads(command("rows", whole, "--where", "eval/acc>0.6", "--json"))["iter"] == 10
    assert "epoch" in command("plot", whole, "--key", "eval/acc")
    assert "_runtime" not in command("compare", NEW)
    two = whole, next(NEW.glob("*-resumed"))
    assert "lr=0.3" in command("compare", *two, "--key", "loss", "--group-by", "lr")
    for target in ("csv", "jsonl", "tensorboard"):
        command("export", whole, "--to", target, "-o", tmp_path / target)
        assert open_run(tmp_path / target).series("opt.lr") == open_run(whole).series("opt.lr")


def test_watch_sees_a_resume(tmp_path):
    first, second = sorted(NEW.glob("*-resumed"))
    folder = shutil.copytree(first, tmp_path / first.name)
    os.utime(tmp_path, (0, 0))
    runs, points = WatchedRuns(tmp_path), WatchedPoints(folder, ("loss",), None)
    points.update()
    assert [line.status for line in runs.statuses()] == ["failed"]
    shutil.copytree(second, tmp_path / second.name)
    points.update()
    assert [line.status for line in runs.statuses()] == ["finished"]
    assert list(points.series["loss"].whole[1]) == [10, 9, 8, 7, 6]


@pytest.mark.parametrize("fill", [0, 3 * BLOCK], ids=["cut", "zero-filled"])
def test_a_torn_file_costs_only_its_tail(tmp_path, mixed, fill):
    (data, ends), path = mixed, tmp_path / "run-a.wandb"
    near_blocks = [block * BLOCK + shift for block in (1, 2, 3) for shift in (-1, 0, 1, 7)]
    for cut in [3, 9, ends[5], *near_blocks, *random.Random(1).sample(range(4 * BLOCK), 20)]:
        path.write_bytes(data[:cut] + bytes(fill))
        steps, said = steps_and_warnings(path)
        assert steps == list(range(sum(end <= cut for end in ends)))
        assert ["unfinished record" in text for text in said] == [True] * (
            bool(fill) or cut not in ends
        )


def test_a_bad_byte_costs_only_its_record(tmp_path, mixed):
    (data, ends), path = mixed, tmp_path / "run-a.wandb"
    in_headers = [start + index for start in (ends[3], 2 * BLOCK) for index in range(7)]
    for place in [*in_headers, *random.Random(2).sample(range(7, ends[-2]), 20)]:
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x41]) + data[place + 1 :])
        steps, (said,) = steps_and_warnings(path)
        lost = sum(end <= place for end in ends)
        assert steps == [step for step in range(len(ends)) if step != lost]
        assert f"byte {([7, *ends])[lost]}: a bad checksum" in said


def test_a_record_that_makes_no_sense_costs_no_other(tmp_path):
    bad = [b"\xff", proto.message(2, item("a", "{")), proto.message(2, b"\x0a\x20ab")]
    path = write_run(tmp_path / "a", history(_step=0), *bad, history(_step=1))
    steps, said = steps_and_warnings(path)
    assert (steps, ["could not be decoded" in text for text in said]) == ([0, 1], [True] * 3)


@pytest.mark.filterwarnings("ignore::steptally.SteptallyWarning")
def test_garbled_records_with_good_checksums_crash_nothing(tmp_path):
    cursor, rng = Cursor(next(NEW.glob("*-typed/*.wandb"))), random.Random(3)
    with cursor.opened():
        records = [r for block in Framing(cursor).read() for _, r in block if len(r) < 5000]
    for attempt in range(30):
        garbled = list(map(bytearray, records))
        for record in rng.sample(garbled, len(garbled) // 2):
            record[rng.randrange(len(record))] = rng.randrange(256)
        run = open_run(write_run(tmp_path / str(attempt), *map(bytes, garbled)))
        assert next(run.rows()) and run.summary and run.status
        assert isinstance(run.config, dict)


def test_what_is_past_a_limit_is_refused(tmp_path, monkeypatch):
    deep = write_run(tmp_path / "deep", proto.message(2, item("a", "[" * 200 + "]" * 200)))
    with pytest.raises(ReadError, match="byte 7: a record is nested over the limit"):
        list(open_run(deep).rows())
    deep.write_bytes(HEADER[:-1] + b"\x02\n")
    with pytest.raises(ReadError, match="version 2 of wandb's format"):
        list(open_run(deep).rows())

    monkeypatch.setattr("steptally.formats.wandb.framing._MAX_CHUNKS", 20)
    reader = FileReader(LogFile(write_run(tmp_path / "big", history(text="x" * 30 * BLOCK))))
    with pytest.raises(ReadError, match="byte 7: a record is over the limit"):
        list(reader.blocks(final=True))
    assert reader.cursor.offset <= BLOCK


def test_a_growing_file_gives_each_row_once(tmp_path, mixed):
    (data, ends), rng = mixed, random.Random(4)
    (path := tmp_path / "run-a.wandb").touch()
    polls, steps = poll(open_reader(tmp_path).find_writers, None), []
    with path.open("ab", buffering=0) as file:
        while (size := file.tell()) < len(data):
            file.write(data[size : size + (rng.randrange(1, 9000) if size > 20 else 1)])
            steps += [row["iter"] for rows in iter(polls.__next__, None) for row in rows]
            assert steps == list(range(sum(end <= file.tell() for end in ends)))


def test_a_run_with_a_recent_row_is_running_and_not_torn(tmp_path):
    data, _ = framed([history(_step=3, _timestamp=time.time()), history(_step=4)])
    (tmp_path / "run-a.wandb").write_bytes(data[:-2])
    assert (open_run(tmp_path).status, steps_and_warnings(tmp_path)) == ("running", ([3], []))


def test_the_last_rows_are_found_without_the_first(tmp_path, mixed):
    (path := tmp_path / "run-a.wandb").write_bytes(mixed[0])
    reader = near_end(LogFile(path), None, is_enough=any)
    steps = [step for batch in reader.blocks(final=True) for step in batch.steps]
    assert 0 < len(steps) < 400
    assert steps == list(range(400))[-len(steps) :]


def test_runs_are_grouped_by_their_labels(tmp_path):
    for number, group in enumerate(["ppo", "ppo", "grpo"]):
        labels = proto.text(6, group), proto.text(7, "train"), proto.text(8, f"seed{number}")
        folder = tmp_path / f"run-20260101_00000{number}-id{number}"
        write_run(folder, proto.message(17, *labels), history(_step=0, loss=number))
    shown = command("compare", tmp_path, "--group-by", "group", "--group-by", "job_type")
    assert "group=ppo, job_type=train" in shown and "group=grpo, job_type=train" in shown
    assert "name=seed2" in command("compare", tmp_path, "--group-by", "name")
    assert "project=demo" in command("compare", *NEW.glob("*-raised"), "--group-by", "project")
