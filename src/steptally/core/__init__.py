"""The queue from a caller to its writer, and the hot path at both of its ends.

`twin.py` says what the names here do. The extension built from `c/` does the same, faster.
"""

import os
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "COMPILED",
    "Appender",
    "Queue",
    "floats_as_json",
    "learn_scalar",
    "measure",
    "split",
    "transpose",
]


def _load() -> ModuleType:
    if os.environ.get("STEPTALLY_PURE_PYTHON", "") in ("", "0"):
        with suppress(ImportError):
            return import_module("steptally.core._compiled")
    return import_module("steptally.core.twin")


_core = _load()
COMPILED: bool = _core.__name__.endswith("._compiled")

if TYPE_CHECKING:
    from steptally.core.twin import (
        Appender,
        Queue,
        floats_as_json,
        learn_scalar,
        measure,
        split,
        transpose,
    )
else:
    Appender, Queue, learn_scalar = _core.Appender, _core.Queue, _core.learn_scalar
    measure, split, transpose = _core.measure, _core.split, _core.transpose
    floats_as_json = _core.floats_as_json
