"""The C gives back every reference and byte that it takes, also on its ways out."""

import gc
import json
import subprocess
import sys
import tracemalloc
import weakref

import pytest

from steptally import EventStorage

from support import TESTS, random_rows
from support.cores import compiled, needs_compiled

pytestmark = needs_compiled


@pytest.mark.slow
def test_no_call_keeps_a_reference_or_memory():
    growth = json.loads(subprocess.check_output([sys.executable, "-m", "support.leaks"], cwd=TESTS))
    # The cache of checked keys may gain or lose one. A leak would add 300.
    assert max(map(abs, growth["references"])) <= 1, growth
    assert max(map(abs, growth["singletons"])) < 150, growth
    assert growth["bytes"] < 300 * 16, growth


def test_a_closed_storage_is_collected_with_its_queue(run):
    with EventStorage(run) as storage:
        storage.stream("side").log({"a": 1.0})
        references = [
            weakref.ref(part) for part in (storage, storage._open_run, storage._own_stream)
        ]
    EventStorage(run).open().close()  # The link's threads have then moved on.
    del storage
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_keys_that_never_repeat_take_no_memory():
    queue = random_rows.Queue(compiled)
    appender = compiled.Appender(queue.queue, 0, 0, None, None)
    tracemalloc.start()
    for n in range(20_000):
        appender.log({f"key{n}": 1.0})
    memory, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert memory < 1024 * 100  # The cache of checked keys.
