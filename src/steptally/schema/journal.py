"""The journal: what a later open must know to go on, and cannot learn from the user's rows.

It is a hidden stream, so a resume rewinds it with the rows, by mark or by step. Each of its rows is
one note, and an open replays those that are left. The `_note` functions below define every kind.
"""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypedDict

from steptally.schema.paths import check_relative_path
from steptally.util.json_text import loads

Note = dict[str, Any]

PAIR_BYTES = 16  # A window is kept as pairs of float64: a value, and its weight.
_PIECE_BYTES = 2048 * PAIR_BYTES  # As text, it fits a row under the smallest cap.


class Replayed(TypedDict):
    """Windows and totals are by stream, and then by key."""

    windows: dict[str, dict[str, bytes]]
    totals: dict[str, dict[str, float]]
    unfinished: dict[str, int]
    paths: list[str]
    has_gap: bool


def window_notes(stream: str, key: str, size: int, pairs: bytes) -> Iterator[Note]:
    """Note the values that one step has added to a window."""
    for start in range(0, len(pairs), _PIECE_BYTES):
        piece = base64.b64encode(pairs[start : start + _PIECE_BYTES]).decode()
        yield {"stream": stream, "window": key, "size": size, "pairs": piece}


def emptied_note(stream: str, key: str) -> Note:
    """Note that a key was observed without a window, which empties the one that it had."""
    return {"stream": stream, "emptied": key}


def total_note(stream: str, key: str, total: float) -> Note:
    """Note a key's running total, for a stream that has no plain `history.json` to hold it."""
    return {"stream": stream, "total": key, "value": total}


def unfinished_note(stream: str, step: int | None) -> Note:
    """Note a step that has only the sums that a close wrote, so that the next open goes on there.

    A step of None takes that back.
    """
    return {"stream": stream, "unfinished": step}


def path_note(path: str) -> Note:
    """Note an artifact or a nested storage, so that it is told from one that a rewind abandoned."""
    return {"path": path}


def file_note(path: str, size_before: int | None = None) -> Note:
    """Note that an adapter has made a file or a folder or, with `size_before`, added to a file."""
    return {"file": path, "size_before": size_before}


def files_noted(lines: Iterable[bytes]) -> dict[str, int | None]:
    """Return each file's size before the first of these notes, or None if one of them made it."""
    sizes: dict[str, int | None] = {}
    for line in lines:
        with suppress(ValueError, RecursionError):
            match loads(line):
                case {"file": str(path), "size_before": int() | None as size}:
                    sizes.setdefault(check_relative_path(path, "the file"), size)
    return sizes


def gap_note(first: int, last: int) -> Note:
    """Note that the run went on without the rows of these steps."""
    return {"missing_steps": [first, last]}


def replay(lines: Iterable[bytes]) -> Replayed:
    """Return what the notes in these JSON lines leave. A damaged line is passed over."""
    found = Replayed(windows={}, totals={}, unfinished={}, paths=[], has_gap=False)
    windows: dict[tuple[str, str], bytearray] = {}
    for line in lines:
        with suppress(ValueError, RecursionError):
            match loads(line):
                case {"stream": str(stream), "window": str(key), "size": int(size), "pairs": pairs}:
                    window = windows.setdefault((stream, key), bytearray())
                    window += base64.b64decode(str(pairs))
                    del window[: -size * PAIR_BYTES]
                case {"stream": str(stream), "emptied": str(key)}:
                    windows.pop((stream, key), None)
                case {"stream": str(stream), "total": str(key), "value": int(total) | float(total)}:
                    found["totals"].setdefault(stream, {})[key] = total
                case {"stream": str(stream), "unfinished": int(step)}:
                    found["unfinished"][stream] = step
                case {"stream": str(stream), "unfinished": None}:
                    found["unfinished"].pop(stream, None)
                case {"path": str(path)}:
                    found["paths"].append(path)
                case {"missing_steps": _}:
                    found["has_gap"] = True
    for (stream, key), window in windows.items():
        found["windows"].setdefault(stream, {})[key] = bytes(window)
    return found
