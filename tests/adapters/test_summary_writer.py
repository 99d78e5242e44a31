import copy
import io
import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from adapters.pages import board, hparams, run_examples, scalars, shown
from steptally import open_run, read_stats
from steptally.integrations.tensorboard import SummaryWriter

from support import json_rows, logged


def pixels(directory, tag):
    return np.asarray(Image.open(io.BytesIO(board(directory).Images(tag)[0].encoded_image_string)))


def test_flush_puts_scalars_in_the_files(run):
    with SummaryWriter(logdir=run) as writer:
        writer.add_scalar("a", 0.5)
        writer.add_scalar("a", np.array([1.5]), np.int64(1))
        writer.add_scalar("a", np.float32(2.5), 2.9, walltime=1000.0, new_style=True)
        writer.flush()
        assert scalars(run, "a") == [(0, 0.5), (1, 1.5), (2, 2.5)]
        assert board(run).Scalars("a")[2].wall_time == json_rows(run)[2]["_time"] == 1000.0


def test_images_in_any_layout(run):
    image = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    with SummaryWriter(run) as writer:
        writer.add_image("chw", image.transpose(2, 0, 1) / 255)
        writer.add_image("wh", image[:, :, 0].T, dataformats="WH")
        writer.add_images("grid", np.stack([image] * 9), dataformats="NHWC")
        writer.add_images("listed", [image, image], dataformats="HWC")
        writer.add_figure("figure", Figure((2, 1), dpi=10))
    assert (pixels(run, "chw") == image).all()
    assert (pixels(run, "wh") == image[:, :, 0]).all()
    assert pixels(run, "grid").shape == (4, 32, 3)
    assert (pixels(run, "grid")[2:, :4] == image).all()
    assert pixels(run, "listed").shape == (2, 8, 3)
    assert pixels(run, "figure").shape == (10, 20, 3)


def test_hparams_take_either_originals_arguments(run):
    with SummaryWriter(run) as writer:
        writer.add_hparams({"lr": 0.1, "act": "relu"}, {"best": 1}, None, "torch", 3)
        writer.add_hparams({"lr": 0.2}, {"best": 2}, "tensorboardX", 4)
    assert hparams(run / "torch") == {"lr": 0.1, "act": "relu"}
    assert scalars(run / "torch", "best") == [(3, 1)]
    assert scalars(run / "tensorboardX", "best") == [(4, 2)]


def test_purge_step_rewinds_once(run):
    with SummaryWriter(run) as writer:
        for step in range(4):
            writer.add_scalar("a", 1, step)
            writer.add_scalars("b", {"x": 1}, step)
    writer = SummaryWriter(run, purge_step=2)
    for step in (2, 3):
        writer.add_scalar("a", 2, step)
        writer.add_scalars("b", {"x": 2}, step)
        writer.close()
    assert scalars(run, "a") == scalars(run / "b_x", "b") == [(0, 1), (1, 1), (2, 2), (3, 2)]


def test_no_value_raises(run, warned):
    looped = []
    looped.append(looped)
    with SummaryWriter(run, max_pending_bytes=1 << 16) as writer:
        writer.add_scalar("iter", 1)
        writer.add_scalar("", 2**70)
        writer.add_scalar(5, 1j, walltime=1.0)
        writer.add_scalar("looped", looped)
        for _ in range(2):
            writer.add_scalar("step", 1, float("nan"))
            writer.add_scalar("large", "x" * (1 << 17))
            writer.add_histogram("words", ["a"])
            writer.add_image("flat", np.zeros(3))
            writer.add_graph(None)
    assert [row.popitem() for row in logged(run)] == [
        *[("iter_", 1), ("_", str(2**70)), ("5", "1j"), ("looped", ["<list of 1>"])],
        *[("step", 1)] * 2,
    ]
    assert len(warned) == 5


@pytest.mark.parametrize("tag", ["../../up", "/root", "..", "history.json", "a//b", "x" * 2000])
def test_no_tag_leaves_the_directory(tmp_path, tag):
    run = tmp_path / "deep" / "down" / "run"
    with SummaryWriter(run) as writer:
        writer.add_image(tag, np.zeros((3, 2, 2)))
        writer.add_scalars(tag, {tag: 1})
        writer.add_hparams({"lr": 1}, {"best": 1}, run_name=tag)
    assert all(run in path.parents for path in tmp_path.rglob("*") if path.is_file())
    assert len(board(run).Tags()["images"]) == 1


