"""How values are spelled in the text formats, in both directions."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from steptally.schema.layout import NONFINITE

# Leading apostrophes count too, so that removing one apostrophe is always the exact inverse.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")


def escape_formula(text: str) -> str:
    return "'" + text if _FORMULA.match(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join nested keys by "/". An empty mapping has no keys to join, and stays a value."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[prefix + key] = value
    return flat


def find_nonfinite(container: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path and spelling of each NaN or infinity in a dict or list."""
    with suppress(TypeError, OverflowError):  # Numbers alone are cleared at the speed of C.
        if math.isfinite(sum(container.values() if isinstance(container, dict) else container)):
            return
    for key, value in _children(container):
        if isinstance(value, float):
            if not math.isfinite(value):
                yield f"{prefix}{key}", repr(value)
        elif isinstance(value, dict | list):
            yield from find_nonfinite(value, f"{prefix}{key}/")


def restore_nonfinite(row: dict[str, Any]) -> dict[str, Any]:
    """Replace, in place, the nulls that the row's `_nonfinite` names, and remove that key."""
    if isinstance(row.get(NONFINITE), dict):
        _restore(row, "", row.pop(NONFINITE))
    return row


def _restore(container: Any, prefix: str, spellings: dict[str, Any]) -> None:
    for key, value in _children(container):
        if value is None:
            if (spelling := spellings.get(f"{prefix}{key}")) in ("nan", "inf", "-inf"):
                container[key] = float(spelling)
        elif isinstance(value, dict | list):
            _restore(value, f"{prefix}{key}/", spellings)


def _children(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, dict) else enumerate(container)
