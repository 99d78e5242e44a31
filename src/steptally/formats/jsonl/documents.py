"""Parse a JSON file that is one document: a list of rows, or a list for each key."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from steptally.errors import ReadError
from steptally.formats.cursor import MAX_RECORD_BYTES, Cursor
from steptally.formats.jsonl.parser import is_too_deep, too_deep
from steptally.formats.records import Hints, Parser, RawRows, first_few
from steptally.formats.spelling import restore_nonfinite
from steptally.formats.steps import step_rank
from steptally.formats.text import BOM, json_encoding
from steptally.schema.layout import Row

# Hugging Face's trainer_state.json keeps its rows here.
LOG_HISTORY = re.compile(r'"log_history"\s*:\s*\[')
_BETWEEN_ROWS = re.compile(r"[\s,]*")


class JsonDocument(Parser):
    """An array of rows, an object that holds rows or columns, or objects one after another."""

    def __init__(self, cursor: Cursor, hints: Hints) -> None:
        super().__init__(cursor, hints)
        # Either may only mean that the document is being written, so they wait for a final read.
        self._is_log = True
        self._broken_line: int | None = None

    def read(self, *, final: bool) -> Iterator[RawRows]:
        cursor = self._cursor
        cursor.stale |= cursor.offset not in (0, cursor.size)  # It is rewritten as a whole.
        rows = [] if cursor.offset else self._parse()
        if final and not self._is_log:
            raise ReadError(
                f"{cursor.path} is not a log: it holds neither one JSON object a line, nor a "
                "list of objects, nor a list of numbers for each key."
            )
        if final and self._broken_line:
            problem = "the list of rows breaks off. The rows before it were read"
            cursor.warn(f"line {self._broken_line}", problem)
        yield RawRows(rows, range(1, len(rows) + 1), "row")

    def _parse(self) -> list[Row]:
        cursor = self._cursor
        if cursor.size > MAX_RECORD_BYTES:
            raise cursor.too_big("byte 0")
        data = cursor.peek(cursor.size)
        cursor.consume(data)
        try:
            text = data.decode(encoding := json_encoding(data))
        except UnicodeDecodeError as error:
            text = data.decode(encoding, "replace")
            cursor.warn(f"byte {error.start}", "what is not UTF-8, as JSON must be, became U+FFFD")
        text = text.removeprefix(BOM).rstrip().rstrip("\0\x1a")
        opening = re.match(r"\s*\[", text) or LOG_HISTORY.search(text)
        rows, position = self._parse_rows(text, opening.end() if opening else 0)
        is_whole = text.startswith("]", position) if opening else position == len(text)
        is_one_line = not opening and "\n" not in text and "\r" not in text
        if len(rows) == 1 and not opening:
            rows = self._rows_within(rows[0]) or (rows if is_one_line else [])
        self._is_log = bool(rows or is_one_line or (opening and is_whole))
        self._broken_line = None if is_whole else text.count("\n", 0, position) + 1
        return rows

    def _parse_rows(self, text: str, position: int) -> tuple[list[Row], int]:
        rows: list[Row] = []
        decoder = json.JSONDecoder()
        while True:
            gap = _BETWEEN_ROWS.match(text, position)
            position = gap.end() if gap else position
            try:
                row, end = decoder.raw_decode(text, position)
                if is_too_deep(row):
                    raise RecursionError
            except ValueError:
                return rows, position
            except RecursionError:
                raise too_deep(self._cursor, text.count("\n", 0, position) + 1) from None
            if not isinstance(row, dict):
                return rows, position
            rows.append(restore_nonfinite(row))
            position = end

    def _rows_within(self, document: Row) -> list[Row]:
        """Return no rows if it looks like a row, a summary or a config."""
        match document:
            case {"columns": [str(), *_] as names, "data": [*lines]} if all(
                isinstance(line, list) and len(line) == len(names) for line in lines
            ):  # pandas' orient="split".
                return [dict(zip(map(str, names), line, strict=True)) for line in lines]
        entries = dict(_entries(document))
        lists = {key: value for key, value in entries.items() if isinstance(value, list)}
        if any(step_rank(key) is not None for key in document.keys() & entries.keys() - set(lists)):
            return []
        tables = [value for value in lists.values() if value and _names_a_step(value[0])]
        if len(tables) == 1 and all(isinstance(row, dict) for row in tables[0]):
            return tables[0]
        numeric = [v for v in lists.values() if any(isinstance(item, int | float) for item in v)]
        if len(numeric) <= len(entries) - len(lists) and not _names_a_step(lists):
            return []
        columns = {key: value for key, value in lists.items() if value}
        if _names_a_step(columns):
            [(usual, _)] = Counter(map(len, columns.values())).most_common(1)
            if odd := first_few(
                f"{k!r} has {len(v)}" for k, v in columns.items() if len(v) != usual
            ):
                raise ReadError(
                    f"{self._cursor.path}: its lists differ in length ({odd}, and the rest have "
                    f"{usual}), so their steps are not known. Fill the gaps with null."
                )
        if others := ", ".join(repr(key) for key in entries if key not in lists):
            self._cursor.warn("line 1", f"what is not a list was left out: {others[:200]}")
        return [
            {key: value for key, value in zip(columns, values, strict=True) if value is not None}
            for values in zip_longest(*columns.values())
        ]


def _entries(mapping: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten it. pandas writes a column as a mapping from "0", "1" and so on."""
    for key, value in mapping.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif all(name == str(index) for index, name in enumerate(value)):
            yield prefix + key, list(value.values())
        else:
            yield from _entries(value, f"{prefix}{key}/")


def _names_a_step(row: Any) -> bool:
    return isinstance(row, dict) and any(step_rank(key) is not None for key in row)
