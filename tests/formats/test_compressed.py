"""The sink "jsonl.zst" keeps the promises of JSON lines, and other tools read what it writes."""

import json
import random
import shutil
import subprocess

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from steptally import EventStorage, SteptallyWarning, WriteError, open_run
from steptally.formats.compressed import frames
from steptally.integrations.tensorboard import SummaryWriter
from steptally.sinks import Jsonl

from support import json_rows, zstd
from support.user_sinks import Shouting

NAME = "history.json.zst"


def opened(run, **options):
    return EventStorage(run, **{"sinks": ["jsonl.zst"], "provenance": False} | options)


def write(run, count, every=None, **options):
    with opened(run, flush_period=600, **options) as storage:
        for number in range(1, count + 1):
            storage.log({"n": storage.iter})
            if every and not number % every:
                storage.flush_sync(durable=False)


def numbers(directory):
    """zstd's own reader and ours must agree."""
    found = [row["n"] for row in json_rows(directory, NAME)]
    assert [row["n"] for row in open_run(directory).rows()] == found
    return found


def frames_of(path):
    data, found = path.read_bytes(), []
    while data:
        size = zstd.get_frame_size(data)
        found, data = [*found, data[:size]], data[size:]
    return found


def version_of(directory):
    return json.loads((directory / ".steptally/run.json").read_text())["format"]


def test_it_holds_the_plain_files_bytes_in_frames_of_whole_lines(run):
    draw = np.random.default_rng(0)
    with opened(run, sinks=["jsonl", Jsonl(compress=True)]) as storage:
        for size in (0, 10, 6000, 6000, 100_000, 10):
            storage.log({"ids": draw.integers(0, 9999, size), "p": draw.random(size), "é": np.nan})
        storage.log_batch({"n": np.arange(20_000)})
        storage.put_image("picture", np.zeros((2, 2)))
    packed = frames_of(run / NAME)
    texts = list(map(zstd.decompress, packed))
    assert b"".join(texts) == (run / "history.json").read_bytes()
    assert all(frame[4] & 4 for frame in packed), "a frame has no checksum"
    for text in texts[1:]:
        assert text.endswith(b"\n") and (len(text) <= 256 << 10 or text.count(b"\n") == 1)
    assert repr(list(open_run(run / NAME).rows())) == repr(list(open_run(run).rows()))


def test_its_name_ends_in_zst_and_a_subclass_is_compressed_too(run):
    assert Jsonl("a.jsonl", compress=True).name == Jsonl("a.jsonl.zst").name == "a.jsonl.zst"
    assert Jsonl("a.jsonl.zst").compress and not Jsonl().compress
    with opened(run, sinks=[Shouting("loud.jsonl", compress=True)]) as storage:
        storage.log({"text": "hello"})
    assert (
        json_rows(run, "loud.jsonl.zst")[0]["text"] == open_run(run).series("text")[1][0] == "HELLO"
    )


def by_zstdcat(path):
    if not shutil.which("zstdcat"):
        pytest.skip("zstd is not installed")
    text = subprocess.run(["zstdcat", path], capture_output=True, check=True).stdout
    return [json.loads(line)["n"] for line in text.splitlines()]


def by_duckdb(path):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        found = database.execute("FROM read_ndjson(?)", [str(path)]).fetchall()
    return [row[-1] for row in found]


def by_pandas(path):
    pytest.importorskip("zstandard")
    return list(pd.read_json(path, lines=True).get("n", []))


def by_pandas_from_a_stream(path):
    with zstd.open(path) as file:
        return list(pd.read_json(file, lines=True).get("n", []))


def by_polars(path):
    """It cannot infer a schema from no rows, compressed or not."""
    return pl.read_ndjson(path, schema={"n": pl.Int64})["n"].to_list()


@pytest.mark.parametrize(
    "read", [by_zstdcat, by_duckdb, by_pandas, by_pandas_from_a_stream, by_polars]
)
def test_other_tools_read_it_when_empty_and_after_a_rewind(run, read):
    with opened(run):
        assert read(run / NAME) == []
    write(run, 30, every=10)
    write(run, 3, resume=14)
    assert read(run / NAME) == numbers(run) == list(range(17))
    aside = run / ".steptally/rewound/0001"
    assert read(aside / NAME) == numbers(aside) == list(range(14, 30))
    write(run, 0, resume=0)
    assert read(run / NAME) == numbers(run) == []


