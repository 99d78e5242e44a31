"""`checkpoint()` and `resume=`."""

import asyncio
import copy
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from steptally import EventStorage, open_run
from steptally.errors import ResumeError

from support import contents, counting, json_rows, series
from support.user_sinks import Lines, Steps


def log_both(storage, count, value):
    for _ in range(count):
        storage.stream("episodes").log({"v": value})
        storage.stream("episodes").log({"v": value})
        storage.count("frames", 10)
        storage.put_image("image", [[value / 2]])
        storage.log({"v": value})


@pytest.mark.parametrize("by_mark", [True, False])
def test_a_resume_leaves_one_history_and_keeps_the_rest_aside(run, by_mark):
    with EventStorage(run) as storage:
        log_both(storage, 8, 1)
        mark = json.loads(json.dumps(storage.checkpoint_sync()))
        storage.put("late", 'a "column",\r\nthat rewrites the CSV')
        log_both(storage, 2, 1)
        storage.stream("later").log({"v": 1})
    with EventStorage(run) as storage:
        log_both(storage, 2, 1)
    with EventStorage(run, resume=mark if by_mark else 8) as storage:
        assert [storage.iter, *(storage.stream(s).iter for s in ("episodes", "later"))] == [
            8,
            16,
            0,
        ]
        log_both(storage, 7, 2)

    assert series(run, "v") == [(step, 1 + (step >= 8)) for step in range(15)]
    assert series(run / "episodes", "v") == [(step, 1 + (step >= 16)) for step in range(30)]
    assert series(run / "later", "v") == []
    assert series(run, "frames/total") == [(step, 10 * step + 10) for step in range(15)]
    assert open_run(run).series("v") == (list(range(15)), [1] * 8 + [2] * 7)
    aside = run / ".steptally/rewound/0001"
    assert open_run(aside).series("v") == ([8, 9, 10, 11], [1] * 4)
    assert not list(aside.rglob("*tfevents*"))
    for directory in (run, aside):
        named = [directory / row["image"] for row in json_rows(directory) if "image" in row]
        assert sorted(named) == sorted((directory / "image").iterdir())


def test_by_step_keeps_a_late_result_and_by_mark_does_not(tmp_path):
    for name, expected in (("step", [(2, 9)]), ("mark", [])):
        with EventStorage(tmp_path / name) as storage:
            for n in range(10):
                if n == 5:
                    mark = storage.checkpoint_sync()
                storage.log({"n": n})
            storage.log({"eval": 9}, step=2)
        EventStorage(tmp_path / name, resume=5 if name == "step" else mark).open().close()
        assert series(tmp_path / name, "n") == counting(5)
        assert series(tmp_path / name, "eval") == expected


async def test_a_mark_is_exact_while_other_tasks_log(run):
    async def actor():
        while True:
            storage.log({"n": storage.iter})
            await asyncio.sleep(0.0001)

    async with EventStorage(run, flush_period=0.001) as storage:
        task = asyncio.create_task(actor())
        marks = [await storage.checkpoint() for _ in range(5)]
        task.cancel()
    for mark in reversed(marks):
        EventStorage(run, resume=mark).open().close()
        assert series(run, "n") == counting(mark["iter"])


def test_a_mark_of_another_run_is_refused_with_nothing_touched(tmp_path):
    marks = []
    for name in "ab":
        with EventStorage(tmp_path / name) as storage:
            marks.append(storage.checkpoint_sync())
            storage.log({"n": 0})
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="another run"):
        EventStorage(tmp_path / "b", resume=marks[0]).open()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("sink", ["jsonl", "csv", "tensorboard"])
def test_a_mark_from_an_abandoned_branch_is_refused(run, sink):
    with EventStorage(run, sinks=[sink]) as storage:
        early = storage.checkpoint_sync()
        storage.log({"v": 1})
        abandoned = storage.checkpoint_sync()
    with EventStorage(run, sinks=[sink], resume=early) as storage:
        for _ in range(3):
            storage.log({"v": 2})
    before = contents(run)
    with pytest.raises(ValueError, match="no longer holds"):
        EventStorage(run, sinks=[sink], resume=abandoned).open()
    assert contents(run) == before


def test_a_resume_rewinds_formats_that_this_open_does_not_write(run):
    with EventStorage(run, sinks=["jsonl", "csv", "tensorboard", Lines("lines")]) as storage:
        for n in range(4):
            storage.stream("side").log({"n": n})
            storage.log({"n": n})
    EventStorage(run, sinks=["mindspore"], resume=2).open().close()
    assert series(run, "n") == counting(2)
    assert (run / "side/lines").read_text() == "step root keys\n0 0 4\n1 1 4\n"


def test_a_sink_without_scan_resumes_by_mark_only(run):
    sinks = ["jsonl", Steps("steps")]
    with EventStorage(run, sinks=sinks) as storage:
        storage.log({"n": 0})
        mark = storage.checkpoint_sync()
        storage.log({"n": 1})
    with pytest.raises(ValueError, match=r"no scan\(\).*resume from a mark"):
        EventStorage(run, sinks=sinks, resume=1).open()
    assert len(json_rows(run)) == 2
    EventStorage(run, sinks=sinks, resume=mark).open().close()
    assert (run / "steps").read_text() == "0\n"


