"""Read JSON from a file that may be damaged, such as by a zero-filled hole after a crash."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import orjson

# orjson reserves many times its input's size before it looks at it, and crashes if that fails.
MAX_ORJSON_BYTES = 1 << 20
_ZEROS = bytes(64 << 10)


def loads(text: str | bytes) -> Any:
    """Return the value, or raise ValueError or RecursionError."""
    return orjson.loads(text) if len(text) <= MAX_ORJSON_BYTES else json.loads(text)


def parse_json(text: str | bytes) -> Any:
    """Parse JSON as loggers write it, with bare NaN. Raise ValueError or RecursionError."""
    try:
        return loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)


def read_line(file: BinaryIO) -> tuple[bytes, int]:
    """Return the next line, with any zero-filled hole in it shortened, and its size in the file."""
    parts = [file.readline(len(_ZEROS))]
    size = len(parts[0])
    while not parts[-1].endswith(b"\n") and (part := file.readline(len(_ZEROS))):
        size += len(part)
        if not part == parts[-1] == _ZEROS:
            parts.append(part)
    return b"".join(parts), size


def lines_of(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: read_line(file)[0], b"")
