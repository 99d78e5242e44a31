"""Values and file names that cannot be refused, because a host program or a config chose them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from steptally.schema.paths import check_file_name
from steptally.storage.values import Items, LimitError, Snapshot, as_text


class Tolerant(Snapshot):
    """A `Snapshot` that refuses only what is past a limit, and takes other odd things as text."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self._outer: set[int] = set()

    def take(self, value: Any, key: str, depth: int = 0) -> Any:
        if id(value) in self._outer:
            return outline(value)
        self._outer.add(id(value))
        try:
            return self.examine(value, key, depth)
        except LimitError:
            raise
        except Exception:  # Probing a value runs its own code, which may raise anything.
            return super().take(self.describe(value), key, depth)
        finally:
            self._outer.remove(id(value))

    def take_items(self, items: Items, key: str, depth: int) -> dict[str, Any]:
        named = with_free_names(items, self.name)
        return {name: self.take(item, f"{key}/{name}", depth + 1) for name, item in named.items()}

    def examine(self, value: Any, key: str, depth: int) -> Any:
        return super().take(value, key, depth)

    def describe(self, value: Any) -> str:
        return as_text(value)

    def name(self, key: Any) -> str:
        return as_text(key)


def with_free_names(items: Items, name: Callable[[Any], str]) -> dict[str, Any]:
    """Name each key. Where two would collide, one that was changed gets `_`, then `_2`, `_3`..."""
    own, named, counts = {key for key, _ in items if isinstance(key, str)}, {}, Counter[str]()
    for key, item in items:
        text = wanted = name(key)
        while text in named or (text in own and not (isinstance(key, str) and key == text)):
            counts[wanted] += 1
            text = f"{wanted}_{counts[wanted] if counts[wanted] > 1 else ''}"
        named[text] = item
    return named


def outline(value: Any) -> str:
    """Return what stands for a value that is left out: its type and its size."""
    with suppress(Exception):
        if isinstance(value, Mapping | Sequence | Set):
            return f"<{type(value).__name__} of {len(value):,}>"
        return f"<{type(value).__name__} of shape {tuple(value.shape)}, {value.dtype}>"
    return f"<{type(value).__name__}>"


def as_file_name(name: object) -> str:
    """Return `name` if it is safe as one part of a path, or else a name of its own that is."""
    text = as_text(name)
    with suppress(ValueError):
        # TensorBoard takes any file with this word in its name for an event file.
        if len(text.encode()) <= 200 and "tfevents" not in text:
            return check_file_name(text, "the name")
    return shortened(text, 40)


def as_folder_name(name: str) -> str:
    """Like `as_file_name`, but never hidden from readers, nor like the `s3:/` of a URL."""
    return as_file_name(f"{name}/" if name.startswith(".") or name.endswith(":") else name)


def shortened(text: str, length: int) -> str:
    import hashlib  # Slow to import, and only adapters come here.

    readable = re.sub(r"[^\w-]|tfevents", "_", text[:length])
    return f"{readable}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
