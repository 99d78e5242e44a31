"""Warnings from the background threads, which have no caller to raise to."""

import warnings
from contextlib import suppress

from steptally.errors import SteptallyWarning


def warn(text: str) -> None:
    try:
        warnings.warn(text, SteptallyWarning, stacklevel=2)
    except Exception:  # A filter made it an error, or stderr is gone.
        with suppress(Exception):
            warnings.showwarning(SteptallyWarning(text), SteptallyWarning, __file__, 0)
