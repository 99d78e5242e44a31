"""Uploads, the barrier, restores and fencing, with real writers and real buckets."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from steptally import EventStorage, WriteError, open_run
from steptally.cli import steptally
from steptally.mirror.bucket import Bucket
from steptally.mirror.restore import pull
from steptally.mirror.snapshot import DATA
from steptally.reading.addresses import path_to_read
from steptally.reading.status import read_status

from support import csv_rows, kill, logged, wait_until, writer_of, writer_paused
from support.buckets import SECRET, TOKEN

SINKS = ["jsonl", "jsonl.zst", "csv", "tensorboard"]
LOCAL_ONLY = ("owner.lock", "writer.lock", "mirror.json", "mirror-rewind.json")


def files(top):
    paths = (path for path in top.rglob("*") if path.is_file() and path.name not in LOCAL_ONLY)
    return {path.relative_to(top).as_posix(): path.read_bytes() for path in paths}


def log(storage, count):
    for _ in range(count):
        storage.log({"n": storage.iter})


def numbers(path):
    return [row["n"] for row in open_run(path).rows() if "n" in row]


def test_a_lost_disk_costs_nothing_that_a_checkpoint_covered(run, any_url, tmp_path):
    options = {"mirror": any_url, "sinks": SINKS, "config": {"lr": 1}}
    with EventStorage(run, **options) as storage:
        log(storage, 3)
        storage.put_image("frames", np.zeros((2, 2), np.uint8))
        storage.put_artifact("model", ".txt", lambda path: Path(path).write_text("weights"))
        storage.stream("eval/rollouts").log({"text": "a\nb"})
        storage.summary["best"] = 1
        storage.log({"n": 3, "late": 1.0})
        mark = storage.checkpoint_sync()
        with writer_paused():
            shutil.copytree(run, copy := tmp_path / "copy")
        assert [*open_run(any_url).rows()] == [*open_run(copy).rows()]
        assert open_run(any_url).status == "running"
        storage.log({"n": -1, "later": 1})
        (run / "users-own.pt").write_text("not the run's")
    expected = files(run)
    del expected["users-own.pt"]
    shutil.rmtree(run)
    assert pull(any_url, tmp_path / "pulled", "", lambda *_: None, pytest.fail)
    assert files(tmp_path / "pulled") == expected

    with EventStorage(run, resume=mark, **options) as storage:
        assert storage.summary == {"best": 1}
        log(storage, 2)
    for found in (open_run(run), open_run(any_url)):
        assert found.series("n")[1] == [0, 1, 2, 3, 4, 5]
        assert (found.status, len(found.attempts), found.config) == ("finished", 2, {"lr": 1})
    assert (run / "model/step_3.txt").read_text() == "weights"


def test_rows_go_up_each_period_and_an_idle_run_makes_two_requests_in_one(run, s3):
    options = {"mirror": s3.url, "mirror_period": 0.05, "provenance": False}
    with EventStorage(run, flush_period=0.01, **options) as storage:
        log(storage, 3)
        wait_until(lambda: heads(s3) > 3)  # A claim is two puts, and then come the uploads.
        wait_until(lambda: numbers(s3.url) == [0, 1, 2])
        storage.checkpoint_sync()
        storage.checkpoint_sync()  # The first one's tidying is over.
        s3.requests.clear()
        wait_until(lambda: heads(s3) >= 8)
        requests = [(method, path) for method, path, _ in s3.requests]
    assert not any("/data/" in path for _, path in requests)
    assert len(requests) <= 2 * sum(method == "PUT" for method, _ in requests) + 1


def heads(s3):
    return sum(method == "PUT" and "/heads/" in path for method, path, _ in s3.requests)


def test_the_later_open_wins_and_the_earlier_writer_changes_nothing(tmp_path, url, bucket, warned):
    first = EventStorage(tmp_path / "a", mirror=url).open()
    log(first, 2)
    mark = first.checkpoint_sync()
    with EventStorage(tmp_path / "b", mirror=url, resume=mark) as second:
        for _ in range(5):
            log(second, 1)
            second.checkpoint_sync()
    before = files(bucket)
    first.log({"n": -1})
    for call in (first.checkpoint_sync, first.close):
        with pytest.raises(WriteError, match="taken over by a later open"):
            call()
    assert files(bucket) == before
    assert numbers(tmp_path / "a") == [0, 1, -1]

    EventStorage(tmp_path / "a", mirror=url).open().close()  # The job returns to that machine.
    assert numbers(tmp_path / "a") == numbers(url) == list(range(7))
    assert logged(tmp_path / "a/.steptally/superseded/0001")[-1]["n"] == -1
    assert "were moved to" in warned[-1]


def test_what_is_refused_changes_nothing_and_fences_nobody(tmp_path, url, bucket):
    with EventStorage(tmp_path / "other") as other:
        log(other, 1)
        others_mark = other.checkpoint_sync()
    before = files(tmp_path / "other")
    with EventStorage(tmp_path / "a", mirror=url, config={"lr": 1}) as storage:
        log(storage, 2)
        storage.checkpoint_sync()
        with pytest.raises(ValueError, match="holds another run"):
            EventStorage(tmp_path / "other", mirror=url).open()
        with pytest.raises(ValueError, match="mark of another run"):
            EventStorage(tmp_path / "b", mirror=url, resume=others_mark).open()
        with pytest.raises(ValueError, match="another config"):
            EventStorage(tmp_path / "c", mirror=url, config={"lr": 2}).open()
        log(storage, 1)
    assert files(tmp_path / "other") == before
    assert numbers(url) == [0, 1, 2]


def test_a_bucket_that_is_away_holds_up_only_checkpoints_and_the_close(run, s3, warned):
    storage = EventStorage(run, mirror=s3.url, stall_timeout=120).open()
    storage.checkpoint_sync()
    s3.is_answering.clear()
    for _ in range(3):
        log(storage, 1)
        storage.flush_sync()
    s3.refusal = "503 Slow Down", "SlowDown"
    s3.is_answering.set()
    checkpoint = storage._open_run.start_checkpoint()[1]
    trouble = wait_until(lambda: read_status(run).mirror["trouble"])
    assert "SlowDown" in trouble and not checkpoint.is_done
    shown = CliRunner().invoke(steptally, ["status", str(run)]).stdout
    assert re.search(r"mirror \d+ s behind: s3://", shown)
    s3.refusal = None
    checkpoint.result()
    assert numbers(s3.url) == [0, 1, 2]
    storage.close()
    assert read_status(run).mirror == {
        "url": s3.url,
        "period": 30,
        "seconds_behind": 0,
        "trouble": None,
    }
    assert read_status(path_to_read(s3.url)).mirror["seconds_behind"] == 0


@pytest.mark.slow
def test_a_close_that_cannot_upload_says_so_and_the_next_open_finishes_it(run, s3, warned):
    EventStorage(run, mirror=s3.url).open().close()  # The writer has now loaded all it needs.
    storage = EventStorage(run, mirror=s3.url, stall_timeout=4).open()
    log(storage, 2)
    s3.refusal = "403 Forbidden", "SignatureDoesNotMatch"
    said = []
    for call in (storage.checkpoint_sync, storage.close):
        with pytest.raises(WriteError, match=r"SignatureDoesNotMatch.*Every row is in") as error:
            call()
        said.append(str(error.value))
    with pytest.raises(WriteError, match=r"SignatureDoesNotMatch.*was not opened") as error:
        EventStorage(run, mirror=s3.url).open()
    texts = [*said, str(error.value), *warned, *map(Path.read_text, run.glob(".steptally/*"))]
    assert not [text for text in texts if SECRET in text or TOKEN in text]
    s3.refusal = None
    EventStorage(run, mirror=s3.url).open().close()
    assert numbers(s3.url) == [0, 1]


def test_a_wrong_bucket_is_named_at_the_open(run, s3):
    with pytest.raises(WriteError, match=r"s3://no-such-bucket/a: .*NoSuchBucket"):
        EventStorage(run, mirror="s3://no-such-bucket/a").open()


def test_a_missing_extra_is_named_at_the_open(script, url):
    out, _ = script(f"""
        import sys
        sys.modules["obstore"] = None
        from steptally import EventStorage, WriteError
        try:
            EventStorage("run", mirror={url!r}, writer="thread").open()
        except WriteError as error:
            print(error)
    """).finish()
    assert 'pip install ".[mirror]"' in out


def test_a_directory_that_is_deleted_while_open_does_not_empty_its_mirror(run, url, warned):
    storage = EventStorage(run, mirror=url).open()
    log(storage, 3)
    storage.checkpoint_sync()
    with writer_paused():
        shutil.rmtree(run)
    log(storage, 1)
    for call in (storage.checkpoint_sync, storage.close):
        with pytest.raises(WriteError, match="keeps what it has"):
            call()
    with EventStorage(run, mirror=url) as storage:
        log(storage, 1)
    assert numbers(url) == [0, 1, 2, 3]


def test_a_log_that_is_cut_while_open_does_not_cut_its_mirror(run, url, warned):
    storage = EventStorage(run, mirror=url).open()
    log(storage, 3)
    storage.checkpoint_sync()
    (run / "history.json").write_bytes(b"")
    log(storage, 9)
    with pytest.raises(WriteError, match="keeps what it has"):
        storage.close()
    assert "keeps what it has" in read_status(run).mirror["trouble"]
    EventStorage(run, mirror=url).open().close()
    assert numbers(run) == numbers(url) == [0, 1, 2]


@pytest.mark.parametrize("uploader", ["the writer", "a restarted writer", "the next open"])
@pytest.mark.parametrize("is_rewound", [False, True])
@pytest.mark.parametrize("lost", ["history.json", "eval/history.json", "eval", "frames"])
def test_what_is_lost_before_the_first_upload_stays_in_the_mirror(
    run, s3, warned, own_writer, tmp_path, lost, is_rewound, uploader
):
    with EventStorage(run, mirror=s3.url) as storage:
        storage.put_image("frames", np.zeros((2, 2), np.uint8))
        storage.stream("eval").log({"n": 7})
        log(storage, 3)
        mark = storage.checkpoint_sync()
        if is_rewound:
            storage.log({"n": -1})
            storage.stream("eval").log({"n": -1})
    [image] = (run / "frames").iterdir()

    s3.refusal, s3.refuses_only = ("403 Forbidden", "AccessDenied"), ("PUT", f"/{DATA}/")
    storage = EventStorage(run, mirror=s3.url, resume=mark).open()
    with writer_paused():
        shutil.rmtree(run / lost) if (run / lost).is_dir() else (run / lost).write_bytes(b"")
    if uploader == "a restarted writer":
        kill(writer_of())
    log(storage, 9)  # The log grows past its old end.
    storage.flush_sync()
    storages = [storage]
    if uploader == "the next open":  # In a copy, since a close would wait for the bucket.
        with writer_paused():
            shutil.copytree(run, copy := tmp_path / "copy")
        storages.append(EventStorage(copy, mirror=s3.url, resume=True).open())
    s3.refusal = None
    for each in storages:
        with suppress(WriteError):
            each.close()

    pulled = tmp_path / "pulled"
    assert pull(s3.url, pulled, "", lambda *_: None, pytest.fail)
    assert (pulled / "frames" / image.name).exists()
    found = [[row["n"] for row in logged(pulled / name) if "n" in row] for name in ("", "eval")]
    before = [[0, 1, 2, -1], [7, -1]] if is_rewound else [[0, 1, 2], [7]]
    rewound, complete = [[0, 1, 2], [7]], [list(range(12)), [7]]
    # An upload that had read the files before the loss may still land.
    assert found in ([complete] if lost == "frames" else [before, rewound, complete])


@pytest.mark.parametrize("names", [("best", "best/weights"), ("best/weights", "best")])
def test_a_file_and_a_folder_can_take_each_others_place(script, tmp_path, url, monkeypatch, names):
    monkeypatch.setenv("STEPTALLY_MIRROR", url)
    code = """
        import pathlib, shutil, sys
        from steptally.integrations import wandb

        for name in sys.argv[1:]:
            with wandb.init(project="p", name="n", id="one", resume="allow") as run:
                best, saved = pathlib.Path(run.dir, "best"), pathlib.Path(run.dir, name)
                shutil.rmtree(best) if best.is_dir() else best.unlink(missing_ok=True)
                saved.parent.mkdir(exist_ok=True)
                saved.write_text(name)
    """
    script(code, *names).finish()
    mirror, pulled = f"{url}{tmp_path}/runs/p/n", tmp_path / "pulled"
    assert pull(mirror, pulled, "", lambda *_: None, pytest.fail)
    assert files(pulled / "files") == {names[1]: names[1].encode()}


@pytest.mark.parametrize("record", ["attempts.jsonl", "alerts.jsonl"])
def test_a_half_deleted_directory_leaves_the_mirror_its_earlier_records(run, url, warned, record):
    for key in ("first", "second"):
        with pytest.raises(ArithmeticError), EventStorage(run, mirror=url) as storage:
            storage.checkpoint_sync()
            if key == "second":  # As `rm -r` does, just when the job dies.
                (run / ".steptally" / record).unlink()
            storage.log_batch({key: [1.0, np.nan]})
            raise ArithmeticError(key)
    mirrored = open_run(url)
    assert mirrored.attempts[0]["error"]["message"] == "first"
    assert "first became NaN" in [alert["title"] for alert in mirrored.alerts]
    assert any("keeps what it has" in text for text in warned)


def test_uploads_beside_rewrites_of_the_csv_are_whole(run, url, tmp_path):
    with EventStorage(run, flush_period=0.001, mirror=url, mirror_period=0.001) as storage:
        for step in range(40):
            storage.log({"n": step, f"late{step}": 1.0})
            storage.checkpoint_sync() if step % 8 == 0 else storage.flush_sync(durable=False)
            if step % 4 == 0:
                pull(url, tmp_path / "pulled", "", lambda *_: None, lambda _: None)
                found = [row["n"] for row in csv_rows(tmp_path / "pulled")]
                assert found == list(map(str, range(len(found))))
                assert len(found) > step - step % 8


def test_a_large_artifact_goes_up_in_several_packs_and_comes_back(run, any_url):
    content = np.random.default_rng(0).bytes(9 << 20)

    def save(path):
        Path(path).mkdir()
        Path(path, "weights").write_bytes(content)
        Path(path, "empty").touch()

    with EventStorage(run, mirror=any_url) as storage:
        storage.put_artifact("model", "", save)
        mark = storage.checkpoint_sync()
        assert len(Bucket(any_url).list(DATA)[0]) >= 3
    shutil.rmtree(run)
    EventStorage(run, mirror=any_url, resume=mark).open().close()
    assert files(run / "model/step_0") == {"weights": content, "empty": b""}


def test_a_store_that_ignores_conditions_is_refused(run, s3, monkeypatch):
    monkeypatch.setattr(s3, "ignores_conditions", True)
    with pytest.raises(WriteError, match="ignores the condition"):
        EventStorage(run, mirror=s3.url).open()


def test_a_restarted_writer_goes_on_with_the_mirror(run, url, own_writer):
    with EventStorage(run, mirror=url) as storage:
        log(storage, 2)
        storage.checkpoint_sync()
        for child in psutil.Process().children():
            if child.status() != "zombie" and "steptally writer" in " ".join(child.cmdline()):
                os.kill(child.pid, signal.SIGKILL)
        log(storage, 2)
        storage.checkpoint_sync()
        assert numbers(url) == [0, 1, 2, 3]


def test_a_thread_writer_uploads_at_exit(script, url):
    script(f"""
        from steptally import EventStorage
        EventStorage("run", mirror={url!r}, writer="thread").open().log({{"n": 0}})
    """).finish()
    assert numbers(url) == [0]


def test_many_uploads_leave_few_objects_and_strangers_alone(run, url, bucket):
    strangers = [bucket / "notes.txt", bucket / DATA / "notes.txt"]
    for path in strangers:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    with EventStorage(run, mirror=url) as storage:
        for _ in range(70):
            log(storage, 10)
            storage.put_image("frames", np.zeros((1, 1), np.uint8))
            storage.checkpoint_sync()
    assert len(files(bucket)) < 30
    assert [path.read_text() for path in strangers] == ["mine"] * 2
    expected = files(run)
    shutil.rmtree(run)
    EventStorage(run, mirror=url).open().close()
    assert {k: v for k, v in expected.items() if k[0] != "."}.items() <= files(run).items()


def test_shards_and_nested_storages_have_mirrors_of_their_own(tmp_path, url, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (1, 0):
        monkeypatch.setenv("RANK", str(rank))
        with EventStorage(tmp_path / f"machine{rank}", mirror=url, shard="auto") as storage:
            log(storage, 4)
            with EventStorage("eval") as nested:
                log(nested, 1)
    assert sorted(numbers(url)) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert numbers(f"{url}/rank1/eval_4") == [0]
    monkeypatch.setenv("WORLD_SIZE", "1")  # The job goes on with one rank, on a third machine.
    EventStorage(tmp_path / "third", mirror=url, shard="auto", resume=2).open().close()
    assert sorted(numbers(url)) == [0, 0, 1, 1]


def test_the_variable_gives_each_directory_its_own_prefix(tmp_path, url, monkeypatch):
    monkeypatch.setenv("STEPTALLY_MIRROR", url)
    for count, project in enumerate("ab", 1):
        (tmp_path / project).mkdir()
        monkeypatch.chdir(tmp_path / project)
        with EventStorage("runs") as storage:
            log(storage, count)
    assert [numbers(f"{url}{tmp_path}/{project}/runs") for project in "ab"] == [[0], [0, 1]]


def test_a_url_can_be_the_output_dir(any_url):
    for _ in range(2):
        with EventStorage(f"{any_url}/a run #1") as storage:
            log(storage, 2)
        shutil.rmtree(storage.output_dir)
    assert numbers(f"{any_url}/a run #1") == [0, 1, 2, 3]
    assert Bucket(any_url).list() == ([], ["a run #1"])


@pytest.mark.slow
def test_the_wandb_layer_finds_its_run_in_the_bucket(script, tmp_path, url, monkeypatch):
    monkeypatch.setenv("STEPTALLY_MIRROR", url)
    out, _ = script("""
        import json, pathlib, shutil, sys
        from steptally.integrations import wandb

        for run_id, resume in (("one", None), ("two", None), ("one", "must")):
            with wandb.init(project="p", name="same", id=run_id, resume=resume) as run:
                saved = pathlib.Path(run.dir, "model.txt")
                print(json.dumps([run.step, saved.exists(), saved.parents[1].name]))
                saved.write_text("weights")
                run.log({"n": run.step})
            shutil.rmtree("runs")
        assert "obstore" not in sys.modules
    """).finish()
    found = list(map(json.loads, out.splitlines()))
    assert found == [[0, False, "same"], [0, False, "same-2"], [1, True, "same"]]
    assert numbers(f"{url}{tmp_path}/runs/p/same") == [0, 1]


@pytest.mark.slow
def test_an_adapter_follows_its_trainer_on_a_new_machine(run, url, warned):
    from steptally.integrations._lease import Lease

    for first_step, last_step, lr in ((0, 4, 1), (2, 5, 1), (0, 2, 2), (2, 3, 2)):
        lease = Lease(run, {"mirror": f"{url}/run", "config": {"lr": lr}})
        lease.follow(lambda row: True, first_step)
        for step in range(first_step, last_step):
            lease.storage.log({"n": step}, step)
        lease.close()
        for directory in run.parent.glob("run*"):
            shutil.rmtree(directory)
    assert (numbers(f"{url}/run"), numbers(f"{url}/run-2")) == ([0, 1, 2, 3, 4], [0, 1, 2])


@pytest.mark.slow
def test_the_example_loses_its_disk_twice_and_ends_with_one_history(tmp_path):
    example = Path(__file__).parents[2] / "examples/lost_disk.py"
    out = subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True)
    assert out.count("lost") == 2
    found = open_run(out.split()[-1])
    assert [row["iter"] for row in found.rows()] == list(range(30))
    assert (found.status, len(found.attempts)) == ("finished", 3)


@pytest.mark.parametrize("status", ["409 Conflict", "412 Precondition Failed"])
def test_either_of_azures_refusals_means_that_the_object_exists(s3, monkeypatch, status):
    from obstore.store import AzureStore

    store = AzureStore(
        "container",
        endpoint=s3.environment["AWS_ENDPOINT_URL"],
        account_name="dummy",
        account_key="ZHVtbXk=",
        client_options={"allow_http": True},
    )
    monkeypatch.setattr("steptally.mirror.bucket._connect", lambda *_: store)
    s3.refusal = status, "BlobAlreadyExists"
    assert not Bucket("az://container/a").create("head", b"x")


@pytest.mark.parametrize("first", ["step_0", "step_0/old"])
def test_an_artifact_that_is_made_again_keeps_nothing_of_the_abandoned_one(run, url, first):
    for name in (first, "step_0/new"):

        def save(path, name=name):
            (file := Path(f"{path}{name.removeprefix('step_0')}")).parent.mkdir(exist_ok=True)
            file.write_text(name)

        with EventStorage(run, mirror=url, resume=0) as storage:
            storage.checkpoint_sync()  # The open's own upload is over.
            storage.put_artifact("model", "", save)
        shutil.rmtree(run)
    EventStorage(run, mirror=url).open().close()
    assert files(run / "model") == {"step_0/new": b"step_0/new"}
    assert list(files(run / ".steptally/replaced").values()) == [first.encode()]