@pytest.mark.parametrize("seed", range(4))
def test_any_rewind_leaves_what_it_leaves_of_plain_lines(run, monkeypatch, seed):
    """Late rows scatter the abandoned ones, and some frames are too long to be held."""
    chance, resume, marks = random.Random(seed), None, []
    monkeypatch.setattr(frames, "HELD_BYTES", chance.choice([200, 1 << 19]))
    monkeypatch.setattr(frames, "BLOCK_BYTES", 150)
    for _ in range(6):
        with opened(run, sinks=["jsonl", "jsonl.zst"], resume=resume, writer="thread") as storage:
            for _ in range(40):
                late = max(storage.iter - chance.choice([0, 0, 0, 9 * (seed % 2)]), 0)
                storage.stream("side").log({"n": chance.random()}, root_step=late)
                storage.log({"n": chance.random()})
                if chance.random() < 0.1:
                    marks.append(storage.checkpoint_sync())
            step = chance.randrange(storage.iter)
        resume, marks = chance.choice([step, step, *marks[-1:]]), []
        for plain in run.rglob("history.json"):
            assert zstd.decompress(plain.with_name(NAME).read_bytes()) == plain.read_bytes()


def test_a_rewind_into_a_frame_copies_none_of_the_earlier_ones(run):
    write(run, 30, every=10)
    inode, before = (run / NAME).stat().st_ino, frames_of(run / NAME)
    write(run, 0, resume=25)
    assert ((run / NAME).stat().st_ino, frames_of(run / NAME)[:-1]) == (inode, before[:-1])


@pytest.mark.parametrize("operation", ["ftruncate", "write"])
def test_a_rewind_into_a_frame_that_fails_halfway_is_finished_later(run, disk, operation):
    write(run, 30, every=10)
    disk.set("fail", path=f"run/{NAME}", operations=[operation])
    with pytest.raises(WriteError):
        write(run, 0, resume=25)
    disk.mend()
    write(run, 1)
    assert numbers(run) == list(range(26))


@pytest.mark.parametrize("zeros", [0, 5000])
@pytest.mark.parametrize("lost", [4, 5, 40])
def test_a_torn_frame_is_left_out_and_then_set_aside(run, lost, zeros):
    write(run, 30, every=10)
    (run / NAME).write_bytes((run / NAME).read_bytes()[:-lost] + b"\0" * zeros)
    with pytest.warns(SteptallyWarning, match="unfinished record"):
        assert open_run(run).series("n")[1] == list(range(20))
    with pytest.warns(SteptallyWarning, match="torn record"):
        write(run, 2)
    assert numbers(run) == list(range(22))
    assert len(list((run / ".steptally/torn").iterdir())) == 1


def test_a_damaged_frame_costs_only_its_own_rows(run):
    write(run, 30, every=10)
    packed = list(map(bytearray, frames_of(run / NAME)))
    packed[2][-10] ^= 1
    (run / NAME).write_bytes(b"".join(packed))
    write(run, 1, resume=25)
    with pytest.warns(SteptallyWarning, match=f"{len(packed[2])} damaged bytes were left out"):
        assert open_run(run).series("n")[1] == [*range(10), *range(20, 26)]


def test_a_kill_keeps_the_flushed_rows_and_the_totals(run, script):
    script("""
        import os
        from steptally import EventStorage

        storage = EventStorage("run", sinks="jsonl.zst").open()
        for n in range(500):
            storage.count("tokens", 2)
            storage.log({"n": n})
        storage.flush_sync()
        os.kill(os.getpid(), 9)
    """).finish(-9)
    for resume, step in [(None, 500), (100, 100)]:
        with opened(run, resume=resume) as storage:
            storage.count("tokens", 2)
            storage.log({"n": storage.iter})
        assert numbers(run) == list(range(step + 1))
        assert open_run(run).series("tokens/total")[1][-1] == 2 * step + 2


def test_a_full_disk_loses_nothing_and_leaves_no_torn_frame(run, disk):
    with opened(run) as storage:
        storage.log({"n": 0})
        storage.flush_sync()
        disk.set("fail", path=NAME, operations=["write"])
        storage.log({"n": 1})
        with pytest.raises(WriteError, match="No space left"):
            storage.flush_sync()
        disk.mend()
    assert numbers(run) == [0, 1]


