"""What one key has observed in one step. Single numbers wait in an inbox, to be added in bulk."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

from steptally.schema.layout import Row
from steptally.storage.aggregates import PLAIN, Options, combine
from steptally.storage.values import check_number, rows

# As in core/c/observe.c, so that both cores round alike.
_INBOX_ITEMS = 2048
_FLOATS_BYTES = 1 << 18
_MARKED_BYTES = 1 << 10  # More floats than these are added up before a mark, to keep it small.


class Plain:
    """A key with no options. `inbox` has the fields of a `Moments` for each observation."""

    options = PLAIN

    def __init__(self, inbox: list[float]) -> None:
        self.inbox = inbox

    def add_number(self, value: float, weight: float) -> None:
        self._add((value * weight, weight, value, value))

    def add_array(self, values: Any, weights: Any) -> None:
        from steptally.storage.aggregates import arrays

        parts = [arrays.moments_of(*part) for part in arrays.counted_parts(values, weights)]
        self._add([field for part in parts for field in part])

    def statistics(self, window: bytes) -> Row:
        return combine(self.inbox).statistics()

    def save(self) -> Row:
        return {"inbox": self.inbox.copy()}

    def _add(self, fields: Sequence[float]) -> None:
        self.inbox += fields
        if (count := len(self.inbox)) > _INBOX_ITEMS:
            # The core may append to it meanwhile, for another thread.
            self.inbox[:count] = combine(self.inbox[:count])


class Detailed:
    """A key with options. The core reads `options`, and adds to `floats`.

    `floats` has values of weight 1 as packed doubles, unless there is a window, which needs the
    order. `inbox` has each other number, and then its weight.
    """

    def __init__(self, options: Options) -> None:
        from steptally.storage.aggregates.tally import Tally

        self.options = options
        self.inbox: list[float] = []
        self.floats = bytearray()
        self.tally = Tally(options)

    def add_number(self, value: float, weight: float) -> None:
        if type(value) is float and type(weight) is int and weight == 1 and not self.options.window:
            self._add_floats(array("d", [value]).tobytes())
            return
        self.inbox += value, weight
        if len(self.inbox) > _INBOX_ITEMS:
            self._empty_inbox()

    def add_array(self, values: Any, weights: Any) -> None:
        from steptally.storage.aggregates import arrays

        if not self.options.window and (floats := arrays.packed_floats(values, weights)):
            self._add_floats(floats)
            return
        self._empty_inbox()  # A window needs the order.
        self.tally = self.tally.add(values, weights)

    def statistics(self, window: bytes) -> Row:
        """Return this step's statistics. `window` has the values from earlier steps."""
        self._empty_inbox()
        return self.tally.add_packed(self.floats.copy()).statistics(window)

    def window_pairs(self) -> bytes:
        """Return what this step adds to the window, once `statistics` has been called."""
        return self.tally.last_values().T.tobytes()

    def save(self) -> Row:
        """Return its state for a mark. Emptying the inbox now would change the rounding."""
        if (size := len(self.floats)) > _MARKED_BYTES:  # The core may add more meanwhile.
            self.tally, self.floats[:size] = self.tally.add_packed(self.floats[:size]), b""
        waiting = {"inbox": self.inbox.copy(), "floats": array("d", self.floats).tolist()}
        return waiting | {"options": [*self.options], "tally": self.tally.save()}

    def _add_floats(self, floats: bytes) -> None:
        if len(self.floats) >= _FLOATS_BYTES:  # The core adds no more, so it needs no copy.
            self.tally, self.floats = self.tally.add_packed(self.floats), bytearray()
        self.floats += floats

    def _empty_inbox(self) -> None:
        if self.inbox:
            self.tally, self.inbox = self.tally.add(self.inbox[::2], self.inbox[1::2]), []


Entry = list[float] | Detailed  # In a step's sums a plain key is its bare inbox, which the C makes.


def as_observed(entry: Entry) -> Plain | Detailed:
    return Plain(entry) if isinstance(entry, list) else entry


def restored(saved: Row) -> Entry:
    """Undo `save`."""
    if "options" not in saved:
        return list(saved["inbox"])
    std, quantiles, window = saved["options"]
    observed = Detailed(Options(std, tuple(quantiles), window))
    observed.tally = observed.tally.restored(saved["tally"])
    observed.inbox += saved["inbox"]
    observed.floats += array("d", saved.get("floats", ()))
    return observed


def read_observation(key: str, value: Any, weight: Any) -> tuple[Any, Any] | None:
    """Return a number or a flat array, and its weight or weights; or None if nothing counts."""
    if type(value) is float or not _is_array(value):
        value, weight = _read_number(key, value), _read_weight(key, weight)
        return (value, weight) if weight else None

    from steptally.storage.aggregates import arrays

    values, unmasked = arrays.read_numbers(value, repr(key))
    if _is_array(weight):
        weight = arrays.read_weights(weight, values.shape, key).reshape(values.shape)
    else:
        weight = _read_weight(key, weight)
    weight = weight if unmasked is None else unmasked * weight
    if _is_array(weight):
        return (arrays.flat(values), arrays.flat(weight)) if weight.any() else None
    return (arrays.flat(values), weight) if weight and values.size else None


def _is_array(value: Any) -> bool:
    if (shape := getattr(value, "shape", None)) is not None:
        return len(shape) > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _read_number(key: str, value: Any) -> float:
    if type(value) is float:
        return value
    if hasattr(value, "__iter__") and not (hasattr(value, "shape") or isinstance(value, str)):
        raise TypeError(f"{key!r} needs a number, an array or a list, not {type(value).__name__}")
    if hasattr(value, "dtype"):  # As in a row, which shows the core this type of scalar.
        value = rows.freeze_row({key: value}, "", 1 << 10)[key]
    number = check_number(value, key)
    return int(number) if isinstance(number, bool) else number


def _read_weight(key: str, weight: Any) -> float:
    if type(weight) is int and 0 < weight < 1 << 32:
        return weight
    number = float(check_number(weight, f"{key}'s weight"))
    if not 0 <= number < math.inf:
        raise ValueError(f"the weight of {key!r} must be finite and not negative: {number}")
    return number
