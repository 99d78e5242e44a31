"""What people and other programs do to a live run's directory, on a real disk."""

import errno
import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from steptally import EventStorage, StorageBusyError, WriteError, open_run
from steptally.formats.csv import file as csv_file
from steptally.sinks import Csv, Span
from steptally.util import disk as seam

from support import (
    contents,
    counting,
    csv_rows,
    json_rows,
    kill,
    series,
    series_by_format,
    wait_until,
    writer_of,
    writer_paused,
)
from support.user_sinks import Rounding


def log(storage, count=1, **more):
    for _ in range(count):
        storage.stream("side").log({"n": storage.iter})
        storage.log({"n": storage.iter, **more})
    storage.flush_history()


def another_run(path):
    with EventStorage(path) as other:
        log(other, 3, theirs=500)
    return contents(path)


def save(path):
    Path(path).write_text("saved")


@pytest.mark.parametrize("writer", ["process", "thread"])
def test_a_moved_run_goes_on_whole_and_harms_no_other(run, tmp_path, own_writer, writer):
    moved = tmp_path / "moved"
    with EventStorage(run, writer=writer) as storage:
        log(storage, 2)
        run.rename(moved)
        before = another_run(run)
        log(storage, late=1)
        if writer == "process":
            kill(writer_of())
        storage.put_image("image", [[0.0]])
        storage.stream("new").log({"n": 0})
        assert storage.put_artifact("model", ".txt", save) == str(moved / "model/step_3.txt")
        log(storage, later=1)
        with EventStorage("nested") as nested:
            assert nested.output_dir == moved / "nested_4"
        mark = storage.checkpoint_sync()
        log(storage)
    assert contents(run) == before
    EventStorage(moved, resume=mark).open().close()
    assert series(moved, "n") == series(moved / "side", "n") == counting(4)
    assert series(moved / "new", "n") == counting(1)
    assert len(list(moved.glob("image/*.png"))) == 1


@pytest.mark.parametrize("deleted", ["..", ".", ".steptally"])
def test_a_deleted_directory_is_made_again(tmp_path, own_writer, warned, deleted):
    run = tmp_path / "runs/one"
    with EventStorage(run, config={"lr": 1}) as storage:
        log(storage, 2)
        with writer_paused():
            shutil.rmtree((run / deleted).resolve())
        log(storage)
        wait_until(lambda: storage._open_run._client.claim._lock.file.stat().st_nlink)
        with pytest.raises(StorageBusyError):
            EventStorage(run).open()
        run = run.rename(tmp_path / "moved")
        kill(writer_of())
        log(storage, late=1)
    expected = counting(4)[0 if deleted == ".steptally" else 2 :]
    assert series(run, "n") == expected
    assert [row["n"] for row in json_rows(run / "side")] == [n for n, _ in expected]
    assert (open_run(run).config, open_run(run).streams) == ({"lr": 1}, ["side"])
    assert any("has been made again" in text for text in warned)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("taken", [".", "side"])
def test_a_path_that_another_run_has_taken_is_an_error(run, own_writer, warned, taken, restarts):
    with EventStorage(run) as storage:
        log(storage)
        with writer_paused():
            shutil.rmtree(path := run / taken)
        before = another_run(path)
        if restarts:
            kill(writer_of())
        for _ in range(2):
            with pytest.raises(WriteError, match=r"another run has.*rows.*unwritten"):
                log(storage, late=1)
        with pytest.raises(WriteError, match="Another run has"):
            storage.stream("side").put_artifact("model", ".txt", save)
        assert contents(path) == before
        path.rename(run.parent / "out of the way")
    assert [row["n"] for row in json_rows(run / "side")] == [1, 2]


def test_a_deleted_run_with_nothing_more_to_write_stays_deleted(run, warned):
    with EventStorage(run) as storage:
        log(storage)
        with writer_paused():
            shutil.rmtree(run)
    assert not run.exists()
    assert any("history.json was deleted" in text for text in warned)


@pytest.mark.parametrize("edit", [b"", b"keep a copy", b"drop the last line end"])
def test_after_an_editor_saves_the_files_later_rows_go_there(run, warned, edit):
    with EventStorage(run) as storage:
        log(storage, 2)
        for path in [run / "history.json", run / "progress.csv", *run.glob("events*")]:
            data = path.read_bytes()
            if edit == b"keep a copy":
                path.rename(run.parent / path.name)
            is_trimmed = edit.startswith(b"drop") and "events" not in path.name
            (run / "saving").write_bytes(data.rstrip(b"\r\n") if is_trimmed else data)
            (run / "saving").replace(path)
        log(storage, 2, late=1)
    assert series(run, "n") == counting(4)
    assert len(warned) == 3


