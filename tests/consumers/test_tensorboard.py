"""TensorBoard's own loader, and its Python and Rust servers on loopback."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_ndarray

from steptally import EventStorage
from steptally.sinks import TensorBoard

from support import events, json_rows, wait_until


def load(directory):
    return EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()


def test_the_bytes_of_a_known_record():
    assert TensorBoard().encode([{"iter": 3, "_time": 1.0, "a": 0.5}]).hex() == (
        "1700000000000000e7cef81e09000000000000f03f10032a0a0a080a0161150000003fa4692d17"
    )


def test_the_loader_reads_every_kind_of_value(run):
    with EventStorage(run) as storage:
        storage.log({"zero": 0.0, "yes": True, "nan": math.nan, "nested": {"é x": 2}, "text": "no"})
        storage.stream("side").log({"a": 1.5})
        storage.put_histogram("histogram", [0, 1, 1, 4])
        storage.put_text("note", "héllo")
        storage.put_tensor("tensor", np.arange(6, dtype=np.int16).reshape(2, 3))
    loaded = load(run)
    scalars = {tag: loaded.Scalars(tag)[0].value for tag in loaded.Tags()["scalars"]}
    assert repr(scalars) == "{'zero': 0.0, 'yes': 1.0, 'nan': nan, 'nested/é x': 2.0}"
    assert loaded.Scalars("zero")[0].wall_time == json_rows(run)[0]["_time"]
    histogram = loaded.Histograms("histogram")[0].histogram_value
    assert (histogram.min, histogram.max, histogram.sum, histogram.sum_squares) == (0, 4, 6, 18)
    assert loaded.Tensors("note")[0].tensor_proto.string_val == ["héllo".encode()]
    assert make_ndarray(loaded.Tensors("tensor")[0].tensor_proto).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert load(run / "side").Scalars("a")[0].value == 1.5


def test_serialized_events_pass_through_in_order(run):
    ready_made = Event(step=1, summary=Summary(value=[Summary.Value(tag="n", simple_value=1)]))
    with EventStorage(run) as storage:
        storage.log({"n": 0})
        storage.put_serialized("tensorboard", ready_made.SerializeToString())
        storage.log({"n": 2}, step=2)
        for sink, data in (("mindspore", b""), ("jsonl", b""), ("tensorboard", b"\x2a\x7f")):
            with pytest.raises(ValueError, match=sink):
                storage.put_serialized(sink, data)
    assert events(run)[2] == ready_made
    assert [point.value for point in load(run).Scalars("n")] == [0, 1, 2]
    assert [row["n"] for row in json_rows(run)] == [0, 2]


@contextmanager
def server(logdir, rust):
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1"]
    command += ["--port=0", f"--load_fast={str(rust).lower()}", "--reload_interval=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            url = next(m[0] for line in process.stderr if (m := re.search(r"http://127\S+/", line)))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def get(route, **query):
                with suppress(urllib.error.HTTPError):  # Not loaded yet.
                    address = f"{url}data/plugin/{route}?{urllib.parse.urlencode(query)}"
                    with opener.open(address) as response:
                        return json.load(response)

            yield get
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # The Rust server is its child.


@pytest.mark.slow
@pytest.mark.parametrize("rust", [True, False], ids=["rust", "python"])
def test_a_server_shows_everything_and_one_history_after_a_resume(tmp_path, rust):
    def train(steps, value, **options):
        with EventStorage(tmp_path / "run", config={"lr": 0.5, "opt": "sgd"}, **options) as storage:
            for _ in range(steps):
                storage.stream("episodes").log({"v": value})
                storage.log({"v": value})
            storage.put_histogram("histogram", [1, 2], step=0)
            storage.put_image("image", np.zeros((2, 2)), step=0)
            storage.put_video("video", np.eye(2)[:, None, :], step=0)
            storage.put_audio("audio", np.zeros(8), step=0, sample_rate=8000)
            storage.put_text("text", "hello", step=0)

    def shows(get, expected):
        def points(run):
            return [point[1:] for point in get("scalars/scalars", run=run, tag="v") or ()]

        wait_until(lambda: points("run") == points("run/episodes") == expected)

    clean = [[step, 1 + (step >= 8)] for step in range(15)]
    train(12, 1)
    with server(tmp_path, rust) as get:
        shows(get, [[step, 1] for step in range(12)])
        train(7, 2, resume=8)
        shows(get, clean)
    with server(tmp_path, rust) as get:
        shows(get, clean)
        assert wait_until(lambda: get("histograms/histograms", run="run", tag="histogram"))
        assert wait_until(lambda: get("images/images", run="run", tag="image"))
        assert wait_until(lambda: get("images/images", run="run", tag="video"))
        assert wait_until(lambda: get("audio/audio", run="run", tag="audio"))
        assert "hello" in wait_until(lambda: get("text/text", run="run", tag="text"))[0]["text"]
        experiment = get("hparams/experiment", request='{"experimentName": ""}')
        assert sorted(info["name"] for info in experiment["hparamInfos"]) == ["lr", "opt"]
