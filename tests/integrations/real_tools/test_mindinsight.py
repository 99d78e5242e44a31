"""MindInsight's own parser reads our summary files. It needs an environment of its own."""

import json
import math
import os
import stat
import subprocess

import numpy as np
import pytest

from steptally import EventStorage

PYTHON = os.environ.get("MINDINSIGHT_PYTHON")

PARSE = """
import json, sys
from mindinsight.datavisual.data_access.file_handler import FileHandler
from mindinsight.datavisual.data_transform.ms_data_loader import _SummaryParser

file, found = FileHandler(sys.argv[1], "rb"), []
while (payload := _SummaryParser.event_load(file)) is not None:
    for event in _SummaryParser._event_parse(payload, "file"):
        value = event.value
        if event.plugin_name == "image":
            value = [value.height, value.width, value.encoded_image.hex()]
        elif event.plugin_name == "histogram":
            value = [value.min, value.max, value.count]
        elif event.plugin_name == "tensor":
            value = value.tensor_value.tolist()
        found.append([event.tag, event.step, value])
print(json.dumps(found))
"""


@pytest.mark.skipif(not PYTHON, reason="`make test-integrations` sets MINDINSIGHT_PYTHON")
@pytest.mark.parametrize("in_stream", [False, True])
def test_mindinsight_reads_the_values_logged(run, tmp_path, in_stream):
    with EventStorage(run, sinks=["mindspore", "jsonl"]) as root:
        storage = root.stream("side") if in_stream else root
        storage.log({"loss": 0.0, "eval": {"acc": math.inf}})
        storage.put_histogram("weights", [0, 1, 4, math.nan])
        storage.put_tensor("matrix", np.arange(4).reshape(2, 2))
        storage.put_image("picture", np.zeros((2, 5), np.uint8))
        # Event{wall_time: 1.0, step: 7, summary{value{tag: "a", scalar_value: 0.5}}}
        ready_made = bytes.fromhex("09000000000000f03f10072a0a0a080a01611d0000003f")
        storage.put_serialized("mindspore", ready_made)
        storage.log({"loss": 0.25}, step=8)
    (path,) = storage.output_dir.glob("events.out.events.summary.*_MS")
    (png,) = (storage.output_dir / "picture").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    environment = os.environ | {"HOME": str(tmp_path)}  # MindInsight keeps a log there.
    done = subprocess.run([PYTHON, "-c", PARSE, path], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout.splitlines()[-1]) == [
        ["loss/scalar", 0, 0.0],
        ["eval/acc/scalar", 0, math.inf],
        ["weights/histogram", 1, [0, 4, 3]],
        ["matrix/tensor", 1, [[0, 1], [2, 3]]],
        ["picture/image", 1, [2, 5, png.read_bytes().hex()]],
        ["a/scalar", 7, 0.5],
        ["loss/scalar", 8, 0.25],
    ]
