import copy
import io
import pickle
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from integrations.pages import board, hparams, run_examples, scalars, shown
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


def fill(run, steps, value=1.0, **options):
    with SummaryWriter(run, **options) as writer:
        for step in steps:
            writer.add_scalar("loss", value, step)


def test_purge_step_rewinds_when_the_writer_is_made(run):
    fill(run, range(8))
    train, evaluation = SummaryWriter(run, purge_step=5), SummaryWriter(run, purge_step=5)
    assert read_stats(run, "loss")[0] == list(range(5))
    copied = pickle.dumps(evaluation)
    for step in range(5, 20):
        train.add_scalar("loss", 2.0, step)
    for late in (evaluation, pickle.loads(copied)):
        late.add_scalar("accuracy", 0.9, 19)
        late.close()
    SummaryWriter(run, purge_step=0, write_to_disk=False).close()
    assert read_stats(run, "loss") == (list(range(20)), [1] * 5 + [2] * 15)


@pytest.mark.slow
def test_a_child_process_does_not_rewind_again(run, script):
    code = """
        import multiprocessing, sys
        from steptally.integrations.tensorboard import SummaryWriter

        writer = SummaryWriter(sys.argv[1], purge_step=2)

        def stage(step):
            writer.add_scalar("loss", 2.0, step)
            writer.close()

        if __name__ == "__main__":
            for step, method in enumerate(["spawn", "spawn", "fork"], start=2):
                child = multiprocessing.get_context(method).Process(target=stage, args=[step])
                child.start()
                child.join()
    """
    fill(run, range(4))
    script(code, run).finish()
    assert read_stats(run, "loss") == (list(range(5)), [1, 1, 2, 2, 2])
    assert open_run(run).shards == []


def test_purge_step_leaves_a_run_that_another_process_is_writing(run, script):
    code = """
        import sys
        from steptally.integrations.tensorboard import SummaryWriter
        SummaryWriter(sys.argv[1], purge_step=0).close()
    """
    with SummaryWriter(run) as writer:
        writer.add_scalar("a", 0, 0)
        script(code, run).finish()
    assert (open_run(run).shards, read_stats(run, "a")) == ([], ([0], [0]))


def test_text_and_scalars_can_share_a_tag(run):
    with SummaryWriter(run) as writer:
        writer.add_text("probe", "started", 0)
        writer.add_scalar("probe", 0.25, 0)
    tags = board(run).Tags()
    assert (tags["scalars"], tags["tensors"]) == (["probe"], ["probe/text_summary"])


def test_arrays_past_the_limit_of_a_row_are_encoded_in_the_call(run):
    with SummaryWriter(run, max_pending_bytes=1 << 17) as writer:
        writer.add_histogram("weight", np.arange(100_000), bins=4)
        writer.add_image("image", np.ones((3, 300, 300)))
        writer.add_video("video", np.ones((1, 4, 3, 100, 100)))
    assert json_rows(run)[0]["weight"]["counts"] == [25_000] * 4
    assert pixels(run, "image").shape == (300, 300, 3)
    assert board(run).Images("video")[0].encoded_image_string.startswith(b"GIF")


def test_hparams_are_the_config_of_the_run_and_of_the_trial(run):
    with SummaryWriter(run) as writer:
        writer.add_hparams({"lr": 0.1}, {"best": 1}, run_name="first/")
        writer.add_hparams({"lr": 0.2}, {"best": 2}, run_name=str(run / "second"))
        writer.add_hparams({"lr": 0.3}, {"best": 3}, run_name=".")
    for name, rate, best in (("first", 0.1, 1), ("second", 0.2, 2), (".", 0.3, 3)):
        assert open_run(run / name).config == hparams(run / name) == {"lr": rate}
        assert scalars(run / name, "best") == [(0, best)]


