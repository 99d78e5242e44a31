"""Histograms, images, video, audio, text, tensors, artifacts and the config."""

import asyncio
import json
import math
import threading
import wave
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from integrations.pages import board
from matplotlib.figure import Figure
from PIL import Image, ImageSequence

from steptally import EventStorage

from support import events, json_rows, logged

RGB = np.random.default_rng(0).integers(0, 256, (5, 6, 3), dtype=np.uint8)
RGBA = np.dstack([RGB, RGB[:, :, 0]])
GREY = RGB[:, :, 0]
PALETTE = Image.fromarray(RGB).quantize()
GRID = RGB.transpose(2, 0, 1)
RED_FIGURE = Figure((2, 1), dpi=10, facecolor="red")


def test_images_of_every_kind(run, warned):
    cases = [
        (RGB, None, RGB),
        (RGBA, None, RGBA),
        (GREY, None, GREY),
        (GREY[None], None, GREY),
        (RGB.transpose(2, 0, 1), None, RGB),
        ((RGB / 255).astype(np.float16), None, RGB),
        (RGB[:3], "HWC", RGB[:3]),
        (RGB[:, :3].transpose(2, 0, 1), "CHW", RGB[:, :3]),
        (Image.fromarray(RGB[:3]), None, RGB[:3]),
        (PALETTE, None, np.asarray(PALETTE.convert("RGB"))),
        ([[math.nan, -1.0, math.inf, 0.5]], None, [[0, 0, 255, 128]]),
        (np.array([[True, False]]), None, [[255, 0]]),
        (np.stack([RGB, RGB[::-1]]), None, np.hstack([RGB, RGB[::-1]])),
        (
            [RGB.transpose(2, 0, 1)] * 9,
            None,
            np.block([[GRID] * 8, [GRID, *[0 * GRID] * 7]]).transpose(1, 2, 0),
        ),
        ([GREY] * 3, "NHW", np.hstack([GREY] * 3)),
        ([Image.fromarray(GREY)] * 3, None, np.hstack([GREY] * 3)),
        (RED_FIGURE, None, np.full((10, 20, 3), [255, 0, 0])),
        ([RED_FIGURE] * 2, None, np.full((10, 40, 3), [255, 0, 0])),
    ]
    with EventStorage(run) as storage:
        for pixels, layout, _ in cases:
            storage.put_image("frames/left", pixels, step=3, layout=layout)
        assert storage.iter == 0
    images = [value.image for event in events(run) for value in event.summary.value]
    for row, image, (*_, expected) in zip(json_rows(run), images, cases, strict=True):
        path = run / row["frames/left"]
        assert np.array_equal(np.asarray(Image.open(path)), expected)
        assert image.encoded_image_string == path.read_bytes()
        assert (row["iter"], image.height, image.width) == (3, *np.shape(expected)[:2])


def test_media_are_copied_at_the_call(run):
    pixels = np.zeros((500, 500), np.uint8)
    with EventStorage(run) as storage:
        storage.put_image("image", pixels)
        storage.put_tensor("tensor", pixels.T[:2].astype(">i4"))
        storage.put_histogram("histogram", pixels)
        pixels += 1
    image, tensor, histogram = json_rows(run)
    assert not np.asarray(Image.open(run / image["image"])).any()
    assert np.array_equal(np.load(run / tensor["tensor"]), np.zeros((2, 500)))
    assert histogram["histogram"]["max"] == 0


@pytest.mark.parametrize(
    "values",
    [
        [],
        [3],
        [math.nan],
        [1, math.nan, math.inf, -math.inf, -math.inf, 4],
        range(1000),
        [1.0, 1.0 + 2e-16],
        [-1.7e308, 1.7e308],
        [True, False],
        2.0,
    ],
)
def test_histograms_count_every_value(run, values):
    with EventStorage(run, sinks=["jsonl", "tensorboard", "mindspore"]) as storage:
        storage.put_histogram("h", values)
    array = np.array(values, float).ravel()
    found = json_rows(run)[0]["h"]
    finite = array[np.isfinite(array)]
    assert sum(found["counts"]) == finite.size == events(run)[-1].summary.value[0].histo.num
    assert found["edges"] == sorted(found["edges"])
    assert found["edges"][:1] + found["edges"][-1:] == (
        [finite.min(), finite.max()] if finite.size else []
    )
    others = [np.isnan(array).sum(), (array == np.inf).sum(), (array == -np.inf).sum()]
    assert [found["nan"], found["posinf"], found["neginf"]] == others


