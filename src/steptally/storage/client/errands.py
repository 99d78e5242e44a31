"""Running one of `mirror/errands.py`, for code that must see a directory before it is opened."""

import os
import subprocess
import sys
from typing import Any

import orjson

from steptally.errors import MirrorError
from steptally.storage.client.launch import child_environment
from steptally.util.descriptors import no_fork
from steptally.util.notices import warn


def ask_mirror(errand: str, url: str, *arguments: Any) -> Any:
    """Return the errand's result. Blocks."""
    with no_fork():  # A child would keep the pipes open, and the answer would never end.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "steptally.mirror.errands"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=child_environment(),
        )
    with process:
        try:
            out, err = process.communicate(orjson.dumps([errand, url, *arguments], os.fspath))
        finally:
            process.kill()
    if not out:
        raise MirrorError(f"{url} could not be asked: {err.decode(errors='replace')[-300:]}")
    answer = orjson.loads(out)
    for note in answer["notes"]:
        warn(note)
    if "error" in answer:
        raise (ValueError if answer["is_refusal"] else MirrorError)(answer["error"])
    return answer["result"]