values = st.dictionaries(st.sampled_from("abcd"), st.integers(0, 99), min_size=1, max_size=2)
steps = st.integers(-2, 12)
names = st.sampled_from(["", "side"])


class StorageAgainstModel(RuleBasedStateMachine):
    """The model is a list of (stream, step, root step, values), with counters and pending rows."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.run = Path(self.folder.name)
        self.rows, self.marks = [], []
        self.start(None, {})

    def start(self, resume, counters, pending=None, ended=-1):
        self.storage = EventStorage(self.run, resume=resume).open()
        self.pending = copy.deepcopy(pending or {"": {}, "side": {}})
        self.ended = ended  # The highest step that the root's `log` was given.
        self.iter = {
            name: max((step + 1 for of, step, *_ in self.rows if of == name), default=0)
            for name in self.pending
        } | counters
        self.compare()

    def stop(self):
        self.storage.close()
        for name in self.pending:
            self.end_row(name)

    def of(self, name):
        return self.storage.stream(name) if name else self.storage

    def add_row(self, name, step, row):
        self.rows.append((name, step, max(self.iter[""], self.ended + 1), row, object()))

    def end_row(self, name):
        if row := self.pending[name]:
            self.add_row(name, self.iter[name], row)
        self.pending[name] = {}

    def compare(self):
        for name in self.pending:
            assert self.of(name).iter == self.iter[name]
            for key in "abcd":
                points = [
                    (s, row[key]) for of, s, _, row, _ in self.rows if of == name and key in row
                ]
                assert series(self.run / name, key) == points

    @rule(name=names, row=values)
    def put(self, name, row):
        self.of(name).put_scalars(**row)
        self.pending[name] |= row

    @rule(name=names, row=values)
    def log(self, name, row):
        self.of(name).log(row)
        self.pending[name] |= row
        self.end_row(name)
        self.iter[name] += 1

    @rule(name=names, row=values, step=steps)
    def log_at(self, name, row, step):
        self.of(name).log(row, step=step)
        if step >= self.iter[name]:
            self.end_row(name)
            self.iter[name] = step
        self.add_row(name, step, row)
        self.ended = self.ended if name else max(self.ended, step)

    @rule(name=names)
    def step(self, name):
        self.of(name).step()
        self.end_row(name)
        self.iter[name] += 1

    @rule()
    def flush(self):
        self.storage.flush_history()
        self.compare()

    @rule()
    def checkpoint(self):
        state = copy.deepcopy((self.iter, self.pending, self.ended))
        self.marks.append((self.storage.checkpoint_sync(), list(self.rows), state))

    @rule()
    def reopen(self):
        self.stop()
        self.start(None, {})

    @rule(step=steps)
    def resume_by_step(self, step):
        self.stop()
        rows, marks = self.rows, self.marks
        self.rows = [row for row in rows if step and row[2 if row[0] else 1] < step]
        self.marks = [
            (mark, its_rows, state)
            for mark, its_rows, state in marks
            if self.rows[: len(its_rows)] == its_rows and 0 < step >= mark["iter"]
        ]
        try:
            self.start(step, {"": step})
        except ResumeError:  # The step does not say which of the stream's rows to keep.
            assert any(name and own >= step for name, own, *_ in self.rows)
            self.rows, self.marks = rows, marks
            self.start(None, {})

    @precondition(lambda self: self.marks)
    @rule(index=st.integers(0, 9))
    def resume_by_mark(self, index):
        self.stop()
        del self.marks[index + 1 :]
        mark, rows, state = self.marks[-1]
        self.rows = list(rows)
        self.start(mark, *state)

    def teardown(self):
        self.stop()
        self.start(None, {})
        self.storage.close()
        self.folder.cleanup()


steps_may_be_missing = pytest.mark.filterwarnings("ignore:.*has no rows for step")
TestStorageAgainstModel = pytest.mark.slow(steps_may_be_missing(StorageAgainstModel.TestCase))
TestStorageAgainstModel.settings = settings(max_examples=30, stateful_step_count=25)


def test_a_mark_keeps_counts_that_wait_for_their_step(run):
    with EventStorage(run) as storage:
        storage.count("frames", 4)
        storage.step()
        storage.count("frames", 4)
        mark = storage.checkpoint_sync()
    with EventStorage(run, resume=mark) as storage:
        storage.count("frames", 4)
    assert series(run, "frames/total") == [(0, 4), (1, 12)]


def test_streams_are_found_again_without_the_manifest(run):
    with EventStorage(run) as storage:
        for n in range(4):
            storage.stream("side").log({"n": n})
            storage.log({"n": n})
    (run / ".steptally/run.json").unlink()
    (run / ".steptally/rewound/0001.bak").mkdir(parents=True)
    with EventStorage(run, resume=2) as storage:
        storage.stream("side").log({"n": 2})
    assert series(run / "side", "n") == counting(3)