@pytest.mark.parametrize(
    ("method", "value", "message"),
    [
        ("put_image", np.zeros((3, 8, 3)), 'layout="HWC" or layout="CHW"'),
        ("put_image", np.zeros((8, 8, 2)), "shape"),
        ("put_image", np.zeros((2, 3, 8, 3)), 'layout="NHWC" or layout="NCHW"'),
        ("put_image", np.zeros((5, 8, 8)), "shape"),
        ("put_image", [RGB, RGB[1:]], "differ"),
        ("put_image", [RGB, RGB / 255], "differ"),
        ("put_video", np.zeros((2, 3, 8, 3)), 'layout="THWC" or layout="TCHW"'),
        ("put_video", RGB, "one image"),
        ("put_video", Image.fromarray(GREY), "one image"),
        ("put_video", np.zeros((3, 10, 8, 8)), "shape"),
        ("put_video", [], "shape"),
        ("put_image", np.zeros((0, 8)), "shape"),
        ("put_image", np.zeros((8, 8), int), "int64"),
        ("put_histogram", ["a"], "dtype"),
        ("put_histogram", [[1], [1, 2]], "array"),
        ("put_tensor", np.zeros(2, complex), "complex"),
        ("put_tensor", object(), "dtype"),
        ("put_tensor", np.broadcast_to(0.0, (1 << 40,)), "limit"),
        ("put_text", b"bytes", "string"),
        ("put_text", "\ud800", "Unicode"),
    ],
)
def test_bad_media_are_refused_by_key(run, method, value, message):
    with EventStorage(run) as storage, pytest.raises((TypeError, ValueError)) as caught:
        getattr(storage, method)("culprit", value)
    assert "culprit" in str(caught.value)
    assert message in str(caught.value)
    assert json_rows(run) == []


@pytest.mark.parametrize(
    ("method", "value", "options", "message"),
    [
        *[("put_video", [RGB], {"fps": fps}, "fps") for fps in (0, math.nan, "fast")],
        ("put_video", [RGB], {"layout": "HWC"}, "layout"),
        *[("put_audio", [0.0], {"sample_rate": rate}, "sample_rate") for rate in (0, 0.5, 1 << 40)],
        *[
            ("put_audio", np.zeros(shape), {"sample_rate": 8000}, "shape")
            for shape in [(), (0,), (2, 2), (5, 9), (1, 1, 9)]
        ],
        ("put_audio", [1, 2], {"sample_rate": 8000}, "int64"),
        *[("put_histogram", [1], {"bins": bins}, "bins") for bins in (0, 2.5, True, "auto", None)],
        *[
            ("put_histogram", [1], {"bins": bins}, "edges")
            for bins in ([], [1], [2, 1], [0, math.nan], [[0, 1]], ["a", "b"])
        ],
    ],
)
def test_bad_options_are_refused_by_key(method, value, options, message):
    with (
        EventStorage(None) as storage,
        pytest.raises((TypeError, ValueError), match=message) as caught,
    ):
        getattr(storage, method)("culprit", value, **options)
    assert "culprit" in str(caught.value)


def test_a_figure_keeps_its_canvas():
    canvas = RED_FIGURE.canvas
    with EventStorage(None) as storage:
        storage.put_image("figure", RED_FIGURE)
    assert RED_FIGURE.canvas is canvas


def played(path):
    """Each frame's pixels, and its milliseconds."""
    frames = ImageSequence.Iterator(Image.open(path))
    return zip(*[(np.asarray(f.convert("RGB")), f.info["duration"]) for f in frames], strict=True)


@settings(max_examples=25)
@given(
    shape=st.tuples(
        st.integers(1, 6), st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3, 4])
    ),
    layout=st.sampled_from([None, "THWC", "TCHW"]),
    channels_first=st.booleans(),
    as_floats=st.booleans(),
    fps=st.sampled_from([0.5, 4, 30, 120]),
)
def test_a_video_plays_its_frames_or_is_refused_as_ambiguous(
    tmp_path_factory, shape, layout, channels_first, as_floats, fps
):
    frames = np.random.default_rng(0).integers(0, 2, shape, np.uint8) * 255
    frames[:, 0, 0] = 40 * np.arange(shape[0])[:, None]  # Equal frames would be merged.
    is_turned = layout == "TCHW" if layout else channels_first
    passed = frames.transpose(0, 3, 1, 2) if is_turned else frames
    with EventStorage(run := tmp_path_factory.mktemp("run")) as storage:
        try:
            storage.put_video("v", passed / 255 if as_floats else passed, fps=fps, layout=layout)
        except ValueError as error:
            assert not layout and "either layout" in str(error)
            return
    pixels, delays = played(path := run / json_rows(run)[0]["v"])
    assert np.array_equal(pixels, np.broadcast_to(frames[..., :3], (*shape[:3], 3)))
    assert abs(sum(delays) - 1000 * shape[0] / min(fps, 50)) <= 5
    (shown,) = board(run).Images("v")
    assert (shown.encoded_image_string, shown.height, shown.width) == (
        path.read_bytes(),
        *shape[1:3],
    )


