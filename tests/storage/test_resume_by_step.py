"""What the writer makes of `resume=<step>`: one reading, a refusal, or steps that are missing."""

import io
import json
import random
import shutil
from itertools import pairwise

import numpy as np
import pytest

from steptally import COMPILED, EventStorage, open_run
from steptally.errors import ResumeError
from steptally.formats import file as base
from steptally.rundir import by_step
from steptally.rundir.run import RunDirectory
from steptally.sinks import Jsonl, Span, TensorBoard

from support import contents, counting, json_rows, series, writer_of, writer_paused
from support.user_sinks import Lines


@pytest.fixture
def missing(monkeypatch, warned):
    """Resumes a run on a thread, and returns the steps that the writer found missing."""
    found, open_run_directory = [], RunDirectory.open

    def note(*arguments):
        found.append(open_run_directory(*arguments))
        return found[-1]

    def resume(directory, step, **options):
        EventStorage(directory, resume=step, writer="thread", **options).open().close()
        return found[-1]["missing_steps"]

    monkeypatch.setattr(RunDirectory, "open", note)
    return resume


def log_at(directory, steps, stream=None, **options):
    with EventStorage(directory, **options) as storage:
        for step in steps:
            (storage.stream(stream) if stream else storage).log({"n": step}, step=step)


@pytest.mark.skipif(not COMPILED, reason="the twin looks at blocks that it does not take")
def test_a_resume_reads_each_file_once_and_the_totals_once_more(run, own_writer):
    with EventStorage(run) as storage:
        storage.count("early", 3)
        storage.step()
        storage.log_batch({"n": np.arange(300_000)})
    size = sum(path.stat().st_size for path in run.iterdir() if path.is_file())
    before = writer_of().io_counters().read_chars
    with EventStorage(run, resume=299_990) as storage:
        read = writer_of().io_counters().read_chars - before
        storage.count("early", 1)
    assert read < 1.3 * (size + (run / "history.json").stat().st_size)
    assert open_run(run).series("early/total") == ([0, 299_990], [3, 4])


@pytest.mark.parametrize("block_bytes", [40, 300, 1 << 18])
def test_steps_in_any_order_are_cut_alike_in_blocks_of_any_size(run, monkeypatch, block_bytes):
    monkeypatch.setattr(base, "SCAN_BYTES", block_bytes)
    chance = random.Random(block_bytes)
    steps = [step + chance.choice([0, 0, 0, -1, -40, 30]) for step in range(200)]
    with EventStorage(run) as storage:
        for index, step in enumerate(steps):
            storage.log({"n": index, "text": 'a,"\n' * chance.choice([0, 1, 90])}, step=step)
            storage.stream("side").log({"n": index})
    side = [(row["iter"], row["n"]) for row in json_rows(run / "side") if row["_root_iter"] < 120]
    with EventStorage(run, resume=120, writer="thread") as storage:
        assert storage.stream("side").iter == side[-1][0] + 1
    assert series(run, "n") == [(step, n) for n, step in enumerate(steps) if step < 120]
    assert series(run / "side", "n") == side


def test_another_tools_rows_are_cut_with_ours(run):
    run.mkdir()
    theirs = [{"step": step, "n": step} for step in (0, 9, 1, 10**30)]
    (run / "history.json").write_text("".join(json.dumps(row) + "\n" for row in theirs[:3]))
    log_at(run, [2, 8, 3], sinks=["jsonl"])
    with (run / "history.json").open("a") as file:
        file.write(json.dumps(theirs[3]))  # It lacks only its line end.
    EventStorage(run, sinks=["jsonl"], resume=5).open().close()
    assert [row["n"] for row in json_rows(run)] == [0, 1, 2, 3]


class Doubled(Jsonl):
    @classmethod
    def scan(cls, file):
        return (Span(span.size, 2 * span.step) for span in super().scan(file))


class Stepless(Lines):
    @classmethod
    def scan(cls, file):
        return (Span(span.size) for span in super().scan(file))


def test_a_subclass_with_its_own_scan_is_read_by_that(run):
    log_at(run, range(10), sinks=[Doubled()], writer="thread")
    EventStorage(run, sinks=[Doubled()], writer="thread", resume=12).open().close()
    assert [row["n"] for row in json_rows(run)] == list(range(6))


