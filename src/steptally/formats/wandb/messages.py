"""Decode the protobuf messages of a `.wandb` file. The numbers are from `wandb_internal.proto`."""

import struct
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from steptally.errors import ReadError
from steptally.formats.cursor import Cursor
from steptally.formats.events.proto import BYTES, read_fields, read_varint, signed
from steptally.formats.jsonl.parser import MAX_DEPTH, is_too_deep
from steptally.util.json_text import parse_json

# The fields of a Record, of which it has one.
HISTORY, SUMMARY, CONFIG, METRIC, RUN, EXIT = 2, 3, 5, 12, 17, 18
# The lists of items in a history, summary or config record. A history has only the first.
UPDATE, REMOVE = 1, 2

_KEY, _NESTED_KEY, _VALUE_JSON = 1, 2, 16
_BOOLEAN, _INTEGER, _NUMBER, _TEXT, _TYPED_JSON = 4, 5, 6, 7, 8
_VALUE_JSON_TAG = b"\x82\x01"

KeyPath = tuple[str, ...]
Item = tuple[KeyPath, Any]


class Message:
    """A message's fields by number. One that is absent has its type's default."""

    def __init__(self, data: bytes) -> None:
        self._fields = {number: value for number, _, value in read_fields(data)}

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def data(self, number: int) -> bytes:
        return value if isinstance(value := self._fields.get(number), bytes) else b""

    def text(self, number: int) -> str:
        return self.data(number).decode()

    def integer(self, number: int) -> int:
        return signed(value) if isinstance(value := self._fields.get(number), int) else 0


@contextmanager
def skipping_faults(cursor: Cursor, offset: int) -> Iterator[None]:
    """Decode one record in here, so that a fault in it costs no other."""
    try:
        yield
    except (ValueError, struct.error):
        cursor.warn(f"byte {offset}", "a record that could not be decoded was left out")
    except RecursionError:
        raise ReadError(
            f"{cursor.path}, byte {offset}: a record is nested over the limit of {MAX_DEPTH} "
            "levels. Read a copy that is cut before that place."
        ) from None


def body_of(record: bytes, kinds: Container[int]) -> tuple[int, bytes]:
    """Return the record's kind and message if it is one of `kinds`, else 0 and no bytes."""
    for number, _, value in read_fields(record):
        if number in kinds and isinstance(value, bytes):
            return number, value
    return 0, b""


def read_items(body: bytes, number: int = UPDATE) -> list[Item]:
    """Return the keys and values in one of a message's lists."""
    items, position, tag = [], 0, number << 3 | BYTES
    # Most of a file is a run of such items, which this loop splits faster than `read_fields`.
    while position + 1 < len(body) and body[position] == tag:
        size, start = body[position + 1], position + 2
        if size > 0x7F:
            size, start = read_varint(body, position + 1)
        position = start + size
        items.append(_read_item(body[start:position]))
    if position > len(body):
        raise ValueError("an item runs past the end of its message")
    others = (value for found, _, value in read_fields(body[position:]) if found == number)
    return items + [_read_item(value) for value in others if isinstance(value, bytes)]


def _read_item(item: bytes) -> Item:
    # A short item is its key's fields, this tag, one byte of length, and JSON, which has no \x01.
    keys, tag, value = item.rpartition(_VALUE_JSON_TAG)
    if len(item) <= 0x7F and tag and value[1:] and value[0] == len(value) - 1:
        return _short_path(keys), parse_json(value[1:].decode())
    path, found = _path(item), _value(Message(item))
    if len(path) > MAX_DEPTH or is_too_deep(found):
        raise RecursionError
    return path, found


def _path(item: bytes) -> KeyPath:
    parts = (value for number, _, value in read_fields(item) if number in (_KEY, _NESTED_KEY))
    return tuple(part.decode() for part in parts if isinstance(part, bytes)) or ("",)


_short_path = lru_cache(maxsize=1 << 14)(_path)


def _value(item: Message) -> Any:
    """Newer clients can be set to write typed values in place of JSON."""
    if text := item.text(_VALUE_JSON) or item.text(_TYPED_JSON):
        return parse_json(text)
    if _NUMBER in item:
        return struct.unpack("<d", item.data(_NUMBER))[0]
    if _INTEGER in item:
        zigzag = item.integer(_INTEGER) % (1 << 64)
        return zigzag >> 1 ^ -(zigzag & 1)
    if _BOOLEAN in item:
        return bool(item.integer(_BOOLEAN))
    return item.text(_TEXT) if _TEXT in item else None


def put(tree: dict[str, Any], path: KeyPath, value: Any) -> None:
    """Set a nested key. A value that is in its way gives way."""
    for key in path[:-1]:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    tree[path[-1]] = value


def remove(tree: dict[str, Any], path: KeyPath) -> None:
    for key in path[:-1]:
        if not isinstance(tree.get(key), dict):
            return
        tree = tree[key]
    tree.pop(path[-1], None)
