"""The secrets that this process is known to hold, which an error may repeat under no name.

They are kept in memory only. A config is never masked by them, so that it is stored the same way
in every process.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from steptally.util.masking.names import is_path, is_secret, level_of
from steptally.util.masking.shapes import MASK

_MAX_SECRETS = 256
_MAX_SECRET_CHARS = 4096
# To mask "postgres", "us-east-1" or "20240101" everywhere would garble text, and give it away.
_ORDINARY = r"(?s).{0,7}|\d{1,11}|(?=.{1,15}\Z)(?:[A-Za-z]++[ ._-]?)++(?:(?<=[ ._-])\d)?"

# When each secret was last seen. Each use is one step, so threads and forks need no lock.
_last_seen: dict[str, float] = {}


def remember_secrets(given: Any, masked: Any) -> None:
    """Remember what masking took out of plain data. The oldest secrets make room."""
    for secret in _taken_out(given, masked):
        if len(secret) <= _MAX_SECRET_CHARS and _spellings(secret):
            _last_seen[secret] = time.monotonic()
        if len(_last_seen) > _MAX_SECRETS:
            seen = _last_seen.copy()
            _last_seen.pop(min(seen, key=seen.__getitem__), None)


def mask_known(value: Any) -> Any:
    """Return a copy of plain data without the remembered secrets, or those of the environment."""
    variables = ((level, os.environ.get(name, "")) for name, level in _suspects(tuple(os.environ)))
    secrets = (*_last_seen.copy(), *(text for level, text in variables if is_secret(level, text)))
    return without(_longest_first(secrets), value)


def without(secrets: Sequence[str], value: Any) -> Any:
    """Return a copy of plain data in which these very texts are masked."""
    if isinstance(value, dict):
        return {without(secrets, key): without(secrets, item) for key, item in value.items()}
    if isinstance(value, list):
        return [without(secrets, item) for item in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    return value


def _taken_out(given: Any, masked: Any) -> Iterator[str]:
    if isinstance(masked, dict):
        for key, item in masked.items():
            yield from _taken_out(given[key], item)
    elif isinstance(masked, list):
        if given != masked:  # A config may list a million file names.
            for pair in zip(given, masked, strict=True):
                yield from _taken_out(*pair)
    elif isinstance(masked, str) and MASK in masked:
        first, *between, last = masked.split(MASK)
        text, start = str(given).removesuffix(last), len(first)
        for kept in between:
            if (end := text.find(kept, start + 1)) < 0:
                break
            yield text[start:end]
            start = end + len(kept)
        yield text[start:]


@lru_cache(maxsize=1)
def _suspects(names: tuple[str, ...]) -> list[tuple[str, int]]:
    """Return the variables that may hold a secret, with their levels. `PWD` is a directory."""
    return [(name, level) for name in names if name != "PWD" and (level := level_of(name))]


@lru_cache(maxsize=1)
def _longest_first(secrets: tuple[str, ...]) -> list[str]:
    """Return every spelling, the longest first, since one secret may be part of another."""
    spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
    return sorted(spellings, key=lambda spelling: (-len(spelling), spelling))


def _spellings(secret: str) -> set[str]:
    """Return it as it is, as a repr or a URL has it, and without a scheme such as `Bearer`."""
    secret = re.sub(r"^(?i:basic|bearer|token) ", "", secret.strip())
    if is_path(secret) or re.fullmatch(_ORDINARY, secret):
        return set()
    forms = (secret, repr(secret)[1:-1], quote(secret, "", errors="replace"), unquote(secret))
    # With a star at its edge, a secret could match part of a mask.
    stripped = {form.strip("*") for form in forms if MASK not in form}
    return {form for form in stripped if not re.fullmatch(_ORDINARY, form)}
