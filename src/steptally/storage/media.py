"""Media, each a row of its own. The queue gets a recipe, and the writer or its pool follows it."""

from collections.abc import Callable
from typing import Any

from steptally.core import records
from steptally.formats.events.proto import read_steps
from steptally.storage import rows
from steptally.storage.recipes import Recipe
from steptally.storage.values import check_step


class Media:
    """One stream's media. Keys are full, and `write` appends records, at a time or now."""

    def __init__(
        self,
        write: Callable[[list[records.Record], float | None], None],
        sink_names: tuple[str, ...],
        max_bytes: int,
    ) -> None:
        self._write = write
        self._sink_names = sink_names
        self._max_bytes = max_bytes

    def put(
        self,
        key: str,
        recipe: Recipe,
        step: int | None,
        folder: str | None = None,
        at_time: float | None = None,
    ) -> None:
        """`folder` is for the file, if the recipe makes one."""
        self._put(records.MEDIA, key, (folder, *recipe), step, at_time)

    def put_serialized(self, sink: str, data: bytes) -> None:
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
        self._put(records.SERIALIZED, str.__str__(sink), payload, step, None)

    def _put(
        self, kind: int, key: str, value: Any, step: int | None, at_time: float | None
    ) -> None:
        step = None if step is None else check_step(step)
        self._write([rows.pack({key: value}, step, None, self._max_bytes, kind)], at_time)
