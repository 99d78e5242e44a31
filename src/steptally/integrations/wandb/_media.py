"""wandb's media. Each copies its data when it is made, and any fault waits for `log`'s warning."""

import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import orjson

from steptally.integrations import _media
from steptally.integrations._lenient import Lenient
from steptally.schema.paths import user_path
from steptally.storage.hosted import Recipe, as_text, recipes

_KEY = "the data"  # For errors. The key is not known yet, and the warning names it.
_OVERSHOOT = 0.5  # How far a model's output may stray past 0 or 1, and still mean that range.


class MediaValue:
    """A medium as a recipe for the storage. `make` builds that, and is called at once."""

    def __init__(self, make: Callable[[], Recipe], caption: object = None) -> None:
        self._extras: dict[str, Any] = {} if caption is None else {"caption": as_text(caption)}
        self._recipe: Recipe = ()
        self._fault: str | None = None
        try:
            self._recipe = tuple(p.copy() if hasattr(p, "dtype") else p for p in make())
        except Exception as error:  # Probing a value runs its own code, which may raise anything.
            self._fault = str(error)

    def recipe(self) -> Recipe:
        if self._fault is not None:
            raise ValueError(self._fault)
        return self._recipe

    def extras_under(self, key: str) -> dict[str, Any]:
        """Return what it has beside its data, such as a caption, by the keys that those get."""
        return {f"{key}/{name}": value for name, value in self._extras.items()}

    def as_file(self) -> tuple[str, bytes]:
        """Encode it now, and return its extension and content."""
        from steptally.formats.media import codecs

        kind, first, content, *_ = codecs.finish(self.recipe())
        return ("json", orjson.dumps(first)) if kind == "binned" else (first, content)

    @cached_property
    def checksum(self) -> int:
        parts = [part.tobytes() if hasattr(part, "dtype") else part for part in self._recipe]
        contents = [part if isinstance(part, bytes) else repr(part).encode() for part in parts]
        return zlib.crc32(b"".join([*contents, repr(self._extras.get("caption")).encode()]))


class Classes(list[Any]):
    """The labels of an image's boxes and masks, as dicts with an `id` and a `name`."""


class Image(MediaValue):
    """A path, a PIL image, a matplotlib figure, a numpy array (HWC) or a tensor (CHW).

    Pixels become a PNG, and a file is kept as it is. `boxes` go below `key/boxes`, and each of
    `masks` to an `.npy` file under `key/masks/<name>`. The range of float pixels is guessed:

    - All from -0.5 to 1.5: black is 0, and white is 1.
    - None below -0.5, and some above 1.5: black is 0, and white is 255.
    - Some below -0.5, and all from -1.5 to 1.5: black is -1, and white is 1.
    - Any others, such as a standardised image: the lowest is black, and the highest white.
    """

    def __init__(
        self, data_or_path: Any, mode: str | None = None, caption: object = None, **options: Any
    ) -> None:
        super().__init__(lambda: _image(data_or_path), caption)
        for name in filter(options.get, ("boxes", "classes")):
            self._extras[name], _ = Lenient().copy(name, options[name])
        for name, mask in (options.get("masks") or {}).items():
            self._extras[f"masks/{name}"] = MediaValue(partial(_mask, mask))
            if isinstance(mask, Mapping) and (labels := mask.get("class_labels")):
                self._extras[f"masks/{name}/classes"] = [[*pair] for pair in labels.items()]


class Video(MediaValue):
    """A path, a file object, or pixels as TCHW or BTCHW, which become a GIF.

    THWC pixels work too. `format` only names the kind of a file object.
    """

    def __init__(
        self,
        data_or_path: Any,
        caption: object = None,
        fps: float | None = None,
        format: str | None = None,
    ) -> None:
        def make() -> Recipe:
            if _is_file(data_or_path):
                return _file(data_or_path, format)
            frames = _pixels(data_or_path)
            fitting = recipes.fitting_layouts(frames.shape, ("TCHW", "NTCHW", "THWC"))
            return _media.video(_KEY, frames, fitting[0] if fitting else "TCHW", fps or 4)

        super().__init__(make, caption)


class Audio(MediaValue):
    """A path, or samples with their rate."""

    def __init__(
        self, data_or_path: Any, sample_rate: int | None = None, caption: object = None
    ) -> None:
        def make() -> Recipe:
            if _is_file(data_or_path):
                return _file(data_or_path)
            return recipes.audio(_KEY, data_or_path, sample_rate)

        super().__init__(make, caption)


class Histogram(MediaValue):
    """Values to bin, or `np_histogram=(counts, edges)`.

    With `np_histogram`, the sum of the values is estimated from the bins.
    """

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        def make() -> Recipe:
            if np_histogram is None:
                return recipes.histogram(_KEY, sequence, num_bins)
            counts, edges = np_histogram
            return _media.binned(_KEY, counts, edges)

        super().__init__(make)