def test_a_video_without_pillow_names_the_extra(script):
    _, err = script("""
        import sys
        from steptally import EventStorage

        sys.modules["PIL"] = None
        EventStorage(None).open().put_video("clip", [[[0.0, 1.0]]])
    """).finish(status=1)
    assert "ModuleNotFoundError: 'clip'" in err and '".[video]"' in err


def test_what_cannot_be_encoded_is_kept_and_stops_nothing(run, warned):
    too_wide = np.ones((1, 1, 70_000), np.uint8)
    with EventStorage(run) as storage:
        storage.put_video("wide", too_wide)
        storage.log({"a": 1})
    video, row = logged(run)
    assert np.array_equal(np.load(run / video["wide"][1]), too_wide) and row["a"] == 1
    assert len(warned) == 1 and "'wide'" in warned[0]


def test_audio_of_every_kind(run):
    stereo = np.array([[0, 1], [-1, 0], [0.5, -0.5]])
    whole = (stereo * 32767).astype(np.int16)
    cases = [
        (stereo, whole),
        (stereo.T.astype(np.float16), whole),
        (whole.astype(">i2"), whole),
        (stereo[:, 0].tolist(), whole[:, :1]),
        (stereo.T[:1], whole[:, :1]),
    ]
    with EventStorage(run, sinks=["jsonl", "tensorboard", "mindspore"]) as storage:
        for samples, _ in cases:
            storage.put_audio("sound", samples, sample_rate=8000)
    sounds = [value.audio for event in events(run) for value in event.summary.value]
    for row, sound, (_, expected) in zip(json_rows(run), sounds, cases, strict=True):
        with wave.open(str(run / row["sound"])) as file:
            assert (file.getframerate(), file.getnchannels()) == (8000, expected.shape[1])
            assert file.readframes(9) == expected.tobytes()
        assert sound.encoded_audio_string == (run / row["sound"]).read_bytes()
        assert (sound.sample_rate, sound.length_frames, sound.num_channels) == (
            8000,
            *expected.shape,
        )
    assert board(run).Audio("sound")[0].content_type == "audio/wav"


def test_videos_and_audio_are_rewound(run):
    with EventStorage(run) as storage:
        for step in range(3):
            storage.put_video("video", [RGB, RGB[::-1]], step)
            storage.put_audio("audio", [0.0], step, sample_rate=8000)
    EventStorage(run, resume=1).open().close()
    for key in ("video", "audio"):
        assert [path.name[:6] for path in (run / key).iterdir()] == ["step_0"]
        assert len(list((run / ".steptally/rewound/0001" / key).iterdir())) == 2
    assert len(board(run).Images("video")) == len(board(run).Audio("audio")) == 1


def test_bins(run):
    values = np.random.default_rng(0).normal(size=1000)
    with EventStorage(run) as storage:
        storage.put_histogram("h", values)
        for bins in (30, np.int64(7), [-1, 0, 0.5, 1], "tensorflow"):
            storage.put_histogram("h", values, bins=bins)
    *even, growing = [row["h"] for row in json_rows(run)]
    for found, bins in zip(
        [*even, growing], [30, 30, 7, [-1, 0, 0.5, 1], growing["edges"]], strict=True
    ):
        assert [found["counts"], found["edges"]] == [
            part.tolist() for part in np.histogram(values, bins)
        ]
        assert (found["min"], found["max"], found["sum"]) == (
            min(values),
            max(values),
            values.sum(),
        )
    assert sum(growing["counts"]) == 1000 and growing["counts"][0] and growing["counts"][-1]
    assert growing["edges"][-1] == pytest.approx(1.1 * growing["edges"][-2])


def test_values_out_of_range_warn_once_for_a_key(run, warned):
    ramp = np.linspace(0, 1, 30).reshape(5, 6)
    with EventStorage(run) as storage:
        for _ in range(2):
            storage.put_image("bright", ramp * 255)
            storage.put_image("centred", ramp * 2 - 1)
            storage.put_image("rounded", ramp * 1.0001)
            storage.put_video("video", [ramp * math.nan])
            storage.put_audio("loud", ramp[0] * 10, sample_rate=8000)
            storage.flush_history()
    assert [text.split("'")[1] for text in warned] == ["bright", "centred", "video", "loud"]
    assert "from 0 to 255" in warned[0]


