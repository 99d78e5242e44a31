"""A run's final results. Each change is a row, so it is flushed, kept and rewound as rows are."""

import copy
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from steptally.core import records
from steptally.schema.layout import MAX_ROW_BYTES, Row
from steptally.storage import rows


class Summary(MutableMapping[str, Any]):
    """It gives out copies, since a change inside a value would never reach the run."""

    def __init__(self, earlier: Row, write: Callable[[Row], None]) -> None:
        self.lock = threading.RLock()  # So that the rows are in the order of the changes.
        self._values = earlier
        self._write = write

    def __repr__(self) -> str:
        return f"<Summary {self._values!r}>"

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._values))

    def __getitem__(self, key: str) -> Any:
        return copy.deepcopy(self._values[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        with self.lock:
            if key not in self._values:
                raise KeyError(key)
            self._write({"remove": key})
            del self._values[key]

    def update(self, values: Any = (), /, **more: Any) -> None:
        """Set every value, or none if one is refused."""
        if plain := _as_stored(rows.freeze_row(dict(values, **more), "", MAX_ROW_BYTES)):
            with self.lock:
                self._write({"set": plain})
                self._values |= plain


def _as_stored(row: Row) -> Row:
    """Return a copy, with arrays as the lists that a reopen finds."""
    record = rows.pack(row, None, None, MAX_ROW_BYTES)
    head = records.Head(record.size, len(record.parts[0]), 1, 0, record.kind, False, 0, 0.0, 0)
    return records.unpack_values(head, record.body())
