"""The wandb layer's tables and media. TensorBoard's loader judges the media."""

import argparse
import io
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from matplotlib.figure import Figure

from integrations.pages import board, hparams
from steptally import open_run, open_runs, read_stats
from steptally.integrations import wandb
from steptally.integrations.tensorboard import SummaryWriter
from steptally.schema.layout import MAX_ROW_BYTES

from support import Tensor

pytestmark = pytest.mark.usefixtures("wandb_here")

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)


def lines(run, stream, *keys):
    return [tuple(row.get(key) for key in keys) for row in open_run(run.dir).stream(stream).rows()]


def picture(run, key):
    return PIL.Image.open(io.BytesIO(board(run.sync_dir).Images(key)[0].encoded_image_string))


@pytest.mark.parametrize("mode", ["IMMUTABLE", "INCREMENTAL", "MUTABLE"])
def test_a_table_that_is_logged_again(warned, mode):
    table = wandb.Table(columns=["text"], log_mode=mode)
    with wandb.init() as run:
        for step, text in ((0, "a"), (10, "b")):
            table.add_data(text)
            wandb.log({"eval/samples": table}, step=step)
            wandb.log({"eval/samples": table, "loss": 1}, step=step)
        with pytest.raises(ValueError, match="cell"):
            table.add_data(1, 2)
    assert lines(run, "eval/samples", "_root_iter", "text") == [(0, "a"), (10, "b")]
    assert not warned and read_stats(run.dir, "loss")[0] == [0, 10]
    with wandb.init() as other:
        other.summary["samples"] = table
    assert lines(other, "samples", "text") == [("a",), ("b",)]


@pytest.mark.parametrize(
    ("tables", "stored"),
    [
        (["a", "ab", "ab", "abcd"], ["a", "b", "", "cd"]),
        (["ab", "c", "cd"], ["ab", "c", "d"]),
        (["ab", "xbc"], ["ab", "xbc"]),
        (["a", "a"], ["a", "a"]),  # Two evaluations may well agree.
        (["a", "", "aa"], ["a", "", "a"]),
    ],
)
def test_a_rebuilt_table_adds_only_its_new_rows_also_after_a_resume(tables, stored):
    def cells(text):
        picture = wandb.Image(np.full((2, 2), ord(text), np.uint8))
        return [text, [{"role": "user"}], np.arange(3), picture, float("nan")]

    for step, texts in enumerate(tables):
        with wandb.init(id="a", resume="allow") as run:
            frame = pd.DataFrame(list(map(cells, texts)), columns=list("tcain"))
            wandb.log({"samples": wandb.Table(dataframe=frame), "loss": 1}, step=step)
    expected = [(step, text) for step, texts in enumerate(stored) for text in texts]
    assert lines(run, "samples", "_root_iter", "t") == expected
    assert len(list(Path(run.sync_dir).rglob("*.png"))) == len(expected)


def test_a_resume_goes_on_after_steps_that_logged_only_a_table():
    with wandb.init(id="a") as run:
        wandb.log({"loss": 1})
        for text in "ab":
            wandb.log({"t": wandb.Table(["text"], [[text]])})
    with wandb.init(id="a", resume="must") as run:
        assert run.step == 3
    with wandb.init(resume_from="a?_step=1") as run:
        assert run.step == 2


def test_an_equal_table_whose_rows_name_their_step_is_a_repeat():
    with wandb.init() as run:
        for step in (1, 2, 2):  # As TRL does at the end of a training.
            wandb.log({"t": wandb.Table(["step", "text"], [[step, "a"]])})
    assert lines(run, "t", "step") == [(1,), (2,)]


def test_a_rewind_takes_the_files_of_later_rows_and_forgets_their_table():
    def log(steps):
        for step in steps:
            cells = [[n, {"page": wandb.Html(f"<p>{n}")}] for n in range(step + 1)]
            film = wandb.Video(io.BytesIO(b"%d" % step), format="mp4")
            wandb.log({"t": wandb.Table(["n", "cell"], cells), "film": film})

    with wandb.init(id="a"):
        log(range(4))
    with wandb.init(resume_from="a?_step=1") as run:
        log([2])
    top = Path(run.sync_dir)
    assert lines(run, "t", "n") == [(0,), (1,), (2,)]
    named = [*(path for (path,) in lines(run, "t", "cell/page")), *read_stats(top, "film")[1]]
    assert sorted(top.glob("[tf]*/step_*")) == sorted(top / path for path in named)
    assert len(list(top.glob(".steptally/rewound/0001/*/step_*"))) == 4