@pytest.mark.parametrize("cut_bytes", [3, 7])
def test_a_copy_that_was_cut_in_its_last_cell_gives_no_wrong_number(run, warned, cut_bytes):
    with EventStorage(run, sinks=["csv"]) as storage:
        storage.log({"n": 12345})
        storage.flush_history()
        (run / "saving").write_bytes((run / "progress.csv").read_bytes()[:-cut_bytes])
        (run / "saving").replace(run / "progress.csv")
        storage.log({"n": 6})
    assert [row["n"] for row in csv_rows(run)] == ["6"]
    assert any("torn record" in text for text in warned)


@pytest.mark.parametrize("make", [os.symlink, os.link, lambda _, path: path.write_text("notes\n")])
def test_a_file_that_is_not_ours_is_left_as_it_is(run, tmp_path, warned, make):
    another_run(other := tmp_path / "other")
    with EventStorage(run) as storage:
        log(storage)
        (path := run / "history.json").unlink()
        make(other / "history.json", path)
        before = path.read_bytes()
        log(storage)
    assert path.read_bytes() == before
    assert [row["n"] for row in json_rows(run, "history.1.json")] == [1]


@pytest.mark.parametrize("when", ["between rows", "before the close", "before its first row"])
def test_after_a_cut_in_mid_row_later_rows_are_whole(run, warned, when):
    def cut():
        for path in filter(Path.is_file, (run / "side").iterdir()):
            os.truncate(path, path.stat().st_size - 3)

    with EventStorage(run) as storage:
        log(storage, 2)
        if when != "before its first row":
            cut()
        if when == "between rows":
            log(storage)
    with EventStorage(run) as storage:
        if when == "before its first row":
            cut()
        log(storage, 4 - storage.iter)
    for points in series_by_format(run / "side", "n").values():
        assert [n for _, n in points] == [0, 2, 3]


def test_a_live_runs_stream_cannot_be_opened_by_itself(run):
    with EventStorage(run) as storage:
        log(storage)
        with pytest.raises(StorageBusyError):
            EventStorage(run / "side").open()
    with EventStorage(run / "side"), pytest.raises(StorageBusyError):
        EventStorage(run).open()


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["process", "thread"])
def test_more_streams_than_descriptors(script, run, writer):
    script(f"""
        import resource
        from steptally import EventStorage

        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        for n in range(2):
            with EventStorage("run", writer={writer!r}) as storage:
                for late in range(2):
                    for name in range(60):
                        storage.stream(f"s{{name}}").log({{"n": 2 * n + late, f"k{{late}}": 1}})
                    storage.checkpoint_sync()
                with EventStorage("./other") as other:
                    other.log({{"n": n}})
    """).finish()
    assert [series(run / f"s{name}", "n") for name in range(60)] == [counting(4)] * 60
    assert series(run.parent / "other", "n") == counting(2)


@pytest.mark.parametrize(
    "address",
    [
        "hdfs://b/k",
        Path("s3://b/k"),
        "GS:/b",
        " gs:/b",
        Path("abfss://c@a/k").absolute(),
        "my+fs:\\b",
    ],
    ids=range(6),
)
def test_a_buckets_address_is_refused(address):
    with pytest.raises(ValueError, match="is a URL"):
        EventStorage(address)
    assert EventStorage("runs/2026-01-01T10:00:00/lr:3/s3:x").output_dir
    assert EventStorage("hf:llama-3").output_dir


def test_no_temporary_file_has_a_name_while_it_is_written(run, disk):
    with EventStorage(run, config={"a": 1}) as storage:
        disk.set("count", operations=["write", "fsync"])
        for n in range(3):
            storage.put_image("image", [[0.0]])
            log(storage, **{f"late{n}": 1})
    assert [path for _, path, _ in disk.calls() if path.endswith(".tmp")] == [] != disk.calls()


def test_a_resume_from_a_mark_reads_only_what_it_rewinds(run, own_writer):
    with EventStorage(run) as storage:
        storage.log_batch({"n": np.arange(200_000)})
        storage.count("frames", 5)
        storage.step()
        mark = json.loads(json.dumps(storage.checkpoint_sync()))
        storage.log({"n": -1})
    before = writer_of().io_counters().read_chars
    with EventStorage(run, resume=mark) as storage:
        assert (
            writer_of().io_counters().read_chars - before
            < (run / "history.json").stat().st_size / 4
        )
        storage.count("frames", 1)
    with EventStorage(run) as storage:
        assert storage.iter == 200_002
    assert open_run(run).series("frames/total")[1] == [5, 6]