def test_writers_of_one_process_share_a_directory(run):
    first = SummaryWriter(run)
    first.add_scalar("a", 0, 0)
    with SummaryWriter(run) as second:
        second.add_scalar("a", 1, 1)
        first.add_scalar("a", 2, 2)
    first.add_scalar("a", 3, 3)
    with pickle.loads(pickle.dumps(first)) as unpickled:
        unpickled.add_scalar("a", 4, 4)
    assert read_stats(run, "a")[1] == [0, 1, 2, 3, 4]


def test_another_process_gets_a_shard_and_needs_no_close(run, script):
    code = """
        import sys
        from steptally.integrations.tensorboard import SummaryWriter
        SummaryWriter(sys.argv[1]).add_scalar("a", 1, 1)
    """
    with SummaryWriter(run) as writer:
        writer.add_scalar("a", 0, 0)
        (other := script(code, run)).finish()
    assert open_run(run).shards == [f"process{other.pid}"]
    assert read_stats(run, "a") == ([0, 1], [0, 1])


def test_write_to_disk_false_writes_nothing(run):
    with SummaryWriter(run, write_to_disk=False) as writer:
        writer.add_scalar("a", 1)
    assert not run.exists()


def test_a_bad_option_is_refused_at_once(run):
    with pytest.raises(ValueError, match="sink"):
        SummaryWriter(run, sinks=["parquet"])


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("summary-writer.md")
    tags = board(tmp_path / "runs" / "switched").Tags()
    assert (tags["histograms"], tags["images"], tags["tensors"]) == (
        ["weights"],
        ["sample"],
        ["note"],
    )


class Touchy:
    """Like an attribute dictionary, it answers a probe with the wrong error."""

    def __getattr__(self, name):
        raise KeyError(name)

    def __str__(self):
        return "touchy"


def test_a_value_that_raises_when_probed_becomes_text(run, warned):
    circle = {}
    circle["self"] = circle
    with SummaryWriter(run, comet_config={"disabled": True}) as writer:
        writer.add_scalar("a", Touchy(), 1)
        writer.add_hparams({"lr": 0.5, "odd": Touchy(), "circle": circle}, {}, run_name="trial")
    assert logged(run) == [{"iter": 1, "a": "touchy"}]
    assert hparams(run / "trial").items() >= {"lr": 0.5, "odd": "touchy"}.items()
    assert warned == []


def test_an_unusable_walltime_costs_no_point(run):
    with SummaryWriter(run) as writer:
        for step, walltime in enumerate([float("nan"), float("inf"), 10**400, "noon"]):
            writer.add_scalar("a", 1, step, walltime)
    assert [(row["iter"], row["_time"] > 0) for row in json_rows(run)] == [
        (step, True) for step in range(4)
    ]


def test_the_command_shows_what_was_added(run):
    for session in range(2):
        with SummaryWriter(run) as writer:
            for step in range(2 * session, 2 * session + 2):
                writer.add_text("note", "hello", step)
                writer.add_scalar("loss", 1 / (1 + step), step, walltime=1000.0 - step)
                writer.add_scalars("acc", {"train": step}, step)
                writer.add_histogram("weights", np.arange(2 + step), step)
    counts, panels, compared = shown(run)
    assert counts["loss"] == counts["note"] == counts["acc_train:acc"] == [4]
    assert panels == list(compared["metrics"]) == ["loss", "acc_train:acc"]


def test_a_deep_copy_is_the_same_writer(run):
    with SummaryWriter(run) as writer:
        for step in range(3):
            assert copy.deepcopy({"log": writer})["log"] is writer
            writer.add_scalar("a", 1, step)
    assert len(list(run.glob("*tfevents*"))) == 1


def test_hparams_lose_their_secrets_and_only_the_entry_past_a_limit(run):
    tree = 1
    for _ in range(40):
        tree = [tree, tree]
    with SummaryWriter(run) as writer:
        writer.add_hparams({"lr": 0.5, "hub_token": "made-up", "tree": tree}, {}, run_name="trial")
    assert hparams(run / "trial") == {"lr": 0.5, "hub_token": "***", "tree": "<list of 2>"}


def test_keys_that_collide_keep_both_values(run):
    with SummaryWriter(run) as writer:
        writer.add_scalar("hit", {0: 1, "0": 2})
    assert logged(run) == [{"iter": 0, "hit": {"0_": 1, "0": 2}}]
