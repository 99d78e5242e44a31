"""Keeping secrets out of what a run stores about itself: config, command line, errors and logs.

This module pairs values with their names in data, and `text` does so in text. `names` judges each
pair, `shapes` finds the secrets that need no name, and `known` those that were seen before.
Masking twice changes nothing more, and takes time in proportion to the text.
"""

import re
from collections.abc import Sequence
from typing import Any

from steptally.util.masking.known import mask_known, remember_secrets, without
from steptally.util.masking.names import (
    CREDENTIAL,
    PASSWORD,
    PLAIN,
    SOME_TOKEN,
    SOME_WORD,
    in_doubt,
    is_secret,
    level_of,
)
from steptally.util.masking.shapes import MASK
from steptally.util.masking.text import mask_text

__all__ = [
    "MASK",
    "mask_argv",
    "mask_config",
    "mask_message",
    "mask_text",
    "remember_secrets",
    "without",
]


def mask_argv(argv: Sequence[str]) -> list[str]:
    """Return a command line without its secrets, be they `--name x`, `--name=x` or `a.name=x`."""
    masked, option, level = [], "", PLAIN
    for argument in argv:
        if level and not re.match(r"--|-[a-zA-Z]$", argument) and is_secret(level, argument):
            masked.append(MASK)
            level = level if option.endswith("s") else PLAIN  # `--api-keys a b`
            continue
        name, equals, value = argument.partition("=")
        if equals and re.fullmatch(r"[\w.+~/@-]+", name) and is_secret(level_of(name), value):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(mask_text(argument))
        option, level = argument, _level_after(argument)
    return masked


def mask_message(value: Any) -> Any:
    """Mask an error or a log record, as text or plain data. Known secrets need no name there."""
    return mask_config(mask_known(value))


def mask_config(value: Any) -> Any:
    """Return a copy of plain data without its secrets. All text below a secret's name is one."""
    return _mask_entry(value, "", PLAIN)


def _mask_entry(value: Any, path: str, level: int) -> Any:
    if isinstance(value, str):
        return MASK if is_secret(level, value) else mask_text(value)
    if isinstance(value, dict):
        return {key: _mask_field(value, key, path, level) for key in value}
    if isinstance(value, list):
        return _mask_list(value, level)
    # YAML reads a password of digits as a number.
    return MASK if level == PASSWORD and type(value) is int else value


def _mask_field(fields: dict[str, Any], key: str, path: str, outer_level: int) -> Any:
    name = fields.get("name") if key == "value" else None  # Kubernetes lists variables so.
    path = f"{path}/{name if isinstance(name, str) else key}"
    inherited = min(outer_level, CREDENTIAL) if outer_level >= SOME_TOKEN else PLAIN
    return _mask_entry(fields[key], path, max(level_of(path), inherited))


def _mask_list(items: list[Any], level: int) -> list[Any]:
    if not all(isinstance(item, str) for item in items):
        return [
            item if isinstance(item, int | float) else _mask_entry(item, "", level)
            for item in items
        ]
    masked = mask_argv([MASK if level and is_secret(level, item) else item for item in items])
    # A header or a variable may be given as (name, value).
    is_pair = len(items) == 2 and re.fullmatch(r"b'[\w-]+'|\w[\w-]*", items[0])
    if is_pair and is_secret(in_doubt(level_of(items[0])), items[1]):
        masked[1] = MASK
    return masked


def _level_after(argument: str) -> int:
    """Return the level that an argument gives the next one, as its name."""
    level = level_of(argument)
    if not level or not re.fullmatch(r"(?!--no[_-])[\w.-]+", argument):
        return PLAIN
    # Without dashes, yacs takes `hub.token x` and `HUB_TOKEN x`, and wandb `login x`.
    if "." in argument or re.fullmatch(r"-.+|[A-Z]+_[A-Z\d_]+|login", argument):
        return level
    # In `api_key base_url`, both may be names.
    return SOME_WORD if level >= CREDENTIAL and not argument.isalpha() else PLAIN