def test_totals_are_found_beside_any_text(run):
    text = '"x/total":9,"x/per_second"' + '\\"' * 50_000
    for _ in range(2):
        with EventStorage(run, resume=1 if run.exists() else None, stall_timeout=20) as storage:
            for _ in range(2):
                storage.count("x", 5)
                storage.log({"text": text, "nested": {"x/total": 7, "x/per_second": 1}})
    assert [row["x/total"] for row in json_rows(run)] == [5, 10, 15]


@pytest.mark.slow
def test_late_keys_cost_a_bounded_multiple_and_all_get_columns(run, own_writer):
    with EventStorage(run, sinks=["csv"]) as storage:
        for task in range(120):
            storage.log_batch({"loss": np.arange(100.0)})
            storage.log({f"task{task}": task})
            storage.flush_history()
            if task == 100:
                assert "_extra" in (run / "progress.csv").read_text().partition("\n")[0]
                assert open_run(run).series("task100")[1] == [100]
    assert writer_of().io_counters().write_chars < 10 * (run / "progress.csv").stat().st_size
    assert list(csv_rows(run)[0])[3:] == [f"task{task}" for task in range(120)]


@pytest.mark.timeout(30)
@pytest.mark.parametrize("size", [0, 5])
def test_a_csv_with_held_keys_that_loses_its_header_holds_up_no_close(run, monkeypatch, size):
    monkeypatch.setattr(csv_file, "_FREE_BYTES", -(1 << 30))
    with EventStorage(run, writer="thread") as storage:
        for key in "ab":
            storage.log({key: 1})
            storage.flush_sync()
        assert b"_extra" in (run / "progress.csv").read_bytes()
        os.truncate(run / "progress.csv", size)
    assert (open_run(run).status, len(json_rows(run))) == ("finished", 2)


@pytest.mark.parametrize("dialect", ["excel", "unix", "excel-tab"])
def test_held_keys_end_as_the_file_that_one_batch_gives(run, monkeypatch, dialect):
    monkeypatch.setattr(csv_file, "_FREE_BYTES", -(1 << 30))
    values = [1e-7, float("nan"), 2**63, True, None, '=a,"b"\n\t', [1, {"c": float("inf")}], {}]
    sink, marks = Csv(dialect=dialect), []
    with EventStorage(run, sinks=["jsonl", sink], writer="thread") as storage:
        for n, value in enumerate(values * 2):
            storage.log({f'-k"{n % 11}': value, "nested": {f"k{n}": n}})
            marks.append(storage.checkpoint_sync())
        assert b"_extra" in (run / "progress.csv").read_bytes()
    assert (run / "progress.csv").read_bytes() == sink.encode(list(open_run(run).rows()))
    for mark in marks[::-5]:
        EventStorage(run, sinks=[sink], resume=mark).open().close()
        assert len(csv_rows(run, dialect=dialect)) == mark["iter"]


@pytest.mark.slow
@pytest.mark.parametrize("pure", ["", "1"])
def test_narrow_rows_of_a_wide_csv_take_bounded_memory(script, pure):
    code = """
        import numpy as np, psutil
        from steptally import EventStorage

        def peak_mb():
            status = open(f"/proc/{psutil.Process().children()[0].pid}/status").read()
            return int(status.partition("VmHWM:")[2].split()[0]) >> 10

        with EventStorage("run", sinks=["csv"], workers=0, flush_period=1000) as storage:
            before = peak_mb()
            storage.log({f"class{n}": 0.5 for n in range(2000)})
            storage.log_batch({"loss": np.ones(10_000)})
            storage.flush_history()
            print(peak_mb() - before)
    """
    assert int(script(code, env={"STEPTALLY_PURE_PYTHON": pure}).finish()[0]) < 60


