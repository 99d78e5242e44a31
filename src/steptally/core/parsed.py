"""What the C makes of a run of plain records. The sinks' own `encode` is the twin of this."""

from collections.abc import Callable
from typing import Any, Protocol


class ParsedRows(Protocol):
    """Consecutive rows of one stream. Callbacks encode the rare row or cell for the C."""

    stream: int
    highest_step: int
    latest_time: float

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows as sinks take them."""

    def first_nonfinite(self) -> list[dict[str, Any]]:
        """Return the first row that has a NaN or an infinity, or no row."""

    def flat_keys(self) -> list[str]:
        """Return the keys, stamps included and nested ones joined, in the order they first came."""

    def jsonl(self, encode_row: Callable[[dict[str, Any]], bytes], /) -> bytearray: ...

    def csv(
        self,
        places: list[int],
        width: int,
        delimiter: bytes,
        quote: bytes,
        line_end: bytes,
        encode_cell: Callable[[Any], bytes],
        /,
    ) -> bytearray:
        """`places` has the column of each of `flat_keys`."""

    def events(self, starts: list[bytes], /) -> bytearray:
        """`starts` has, for each of `flat_keys`, its Summary.Value up to the float."""
