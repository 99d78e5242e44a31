"""Blocks of our own JSON lines as columns, which the core reads without making the rows."""

from typing import Any, NamedTuple

import orjson

from steptally import core
from steptally.formats.records import Points
from steptally.schema.layout import NONFINITE, STEP, TIME


class Packed(NamedTuple):
    rows: bytes  # Those that have a value, as uint32.
    code: str  # The struct code of `values`, or "" if that is a list.
    values: Any

    def as_list(self) -> list[Any]:
        listed: list[Any] = self.values
        return memoryview(self.values).cast(self.code).tolist() if self.code else listed  # type: ignore[call-overload]


class Transposed(NamedTuple):
    """Every row has a step and a time."""

    height: int
    columns: dict[str, Packed]

    def points(self, key: str, *, with_times: bool) -> Points:
        found = self.columns.get(key, Packed(b"", "", []))
        steps, times = (
            self.columns[STEP].as_list(),
            self.columns[TIME].as_list() if with_times else [],
        )
        if len(rows := memoryview(found.rows).cast("I")) < self.height:
            steps, times = [steps[row] for row in rows], times and [times[row] for row in rows]
        return Points(steps, found.as_list(), times)


def transpose(block: bytes, keys: frozenset[str] | None) -> Transposed | None:
    """Return those keys, or all, unless the block has anything that needs the general parser."""
    if (found := core.transpose(block, keys and keys | {STEP, TIME, NONFINITE})) is None:
        return None
    height, columns = found
    try:
        if not block.isascii():
            block.decode()  # The core has not looked inside the texts that were not asked for.
        named = {orjson.loads(f'"{column[0]}"'): Packed(*column[1:]) for column in columns}
    except ValueError:
        return None
    stamps = [(len(named[key].rows), named[key].code) for key in (STEP, TIME) if key in named]
    is_ours = stamps == [(4 * height, "q"), (4 * height, "d")]
    is_plain = len(named) == len(columns) and not any(key.startswith(NONFINITE) for key in named)
    return Transposed(height, named) if is_ours and is_plain else None