@pytest.mark.slow
def test_a_row_that_no_worker_has_the_memory_for_is_set_aside_whole(run, own_writer, warned):
    array = np.random.default_rng(0).integers(0, 255, 40 << 20, np.uint8)
    with EventStorage(run, workers=1) as storage:
        limit = writer_of().memory_info().vms + (350 << 20)
        writer_of().rlimit(psutil.RLIMIT_AS, (limit, limit))
        storage.log({"n": 0})
        storage.log({"rollout": {"frames": array}, "reward": 1.5}, step=0)
        storage.log({"n": 1})
    assert series(run, "n") == counting(2)
    (lines,) = run.glob(".steptally/rejected/*.jsonl")
    (row,) = json_rows(lines.parent, lines.name)
    assert row["reward"] == 1.5 and np.array_equal(np.load(run / row["rollout"]["frames"]), array)
    assert any("set aside" in text for text in warned)


def test_a_csv_subclass_encodes_and_scans(run):
    with EventStorage(run, sinks=[Rounding(dialect="excel-tab")]) as storage:
        storage.log({"a": 0.123})
        storage.flush_history()
        storage.log({"late": 0.456, "a": 1.0})
    rows = csv_rows(run, dialect="excel-tab")
    assert [(row["a"], row["late"]) for row in rows] == [("0.1", ""), ("1.0", "0.5")]
    with (run / "progress.csv").open("rb") as file:
        assert [span.step for span in Csv(dialect="excel-tab").scan(file)] == [None, 0, 1]
    assert list(Csv.scan(io.BytesIO(b"iter,a\n7,1\n8"))) == [Span(7), Span(4, 7)]


def test_macos_gets_a_full_sync_and_windows_waits_for_a_reader(tmp_path, monkeypatch):
    def replace(*arguments, **options):
        calls.append("replace")
        if len(calls) < 4:
            raise PermissionError(errno.EACCES, "Access is denied")
        os.rename(*arguments)

    calls, path = [], seam.Anchor(tmp_path, None).top / "file"
    monkeypatch.setattr(seam.fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(seam.fcntl, "fcntl", lambda fd, command: calls.append(command))
    monkeypatch.setattr(seam, "_UNNAMED", 0)
    with monkeypatch.context() as patch, path.open(create=True) as file:
        patch.setattr(sys, "platform", "darwin")
        file.sync()
        patch.setattr(sys, "platform", "win32")
        patch.setattr(os, "replace", replace)
        path.write_whole([b"new"])
    assert (calls, path.read_bytes()) == ([51, *["replace"] * 3], b"new")


def test_a_link_to_a_live_runs_stream_changes_nothing_there(run, tmp_path, warned):
    with EventStorage(run) as storage:
        log(storage, 3)
        (other := tmp_path / "other").mkdir()
        (other / "baseline").symlink_to(run / "side")
        before = contents(run)
        with EventStorage(other, resume=0, nested=False) as second:
            second.stream("baseline").log({"n": 3})
            with pytest.raises(WriteError, match="still being written"):
                second.flush_history()
            assert contents(run) == before
            (other / "baseline").unlink()


def test_a_resume_from_before_the_held_keys_does_not_rewrite_in_circles(run, disk):
    with EventStorage(run, sinks=["csv"]) as storage:
        storage.log({"n": 0})
    (run / "progress.csv").write_bytes(b'iter,_time,n,_extra\r\n0,1.5,0,"{""k"":1}"\r\n')
    with EventStorage(run, sinks=["csv"], resume=0) as storage:
        disk.set("count", path="progress.csv", operations=["replace"])
        storage.log({"n": 0})
    assert (len(disk.calls()), list(csv_rows(run)[0])) == (1, ["iter", "_time", "n"])


@pytest.mark.parametrize("cell", ["note", '"{""k"":1}"'])
def test_another_tools_column_named_extra_is_kept(run, cell):
    run.mkdir()
    (run / "progress.csv").write_text(f"step,_extra\n0,{cell}\n")
    before = csv_rows(run)[0]
    with EventStorage(run) as storage:
        storage.log({"n": 1})
    old, new = csv_rows(run)
    assert (old["_extra"], new["_extra"], new["n"]) == (before["_extra"], "", "1")


def test_a_restarted_writer_keeps_what_an_editor_added(run, own_writer, warned):
    with EventStorage(run) as storage:
        log(storage)
        (run / "saving").write_bytes((run / "history.json").read_bytes() + b'{"note":1}\n')
        (run / "saving").replace(run / "history.json")
        kill(writer_of())
        log(storage)
    assert [row.get("n") for row in json_rows(run)] == [0, None, 1]


def test_changing_permissions_and_times_disturbs_nothing(run):
    with EventStorage(run) as storage:
        for _ in range(3):
            log(storage)
            with writer_paused():
                for path in run.rglob("*"):
                    path.chmod(0o750)
                    os.utime(path)
    assert series(run, "n") == counting(3)
