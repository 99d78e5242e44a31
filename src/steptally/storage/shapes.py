"""What is worked out once for a set of keys, so that a row with them costs no work per value."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from steptally.channel.records import ROW, pack_label

_NUMBERS = frozenset({float, int, bool})


class Shape:
    """Checked keys, as given and as stored."""

    __slots__ = ("given", "keys", "label", "only_numbers", "pick", "size", "uses")

    def __init__(self, channel: int, given: tuple[str, ...], keys: tuple[str, ...]) -> None:
        self.given = given
        self.keys = keys
        self.label = pack_label(channel, ROW, keys)
        self.uses = 1
        self.size = -1  # Matches no row until `prepare`.

    def prepare(self, cells: tuple[Any, ...]) -> None:
        """Make ready for more rows like `cells`, which are all scalars."""
        self.only_numbers = _NUMBERS.issuperset(map(type, cells))
        if self.size < 0:
            # For a single key, itemgetter would not return a tuple.
            given = self.given * 2 if len(self.given) == 1 else self.given
            self.pick: Callable[[Any], tuple[Any, ...]] = itemgetter(*given)
            self.size = len(self.given)


NO_SHAPE = Shape(0, (), ())