def test_the_data_of_charts():
    truth, scores = [0, 1, 1, 0], [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4], [0.5, 0.5]]
    table = wandb.Table(["x", "y"], [[1, 0.5]])
    with wandb.init() as run:
        wandb.log({
            "line": wandb.plot.line(table, "x", "y", title="a"),
            "own": wandb.plot_table("us/spec", table, {"x": "x"}),
            "series": wandb.plot.line_series([0, 1], [[2, 3], [4, 5]], keys="ab"),
            "matrix": wandb.plot.confusion_matrix(scores, truth, class_names=["no", "yes"]),
            "roc": wandb.plot.roc_curve(truth, scores, ["no", "yes"], [1]),
            "pr": wandb.plot.pr_curve(truth, scores, classes_to_plot=[1], title="b"),
        })  # fmt: skip
    assert lines(run, "line", "x", "y") == lines(run, "own", "x", "y") == [(1, 0.5)]
    assert lines(run, "series", "lineKey", "lineVal") == [("a", 2), ("a", 3), ("b", 4), ("b", 5)]
    assert lines(run, "matrix", "Actual", "nPredictions") == [
        *(("no", 2), ("no", 0)),
        *(("yes", 1), ("yes", 1)),
    ]
    assert lines(run, "roc", "fpr", "tpr") == [(0, 0), (0, 0.5), (0.5, 0.5), (0.5, 1), (1, 1)]
    assert lines(run, "pr", "precision", "recall") == [(1, 0.5), (0.5, 0.5), (2 / 3, 1), (0.5, 1)]


def test_boxes_masks_captions_and_points(warned):
    boxes = {"found": {"box_data": [{"class_id": 1}], "class_labels": {1: "cat"}}}
    masks = {"truth": {"mask_data": np.eye(2, dtype=int), "class_labels": {1: "cat"}}}
    with wandb.init() as run:
        wandb.log({"i": wandb.Image(PIXELS, boxes=boxes, masks=masks)})
        wandb.log({"t": wandb.Table(["i"], [[wandb.Image(PIXELS, caption="a cat")]])})
        wandb.log({"cloud": wandb.Object3D(np.ones((2, 3)))})
    arrays = [Path(run.sync_dir, *read_stats(run.dir, k)[1]) for k in ("i/masks/truth", "cloud")]
    assert [np.load(path).sum() for path in arrays] == [2, 6]
    assert read_stats(run.dir, "i/boxes.found.box_data")[1] == [[{"class_id": 1}]]
    assert read_stats(run.dir, "i/masks/truth/classes")[1] == [[[1, "cat"]]]
    assert lines(run, "t", "i/caption") == [("a cat",)] and not warned


def test_cells(warned):
    chat = [{"role": "user", "content": "hi"}]
    cells = {"iter": [1, 2], 0: [chat, {3}], "seen": [[wandb.Image(PIXELS)], wandb.Image("gone")]}
    with wandb.init() as run:
        wandb.log({"t": wandb.Table(dataframe=pd.DataFrame(cells)), "u": pd.DataFrame({"a": [1]})})
    first, second = lines(run, "t", "iter_", "0", "seen")
    assert (first[:2], second, lines(run, "u", "a")) == ((1, chat), (2, "{3}", None), [(1,)])
    assert np.array_equal(PIL.Image.open(Path(run.sync_dir, *first[2])), PIXELS)
    assert [text.split("'")[1] for text in warned] == ["t: 0", "t: seen"]


def test_any_key_names_a_table_inside_the_run(tmp_path):
    keys = ["../up", "/abs", "history.json", "wandb.json", ".steptally-summary", "_alerts"]
    keys += ["t/history.json", "t", "t/u", "tfevents", "x" * 2000, "files", "process1/t"]
    with wandb.init(name="a") as run:
        wandb.log({key: wandb.Table(["key"], [[key]]) for key in keys})
    streams = open_run(run.dir).streams
    assert sorted(lines(run, name, "key") for name in streams) == sorted([(k,)] for k in keys)
    outside = [path for path in tmp_path.rglob("*") if not path.is_relative_to(run.sync_dir)]
    assert len(outside) == 2 and open_run(run.dir).summary == {}


def test_a_rewind_takes_the_rows_of_later_tables():
    with wandb.init(id="a"):
        for step in range(4):
            wandb.log({"t": wandb.Table(["step"], [[step]])})
    with wandb.init(resume_from="a?_step=1") as run:
        assert run.step == 2
    assert lines(run, "t", "step") == [(0,), (1,)]


