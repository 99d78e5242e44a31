"""A program that logs a slice for each line on stdin, and prints the call's and the writer's ns.

With "off", its writer follows no key and times no step.
"""

import json
import math
import random
import sys
from time import perf_counter

from benchmarks.processes import ChildrenCpu
from steptally import EventStorage
from steptally.storage.client import launch

_WITHOUT_RULES = """
from steptally.writer import alerts, decoding as d
alerts.Alerts.note_rows = lambda *_: None
d._digest = lambda s: d.RowsDigest(
    0, s.highest_step, s.latest_time, d._first_nonfinite(s.first_nonfinite()), d.Numbers()
)
"""

directory, url = sys.argv[1:]
if url == "off":
    launch.WRITER_CODE = _WITHOUT_RULES + launch.WRITER_CODE
with EventStorage(directory, notify=[] if url == "off" else url) as storage:
    writer = ChildrenCpu()
    for line in sys.stdin:
        count, has_nan = json.loads(line)
        last = {"loss9": math.nan} if has_nan else {}
        rows = [{f"loss{n}": random.random() for n in range(10)} | last for _ in range(count)]
        start = perf_counter()
        for row in rows:
            storage.log(row)
        call_s = perf_counter() - start
        storage.flush_sync(durable=False)
        print(json.dumps([call_s / count * 1e9, writer.lap() / count * 1e9]), flush=True)
