"""A config as plain data."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from steptally.layout import MAX_NESTING
from steptally.storage.values import Snapshot, dataclass_items, is_dataclass_instance

_MAX_CONFIG_VALUE_BYTES = 1 << 20


def check_config(config: Any) -> dict[str, Any] | None:
    if config is None:
        return None
    if (fields := _fields_of(config)) is None:
        raise TypeError(
            f"config must be a mapping, a dataclass or a namespace, not {type(config).__name__}"
        )
    return {_as_text(key): _describe(value, (config,)) for key, value in fields}


def _fields_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if is_dataclass_instance(value):
        return dataclass_items(value)
    if any(kind.__name__.endswith("Namespace") for kind in type(value).__mro__):
        return list(vars(value).items())
    return None


def _describe(value: Any, outer: tuple[Any, ...]) -> Any:
    """Return a config's value as plain data. Configs hold devices, classes and such: as text."""
    if len(outer) >= MAX_NESTING or any(value is other for other in outer):
        raise ValueError(f"config is nested more than {MAX_NESTING} deep, or in itself")
    if (fields := _fields_of(value)) is not None:
        return {_as_text(key): _describe(item, (*outer, value)) for key, item in fields}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [_describe(item, (*outer, value)) for item in value]
    try:
        plain = Snapshot(_MAX_CONFIG_VALUE_BYTES).take(value, "config")
    except Exception:
        # An address would differ at each open, and look like a change.
        return re.sub(r" at 0x[0-9a-fA-F]+", "", _as_text(value))
    return _with_lists(plain)


def _with_lists(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: _with_lists(item) for key, item in plain.items()}
    if isinstance(plain, list):
        return [_with_lists(item) for item in plain]
    return plain.tolist() if hasattr(plain, "tolist") else plain


def _as_text(value: Any) -> str:
    try:
        return str(value).encode(errors="backslashreplace").decode()
    except Exception:
        return f"<{type(value).__name__}>"
