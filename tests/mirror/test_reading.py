"""Readers and commands on a URL, `steptally pull`, and what they make of a damaged bucket."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from steptally import EventStorage, ReadError, WriteError, open_run, open_runs
from steptally.cli import steptally
from steptally.mirror import snapshot
from steptally.mirror.bucket import Bucket
from steptally.mirror.snapshot import DATA, Change
from steptally.reading import cache, status
from steptally.reading.addresses import path_to_read
from steptally.util import source

from support import TESTS, logged


def command(*arguments):
    result = CliRunner().invoke(steptally, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def commit(url, **fields):
    """Add a head, as a damaged or a hostile bucket might have it."""
    head = snapshot.load(bucket := Bucket(url)).head
    head = replace(head, number=head.number + 1, **fields)
    bucket.create(snapshot.head_name(head.number), snapshot.encode(head))


@pytest.fixture
def mirrored(run, url):
    with EventStorage(run, mirror=url) as storage:
        storage.log({"n": 0})
    return url


@pytest.mark.slow
def test_every_command_answers_for_a_url_as_for_its_pull(tmp_path, any_url):
    for name, shard in (("a", None), ("b", 0), ("b", 1)):
        options = {"mirror": f"{any_url}/runs/{name}", "shard": shard, "config": {"lr": name}}
        with EventStorage(tmp_path / name, **options) as storage:
            storage.log_batch({"loss": [1 / step for step in range(1, 6000)]})
            storage.stream("episodes").log({"return": 1.0, "text": "long " * 50})
    url, top = f"{any_url}/runs", tmp_path / "pulled/runs"
    command("pull", url, top)
    assert [str(run.path) for run in open_runs(url)] == [f"{url}/a", f"{url}/b"]
    for name, path, *options in [
        ("compare", "", "--json"),
        ("compare", "", "--group-by", "lr", "--json"),
        ("plot", "/b", "-k", "loss"),
        ("tail", "/a", "-n", "3"),
        ("tail", "/a/episodes"),
        ("tail", "/a/progress.csv"),
        ("rows", "/a", "--stream", "episodes", "--where", "text~long"),
    ]:
        ours, local = (command(name, f"{at}{path}", *options) for at in (url, top))
        assert ours.replace(url, "") == local.replace(str(top), "")
    listed = [[run["keys"] for run in json.loads(command("ls", at, "--json"))] for at in (url, top)]
    assert listed[0] == listed[1]
    lines = json.loads(command("status", url, "--json"))
    assert [(line["status"], line["step"]) for line in lines] == [("finished", 5998)] * 2
    command("export", f"{url}/a", "--to", "csv", "-o", tmp_path / "a.csv")
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 6000


def test_a_second_look_reads_the_index_and_not_the_bucket(run, s3, script, monkeypatch):
    with EventStorage(run, mirror=s3.url, sinks=["jsonl"]) as storage:
        storage.log_batch({"n": range(100_000)})
    monkeypatch.setattr(cache, "CLOCK_GRAIN_S", -1)  # The file is then old enough to be trusted.
    assert open_run(s3.url).series("n")[1][-1] == 99_999
    s3.requests.clear()
    out, _ = script(
        f"import steptally; print(steptally.open_run({s3.url!r}).series('n')[1][-1])"
    ).finish()
    assert out == "99999\n"
    # Of the five pieces of the log, none; but the manifest.
    assert sum("/data/" in path for _, path, _ in s3.requests) <= 2


def test_a_live_run_is_followed_through_a_rewind(run, url, monkeypatch):
    monkeypatch.setattr("steptally.mirror.source.FRESH_S", 0)
    with EventStorage(run, mirror=url) as storage:
        storage.log({"n": 0})
        mark = storage.checkpoint_sync()
        found = open_run(url)
        storage.log({"n": -1})
        storage.checkpoint_sync()
        assert found.series("n")[1] == [0, -1]
    with EventStorage(run, mirror=url, resume=mark) as storage:
        storage.log_batch({"n": [1, 2]})
    assert found.series("n")[1] == [0, 1, 2]


def test_an_open_file_outlives_the_joining_of_its_packs(run, url, bucket):
    with EventStorage(run, mirror=url) as storage:
        storage.log({"n": 0})
        storage.checkpoint_sync()
        expected, packs = (run / "history.json").read_bytes(), set((bucket / DATA).iterdir())
        with closing(source.open_file(path_to_read(url) / "history.json")) as file:
            while any(pack.exists() for pack in packs):
                storage.log({"n": 1})
                storage.checkpoint_sync()
            assert file.read(0, 1 << 20) == expected


def test_a_run_is_alive_for_as_long_as_its_period_allows(run, url, monkeypatch):
    with EventStorage(run, mirror=url, mirror_period=600) as storage:
        storage.checkpoint_sync()
        now = status.time.time()
        for later_s, expected in ((700, "running"), (1400, "killed")):
            with monkeypatch.context() as patch:
                patch.setattr(status.time, "time", lambda later_s=later_s: now + later_s)
                assert status.read_status(path_to_read(url)).status == expected


def test_a_bucket_that_fails_is_not_taken_for_an_empty_one(run, s3):
    with EventStorage(run, mirror=s3.url) as storage:
        storage.log({"n": 0})
    path = path_to_read(s3.url)
    s3.refusal = "403 Forbidden", "AccessDenied"
    assert "AccessDenied" in status.read_status(path).problem
    with pytest.raises(ReadError, match="AccessDenied"):
        open_run(s3.url)


@pytest.mark.parametrize("harm", ["is missing", "is damaged"])
def test_a_damaged_or_missing_object_is_named_and_nothing_is_restored(mirrored, bucket, run, harm):
    piece = snapshot.load(Bucket(mirrored)).files["history.json"].pieces[0]
    pack = bucket / DATA / piece.pack
    content = bytearray(pack.read_bytes())
    content[piece.offset + piece.length // 2] ^= 1
    pack.write_bytes(content) if harm == "is damaged" else pack.unlink()
    with pytest.raises(ReadError, match=f"{pack} {harm}"):
        list(open_run(mirrored).rows())
    shutil.rmtree(run)
    with pytest.raises(WriteError, match=f"{pack} {harm}"):
        EventStorage(run, mirror=mirrored).open()
    assert [path.name for path in run.iterdir()] == [".steptally"]


@pytest.mark.parametrize(
    "name", ["../out", "/out", "a/../../out", "link/out", ".steptally/rewinding/plan.json", ""]
)
def test_no_name_in_a_bucket_leads_out_of_the_directory(mirrored, tmp_path, name):
    found = snapshot.load(Bucket(mirrored))
    change = Change(0, found.files["history.json"].pieces, 1, 0)
    name = str(tmp_path / "out") if name == "/out" else name
    commit(mirrored, changes=found.head.changes | {name: change})
    (target := tmp_path / "target").mkdir()
    (target / "link").symlink_to(tmp_path)
    with pytest.raises(WriteError, match=r"cannot name a file|behind a link"):
        command("pull", mirrored, target)
    assert not (tmp_path / "out").exists() and not (target / "history.json").exists()


def test_a_newer_format_is_refused(mirrored):
    commit(mirrored, format=2)
    with pytest.raises(ReadError, match="mirror format 2"):
        open_run(mirrored)


def test_a_pull_can_be_repeated_and_continued(run, url, tmp_path):
    with EventStorage(run, mirror=url) as storage:
        for number in range(2):
            storage.log({"n": number})
            storage.checkpoint_sync()
            command("pull", url, tmp_path / "pulled")
    command("pull", url, tmp_path / "pulled")
    assert not (tmp_path / "pulled/.steptally/superseded").exists()
    with EventStorage(tmp_path / "pulled") as storage:  # With no mirror.
        storage.log({"n": 2})
    EventStorage(tmp_path / "pulled", mirror=url).open().close()
    assert open_run(url).series("n")[1] == [0, 1, 2]


@pytest.mark.parametrize("other", [None, "rank1", "evaluator"])
def test_shards_are_not_pulled_into_another_run(run, url, tmp_path, other):
    for shard in range(2):
        with EventStorage(run, shard=shard, mirror=url, writer="thread") as storage:
            storage.log({"loss": 10})
    with EventStorage(target := tmp_path / "other", shard=other, writer="thread") as storage:
        storage.log({"loss": 1})
    result = CliRunner().invoke(steptally, ["pull", url, str(target)])
    assert result.exit_code == 1 and "holds another run" in result.output
    assert open_run(target).series("loss", reduce="auto") == ([0], [1])

    EventStorage(run, shard="unmirrored", writer="thread").open().close()
    shutil.rmtree(run / "rank0")
    command("pull", url, run)
    assert open_run(run).shards == ["rank0", "rank1", "unmirrored"]
    command("pull", url, target / "nested")


def test_a_run_is_not_pulled_among_another_runs_shards(mirrored, tmp_path):
    with EventStorage(target := tmp_path / "other", shard=0, writer="thread") as storage:
        storage.log({"n": 9})
    result = CliRunner().invoke(steptally, ["pull", mirrored, str(target)])
    assert result.exit_code == 1 and "holds another run" in result.output
    assert open_run(target).series("n", reduce="auto") == ([0], [9])


def test_a_fork_is_told_that_it_cannot_read(mirrored, script):
    out, _ = script(f"""
        import os, steptally
        steptally.open_run({mirrored!r})
        if os.fork():
            os.wait()
        else:
            try:
                steptally.open_run({mirrored!r})
            except steptally.ReadError as error:
                print(error)
    """).finish()
    assert '"spawn"' in out


def test_mirror_format_1_opens(bucket, url, run):
    shutil.copytree(TESTS / "fixtures/mirror-1", bucket)
    assert open_run(url).series("n")[1] == [0, 1, 2]
    with EventStorage(run, mirror=url) as storage:
        storage.log({"n": 3})
    assert [row["n"] for row in logged(run) if "n" in row] == [0, 1, 2, 3]
    assert len(list(Path(run, "frames").iterdir())) == 1
    assert open_run(url).series("n")[1] == [0, 1, 2, 3]


@pytest.mark.parametrize("arguments", ["report -o", "plot -k n -o", "export --to csv -o", "pull"])
def test_a_url_is_refused_as_a_commands_output(mirrored, arguments):
    name, *options = arguments.split()
    result = CliRunner().invoke(steptally, [name, mirrored, *options, f"{mirrored}/out.html"])
    assert result.exit_code == 2 and "not a URL" in result.output


@pytest.mark.parametrize("shard", [None, 0])
def test_a_mirrors_folder_is_not_taken_for_an_empty_run(run, url, bucket, shard):
    with EventStorage(run, mirror=url, shard=shard, writer="thread") as storage:
        storage.log({"n": 0})
    with pytest.raises(ReadError, match=f"Read it as {url}"):
        open_run(bucket)


def test_a_resume_from_an_empty_mirror_names_it(run, url, warned):
    with EventStorage(run, mirror=url) as storage:
        storage.log({"n": 0})
        mark = storage.checkpoint_sync()
    shutil.rmtree(run)
    EventStorage(run, mirror=f"{url}-typo", resume=mark).open().close()
    assert f"The mirror {url}-typo did not have them" in warned[0]
