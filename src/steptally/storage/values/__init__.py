"""Turning a value into plain data, or refusing it by its key. Nothing is rounded.

`Snapshot` is the one walk over nested values. Adapters and configs take more, by overriding steps.
"""

import enum
import math
import numbers
import operator
import os
import sys
from collections.abc import Mapping
from typing import Any

from steptally.schema.layout import MAX_KEY_LENGTH, MAX_NESTING, MAX_STEP, RESERVED_KEYS

_FLOATS = frozenset({float, bool, type(None)})
_CONTAINERS = (list, tuple, Mapping)

Items = list[tuple[Any, Any]]


class LimitError(ValueError):
    """A value is too large or too deep, whatever its type."""


class RowTooLargeError(LimitError):
    key = ""


def check_text(text: str, what: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{what} is not valid Unicode: {error.reason}") from None
    return str.__str__(text)


def check_key(key: object, prefix: str = "", *, inside: str | None = None) -> str:
    """Return the key as it is stored. `inside` names the value whose nested key it is."""
    is_plain = type(key) is str and key.isascii() and 0 < len(key) <= MAX_KEY_LENGTH - len(prefix)
    if is_plain and key not in RESERVED_KEYS:
        return f"{prefix}{key}"
    where = "" if inside is None else f" in {inside!r}"
    if not isinstance(key, str):
        raise TypeError(f"the key {key!r:.100}{where} must be a string, not {type(key).__name__}")
    full = prefix + check_text(key, f"the key {key[:100]!r}{where}")
    if not key or len(full) > MAX_KEY_LENGTH:
        raise ValueError(
            f"the key {full[:100]!r}{where} has {len(full) if key else 0:,} characters; "
            f"a key has 1 to {MAX_KEY_LENGTH:,}"
        )
    if inside is None and full in RESERVED_KEYS:
        raise ValueError(f"the key {full!r} is reserved; use another name, or step= for a step")
    return full


def check_step(step: Any, what: str = "step") -> int:
    number = step
    if type(number) is not int and hasattr(number, "item") and element_count(number) == 1:
        number = number.item()
    if isinstance(number, float):
        if not number.is_integer():
            raise ValueError(f"{what} must be a whole number, not {step!r}")
        number = int(number)
    if isinstance(number, bool) or not hasattr(number, "__index__") or hasattr(number, "shape"):
        raise TypeError(f"{what} must be a whole number, not {step!r:.100}")
    if not -MAX_STEP < (whole := operator.index(number)) < MAX_STEP:
        raise ValueError(f"{what} must fit in 64 bits")
    return whole


def check_number(value: Any, key: str) -> float:
    number = value
    if element_count(value) == 1:
        number = Snapshot(1 << 10).take(as_numpy(value)[0] if _is_series(value) else value, key)
    if not isinstance(number, int | float):
        raise TypeError(f"{key!r} needs a single number, not {type(value).__name__}")
    return number


def as_numpy(value: Any) -> Any:
    """Return an array, a tensor or an image as a numpy array, with no copy where possible."""
    import numpy as np

    if hasattr(value, "detach") and hasattr(value, "cpu"):
        value = value.detach().cpu()
        try:
            value = value.numpy()
        except TypeError:  # bfloat16 and float8, which float32 holds exactly.
            value = value.float().numpy()
    array = np.asarray(value)
    # A dtype's name is slow to make, and numpy's own types need no look at it.
    is_narrow = array.dtype.isbuiltin != 1 and array.dtype.name.startswith(("bfloat", "float8"))
    return array.astype(np.float32) if is_narrow else array


def items_now(mapping: Mapping[Any, Any]) -> Items:
    """List its items. A dict is copied first, since listing can run a finalizer that grows it."""
    has_dicts_items = getattr(type(mapping), "items", None) is dict.items
    return list((dict(mapping) if has_dicts_items else mapping).items())


def is_numeric(array: Any) -> bool:
    return bool(array.dtype.kind in "biuf" and array.dtype.itemsize <= 8)


class Snapshot:
    """Copies the values of one row. Numeric arrays stay the caller's own, unless `copy_arrays`."""

    def __init__(self, max_bytes: int, *, copy_arrays: bool = False) -> None:
        self._max_bytes = max_bytes
        self._copy_arrays = copy_arrays
        self.size = 0  # The bytes taken so far, and never more than the packed size.
        # A container that appears many times is walked once, so the size limit is met quickly.
        self._seen: dict[tuple[int, int], tuple[Any, Any, int]] = {}

    def take(self, value: Any, key: str, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _FLOATS:
            return value
        if kind is int:
            if not -(2**63) <= value < 2**64:
                raise ValueError(f"{key!r}: the integer does not fit in 64 bits; log it as text")
            return value
        if kind is str:
            self._grow(len(value), key)
            return check_text(value, f"the text of {key!r}")
        if depth >= MAX_NESTING:
            raise LimitError(f"{key[:100]!r} is nested more than {MAX_NESTING} deep, or in itself")
        if (parts := value if kind is dict else self.parts_of(value)) is not None:
            return self._take_container(value, parts, key, depth)
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic | numpy.ndarray):
            return self.take_numpy(value, key, depth)
        simpler = _simplify(value, key)
        return self.take(simpler, key, depth + (type(simpler) is kind))

    def parts_of(self, value: Any) -> Any:
        """Return a list, a tuple or a mapping of what `value` holds. None if it is no container."""
        if isinstance(value, _CONTAINERS):
            return value
        names = dataclass_names(value)
        return None if names is None else {name: getattr(value, name) for name in names}

    def take_items(self, items: Items, key: str, depth: int) -> dict[str, Any]:
        copy = {}
        for name, item in items:
            text = check_key(name if type(name) is str else _integer_as_text(name), inside=key)
            if text in copy:
                raise ValueError(f"two keys in {key!r} would both be {text!r}; rename one")
            copy[text] = self.take(item, f"{key}/{text}", depth + 1)
        return copy

    def _take_container(self, value: Any, parts: Any, key: str, depth: int) -> Any:
        if seen := self._seen.get((id(value), depth)):
            self._grow(seen[2], key)
            return seen[1]
        size_before = self.size
        copy: Any
        self._grow(len(parts), key)
        if isinstance(parts, list | tuple):
            copy = list(parts)
            if not _are_plain_numbers(copy):
                copy = [self.take(item, key, depth + 1) for item in copy]
        else:
            copy = self.take_items(items_now(parts), key, depth)
        self._seen[id(value), depth] = value, copy, self.size - size_before
        return copy

    def take_numpy(self, value: Any, key: str, depth: int) -> Any:
        numpy = sys.modules["numpy"]
        if value.dtype.kind == "M":
            return self.take(value.astype(str).tolist(), key, depth)
        if not is_numeric(value) and value.dtype.kind not in "UTO":
            if value.dtype.name.startswith(("bfloat", "float8")):
                return self.take(as_numpy(value), key, depth)
            raise TypeError(f"{key!r}: numpy's {value.dtype} cannot be logged exactly; convert it")
        self._grow(value.nbytes if is_numeric(value) else value.size, key)
        if not (value.ndim and is_numeric(value)) or hasattr(value, "mask"):
            return self.take(value.tolist(), key, depth + bool(value.dtype.kind == "O"))
        if depth + value.ndim > MAX_NESTING:
            raise LimitError(f"{key[:100]!r} is nested more than {MAX_NESTING} deep")
        self._grow(0 if value.size else math.prod(filter(None, value.shape)), key)
        return numpy.array(value) if self._copy_arrays else numpy.asarray(value)

    def _grow(self, size: int, key: str) -> None:
        self.size += size
        if self.size > self._max_bytes:
            raise too_large(key, self._max_bytes)


def _are_plain_numbers(items: list[Any]) -> bool:
    """Say whether a list needs no walk, which would be slow for thousands of token ids."""
    kinds = set(map(type, items))
    return kinds <= _FLOATS or (kinds == {int} and min(items) >= -(2**63) and max(items) < 2**64)


def without_tensors(values: Any, prefix: str) -> dict[Any, Any] | None:
    """Return a dict with numbers and arrays for its torch tensors, or None if it has none."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor is None or type(values) is not dict:
        return None
    items = items_now(values)
    if not any(type(value) is tensor for _, value in items):
        return None
    return {
        key: _simplify(value, f"{prefix}{key}") if type(value) is tensor else value
        for key, value in items
    }


def as_text(value: object) -> str:
    try:
        return str(value).encode(errors="backslashreplace").decode()
    except Exception:
        return f"<{type(value).__name__}>"


def too_large(key: str, max_bytes: int) -> RowTooLargeError:
    error = RowTooLargeError(
        f"{key[:100]!r} takes its row past the limit of {max_bytes:,} bytes (128 MiB, or "
        "max_pending_bytes if that is less). It was not logged; save it with put_artifact()."
    )
    error.key = key
    return error


def _integer_as_text(key: Any) -> Any:
    is_integer = isinstance(key, numbers.Integral) and not isinstance(key, bool)
    return str(int(key)) if is_integer else key


def _simplify(value: Any, key: str) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    datetime = sys.modules.get("datetime")
    if datetime and isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if _is_series(value) and (labelled := _by_label(value)):
        return labelled
    if not isinstance(value, type) and callable(getattr(value, "item", None)):
        try:
            return value.item() if element_count(value) == 1 else as_numpy(value)
        except Exception as error:
            raise TypeError(
                f"{key!r}: its {type(value).__name__} cannot be read: {error}"
            ) from error
    raise TypeError(
        f"{key!r}: a value of type {type(value).__name__} cannot be logged. Use numbers, text, "
        "None, arrays, or lists and mappings of these; save anything else with put_artifact()."
    )


def _is_series(value: Any) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].Series)


def _by_label(series: Any) -> dict[str, Any] | None:
    """Return None if its labels are mere positions, or cannot be keys: it is then an array."""
    index = series.index
    if isinstance(index, sys.modules["pandas"].RangeIndex) and (index.start, index.step) == (0, 1):
        return None
    labels = ["/".join(map(as_text, label if index.nlevels > 1 else [label])) for label in index]
    labelled = dict(zip(labels, as_numpy(series), strict=True))
    are_keys = all(0 < len(label) <= MAX_KEY_LENGTH for label in labelled)
    return labelled if are_keys and len(labelled) == len(series) else None


def element_count(value: Any) -> int:
    if callable(getattr(value, "numel", None)):
        return int(value.numel())
    return int(math.prod(getattr(value, "shape", ())))


def dataclass_names(value: Any) -> list[str] | None:
    if not hasattr(type(value), "__dataclass_fields__") or isinstance(value, type):
        return None
    import dataclasses  # Slow to import, and loaded by whoever made this one.

    return [field.name for field in dataclasses.fields(value)]
