"""Damage costs only the damaged records, and a warning says where it is."""

import os
import random
import tracemalloc
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

from steptally import EventStorage, ReadError, SteptallyWarning, open_run
from steptally.formats.events.framing import frame, header_for, whole_payloads
from steptally.sinks import Csv, Jsonl, TensorBoard

GOLDEN = Path(__file__).parents[1] / "fixtures" / "golden"
ROWS = [{"iter": step, "_time": 1.5, "loss": step + 0.125} for step in range(6)]
SINKS = {"log.jsonl": Jsonl(), "log.csv": Csv(), "log.tfevents": TensorBoard()}

each_format = pytest.mark.parametrize("name", SINKS)


def encoded(name, count=6):
    return SINKS[name].encode(ROWS[:count])


def steps_in(path, data):
    path.write_bytes(data)
    steps, values = open_run(path).series("loss")
    assert values == [step + 0.125 for step in steps]
    return steps


@each_format
def test_a_tail_torn_at_any_byte_and_then_completed(tmp_path, name):
    whole = encoded(name)
    for size in range(len(encoded(name, 5)) + 1, len(whole) - 1):
        with pytest.warns(SteptallyWarning, match=rf"{name}, (line|byte) \d+: .* unfinished"):
            assert steps_in(tmp_path / name, whole[:size]) == [0, 1, 2, 3, 4]
    assert steps_in(tmp_path / name, whole) == [0, 1, 2, 3, 4, 5]


@each_format
@pytest.mark.parametrize("zeros", [1, 300, 3 << 20])
def test_a_zero_filled_tail(tmp_path, name, zeros):
    with pytest.warns(SteptallyWarning, match="zero bytes"):
        assert len(steps_in(tmp_path / name, encoded(name) + bytes(zeros))) == 6


@each_format
def test_a_bad_record_in_the_middle(tmp_path, name):
    data = bytearray(encoded(name))
    start = len(encoded(name, 2))
    data[start : start + 6] = b'"\x81"x"y'
    place = {"log.jsonl": "line 3", "log.csv": "line 4"}.get(name, f"byte {start}")
    with pytest.warns(SteptallyWarning, match=place):
        assert steps_in(tmp_path / name, data) == [0, 1, 3, 4, 5]


@pytest.mark.parametrize("name", ["log.jsonl", "log.tfevents"])
@pytest.mark.parametrize("gap", [b"", bytes(100)], ids=["glued", "zeros"])
def test_rows_appended_after_a_torn_one(tmp_path, name, gap):
    data = encoded(name, 3)[:-5] + gap + SINKS[name].encode(ROWS[3:])
    with pytest.warns(SteptallyWarning):
        assert steps_in(tmp_path / name, data) == [0, 1, 3, 4, 5]


def test_zero_bytes_cost_no_whole_row_and_make_no_number(tmp_path):
    data = b"step,loss\n0,0.125\n" + bytes(99) + b"1,1.125\n2,2.1\0" + b"5\n3,3.1\0\0\n4,4.125\n"
    with pytest.warns(SteptallyWarning, match="zero"):
        assert steps_in(tmp_path / "a.csv", data) == [0, 1, 4]