def test_media_keep_their_walltime_and_need_no_torch(run, script):
    code = """
        import sys
        import numpy as np
        from steptally.integrations.tensorboard import SummaryWriter

        with SummaryWriter(sys.argv[1]) as writer:
            writer.add_video("video", np.zeros((3, 2, 1, 4, 4)), walltime=7)
            writer.add_audio("audio", np.zeros((1, 9)), walltime=7)
            writer.add_tensor("tensor", np.eye(2), walltime=7)
            writer.add_histogram("auto", np.arange(9), bins="auto", walltime=7)
            writer.add_histogram_raw("raw", 0, 2, 3, 3, 5, [1, 2], [1, 2], walltime=7)
        assert "torch" not in sys.modules
    """
    assert script(code, run).finish()[1] == ""
    assert [row["_time"] for row in json_rows(run)] == [7] * 5
    assert json_rows(run)[-1]["raw"]["edges"] == [0, 1, 2]


def test_without_torch_a_rare_kind_warns_once(run, warned, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with SummaryWriter(run) as writer:
        for step in range(2):
            writer.add_pr_curve("curve", np.ones(2), np.ones(2), step)
            writer.add_scalar("a", 1, step)
    assert len(warned) == 1 and "'curve'" in warned[0] and "needs torch" in warned[0]
    assert len(json_rows(run)) == 2


def test_the_file_writer_takes_ready_made_summaries(run):
    summary = Summary(value=[Summary.Value(tag="a", simple_value=0.5)])
    with SummaryWriter(run) as writer:
        writer.file_writer.add_summary(summary, 3)
        writer.file_writer.add_event(Event(step=4, summary=summary))
        writer.file_writer.add_event(Event(step=4, summary=summary), 5)
    assert scalars(run, "a") == [(3, 0.5), (4, 0.5), (5, 0.5)]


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
            writer.add_openvino_graph(None)
    assert [row.popitem() for row in logged(run)] == [
        *[("iter_", 1), ("_", str(2**70)), ("5", "1j"), ("looped", ["<list of 1>"])],
        *[("step", 1)] * 2,
    ]
    subjects = ["_", "5", "looped", "nan", "large", "words", "flat", "add_openvino_graph"]
    assert [text.split()[0].strip("'") for text in warned] == subjects


@pytest.mark.parametrize("tag", ["../../up", "/root", "..", "history.json", "a//b", "x" * 2000])
def test_no_tag_leaves_the_directory(tmp_path, tag):
    run = tmp_path / "deep" / "down" / "run"
    with SummaryWriter(run) as writer:
        writer.add_image(tag, np.zeros((3, 2, 2)))
        writer.add_scalars(tag, {tag: 1})
        writer.add_hparams({"lr": 1}, {"best": 1}, run_name=tag)
    assert all(run in path.parents for path in tmp_path.rglob("*") if path.is_file())
    (shown_tag,) = board(run).Tags()["images"]
    assert shown_tag == tag or len(tag) > 1024
    assert (run / json_rows(run)[0][shown_tag]).is_file()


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
        ["note/text_summary"],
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
    assert len(warned) == 1 and warned[0].startswith("'a' is stored as text")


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


def test_text_keeps_its_key_with_event_files_alone(run):
    with SummaryWriter(run, sinks=["tensorboard"]) as writer:
        writer.add_text("note", "hello", 1)
    assert read_stats(run, "note") == ([1], ["hello"])


def test_histograms_have_30_bins_unless_asked(run):
    with SummaryWriter(run) as writer:
        for step, bins in enumerate([(), (None,), (7,)]):
            writer.add_histogram("h", np.arange(100.0), step, *bins)
    assert [len(counts) for counts in read_stats(run, "h/counts")[1]] == [30, 30, 7]


def test_a_scalar_that_is_no_number_is_kept_and_warns_once(run, warned):
    values = {"number": np.ones(1), "vector": np.ones(2), "text": "0.5", "none": None}
    with SummaryWriter(run) as writer:
        for step in range(2):
            for tag, value in values.items():
                writer.add_scalar(tag, value, step)
    assert [read_stats(run, tag)[1][1] for tag in list(values)[:3]] == [1, [1, 1], "0.5"]
    assert [text.split("'")[1] for text in warned] == ["vector", "text", "none"]
