"""The index changes no answer, whatever happens to a log or to the cache."""

import json
import math
import os
import random
import shutil
import struct
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from steptally import EventStorage, ReadError, SteptallyError, open_run
from steptally.analysis.live import WatchedPoints
from steptally.analysis.summary import summarise
from steptally.cli import steptally
from steptally.formats import text
from steptally.formats.compressed import frames
from steptally.formats.compressed import parser as compressed
from steptally.formats.events import parser as events
from steptally.reading import cache, index, segments
from steptally.reading.reader import NOT_METRICS, open_reader
from steptally.sinks import Jsonl, TensorBoard

from support import zstd

NUMBERS = [math.nan, math.inf, -0.0, 0.5, 0, -7, 2**31, 2**53 + 1, -(2**63), 1e300]
OTHERS = [True, None, "short", "long " * 30, [1, 2.5], {"x": 1}, {}]
KEYS = ["loss", "count", "mixed", "rare", "text"]


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPTALLY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def small_index(cache_dir, monkeypatch):
    """A log of some kilobytes then has many blocks and segments, as a large one has."""
    for module in (text, events, index, frames, compressed):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1500)
    monkeypatch.setattr(events, "_FIRST_BLOCK_BYTES", 1500)
    monkeypatch.setattr(frames, "HELD_BYTES", 16_000)
    monkeypatch.setattr(cache, "MIN_BYTES", 3000)
    monkeypatch.setattr(index, "_SEGMENT_BYTES", 6000)
    monkeypatch.setattr(segments, "_JOINED_BYTES", 2000)
    return cache_dir


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def random_values(chance, *, only_numbers=False):
    values = {"loss": chance.random(), "count": chance.randrange(300)}
    if chance.random() < 0.3:
        values["mixed"] = chance.choice(NUMBERS if only_numbers else NUMBERS + OTHERS)
    if chance.random() < 0.02:
        values["rare"] = chance.choice([2**53 + 1, 2**62])
    if chance.random() < 0.1 and not only_numbers:
        values["text"] = f"rollout {chance.random()} " * 9
    return values


class OwnRun:
    """Written by a storage, with shards for some seeds."""

    def __init__(self, path, chance, sink):
        self.path, self.chance, self.sink = path, chance, sink
        self.shards = chance.choice([[None], [None], [0, 1]])

    def append(self, **options):
        for shard in self.shards:
            with EventStorage(
                self.path, sinks=[self.sink], shard=shard, provenance=False, **options
            ) as storage:
                for _ in range(self.chance.choice([1, 40, 150])):
                    storage.log(random_values(self.chance))

    def rewind(self):
        with suppress(SteptallyError, ValueError):  # An edit may have made that impossible.
            self.append(resume=self.chance.randrange(40))