def test_images(tmp_path):
    PIL.Image.fromarray(PIXELS).save(tmp_path / "a.png")
    reused = PIXELS.copy()
    sources = {
        "array": reused,
        "integers": PIXELS.astype(int),
        "to 1": PIXELS / 255,
        "from -1": PIXELS / 127.5 - 1,
        "to 255": PIXELS.astype(float),
        "tensor": Tensor(PIXELS.transpose(2, 0, 1)),
        "../pil": PIL.Image.fromarray(PIXELS),
        "path": "a.png",
    }
    images = {key: wandb.Image(source) for key, source in sources.items()}
    reused[:] = 0
    with wandb.init() as run:
        wandb.log(images | {"list": [wandb.Image(PIXELS, caption=n) for n in "ab"]}, step=7)
        wandb.log({"figure": Figure((1, 2), dpi=20)})
    for key in (*sources, "list/0", "list/1"):
        assert np.array_equal(picture(run, key), PIXELS), key
    assert read_stats(run.dir, "list/1/caption") == ([7], ["b"])
    assert picture(run, "figure").size == (20, 40)


def test_video_audio_histograms_and_html(tmp_path):
    frames = np.arange(3, dtype=np.uint8).reshape(3, 1, 1, 1) * np.full((3, 3, 4, 6), 99, np.uint8)
    (tmp_path / "page.html").write_text("<b>file</b>")
    with wandb.init() as run:
        wandb.log({
            "video": wandb.Video(frames, format="mp4"),
            "tiled": wandb.Video(np.stack([frames] * 4), fps=10),
            "last": wandb.Video(frames.transpose(0, 2, 3, 1)[:, :2]),
            "mp4": wandb.Video(io.BytesIO(b"film"), format="mp4"),
            "audio": wandb.Audio(np.zeros(80), sample_rate=8000),
            "values": wandb.Histogram([1, 2, 2], num_bins=2),
            "binned": wandb.Histogram(np_histogram=np.histogram([1, 2, 2], 2)),
            "text": wandb.Html("<b>text</b>"),
            "page": wandb.Html("page.html"),
        })  # fmt: skip
    video, events = picture(run, "video"), board(run.sync_dir)
    assert (video.n_frames, video.size, video.info["duration"]) == (3, (6, 4), 250)
    assert (picture(run, "tiled").size, picture(run, "last").size) == ((12, 8), (6, 2))
    assert events.Tags()["images"] == ["video", "tiled", "last"]
    with wave.open(io.BytesIO(events.Audio("audio")[0].encoded_audio_string)) as sound:
        assert (sound.getframerate(), sound.getnframes()) == (8000, 80)
    for key in ("values", "binned"):
        assert events.Histograms(key)[0].histogram_value.bucket[-2:] == [1, 2]
    for key, content in {"mp4": "film", "text": "<b>text</b>", "page": "<b>file</b>"}.items():
        assert Path(run.sync_dir, *read_stats(run.dir, key)[1]).read_text() == content


def test_bad_media_warn_once_with_their_keys(warned):
    with wandb.init() as run:
        for _ in range(2):
            bad = {"a": wandb.Image(np.zeros(3)), "b": wandb.Audio([0.0]), "c": wandb.Video("no")}
            wandb.log(bad | {"d": [wandb.Histogram("x"), wandb.Histogram([1])], "loss": 1})
    assert [text.split()[0] for text in warned] == ["'a'", "'b'", "'c'", "'d/0'"]
    assert read_stats(run.dir, "loss")[0] == read_stats(run.dir, "d/1")[0] == [0, 1]


def test_our_own_summary_writer_is_synced_once():
    with wandb.init(sync_tensorboard=True) as run:
        for step, directory in enumerate(["board", run.dir]):
            with SummaryWriter(directory) as writer:
                writer.add_scalar("loss", 0.1, step)
                writer.add_text("note", "hello", step)
    with SummaryWriter("board") as writer:
        writer.add_scalar("loss", 0.1, 2)
    assert read_stats(run.dir, "loss") == ([0, 1], [0.1, 0.1])
    assert read_stats(run.dir, "note") == ([0, 1], ["hello", "hello"])
    assert read_stats("board", "loss") == ([2], [0.1])


