"""No name that a user gives can reach outside the run directory."""

import os
import re
from functools import lru_cache

from steptally.layout import PRIVATE_DIR

_MAX_PART_BYTES = 255
_MAX_PATH_BYTES = 1024
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\\ud800-\udfff" + (':*?"<>|]' if os.name == "nt" else "]"))


def check_relative_path(name: object, what: str) -> str:
    """Return `name` if it is a safe path below a directory; "/" separates its parts."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {type(name).__name__}")
    if problem := _find_problem(name):
        raise ValueError(f"{what} {name[:100]!r} cannot name a file in the run: {problem}")
    return str(name)


def check_file_name(name: object, what: str) -> str:
    checked = check_relative_path(name, what)
    if "/" in checked:
        raise ValueError(f"{what} {checked!r} must be a single name, without '/'")
    return checked


@lru_cache(maxsize=256)  # Media come under the same few keys.
def _find_problem(name: str) -> str | None:
    if unsafe := _UNSAFE.search(name):
        return f"it contains {unsafe.group()!r}"
    parts = name.split("/")
    if name.startswith("/") or ".." in parts:
        return "it would leave the run directory"
    if "" in parts or "." in parts:
        return "it has an empty part"
    if PRIVATE_DIR in name.lower().split("/"):
        return f"{PRIVATE_DIR} is reserved"
    sizes = [len(part.encode()) for part in parts]
    if max(sizes) > _MAX_PART_BYTES or sum(sizes) > _MAX_PATH_BYTES:
        return f"the limit is {_MAX_PART_BYTES} bytes a part, and {_MAX_PATH_BYTES} in all"
    return None
