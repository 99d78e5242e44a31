"""Users' paths, and their names for a run's files, which must not reach outside its directory."""

import os
import re
from functools import lru_cache
from pathlib import Path

from steptally.schema.layout import PRIVATE_DIR

_MAX_PART_BYTES = 255
_MAX_PATH_BYTES = 1024
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\\ud800-\udfff" + (':*?"<>|]' if os.name == "nt" else "]"))


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return the path that a user means: a leading "~" is their home, as in a shell."""
    return literal_path(Path(os.path.expanduser(os.fsdecode(path))))


def cache_directory() -> Path:
    """Return the user's folder for the index, and for runs that are named by a URL."""
    import platformdirs  # Most programs that only log never ask.

    chosen = os.environ.get("STEPTALLY_CACHE_DIR") or platformdirs.user_cache_dir("steptally")
    return user_path(chosen).absolute()


def literal_path(path: Path) -> Path:
    """Spell a path so that a folder that is really named "~" is never taken for the home."""
    return path.absolute() if str(path).startswith("~") else path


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
