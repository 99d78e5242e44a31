"""The queue against a model of it, with the C and with the twin."""

import random
from collections import deque

import numpy as np
import pytest

from steptally.core import blocks, records
from steptally.core.consumer import Consumer
from steptally.core.memory import WRITTEN_BYTES, WRITTEN_ROWS, SharedMemory
from steptally.schema.layout import MAX_STEP

from support.cores import CORES, NoShortcuts


class Model:
    """Two streams, a queue and a writer, beside lists that say what they must hold."""

    def __init__(self, core, chance, cap):
        self.chance, self.cap = chance, cap
        self.memory = SharedMemory.create(cap, between_processes=True)
        self.wakes = []
        self.queue = core.Queue(
            self.memory.queue_area(), cap, cap, cap // 4, lambda: self.wakes.append(self.position)
        )
        root = core.Appender(self.queue, 0, 0, None, NoShortcuts())
        self.appenders = [root, core.Appender(self.queue, 1, 7, root, NoShortcuts())]
        self.consumer = Consumer(self.memory)
        self.counters = [0, 7]
        self.open_step = 0  # The root's first step that no `log` has ended.
        self.rows = []  # The position after each, its stream, stamps and values.
        self.marks = set()
        self.batches = deque()
        self.position = self.released = self.rows_released = self.refusals = 0

    def append(self):
        chance, stream = self.chance, self.chance.randrange(2)
        counter, new, rows, position = self.counters[stream], [], [], self.position
        open_step = self.open_step
        for _ in range(chance.choice([1, 1, 1, 3])):
            size = chance.choice([0, 10, 1000, blocks.BLOCK_BYTES - 50, self.cap // 4])
            values = {"text": chance.randbytes(chance.randint(size // 2, size) // 2).hex()}
            step = chance.choice([None, None, chance.randrange(-5, 500)])
            advance = chance.choice([0, 1, None])
            new.append(records.pack(records.ROW, values, step, advance))
            at = counter if step is None else step
            counter = counter if advance is None else max(counter, at) + advance
            if not stream and advance is not None:
                open_step = max(open_step, counter, -1 if step is None else step + 1)
            position += new[-1].size
            stamps = {"iter": at, "_time": 1.5} | ({"_root_iter": open_step} if stream else {})
            rows.append((position, stream, stamps | values))
        fits = self.position == self.released or position - self.released <= self.cap
        outcome = self.appenders[stream].append(new, None, None, 1.5, False)
        assert outcome == ("accepted" if fits else "full")
        if fits:
            self.counters[stream], self.position = counter, position
            self.rows, self.open_step = self.rows + rows, open_step
        self.refusals += not fits

    def mark(self):
        assert self.queue.mark(self.position + 1) == "stale"
        assert self.queue.mark(self.position) == "accepted"
        self.position += records.HEAD.size
        self.marks.add(self.position)

    def cut(self):
        assert self.consumer.accepted() == self.position
        if batch := self.consumer.cut(self.position, self.chance.choice([100, 100_000, 3_000_000])):
            assert batch.ends_at_mark == (batch.end in self.marks)
            assert not any(batch.start < mark < batch.end for mark in self.marks)
            self.batches.append(batch)
        else:
            assert self.consumer.position == self.position

    def release(self):
        """The bytes are checked last of all, when later appends have had every chance at them."""
        if self.batches:
            batch = self.batches.popleft()
            found = records.unpack(b"".join(self.consumer.read(batch)))
            expected = [row[1:] for row in self.rows if batch.start < row[0] <= batch.end]
            assert [(head.stream, head.stamps() | values) for head, values in found] == expected
            assert batch.rows == len(expected)
            self.consumer.release(batch)
            self.released, self.rows_released = batch.end, self.rows_released + batch.rows
            self.rows = [row for row in self.rows if row[0] > batch.end]

    def restart(self):
        self.consumer = Consumer(self.memory)
        self.batches.clear()
        assert self.consumer.position == self.released

    def check(self):
        assert self.queue.accepted() == (self.position, self.rows_released + len(self.rows))
        assert [appender.iter for appender in self.appenders] == self.counters
        assert self.memory.words[WRITTEN_BYTES] == self.released
        assert self.memory.words[WRITTEN_ROWS] == self.rows_released


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("cap", [1 << 16, 1 << 20, 12 << 20])
@pytest.mark.parametrize("seed", range(3))
def test_every_record_comes_out_once_in_order(core, cap, seed):
    chance = random.Random(seed)
    model = Model(core, chance, cap)
    actions = [model.append, model.mark, model.cut, model.release, model.restart]
    for phase in range(12):
        weights = [30, 1, 2, 2, 0.2] if phase % 2 else [4, 1, 10, 10, 0.2]
        for action in chance.choices(actions, weights, k=60):
            action()
            model.check()
    while model.released < model.position:
        model.cut()
        model.release()
    model.check()
    assert model.refusals and model.wakes and not model.rows
    assert model.position > 2 * cap


@pytest.fixture(params=CORES)
def ends(request):
    memory = SharedMemory.create(1 << 16, between_processes=False)
    queue = request.param.Queue(memory.queue_area(), 1 << 16, 1 << 16, 1 << 20, None)
    return queue, request.param.Appender(queue, 0, 0, None, NoShortcuts()), Consumer(memory)


def row(values, step=None, advance=1):
    return [records.pack(records.ROW, values, step, advance)]


def test_only_the_values_that_were_taken_leave_the_pending_row(ends):
    _, appender, _ = ends
    appender.pending.update(a=1.5, b=2.5, none=None)
    taken = appender.turn, appender.iter, appender.pending.copy()
    appender.pending.update(b=3.5, c=None)
    assert appender.append(row(taken[2]), None, taken, None, False) == "accepted"
    assert appender.append(row(taken[2]), None, taken, None, False) == "stale"
    assert appender.append(row({}), None, (appender.turn, 0, {}), None, False) == "stale"
    assert (appender.iter, appender.pending) == (1, {"b": 3.5, "c": None})


def test_a_close_goes_past_the_cap_and_the_refusal_but_not_past_the_ring(ends):
    queue, appender, consumer = ends
    queue.refuse("closed")
    assert appender.append(row({}), None, None, None, False) == queue.mark(0) == "closed"
    count = 0
    while (
        appender.append(row({"n": count, "text": "x" * 50_000}), None, None, None, True) != "full"
    ):
        count += 1
    found = records.unpack(b"".join(consumer.read(consumer.cut(consumer.accepted(), 1 << 30))))
    assert [values["n"] for _, values in found] == list(range(count))
    assert count * 50_000 > 7 << 20
    queue.release()
    assert appender.append(row({}), None, None, None, True) == "closed"


def test_the_counter_stops_at_its_limit(ends):
    _, appender, _ = ends
    appender.iter = MAX_STEP - 1
    assert appender.append(row({}) * 2, None, None, None, False) == "out of steps"
    assert appender.append(row({}), None, None, None, False) == "accepted"
    assert appender.append([records.no_record(None, 1)], None, None, None, False) == "out of steps"
    assert appender.append(row({}, 5, 0), None, None, None, False) == "accepted"
    assert appender.iter == MAX_STEP


@pytest.mark.parametrize("dtype", ["u1", ">f2", "f4", "f8", "?"])
def test_arrays_of_any_layout_arrive_in_c_order(ends, dtype):
    _, appender, consumer = ends
    whole = np.random.default_rng(0).integers(0, 100, (30, 20, 7)).astype(dtype)
    views = [whole, whole.T, whole[::-2, :, 1], whole[:, ::3], whole[:0], whole[1, 2, 3, ...]]
    for view in [*views, np.broadcast_to(whole[0, 0], (900, 7))]:
        record = records.pack(records.ROW, {"a": view}, None, 1)
        assert appender.append([record], None, None, None, False) == "accepted"
        batch = consumer.cut(consumer.accepted(), 1 << 20)
        ((_, values),) = records.unpack(b"".join(consumer.read(batch)))
        assert values == {"a": view.tolist()}
        consumer.release(batch)
