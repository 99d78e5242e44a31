"""Damaged records, and misuse of the extension, give an error and never a crash."""

import pytest

from steptally.core import blocks, records
from steptally.core.consumer import Consumer
from steptally.core.memory import SharedMemory

from support import fuzzing, random_rows
from support.cores import CORES, NoShortcuts, compiled, needs_compiled, use_core


@needs_compiled
def test_a_short_round_of_fuzzing():
    outcomes = fuzzing.fuzz(5000, seed=0)
    assert min(outcomes["encoded"], outcomes["refused"]) > 500


@needs_compiled
def test_a_record_cut_at_any_byte_is_refused():
    for data in fuzzing.sound_records()[:20]:
        for size in range(1, records.read_head(data).size):
            with pytest.raises(ValueError, match="damaged"):
                compiled.split(data[:size])


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("size", [0, 39, 1 << 30])
def test_the_writer_does_not_follow_a_size_out_of_the_queue(core, size, monkeypatch):
    use_core(core, monkeypatch)
    memory = SharedMemory.create(1 << 16, between_processes=False)
    area = memory.queue_area()
    assert core.Queue(area, 1 << 16, 1 << 16, 1 << 16, None).mark(0) == "accepted"
    area[blocks.BLOCK_BYTES : blocks.BLOCK_BYTES + 4] = size.to_bytes(4, "little")
    consumer = Consumer(memory)
    with pytest.raises(ValueError, match="damaged"):
        consumer.cut(consumer.accepted(), 1 << 20)


@needs_compiled
def test_wrong_arguments_are_errors():
    queue = random_rows.Queue(compiled)
    appender = compiled.Appender(queue.queue, 0, 0, None, NoShortcuts())
    appender.log({"a": 1.0})
    (rows,) = compiled.split(queue.take())
    for call in (
        lambda: compiled.Queue(memoryview(bytearray(100)), 1, 1, 1, None),
        lambda: compiled.Appender(None, 0, 0, None, None),
        lambda: compiled.Appender(queue.queue, 0, 0, "root", None),
        lambda: compiled.split("text"),
        lambda: compiled.scan_jsonl(False, "text"),
        lambda: compiled.scan_csv(b"", b'"', 0, 0, False, b""),
        lambda: compiled.last_counts("text"),
        lambda: type(rows)(),
        lambda: appender.append([None], None, None, None, False),
        lambda: appender.append([(0, ("text",), 0, None, 1, 1)], None, None, None, False),
        lambda: appender.append([], None, "turn", None, False),
        lambda: rows.csv([0, 1, 3], 3, b",", b'"', b"\n", None),
        lambda: rows.csv([0], 3, b",", b'"', b"\n", None),
        lambda: rows.events([b"", b"", "text"]),
    ):
        with pytest.raises((TypeError, ValueError, SystemError)):
            call()
    assert queue.queue.accepted()[1] == 1
