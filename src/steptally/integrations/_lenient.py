"""Logging for hosts that accept more than steptally does. No value raises from here.

What cannot be stored as it is becomes text. What cannot be stored at all is skipped, with one
warning for its key. A failing disk still raises.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from steptally.errors import SteptallyError
from steptally.layout import MAX_KEY_LENGTH, MAX_NESTING, MAX_ROW_BYTES, RESERVED_KEYS
from steptally.notices import warn
from steptally.paths import check_file_name
from steptally.storage.event_storage import EventStorage
from steptally.storage.settings import check_config
from steptally.storage.values import Snapshot, check_step

_MAX_WARNINGS = 1000
_MAX_DEPTH = MAX_NESTING // 2  # Leaves room for the dimensions of an array.


class Lenient:
    """Remembers which keys it has warned of."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def log(
        self,
        storage: EventStorage,
        values: Mapping[Any, Any],
        step: Any,
        *,
        under: str | None = None,
    ) -> None:
        """Log a row. `under` nests it in that key, where reserved names are free to use."""
        at = None if step is None else self.step(step, storage)
        try:
            return storage.log(values if under is None else {under: values}, at)
        except SteptallyError:
            raise
        except Exception:  # Probing a value runs its own code, which may raise anything.
            pass
        row = _plain_mapping(values, (values,), frozenset() if under else RESERVED_KEYS)
        sizes = {key: _size(value) for key, value in row.items()}
        while row:
            largest = max(row, key=sizes.__getitem__)
            with self.skipping(largest):
                return storage.log(row if under is None else {under: row}, at)
            del row[largest]
        return None

    def step(self, step: Any, storage: EventStorage) -> int:
        """Return a whole step: 2.5 is 2, as in tensorboardX."""
        try:
            return step if type(step) is int and abs(step) < 1 << 62 else check_step(int(step))
        except Exception:
            self.warn_once("\0step", f"{as_text(step)[:100]} is no step; the latest one is used.")
            return storage.iter

    @contextmanager
    def skipping(self, key: object) -> Iterator[None]:
        try:
            yield
        except SteptallyError:
            raise
        except Exception as error:
            self.skip(key, str(error))

    def skip(self, key: object, reason: str) -> None:
        name = as_text(key)[:100]
        self.warn_once(name, f"{name!r} was skipped, and this is said once: {reason}")

    def warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(subject)
            warn(text)


def as_text(value: object) -> str:
    try:
        text = str(value)
    except Exception:
        text = f"<{type(value).__name__}>"
    return text.encode(errors="backslashreplace").decode()


def as_key(key: object, taken: frozenset[str] = RESERVED_KEYS) -> str:
    """Return a key that steptally takes: `iter` becomes `iter_`."""
    text = as_text(key)
    if len(text) > MAX_KEY_LENGTH:
        return _shortened(text, MAX_KEY_LENGTH // 2)
    return text + "_" if not text or text in taken else text


def as_file_name(name: object) -> str:
    """Return `name` if it is safe as one part of a path, or else a name of its own that is."""
    text = as_text(name)
    with suppress(ValueError):
        # TensorBoard takes any file with this word in its name for an event file.
        if len(text.encode()) <= 200 and "tfevents" not in text:
            return check_file_name(text, "the name")
    return _shortened(text, 40)


def as_scalar(value: Any) -> Any:
    """Return the element of an array that has just one, and anything else as it is."""
    if type(value) is not float:
        with suppress(Exception):
            if value.size == 1:
                return value.item()
    return value


def as_config(config: Any) -> dict[str, Any]:
    """Return hyperparameters as plain values. One that cannot be taken becomes text."""
    try:
        return check_config(config) or {}
    except Exception:
        values = config if isinstance(config, Mapping) else vars(config)
    return check_config(_plain_mapping(values, (values,))) or {}


def _shortened(text: str, length: int) -> str:
    readable = re.sub(r"[^\w-]|tfevents", "_", text[:length])
    return f"{readable}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _plain_mapping(
    values: Mapping[Any, Any], outer: tuple[Any, ...], reserved: frozenset[str] = frozenset()
) -> dict[str, Any]:
    row = {}
    for key, value in values.items():
        name = as_key(key, reserved)
        while name != key and (name in values or name in row):
            name += "_"
        row[name] = _plain(value, outer)
    return row


def _plain(value: Any, outer: tuple[Any, ...]) -> Any:
    if not isinstance(value, Mapping | list | tuple):
        try:
            Snapshot(1 << 62).take(value, "", len(outer) + 1)
        except Exception:
            return as_text(value)
        return value
    if len(outer) >= _MAX_DEPTH or any(value is other for other in outer):
        return as_text(value)
    if isinstance(value, Mapping):
        return _plain_mapping(value, (*outer, value))
    return [_plain(item, (*outer, value)) for item in value]


def _size(value: Any) -> int:
    snapshot = Snapshot(MAX_ROW_BYTES)
    with suppress(TypeError, ValueError):
        snapshot.take(value, "")
    return snapshot.size
