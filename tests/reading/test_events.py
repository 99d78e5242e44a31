"""Event files that TensorBoard's own classes encoded."""

import random

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from steptally import open_run

FORMS = {
    "simple": lambda x: {"simple_value": x},
    "float32": lambda x: {"tensor": make_tensor_proto(np.float32(x))},
    "float64": lambda x: {"tensor": make_tensor_proto(np.float64(x))},
    "int64": lambda x: {"tensor": make_tensor_proto(np.int64(x))},
    "half": lambda x: {"tensor": TensorProto(dtype=19, half_val=[np.float16(x).view("u2")])},
    "content": lambda x: {"tensor": TensorProto(dtype=1, tensor_content=np.float32(x).tobytes())},
}


def write(path, events):
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for step, values in events:
            summary = Summary(value=[Summary.Value(tag=tag, **form) for tag, form in values])
            writer.write(Event(wall_time=1.5, step=step, summary=summary).SerializeToString())
    return open_run(path)


@pytest.mark.parametrize("form", FORMS)
def test_simple_and_tensor_scalars_give_the_same_series(tmp_path, form):
    steps, values = [0, 1, -5, 1 << 40], [0, 3, -2, 100]
    events = [(step, [("x", FORMS[form](x))]) for step, x in zip(steps, values, strict=True)]
    assert write(tmp_path / "any name", events).series("x") == (steps, values)


def test_a_matrix_is_not_a_scalar_and_a_tag_is_not_the_step(tmp_path):
    matrix = {"tensor": make_tensor_proto(np.ones((2, 2), np.float32))}
    run = write(tmp_path / "a", [(7, [("m", matrix), ("iter", {"simple_value": 2})])])
    assert list(run.rows()) == [{"iter": 7, "_time": 1.5, "iter_": 2}]


def test_a_long_mixed_file_reads_alike_in_bulk_and_row_by_row(tmp_path):
    generator = random.Random(0)
    tags, forms = ["a", "b", "ab", "loss/x"], list(FORMS.values())
    expected, events = {tag: ([], []) for tag in tags}, []
    for index in range(4000):
        step = generator.choice([index, index, 0, -index, index << 30])
        values = {tag: generator.randrange(-9, 9) for tag in generator.sample(tags, 1 + index % 2)}
        events.append((step, [(tag, generator.choice(forms)(x)) for tag, x in values.items()]))
        for tag, x in values.items():
            expected[tag][0].append(step)
            expected[tag][1].append(x)
    run = write(tmp_path / "events.out.tfevents.1", events)
    rows = list(run.rows())
    for tag in tags:
        assert run.series(tag) == expected[tag]
        assert [row[tag] for row in rows if tag in row] == expected[tag][1]