def test_totals_are_those_of_the_kept_rows_after_a_kill(tmp_path, warned):
    with EventStorage(tmp_path / "live") as storage:
        for step in range(6000):
            storage.count("always", 1)
            storage.count("rarely" if step in (2, 5990) else f"turn{step % 3}", 2)
            storage.step()
        storage.flush_history()
        with writer_paused():
            run = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    with (run / "history.json").open("ab") as file:
        file.write(b'{"iter":6000,"_time":1.0,"always/total":6001,"always/per_second":1')
    with EventStorage(run, resume=5400) as storage:
        for key in ("always", "rarely", "turn1"):
            storage.count(key, 1)
    last = json_rows(run)[-1]
    assert [last[f"{key}/total"] for key in ("always", "rarely", "turn1")] == [5401, 3, 3601]
    assert ["torn record" in text for text in warned] == [True]


@pytest.mark.parametrize("sink", ["jsonl", "csv", "tensorboard"])
@pytest.mark.parametrize("step", [2, 9])
def test_a_step_that_says_nothing_of_a_streams_rows_is_refused(run, sink, step):
    log_at(run, range(10), "train", sinks=[sink])
    before = contents(run)
    with pytest.raises(ResumeError, match=r"'train'.*up to 9.*mark.*root_step=.*resume=True"):
        EventStorage(run, sinks=[sink], resume=step).open()
    assert contents(run) == before


def test_a_refusal_leaves_even_a_torn_tail(run):
    log_at(run, range(10), "train")
    with (run / "train/history.json").open("ab") as file:
        file.write(b'{"iter":10,')
    before = contents(run)
    with pytest.raises(ResumeError):
        EventStorage(run, resume=5).open()
    assert contents(run) == before


@pytest.mark.parametrize(("step", "kept"), [(0, 0), (1, 10), (10, 10)])
def test_a_run_of_streams_starts_over_or_goes_on_at_its_end(run, missing, step, kept):
    log_at(run, range(10), "train")
    assert missing(run, step) is None
    assert series(run / "train", "n") == counting(kept)


@pytest.mark.parametrize("sink", ["jsonl", "csv", "tensorboard"])
@pytest.mark.parametrize(
    ("steps", "resume", "expected"),
    [
        (range(10), 10, None),
        (range(10), 11, [10, 10]),
        (range(10), 20, [10, 19]),
        ([0, 10, 20], 60, None),
        ([0, 10, 20], 61, [21, 60]),
        ([10, 22, 37, 57], 82, None),
        ([0, 2, 4, 1, 3, 3], 6, [5, 5]),
        ([0, 1, 2, 50], 20, None),
        ([4], 6, None),
        ([20, 21], 20, None),
        ([], 20, [0, 19]),
        ([], 1, None),
    ],
)
def test_steps_are_missing_past_the_widest_gap(run, missing, sink, steps, resume, expected):
    if steps:
        log_at(run, steps, sinks=[sink])
    assert missing(run, resume, sinks=[sink]) == expected


@pytest.mark.parametrize(
    ("steps", "resume", "expected"),
    [([0, 130, 150, 420, 500], 770, None), ([0, 130, 150, 420, 500], 771, [501, 770])],
)
def test_a_copy_of_a_live_run_gets_no_more_than_its_widest_gap(
    run, tmp_path, missing, steps, resume, expected
):
    with EventStorage(tmp_path / "live") as storage:
        for step in steps:
            storage.log({"n": step}, step)
        storage.flush_sync()
        with writer_paused():
            shutil.copytree(tmp_path / "live", run)
    assert missing(run, resume) == expected


@pytest.mark.parametrize("end", [19, 25])
def test_a_step_between_the_roots_rows_is_refused_if_rollouts_lie_around_it(run, end):
    with EventStorage(run) as storage:
        for step in range(end):
            storage.stream("rollouts").log({"n": step})
            if step % 10 == 0:
                storage.log({"loss": 1}, step=step)
    with pytest.raises(ResumeError, match=r"'rollouts'.*stood at step 11.*root_step="):
        EventStorage(run, resume=15).open()
    EventStorage(run, resume=11).open().close()
    assert series(run / "rollouts", "n") == counting(11)


def test_a_step_between_the_roots_rows_is_taken_if_the_streams_are_clear(run):
    with EventStorage(run) as storage:
        for step in range(19):
            storage.stream("rollouts").log({"n": step}, root_step=step)
            if step % 10 == 0:
                storage.log({"loss": 1}, step=step)
                storage.stream("eval").log({"n": step}, step=step)
    EventStorage(run, resume=15).open().close()
    assert series(run / "rollouts", "n") == counting(15)
    assert series(run / "eval", "n") == [(0, 0), (10, 10)]