def test_a_cut_within_a_character_leaves_the_encoding_alone(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('{"größe": 1}\n{"grö'.encode()[:-1])
    with pytest.warns(SteptallyWarning, match="unfinished"):
        assert open_run(tmp_path / "a.jsonl").keys() == ["größe"]


def test_a_stray_quote_costs_one_line(tmp_path):
    with pytest.warns(SteptallyWarning, match="line 3"):
        assert steps_in(tmp_path / "a.csv", b'step,loss\n0,0.125\n1,"1\n2,2.125\n') == [0, 2]


def test_one_flipped_bit_deep_in_a_long_event_file(tmp_path):
    rows = [{"iter": step, "_time": 1.5, "loss": step + 0.125} for step in range(5000)]
    data = bytearray(TensorBoard().encode(rows))
    data[len(TensorBoard().encode(rows[:4001])) - 6] ^= 1
    with pytest.warns(SteptallyWarning, match="bad checksum"):
        assert steps_in(tmp_path / "a.tfevents", data) == [*range(4000), *range(4001, 5000)]


def test_a_torn_line_is_normal_on_a_live_run(run, warned):
    with EventStorage(run, sinks=["jsonl"]) as storage:
        storage.log({"loss": 1})
        storage.flush_history()
        with (run / "history.json").open("ab") as file:
            file.write(b'{"iter":1,"lo')
        assert (open_run(run).series("loss"), warned) == (([0], [1]), [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start"), [("a.tfevents", header_for(1 << 40)), ("a.jsonl", b'{"a":1}\n{"b":"')]
)
def test_an_oversized_record_is_refused_without_holding_it(tmp_path, name, start):
    with (tmp_path / name).open("wb") as file:
        file.write(start)
        file.seek((1 << 30) + 100)  # A hole: it takes no space.
        file.write(b'"}\n')
    tracemalloc.start()
    try:
        with pytest.raises(ReadError, match="over the limit of 1 GiB"):
            open_run(tmp_path / name).keys()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


PIECES = [
    *(bytes([byte]) for byte in b'\0\n\r",;\t[]{}:.-e#\xff\x80\x7f\x01'),
    *(b"step", b"iter", b"_time", b"_extra", b"_nonfinite", b"NaN", b"null", b"9" * 5000),
    *(b"\xff\xfe", b"\xef\xbb\xbf", b"\\ud800", b"1,234", b"1e999", b"\xff" * 9 + b"\x01"),
]


def mutate(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 8])):
        start = generator.randrange(len(data) + 1) >> generator.choice([0, 0, 4])
        end = start + generator.choice([0, 1, 1, 5, 50, len(data)])
        copied = data[generator.randrange(len(data) + 1) :][:40]
        data[start:end] = generator.choice([generator.choice(PIECES), b"", copied])
    return bytes(data)


def fuzz(source, directory, rounds, seed=0):
    generator = random.Random(seed)
    original, path = source.read_bytes(), directory / source.name
    with source.open("rb") as file:
        payloads = list(whole_payloads(file)) if source.name.startswith("events") else []
    for _ in range(rounds):
        if payloads and generator.random() < 0.7:
            # With good checksums, so that the damage reaches the message parser.
            chosen = [mutate(p, generator) if generator.random() < 0.3 else p for p in payloads]
            path.write_bytes(b"".join(map(frame, chosen)))
        else:
            path.write_bytes(mutate(original, generator))
        with warnings.catch_warnings(), suppress(ReadError):
            warnings.simplefilter("ignore", SteptallyWarning)
            run = open_run(path)
            rows = list(run.rows())
            for key in run.keys()[:2]:
                logged = [row[key] for row in rows if row.get(key) is not None]
                assert repr(run.series(key)[1]) == repr(logged)
            assert isinstance(run.config, dict)


FUZZ_SOURCES = [
    path
    for pattern in ("events*", "*.csv", "history.json", "result.json", "trainer_state.json")
    for path in sorted(GOLDEN.rglob(pattern))
]


@pytest.mark.parametrize("source", FUZZ_SOURCES, ids=lambda path: str(path.relative_to(GOLDEN)))
def test_fuzzed_files_give_rows_or_a_read_error(source, tmp_path):
    fuzz(source, tmp_path, rounds=40)


@pytest.mark.parametrize("key", ["précision", "准确率你好"])
@pytest.mark.parametrize("bad_line", [0, 25, 49])
@pytest.mark.parametrize("bad", [b"\xe4\xbd", b"\xff\xfe", b"\x81"])
def test_a_bad_byte_in_json_lines_costs_its_line(tmp_path, key, bad_line, bad):
    lines = [f'{{"step":{step},"{key}":0.5,"note":"x"}}\n'.encode() for step in range(50)]
    lines[bad_line] = lines[bad_line].replace(b"x", bad)
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    with pytest.warns(SteptallyWarning, match=f"line {bad_line + 1}: what is not UTF-8"):
        steps, _ = open_run(tmp_path / "a.jsonl").series(key)
    assert steps == [step for step in range(50) if step != bad_line]


