"""Lay out a logged value for reading: texts whole, and chat messages as a conversation.

Whatever is not recognised is still shown, as indented keys and values.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from steptally.cli.output import format_value

_INDENT = "  "
_MAX_INLINE_CHARS = 60
# Of OpenAI's, Anthropic's, Gemini's and ShareGPT's messages and their parts.
_HEADINGS = ("role", "from", "type")
_BODIES = ("content", "parts", "value", "text", "thinking")
_ENCODED_FILE = re.compile(r"(data:[\w/+.-]+;base64,)[A-Za-z0-9+/=]{100,}")


def inline(value: Any) -> str | None:
    """Return the value as part of a line, if it is fit for that."""
    if isinstance(value, str):
        return value if len(value) <= _MAX_INLINE_CHARS and "\n" not in value else None
    if not isinstance(value, dict | list):
        return format_value(value)
    is_flat = isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)
    if not value or (is_flat and all(inline(item) is not None for item in value)):
        return json.dumps(value, ensure_ascii=False)
    return None


def fields(values: dict[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if (text := inline(value)) is not None:
            yield f"{key}: {text}"
        else:
            yield f"{key}:"
            yield from indented(_lines(value))


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (line and _INDENT + line for line in lines)


def _lines(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if encoded := _ENCODED_FILE.fullmatch(value):
            value = f"{encoded[1]}... ({len(value):,} characters)"
        yield from (line.expandtabs(4) for line in re.split(r"\r?\n", value))
    elif (text := inline(value)) is not None:
        yield text
    elif isinstance(value, dict):
        yield from fields(value)
    else:
        for item in value:
            yield from _item(item)


def _item(item: Any) -> Iterator[str]:
    heading = isinstance(item, dict) and next(
        (key for key in _HEADINGS if isinstance(item.get(key), str)), None
    )
    if not heading:
        first, *rest = _lines(item)
        yield f"- {first}"
        yield from indented(rest)
    elif item.keys() == {"type", "text"}:
        yield from _lines(item["text"])
    else:
        yield f"[{item[heading]}]"
        rest_of_it = {k: v for k, v in item.items() if k != heading and v is not None}
        yield from indented(_message(rest_of_it))


def _message(message: dict[str, Any]) -> Iterator[str]:
    for key, value in message.items():
        if key in _BODIES:
            yield from _lines(value)
        elif key == "function" and isinstance(value, dict):
            yield from _message(value)
        else:
            if key == "arguments" and isinstance(value, str):
                # A tool call's are JSON within JSON, in which code would stand on one line.
                with suppress(ValueError, RecursionError):
                    yield from list(fields({key: json.loads(value)}))
                    continue
            yield from fields({key: value})