def test_a_summary_writer_in_the_runs_folder_is_part_of_the_run():
    with wandb.init() as run, SummaryWriter(run.dir) as writer:
        writer.add_scalar("loss", 0.1, 2)
    assert read_stats(run.dir, "loss") == ([2], [0.1])


@pytest.mark.slow
def test_seeds_with_both_imports_changed_are_one_run_each_in_their_group():
    for group, seed in ("a1", "a2", "b1"):
        with wandb.init(group=group, name=group + seed, sync_tensorboard=True) as run:
            wandb.config.update(argparse.Namespace(seed=int(seed)))
            with SummaryWriter(f"runs/{run.name}") as writer:
                writer.add_text("hyperparameters", "|seed|")
                writer.add_scalar("loss", int(seed), 5)
        assert hparams(run.sync_dir) == {"seed": int(seed)}
    assert [run.path.name for run in open_runs("runs")] == ["a1", "a2", "b1"]
    command = [sys.executable, "-m", "steptally", "compare", "runs", "--group-by", "group"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "group=a" in done.stdout and "group=b" in done.stdout and "not set" not in done.stdout


def test_patching_tensorboard_syncs_this_run_and_the_next(monkeypatch):
    monkeypatch.setattr(wandb, "_is_patched", False)
    for name in ("first", "second"):
        with wandb.init() as run, SummaryWriter(name) as writer:
            if name == "first":
                wandb.tensorboard.patch(root_logdir=name)
                wandb.tensorboard.patch()
            writer.add_scalar("loss", 0.5, 3)
        assert read_stats(run.dir, "loss") == ([3], [0.5])


def test_the_range_of_float_pixels(warned):
    with wandb.init() as run:
        wandb.log({"standardised": wandb.Image(np.array([[-2.0, -1.0, 3.0]]))})
        wandb.log({"gap": wandb.Image(np.array([[np.nan, 51.0, 255.0]]))})
    for key in ("standardised", "gap"):
        assert np.asarray(picture(run, key)).tolist() == [[0, 51, 255]]
    assert [text.split("'")[1] for text in warned] == ["gap"]


def test_missing_cells_of_a_frame_are_none():
    frame = pd.DataFrame({"n": pd.array([1, None], "Int64"), "at": pd.to_datetime([None, None])})
    with wandb.init() as run:
        wandb.log({"t": frame})
    assert lines(run, "t", "n", "at") == [(1, None), (None, None)]


def test_a_file_past_the_limit_of_a_row_is_kept():
    with wandb.init() as run:
        wandb.log({"film": wandb.Video(io.BytesIO(bytes(MAX_ROW_BYTES + 1)), format="mp4")})
    assert Path(run.sync_dir, *read_stats(run.dir, "film")[1]).stat().st_size == MAX_ROW_BYTES + 1


@pytest.mark.slow
def test_gymnasiums_videos_go_to_the_run(script, tmp_path):
    """An encoder that writes the number of frames stands in for MoviePy and its ffmpeg."""
    (encoder := tmp_path / "moviepy/video/io").mkdir(parents=True)
    (encoder / "ImageSequenceClip.py").write_text(
        "class ImageSequenceClip(list):\n"
        "    def __init__(self, frames, fps): self += frames\n"
        "    def write_videofile(self, path, logger):\n"
        "        with open(path, 'w') as file: file.write(str(len(self)))\n"
    )
    script("""
        import gymnasium, numpy
        from steptally.integrations import wandb

        wandb.gym.monitor()
        wandb.init(name="a", monitor_gym=True)
        env = gymnasium.make("CartPole-v1", render_mode="rgb_array").unwrapped
        env.render = lambda: numpy.zeros((2, 2, 3), "uint8")
        env = gymnasium.wrappers.RecordVideo(env, "videos", episode_trigger=lambda episode: True)
        for length in (1, 2):
            env.reset()
            for _ in range(length):
                wandb.log({"reward": env.step(0)[1]})
        env.close()
    """).finish()
    steps, paths = read_stats(run := tmp_path / "runs/uncategorized/a", "videos")
    assert (steps, [(run / path).read_text() for path in paths]) == ([1, 3], ["2", "3"])
    assert read_stats(run, "reward")[0] == [0, 1, 2]


def test_a_growing_frame_whose_integers_become_floats_repeats_no_row():
    rewards = [0, 1, 0.5]
    with wandb.init() as run:
        for count in (1, 2, 3):
            wandb.log({"samples": pd.DataFrame({"reward": rewards[:count]})})
    assert open_run(run.dir).stream("samples").series("reward")[1] == rewards
