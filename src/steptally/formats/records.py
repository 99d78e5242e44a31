"""What every format's parser is given and gives, and how one key is taken from its rows."""

import difflib
import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from steptally.formats.cursor import Cursor
from steptally.formats.spelling import flatten
from steptally.schema.layout import TIME, Row

# Whole in our files. Another tool's may count fractions of an epoch.
Step = int | float

SHARD = "_shard"
# A `Packed` column's code, by numpy's kind. Other values, and mixtures, go into a list.
PACKED_CODES = {"f": "d", "i": "q"}
_NO_VALUES: Row = {}


class RawRows(NamedTuple):
    """Rows as the file has them, each with its line number or byte offset."""

    rows: list[Row]
    places: Sequence[int]
    unit: str = "line"

    def place_of(self, index: int) -> str:
        return f"{self.unit} {self.places[index]}"


class Packed(NamedTuple):
    """One key's values in a block of rows."""

    rows: bytes  # Those that have a value, as uint32.
    code: str  # The struct code of `values`, or "" if that is a list.
    values: Any


class Transposed(NamedTuple):
    """A block that was read straight into columns. Every row has a step."""

    height: int
    columns: dict[str, Packed]
    # Gives its whole rows after all, if the columns are only those that were asked for.
    parse: Callable[[], RawRows] | None = None


class Hints(NamedTuple):
    """What is known of a file from outside it."""

    settings: Mapping[str, Any]  # Its entry in the manifest.
    metric: str | None  # The key of its values, where a tool keeps a file for each.
    wanted: frozenset[str] | None  # Other keys may be left out, where that is quicker.
    # Columns only serve to choose the blocks to parse, so other keys need not be checked.
    is_sieving: bool = False


class Parser(ABC):
    """Reads one format. The index pickles it between two reads, to go on in a later process."""

    def __init__(self, cursor: Cursor, hints: Hints) -> None:
        self._cursor = cursor

    @abstractmethod
    def read(self, *, final: bool) -> Iterator[RawRows]:
        """Go on from the last call. Unless `final`, an unfinished record waits for the next."""

    def read_columns(
        self, keys: frozenset[str] | None, *, final: bool
    ) -> Iterator[RawRows | Transposed]:
        """Do as `read`, but give the columns of `keys`, or all, where that is quicker."""
        return self.read(final=final)

    def skip_to(self, offset: int) -> bool:
        """Go to the first record after an offset, if the rows in between need not be known."""
        return False


def suggest(name: str, names: list[str]) -> str:
    nested = [each for each in names if each.endswith((f"/{name}", f":{name}"))]
    if close := nested[:5] or difflib.get_close_matches(str(name), names):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"It has {first_few(map(repr, names), 10) or 'none'}."


def first_few(names: Iterable[object], count: int = 5) -> str:
    first = list(map(str, islice(names, count + 1)))
    return ", ".join(first[:count] + ["..."] * (len(first) > count))


def by_time(shards: Iterable[Iterable[Row]]) -> Iterator[Row]:
    return iter(heapq.merge(*shards, key=lambda row: seconds(row.get(TIME))))


def seconds(time: Any) -> float:
    return time if isinstance(time, int | float) else 0.0


def after_restarts(steps: Sequence[Step]) -> list[int]:
    """Return the indexes that remain when each step replaces the earlier ones at it or later."""
    kept: list[int] = []
    for index, step in enumerate(steps):
        while kept and steps[kept[-1]] >= step:
            kept.pop()
        kept.append(index)
    return kept


def column(rows: list[Row], key: str) -> list[Any]:
    """Return each row's value for a key in which "/" may join nested keys, or None."""
    values = [row.get(key) for row in rows]
    split = key.find("/")
    while split >= 0:
        outer = key[:split]
        inner = [row.get(outer) for row in rows]
        if any(inner):
            nested = column([v if type(v) is dict else _NO_VALUES for v in inner], key[split + 1 :])
            if values.count(None) == len(values):
                values = nested
            else:
                values = [
                    old if new is None else new if old is None else flatten(row).get(key)
                    for old, new, row in zip(values, nested, rows, strict=True)
                ]
        split = key.find("/", split + 1)
    return values