USES = {
    "scalar": lambda storage: storage.log({"a/k": 1.0}),
    "nested": lambda storage: storage.log({"a": {"k": 1.0}, "array": np.ones(2)}),
    "observe": lambda storage: (storage.observe("a/k", 1.0), storage.step()),
    "text": lambda storage: storage.put_text("a/k", "text"),
    "image": lambda storage: storage.put_image("a/k", RGB),
    "video": lambda storage: storage.put_video("a/k", [RGB]),
    "histogram": lambda storage: storage.put_histogram("a/k", [1]),
    "text elsewhere": lambda storage: storage.stream("side").put_text("a/k", "text"),
}


@pytest.mark.parametrize(
    ("first", "second", "warnings"),
    [
        ("scalar", "text", 1),
        ("image", "nested", 1),
        ("observe", "histogram", 1),
        ("histogram", "observe", 1),
        ("text", "histogram", 1),
        ("image", "video", 0),
        ("observe", "image", 0),
        ("scalar", "text elsewhere", 0),
    ],
)
def test_two_kinds_under_one_key_warn_once(run, warned, first, second, warnings):
    with EventStorage(run) as storage:
        for use in (first, second, first, second):
            USES[use](storage)
            storage.flush_history()
    assert [text[:5] for text in warned] == ["'a/k'"] * warnings


def touch(path):
    Path(path).touch()


def test_artifacts_in_both_forms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with EventStorage("run", 3) as storage:
        assert storage.put_artifact("view", ".png", touch) == "run/view/step_3.png"
        storage.step()
        assert storage.put_artifact("view", ".mp4", "a 1.5 m car", touch).endswith(
            "4_a_1.5_m_car.mp4"
        )
        storage.step()
        monkeypatch.chdir("/")
        storage.put_artifact("view", ".png", save_func=touch)
    assert [row["view"] for row in json_rows(tmp_path / "run")] == [
        "run/view/step_3.png",
        "run/view/step_4_a_1.5_m_car.mp4",
        str(tmp_path / "run/view/step_5.png"),
    ]


def test_a_failed_artifact_leaves_no_row_and_no_file(run):
    def fail(path):
        touch(path)
        raise OSError("half way")

    with EventStorage(run) as storage:
        with pytest.raises(OSError, match=r"(?s)half way.*'view'"):
            storage.put_artifact("view", ".png", fail)
        with pytest.raises(ValueError, match=r"'view'.*did not create"):
            storage.put_artifact("view", ".png", lambda path: None)
        for arguments in (
            [".png", "../../up", touch],
            ["/x", touch],
            ["png", touch],
            [".png", "p"],
        ):
            with pytest.raises((TypeError, ValueError), match="'view'"):
                storage.put_artifact("view", *arguments)
    assert json_rows(run) == list((run / "view").iterdir()) == []


async def test_an_async_artifact_keeps_the_step_of_the_call(run):
    def save(path):
        started.set()
        moved_on.wait()
        touch(path)

    started, moved_on = threading.Event(), threading.Event()
    async with EventStorage(run, 5) as storage:
        saving = asyncio.create_task(storage.aput_artifact("model", ".npz", "best", save))
        await asyncio.to_thread(started.wait)
        storage.log({"a": 1})
        moved_on.set()
        path = await saving
        assert storage.iter == 6
    assert logged(run)[1] == {"iter": 5, "model": path}
    assert path == str(run / "model/step_5_best.npz")


def test_a_changed_config_keeps_the_old_one_and_says_what_changed(run, warned):
    ragged = np.array([np.ones(1), np.ones(2)], dtype=object)

    def config(**changes):
        return {"lr": 0.1, "clip": math.inf, "odd": object(), "ragged": ragged} | changes

    for _ in range(2):
        with EventStorage(run, config=config()) as storage:
            storage.log({"a": 1})  # A run with no rows would take the new config.
    assert warned == []
    first = (run / "config.json").read_bytes()
    for _ in range(2):
        EventStorage(run, config=config(lr=0.2, new=True), resume=True).open().close()
    assert "'lr': 0.1 -> 0.2; 'new': not set -> true." in warned[0]
    assert (run / "config.json").read_bytes() == first
    assert [json.loads(path.read_text())["lr"] for path in run.glob("config.*.json")] == [0.2]
