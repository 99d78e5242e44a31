"""What a storage records beside plain rows: aggregates, media and artifacts."""

import contextvars
import inspect
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, overload

from steptally.background import in_background, wait
from steptally.channel import records
from steptally.channel.producer import Counter
from steptally.paths import check_file_name
from steptally.sinks.events import read_steps
from steptally.storage import media
from steptally.storage.aggregates import Timer
from steptally.storage.rows import HAS_AGGREGATES, Rows
from steptally.storage.settings import PickledSink
from steptally.storage.values import check_key, check_number, check_step, check_text, too_large

SaveFunc = Callable[[str], object]


class Recording(Rows, ABC):
    _sinks: tuple[PickledSink, ...]

    @property
    def _sink_names(self) -> tuple[str, ...]:
        return tuple(sink.name for sink in self._sinks)

    @abstractmethod
    def _check_subdirectory(self, name: str, what: str) -> None: ...

    @abstractmethod
    def _artifact_directory(self) -> Path | None: ...

    @abstractmethod
    def _artifact_saved(self, path: str) -> None: ...

    def observe(self, key: str, value: Any, weight: float = 1) -> None:
        """Add to this step's `key/mean`, `key/min`, `key/max` and `key/count`, the total weight."""
        key = self._aggregate_key(key)
        if type(value) is not float:
            value = check_number(value, key) + 0  # Adding makes a bool a number.
        if type(weight) is not int or not 0 < weight < 1 << 32:
            weight = float(check_number(weight, f"the weight of {key}"))
            if not 0 <= weight < math.inf:
                raise ValueError(f"the weight of {key!r} must be finite and not negative: {weight}")
        if weight:
            self._aggregates.observe(key, value, weight)
            self._pending[HAS_AGGREGATES] = True

    def count(self, key: str, n: float = 1) -> None:
        """Add to the running `key/total`, and to this step's `key/per_second`."""
        key = self._aggregate_key(key)
        self._aggregates.count(key, n if type(n) is int else check_number(n, key))
        self._pending[HAS_AGGREGATES] = True

    def timer(self, key: str) -> Timer:
        """Observe seconds: use it in `with` or `async with`, or to decorate a function."""
        check_key(key, inside="timer()")
        return Timer(partial(self._observe_seconds, key))

    def _observe_seconds(self, key: str, seconds: float) -> None:
        if self._intake.refusal is None:  # An error here would replace the block's own.
            self.observe(key, seconds)

    def _aggregate_key(self, key: str) -> str:
        full = self.full_key(key)
        if len(full) > 1000:
            check_key(f"{full}/per_second")
        return full

    def put_histogram(self, key: str, values: Any, step: int | None = None) -> None:
        """Log the distribution of `values`. NaN and infinities are counted apart."""
        key = self.full_key(key)
        array = media.check_array(key, values)
        self._write_media(records.HISTOGRAM, key, [records.Array(array)], step)

    def put_image(
        self, key: str, pixels: Any, step: int | None = None, *, layout: str | None = None
    ) -> None:
        """Log an image: uint8, or float from 0 to 1. `layout` settles an ambiguous shape."""
        key = self._file_key(key)
        array, layout = media.check_image(key, pixels, layout)
        self._write_media(records.IMAGE, key, [records.Array(array), layout], step)

    def put_text(self, key: str, text: str, step: int | None = None) -> None:
        """Log text, which TensorBoard shows as Markdown."""
        key = self.full_key(key)
        if not isinstance(text, str):
            raise TypeError(f"the text of {key!r} must be a string, not {type(text).__name__}")
        self._write_media(records.TEXT, key, [check_text(text, f"the text of {key!r}")], step)

    def put_tensor(self, key: str, array: Any, step: int | None = None) -> None:
        """Log a whole array, with its shape and dtype."""
        key = self._file_key(key)
        if hasattr(array, "mask") and hasattr(array, "filled"):
            raise TypeError(f"{key!r}: a masked array would lose its mask; pass array.filled(...)")
        self._write_media(records.TENSOR, key, [records.Array(media.check_array(key, array))], step)

    def put_serialized(self, sink: str, data: bytes) -> None:
        """Append one serialized Event message, without framing, to that sink's file, in order."""
        self._intake.check_open()
        if sink not in ("tensorboard", "mindspore") or sink not in self._sink_names:
            raise ValueError(
                f'put_serialized() needs "tensorboard" or "mindspore" among this storage\'s '
                f"sinks; got {sink!r}, and it has {self._sink_names}"
            )
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"the {sink} event must be bytes, not {type(data).__name__}")
        try:
            step, _ = read_steps(payload := bytes(data))
        except ValueError as error:
            raise ValueError(f"the {sink} event is not a serialized Event: {error}") from None
        self._write_media(records.SERIALIZED, sink, [payload], step)

    def _file_key(self, key: str) -> str:
        full = self.full_key(key)
        self._check_subdirectory(full, "the key")
        return full

    def _write_media(self, kind: int, key: str, values: list[Any], step: int | None) -> None:
        at = self._counter.iter if step is None else check_step(step)
        label = records.pack_label(self._channel, kind, [key])
        packed, arrays = records.pack_values(values)
        if records.size_of([label, packed, *arrays]) > self._intake.max_row_bytes:
            raise too_large(key, self._intake.max_row_bytes)
        body = records.buffered_body(packed, arrays, label)
        self._intake.commit(body, b"", Counter(at), self._root_counter, at, 0)

    @overload
    def put_artifact(self, key: str, ext: str, save_func: SaveFunc) -> str | None: ...
    @overload
    def put_artifact(self, key: str, ext: str, p: str, save_func: SaveFunc) -> str | None: ...
    def put_artifact(self, key: str, ext: str, p: Any = None, save_func: Any = None) -> str | None:  # type: ignore[misc]
        """Call `save_func(path)` now, put the path under `key`, and return it.

        If the storage is not writable, it calls nothing and returns None.
        """
        key, step, save = self._plan_artifact(key, ext, p, save_func)
        if (path := save()) is not None:
            self._put_frozen({key: path}, step)
        return path

    @overload
    async def aput_artifact(self, key: str, ext: str, save_func: SaveFunc) -> str | None: ...
    @overload
    async def aput_artifact(
        self, key: str, ext: str, p: str, save_func: SaveFunc
    ) -> str | None: ...
    async def aput_artifact(  # type: ignore[misc]
        self, key: str, ext: str, p: Any = None, save_func: Any = None
    ) -> str | None:
        """Like `put_artifact`, with `save_func` on a thread. The row keeps the step of the call."""
        key, step, save = self._plan_artifact(key, ext, p, save_func)
        path = await wait(in_background(partial(contextvars.copy_context().run, save)))
        if path is not None:
            self._put_frozen({key: path}, step)
        return path

    def _plan_artifact(
        self, key: str, ext: str, label: Any, save_func: Any
    ) -> tuple[str, int, Callable[[], str | None]]:
        if save_func is None:
            label, save_func = None, label
        key, step = self._file_key(key), self._counter.iter
        if not callable(save_func) or inspect.iscoroutinefunction(save_func):
            raise TypeError(f"{key!r}: save_func must be a plain function of a path")
        if not isinstance(ext, str) or ext[:1] not in ("", "."):
            raise ValueError(f"{key!r}: ext must be a suffix such as '.png', not {ext!r}")
        suffix = "" if label is None else "_" + str(label).replace(" ", "_")
        name = check_file_name(f"step_{step}{suffix}{ext}", f"the artifact of {key!r},")
        return key, step, partial(self._save_artifact, key, name, save_func)

    def _save_artifact(self, key: str, name: str, save_func: SaveFunc) -> str | None:
        if (directory := self._artifact_directory()) is None:
            return None
        path = check_text(str(directory / key / name), f"the path of {key!r}")
        existed = os.path.lexists(path)
        try:
            os.makedirs(directory / key, exist_ok=True)
            save_func(path)
        except BaseException as error:
            error.add_note(f"The artifact {key!r} was not saved to {path}, and was not logged.")
            if not existed:
                with suppress(OSError):
                    os.unlink(path)
            raise
        if not os.path.exists(path):
            raise ValueError(
                f"{key!r}: save_func did not create {path}, so it was not logged. "
                "If it adds a suffix of its own, pass that one as ext."
            )
        self._artifact_saved(path)
        return path
