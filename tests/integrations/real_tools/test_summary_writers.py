"""The same calls, to our SummaryWriter and to the two that it replaces."""

import inspect
import io
import pickle

import numpy as np
import pytest
import tensorboardX
import torch
from google.protobuf import text_format
from integrations.pages import board, hparams, scalars
from matplotlib import pyplot
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.projector import ProjectorConfig
from tensorboard.util.tensor_util import make_ndarray
from torch.utils import tensorboard
from torch.utils.tensorboard._utils import _prepare_video

from steptally import open_run
from steptally.integrations.tensorboard import SummaryWriter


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
    for name in {name for name in dir(ours) if name.startswith("add_")} & set(dir(original)):
        _, *names = inspect.signature(getattr(original, name)).parameters
        inspect.signature(getattr(ours, name)).bind(**dict.fromkeys(names))


def write_every_kind(kind, directory):
    torch.manual_seed(0)
    pixels, values = torch.randint(256, (11, 3, 16, 20), dtype=torch.uint8), torch.randn(500)
    figure, axes = pyplot.subplots(figsize=(2, 1))
    axes.plot([0, 1])
    with kind(str(directory)) as writer:
        writer.add_scalar("shared", 0.5, 1, walltime=1000.0)
        writer.add_text("shared", "*text*", 1)
        writer.add_scalars("a/b", {"c/d": 1.0, "e": 2.0}, 2)
        writer.add_tensor("tensor", values[:6].reshape(2, 3), 3)
        for number, bins in enumerate(["tensorflow", "auto", 7, [-1, 0, 0.5, 1]]):
            for max_bins in (None, 3, 50):
                writer.add_histogram(f"h{number}/{max_bins}", values, 4, bins, max_bins=max_bins)
        writer.add_histogram_raw("raw", 0, 3, 4, 6, 14, [1, 2, 3], [1, 1, 2], 5)
        writer.add_image("/image", pixels[0], 6)
        writer.add_images("grid", pixels, 7)
        writer.add_image_with_boxes("boxes", pixels[0], torch.tensor([[1, 1, 9, 9]]), 8, labels="x")
        writer.add_figure("figure", figure, 9)
        writer.add_audio("audio", values.tanh()[None], 10, sample_rate=8000)
        writer.add_graph(torch.nn.Linear(2, 1), torch.ones(1, 2))
        for step in (11, 12):
            writer.add_embedding(values[:22].reshape(11, 2), range(11), pixels / 255, step, "e/f")
        writer.add_pr_curve("curve", values > 0, values.sigmoid(), 13)
        writer.add_pr_curve_raw("raw curve", *torch.rand(6, 5), 14, num_thresholds=5)
        writer.add_custom_scalars({"all": {"chart": ["Multiline", ["shared"]]}})
        writer.add_custom_scalars_multilinechart(["shared"])
        writer.add_custom_scalars_marginchart(["shared"] * 3)
        writer.add_mesh(
            "mesh", torch.rand(1, 3, 3), faces=torch.tensor([[[0, 1, 2]]]), global_step=15
        )
    assert not pyplot.fignum_exists(figure.number)
    return EventMultiplexer().AddRunsFromDirectory(str(directory)).Reload()


def as_shown(runs, run, tag):
    plugin, points = runs.SummaryMetadata(run, tag).plugin_data, []
    for event in runs.Tensors(run, tag):
        value = make_ndarray(event.tensor_proto)
        if plugin.plugin_name == "images":
            value = np.asarray(Image.open(io.BytesIO(value[2])))
        points.append((event.step, value.ravel().tolist(), value.squeeze().shape))
    return plugin.plugin_name, plugin.content, points


def test_tensorboard_shows_every_kind_as_it_does_pytorchs(tmp_path):
    ours = write_every_kind(SummaryWriter, tmp_path / "ours")
    theirs = write_every_kind(tensorboard.SummaryWriter, tmp_path / "theirs")
    assert ours.Runs() == theirs.Runs()
    for run, found in theirs.Runs().items():
        for tag in found["tensors"]:
            assert as_shown(ours, run, tag) == as_shown(theirs, run, tag), tag
    assert ours.Tensors(".", "shared")[0].wall_time == 1000
    assert [node.name for node in ours.Graph(".").node] == [
        node.name for node in theirs.Graph(".").node
    ]
    projector = [*(tmp_path / "theirs").glob("0*/*/*"), tmp_path / "theirs/projector_config.pbtxt"]
    assert len(projector) == 7
    for path in projector:
        twin = tmp_path / "ours" / path.relative_to(tmp_path / "theirs")
        assert twin.read_bytes() == path.read_bytes()
    assert open_run(tmp_path / "ours").series("shared")[1] == [0.5, "*text*"]


@pytest.mark.parametrize("count", [1, 2, 3, 5, 17])
def test_videos_are_tiled_as_pytorch_would(run, count):
    """Its own `add_video` needs a moviepy that is years old, so this judges by its frames."""
    videos = torch.randint(2, (count, 3, 3, 8, 6), generator=torch.manual_seed(0)).float()
    with SummaryWriter(run) as writer:
        writer.add_video("video", videos)
    gif = Image.open(io.BytesIO(board(run).Images("video")[0].encoded_image_string))
    frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    assert np.array_equal(frames, _prepare_video(videos.numpy()) * 255)
    assert gif.info["duration"] == 250


def test_a_bad_value_of_a_rare_kind_warns_once_and_costs_nothing(run, warned):
    with SummaryWriter(run) as writer:
        for step in range(2):
            writer.add_mesh("mesh", torch.ones(3), global_step=step)
            writer.add_embedding(torch.ones(2, 2), ["one"], tag="words")
            writer.add_onnx_graph("missing.onnx")
            writer.add_scalar("a", 1, step)
        pickle.dumps(writer)
    assert [text.split("'")[1] for text in warned] == ["mesh", "words", "missing.onnx"]
    assert scalars(run, "a") == [(0, 1), (1, 1)]


def test_a_rewind_takes_later_embeddings_off_the_projectors_list(tmp_path):
    def embed(steps, **options):
        with SummaryWriter(tmp_path, **options) as writer:
            for step in steps:
                writer.add_scalar("loss", 1, step)
                writer.add_embedding(torch.full((2, 2), step), global_step=step, tag="a/b")
        listed = text_format.Parse(
            (tmp_path / "projector_config.pbtxt").read_text(), ProjectorConfig()
        )
        files = sorted(
            path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("0*/*/*.tsv")
        )
        assert [each.tensor_path for each in listed.embeddings] == files
        return [int(file[:5]) for file in files]

    assert embed([1, 2, 3]) == [1, 2, 3]
    assert embed([4, 4]) == [1, 2, 3, 4]
    assert embed([5], purge_step=3) == [1, 2, 5]
