"""wandb's media. Each copies its data when it is made, and any fault waits for `log`'s warning."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from steptally.integrations import _media
from steptally.integrations._lenient import as_key
from steptally.integrations.wandb._server import say_once
from steptally.integrations.wandb._storage import WandbStorage
from steptally.storage import recipes
from steptally.storage.recipes import Recipe
from steptally.storage.values import RowTooLargeError, as_text

__all__ = ["Audio", "Histogram", "Html", "Image", "Video"]

_KEY = "the data"  # For errors. The key is not known yet, and the warning names it.
_OVERSHOOT = 0.5  # How far a model's output may stray past 0 or 1, and still mean that range.


class Media:
    def __init__(self, make: Callable[[], Recipe], caption: object = None) -> None:
        self._caption = None if caption is None else as_text(caption)
        self._recipe: Recipe = ()
        self._fault: str | None = None
        try:
            self._recipe = tuple(p.copy() if hasattr(p, "dtype") else p for p in make())
        except Exception as error:  # Probing a value runs its own code, which may raise anything.
            self._fault = str(error)

    def _checked(self) -> Recipe:
        if self._fault is not None:
            raise ValueError(self._fault)
        return self._recipe

    def _put(self, storage: WandbStorage, key: str, step: int) -> None:
        try:
            storage.put_media(key, self._checked(), step)
        except RowTooLargeError:
            storage.log({key: self._as_cell(storage, storage.folder_for(key), step)}, step)
        if self._caption is not None:
            storage.log({as_key(f"{key}/caption"): self._caption}, step)

    def _as_cell(self, storage: WandbStorage, folder: str, step: int) -> Any:
        from steptally.sinks import codecs

        kind, *parts = codecs.finish(self._checked())
        return parts[0] if kind == "binned" else storage.save_file(folder, step, *parts[:2])


class Image(Media):
    """A path, a PIL image, a matplotlib figure, a numpy array (HWC) or a tensor (CHW)."""

    def __init__(
        self, data_or_path: Any, mode: str | None = None, caption: object = None, **options: Any
    ) -> None:
        if options.get("boxes") or options.get("masks"):
            say_once("Image(boxes=, masks=)")
        super().__init__(lambda: _image(data_or_path), caption)


class Video(Media):
    """A path, a file object, or pixels as TCHW or BTCHW, which become a GIF."""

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


class Audio(Media):
    """A path, or samples with their rate."""

    def __init__(
        self, data_or_path: Any, sample_rate: int | None = None, caption: object = None
    ) -> None:
        def make() -> Recipe:
            if _is_file(data_or_path):
                return _file(data_or_path)
            return recipes.audio(_KEY, data_or_path, sample_rate)

        super().__init__(make, caption)


class Histogram(Media):
    """Values to bin, or `np_histogram=(counts, edges)`."""

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        def make() -> Recipe:
            if np_histogram is None:
                return recipes.histogram(_KEY, sequence, num_bins)
            counts, edges = np_histogram
            return _media.binned(_KEY, counts, edges)

        super().__init__(make)


class Html(Media):
    """Text, a file object, or the path of an `.html` file."""

    def __init__(self, data: Any, inject: bool = True, data_is_not_path: bool = False) -> None:
        def make() -> Recipe:
            text = os.fspath(data) if isinstance(data, os.PathLike) else data
            is_text = isinstance(text, str) and (
                data_is_not_path or not (text.endswith(".html") and os.path.isfile(text))
            )
            return "file", "html", as_text(text).encode() if is_text else _content(data), (), None

        super().__init__(make)


def is_figure(value: Any) -> bool:
    """Scripts also log pyplot itself, for its current figure."""
    is_pyplot = isinstance(value, ModuleType) and value.__name__ == "matplotlib.pyplot"
    return is_pyplot or hasattr(type(value), "savefig")


def _image(data: Any) -> Recipe:
    if isinstance(data, Image):
        return data._checked()  # noqa: SLF001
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
        return Path(source).read_bytes()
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
