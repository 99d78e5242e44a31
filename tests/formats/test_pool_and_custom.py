"""The process pool, and sinks that users write."""

from itertools import pairwise

import numpy as np
import pytest

from steptally import EventStorage

from support import descendants, json_rows, timeless_files, wait_until, writer_of
from support.user_sinks import CallerOnly, Lines, WhoEncodes


def warm_pool(storage):
    """Log big batches until two workers have encoded one."""

    def has_two():
        writer_of().suspend()  # A writer that keeps up has no use for workers.
        try:
            for _ in range(1000):
                storage.log({"padding": "x" * 10_000})
        finally:
            writer_of().resume()
        storage.flush_history()
        return len({pid for pid, *_ in batches(storage.output_dir)} - {writer_of().pid}) >= 2

    wait_until(has_two)


def batches(run):
    return [tuple(map(float, line.split())) for line in (run / "who").read_text().splitlines()]


def test_big_batches_go_to_workers_side_by_side_and_come_out_in_order(run, own_writer):
    with EventStorage(run, sinks=[WhoEncodes("who")], workers=2) as storage:
        storage.log({"small": 1})
        storage.flush_history()
        assert (batches(run)[0][0], descendants("worker")) == (writer_of().pid, [])
        warm_pool(storage)
        warm_pool(storage)
        workers = {worker.pid for worker in descendants("worker")}
    found = batches(run)
    assert len(workers) == 2
    assert [first for *_, first in found] == sorted(first for *_, first in found)
    assert any({a[0], b[0]} == workers and b[1] < a[2] for a, b in pairwise(found))


@pytest.mark.slow
def test_files_are_the_same_with_and_without_the_pool(tmp_path):
    with EventStorage(tmp_path / "warm", sinks=[WhoEncodes("who")], workers=2) as storage:
        warm_pool(storage)
    files = []
    for name, options in enumerate([{"workers": 2}, {"workers": 0}, {"writer": "thread"}]):
        chance, run = np.random.default_rng(0), tmp_path / str(name)
        with EventStorage(run, **options) as storage:
            for n in range(12_000):
                keys = chance.integers(0, 3 + n // 500, 4)
                storage.log({f"k{key}": n / 7 for key in keys} | {"text": "x" * 200})
                if n % 2000 == 0:
                    storage.put_image("image", chance.random((300, 300)))
        files.append(timeless_files(run))
    assert files[0] == files[1] == files[2]


def test_a_users_sink_gets_a_header_a_counter_and_repair(run, warned):
    for _ in range(2):
        with EventStorage(run, sinks=[Lines("lines")]) as storage:
            storage.log({"a": 1})
        with (run / "lines").open("a") as file:
            file.write("torn")
    assert (run / "lines").read_text() == "step root keys\n0 None 3\n1 None 3\ntorn"


def test_a_sink_that_the_writer_cannot_import_is_refused_with_the_remedy(run, script):
    class Local(Lines):
        pass

    with pytest.raises(ValueError, match="top level of an importable module"):
        EventStorage(run, sinks=[Local("local")])
    with pytest.raises(ValueError, match=r"only_in_the_caller.*sys\.path"):
        EventStorage(run, sinks=[CallerOnly("file")]).open()
    out, _ = script("""
        from steptally import EventStorage
        from steptally.sinks import Sink

        class Mine(Sink):
            def encode(self, rows):
                return b"row\\n" * len(rows)

        try:
            EventStorage("run", sinks=[Mine("mine")])
        except ValueError as error:
            print(error)
        with EventStorage("run", sinks=[Mine("mine")], writer="thread") as storage:
            storage.log({"a": 1})
    """).finish()
    assert 'writer="thread"' in out
    assert (run / "mine").read_text() == "row\n"


def test_a_streams_sink_that_cannot_be_loaded_loses_no_row(run, warned):
    with EventStorage(run) as storage:
        storage.stream("side", sinks=[CallerOnly("file")]).log({"a": 1})
    assert json_rows(run / "side", "file.rejected.jsonl")[0]["a"] == 1
    assert "only_in_the_caller" in warned[0]
