"""The two cores, for tests that take each in turn."""

import importlib.util

import pytest

from steptally.core import twin

compiled = None
if importlib.util.find_spec("steptally.core._compiled"):
    compiled = importlib.import_module("steptally.core._compiled")

needs_compiled = pytest.mark.skipif(compiled is None, reason="the extension is not built")
CORES = [pytest.param(compiled, id="C", marks=needs_compiled), pytest.param(twin, id="twin")]


class NoShortcuts:
    """Stands where a stream would, and notes the calls that the C passed on."""

    def __init__(self):
        self.calls = []

    def note(self, *arguments, **options):
        self.calls.append((arguments, options))

    log = put = put_all = step = note
