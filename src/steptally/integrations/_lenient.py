"""Logging for hosts that accept more than steptally does. No value raises from here.

What cannot be stored as it is becomes text, and what cannot be stored at all is skipped, each with
one warning for its key. A failing disk still raises.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from steptally.errors import SteptallyError
from steptally.schema.layout import MAX_KEY_LENGTH, MAX_NESTING, MAX_ROW_BYTES, RESERVED_KEYS
from steptally.storage.hosted import (
    EventStorage,
    Items,
    Tolerant,
    as_text,
    check_config,
    check_step,
    fields_of,
    items_now,
    outline,
    shortened,
    with_free_names,
)
from steptally.util.notices import warn

_MAX_WARNINGS = 1000


class Lenient:
    """Logs whatever a host gives it, and warns once for each key that it changes or skips.

    `warns_of_text` is off for hosts whose own loggers make text of any object without a warning.
    """

    def __init__(self, *, warns_of_text: bool = True) -> None:
        self._warns_of_text = warns_of_text
        self._warned: set[str] = set()

    def log(
        self,
        storage: EventStorage,
        values: Mapping[Any, Any],
        step: Any,
        *,
        under: str | None = None,
        write: Callable[[Mapping[str, Any], int | None], None] | None = None,
    ) -> None:
        """Log a row. `under` nests it in that key, where reserved names are free to use.

        `write` takes the place of the storage's `log`.
        """
        write = write or storage.log
        at = None if step is None else self.step(step, storage)
        try:
            return write(values if under is None else {under: values}, at)
        except SteptallyError:
            raise
        except Exception:  # Probing a value runs its own code, which may raise anything.
            pass
        row, sizes = {}, {}
        name = partial(as_key, taken=frozenset() if under else RESERVED_KEYS)
        for key, value in with_free_names(items_now(values), name).items():
            with self.skipping(key):
                row[key], sizes[key] = self.copy(key, value, depth=bool(under))
        while row:
            largest = max(row, key=sizes.__getitem__)
            with self.skipping(largest):
                return write(row if under is None else {under: row}, at)
            del row[largest]
        return None

    def flat(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the values as they are, under keys that fit a row. A dot joins nested keys."""

        def items(mapping: Mapping[Any, Any], prefix: str, outer: tuple[int, ...]) -> Items:
            found: Items = []
            for key in list(mapping):
                name = prefix + as_text(key)
                try:
                    value = mapping[key]  # A config's entry may raise.
                    is_inner = isinstance(value, Mapping) and id(value) not in outer
                    if is_inner and len(outer) < MAX_NESTING:
                        found += items(value, f"{name}.", (*outer, id(value)))
                    else:
                        found.append((name, value))
                except Exception as error:
                    self.skip(name, str(error))
            return found

        return with_free_names(items(values, "", ()), as_key)

    def copy(
        self, key: str, value: Any, *, depth: int = 0, convert: Callable[[Any], Any] | None = None
    ) -> tuple[Any, int]:
        """Return a copy that can be stored, and its size. Raise if it is past a limit.

        `convert` is given each part first, for the host's own types.
        """
        snapshot = _Value(convert)
        copy = snapshot.take(value, key, depth)
        if snapshot.described and self._warns_of_text:
            said = f"is stored as text, and this is said once: it has {snapshot.described}"
            self.warn_once(key[:100], f"{key[:100]!r} {said} that steptally cannot store.")
        return copy, snapshot.size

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


def as_key(key: object, taken: frozenset[str] = RESERVED_KEYS) -> str:
    """Return a key that steptally takes: `iter` becomes `iter_`."""
    text = as_text(key)
    if len(text) > MAX_KEY_LENGTH:
        return shortened(text, MAX_KEY_LENGTH // 2)
    return text + "_" if not text or text in taken else text


def as_scalar(value: Any) -> Any:
    """Return the element of an array that has just one, and anything else as it is."""
    try:
        return value.item() if getattr(value, "ndim", 0) and value.size == 1 else value
    except Exception:
        return value


def as_config(config: Any) -> dict[str, Any]:
    """Return hyperparameters as plain values, without secrets. One past a limit is outlined."""
    with suppress(ValueError):
        return check_config(config) or {}
    plain: dict[str, Any] = {}
    for key, value in with_free_names(items_now(fields_of(config)), as_text).items():
        try:
            plain |= check_config({key: value}) or {}
        except ValueError:
            plain[key] = outline(value)
    return plain


class _Value(Tolerant):
    described = ""  # What it last had to make text of.

    def __init__(self, convert: Callable[[Any], Any] | None) -> None:
        super().__init__(MAX_ROW_BYTES)
        self._copy_arrays = True  # A summary may keep the value.
        self._convert = convert

    def take(self, value: Any, key: str, depth: int = 0) -> Any:
        if id(value) in self._outer:
            self.described = "a loop"
        return super().take(self._convert(value) if self._convert else value, key, depth)

    def describe(self, value: Any) -> str:
        self.described = f"a value of type {type(value).__name__}"
        return super().describe(value)

    def name(self, key: Any) -> str:
        return as_key(key, frozenset())
