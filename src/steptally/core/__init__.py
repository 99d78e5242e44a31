"""The queue from a caller to its writer, and the hot path at both of its ends.

`twin.py` says what the names here do. The extension built from `c/` does the same, faster.
"""

import os
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING


def _load() -> ModuleType:
    if os.environ.get("STEPTALLY_PURE_PYTHON", "") in ("", "0"):
        with suppress(ImportError):
            return import_module("steptally.core._compiled")
    return import_module("steptally.core.twin")


if TYPE_CHECKING:
    from steptally.core import twin as _core
    from steptally.core.twin import Appender as Appender
    from steptally.core.twin import Queue as Queue
else:
    _core = _load()
    Appender, Queue = _core.Appender, _core.Queue

COMPILED: bool = _core.__name__.endswith("._compiled")

array_moments = _core.array_moments
csv_held_keys = _core.csv_held_keys
csv_widened = _core.csv_widened
deviations = _core.deviations
fill_buckets = _core.fill_buckets
last_counts = _core.last_counts
learn_scalar = _core.learn_scalar
masked_floats = _core.masked_floats
measure = _core.measure
scan_csv = _core.scan_csv
scan_events = _core.scan_events
scan_jsonl = _core.scan_jsonl
split = _core.split
transpose = _core.transpose
try_send = _core.try_send
widen_singles = _core.widen_singles
