"""The two cores, for tests that take each in turn."""

import importlib.util

import pytest

import steptally.core
from steptally.core import twin
from steptally.storage.backlog import Overload
from steptally.storage.resume.start import Start
from steptally.storage.stream import Destination, Stream
from steptally.storage.values import rows

from support import random_rows

compiled = None
if importlib.util.find_spec("steptally.core._compiled"):
    compiled = importlib.import_module("steptally.core._compiled")

needs_compiled = pytest.mark.skipif(compiled is None, reason="the extension is not built")
CORES = [pytest.param(compiled, id="C", marks=needs_compiled), pytest.param(twin, id="twin")]

_OF_AGGREGATES = ("array_moments", "deviations", "fill_buckets", "masked_floats")


class NoShortcuts:
    """Stands where a stream would, and notes the calls that the C passed on."""

    def __init__(self):
        self.calls = []

    def note(self, *arguments, **options):
        self.calls.append((arguments, options))

    log = log_batch = put = put_all = step = observe = note


def use_core(core, monkeypatch):
    for name in (
        "Appender",
        "Queue",
        "learn_scalar",
        "measure",
        "split",
        "transpose",
        "widen_singles",
    ):
        monkeypatch.setattr(steptally.core, name, getattr(core, name))
    for name in (*_OF_AGGREGATES, "csv_held_keys", "csv_widened"):
        monkeypatch.setattr(steptally.core, name, getattr(core, name))
    monkeypatch.setattr(rows, "_scalar_types_shown", set())


def open_streams(core, monkeypatch):
    """Return a queue with no writer, and a root and a stream that log to it."""
    use_core(core, monkeypatch)
    queue = random_rows.Queue(core)
    to = Destination(queue.queue, Overload("the queue", 0, "raise"), None, lambda *note: None)
    root = Stream(to, 0, "", (), Start(), None)
    return queue, [root, Stream(to, 1, "side", (), Start(5), root)]
