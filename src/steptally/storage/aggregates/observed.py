"""What one key has observed in one step."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from steptally.core.records import Row
from steptally.storage.aggregates.moments import Moments
from steptally.storage.aggregates.options import PLAIN, Options
from steptally.storage.values import check_number

if TYPE_CHECKING:
    from steptally.storage.aggregates.arrays import Tally

_INBOX_ITEMS = 1024  # As in core/c/observe.c.


class Observed:
    """Single numbers wait in `inbox`, each followed by its weight, and are added up in bulk."""

    def __init__(self, key: str, options: Options, earlier: "Observed | None") -> None:
        """A window goes on from the `earlier` step's."""
        self.options = options
        self.inbox: list[float] = []
        self._key = key
        self._moments = Moments()  # Of a plain key's single numbers, which need no numpy.
        self._tally: Tally | None = None  # Of all else.
        if earlier and options.window:
            self._tally = self._new_tally()._replace(window=earlier.window())

    def add(self, value: Any, weight: Any) -> bool:
        """Say whether any value had a weight. A refusal changes nothing."""
        if type(value) is not float and _is_array(value):
            return self._add_array(value, weight)
        if type(value) is not float:
            value = check_number(value, self._key) + 0  # Adding makes a bool a number.
        if not (weight := self._check_weight(weight)):
            return False
        self.inbox += value, weight
        if len(self.inbox) > _INBOX_ITEMS:
            self._empty_inbox()
        return True

    def statistics(self) -> Row:
        self._empty_inbox()
        if self._tally is None:
            return self._moments.statistics()
        return self._tally._replace(moments=self._tally.moments.merge(*self._moments)).statistics()

    def window(self) -> Any:
        return (self._tally or self._new_tally()).window

    def _add_array(self, given: Any, weight: Any) -> bool:
        from steptally.storage.aggregates import arrays

        values, unmasked = arrays.read_numbers(given, self._key)
        if type(weight) is not int and _is_array(weight):
            weight = arrays.read_weights(weight, values.shape, self._key).ravel()
        elif not (weight := self._check_weight(weight)):
            return False
        if unmasked is not None:
            weight = unmasked.ravel() * weight
        if self.options.window:
            self._empty_inbox()  # Its order matters.
        before = self._tally or self._new_tally()
        self._tally = before.add(values.ravel(), weight)
        return self._tally is not before

    def _empty_inbox(self) -> None:
        """The core may append to it meanwhile, for another thread."""
        if not (items := self.inbox.copy()):
            return
        values, weights, count = items[::2], items[1::2], len(items)
        if self.options is PLAIN:
            self._moments = self._moments.add_numbers(values, weights)
        else:
            import numpy as np

            tally = self._tally or self._new_tally()
            self._tally = tally.add(np.array(values), np.array(weights))
        del self.inbox[:count]

    def _new_tally(self) -> "Tally":
        from steptally.storage.aggregates.arrays import Tally

        return Tally(self.options)

    def _check_weight(self, weight: Any) -> float:
        if type(weight) is int and 0 < weight < 1 << 32:
            return weight
        number = float(check_number(weight, f"the weight of {self._key}"))
        if not 0 <= number < math.inf:
            raise ValueError(
                f"the weight of {self._key!r} must be finite and not negative: {number}"
            )
        return number


def _is_array(value: Any) -> bool:
    if (shape := getattr(value, "shape", None)) is not None:
        return len(shape) > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
