"""Media and hyperparameters as other tools take them. `HostedStorage.put_media` logs a recipe."""

import io
import math
import struct
import sys
import time
import wave
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from steptally.formats.events import proto
from steptally.formats.events.proto import SUMMARY_FIELD, WALL_TIME_FIELD
from steptally.formats.events.tensorboard import _hparams
from steptally.integrations._lenient import as_config
from steptally.storage.hosted import HostedStorage, Recipe, as_text, recipes

HPARAMS_FILE = "hparams.yaml"
_PNG_CHANNELS = {0: 1, 4: 2, 6: 4}  # By colour type. The others have 3.


def image(key: str, pixels: Any, axes: str) -> Recipe:
    """`axes` names each dimension by N, C, H or W, in any order. A batch becomes a grid."""
    return "image", *recipes.in_memory_order(*_check_axes(key, pixels, axes.upper(), "NCHW"))


def video(key: str, frames: Any, axes: str, fps: Any) -> Recipe:
    """Like `image`, with T for time."""
    return recipes.animation(key, *_check_axes(key, frames, axes.upper(), "NTCHW"), fps)


def figure(key: str, figures: Any, close: bool) -> Recipe:
    """Draw a matplotlib figure, or a list of them."""
    recipe = recipes.image(key, figures, None)
    if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
        for each in figures if isinstance(figures, list) else [figures]:
            pyplot.close(each)
    return recipe


def text(storage: HostedStorage, key: str, content: object) -> Recipe:
    """PyTorch's suffix lets scalars have the same tag. In event files alone, the tag is the key."""
    has_table = not {"tensorboard", "mindspore"}.issuperset(storage.sink_names)
    return recipes.text(key, as_text(content), "/text_summary" if has_table else "")


def binned(
    key: str, counts: Any, edges: Any, totals: tuple[Any, Any, Any, Any, Any] | None = None
) -> Recipe:
    """`totals` are the min, max, number, sum and sum of squares. The bins give an estimate."""
    counts, edges = recipes.check_array(key, counts), recipes.check_edges(key, edges)
    if counts.shape != (len(edges) - 1,):
        raise ValueError(f"{len(edges)} edges need {len(edges) - 1} counts, not {counts.shape}")
    if totals is None:
        middles = edges[:-1] / 2 + edges[1:] / 2
        totals = edges[0], edges[-1], counts.sum(), counts @ middles, counts @ middles**2
    low, high, count, total, sum_squares = map(float, totals)
    fields = {"edges": edges.tolist(), "counts": counts.tolist(), "min": low, "max": high}
    return "binned", fields | {"sum": total, "nan": 0, "posinf": 0, "neginf": 0}, count, sum_squares


def encoded(content: bytes) -> Recipe:
    """Take the content of a PNG, JPEG, GIF or WAV file. Readers need none of the sizes."""
    sizes = 0, 0, 0
    if content.startswith(b"\x89PNG\r\n\x1a\n"):
        width, height, colour_type = struct.unpack_from(">IIxB", content, 16)
        extension, sizes = "png", (height, width, _PNG_CHANNELS.get(colour_type, 3))
    elif content.startswith(b"GIF8"):
        width, height = struct.unpack_from("<HH", content, 6)
        extension, sizes = "gif", (height, width, 3)
    elif content.startswith(b"\xff\xd8\xff"):
        extension = "jpg"
    elif content.startswith(b"RIFF") and content[8:12] == b"WAVE":
        extension = "wav"
        with suppress(wave.Error, EOFError), wave.open(io.BytesIO(content)) as file:
            sizes = file.getframerate(), file.getnchannels(), file.getnframes()
    else:
        raise ValueError("it is not a PNG, JPEG, GIF or WAV file")
    return "file", extension, content, sizes, None


def put_hparams(storage: HostedStorage, hparams: Mapping[str, Any]) -> None:
    """Fill this run's line in TensorBoard's hparams table, if it has event files."""
    if hparams and "tensorboard" in storage.sink_names:
        summary = proto.message(SUMMARY_FIELD, _hparams(as_config(hparams)))
        storage.put_serialized("tensorboard", proto.double(WALL_TIME_FIELD, time.time()) + summary)


def put_hparams_file(storage: HostedStorage, hparams: dict[str, Any], step: int) -> None:
    """Write plain values where `Run.config` finds them. A rewind to before `step` takes them."""
    storage.save_file(HPARAMS_FILE, lambda path: path.write_bytes(as_yaml(hparams)), step)


def as_yaml(hparams: dict[str, Any]) -> bytes:
    import yaml

    return yaml.safe_dump(hparams).encode()


def as_time(walltime: Any) -> float | None:
    """None stands for the present, and for what is no time."""
    with suppress(Exception):
        if math.isfinite(walltime):
            return float(walltime)
    return None


def _check_axes(key: str, pixels: Any, axes: str, known: str) -> tuple[Any, str]:
    array = recipes.check_array(key, pixels)
    is_spelled_well = len(set(axes)) == len(axes) and {"H", "W"} <= set(axes) <= set(known)
    if not (is_spelled_well and recipes.fitting_layouts(array.shape, (axes,))):
        raise ValueError(f"shape {array.shape} is not {axes}, with 1, 3 or 4 channels")
    return array, axes
