"""Compressed JSON lines, ours and other tools', read as the plain file does."""

import gzip
import io
import json
import os
import random
import tracemalloc
import zlib

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from steptally import EventStorage, ReadError, SteptallyWarning, open_run, open_runs
from steptally.cli import steptally
from steptally.reading import cache, index
from steptally.reading.follow import poll
from steptally.reading.lookup import whole
from steptally.reading.reader import open_reader
from steptally.reading.status import read_status
from steptally.sinks import Jsonl

from support import zstd
from support.user_sinks import Lines

SKIPPABLE = b"\x50\x2a\x4d\x18\x04\0\0\0abcd"


def lines(count, start=0):
    rows = ({"step": n, "loss": 1 / (n + 1), "text": f"é{n}"} for n in range(start, count))
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def in_pieces(pack, size):
    return lambda text: b"".join(pack(text[at : at + size]) for at in range(0, len(text), size))


PACKERS = {
    "one frame.zst": zstd.compress,
    "as pzstd.zst": in_pieces(lambda text: SKIPPABLE + zstd.compress(text), 100_001),
    "tiny frames.zst": in_pieces(zstd.compress, 999),
    "one member.gz": gzip.compress,
    "as bgzip.gz": in_pieces(gzip.compress, 65_280),
    "no last line end.gz": lambda text: gzip.compress(text.rstrip()),
    "from Windows.zst": lambda text: zstd.compress(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")),
}


def invoke(*arguments):
    result = CliRunner().invoke(steptally, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("count", [1, 25_000])
@pytest.mark.parametrize("name", PACKERS)
def test_it_reads_as_the_plain_file(tmp_path, name, count):
    (plain := tmp_path / "plain.jsonl").write_bytes(lines(count))
    (packed := tmp_path / name).write_bytes(PACKERS[name](lines(count)))
    assert list(open_run(packed).rows()) == list(open_run(plain).rows())
    assert open_run(packed).series("loss") == open_run(plain).series("loss")
    assert invoke("tail", packed) == invoke("tail", plain)


def test_they_are_found_in_folders(tmp_path):
    names = ["a/log.jsonl.zst", "b/metrics.ndjson.gz", "c/history.json.gz", "c/eval.jsonl.gz"]
    for name in [*names, "d/weights.tar.gz"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes((zstd if name.endswith("zst") else gzip).compress(lines(3)))
    found = [(run.path.name, run.series("loss")[0], run.streams) for run in open_runs(tmp_path)]
    assert found == [("a", [0, 1, 2], []), ("b", [0, 1, 2], []), ("c", [0, 1, 2], ["eval"])]


@pytest.mark.parametrize("text", [b"step,loss\n0,1\n", lines(3).decode().encode("utf-16")])
def test_other_content_is_refused_with_its_cause(tmp_path, text):
    (path := tmp_path / "log.gz").write_bytes(gzip.compress(text))
    with pytest.raises(ReadError, match="gzip, and is not JSON lines in UTF-8; unpack it first"):
        open_run(path).keys()


def test_an_unfinished_member_is_followed_and_read_up_to_its_last_flush(tmp_path):
    path, given = tmp_path / "log.jsonl.gz", []
    with gzip.open(path, "wb") as file:
        polls = poll(open_reader(path).find_writers, None)
        for count in (3, 20_000, 20_002):
            file.write(lines(count, len(given)))
            file.flush()
            given += [row["iter"] for rows in iter(polls.__next__, None) for row in rows]
            assert given == list(range(count))
        with pytest.warns(SteptallyWarning, match="unfinished record"):
            assert open_run(path).series("loss")[0] == given
    assert list(iter(polls.__next__, None)) == []


def unfinished(module, text):
    """Return what a tool leaves that is killed after a flush."""
    with module.open(buffer := io.BytesIO(), "wb") as file:
        file.write(text)
        file.flush()
        return buffer.getvalue()


@pytest.mark.parametrize("count", [3, 12_000])
@pytest.mark.parametrize("module", [zstd, gzip])
def test_a_tool_that_was_killed_and_appends_keeps_its_rows(tmp_path, warned, module, count):
    (path := tmp_path / "log").write_bytes(unfinished(module, lines(count) + b'{"step": 9'))
    polls, given = poll(open_reader(path).find_writers, None), []
    for more, total in [
        (b"", count),
        (unfinished(module, lines(count + 2, count)), count + 2),
        (module.compress(b"") + module.compress(lines(count + 4, count + 2)), count + 4),
    ]:
        with path.open("ab") as file:
            file.write(more)
        given += [row["iter"] for rows in iter(polls.__next__, None) for row in rows]
        warned.clear()
        assert given == open_run(path).series("loss")[0] == list(range(total))
        assert warned and all("unfinished" in str(warning) for warning in warned)


@pytest.mark.parametrize("module", [zstd, gzip])
def test_a_frame_that_is_cut_anywhere_makes_up_no_rows_from_the_next(tmp_path, warned, module):
    first, path = module.compress(lines(40)), tmp_path / "log"
    path.write_bytes(first + (second := module.compress(lines(43, 40))))
    rows = list(open_run(path).rows())
    for size in range(4, len(first), 3):
        path.write_bytes(first[:size] + second)
        found = list(open_run(path).rows())
        assert found == rows[: len(found) - 3] + rows[40:]


def test_bytes_that_only_look_like_a_member_do_not_end_one(tmp_path):
    with gzip.GzipFile(path := tmp_path / "log", "wb", mtime=0x6B088B1F) as file:
        file.write(lines(3))
    assert path.read_bytes().count(b"\x1f\x8b\x08") == 2
    assert open_run(path).series("loss")[0] == [0, 1, 2]


def test_a_lookup_tells_alike_rows_of_large_members_apart(tmp_path):
    def member(start, count):
        rows = ({"step": 0, "text": f"{n}:{draw.randbytes(5000).hex()}", "pad": "x" * pad}
                for n in range(start, start + count))  # fmt: skip
        return gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode(), 1)

    draw, pad = random.Random(0), 90_000
    members = [member(0, 2), *(member(start, 14) for start in range(2, 100, 14))]
    (path := tmp_path / "log").write_bytes(b"".join(members))
    for number in range(0, 100, 7):
        stub = list(open_reader(path).stubs([]))[number]
        assert whole(stub)["text"].startswith(f"{number}:")


def test_a_log_that_packs_well_is_indexed_in_flat_memory(run, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    monkeypatch.setattr(index, "_SEGMENT_VALUES", 50_000)
    with EventStorage(run, sinks=["jsonl.zst"]) as storage:
        storage.log_batch({f"key{n}": np.zeros(20_000) for n in range(50)})
    assert peak_of(open_run(run).keys) < 12 << 20
    assert open_run(run).series("key9") == (list(range(20_000)), [0.0] * 20_000)


@pytest.mark.parametrize("name", ["history.json", "renamed.jsonl"])
def test_our_lines_that_another_tool_has_packed_still_come_before_the_csv(run, name):
    with EventStorage(run, sinks=[Jsonl(name), "csv"]) as storage:
        storage.log({"text": "[1,2]"})  # A CSV would give a list.
    (run / f"{name}.gz").write_bytes(gzip.compress((run / name).read_bytes()))
    (run / name).unlink()
    assert open_run(run).series("text") == ([0], ["[1,2]"])


@pytest.mark.parametrize(("is_kept", "resume"), [(True, 0), (True, 2), (False, 2)])
def test_a_packed_copy_brings_back_no_rewound_rows(run, is_kept, resume):
    with EventStorage(run) as storage:
        storage.log_batch({"n": [0, 1, 2, 3]})
    (run / "history.json.zst").write_bytes(zstd.compress((run / "history.json").read_bytes()))
    if not is_kept:
        (run / "history.json").unlink()
    with EventStorage(run, resume=resume) as storage:
        storage.log({"n": 9})
    assert open_run(run).series("n")[1] == [*range(resume), 9]


def test_a_wrong_checksum_is_never_passed_over(tmp_path):
    for count in (3, 25_000):
        data = bytearray(gzip.compress(lines(count)))
        data[-6] ^= 1
        (path := tmp_path / "log.jsonl.gz").write_bytes(data)
        with pytest.raises(ReadError, match="cannot be unpacked"):
            open_run(path).series("loss")


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("module", [zstd, gzip])
def test_one_huge_frame_is_read_in_flat_memory(tmp_path, module):
    with module.open(path := tmp_path / "log", "wb") as file:
        for step in range(400):
            file.write(b'{"step":%d,"text":"%s"}\n' % (step, b"x" * 100_000))
    steps = []
    assert peak_of(lambda: steps.extend(row["iter"] for row in open_run(path).rows())) < 8 << 20
    assert steps == list(range(400))


def test_a_hole_between_two_frames_is_not_held(tmp_path):
    (path := tmp_path / "log").write_bytes(zstd.compress(lines(3)))
    os.truncate(path, 40 << 20)
    with path.open("ab") as file:
        file.write(zstd.compress(lines(6, 3)))
    steps = []
    with pytest.warns(SteptallyWarning, match="damaged bytes were left out"):
        assert peak_of(lambda: steps.extend(r["iter"] for r in open_run(path).rows())) < 8 << 20
    assert steps == list(range(6))


def test_any_damage_to_our_frames_gives_true_rows_and_a_warning(run, warned):
    with EventStorage(run, sinks=["jsonl.zst"]) as storage:
        for step in range(60):
            storage.log({"loss": 1 / (step + 1)})
            if step % 10 == 9:
                storage.flush_sync(durable=False)
    chance, path = random.Random(0), run / "history.json.zst"
    sound, rows = path.read_bytes(), list(open_run(run).rows())
    for _ in range(200):
        at, count = chance.randrange(len(sound)), chance.choice([1, 1, 8])
        put = chance.choice([b"", bytes(count), chance.randbytes(count)])
        path.write_bytes(sound[:at] + put + sound[at + count :])
        warned.clear()
        found = list(open_run(run).rows())
        assert found == [row for row in rows if row in found]
        assert len(found) >= 40 and (found == rows or warned)


@pytest.mark.slow
@pytest.mark.parametrize("packer", [zstd.ZstdCompressor, lambda: zlib.compressobj(1, wbits=31)])
def test_a_line_that_expands_past_the_limit_is_refused_under_a_memory_cap(tmp_path, script, packer):
    packer, megabyte = packer(), b"x" * (1 << 20)
    parts = [lines(3) + b'{"text":"', *[megabyte] * 1030, b'"}\n']
    (tmp_path / "log").write_bytes(b"".join(map(packer.compress, parts)) + packer.flush())
    out, _ = script("""
        import resource, numpy, psutil
        from steptally import ReadError, open_run

        cap = psutil.Process().memory_info().vms + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        try:
            open_run("log").keys()
        except ReadError as error:
            print(error)
    """).finish()
    assert "over the limit of 1 GiB" in out


def test_a_line_too_long_to_wait_unpacked_comes_back_whole(tmp_path):
    text = "0123456789" * 1_800_000
    (path := tmp_path / "log").write_bytes(zstd.compress(b'{"text":"%s"}\n' % text.encode()))
    assert [row["text"] for row in open_run(path).rows()] == [text]


def bytes_read(call):
    before = psutil.Process().io_counters().read_chars
    call()
    return psutil.Process().io_counters().read_chars - before


@pytest.mark.parametrize("plain", [0, 100])
def test_one_rollout_or_the_last_costs_a_few_frames(run, plain):
    draw = np.random.default_rng(0)
    texts = [draw.bytes(70_000).hex() for _ in range(200)]
    for sink, part in [("jsonl", texts[:plain]), ("jsonl.zst", texts[plain:])]:
        with EventStorage(run, sinks=[sink]) as storage:
            for text in part:
                storage.log({"text": text})
    for path in run.glob("history.*"):
        os.utime(path, (0, 0))
    (table,) = open_reader(run).tables(frozenset({"text"})).values()
    digest, found = table.columns["text"].values[123], {}
    reader = open_reader(run)
    assert bytes_read(lambda: found.update(reader.whole_values([("text", digest)]))) < 1 << 20
    assert found == {digest: texts[123]}
    invoke("tail", run, "-n", 1)  # Its imports read files too.
    assert bytes_read(lambda: invoke("tail", run / "history.json.zst", "-n", 1)) < 3 << 20


@pytest.mark.parametrize("cause", ["custom sink .*Lines", "format 'jsonl.xz'"])
def test_a_run_that_no_reader_knows_is_an_error_that_still_has_a_status(run, cause):
    with EventStorage(run, sinks=[Lines("lines.txt")]) as storage:
        storage.log({"loss": 1})
        storage.stream("side", sinks=["jsonl"]).log({"loss": 2})
    if "xz" in cause:
        manifest = run / ".steptally/run.json"
        manifest.write_text(manifest.read_text().replace('"custom"', '"jsonl.xz"'))
    for read in (lambda run: run.keys(), lambda run: list(run.rows())):
        with pytest.raises(ReadError, match=f"rows only in lines.txt, .*{cause}"):
            read(open_run(run))
    assert (read_status(run).status, read_status(run).step) == ("finished", 0)
    assert "finished" in invoke("status", run)
    assert (open_run(run).config, open_run(run).stream("side").series("loss")) == ({}, ([0], [2]))
