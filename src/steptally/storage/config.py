"""A config as plain data, without its secrets. An entry that cannot be read costs only itself."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

from steptally.storage import objects
from steptally.storage.tolerant import Tolerant, outline
from steptally.storage.values import RowTooLargeError, as_text, element_count, items_now
from steptally.util.masking import mask_config, mask_text, remember_secrets

_MAX_BYTES = 1 << 30  # Past any list of files. A container repeated in itself is soon there.
_BYTES_A_VALUE = 16  # Each is counted with its whole path too, as TensorBoard's table has it.
_TYPE_KEY = "_type"

# An ordinary object may hold a whole model or data set, so only the top of each field is kept.
_FIELD_BYTES = 8 << 10
_FIELD_DEPTH = 6
_MAX_BYTES_FOR_FIELDS = 1 << 20


def check_config(config: Any) -> dict[str, Any] | None:
    if config is None:
        return None
    try:
        plain = _Config({id(config)}).take_items(items_now(fields_of(config)), "config", 0)
    except RowTooLargeError as error:
        raise ValueError(
            f"config is past the limit of {_MAX_BYTES:,} bytes at {error.key[:100]!r}, counting a "
            "shared value each time. Leave that entry out, or save it with put_artifact()."
        ) from None
    masked: dict[str, Any] = mask_config(plain)
    remember_secrets(plain, masked)
    return masked


def fields_of(config: Any) -> objects.Fields:
    fields = objects.declared_fields(config)
    if fields is None and not (_is_array(config) or isinstance(config, Sequence)):
        fields = objects.typed_fields(config) or objects.attributes(config) or None
    if fields is None:
        raise TypeError(
            "config must be a mapping, or an object with fields such as a dataclass or a "
            f"namespace, not {type(config).__name__}"
        )
    return fields


class _Config(Tolerant):
    max_elements = 1 << 20  # Of an array. A larger one is not even fetched from its device.
    max_characters = 1 << 16  # Of an object's text.

    def __init__(self, outer: set[int]) -> None:
        super().__init__(_MAX_BYTES)
        self._outer = outer

    def examine(self, value: Any, key: str, depth: int) -> Any:
        self._grow(len(key) + _BYTES_A_VALUE, key)
        if _is_array(value):
            if element_count(value) > self.max_elements:
                return outline(value)
            self._grow(element_count(value) * _BYTES_A_VALUE, key)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], float):
            self._grow(len(value) * _BYTES_A_VALUE, key)  # Floats do not come through here.
        elif self._is_ordinary(value) and (fields := objects.attributes(value)):
            value = _with_type(value, {name: self.abridge(item) for name, item in fields.items()})
        plain = super().examine(value, key, depth)
        return plain.tolist() if _is_array(plain) else plain

    def abridge(self, field: Any) -> Any:
        room = _FIELD_BYTES if self.size < _MAX_BYTES_FOR_FIELDS else 0
        return _Field(self._outer, room).take(field, "")

    def parts_of(self, value: Any) -> Any:
        if (fields := objects.declared_fields(value)) is not None:
            return fields
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, Set):
            return sorted(value, key=as_text)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range):
            self._grow(len(value) * _BYTES_A_VALUE, "config")  # First: it may load each item.
            return list(objects.read_each(range(len(value)), value.__getitem__).values())
        fields = objects.typed_fields(value)
        return None if fields is None else _with_type(value, fields)

    def describe(self, value: Any) -> str:
        if isinstance(value, bytes | bytearray) and len(value) > self.max_characters:
            return outline(value)
        # An address would differ at each open, and look like a change.
        text = re.sub(r" at 0x[0-9a-fA-F]+", "", as_text(value))
        if len(text) <= self.max_characters:
            return text
        text = mask_text(text)  # First: a secret that is cut may no longer be recognised.
        return f"{text[: self.max_characters]}... (checksum {zlib.crc32(text.encode()):08x})"

    def name(self, key: Any) -> str:
        return mask_text(self.describe(key))

    def _is_ordinary(self, value: Any) -> bool:
        """Say whether only its attributes can tell it from another of its class."""
        is_known = objects.has_own_text(value) or isinstance(value, os.PathLike)
        return not is_known and self.parts_of(value) is None


class _Field(_Config):
    """One field of an ordinary object. Once `room` bytes are used, nothing more is opened."""

    max_elements = 100
    max_characters = 2000

    def __init__(self, outer: set[int], room: int) -> None:
        super().__init__(outer)
        self._room = room

    def examine(self, value: Any, key: str, depth: int) -> Any:
        if isinstance(value, str) and len(value) > self.max_characters:
            value = self.describe(value)
        elif not isinstance(value, str | int | float | None):
            is_long = isinstance(value, Mapping | Sequence | Set) and len(value) > self.max_elements
            if is_long or self.size >= self._room or depth >= _FIELD_DEPTH:
                value = outline(value)
        return super().examine(value, key, depth)

    def abridge(self, field: Any) -> Any:
        return field


def _with_type(value: Any, fields: objects.Fields) -> objects.Fields:
    return fields if _TYPE_KEY in fields else {_TYPE_KEY: type(value).__name__, **fields}


def _is_array(value: Any) -> bool:
    return callable(getattr(type(value), "item", None))
