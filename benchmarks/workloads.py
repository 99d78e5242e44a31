"""What gets logged. Rows are seeded, and made before any clock starts."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

Row = dict[str, Any]

BURST = 2000
_NEW_KEYS = 100


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[int], list[Row]]
    run_rows: int  # For rows per second: about half a second of steptally's time.
    burst_rows: int = BURST
    kind: Literal["scalars", "arrays", "images"] = "scalars"


def repeat(rows: list[Row], count: int) -> list[Row]:
    return (rows * (count // len(rows) + 1))[:count]


def floats(key_count: int, count: int, number: Callable[[float], Any] = float) -> list[Row]:
    draw, keys = random.Random(0).random, _keys(key_count)
    return repeat([{key: number(draw()) for key in keys} for _ in range(min(count, BURST))], count)


def _keys(count: int) -> list[str]:
    return [f"metric_{index}" for index in range(count)]


def _sparse(count: int) -> list[Row]:
    """Ten of fifty keys, drawn anew for each row."""
    generator, keys = random.Random(0), _keys(50)
    chosen = [sorted(generator.sample(keys, 10)) for _ in range(count)]
    return [{key: generator.random() for key in row_keys} for row_keys in chosen]


def _changing(count: int) -> list[Row]:
    """A window of ten keys that slides, so that new columns keep appearing until the end."""
    draw, keys = random.Random(0).random, _keys(_NEW_KEYS + 10)
    starts = [index * _NEW_KEYS // count for index in range(count)]
    return [{key: draw() for key in keys[start : start + 10]} for start in starts]


def _rollouts(count: int) -> list[Row]:
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return repeat([{"states": draw((1250, 49)), "rewards": draw(1250)} for _ in range(8)], count)


def _images(count: int) -> list[Row]:
    """Gradients with grain: like a photograph, neither flat nor incompressible."""
    generator = np.random.default_rng(0)
    y, x = np.mgrid[:512, :512]
    smooth = np.stack([x, y, (x + y) // 2], axis=-1) * 0.45
    frames = [(smooth + generator.integers(0, 8, smooth.shape)).astype(np.uint8) for _ in range(8)]
    return repeat([{"frame": frame} for frame in frames], count)


TEN_FLOATS = Workload("10 floats", partial(floats, 10), 80_000)
NUMPY_SCALARS = Workload("10 np.float32", partial(floats, 10, number=np.float32), 40_000)
SPARSE = Workload("sparse keys", _sparse, 15_000)
IMAGES = Workload("512x512 images", _images, 20, burst_rows=8, kind="images")

WORKLOADS = (
    Workload("1 float", partial(floats, 1), 70_000),
    TEN_FLOATS,
    Workload("200 floats", partial(floats, 200), 3_000),
    NUMPY_SCALARS,
    SPARSE,
    Workload("changing keys", _changing, 20_000),
    Workload("250 KB rollouts", _rollouts, 60, burst_rows=20, kind="arrays"),
    IMAGES,
)