class Html(MediaValue):
    """Text, a file object, or the path of an `.html` file."""

    def __init__(self, data: Any, inject: bool = True, data_is_not_path: bool = False) -> None:
        def make() -> Recipe:
            text = os.fspath(data) if isinstance(data, os.PathLike) else data
            is_text = isinstance(text, str) and (
                data_is_not_path or not (text.endswith(".html") and os.path.isfile(user_path(text)))
            )
            return "file", "html", as_text(text).encode() if is_text else _content(data), (), None

        super().__init__(make)


class Plotly(MediaValue):
    """A plotly figure, which is stored as its JSON. A matplotlib figure becomes an image."""

    def __init__(self, val: Any) -> None:
        def make() -> Recipe:
            if not hasattr(val, "to_plotly_json"):
                return _image(val)
            return "file", "json", val.to_json().encode(), (), None

        super().__init__(make)


class Object3D(MediaValue):
    """A path, a file object with its `file_type`, an array of points, or a scene as a dict."""

    def __init__(self, data_or_path: Any, caption: object = None, **options: Any) -> None:
        def make() -> Recipe:
            if _is_file(data_or_path):
                return _file(data_or_path, options.get("file_type"))
            if not isinstance(data_or_path, Mapping):
                return recipes.tensor(_KEY, data_or_path)
            scene = orjson.dumps(data_or_path, default=lambda array: array.tolist())
            return "file", "json", scene, (), None

        super().__init__(make, caption)


class Molecule(Object3D):
    """A path, or a file object with its `file_type`."""


def as_media(value: Any) -> MediaValue | None:
    """Scripts also log figures as they are, and pyplot itself for its current one."""
    if isinstance(value, MediaValue):
        return value
    is_pyplot = isinstance(value, ModuleType) and value.__name__ == "matplotlib.pyplot"
    is_figure = hasattr(type(value), "savefig") or hasattr(type(value), "to_plotly_json")
    return Plotly(value) if is_pyplot or is_figure else None


def _mask(mask: Mapping[str, Any]) -> Recipe:
    return _file(mask["path"]) if "path" in mask else recipes.tensor(_KEY, mask["mask_data"])


def _image(data: Any) -> Recipe:
    if isinstance(data, Image):
        return data.recipe()
    if _is_file(data):
        return _file(data)
    if hasattr(data, "gcf") or hasattr(data, "get_figure"):  # pyplot, a figure or its axes.
        return recipes.image(_KEY, data.gcf() if hasattr(data, "gcf") else data.figure, None)
    if hasattr(data, "getbands"):
        return recipes.image(_KEY, data, None)
    pixels = _pixels(data)
    layouts = ("HWC", "NHWC", "CHW", "NCHW")[:: -1 if hasattr(data, "detach") else 1]
    fitting = recipes.fitting_layouts(pixels.shape, layouts)
    return recipes.image(_KEY, pixels, fitting[0] if fitting else None)


def _pixels(data: Any) -> Any:
    """Scripts for wandb have floats from 0 to 1, from -1 to 1, from 0 to 255, or standardised."""
    import numpy as np

    array = recipes.check_array(_KEY, data)
    if array.dtype.name in ("uint8", "bool"):
        return array
    if array.dtype.kind != "f":
        return array.astype("int64").clip(0, 255).astype("uint8")
    finite = np.isfinite(array)
    low, high = float(array.min(where=finite, initial=0)), float(array.max(where=finite, initial=0))
    if low >= -_OVERSHOOT:
        return array / 255 if high > 1 + _OVERSHOOT else array
    if max(-low, high) <= 1 + _OVERSHOOT:
        low, high = -1, 1
    return (array - low) / (high - low)


def _is_file(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) or hasattr(data, "read")


def _content(source: Any) -> bytes:
    if not hasattr(source, "read"):
        return user_path(source).read_bytes()
    with suppress(AttributeError, OSError):
        source.seek(0)  # It has usually just been written.
    content = source.read()
    return content if isinstance(content, bytes) else as_text(content).encode()


def _file(source: Any, extension: str | None = None) -> Recipe:
    content = _content(source)
    with suppress(ValueError):
        return _media.encoded(content)
    if not hasattr(source, "read"):
        extension = Path(source).suffix[1:]
    if not (extension and extension.isalnum()):
        raise ValueError("its kind is unknown; give the file an extension, or pass format=")
    if extension.lower() in ("png", "jpg", "gif", "wav", "npy"):
        raise ValueError(f"its content is not that of a {extension} file")
    return "file", extension, content, (), None
