"""Warnings from the background threads, which have no caller to raise to."""

import warnings
from contextlib import suppress
from typing import Any

from steptally.errors import SteptallyWarning

_shown: dict[Any, Any] = {}  # Python keeps a warning from repeating by this.


def warn(text: str) -> None:
    """A line of our own source would tell the user nothing, so the warning names none."""
    try:
        warnings.warn_explicit(text, SteptallyWarning, "steptally", 0, "steptally", _shown)
    except Exception:  # A filter made it an error, or stderr is gone.
        with suppress(Exception):
            warnings.showwarning(SteptallyWarning(text), SteptallyWarning, "steptally", 0)
