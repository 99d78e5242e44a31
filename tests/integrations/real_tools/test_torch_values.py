"""Real torch tensors as values and media."""

import numpy as np
import torch
from PIL import Image

from steptally import EventStorage

from support import json_rows, logged


def test_tensors_with_and_without_grad(run):
    weight = torch.tensor([1.5], requires_grad=True)
    with EventStorage(run) as storage:
        storage.log(
            {
                "loss": (weight * 2).sum(),
                "one": weight,
                "count": torch.tensor(3),
                "half": torch.ones(2, dtype=torch.bfloat16),
            },
            step=torch.tensor(4),
        )
        storage.observe("seen", weight)
    first, second = logged(run)
    assert first == {"iter": 4, "loss": 3.0, "one": 1.5, "count": 3, "half": [1.0, 1.0]}
    assert second["seen/mean"] == 1.5


def test_a_rollout_of_tensors(run):
    logprobs = torch.tensor([[-0.1, -1e-7], [-torch.inf, 0]], requires_grad=True)
    with EventStorage(run) as storage:
        storage.log({"ids": torch.arange(6)[::2], "logprobs": logprobs.T, "mask": logprobs[1] < 0})
    (row,) = json_rows(run)
    assert (row["ids"], row["mask"]) == ([0, 2, 4], [True, False])
    assert row["logprobs"] == [[-0.1, None], [-1e-7, 0.0]]
    assert row["_nonfinite"] == {"logprobs/0/1": "-inf"}


def test_tensors_as_media(run):
    pixels = torch.ones(3, 5, 6, requires_grad=True)
    with EventStorage(run) as storage:
        storage.put_image("image", pixels)
        storage.put_histogram("histogram", pixels)
        storage.put_tensor("tensor", pixels.permute(1, 2, 0))
    image, histogram, tensor = json_rows(run)
    assert np.array_equal(np.asarray(Image.open(run / image["image"])), np.full((5, 6, 3), 255))
    assert histogram["histogram"]["counts"] == [90]
    assert np.load(run / tensor["tensor"]).shape == (5, 6, 3)