@pytest.mark.parametrize(("resume", "expected"), [(5, None), (21, None), (22, [10, 21])])
def test_streams_show_how_far_a_silent_root_came(run, missing, resume, expected):
    with EventStorage(run) as storage:
        for step in range(12):
            if step % 3 == 0:
                storage.stream("episodes").log_batch({"n": np.arange(50)})
            storage.step()
    assert missing(run, resume) == expected


@pytest.mark.parametrize(("resume", "expected"), [(60, None), (61, [21, 60])])
def test_a_run_of_streams_is_judged_by_their_own_steps(run, missing, resume, expected):
    log_at(run, [0, 10, 20], "train")
    assert missing(run, resume) == expected


def test_internal_streams_are_no_rows(run, missing):
    with EventStorage(run, start_iter=19) as storage:
        storage.summary["best"] = 1
    assert missing(run, 20) == [0, 19]


def test_no_step_is_missing_where_the_sink_cannot_tell_or_the_resume_is_not_by_step(run, missing):
    log_at(run, range(3), sinks=[Stepless("lines")], writer="thread")
    assert missing(run, 20, sinks=[Stepless("lines")]) is None
    assert missing(run.with_name("new"), None) is None


@pytest.mark.parametrize(("resume", "expected"), [(10, None), (12, [10, 11])])
def test_another_tools_events_count_as_rows(run, missing, resume, expected):
    run.mkdir()
    rows = [{"iter": step, "_time": 1.0, "n": step} for step in range(10)]
    (run / "events.out.tfevents.1.host").write_bytes(TensorBoard().encode(rows))
    assert missing(run, resume) == expected


def test_a_gap_is_found_among_blocks_that_overlap():
    chance = random.Random(0)
    for _ in range(500):
        blocks = [chance.choices(range(40), k=chance.randrange(8)) for _ in range(4)]
        steps, width = sorted({step for block in blocks for step in block}), chance.randint(2, 12)
        expected = any(later - step >= width for step, later in pairwise(steps))
        assert by_step._has_gap(blocks, width) == expected


@pytest.mark.parametrize("deleted", ["history.json", "progress.csv", "*tfevents*", "side"])
def test_a_mark_is_refused_once_a_file_with_its_rows_is_deleted(run, deleted):
    with EventStorage(run) as storage:
        storage.stream("side").log({"n": 0})
        storage.log({"n": 0})
        mark = storage.checkpoint_sync()
        storage.log({"n": 1})
    (path,) = run.glob(deleted)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(run)
    with pytest.raises(ValueError, match=r"no longer holds.*deleted"):
        EventStorage(run, resume=mark).open()
    assert contents(run) == before


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("deleted", ["progress.csv", "*tfevents*"])
def test_a_mark_is_good_if_the_file_was_deleted_before_it(run, warned, deleted, is_written):
    log_at(run, [0])
    with EventStorage(run) as storage:
        if is_written:
            storage.log({"n": 1})
            storage.flush_history()
        for path in run.glob(deleted):
            path.unlink()
        mark = storage.checkpoint_sync()
    EventStorage(run, resume=mark).open().close()
    assert len(json_rows(run)) == 1 + is_written


@pytest.mark.parametrize("older", [[], [0]], ids=["the only one", "the newest"])
def test_a_deleted_event_file_of_a_faster_clock_shields_no_later_one(run, warned, older):
    log_at(run, older)
    for path in [] if older else run.glob("*tfevents*"):
        path.unlink()
    log_at(run, [1])
    ahead = max(run.glob("*tfevents*")).rename(run / "events.out.tfevents.9000000000.steptally")
    with EventStorage(run, sinks=["jsonl"]) as storage:
        ahead.unlink()
        mark = storage.checkpoint_sync()
    log_at(run, [2])
    EventStorage(run, resume=mark).open().close()
    files = [path.read_bytes() for path in run.glob("*tfevents*")]
    steps = [span.step for data in files for span in TensorBoard.scan(io.BytesIO(data))]
    assert [step for step in steps if step is not None] == older


def test_a_mark_is_good_if_the_deleted_file_had_no_rows(run):
    with EventStorage(run) as storage:
        mark = storage.checkpoint_sync()
        storage.log({"n": 0})
    (path,) = run.glob("*tfevents*")
    path.unlink()
    EventStorage(run, resume=mark).open().close()
    assert json_rows(run) == []
