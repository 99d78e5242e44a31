"""The fields of the many things that people keep settings in. No library is imported for it."""

import enum
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType
from typing import Any

from steptally.storage.values import dataclass_names

Fields = dict[Any, Any]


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
