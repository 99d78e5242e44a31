"""What is worked out once for a set of keys, so that a row with them costs no work per value."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import ormsgpack

from steptally.channel.records import ROW, pack_label

_FLOAT_TAGS = {9: b"\xcb", 5: b"\xca"}  # By the width of a packed float64 and float32.


class Shape:
    """Checked keys, as given and as stored."""

    __slots__ = (
        "float_tags",
        "given",
        "keys",
        "label",
        "option",
        "pick",
        "size",
        "tag_places",
        "uses",
    )

    def __init__(self, channel: int, given: tuple[str, ...], keys: tuple[str, ...]) -> None:
        self.given = given
        self.keys = keys
        self.label = pack_label(channel, ROW, keys)
        self.uses = 1
        self.size = -1  # Matches no row until `prepare`.

    def prepare(self, cells: tuple[Any, ...]) -> None:
        """Make ready for more rows like `cells`, which are all scalars."""
        # For a single key, itemgetter would not return a tuple.
        given = self.given * 2 if len(self.given) == 1 else self.given
        self.pick: Callable[[Any], tuple[Any, ...]] = itemgetter(*given)
        kind = type(cells[0])
        self.option = None if kind is float else ormsgpack.OPT_SERIALIZE_NUMPY
        width = {"float": 9, "float64": 9, "float32": 5}.get(kind.__name__)
        tags, places = b"", slice(0)
        if width and all(type(cell) is kind for cell in cells):
            # Floats have one width. So a packed row holds nothing else exactly when their tag
            # stands at each of these places, which is far cheaper to see than each value's type.
            first = 2 if len(given) < 16 else 4 if len(given) < 1 << 16 else 6
            tags, places = (
                _FLOAT_TAGS[width] * len(given),
                slice(first, first + width * len(given), width),
            )
        self.tag_places, self.float_tags = places, tags
        self.size = len(self.given)


NO_SHAPE = Shape(0, (), ())