class ForeignLog:
    """Another tool's file, whose steps repeat, and whose writer may stop within a row."""

    def __init__(self, path, chance, name):
        path.mkdir()
        self.path, self.chance, self.name = path, chance, name
        self.step, self.unwritten = 0, b"step,loss,count,mixed,rare\n" * name.endswith(".csv")

    def encode(self):
        self.step += self.chance.choice([1] * 30 + [0, -3])
        values = random_values(self.chance, only_numbers=not self.name.endswith(".jsonl"))
        if self.name.endswith(".csv"):
            cells = [self.step, *(values.get(key, "") for key in KEYS[:4])]
            return ",".join(map(str, cells)).encode() + b"\n"
        if self.name.endswith(".jsonl"):
            huge = {"rare": 10**30} if self.chance.random() < 0.01 else {}
            return json.dumps({"step": self.step, **values, **huge}).encode() + b"\n"
        return TensorBoard().encode([{"iter": self.step, "_time": time.time(), **values}])

    def append(self):
        count = self.chance.choice([1, 40, 150] if self.step else [150])
        data = self.unwritten + b"".join(self.encode() for _ in range(count))
        end = len(data) - self.chance.choice([0, 0, 1, 9])
        with (self.path / self.name).open("ab") as file:
            file.write(data[:end])
        self.unwritten = data[end:]

    def rewind(self):
        size = (self.path / self.name).stat().st_size
        os.truncate(self.path / self.name, self.chance.randrange(size // 2, size))
        self.append()


class ForeignStream(ForeignLog):
    """One gzip member or zstd frame for some appends, each of which is flushed."""

    def __init__(self, path, chance, suffix):
        super().__init__(path, chance, "log.jsonl")
        self.suffix, self.packer = suffix, None

    def append(self):
        is_gzip, ends = self.suffix == "gz", self.chance.random() < 0.4
        packer = self.packer or (zlib.compressobj(wbits=31) if is_gzip else zstd.ZstdCompressor())
        text = self.unwritten + b"".join(self.encode() for _ in range(150))
        end = len(text) - self.chance.choice([0, 0, 9])
        data, self.unwritten = packer.compress(text[:end]), text[end:]
        pause = zlib.Z_SYNC_FLUSH if is_gzip else packer.FLUSH_BLOCK
        with (self.path / f"log.jsonl.{self.suffix}").open("ab") as file:
            file.write(data + (packer.flush() if ends else packer.flush(pause)))
        self.packer = None if ends else packer

    def rewind(self):
        (self.path / f"log.jsonl.{self.suffix}").write_bytes(b"")
        self.packer, self.unwritten = None, b""
        for _ in range(4):
            self.append()


def edit(log, chance):
    """Change one digit, so that the size stays: in place, or as an editor saves a file."""
    path = max(files_in(log.path), key=lambda each: each.stat().st_size)
    data, before = bytearray(path.read_bytes()), path.stat()
    digits = [at for at in range(100, len(data)) if data[at] in b"12345678"]
    if digits:
        data[chance.choice(digits)] += 1
    if chance.random() < 0.5:
        path.unlink()
    path.write_bytes(data)
    if chance.random() < 0.5:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def move(log, chance):
    """It may come back to a path under which an older index waits."""
    log.path = log.path.rename(log.path.with_name("b" if log.path.name == "a" else "a"))


def age(log, chance):
    for path in files_in(log.path):
        os.utime(path, (time.time() - 3600, time.time() - 3600))


def spoil_cache(log, chance):
    for path in (found := files_in(log.path.with_name("cache"))) and chance.choices(found, k=2):
        with suppress(FileNotFoundError):
            data = path.read_bytes()
            at = chance.randrange(len(data) + 1)
            spoilt = [data[:at], data[:at] + b"\xff" + data[at + 1 :], bytes(len(data)), None]
            path.unlink() if (new := chance.choice(spoilt)) is None else path.write_bytes(new)


def plain_answers(path):
    """Work everything out from the rows, which never come from the index."""
    rows = list(open_run(path).rows())
    keys = {key for row in rows for key, value in row.items() if value is not None} - NOT_METRICS
    series = {
        key: [(row["iter"], row[key]) for row in rows if row.get(key) is not None] for key in keys
    }
    table = {key: [row.get(key) for row in rows] for key in ("iter", "loss", "count")}
    return dict(sorted(series.items())), table


def indexed_answers(path):
    run = open_run(path)
    series = {key: list(zip(*run.series(key), strict=True)) for key in sorted(run.keys())}
    table = open_reader(path).table(frozenset({"loss", "count"}))
    columns = {key: table.columns[key].as_list(table.height) for key in ("iter", "loss", "count")}
    return series, columns


def check_outlines(path, series):
    """A summary comes from the index's head alone, unless a key needs reducing."""
    for key, summary in summarise(reader := open_reader(path)).keys.items():
        steps = [step for step, _ in series[key]]
        if not reader.shards and steps == sorted(set(steps)):
            numbers = [(v, s) for s, v in series[key] if isinstance(v, int | float) and v == v]
            ends = [end(numbers, key=lambda pair: pair[0], default=None) for end in (min, max)]
            found = [summary.count, (summary.last_step, summary.last)]
            assert repr([*found, summary.lowest, summary.highest]) == repr(
                [len(steps), series[key][-1], *ends]
            )


def observed(answer, path):
    """Return the answer or the error, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            found = answer(path)
        except ReadError as error:
            return str(error), set()
    return found, {str(warning.message) for warning in caught}


KINDS = {
    "own jsonl": lambda path, chance: OwnRun(path, chance, "jsonl"),
    "own jsonl.zst": lambda path, chance: OwnRun(path, chance, "jsonl.zst"),
    "jsonl.zst": lambda path, chance: ForeignStream(path, chance, "zst"),
    "jsonl.gz": lambda path, chance: ForeignStream(path, chance, "gz"),
    "own csv": lambda path, chance: OwnRun(path, chance, "csv"),
    "jsonl": lambda path, chance: ForeignLog(path, chance, "log.jsonl"),
    "csv": lambda path, chance: ForeignLog(path, chance, "metrics.csv"),
    "events": lambda path, chance: ForeignLog(path, chance, "events.out.tfevents.1.host"),
}


@pytest.mark.filterwarnings("ignore::steptally.SteptallyWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("STEPTALLY_TEST_INDEX_SEEDS", 3))))
@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_a_plain_reading(tmp_path, small_index, kind, seed):
    chance = random.Random(f"{kind} {seed}")
    log = KINDS[kind](tmp_path / "a", chance)
    changes = [type(log).append] * 3 + [type(log).rewind]
    changes = [lambda log, _, change=change: change(log) for change in changes]
    changes += [edit, edit, move, age, age, spoil_cache]
    while sum(path.stat().st_size for path in files_in(log.path)) < 20_000:
        log.append()
    for _ in range(10):
        expected, warned = observed(plain_answers, log.path)
        if chance.random() < 0.3 and not isinstance(expected, str):
            with ThreadPoolExecutor() as readers:
                found = list(readers.map(indexed_answers, [log.path] * 2))
            assert repr(found) == repr([expected] * 2)
        found, faults = observed(indexed_answers, log.path)
        assert repr(found) == repr(expected)
        assert {w for w in warned if "to serve as their step" not in w} <= faults
        if not isinstance(expected, str):
            check_outlines(log.path, expected[0])
        for change in chance.choices(changes, k=chance.choice([1, 1, 2])):
            change(log, chance)
    assert any(path.name != "written" for path in files_in(small_index))


def bytes_read(call):
    before = psutil.Process().io_counters().read_chars
    call()
    return psutil.Process().io_counters().read_chars - before


def invoke(*arguments):
    result = CliRunner().invoke(steptally, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write(run, count, **options):
    draw = np.random.default_rng(0).random
    with EventStorage(run, sinks=["jsonl"], **options) as storage:
        storage.log_batch({f"metric_{n}": draw(count) for n in range(20)})
    return run / "history.json"


def test_a_second_look_reads_one_column_and_a_summary_none(run, cache_dir):
    size = write(run, 10_000).stat().st_size
    age(open_run(run), None)
    before = files_in(run)
    first = [invoke(command, run) for command in ("ls", "compare", "plot")]
    assert bytes_read(lambda: open_run(run).series("metric_3")) < size / 40
    assert bytes_read(lambda: [invoke(command, run) for command in ("ls", "compare")]) < size / 200
    assert [invoke(command, run) for command in ("ls", "compare", "plot")] == first
    assert sum(path.stat().st_size for path in files_in(cache_dir)) < size / 3
    assert files_in(run) == before


def test_a_grown_run_costs_what_it_gained_and_keeps_few_files(run, cache_dir, monkeypatch):
    monkeypatch.setattr(index, "_LIVE_CHECK_BYTES", 0)
    path = write(run, 10_000)
    open_run(run).keys()
    for step in range(10_000, 10_100):
        with path.open("ab") as file:
            file.write(Jsonl().encode([{"iter": step, "_time": 1.5, "late": step}]))
        assert bytes_read(open_run(run).keys) < path.stat().st_size / 20
    assert open_run(run).series("late") == (list(range(10_000, 10_100)),) * 2
    assert len(files_in(cache_dir)) < 10


def test_an_edit_far_back_in_a_growing_file_shows_once_it_is_quiet(run, cache_dir, monkeypatch):
    monkeypatch.setattr(index, "_LIVE_CHECK_BYTES", 0)
    path = write(run, 2000)
    open_run(run).keys()
    more = Jsonl().encode([{"iter": 2000, "_time": 1.5}])
    path.write_bytes(path.read_bytes().replace(b"metric_3", b"edited_3", 1) + more)
    open_run(run).keys()
    age(open_run(run), None)
    assert open_run(run).series("edited_3")[0] == [0]


def test_one_rollout_is_read_without_the_others(run, cache_dir):
    with EventStorage(run, sinks=["jsonl"]) as storage:
        for step in range(500):
            storage.log({"reward": step, "text": f"answer {step} " * 2000, "ids": [step] * 3})
    age(open_run(run), None)
    lasts = {key["key"]: key["last"] for key in json.loads(invoke("ls", run, "--json"))[0]["keys"]}
    assert lasts == {"reward": 499, "text": "answer 499 " * 2000, "ids": [499] * 3}
    assert bytes_read(lambda: invoke("ls", run)) < (run / "history.json").stat().st_size / 15
    assert sum(path.stat().st_size for path in files_in(cache_dir)) < 100_000


def test_the_shards_summary_is_remembered_until_one_changes(run, cache_dir):
    for shard in (0, 1):
        write(run, 500, shard=shard)
    age(open_run(run), None)
    first = invoke("ls", run, "--json")
    assert bytes_read(lambda: invoke("ls", run)) < 40_000
    assert json.loads(invoke("ls", run, "--json"))[0]["keys"] == json.loads(first)[0]["keys"]
    for shard in (0, 1):
        write(run, 1, shard=shard)
    assert json.loads(invoke("ls", run, "--json"))[0]["keys"][0]["count"] == 501


def test_the_cache_is_capped_and_drops_what_was_used_longest_ago(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("STEPTALLY_CACHE_MB", "2")
    size = write(tmp_path / "0", 2000).stat().st_size
    age(open_run(tmp_path / "0"), None)
    for number in range(1, 15):
        shutil.copytree(tmp_path / "0", tmp_path / str(number))
        assert len(open_run(tmp_path / str(number)).series("metric_0")[0]) == 2000
        assert number == 1 or bytes_read(open_run(tmp_path / "1").keys) < size / 10
        assert sum(path.stat().st_size for path in files_in(cache_dir)) <= 2e6
    monkeypatch.setenv("STEPTALLY_CACHE_MB", "two")
    with pytest.raises(SteptallyError, match="STEPTALLY_CACHE_MB must be a whole number"):
        open_run(tmp_path / "0").keys()


@pytest.mark.parametrize("problem", ["a file", "no room", "open to others", "a failing disk"])
def test_without_a_cache_the_answer_is_the_same(run, cache_dir, monkeypatch, problem):
    write(run, 2000)
    if problem == "a file":
        cache_dir.write_text("")
    elif problem == "no room":
        monkeypatch.setenv("STEPTALLY_CACHE_MB", "0")
    elif problem == "open to others":
        (cache_dir / f"index-{os.geteuid()}").mkdir(parents=True)
        (cache_dir / f"index-{os.geteuid()}").chmod(0o777)
    else:
        (cache_dir / f"index-{os.geteuid()}/written").mkdir(parents=True)
        (cache_dir / f"index-{os.geteuid()}").chmod(0o700)
    assert open_run(run).series("metric_3")[1] == [r["metric_3"] for r in open_run(run).rows()]
    assert files_in(cache_dir) == []


def test_an_index_that_outgrows_the_cap_is_not_kept(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("STEPTALLY_CACHE_MB", "1")
    lines = (json.dumps({"step": step, "id": f"{step:070}"}) + "\n" for step in range(20_000))
    (tmp_path / "log.jsonl").write_text("".join(lines))
    assert len(open_run(tmp_path / "log.jsonl").series("id")[0]) == 20_000
    assert [path.name for path in files_in(cache_dir)] == ["written"]


def test_without_a_cache_a_watcher_still_reads_only_what_is_new(run, cache_dir, monkeypatch):
    monkeypatch.setenv("STEPTALLY_CACHE_MB", "0")
    path, points = write(run, 5000), WatchedPoints(run, ("metric_3",), None)
    for step in range(5000, 5003):
        count = bytes_read(points.update)
        assert list(points.series["metric_3"].whole[0]) == list(range(step))
        with path.open("ab") as file:
            file.write(Jsonl().encode([{"iter": step, "_time": 1.5, "metric_3": 0.5}]))
    assert count < 100_000
    write(run, 1000, resume=2000)
    points.update()
    assert list(points.series["metric_3"].whole[1]) == open_run(run).series("metric_3")[1]


@pytest.mark.filterwarnings("ignore::steptally.SteptallyWarning")
@pytest.mark.parametrize("sink", [Jsonl(), TensorBoard()], ids=["jsonl", "events"])
def test_damage_does_not_make_a_grown_file_a_first_look(tmp_path, cache_dir, sink):
    def rows(start, stop):
        return sink.encode([{"iter": n, "_time": 1.5, "x": 0.5} for n in range(start, stop)])

    path = tmp_path / "log"
    path.write_bytes(rows(0, 9000) + bytes(400_000) + rows(9000, 9001))
    assert len(open_run(path).series("x")[0]) == 9001
    first = set(files_in(cache_dir))
    with path.open("ab") as file:
        file.write(rows(9001, 9002))
    assert len(open_run(path).series("x")[0]) == 9002
    assert first < set(files_in(cache_dir))


def test_a_shard_and_its_run_do_not_share_a_summary(run, cache_dir):
    (run / "rank0").mkdir(parents=True)
    lines = (json.dumps({"step": n // 4, "x": n % 4, "t": "-" * 40}) + "\n" for n in range(8000))
    (run / "rank0/metrics.json").write_text("".join(lines))
    age(open_run(run), None)
    for path in (run, run / "rank0", run):
        summary = summarise(open_reader(path)).keys["x"]
        assert (summary.count, summary.last) == (2000, 1.5)


def test_the_cache_is_private(run, cache_dir):
    write(run, 2000)
    open_run(run).keys()
    assert [oct(path.stat().st_mode)[-3:] for path in cache_dir.iterdir()] == ["700"]


@pytest.mark.parametrize(
    "values",
    [
        [0, 2, 4],
        [5, 5, 5],
        [9, 6, 3],
        [-128, 127, 128],
        [-(2**63), 0, 2**63 - 1],
        [2**31 - 1, 1 - 2**31, 0],
        [0.5, -0.0, math.nan, math.inf],
        [0.5, 0.1, 1e300, 5e-324],
    ],
)
def test_a_stored_column_is_the_very_same(cache_dir, values):
    table = segments.Table(len(values), {"x": segments.Column(np.array(values))})
    segments.append(entry := cache.entry_for("test"), stored := [], table, 0)
    found = segments.load(entry, stored, None).columns["x"].values.tolist()
    code = f"{len(values)}{'q' if type(values[0]) is int else 'd'}"
    assert struct.pack(code, *found) == struct.pack(code, *values)


@pytest.mark.parametrize("huge_bytes", [1, 1 << 22])
def test_runs_that_share_their_steps_keep_their_own(tmp_path, small_index, monkeypatch, huge_bytes):
    monkeypatch.setattr(segments, "_HUGE_BYTES", huge_bytes)
    monkeypatch.setattr(segments, "_COUNTED_AT_ONCE", 64)
    even = [range(600), range(900), range(300), range(0, 1200, 2), range(5, 605), range(600, 0, -1)]
    uneven = [[*range(400), *range(401, 800)], [*range(400), *range(400, 1200, 2)]]
    held = []
    for number, steps in enumerate([*even, *uneven, range(2**31 - 400, 2**31 + 400)]):
        path = tmp_path / f"{number}.jsonl"
        path.write_text("".join(f'{{"iter": {step}, "x": {step}.1}}\n' for step in steps))
        held.append((steps, open_reader(path).tables(frozenset("x"))[None]))
        table = open_run(path).to_pandas(merge=False)
        assert table["iter"].dtype == np.int64
        table.loc[0, "iter"] = -1
    for steps, table in held:
        assert table.columns["iter"].values.tolist() == list(steps)
        assert table.columns["x"].values.tolist() == [float(f"{step}.1") for step in steps]


def test_a_second_reader_never_meets_shared_steps_that_are_half_made(run, small_index, monkeypatch):
    def read_meanwhile(*arguments):
        monkeypatch.setattr(segments, "_count", count)
        found.append(open_run(run).series("loss")[0])
        count(*arguments)

    with EventStorage(run, start_iter=7_654_321) as storage:
        storage.log_batch({"loss": [0.5] * 500})
    found, count = [open_run(run).series("loss")[0]], segments._count
    monkeypatch.setattr(segments, "_shared_steps", {})
    monkeypatch.setattr(segments, "_count", read_meanwhile)
    monkeypatch.setattr(segments, "_empty", np.zeros)
    assert [open_run(run).series("loss")[0], *found] == [list(range(7_654_321, 7_654_821))] * 3
