"""Reading does no more work than the job needs. Work is counted in bytes and files, never timed."""

import json
import random
import resource
import shutil
import tracemalloc

import psutil
import pytest
from click.testing import CliRunner

from steptally import EventStorage, ReadError, SteptallyWarning, open_run
from steptally.cli import steptally
from steptally.reading.follow import poll
from steptally.reading.logfile import near_end
from steptally.reading.reader import open_reader
from steptally.sinks import Jsonl

ROWS = 20_000


def invoke(*arguments):
    result = CliRunner().invoke(steptally, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def tail(*arguments):
    return list(map(json.loads, invoke("tail", "--json", *arguments).stdout.splitlines()))


def work(call, unit="read_chars"):
    call()  # Imports read files too.
    before = psutil.Process().io_counters()
    call()
    return getattr(psutil.Process().io_counters(), unit) - getattr(before, unit)


def write(run, sinks, count):
    generator = random.Random(0)
    # Texts that look like rows, which a reader that starts in the middle must not take for some.
    texts = ["a" * 500, "\n1,2.5,3,4,5\n" * 2, 'say "x"\n']
    with EventStorage(run, sinks=sinks) as storage:
        storage.log({"x": 0.5, "text": "", "rare": 1})
        for step in range(1, count):
            storage.log({"x": step + 0.5, "text": generator.choice(texts)})


def size(run):
    return max(path.stat().st_size for path in run.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sinks", "count"),
    [(["jsonl", "csv", "tensorboard"], 8000), (["csv"], 8000), (["tensorboard"], 20_000)],
)
def test_tail_reads_the_end(run, sinks, count):
    write(run, sinks, count)
    rows = list(open_run(run).rows())
    for lines in (0, 10, 300):
        assert tail(run, "-n", lines) == rows[len(rows) - lines :]
    assert [row["rare"] for row in tail(run, "--key", "rare")] == [1]
    assert work(lambda: tail(run)) < min(1 << 20, size(run) / 2)


def test_tail_numbers_rows_and_lines_from_the_start(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text('{"x": 1}\n' * ROWS)
    assert tail(path, "-n", 1) == [{"iter": ROWS - 1, "x": 1}]
    path.write_text('{"step": 1}\n' * ROWS + 'torn\n{"step": 2}\n')
    with pytest.warns(SteptallyWarning, match=f"line {ROWS + 1}:"):
        assert tail(path, "-n", 1) == [{"iter": 2}]


def test_following_from_the_end_repeats_nothing_after_a_rewrite(run):
    write(run, ["csv"], 3000)
    batches = poll(
        open_reader(run).find_writers, None, lambda log, key: near_end(log, key, is_enough=any)
    )

    def new_steps():
        return [row["iter"] for rows in iter(batches.__next__, None) for row in rows]

    assert 0 < len(new_steps()) < 1000
    with EventStorage(run, sinks=["csv"]) as storage:
        storage.log({"late": 1})
    assert new_steps() + new_steps() == [3000]


def test_a_run_that_kept_its_sinks_is_read_once(run):
    for _ in range(2):
        write(run, ["jsonl", "csv", "tensorboard"], ROWS // 4)
    open_run(run).series("x")
    with (run / "history.json").open("ab") as file:  # So that nothing is remembered of it.
        file.write(Jsonl().encode([{"iter": 0, "_time": 1.5}]))
    before = psutil.Process().io_counters().read_chars
    open_run(run).series("x")
    assert psutil.Process().io_counters().read_chars - before < 1.5 * size(run)


def test_ls_grows_with_the_streams_and_no_faster(tmp_path):
    for count in (5, 50):
        with EventStorage(tmp_path / str(count), sinks=["jsonl"]) as storage:
            for number in range(count):
                storage.stream(f"env{number}").log({"return": 1.0})
    few, many = (work(lambda n=n: invoke("ls", tmp_path / n), "read_count") for n in ("5", "50"))
    assert many < 11 * few


def test_only_what_is_asked_for_needs_the_step_key(run):
    with EventStorage(run) as storage:
        for tokens in (10, 20):
            storage.stream("episodes").log({"return": 1.0})
            storage.log({"loss": 1 / tokens, "tokens": tokens})
            storage.log({"accuracy": 0.5})
    assert open_run(run, "tokens").series("loss") == ([10, 20], [0.1, 0.05])
    with pytest.warns(SteptallyWarning, match="no number under 'tokens'"):
        assert open_reader(run, "tokens").series("accuracy") == ([], [])
    assert open_reader(run, "tokens").stream("episodes").series("loss") == ([], [])


def test_status_reads_no_rows(tmp_path):
    for name in "abc":
        write(tmp_path / name, ["jsonl", "csv", "tensorboard"], 500)
    assert work(lambda: invoke("status", tmp_path)) < size(tmp_path / "a") / 4


def write_shards(run, sink, count):
    with EventStorage(run, shard=0, sinks=[sink], provenance=False) as storage:
        storage.log({"loss": 1.0})
        storage.log({"loss": 0.5})
    for rank in range(1, count):
        shutil.copytree(run / "rank0", run / f"rank{rank}")


@pytest.mark.parametrize("sink", ["jsonl", "csv", "tensorboard"])
def test_more_shards_than_open_files(run, sink):
    write_shards(run, sink, 80)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, limits[1]))
    try:
        assert len(list(open_run(run).rows())) == 160
        assert open_run(run).series("loss", reduce="sum") == ([0, 1], [80, 40])
        for command in ("ls", "tail", "compare", "plot", "rows"):
            assert "loss" in invoke(command, run).stdout
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_replaced_file_that_was_not_held_open_is_not_cut_short_in_silence(run):
    write_shards(run, "jsonl", 40)
    next(rows := open_run(run).rows())
    for path in run.glob("*/history.json"):
        shutil.copy(path, run / "copy").replace(path)
    with pytest.raises(ReadError, match="replaced during the reading; read it again"):
        list(rows)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::steptally.SteptallyWarning")
def test_one_number_of_a_sharded_run_holds_no_texts(run):
    for rank in range(2):
        with EventStorage(run, shard=rank, sinks=["jsonl"], config={"algo": "a"}) as storage:
            for number in range(400):  # 80 MB in all. Most rows come late, as in async RL.
                rollout = {"reward": rank, "length": number, "text": "word " * 20_000}
                storage.log({"rollout": rollout}, step=number // 10 + number % 4)
    key = "rollout/reward"
    reads = {
        "series": lambda: set(open_run(run).series(key, reduce="auto")[1]) == {0.5},
        "table": lambda: set(open_run(run).to_pandas(columns=[key], reduce="auto")[key]) == {0.5},
        "ls": lambda: key in invoke("ls", run).stdout,
        "compare": lambda: key in invoke("compare", run, "--group-by", "algo").stdout,
    }
    for name, read in reads.items():
        assert read()  # Imports take memory too.
        tracemalloc.start()
        try:
            read()
            assert tracemalloc.get_traced_memory()[1] < 25 << 20, name
        finally:
            tracemalloc.stop()