@pytest.mark.parametrize(
    "attempts",
    [
        ["jsonl", "jsonl.zst"],
        ["jsonl.zst", "jsonl"],
        ["jsonl csv tensorboard", "jsonl.zst"],
        ["jsonl", "jsonl jsonl.zst", "jsonl.zst"],
        ["jsonl.zst", "jsonl jsonl.zst"],
    ],
    ids=" then ".join,
)
def test_it_comes_beside_or_after_plain_lines(run, attempts):
    for sinks, resume in [*((each, None) for each in attempts), (attempts[-1], 3)]:
        with opened(run, sinks=sinks.split(), resume=resume) as storage:
            for _ in range(5):
                storage.count("tokens", 1)
                storage.log({"n": storage.iter})
        steps = list(range(storage.iter))
        assert open_run(run).series("tokens/total") == (steps, [step + 1 for step in steps])
        assert [row["n"] for row in open_run(run).rows()] == steps


@pytest.mark.parametrize("resume", [None, 2])
@pytest.mark.parametrize("pair", [("jsonl", "jsonl.zst"), ("jsonl.zst", "jsonl")], ids=" to ".join)
def test_a_change_over_hides_no_rows_before_its_first(run, pair, resume):
    write(run, 3, sinks=[pair[0]])
    with opened(run, sinks=[pair[1]], resume=resume) as storage:
        storage.flush_sync()
        assert open_run(run).series("n")[1] == list(range(resume or 3))
    assert open_run(run).series("n")[1] == list(range(resume or 3))


def test_earlier_rows_are_read_while_a_long_first_frame_is_half_written(run):
    write(run, 2, sinks=["jsonl"])
    with opened(run) as storage:
        storage.log({"n": 2, "text": random.Random(0).randbytes(300_000).hex()})
    packed = (run / NAME).read_bytes()
    for size, count in [(200_000, 2), (len(packed), 3)]:
        (run / NAME).write_bytes(packed[:size])
        assert [row["n"] for row in open_run(run).rows()] == list(range(count))


def test_only_a_run_that_uses_it_is_format_2(run):
    with opened(run, sinks=["jsonl"]) as storage:
        storage.stream("plain").log({"n": 0})
        assert storage.checkpoint_sync()["steptally"] == version_of(run) == 1
        storage.stream("rollouts", sinks=["jsonl.zst"]).log({"n": 0})
    assert [version_of(run / name) for name in ("", "plain", "rollouts")] == [2, 1, 2]
    assert numbers(run / "rollouts") == open_run(run).stream("rollouts").series("n")[1] == [0]


def test_a_file_that_was_packed_as_one_frame_is_continued_and_rewound(run):
    with opened(run, sinks=["jsonl"]) as storage:
        storage.log_batch({"n": np.arange(30_000)})
    (run / NAME).write_bytes(zstd.compress((run / "history.json").read_bytes()))
    (run / "history.json").unlink()
    assert len(numbers(run)) == 30_000
    write(run, 1)
    write(run, 1, resume=20_000)
    assert numbers(run) == list(range(20_001))
    assert numbers(run / ".steptally/rewound/0001") == list(range(20_000, 30_001))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b'{"iter":0}\n', "whole zstd frame"),
        (zstd.compress(b'{"iter":0}\n' * 99)[:-3], "whole zstd frame"),
        (zstd.compress(b"step,loss\n0,1\n"), "not JSON lines"),
        (zstd.compress(b'{"iter":0}\n{"it') + zstd.compress(b'er":1}\n'), "within a line"),
    ],
    ids=["plain", "torn", "csv", "parted line"],
)
def test_a_foreign_file_that_rows_would_spoil_is_left_alone(run, content, problem):
    run.mkdir()
    (run / NAME).write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot be continued: .*{problem}"):
        write(run, 1)
    assert (run / NAME).read_bytes() == content


def test_an_adapter_writes_and_purges_it(run):
    for purge_step, steps in [(None, range(5)), (3, [3])]:
        with SummaryWriter(run, purge_step=purge_step, sinks=["jsonl.zst"]) as writer:
            for step in steps:
                writer.add_scalar("n", step, step)
    assert numbers(run) == [0, 1, 2, 3]
