"""The same calls, to our SummaryWriter and to the two that it replaces."""

import inspect
import io

import numpy as np
import pytest
import tensorboardX
import torch
from adapters.pages import board, hparams, scalars
from PIL import Image
from torch.utils import tensorboard

from steptally.integrations.tensorboard import SummaryWriter

METHODS = ["add_scalar", "add_scalars", "add_histogram", "add_image", "add_text", "add_hparams"]


def write(kind, directory):
    with kind(str(directory)) as writer:
        writer.add_scalar("a/b", torch.tensor([0.25], requires_grad=True), torch.tensor(3).item())
        writer.add_scalars("pair", {"x": torch.tensor(1.0)}, 4)
        writer.add_histogram("h", torch.arange(10, dtype=torch.float32), 5)
        writer.add_image("i", torch.arange(24, dtype=torch.uint8).reshape(3, 2, 4), 6)
        writer.add_hparams({"lr": 0.5, "on": True}, {"best": 1.0})
    found = board(directory)
    (pair,) = (path for path in directory.rglob("*x") if path.is_dir())
    (trial,) = directory.glob("[0-9]*")
    histogram = found.Histograms("h")[0].histogram_value
    return {
        "scalars": [scalars(directory, "a/b"), scalars(pair, "pair"), scalars(trial, "best")],
        "histogram": (histogram.min, histogram.max, histogram.num, histogram.sum),
        "image": np.array(
            Image.open(io.BytesIO(found.Images("i")[0].encoded_image_string))
        ).tolist(),
        "hparams": hparams(trial),
    }


@pytest.mark.parametrize("original", [tensorboard.SummaryWriter, tensorboardX.SummaryWriter])
def test_tensorboard_reads_the_same(original, tmp_path):
    assert write(SummaryWriter, tmp_path / "ours") == write(original, tmp_path / "theirs")


@pytest.mark.parametrize("original", [tensorboard.SummaryWriter, tensorboardX.SummaryWriter])
def test_every_method_and_argument_is_taken(original, tmp_path):
    ours = SummaryWriter(tmp_path)
    assert all(hasattr(ours, name) for name in dir(original) if name.startswith("add_"))
    for name in METHODS:
        _, *names = inspect.signature(getattr(original, name)).parameters
        inspect.signature(getattr(ours, name)).bind(**dict.fromkeys(names))