def test_a_bad_byte_in_a_json_document_garbles_nothing_else(tmp_path):
    (tmp_path / "a.json").write_bytes('[{"größe": 1, "note": "x"}]'.encode().replace(b"x", b"\xe4"))
    with pytest.warns(SteptallyWarning, match="byte 25: what is not UTF-8"):
        rows = list(open_run(tmp_path / "a.json").rows())
    assert rows == [{"iter": 0, "größe": 1, "note": "\ufffd"}]


@pytest.mark.parametrize("zeros", [1, 2, 3, 4, 4096])
def test_leading_zero_bytes_are_no_sign_of_utf_16(tmp_path, zeros):
    with pytest.warns(SteptallyWarning, match="line 1"):
        assert len(steps_in(tmp_path / "a.jsonl", bytes(zeros) + encoded("log.jsonl"))) == 6


CAPPED = """
import resource, psutil, warnings
from steptally import EventStorage, ReadError, open_run

warnings.simplefilter("ignore")
cap = psutil.Process().memory_info().vms + (%d << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
"""


def append_hole(path, megabytes, after):
    os.truncate(path, path.stat().st_size + (megabytes << 20))
    with path.open("ab") as file:
        file.write(after)


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
def test_a_hole_larger_than_memory_costs_no_row(tmp_path, script, name):
    (tmp_path / name).write_bytes(encoded(name, 3))
    append_hole(tmp_path / name, 300, encoded(name)[len(encoded(name, 3)) :])
    program = f"import numpy\n{CAPPED % 100}print(open_run({name!r}).series('loss')[0])"
    out, _ = script(program).finish()
    assert out == "[0, 1, 2, 3, 4, 5]\n"


@pytest.mark.parametrize(
    ("spare_mb", "expected"), [(200, "[0, 1, 2, 3, 4, 5]"), (30, "memory ran out")]
)
def test_a_long_line_under_a_memory_cap_does_not_crash(tmp_path, script, spare_mb, expected):
    long_row = b'{"iter":5,"text":"%b"}\n' % (b"x" * (24 << 20))
    (tmp_path / "a.jsonl").write_bytes(encoded("log.jsonl") + long_row)
    program = """
try:
    print([row["iter"] for row in open_run("a.jsonl").rows() if "loss" in row])
except ReadError as error:
    print(error)
"""
    assert expected in script(CAPPED % spare_mb + program).finish()[0]


@pytest.mark.slow
@pytest.mark.parametrize("resume", [True, 2])
def test_a_run_with_holes_is_resumed_under_a_memory_cap(run, script, resume):
    with EventStorage(run, sinks=["jsonl", "csv"]) as storage:
        for _ in range(3):
            storage.observe("reward", 1.0, window=5)
            storage.log({"loss": 1.0})
    for path in [*run.rglob("history.json"), *run.rglob("*.jsonl"), run / "progress.csv"]:
        first, rest = path.read_bytes().split(b"\n", 1)
        path.write_bytes(first + b"\n")
        append_hole(path, 100, b"\n" + rest)
    program = f"""
with EventStorage("run", sinks=["jsonl", "csv"], resume={resume}) as storage:
    storage.log({{"loss": 0.5}})
print(open_run("run").series("loss")[0], open_run("run").status)
"""
    steps = [0, 1, 2, 3] if resume is True else [0, 1, 2]
    one_arena = {"MALLOC_ARENA_MAX": "1"}  # Else each thread reserves 64 MiB of the cap.
    assert script(CAPPED % 600 + program, env=one_arena).finish()[0] == f"{steps} finished\n"


@pytest.mark.parametrize(("sink", "name"), [("jsonl", "history.json"), ("csv", "progress.csv")])
@pytest.mark.parametrize(("resume", "steps"), [(True, [0, 1, 2, 3]), (2, [0, 1, 2])])
def test_a_resume_counts_the_row_that_follows_a_hole(run, sink, name, resume, steps):
    with EventStorage(run, sinks=[sink]) as storage:
        for _ in range(3):
            storage.log({"loss": 1.0})
    *earlier, last = (run / name).read_bytes().splitlines(keepends=True)
    (run / name).write_bytes(b"".join(earlier) + bytes(4096) + last)
    with EventStorage(run, sinks=[sink], resume=resume) as storage:
        storage.log({"loss": 0.5})
    with warnings.catch_warnings(action="ignore"):
        assert open_run(run).series("loss")[0] == steps
