"""A config as plain data, without its secrets. An entry that cannot be read costs only itself.

People keep settings in many libraries' classes. None of those libraries is imported here.
"""

import enum
import functools
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from types import FunctionType, MemberDescriptorType
from typing import Any

from steptally.storage.values import (
    RowTooLargeError,
    as_text,
    dataclass_names,
    element_count,
    items_now,
)
from steptally.storage.values.tolerant import Tolerant, outline
from steptally.util.masking import mask_config, mask_text, remember_secrets, without
from steptally.util.urls import known_urls

_MAX_BYTES = 1 << 30  # Past any list of files. A container repeated in itself is soon there.
_BYTES_A_VALUE = 16  # Each is counted with its whole path too, as TensorBoard's table has it.
_TYPE_KEY = "_type"

# An ordinary object may hold a whole model or data set, so only the top of each field is kept.
_FIELD_BYTES = 8 << 10
_FIELD_DEPTH = 6
_MAX_BYTES_FOR_FIELDS = 1 << 20

Fields = dict[Any, Any]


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
    if urls := known_urls():  # First: with its password masked, a URL would no longer be found.
        plain = without(urls, plain)
    masked: dict[str, Any] = mask_config(plain)
    remember_secrets(plain, masked)
    return masked


def _masked(text: str) -> str:
    return mask_text(without(known_urls(), text) if "://" in text else text)


def fields_of(config: Any) -> Fields:
    fields = declared_fields(config)
    if fields is None and not (_is_array(config) or isinstance(config, Sequence)):
        fields = typed_fields(config) or attributes(config) or None
    if fields is None:
        raise TypeError(
            "config must be a mapping, or an object with fields such as a dataclass or a "
            f"namespace, not {type(config).__name__}"
        )
    return fields


class _Config(Tolerant):
    """Copies a config. It opens objects of any class, and outlines what is too large."""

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
        elif self._is_ordinary(value) and (fields := attributes(value)):
            value = _with_type(value, {name: self.abridge(item) for name, item in fields.items()})
        plain = super().examine(value, key, depth)
        return plain.tolist() if _is_array(plain) else plain

    def abridge(self, field: Any) -> Any:
        room = _FIELD_BYTES if self.size < _MAX_BYTES_FOR_FIELDS else 0
        return _Field(self._outer, room).take(field, "")

    def parts_of(self, value: Any) -> Any:
        if (fields := declared_fields(value)) is not None:
            return fields
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, Set):
            return sorted(value, key=as_text)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range):
            self._grow(len(value) * _BYTES_A_VALUE, "config")  # First: it may load each item.
            return list(read_each(range(len(value)), value.__getitem__).values())
        fields = typed_fields(value)
        return None if fields is None else _with_type(value, fields)

    def describe(self, value: Any) -> str:
        if isinstance(value, bytes | bytearray) and len(value) > self.max_characters:
            return outline(value)
        # An address would differ at each open, and look like a change.
        text = re.sub(r" at 0x[0-9a-fA-F]+", "", as_text(value))
        if len(text) <= self.max_characters:
            return text
        text = _masked(text)  # First: a secret that is cut may no longer be recognised.
        return f"{text[: self.max_characters]}... (checksum {zlib.crc32(text.encode()):08x})"

    def name(self, key: Any) -> str:
        return _masked(self.describe(key))

    def _is_ordinary(self, value: Any) -> bool:
        """Say whether only its attributes can tell it from another of its class."""
        is_known = has_own_text(value) or isinstance(value, os.PathLike)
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


def _with_type(value: Any, fields: Fields) -> Fields:
    return fields if _TYPE_KEY in fields else {_TYPE_KEY: type(value).__name__, **fields}


def _is_array(value: Any) -> bool:
    return callable(getattr(type(value), "item", None))


def declared_fields(value: Any) -> Fields | None:
    """Return the fields of a thing that is meant to be a record, or None if it is not one."""
    kind = type(value)
    if isinstance(value, Mapping):
        return read_each(value, value.__getitem__)
    if isinstance(value, type):  # `class CFG: rate = 0.1`
        members = [item for base in value.__mro__[:-1] for item in vars(base).values()]
        has_code = any(callable(item) and not isinstance(item, type) for item in members)
        return None if has_code or kind is not type else attributes(value) or None
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    if (names := dataclass_names(value)) is not None:
        return read_each(names, functools.partial(getattr, value))
    if _is_named(kind, "Namespace"):
        return dict(vars(value))
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__") and not hasattr(kind, "__array__"):
        return read_each(value.keys(), value.__getitem__)  # Such as ml_collections' ConfigDict.
    return None


def typed_fields(value: Any) -> Fields | None:
    """Like `declared_fields`, for things whose class matters too. What a repr hides stays out."""
    kind = type(value)
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__ if field.repr is True]
        return read_each(names, functools.partial(getattr, value))
    if hasattr(kind, "__repr_args__"):  # pydantic
        return dict(value.__repr_args__())
    if _is_named(kind, "Config") and not isinstance(value, enum.Enum):
        return attributes(value) or None
    return None


def has_own_text(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__repr__ is not object.__repr__ or kind.__str__ is not object.__str__


def attributes(value: Any) -> Fields:
    """Return the data of an object or a class. No property is run: one might load a data set."""
    kind = value if isinstance(value, type) else type(value)
    if _is_standard(kind):
        return {}
    found = {}
    for base in reversed(kind.__mro__):
        for name, item in {} if _is_standard(base) else vars(base).items():
            if isinstance(item, MemberDescriptorType) and value is not kind:
                with suppress(AttributeError):  # An empty slot.
                    found[name] = item.__get__(value)
            elif not name.startswith("_") and not _is_behaviour(item, base):
                found[name] = item
    if value is not kind:
        with suppress(TypeError):  # It has only slots.
            found |= vars(value)
    shown = {
        name.lstrip("_"): item
        for name, item in found.items()
        if not name.startswith("_") or isinstance(getattr(kind, name.lstrip("_"), None), property)
    }
    return shown or found


def read_each(names: Iterable[Any], read: Callable[[Any], Any]) -> Fields:
    fields = {}
    for name in list(names):
        try:
            fields[name] = read(name)
        except Exception as error:  # Such as OmegaConf's "???". Its message may quote a secret.
            fields[name] = f"<unreadable: {type(error).__name__}>"
    return fields


def _is_behaviour(item: Any, owner: type) -> bool:
    if isinstance(item, FunctionType):  # `activation = relu` is a setting.
        return item.__qualname__.startswith(f"{owner.__qualname__}.")
    return hasattr(type(item), "__get__")


def _is_named(kind: type, ending: str) -> bool:
    return any(base.__name__.endswith(ending) for base in kind.__mro__)


def _is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names
