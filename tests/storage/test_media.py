"""Histograms, images, text, tensors, artifacts and the config."""

import asyncio
import json
import math
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from steptally import EventStorage

from support import events, json_rows, logged

RGB = np.random.default_rng(0).integers(0, 256, (5, 6, 3), dtype=np.uint8)
RGBA = np.dstack([RGB, RGB[:, :, 0]])
GREY = RGB[:, :, 0]
PALETTE = Image.fromarray(RGB).quantize()


def test_images_of_every_kind(run):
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
        ("put_image", np.zeros((2, 8, 8, 3)), "shape"),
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
        EventStorage(run, config=config()).open().close()
    assert warned == []
    first = (run / "config.json").read_bytes()
    for _ in range(2):
        EventStorage(run, config=config(lr=0.2, new=True)).open().close()
    assert "'lr': 0.1 -> 0.2; 'new': not set -> true." in warned[0]
    assert (run / "config.json").read_bytes() == first
    assert [json.loads(path.read_text())["lr"] for path in run.glob("config.*.json")] == [0.2]
